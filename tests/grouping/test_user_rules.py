"""Selectors, effects, and how they combine."""

import pytest
from grouping_toys import Block, Box, assert_by_prefix, blocks, classifier, no_decay, plan, values
from torch import nn

from mmoptim_ext import Effect, Rule
from mmoptim_ext.grouping.summary import summarize
from mmoptim_ext.registry import PARAM_RULES

FC1 = {'blocks.1.fc1.weight', 'blocks.1.fc1.bias'}


@pytest.mark.parametrize(
    ('selector', 'expected'),
    [
        (dict(match='blocks.1.fc1'), FC1),
        (dict(match='1.fc1'), FC1),
        (dict(match='blocks.1.fc*.bias'), {'blocks.1.fc1.bias', 'blocks.1.fc2.bias'}),
        (dict(match='head.*'), {'head.weight', 'head.bias'}),
        (dict(match=['token', 'head.bias']), {'token', 'head.bias'}),
        (dict(match=1, exclude=['norm', 'fc2']), FC1),
        (dict(regex=r'\.1\.fc1'), FC1),
        (
            dict(match='blocks.1', module='LayerNorm'),
            {'blocks.1.norm.weight', 'blocks.1.norm.bias'},
        ),
        (dict(module=Block, match='blocks.1.fc1'), FC1),
        (dict(module='Linear', exclude='blocks', max_ndim=1), {'head.bias'}),
        (dict(min_ndim=3), {'token'}),
    ],
)
def test_a_selector_picks(selector, expected):
    model = Box(token=(1, 1, 4), blocks=blocks(11), head=nn.Linear(4, 2))
    lrs = values(model, 'lr', rules=[dict(selector, lr_mult=2)])
    assert {name for name, lr in lrs.items() if lr == 2} == expected


def test_factors_from_all_keys_multiply():
    model = classifier(depth=2)
    model.backbone.blocks[0].offset = nn.Linear(4, 2)
    lrs = values(
        model,
        'lr',
        'DCN',
        layer_decay_rate=0.5,
        custom_keys=dict(backbone=dict(lr_mult=3)),
        rules=[dict(match='blocks.0', lr_mult=7)],
    )
    assert lrs['backbone.blocks.0.offset.bias'] == pytest.approx(0.25 * 0.1 * 3 * 7)
    assert lrs['backbone.blocks.1.fc1.bias'] == 0.5 * 3
    assert lrs['head.bias'] == 1


def test_an_absolute_value_replaces_the_product_and_the_last_one_wins():
    rules = [
        dict(lr=0.3, weight_decay=0.7),
        dict(match='bias', lr=0.2),
        dict(lr_mult=5, decay_mult=5),
    ]
    entries = plan(nn.Linear(2, 2), 'MAR', rules=rules).entries
    assert [(e.lr, e.weight_decay) for e in entries] == [(0.3, 0.7), (0.2, 0.7)]


def test_options_split_groups_unless_they_repeat_the_optimizers():
    rules = [
        dict(match='head', options=dict(betas=(0.5, 0.9))),
        dict(match='norm', options=dict(betas=[0.9, 0.999])),
    ]
    groups = plan(classifier(), rules=rules).param_groups()
    assert [group.get('betas') for group in groups] == [None, (0.5, 0.9)]
    assert groups[1]['param_names'] == ['head.weight', 'head.bias']


def test_named_groups_never_merge():
    rules = [dict(match='head', group='head'), dict(match='norm', group='norms')]
    groups = plan(classifier(), rules=rules).param_groups()
    assert [group.get('group_name') for group in groups] == [None, 'norms', 'head']


def test_planning_a_freeze_leaves_tensors_out_and_the_model_alone():
    model = Box(levels=blocks(11))
    trained = values(model, 'lr', rules=[dict(match=['levels.0', 'levels.1'], freeze=True)])
    assert {name.split('.')[1] for name in trained} == {*'23456789', '10'}
    assert all(param.requires_grad for param in model.parameters())


def test_no_decay_keys_add_to_the_recipe():
    model = Box(pos_embed=(1, 4), a=nn.Linear(2, 2), aa=nn.Linear(2, 2, bias=False))
    listed = dict(no_decay_keywords=['embed'], no_decay_names=['a.weight'])
    assert no_decay(model, 'MAR', **listed) == {'pos_embed', 'a.weight', 'a.bias'}


def test_numbers_as_yaml_spells_them_are_read():
    lrs = values(nn.Linear(2, 2), 'lr', rules=[dict(match='bias', lr='1e-4')])
    assert lrs == {'weight': 1, 'bias': 1e-4}


def test_a_registered_rule_is_built_from_its_type():
    @PARAM_RULES.register_module(force=True)
    class ScaleByFanIn(Rule):
        def __init__(self, base_width):
            self.base_width = base_width

        def effect(self, tensor):
            if tensor.ndim == 2:
                return Effect(reason='fan-in', lr_mult=self.base_width / tensor.shape[1])
            return None

    model = Box(a=nn.Linear(8, 2), b=nn.Linear(2, 2))
    lrs = values(model, 'lr', rules=[dict(type='ScaleByFanIn', base_width=4)])
    assert_by_prefix(lrs, {'a.weight': 0.5, 'b.weight': 2, 'a.bias': 1, 'b.bias': 1})


def test_every_value_has_its_reasons():
    made = plan(classifier(), 'MAR', layer_decay_rate=0.5, rules=[dict(match='0', lr_mult=2)])
    assert {entry.name: entry.reasons for entry in made.entries}['backbone.blocks.0.fc1.bias'] == [
        'a bias: no decay',
        "rules[0] (match='0'): lr x 2",
        "layer decay 0.5 ** 3 from the 'blocks' map of backbone: lr x 0.125",
    ]
    assert all(entry.reasons for entry in plan(classifier()).entries)


def test_the_summary_counts_tensors_and_stays_short():
    model = Box(a=nn.Linear(4, 2), b=nn.Linear(3, 1, bias=False).requires_grad_(False))
    assert summarize(plan(model, 'MAR')).splitlines()[0] == (
        '2 parameter groups; decayed: 1 tensor (8 elements); not decayed: 1 tensor (2 elements); '
        'frozen: 1 tensor (3 elements)'
    )
    assert len(summarize(plan(classifier(48), 'MAR', layer_decay_rate=0.9)).splitlines()) == 16
