"""The structural map and the named maps, on the shapes that models come in."""

import pytest
from grouping_toys import Block, Box, assert_by_prefix, blocks, box, exponents, plan, vit
from torch import nn

from mmoptim_ext import ConfigError


def linear(width=4):
    return nn.Linear(width, width)


def mlp(layers=2):
    return nn.Sequential(*(m for _ in range(layers) for m in (linear(), nn.ReLU())))


def listed(make, count=2):
    return nn.ModuleList(make() for _ in range(count))


def conv_bn():
    return nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))


class Expert(Block):
    pass


class Stage(Box):
    pass


class Layer(Box):
    pass


def swin():
    return Box(
        patch_embed=linear(),
        layers=nn.ModuleList(
            [Stage(blocks=blocks(2), downsample=linear()), Stage(blocks=blocks(1))]
        ),
        norm=nn.LayerNorm(4),
    )


FLAT = {'layers.0': 2, 'layers.1': 1}
CASES = {
    'a list of linear layers': (
        Box(embed=linear(), layers=listed(linear), head=linear()),
        {'embed': 3, **FLAT, 'head': 0},
    ),
    'a bare Sequential of layers': (mlp(3), {'0': 3, '2': 2, '4': 1}),
    'a Sequential with its stem and head': (
        nn.Sequential(linear(), Block(), Block(), nn.LayerNorm(4), linear()),
        {'0': 3, '1': 2, '2': 1, '3': 0, '4': 0},
    ),
    'a Sequential around a model': (
        nn.Sequential(Box(embed=linear(), layers=blocks(2)), mlp()),
        {'0.embed': 3, '0.layers.0': 2, '0.layers.1': 1, '1': 0},
    ),
    'a Sequential of a stem, blocks and a head': (
        nn.Sequential(conv_bn(), blocks(2, container=nn.Sequential), nn.Sequential(linear())),
        {'0': 3, '1.0': 2, '1.1': 1, '2': 0},
    ),
    'numbered attributes, registered out of order': (
        Box(stem=linear(), block2=Block(), block10=Block(), block1=Block(), fc=linear()),
        {'stem': 4, 'block1': 3, 'block2': 2, 'block10': 1, 'fc': 0},
    ),
    'a single block': (Box(embed=linear(), layers=blocks(1)), {'embed': 2, 'layers': 1}),
    "torch's own encoder": (
        nn.TransformerEncoder(
            nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 2, nn.LayerNorm(4)
        ),
        {**FLAT, 'norm': 0},
    ),
    'blocks of two classes': (
        Box(layers=nn.ModuleList([Block(), Expert(), Block()])),
        {'layers.0': 3, 'layers.1': 2, 'layers.2': 1},
    ),
    'a first block with more in it': (
        Box(layers=nn.ModuleList([Layer(a=linear(), shortcut=linear()), Layer(a=linear())])),
        FLAT,
    ),
    'blocks of flat tensors': (Box(layers=listed(lambda: Layer(gain=(4,)))), FLAT),
    'blocks that are MLPs': (Box(layers=listed(mlp)), FLAT),
    'blocks that are pairs of sublayers': (
        Box(layers=listed(lambda: nn.ModuleList([Layer(fn=Block()), Layer(fn=mlp())]))),
        FLAT,
    ),
    'blocks with lists of attentions and norms': (
        Box(
            layers=listed(
                lambda: Layer(attentions=blocks(3), norms=listed(lambda: nn.LayerNorm(4)))
            )
        ),
        FLAT,
    ),
    'experts': (Box(layers=listed(lambda: Layer(gate=linear(), experts=blocks(8)))), FLAT),
    'experts under another name, in some blocks': (
        Box(layers=nn.ModuleList([Layer(ffn=Block()), Layer(ffn=Box(pool=blocks(8)))])),
        FLAT,
    ),
    'more experts in later blocks': (
        Box(layers=nn.ModuleList(Layer(moe=Box(experts=blocks(n))) for n in (2, 4))),
        FLAT,
    ),
    'register tokens and late embeddings': (
        Box(
            layers=blocks(2),
            register_tokens=(1, 4, 4),
            storage=(1, 4, 4),
            class_emb=nn.Embedding(2, 4),
            pre_norm=nn.LayerNorm(4),
            text_projection=(4, 4),
            scale=(),
        ),
        {
            **FLAT,
            'register_tokens': 3,
            'storage': 3,
            'class_emb': 3,
            'pre_norm': 3,
            'text_projection': 0,
            'scale': 0,
        },
    ),
    'a head and a final norm that are registered first': (
        Box(head=linear(), final_norm=nn.LayerNorm(4), proj=linear(), layers=blocks(2)),
        {'head': 0, 'final_norm': 0, 'proj': 3, **FLAT},
    ),
    'a head that is registered first, and a stem last': (
        Box(fc=nn.Linear(4, 10), layers=blocks(2), conv1=nn.Conv2d(3, 4, 1)),
        {'fc': 0, **FLAT, 'conv1': 3},
    ),
    'the same with no telling names': (
        Box(a=nn.Sequential(nn.Linear(4, 2)), layers=blocks(2), b=nn.Linear(7, 4)),
        {'a': 0, **FLAT, 'b': 3},
    ),
    'an fc that feeds the blocks, and a conv1 that reads them': (
        Box(fc=nn.Linear(7, 4), layers=blocks(2), conv1=nn.Conv2d(4, 2, 1)),
        {'fc': 3, **FLAT, 'conv1': 0},
    ),
    'a head that flattens its input': (
        Box(layers=blocks(2), reduce=nn.Linear(36, 4)),
        {**FLAT, 'reduce': 0},
    ),
    'lists in the stem and the head': (
        Box(
            conv1=nn.Sequential(conv_bn(), conv_bn()),
            layers=blocks(2),
            mlp=mlp(3),
            head=Box(layers=blocks(4)),
            task_heads=blocks(2),
        ),
        {'conv1': 3, **FLAT, 'mlp': 0, 'head': 0, 'task_heads': 0},
    ),
    'a norm for each layer in a second list': (
        Box(layers=listed(linear), norms=listed(lambda: nn.LayerNorm(4))),
        {**FLAT, 'norms.0': 2, 'norms.1': 1},
    ),
    'stages that end in downsampling': (
        swin(),
        {
            'patch_embed': 4,
            'layers.0.blocks.0': 3,
            'layers.0.blocks.1': 2,
            'layers.0.downsample': 1,
            'layers.1': 1,
            'norm': 0,
        },
    ),
    'stages that begin with downsampling, registered last': (
        Box(
            layers=nn.ModuleList([Stage(blocks=blocks(1)), Stage(blocks=blocks(2), down=linear())])
        ),
        {'layers.0': 3, 'layers.1.down': 2, 'layers.1.blocks.0': 2, 'layers.1.blocks.1': 1},
    ),
    'stages with no telling names': (
        Box(body=nn.ModuleList(Stage(units=blocks(2, width)) for width in (2, 4))),
        {'body.0.units.0': 4, 'body.0.units.1': 3, 'body.1.units.0': 2, 'body.1.units.1': 1},
    ),
    'all downsampling registered first': (
        Box(
            downsample_layers=listed(conv_bn),
            stages=listed(lambda: blocks(2, container=nn.Sequential)),
        ),
        {
            'downsample_layers.0': 5,
            'stages.0.0': 4,
            'stages.0.1': 3,
            'downsample_layers.1': 2,
            'stages.1.0': 2,
            'stages.1.1': 1,
        },
    ),
    'InternImage': (
        Box(
            patch_embed=Box(conv1=conv_bn(), conv2=conv_bn()),
            levels=nn.ModuleList(
                [
                    Stage(blocks=blocks(1), norm=nn.LayerNorm(4), downsample=conv_bn()),
                    Stage(blocks=blocks(2), norm=nn.LayerNorm(4)),
                ]
            ),
            conv_head=conv_bn(),
            head=linear(),
        ),
        {
            'patch_embed': 4,
            'levels.0.blocks': 3,
            'levels.0': 2,
            'levels.1.blocks.0': 2,
            'levels.1.blocks.1': 1,
            'levels.1.norm': 0,
            'conv_head': 0,
            'head': 0,
        },
    ),
}


@pytest.mark.parametrize(('model', 'expected'), CASES.values(), ids=CASES)
def test_the_usual_formula_on(model, expected):
    assert_by_prefix(exponents(model), expected)


def test_a_block_that_is_used_again_goes_by_its_first_place():
    first = Block()
    found = exponents(Box(layers=nn.ModuleList([first, Block(), first])))
    assert_by_prefix(found, {'layers.0': 3, 'layers.1': 2})


@pytest.mark.parametrize(
    ('model', 'message'),
    [
        (linear(), 'no numbered list of blocks'),
        (Block(), 'no numbered list of blocks'),
        (Box(rnn=nn.LSTM(4, 4, 3), classifier=mlp()), 'no numbered list of blocks'),
        (Box(experts=blocks(4)), 'no numbered list of blocks'),
        (Box(encoder_blocks=blocks(2), decoder_blocks=blocks(2)), 'encoder_blocks, decoder_blocks'),
        (Box(input_blocks=blocks(2), middle=blocks(2), output_blocks=blocks(2)), '3 towers'),
        (Box(text_embed=vit(2), visual=vit(6)), 'text_embed.blocks, visual.blocks'),
        (Box(towers=listed(vit)), 'towers.0.blocks, towers.1.blocks'),
        (
            Box(rgb_backbone=vit(), depth_backbone=vit()),
            '2 backbones: rgb_backbone, depth_backbone',
        ),
    ],
)
def test_a_model_without_one_clear_tower_is_an_error(model, message):
    with pytest.raises(ConfigError, match=message):
        exponents(model)


@pytest.mark.parametrize(
    ('model', 'message'),
    [
        (Box(norm=nn.LayerNorm(4), layers=blocks(2)), 'norm is registered before the blocks'),
        (Box(fc=linear(), layers=blocks(2)), 'fc is taken for the head'),
        (Box(rnn=nn.LSTM(4, 4, 3), mlp=mlp()), 'all of rnn for a part of the stem'),
        (Box(layers=blocks(2), gates=listed(linear)), 'each member of gates'),
    ],
)
def test_a_guess_is_reported(model, message):
    (warning,) = plan(model, layer_decay_rate=0.5).warnings
    assert message in warning


def four_stages(depths):
    return box(
        'ConvNeXt',
        downsample_layers=listed(conv_bn, 4),
        stages=nn.ModuleList(blocks(depth, container=nn.Sequential) for depth in depths),
        norm=nn.LayerNorm(4),
    )


def firsts(found, prefix):
    """Return the exponent of each member of a list."""
    members = {n[len(prefix) :].split('.')[1]: e for n, e in found.items() if n.startswith(prefix)}
    return [members[key] for key in sorted(members, key=int)]


@pytest.mark.parametrize(
    ('keys', 'depth', 'downsampling', 'stages', 'third'),
    [
        (dict(layer_map='convnext'), 9, [7, 5, 4, 1], [6, 5, 1], [4, 4, 4, 3, 3, 3, 2, 2, 2]),
        (
            dict(layer_map='convnext'),
            10,
            [13, 11, 10, 1],
            [12, 11, 1],
            [10] * 3 + [9] * 3 + [8] * 3 + [7],
        ),
        (dict(num_layers=12), 4, [13, 11, 10, 1], [12, 11, 1], [10, 10, 10, 9]),
        (dict(num_layers=6, decay_type='stage_wise'), 2, [7] * 4, [6, 5, 3], [4, 4]),
    ],
)
def test_convnext_maps(keys, depth, downsampling, stages, third):
    found = exponents(four_stages([2, 2, depth, 2]), **keys)
    assert firsts(found, 'downsample_layers') == downsampling
    assert [firsts(found, f'stages.{s}') for s in (0, 1, 3)] == [[e, e] for e in stages]
    assert firsts(found, 'stages.2') == third
    assert found['norm.bias'] == 0


def test_too_few_convnext_layers_earn_a_warning():
    (warning,) = plan(four_stages([1, 1, 27, 1]), decay_rate=0.5, num_layers=6).warnings
    assert 'too few for a third stage of 27 blocks' in warning


@pytest.mark.parametrize(
    ('depths', 'stem', 'second', 'third'),
    [
        ((1, 1, 1, 1), 5, [3], [2]),
        ((2, 2, 2, 2), 5, [3, 3], [2, 2]),
        ((3, 4, 6, 3), 7, [5, 5, 4, 4], [3, 3, 3, 2, 2, 2]),
        ((3, 8, 36, 3), 14, [12] * 4 + [11] * 4, [e for e in range(10, 1, -1) for _ in range(4)]),
    ],
)
def test_resnet_map(depths, stem, second, third):
    layers = {f'layer{i + 1}': blocks(d, container=nn.Sequential) for i, d in enumerate(depths)}
    model = Box(conv1=nn.Conv2d(3, 4, 1), bn1=nn.BatchNorm2d(4), **layers, fc=linear())
    found = exponents(model, layer_map='resnet')
    assert [found[f'{name}.bias'] for name in ('conv1', 'bn1', 'fc')] == [stem, stem, 0]
    assert [firsts(found, name) for name in layers] == [
        [stem - 1] * depths[0],
        second,
        third,
        [1] * depths[3],
    ]
