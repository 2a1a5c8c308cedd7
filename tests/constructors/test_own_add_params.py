"""An override of `add_params` drops no key and no tensor in silence."""

import pytest
from grouping.grouping_toys import classifier
from torch import nn

from mmoptim_ext import (
    ConfigError,
    Effect,
    GroupedOptimWrapperConstructor,
    MAROptimWrapperConstructor,
    Rule,
)


class Doubling(Rule):
    def effect(self, tensor):
        return Effect(reason='twice', lr_mult=2)


def warnings(paramwise_cfg, reads='lr', omits=None, base=GroupedOptimWrapperConstructor):
    class Own(base):
        def add_params(self, params, module):
            lr = self.paramwise_cfg.get(reads, 1.0)
            kept = [p for name, p in module.named_parameters() if name != omits]
            params.append(dict(params=kept, lr=lr))

    cfg = dict(optimizer=dict(type='AdamW', weight_decay=0.1))
    return Own(cfg, paramwise_cfg).plan(classifier()).warnings


@pytest.mark.parametrize(
    ('paramwise_cfg', 'named'),
    [
        (dict(layer_decay_rate=0.5), 'layer decay 0.5'),
        (dict(decay_rate=0.5), 'layer decay 0.5'),
        (dict(rules=[dict(match='backbone', layer_decay_rate=0.5)]), 'layer decay 0.5'),
        (dict(rules=[dict(type=Doubling)]), 'rules[0] (twice)'),
        (dict(rules=[dict(match='head', lr_mult=2)]), "rules[0] (match='head')"),
        (dict(no_decay_keywords=['token']), "no_decay_keywords 'token'"),
        (dict(norm_decay_mult=0), 'norm_decay_mult'),
        (dict(no_decay_names=['head.weight']), 'no_decay_names'),
        (dict(dcn_lr_mult=0.1, dcn_keywords='fc1'), 'dcn_lr_mult'),
    ],
)
def test_an_ignored_key_is_named(paramwise_cfg, named):
    (warning,) = warnings(paramwise_cfg)
    assert f'does not call super().add_params, so it ignores {named}' in warning


def test_a_key_that_the_override_reads_is_its_own_affair():
    assert warnings(dict(layer_decay_rate=0.5), reads='layer_decay_rate') == []


@pytest.mark.parametrize(
    ('paramwise_cfg', 'keys', 'message'),
    [
        ({}, dict(base=MAROptimWrapperConstructor), 'ignores the rule for a bias'),
        ({}, dict(omits='head.bias'), 'leaves out head.bias'),
        (dict(layer_decay=0.5), {}, "'layer_decay'.*Did you mean 'layer_decay_rate'"),
        (dict(own_rtae=0.5), dict(reads='own_rate'), "'own_rtae'.*Did you mean 'own_rate'"),
    ],
)
def test_what_an_override_drops_is_an_error_under_strict(paramwise_cfg, keys, message):
    assert len(warnings(paramwise_cfg, **keys)) == 1
    with pytest.raises(ConfigError, match=message):
        warnings(paramwise_cfg | dict(strict=True), **keys)


def test_a_tensor_that_a_rule_freezes_may_be_left_out():
    assert warnings(dict(rules=[dict(match='head.bias', freeze=True)]), omits='head.bias') == []


def test_a_key_that_a_subclass_reads_in_its_init_is_no_warning():
    class ReadsEarly(GroupedOptimWrapperConstructor):
        def __init__(self, optim_wrapper_cfg, paramwise_cfg):
            super().__init__(optim_wrapper_cfg, paramwise_cfg)
            self.spared = paramwise_cfg['no_decay_names']

        def add_params(self, params, module):
            for name, param in module.named_parameters():
                params.append(dict(params=[param], weight_decay=0 if name in self.spared else 0.1))

    cfg = dict(optimizer=dict(type='SGD', lr=1, weight_decay=0.1))
    found = ReadsEarly(cfg, dict(no_decay_names=['bias'], strict=True)).plan(nn.Linear(2, 2))
    assert [entry.weight_decay for entry in found.entries] == [0.1, 0]
