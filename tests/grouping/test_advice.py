"""Each fix that a message suggests is followed here, and gives the right values."""

import re

import pytest
import torch
from grouping_toys import (
    Block,
    Box,
    assert_by_prefix,
    blocks,
    box,
    classifier,
    exponents,
    no_decay,
    plan,
    values,
    vit,
)
from mmengine import Config
from torch import nn

from mmoptim_ext import ConfigError, LayerMap


def refusal(model, *args, **paramwise_cfg):
    with pytest.raises(ConfigError) as caught:
        plan(model, *args, strict=True, **paramwise_cfg)
    return str(caught.value)


def advised_rules(message):
    return eval(re.search(r'rules=(\[.*\)\])', message)[1])


def vit_adapter(depth=24):
    convs = {f'conv{i}': nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)) for i in (2, 3, 4)}
    backbone = vit(
        depth,
        level_embed=(3, 4),
        spm=Box(stem=nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1)), **convs),
        interactions=nn.Sequential(*(Box(injector=Block(), extractor=Block()) for _ in range(4))),
        up=nn.ConvTranspose2d(4, 4, 2),
    )
    return Box(backbone=backbone, decode_head=nn.Linear(4, 2))


def usual(depth, prefix='backbone.'):
    stem = dict.fromkeys(['cls_token', 'pos_embed', 'patch_embed'], depth + 1)
    layers = stem | {f'blocks.{i}': depth - i for i in range(depth)} | {'norm': 0}
    return {prefix + name: exponent for name, exponent in layers.items()}


ADAPTED = usual(24) | {'backbone': 0, 'decode_head': 0}


def test_num_layers_picks_the_trunk_from_among_side_modules():
    assert_by_prefix(exponents(vit_adapter(), num_layers=24), ADAPTED)
    lrs = values(vit_adapter(), 'lr', num_layers=24, layer_decay_rate=0.9)
    assert lrs['backbone.patch_embed.weight'] == 0.9**25


def test_num_layers_does_not_pick_among_separate_towers():
    assert '2 towers' in refusal(Box(a=vit(3), b=vit(2)), layer_decay_rate=0.5, num_layers=3)


def test_fpn_stubs_are_top():
    up = nn.ConvTranspose2d
    stubs = dict(fpn1=nn.Sequential(up(4, 4, 2), up(4, 4, 2)), fpn2=nn.Sequential(up(4, 4, 2)))
    assert_by_prefix(exponents(vit(**stubs)), usual(3, '') | dict(fpn1=0, fpn2=0))


TOWERS = [
    (Box(a=vit(3), b=vit(2)), usual(3, 'a.') | usual(2, 'b.')),
    (
        Box(x_backbone=vit(1), y_backbone=vit(2)),
        usual(1, 'x_backbone.') | usual(2, 'y_backbone.'),
    ),
    (Box(towers=nn.ModuleList([vit(1), vit(2)])), usual(1, 'towers.0.') | usual(2, 'towers.1.')),
]


@pytest.mark.parametrize(('model', 'expected'), TOWERS)
def test_the_rules_advised_for_several_towers_work(model, expected):
    rules = advised_rules(refusal(model, layer_decay_rate=0.5))
    assert_by_prefix(exponents(model, rules=rules), expected)


def mar():
    diffloss = Box(net=Box(input_proj=nn.Linear(4, 4), res_blocks=blocks(3)))
    lists = dict(encoder_blocks=blocks(2), decoder_blocks=blocks(2))
    return Box(z_proj=nn.Linear(4, 4), **lists, diffloss=diffloss)


@pytest.mark.parametrize('model', [mar(), Box(llm=vit(), mar=mar()), vit_adapter()])
def test_no_rules_are_advised_for_lists_that_share_a_module(model):
    message = refusal(model, layer_decay_rate=0.5)
    assert 'Say which is meant' in message and 'rules=' not in message


def test_exclude_selects_a_tower_that_has_no_module_of_its_own():
    model = Box(student=vit(decoder_blocks=blocks(2)), other=vit())
    rules = [dict(match='student', exclude='decoder_blocks', layer_decay_rate=0.5)]
    expected = usual(3, 'student.') | {'student.decoder_blocks': 0, 'other': 0}
    assert_by_prefix(exponents(model, rules=rules), expected)


@pytest.mark.parametrize('match', ['blocks', ['blocks', 'backbone.norm']])
@pytest.mark.parametrize('model', [classifier(), vit_adapter()])
def test_a_stem_that_is_left_out_is_warned_of(model, match):
    message = refusal(model, rules=[dict(match=match, layer_decay_rate=0.5)])
    assert 'leaves out the stem, so backbone.cls_token, backbone.pos_embed' in message


def test_a_stem_added_to_the_match_or_given_its_own_lr_is_no_warning():
    stem = ['cls_token', 'pos_embed', 'patch_embed']
    found = exponents(vit_adapter(), rules=[dict(match=['blocks', *stem], layer_decay_rate=0.5)])
    assert_by_prefix(found, ADAPTED)
    for own in (dict(lr_mult=0.1), dict(freeze=True), dict(layer_decay_rate=1)):
        rules = [dict(match='blocks', layer_decay_rate=0.5), dict(own, match=stem)]
        assert plan(classifier(), rules=rules).warnings == []


@pytest.mark.parametrize(
    ('methods', 'cfg'),
    [
        (None, dict(layer_map='resnet')),
        (None, dict(decay_type='stage_wise')),
        (dict(lr_decay_keywords=lambda self, rate: {}), {}),
    ],
)
def test_the_blocks_map_is_advised_where_it_works(methods, cfg):
    model = classifier(3, methods)
    assert "Use layer_map='blocks' instead" in refusal(model, layer_decay_rate=0.5, **cfg)
    assert_by_prefix(exponents(model, layer_map='blocks'), usual(3) | dict(head=0))


def test_a_model_with_no_list_is_advised_to_bring_a_map():
    class Mine(LayerMap):
        def exponents(self, tower):
            return {name: 1 for name in tower.names if name.startswith('fc1')}

    assert 'lr_mult, or write a LayerMap' in refusal(Block(), layer_decay_rate=0.5)
    assert_by_prefix(exponents(Block(), layer_map=Mine), dict(norm=0, fc1=1, fc2=0))


def test_a_tower_outside_the_one_that_answered_is_reached_by_a_rule_for_each():
    speaks = dict(lr_decay_keywords=lambda self, rate: {'blocks': rate})
    model = Box(visual=vit(1, speaks), text=vit(2))
    assert 'Give each tower a rule' in refusal(model, layer_decay_rate=0.5)
    rules = [dict(match=name, layer_decay_rate=0.5) for name in ('visual', 'text')]
    expected = usual(2, 'text.') | {'visual': 0, 'visual.blocks': 1}
    assert_by_prefix(exponents(model, rules=rules), expected)


def test_a_larger_num_layers_keeps_a_deep_third_stage_below_the_fourth():
    model = Box(stages=nn.ModuleList(blocks(n, container=nn.Sequential) for n in (2, 2, 15, 2)))
    assert 'Raise num_layers' in refusal(
        model, layer_decay_rate=0.5, layer_map='convnext', num_layers=6
    )
    found = exponents(model, layer_map='convnext', num_layers=8)
    assert (found['stages.2.14.fc1.bias'], found['stages.3.0.fc1.bias']) == (2, 1)


def test_a_matrix_that_clip_catches_gets_its_decay_back_by_a_rule():
    model = Box(subnet=nn.Linear(2, 2, bias=False))
    assert 'give them a rule with weight_decay' in refusal(model, 'CLIP')
    assert no_decay(model, 'CLIP', rules=[dict(match='subnet', weight_decay=0.1)]) == set()


def intern_image():
    levels = [Box(blocks=blocks(n), downsample=nn.Conv2d(4, 4, 1)) for n in (1, 2)]
    del levels[-1].downsample
    return Box(backbone=Box(patch_embed=nn.Conv2d(3, 4, 1), levels=nn.ModuleList(levels)))


def test_depths_are_checked_against_the_model():
    message = refusal(intern_image(), layer_decay_rate=0.5, num_layers=3, depths=[2, 1])
    assert 'depths is [2, 1], but the model has depths=[1, 2]' in message
    expected = {'patch_embed': 4, 'levels.0.blocks': 3, 'levels.0.downsample': 2}
    expected |= {'levels.1.blocks.0': 2, 'levels.1.blocks.1': 1}
    assert_by_prefix(
        exponents(intern_image(), num_layers=3, depths=(1, 2)),
        {f'backbone.{name}': exponent for name, exponent in expected.items()},
    )
    assert 'depths must list' in refusal(intern_image(), layer_decay_rate=0.5, depths=3)


def test_norm_decay_mult_covers_the_norms_of_language_models():
    norms = {name: box(name, weight=(4,)) for name in ('LlamaRMSNorm', 'T5LayerNorm')}
    if hasattr(nn, 'RMSNorm'):  # torch 2.4 added it
        norms['own'] = nn.RMSNorm(4)
    others = dict(fc=nn.Linear(4, 4), scale=box('ScaleNorm', weight=(4,)))
    found = no_decay(Box(**norms, **others), 'Grouped', norm_decay_mult=0)
    assert found == {f'{name}.weight' for name in norms}


def test_a_left_over_argument_goes_away_with_delete(tmp_path):
    (tmp_path / 'base.py').write_text("optimizer = dict(type='SGD', lr=0.1, momentum=0.9)")

    def optimizer(extra):
        text = f"_base_ = 'base.py'\noptimizer = dict(type='Adam', lr=0.5, {extra})"
        (tmp_path / 'new.py').write_text(text)
        return Config.fromfile(tmp_path / 'new.py').optimizer

    assert re.search("'momentum'.*add _delete_=True", refusal(Block(), 'Grouped', optimizer('')))
    assert set(values(Block(), 'lr', 'Grouped', optimizer('_delete_=True')).values()) == {0.5}


def test_video_swins_kind_of_key_is_advised_as_a_rule():
    rules = advised_rules(refusal(Block(), fc=dict(lr_mult=0.1)))
    assert_by_prefix(values(Block(), 'lr', rules=rules), dict(norm=1, fc1=0.1, fc2=0.1))


def test_internimages_offset_factor_is_advised_as_ours():
    model = Box(sampling_offsets=nn.Linear(2, 2), attention_weights=nn.Linear(2, 2))
    keywords = eval(re.search(r'dcn_keywords=(\[.*\])', refusal(model, offset_lr_scale=0.1))[1])
    found = values(model, 'lr', dcn_lr_mult=0.1, dcn_keywords=keywords)
    assert_by_prefix(found, dict(sampling_offsets=0.1, attention_weights=1))


def test_flat_decay_mult_acts_on_the_optimizers_default_decay():
    optimizer = dict(type='AdamW')
    found = values(nn.Linear(2, 2), 'weight_decay', 'Grouped', optimizer, flat_decay_mult=0)
    assert found == dict(weight=0.01, bias=0)


def test_a_lazy_module_plans_after_one_call():
    model = Box(head=nn.LazyLinear(2))
    assert 'call the model once' in refusal(model, 'MAR')
    model.head(torch.ones(1, 3))
    assert no_decay(model, 'MAR') == {'head.bias'}


def test_dcn_lr_mult_reaches_the_offsets_that_mmengines_key_misses():
    model = Box(conv_offset=nn.Conv2d(2, 2, 1), conv=nn.Conv2d(2, 2, 1))
    assert 'dcn_lr_mult goes by names' in refusal(model, dcn_offset_lr_mult=0.1)
    assert_by_prefix(values(model, 'lr', dcn_lr_mult=0.1), dict(conv_offset=0.1, conv=1))
