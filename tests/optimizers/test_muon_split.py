"""Which tensors get Muon. The expected ones are written out for each model."""

import itertools
import json

import pytest
import torch
from torch import nn
from toy_runs import Messages, ToyNet, build, optim, write_config

from mmoptim_ext import ConfigError, FastMuon, GroupedOptimWrapperConstructor, param_groups
from mmoptim_ext.cli import main

MUON = dict(type='FastMuon', lr=0.01, weight_decay=0.1)


def with_muon(groups):
    return {name for group in groups if group['use_muon'] for name in group['param_names']}


def adamw_matrices(model):
    """Return the tensors of two or more dimensions that get AdamW, less any `.weight`."""
    hidden = with_muon(param_groups(model, 0.1, optimizer='FastMuon'))
    matrices = {name for name, p in model.named_parameters() if p.ndim > 1 and p.requires_grad}
    assert hidden and hidden <= matrices
    return {name.removesuffix('.weight') for name in matrices - hidden}


def parts(**members):
    model = nn.Module()
    for name, member in members.items():
        setattr(model, name, member)
    return model


def linears(*widths):
    return nn.Sequential(*(nn.Linear(a, b) for a, b in itertools.pairwise(widths)))


def encoder(depth):
    return nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 20) for _ in range(depth))


TOYS = {
    'mlp': (lambda: linears(5, 16, 12, 3), '0 2'),
    'mlp of one width': (lambda: linears(8, 8, 8, 8), '0 2'),
    'mlp with one output': (lambda: linears(1, 8, 8, 1), '0 2'),
    'autoencoder': (lambda: parts(a=linears(9, 6, 2), b=linears(2, 6, 9)), 'a.0 b.1'),
    'mlps in a row': (lambda: nn.Sequential(linears(5, 8, 8), linears(8, 8, 3)), '0.0 1.1'),
    'bare blocks': (lambda: encoder(2), ''),
    'one block': (lambda: parts(a=nn.Linear(5, 8), z=encoder(1), b=nn.Linear(8, 8)), 'a b'),
    'two heads': (
        lambda: parts(body=linears(5, 8, 8), policy=nn.Linear(8, 4), value=nn.Linear(8, 2)),
        'body.0 policy value',
    ),
    'head registered first': (
        lambda: parts(head=nn.Linear(8, 3), patch_embed=nn.Linear(12, 8), blocks=encoder(2)),
        'head patch_embed',
    ),
    'convolutions, then flattened': (
        lambda: nn.Sequential(
            nn.Conv2d(1, 6, 3),
            nn.Conv2d(6, 6, 3, groups=6),
            nn.Conv2d(6, 10, 3, groups=2),
            *linears(90, 7, 3),
        ),
        '0 1 4',
    ),
    'recurrent': (
        lambda: parts(words=nn.Embedding(11, 6), rnn=nn.LSTM(6, 8), fc=nn.Linear(8, 11)),
        'words fc',
    ),
    'tables and norms': (
        lambda: parts(
            table=nn.Parameter(torch.ones(5, 8)), norm=nn.LayerNorm((5, 8)), blocks=encoder(2)
        ),
        'table norm norm.bias',
    ),
}


@pytest.mark.parametrize('name', TOYS)
def test_small_models(name):
    make, expected = TOYS[name]
    assert adamw_matrices(make()) == set(expected.split())


def test_mar_and_its_diffusion_head():
    pytest.importorskip('mmcv')
    from mmoptim_ext.examples.mar import ExampleMAR

    head = {'diffloss.embed', 'diffloss.angle_embed', 'diffloss.out'}
    expected = {'class_embed', 'patch_embed', 'mask_token', 'pos_embed', *head}
    assert adamw_matrices(ExampleMAR()) == expected


def from_transformers(name, **options):
    transformers = pytest.importorskip('transformers')
    cls = getattr(transformers, name)
    with torch.device('meta'):
        return cls(cls.config_class(**options))


VIT_STEM = 'cls_token', 'position_embeddings', 'patch_embeddings.projection'


@pytest.mark.parametrize(
    ('name', 'expected'),
    [
        ('GPT2LMHeadModel', {'transformer.wte', 'transformer.wpe'}),
        ('LlamaForCausalLM', {'model.embed_tokens', 'lm_head'}),
        ('LlamaModel', {'embed_tokens'}),
        ('ViTForImageClassification', {'classifier', *(f'vit.embeddings.{n}' for n in VIT_STEM)}),
    ],
)
@pytest.mark.parametrize('depth', [1, 3])
def test_transformers(name, expected, depth):
    assert adamw_matrices(from_transformers(name, num_hidden_layers=depth)) == expected


def test_transformers_convnext():
    model = from_transformers('ConvNextForImageClassification', num_labels=192)
    depthwise = {name for name, _ in model.named_modules() if name.endswith('dwconv')}
    assert adamw_matrices(model) == {
        'convnext.embeddings.patch_embeddings',
        'classifier',
        *depthwise,
    }


def test_weights_stored_in_first_are_marked():
    gpt2 = from_transformers('GPT2LMHeadModel', num_hidden_layers=2)
    groups = param_groups(gpt2, 0.1, optimizer=FastMuon)
    assert all(group.get('transposed', False) == group['use_muon'] for group in groups)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ConvTranspose2d(8, 4, 2), nn.Conv2d(4, 2, 1))
    _, hidden = param_groups(model, 0.1, optimizer=FastMuon)
    assert hidden['param_names'] == ['1.weight'] and hidden['transposed'] and hidden['use_muon']


def test_lora_adapters_are_hidden_though_they_are_the_first_and_last_to_train():
    model = from_transformers('LlamaForCausalLM', num_hidden_layers=2).requires_grad_(False)
    for block in model.model.layers:  # as peft lays them out
        block.self_attn.q_proj = parts(
            base_layer=block.self_attn.q_proj,
            lora_A=nn.ModuleDict(dict(default=nn.Linear(4096, 4, bias=False))),
            lora_B=nn.ModuleDict(dict(default=nn.Linear(4, 4096, bias=False))),
        )
    assert adamw_matrices(model) == set()


def test_an_adapters_rank_does_not_turn_an_input_layer_into_a_hidden_one():
    body = from_transformers('LlamaModel', num_hidden_layers=2)
    model = parts(body=body, sampler=linears(16, 48, 48, 5))
    before = adamw_matrices(model)
    for block in body.layers:
        adapter = dict(lora_A=nn.Linear(4096, 8), lora_B=nn.Linear(8, 4096))
        block.self_attn.q_proj = parts(base_layer=block.self_attn.q_proj, **adapter)
    assert adamw_matrices(model) == before == {'body.embed_tokens', 'sampler.0', 'sampler.2'}


def pieces_of(model, *rules, split_fused=True):
    """Return the layout of each weight that is cut, by the last two parts of its name."""
    optimizer = build(model, 'Grouped', MUON | dict(split_fused=split_fused), rules=rules).optimizer
    return {
        '.'.join(name.removesuffix('.weight').split('.')[-2:]): (group['split'], group['stacked'])
        for group in optimizer.param_groups
        for name in group['param_names']
        if group['split'] != 1 or group['stacked']
    }


THIRDS, HALVES, STACK = (3, False), (2, False), (1, True)
GROUPED = dict(hidden_size=64, num_attention_heads=8, num_key_value_heads=2)
JETMOE_STACKS = 'mlp.input_linear mlp.output_linear experts.input_linear experts.output_linear'


@pytest.mark.parametrize(
    ('name', 'options', 'expected'),
    [
        ('GPT2LMHeadModel', {}, {'attn.c_attn': THIRDS}),
        (
            'GPT2LMHeadModel',
            dict(add_cross_attention=True),
            {'attn.c_attn': THIRDS, 'crossattention.c_attn': HALVES},
        ),
        ('Phi3ForCausalLM', GROUPED, {'self_attn.qkv_proj': ((64, 16, 16), False)}),
        (  # three times as many outputs as inputs, but not in thirds
            'Phi3ForCausalLM',
            GROUPED | dict(head_dim=16),
            {'self_attn.qkv_proj': ((128, 32, 32), False)},
        ),
        ('GPTNeoXForCausalLM', {}, {}),  # its heads are interleaved
        ('MixtralForCausalLM', {}, {}),  # its experts take AdamW
        (
            'JetMoeForCausalLM',
            {},
            dict.fromkeys(JETMOE_STACKS.split(), STACK) | {'self_attention.kv_proj': HALVES},
        ),
    ],
)
def test_the_pieces_of_transformers_models(name, options, expected):
    model = from_transformers(name, num_hidden_layers=2, **options)
    assert pieces_of(model) == expected
    stacks = {name: layout for name, layout in expected.items() if layout == STACK}
    assert pieces_of(model, split_fused=False) == stacks


def test_mixtrals_experts_take_adamw_and_are_stacked_once_a_rule_gives_them_muon():
    model = from_transformers('MixtralForCausalLM', num_hidden_layers=2)
    experts = {name for name, param in model.named_parameters() if param.ndim == 3}
    if not experts:
        pytest.skip('this transformers has a module for each expert')
    assert experts <= adamw_matrices(model)
    found = pieces_of(model, dict(match='experts', options=dict(use_muon=True)))
    assert found == {'experts.gate_up_proj': STACK, 'experts.down_proj': STACK}
    found = pieces_of(model, dict(match='gate_up_proj', options=dict(use_muon=True, split=2)))
    assert found == {'experts.gate_up_proj': (2, True)}


def test_torchs_attention_is_split_and_a_rule_has_the_last_word():
    assert pieces_of(encoder(2)) == {'self_attn.in_proj_weight': THIRDS}
    assert pieces_of(encoder(2), dict(match='in_proj_weight', options=dict(split=1))) == {}
    found = pieces_of(encoder(2), dict(match='in_proj_weight', options=dict(split=[16, 8])))
    assert found == {'self_attn.in_proj_weight': ((16, 8), False)}
    with pytest.raises(ConfigError, match=r'in_proj_weight has shape \(24, 8\), but split=5'):
        pieces_of(encoder(2), dict(match='in_proj_weight', options=dict(split=5)))


def test_other_weights_of_three_dimensions_are_no_stacks_and_an_idle_split_fused_is_said():
    model = nn.Sequential(
        nn.Conv1d(3, 8, 3), nn.Conv1d(8, 8, 3), nn.ConvTranspose1d(8, 8, 3), nn.Bilinear(8, 8, 8)
    )
    with Messages() as messages:
        assert pieces_of(model, dict(min_ndim=3, options=dict(use_muon=True))) == {}
    assert 'split_fused=True has split nothing' in messages.text


def test_the_table_at_the_start_shows_which_groups_take_muon():
    with Messages() as messages:
        build(None, 'MAR', MUON)
    rows = [line.split()[-2:] for line in messages.text.splitlines()[-3:]]
    assert rows == [['AdamW', 'embed.bias'], ['AdamW', 'embed.weight'], ['Muon', 'blocks.0.weight']]


@pytest.mark.parametrize('constructor', ['Grouped', 'MAR', 'LayerDecay', 'DCN', 'CLIP'])
def test_every_constructor_splits_and_keeps_adamws_values(constructor):
    def values(groups):
        return {n: (g['lr'], g['weight_decay']) for g in groups for n in g['param_names']}

    groups = build(None, constructor, MUON).optimizer.param_groups
    assert with_muon(groups) == {f'blocks.{i}.weight' for i in range(3)}
    assert {group['use_muon'] for group in groups} == {True, False}
    assert values(groups) == values(build(None, constructor).optimizer.param_groups)


def test_a_rule_or_the_optimizers_own_argument_overrides_the_split():
    rules = [
        dict(match='blocks.1', options=dict(use_muon=False)),
        dict(match='embed', min_ndim=2, options=dict(use_muon=True)),
    ]
    groups = build(None, 'MAR', MUON, rules=rules).optimizer.param_groups
    assert with_muon(groups) == {'embed.weight', 'blocks.0.weight', 'blocks.2.weight'}
    assert not with_muon(build(None, 'MAR', MUON | dict(use_muon=False)).optimizer.param_groups)
    with pytest.raises(ConfigError, match=r'embed\.bias.*min_ndim=2'):
        build(None, 'MAR', MUON, rules=[dict(match='embed', options=dict(use_muon=True))])


def test_other_optimizers_get_no_split():
    plan = GroupedOptimWrapperConstructor(dict(optimizer=dict(type='AdamW'))).plan(ToyNet())
    assert not any(entry.effects for entry in plan.entries)


def test_torchs_muon_points_to_ours():
    with pytest.raises(ConfigError, match='FastMuon'):
        build(None, 'MAR', dict(type='Muon', lr=0.01))


def test_explain_says_who_gets_what_and_why(tmp_path, capsys):
    path = write_config(tmp_path / 'muon.py', optim_wrapper=optim('Grouped', MUON))
    assert main(['explain', path, '--json']) == 0
    text = json.dumps(json.loads(capsys.readouterr().out))
    assert text.count('a hidden matrix: use_muon = True') == 3
    assert text.count('an input layer: use_muon = False') == 1
