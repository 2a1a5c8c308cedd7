"""Layer decay from what a model says about itself; towers, teachers and users' maps."""

import copy

import pytest
from grouping_toys import Box, assert_by_prefix, blocks, classifier, exponents, plan, values, vit
from torch import nn

from mmoptim_ext import ConfigError, LayerMap
from mmoptim_ext.registry import LAYER_MAPS


def spark(self, name):
    return (0, 7) if name.startswith('blocks.0') else (7, 0)


def internimage(self, rate):
    return {'blocks.0.norm': rate**6, 'blocks.0': rate**5}


def mmpretrain(self, name, prefix=''):
    return (1, 6) if name.startswith(f'{prefix}blocks.0') else (5, 6)


def timm(self, coarse=False):
    return dict(
        stem='^cls_token|pos_embed|patch_embed',
        blocks=[(r'^blocks\.(\d+)', None), ('^norm', (99999,))],
    )


def declines(self, *args):
    raise NotImplementedError


PROTOCOLS = dict(
    get_layer_id_and_scale_exp=spark,
    lr_decay_keywords=internimage,
    get_layer_depth=mmpretrain,
    group_matcher=timm,
)
FIRST_BLOCK = [7, 5, 4, 2]
USUAL = {'cls_token': 4, 'pos_embed': 4, 'patch_embed': 4, 'norm': 0}
USUAL |= {'blocks.0': 3, 'blocks.1': 2, 'blocks.2': 1}


def under(prefix, table):
    return {f'{prefix}.{name}': value for name, value in table.items()}


@pytest.mark.parametrize('skipped', range(4))
def test_protocols_are_asked_in_order_and_may_decline(skipped):
    methods = {m: declines if i < skipped else f for i, (m, f) in enumerate(PROTOCOLS.items())}
    model = Box(net=Box(trunk=vit(methods=methods)), head=nn.Linear(4, 2))
    found = exponents(model)
    assert (found['net.trunk.blocks.0.fc1.bias'], found['head.bias']) == (FIRST_BLOCK[skipped], 0)
    assert plan(model, layer_decay_rate=0.5).layer_sources == [
        f'rate 0.5, from net.trunk.{list(PROTOCOLS)[skipped]}()'
    ]


def test_the_structure_is_read_when_all_decline_or_the_map_is_named():
    assert_by_prefix(exponents(vit(methods=dict.fromkeys(PROTOCOLS, declines))), USUAL)
    assert_by_prefix(exponents(vit(methods=PROTOCOLS), layer_map='blocks'), USUAL)


def test_the_model_is_asked_before_its_backbone():
    model = classifier(methods=PROTOCOLS)
    model.lr_decay_keywords = lambda rate: {'backbone': rate}
    assert_by_prefix(exponents(model), {'backbone': 1, 'head': 0})


def test_the_first_keyword_in_dict_order_wins():
    found = exponents(vit(methods=dict(lr_decay_keywords=internimage)))
    assert [found[f'blocks.{n}.bias'] for n in ('0.norm', '0.fc1', '1.fc1')] == [6, 5, 0]


def test_a_map_that_leaves_every_factor_at_one_is_an_error():
    model = vit(methods=dict(lr_decay_keywords=lambda self, rate: {'levels.0': rate}))
    with pytest.raises(ConfigError, match=r'lr_decay_keywords\(\) leaves every lr factor at 1'):
        exponents(model)


def test_a_rate_of_one_is_flat_on_any_model():
    assert set(values(nn.Linear(2, 2), 'lr', layer_decay_rate=1).values()) == {1}


def test_min_lr_scale_is_a_floor():
    floored = {name: min(exponent, 2) for name, exponent in USUAL.items()}
    assert_by_prefix(exponents(vit(), min_lr_scale=0.25), floored)


def test_all_outside_the_backbone_keeps_the_full_lr():
    model = Box(query_embed=nn.Embedding(2, 4), decoder=Box(layers=blocks(6)), img_backbone=vit())
    expected = {'query_embed': 0, 'decoder': 0, **under('img_backbone', USUAL)}
    assert_by_prefix(exponents(model), expected)
    model.img_backbone.requires_grad_(False)
    assert set(exponents(model).values()) == {0}


def test_a_second_name_for_the_backbone_is_not_a_second_backbone():
    model = classifier()
    model.shared_backbone = model.backbone
    assert_by_prefix(exponents(model), {'head': 0, **under('backbone', USUAL)})


def test_blocks_beside_a_tower_that_answers_earn_a_warning():
    model = Box(visual=vit(methods=dict(group_matcher=timm)), text=vit())
    (warning,) = plan(model, layer_decay_rate=0.5).warnings
    assert 'covers only visual, so the blocks in text.blocks keep the full lr' in warning


def test_a_cnn_inside_the_stem_does_not_answer_for_the_model():
    model = vit()
    cnn = Box(stages=nn.Sequential(*(nn.Conv2d(4, 4, 1) for _ in range(4))))
    cnn.lr_decay_keywords = lambda rate: {'stages': rate}
    model.patch_embed = Box(backbone=cnn, proj=nn.Conv2d(4, 4, 1))
    assert_by_prefix(exponents(model), USUAL)


@pytest.mark.parametrize('methods', [None, dict(group_matcher=timm)])
@pytest.mark.parametrize('name', ['encoder', 'backbone'])
def test_a_frozen_teacher_copy_moves_no_factor(name, methods):
    student = Box(**{name: vit(methods=methods)}, head=nn.Linear(4, 2))
    teacher = copy.deepcopy(student)
    expected = under('student', exponents(student))
    model = Box(teacher=teacher, student=student)
    frozen = exponents(model, layer_decay_rate=0.5, rules=[dict(match='teacher', freeze=True)])
    teacher.requires_grad_(False)
    assert exponents(model) == frozen == expected


@pytest.mark.parametrize('name', ['reference', 'teacher_backbone'])
def test_a_frozen_teacher_does_not_answer_for_the_student(name):
    teacher = vit(6, PROTOCOLS).requires_grad_(False)
    assert_by_prefix(exponents(Box(**{name: teacher}, net=vit())), under('net', USUAL))


@pytest.mark.parametrize('methods', [None, dict(group_matcher=timm)])
@pytest.mark.parametrize('part', ['blocks.0', 'blocks.2', 'blocks'])
def test_freezing_blocks_moves_no_other_factor(part, methods):
    model = vit(methods=methods, head=nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)))
    expected = {name: e for name, e in exponents(model).items() if not name.startswith(part)}
    model.get_submodule(part).requires_grad_(False)
    assert exponents(model) == expected


def two_towers(methods=None):
    return Box(logit_scale=(), visual=vit(methods=methods), text=vit(methods=methods))


@pytest.mark.parametrize('methods', [None, PROTOCOLS])
def test_sibling_towers_are_an_error_that_lists_them(methods):
    with pytest.raises(ConfigError, match=r'2 towers.*visual.*text.*rules=\[dict\(match='):
        exponents(two_towers(methods))


def test_each_tower_takes_its_own_rate():
    rules = [dict(match='visual', layer_decay_rate=0.5), dict(match='text', layer_decay_rate=0.25)]
    doubled = {name: 2 * exponent for name, exponent in USUAL.items()}
    expected = {'logit_scale': 0, **under('visual', USUAL), **under('text', doubled)}
    assert_by_prefix(exponents(two_towers(), rules=rules), expected)
    # A tower's own rule replaces the model's.
    assert_by_prefix(exponents(two_towers(), rules=rules[1:], layer_decay_rate=0.5), expected)


def test_one_rule_may_list_several_towers():
    found = exponents(two_towers(), rules=[dict(match=['visual', 'text'], layer_decay_rate=0.5)])
    assert_by_prefix(found, {'logit_scale': 0, **under('visual', USUAL), **under('text', USUAL)})


@pytest.mark.parametrize(
    'selector', [dict(exclude='visual'), dict(match=list(USUAL)[:4] + ['blocks'], exclude='visual')]
)
def test_a_tower_may_be_spread_over_the_top_level(selector):
    found = exponents(vit(visual=vit(2)), rules=[dict(selector, layer_decay_rate=0.5)])
    assert_by_prefix(found, {'visual': 0, **USUAL})


def test_a_registered_map_is_named_or_built():
    @LAYER_MAPS.register_module(force=True)
    class StemOnly(LayerMap):
        def __init__(self, power=1):
            self.power = power

        def exponents(self, tower):
            return {name: self.power for name in tower.names if 'embed' in name}

    assert exponents(classifier(), layer_map='StemOnly')['backbone.pos_embed'] == 1
    found = exponents(classifier(), layer_map=dict(type='StemOnly', power=3))
    assert (found['backbone.pos_embed'], found['backbone.cls_token']) == (3, 0)


def test_a_map_that_returns_unknown_names_is_an_error():
    class Prefixed(LayerMap):
        def exponents(self, tower):
            return {'pos_embed': 1, 'backbone.cls_token': 1}

    with pytest.raises(ConfigError, match='not in tower.names: backbone.cls_token'):
        exponents(classifier(), layer_map=Prefixed)
