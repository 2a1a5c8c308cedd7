"""No mistake in a `paramwise_cfg` is silent."""

import re

import pytest
from grouping_toys import classifier, constructor, plan, vit
from torch import nn

from mmoptim_ext import ConfigError, Effect, Rule


class Idle(Rule):
    def effect(self, tensor):
        return None


class Sloppy(Rule):
    def effect(self, tensor):
        return dict(lr_mult=2)


class ByParameter(Rule):
    def effects(self, context):
        return [(p, Effect(reason='mine', lr_mult=2)) for p in context.model.parameters()]


def rule(**keys):
    return dict(rules=[keys])


ERRORS = [
    (dict(layer_decay=0.5), "key 'layer_decay'. Did you mean 'layer_decay_rate'?"),
    (dict(custom_key={}), "Did you mean 'custom_keys'?"),
    (dict(bias_lr_mult=-1), 'bias_lr_mult must be a number in [0, inf), not -1'),
    (dict(norm_decay_mult=float('nan')), 'norm_decay_mult must be a number'),
    (dict(dcn_lr_mult='small'), 'dcn_lr_mult must be a number'),
    (dict(dcn_keywords=['a']), 'needs a dcn_lr_mult'),
    (dict(custom_keys=['head']), 'custom_keys must be a dict'),
    (dict(custom_keys=dict(head=0.1)), "custom_keys['head'] must be a dict"),
    (dict(custom_keys=dict(head=dict(lr_mult=-1))), "custom_keys['head']: lr_mult must be"),
    (dict(custom_keys=dict(head=dict(lr_multi=2))), "has 'lr_multi'. Did you mean 'lr_mult'?"),
    (dict(custom_keys=dict(bias=dict(decay_multi=0))), "Did you mean 'decay_mult'?"),
    (dict(custom_keys=dict(head=dict(freeze=True))), "rules=[dict(regex='head', freeze=True)]"),
    (dict(rule(weight_decay=0.1), optimizer=dict(type='Rprop')), 'this optimizer has none'),
    (dict(no_decay_keywords=['']), 'no_decay_keywords must be a non-empty string'),
    (dict(strict='False'), 'strict must be True or False'),
    (dict(rules='head'), 'rules[0] must be a dict'),
    (rule(match='head', lr_mul=2), "rules[0] key 'lr_mul'. Did you mean 'lr_mult'?"),
    (rule(match='head'), 'does nothing'),
    (rule(match='haed', lr_mult=2), "selects no tensor. No name has the whole segments 'haed'."),
    (rule(match='block', lr_mult=2), "Did you mean 'blocks'?"),
    (rule(match='backbone.*.fc1', lr_mult=2), 'selects no tensor'),
    (rule(match='head', min_ndim=3, lr_mult=2), 'selects no tensor'),
    (rule(match=[], lr_mult=2), 'rules[0].match is empty'),
    (rule(match=[None], freeze_until=9), 'rules[0].match is empty'),
    (rule(regex=set(), lr_mult=2), 'rules[0].regex is empty'),
    (rule(module='Layernorm', lr_mult=2), "Did you mean 'LayerNorm'?"),
    (rule(regex='(', lr_mult=2), 'not a regular expression'),
    (rule(min_ndim=1.5, lr_mult=2), 'min_ndim must be a whole number'),
    (rule(options=dict(beta=(0.1, 0.2))), "Did you mean 'betas'?"),
    (rule(options=dict(lr=0.1)), "'lr' cannot be an option"),
    (rule(options=3), 'options must be a dict'),
    (rule(group=3), 'group must be a name'),
    (rule(match='head', freeze='no'), 'freeze must be True or False'),
    (rule(match='head', freeze_until=-1), 'freeze_until must be a whole number'),
    (rule(match='head', freeze_stats=True), 'freeze_stats goes with freeze or freeze_until'),
    (rule(freeze=True), 'Nothing is left to train'),
    (rule(type='NoSuchRule'), "Unknown parameter rule 'NoSuchRule'"),
    (rule(type=nn.Identity), 'must be a subclass of mmoptim_ext.Rule'),
    (rule(type=Idle), 'rules[0] (Idle) selects no tensor'),
    (rule(type=Sloppy), 'must return an Effect or None'),
    (rule(type=ByParameter), 'rules[0] (mine) is paired with a Parameter'),
    (dict(layer_decay_rate=0), 'layer_decay_rate must be a number in (0, 1], not 0'),
    (dict(layer_decay_rate=1.1), 'layer_decay_rate must be a number in (0, 1]'),
    (dict(layer_decay_rate=True), 'layer_decay_rate must be a number'),
    (rule(match='backbone', layer_decay_rate=2), 'layer_decay_rate must be a number in (0, 1]'),
    (dict(layer_decay_rate=0.5, decay_rate=0.6), 'mean the same, but differ'),
    (dict(layer_decay_rate=0.5, min_lr_scale=2), 'min_lr_scale must be a number in [0, 1]'),
    (dict(layer_decay_rate=0.5, layer_map='convnxt'), "Did you mean 'convnext'?"),
    (dict(layer_decay_rate=0.5, layer_map='resnet'), 'needs 4 stages, and it has 1'),
    (dict(layer_decay_rate=0.5, layer_map=len), 'must be a subclass of mmoptim_ext.LayerMap'),
    (dict(decay_rate=0.5, decay_type='layerwise'), "Did you mean 'layer_wise'?"),
    (dict(decay_rate=0.5, decay_type='stage_wise'), 'needs 2 stages or more'),
    (dict(decay_rate=0.5, decay_type='stage_wise', layer_map='blocks'), 'contradicts'),
    (dict(decay_rate=0.5, num_layers=0), 'num_layers must be a whole number, 1 or more'),
    (dict(layer_map='blocks'), "'layer_map', which needs a layer_decay_rate"),
    (rule(match='backbone', min_lr_scale=0.1), "'min_lr_scale', which needs a layer_decay_rate"),
    (dict(rule(match='backbone', layer_decay_rate=0.5), num_layers=3), "'num_layers', which needs"),
    (rule(match='head', layer_decay_rate=0.5), "cannot find the layers of 'head'"),
]


@pytest.mark.parametrize(('paramwise_cfg', 'message'), ERRORS, ids=[m for _, m in ERRORS])
def test_an_error_names_the_cause(paramwise_cfg, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        plan(classifier(), **paramwise_cfg)


WARNINGS = [
    (
        dict(custom_keys=dict(haed={})),
        "custom_keys['haed'] matches no tensor. Did you mean 'head'?",
    ),
    (dict(no_decay_keywords=['pos_embd']), "matches no tensor. Did you mean 'pos_embed'?"),
    (dict(no_decay_names=['pos_embed']), "Did you mean 'backbone.pos_embed'?"),
    (dict(_delete=True), "stray '_delete'"),
    (dict(custom_keys=dict(_delete_=True)), "custom_keys has a stray '_delete_'"),
    (dict(dcn_lr_mult=0.1), 'dcn_lr_mult has no offsets to act on'),
    (dict(dcn_offset_lr_mult=0.1), 'dcn_offset_lr_mult has no offsets to act on'),
    (
        dict(dcn_lr_mult=0.1, dcn_keywords='fc1', custom_keys=dict(fc1=dict(lr_mult=0.1))),
        "dcn_lr_mult and custom_keys['fc1'] both scale the lr",
    ),
    (rule(match=['head', 'neck'], lr_mult=2), "No name has the whole segments 'neck'"),
    (dict(decay_rate=0.5, num_layers=12), 'num_layers is 12, but the model has 3 blocks'),
    (dict(rule(layer_decay_rate=0.6), layer_decay_rate=0.5), 'layer_decay_rate does nothing'),
]


@pytest.mark.parametrize(('paramwise_cfg', 'message'), WARNINGS, ids=[m for _, m in WARNINGS])
def test_a_warning_names_the_cause_and_strict_makes_it_an_error(paramwise_cfg, message):
    (warning,) = plan(classifier(), **paramwise_cfg).warnings
    assert message in warning
    with pytest.raises(ConfigError, match=re.escape(message)):
        plan(classifier(), strict=True, **paramwise_cfg)


def test_vitposes_misspelling_changes_nothing_and_is_not_refused():
    custom_keys = dict(bias=dict(decay_multi=0.0))
    found = plan(classifier(), 'LayerDecay', layer_decay_rate=0.8, custom_keys=custom_keys)
    assert {e.weight_decay for e in found.entries if 'bias' in e.name} == {0}


def test_normal_configs_give_no_warning():
    custom_keys = dict(head=dict(lars_exclude=True, fix_lr=True))
    assert plan(classifier(), 'MAR', custom_keys=custom_keys, norm_decay_mult=0).warnings == []


def test_a_key_that_is_none_is_absent():
    assert (
        len(plan(classifier(), layer_decay_rate=None, rules=None, custom_keys=None).groups()) == 1
    )


def test_the_layer_decay_constructor_needs_a_rate():
    with pytest.raises(ConfigError, match='needs a rate'):
        constructor('LayerDecay')


@pytest.mark.parametrize('model', [nn.ReLU(), vit().requires_grad_(False)])
def test_a_model_with_nothing_to_train_is_an_error(model):
    with pytest.raises(ConfigError, match='Nothing is left to train'):
        plan(model)


@pytest.mark.parametrize(
    'paramwise',
    [
        lambda names: dict(custom_keys={f'.{name}': dict(decay_mult=0) for name in names}),
        lambda names: dict(no_decay_keywords=names),
        lambda names: dict(no_decay_names=names),
        lambda names: rule(match=['cls_token', *names], decay_mult=0),
    ],
)
def test_no_spelling_is_advised_that_the_config_has_already(paramwise):
    (alone,) = plan(vit(2), 'Grouped', **paramwise(['abs_pos_embed'])).warnings
    (beside,) = plan(vit(2), 'Grouped', **paramwise(['abs_pos_embed', 'pos_embed'])).warnings
    assert "Did you mean 'pos_embed'?" in alone
    assert 'abs_pos_embed' in beside and 'Did you mean' not in beside
