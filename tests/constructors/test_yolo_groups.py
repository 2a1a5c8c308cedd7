"""YOLO's groups, by literal values. tests/classic compares whole runs with mmyolo's."""

import random
import re

import pytest
from grouping.grouping_toys import Box, constructor, plan, values
from torch import nn

from mmoptim_ext import ConfigError

SGD = dict(type='SGD', lr=1.0, weight_decay=0.5)


def detector(**extra):
    parts = {n: Box(conv=nn.Conv2d(2, 2, 1), bn=nn.BatchNorm2d(2)) for n in ('body', 'neck')}
    return Box(**parts, head=Box(implicit=(1, 2, 1, 1), **extra))


def test_the_groups_are_weights_norms_and_biases():
    groups = plan(detector(), 'YOLO', SGD, strict=True).param_groups()
    assert [(group['weight_decay'], group['param_names']) for group in groups] == [
        (0.5, ['body.conv.weight', 'neck.conv.weight']),
        (0, ['body.bn.weight', 'neck.bn.weight', 'head.implicit']),
        (0, ['body.conv.bias', 'body.bn.bias', 'neck.conv.bias', 'neck.bn.bias']),
    ]


@pytest.mark.parametrize(
    ('batch', 'base', 'factor'), [(16, None, 1), (128, None, 2), (12, 64, 60 / 64), (48, 32, 1.5)]
)
def test_the_decay_follows_the_batch(batch, base, factor):
    optimizer = dict(SGD, batch_size_per_gpu=batch)
    wrapper = constructor('YOLO', optimizer, base_total_batch_size=base)(detector())
    assert wrapper.optimizer.param_groups[0]['weight_decay'] == 0.5 * factor
    assert optimizer['batch_size_per_gpu'] == batch


def test_group_2_is_biases_whatever_the_rules():
    draw = random.Random(0)
    effects = [dict(lr_mult=0.1), dict(group='mine'), dict(weight_decay=0.5), dict(decay_mult=0)]
    for _ in range(60):
        patterns = draw.sample(['body', 'neck', 'bn', 'conv', 'bias', 'weight'], draw.randint(0, 4))
        rules = [dict(draw.choice(effects), match=pattern) for pattern in patterns]
        rules += [dict(match=['bn', 'head'], freeze=True)] * draw.randint(0, 1)
        made = plan(detector(), 'YOLO', SGD, rules=rules)
        assert all(entry.name.endswith('.bias') for entry in made.groups()[2]), rules
        grouped = sorted(entry.name for group in made.groups() for entry in group)
        assert grouped == sorted(entry.name for entry in made.entries if not entry.frozen)


@pytest.mark.parametrize('freeze', [True, False])
def test_a_tensor_that_mmyolo_forgets_is_warned_of_until_a_rule_decides(freeze):
    model = detector(alpha=(1,))
    (warning,) = plan(model, 'YOLO').warnings
    assert (
        "never train head.alpha; this one does. Choose with rules=[dict(match=['alpha']" in warning
    )
    found = values(model, 'lr', 'YOLO', rules=[dict(match=['alpha'], freeze=freeze)])
    assert ('head.alpha' in found) != freeze


@pytest.mark.parametrize(
    'cfg', [dict(optimizer=dict(SGD, batch_size_per_gpu=16)), dict(base_total_batch_size=64)]
)
def test_other_constructors_point_to_it(cfg):
    with pytest.raises(ConfigError, match=re.escape("constructor='YOLOOptimWrapperConstructor'")):
        constructor('Grouped', **cfg)


def test_a_bad_batch_size_is_named():
    with pytest.raises(ConfigError, match='batch_size_per_gpu must be a whole number'):
        constructor('YOLO', dict(SGD, batch_size_per_gpu=0))
