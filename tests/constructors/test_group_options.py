"""A group's options are held to what the optimizer asks of its own arguments."""

import math
import re

import pytest
import torch
from grouping.grouping_toys import Block, constructor, plan, values
from torch import nn

from mmoptim_ext import ConfigError, param_groups

SGD = dict(type='SGD', lr=1.0, momentum=0.9)
ZERO = dict(type='ZeroShardedOptimizer', optimizer_type='AdamW', lr=1.0)


@pytest.mark.parametrize(
    ('optimizer', 'options', 'message'),
    [
        (None, dict(betas=(0.9, 999)), "AdamW refuses the options of rules[0] (match='fc1')"),
        (None, dict(betas=0.9), 'AdamW refuses'),
        (None, dict(eps=-1), 'Invalid epsilon'),
        (None, dict(eps='small'), 'AdamW refuses'),
        (None, dict(eps=math.nan), 'the option eps must be a number, not nan'),
        (SGD, dict(momentum=math.nan), 'the option momentum must be a number'),
        (SGD, dict(momentum=-1), 'Invalid momentum'),
        (dict(type='SGD', lr=1.0), dict(nesterov=True), 'Nesterov momentum requires'),
        (dict(type='FastLamb', lr=1.0), dict(betas=(0.9, 999)), 'FastLamb refuses'),
        (ZERO, dict(betas=(0.9, 999)), 'AdamW refuses'),
    ],
)
def test_a_bad_value_is_refused(optimizer, options, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        plan(Block(), optimizer=optimizer, rules=[dict(match='fc1', options=options)])


def test_a_bad_value_in_custom_keys_is_refused():
    with pytest.raises(ConfigError, match=re.escape("options of custom_keys['fc1']")):
        plan(Block(), custom_keys=dict(fc1=dict(betas=(0.9, 999))))


@pytest.mark.parametrize(
    ('optimizer', 'options'),
    [
        (None, dict(betas=(0, 0.99))),
        (SGD, dict(nesterov=True)),
        (dict(SGD, nesterov=True), dict(momentum=0)),
        (dict(type='SGD', lr=1.0), dict(nesterov=True, momentum=0.5)),
    ],
)
def test_a_value_that_works_in_a_group_is_kept(optimizer, options):
    rules = [dict(match='bias', options={key: value}) for key, value in options.items()]
    groups = plan(nn.Linear(2, 2), optimizer=optimizer, rules=rules).param_groups()
    assert groups[1].items() >= options.items()


def test_an_option_that_only_the_optimizers_code_knows_goes_in_extra_options():
    with pytest.raises(ConfigError, match='goes in extra_options'):
        constructor(rules=[dict(match='bias', options=dict(use_fallback=True))])
    rules = [dict(match='bias', extra_options=dict(use_fallback=True))]
    assert values(nn.Linear(2, 2), 'use_fallback', rules=rules) == dict(weight=None, bias=True)


def test_without_apply_lr_scale_the_lr_is_the_base_and_the_factor_is_kept():
    rules = [dict(match='fc1', lr_mult=10), dict(match='fc2', lr=0.25)]
    groups = param_groups(Block(), 0.5, rules=rules, apply_lr_scale=False)
    found = [(group['lr'], group['lr_scale']) for group in torch.optim.SGD(groups, 1).param_groups]
    assert found == [(0.5, 1), (0.5, 10), (0.5, 0.5)]


@pytest.mark.parametrize(('forced', 'lr', 'decay'), [(False, 0.5, 0.3), (True, 2, 0)])
def test_force_default_settings_lets_mmengines_keys_replace_custom_ones(forced, lr, decay):
    cfg = dict(bias_lr_mult=2, bias_decay_mult=0, force_default_settings=forced)
    cfg['custom_keys'] = dict(fc1=dict(lr_mult=0.5, weight_decay=0.3))
    found = {e.name: (e.lr, e.weight_decay) for e in plan(Block(), **cfg).entries}
    assert (found['fc1.weight'], found['fc1.bias']) == ((0.5, 0.3), (lr, decay))
