"""The warning of updates that half precision rounds away, against how many weights do move."""

import pytest
import torch
from mmengine.optim import OneCycleLR, OptimWrapper
from torch import nn
from toy_runs import Messages, build

from mmoptim_ext import WarmupAnnealingLR
from mmoptim_ext.compat.strategies import DeepSpeedOptimWrapper
from mmoptim_ext.update.controller import Controller
from mmoptim_ext.update.rounding import Rounding


def train(dtype, lr, kind='AdamW', wrapper=None, schedule=None, **options):
    """Return the log of 20 updates, and the share of the weights that they have moved."""
    torch.manual_seed(0)
    model = nn.Linear(256, 16).to(dtype)
    before, inputs = model.weight.detach().clone(), torch.randn(4, 256).to(dtype)
    with Messages() as messages:
        wrapper = build(model, 'Grouped', dict(type=kind, lr=lr, **options), wrapper, strict=True)
        if schedule:
            _scheduler = schedule(wrapper)
        for _ in range(20):
            with wrapper.optim_context(model):
                loss = (model(inputs).float() - 5).square().mean()
            wrapper.update_params(loss)
            Controller.of(wrapper).restart()
    return messages.text, (model.weight != before).float().mean()


@pytest.mark.parametrize(
    ('dtype', 'lr', 'is_stuck'),
    [(torch.bfloat16, 1e-5, True), (torch.bfloat16, 1e-3, False), (torch.float32, 1e-5, False)],
)
def test_it_warns_once_where_most_weights_stay(dtype, lr, is_stuck):
    log, moved = train(dtype, lr)
    assert log.count('weights in bfloat16') == log.count('too small') == is_stuck
    assert moved < 0.2 if is_stuck else moved > 0.9


def test_float32_weights_under_autocast_are_a_cure():
    log, moved = train(torch.float32, 1e-5, wrapper=dict(type='AutocastOptimWrapper'))
    assert 'too small' not in log and moved > 0.99


def test_kahan_summation_is_a_cure():
    kind = pytest.importorskip('optimi').AdamW
    log, moved = train(torch.bfloat16, 1e-5, kind)
    assert 'too small' not in log and moved > 0.9
    log, moved = train(torch.bfloat16, 1e-5, kind, kahan_sum=False)
    assert 'Kahan' in log and moved < 0.2


@pytest.mark.parametrize(
    'schedule',
    [
        lambda wrapper: WarmupAnnealingLR(wrapper, warmup=1000, end=2000, by_epoch=False),
        lambda wrapper: OneCycleLR(wrapper, 1e-3, 2000, div_factor=1000, by_epoch=False),
    ],
)
def test_it_goes_by_the_peak_of_a_schedule(schedule):
    assert 'too small' not in train(torch.bfloat16, 1e-3, schedule=schedule)[0]


def test_deepspeed_has_float32_copies():
    weight = nn.Parameter(torch.ones(4, dtype=torch.bfloat16))
    for cls, warns in ((DeepSpeedOptimWrapper, False), (OptimWrapper, True)):
        wrapper = cls(torch.optim.AdamW([weight], lr=1e-5))
        Controller.of(wrapper).add(Rounding())
        with Messages() as messages:
            wrapper.get_lr()
        assert ('too small' in messages.text) == warns
