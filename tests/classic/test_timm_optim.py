"""Our groups under timm's schedulers and optimizers."""

import copy

import pytest
import torch
from torch import nn

from mmoptim_ext import GroupedOptimWrapperConstructor, WarmupAnnealingLR, param_groups

optim = pytest.importorskip('timm.optim')
scheduler = pytest.importorskip('timm.scheduler')


@pytest.mark.parametrize(
    ('name', 'arguments', 'expected'),
    [
        ('CosineLRScheduler', dict(t_initial=2), [1, 0.5]),
        ('StepLRScheduler', dict(decay_t=1, decay_rate=0.1), [1, 0.1]),
        ('CosineLRScheduler', dict(t_initial=9, warmup_t=2, warmup_lr_init=0.2), [0.2, 0.6]),
    ],
)
def test_with_unscaled_groups_its_schedulers_scale_all_values(name, arguments, expected):
    rules = [dict(match='bias', lr_mult=10)]
    groups = param_groups(nn.Linear(2, 2), 1.0, rules=rules, apply_lr_scale=False)
    optimizer = torch.optim.SGD(groups, lr=1.0)
    schedule = getattr(scheduler, name)(optimizer, **arguments)
    for epoch, lr in enumerate(expected):
        assert [group['lr'] for group in optimizer.param_groups] == pytest.approx([lr, 10 * lr])
        schedule.step(epoch + 1)


RULES = [dict(match='bias', lr_mult=10), dict(match='1.weight', lr_mult=0.1)]


def two_layers():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))


def from_groups():
    return torch.optim.SGD(param_groups(two_layers(), 1.0, rules=RULES), lr=1.0)


def from_constructor():
    cfg = dict(optimizer=dict(type='SGD', lr=1.0))
    return GroupedOptimWrapperConstructor(cfg, dict(rules=RULES))(two_layers()).optimizer


def rates(optimizer):
    return [group['lr'] for group in optimizer.param_groups]


@pytest.mark.parametrize('make', [from_groups, from_constructor])
@pytest.mark.parametrize('warmup', [0, 2])
@pytest.mark.parametrize('loads_first', [False, True])
def test_its_schedulers_apply_each_factor_once_and_resume(make, warmup, loads_first):
    def cosine(optimizer):
        return scheduler.CosineLRScheduler(optimizer, t_initial=6, warmup_t=warmup)

    schedule = cosine(optimizer := make())
    assert rates(optimizer) == ([0, 0, 0] if warmup else [1, 10, 0.1])
    schedule.step(3)
    assert rates(optimizer) == pytest.approx([0.5, 5, 0.05])
    resumed = make()
    again = None if loads_first else cosine(resumed)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    (again or cosine(resumed)).step(4)
    assert rates(resumed) == pytest.approx([0.25, 2.5, 0.025])


@pytest.mark.parametrize('warmup', [0, 7])
def test_internimages_schedule_equals_its_cosine(warmup):
    ours = from_groups()
    groups = [dict(params=g['params'], lr=g['lr']) for g in ours.param_groups]
    theirs = torch.optim.SGD(groups, lr=1.0)
    oracle = scheduler.CosineLRScheduler(
        theirs, 40, lr_min=0.01, warmup_t=warmup, warmup_lr_init=0.001, t_in_epochs=False
    )
    schedule = WarmupAnnealingLR(
        ours, warmup=warmup, start_lr=0.001, end_lr=0.01, warmup_prefix=False, end=40
    )
    for step in range(43):
        assert rates(ours) == pytest.approx(rates(theirs), rel=1e-12)
        ours.step()
        oracle.step_update(step)  # InternImage passes the step that it has just made
        schedule.seek(step)


def test_extra_options_reach_its_muon():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    rules = [dict(match=1, extra_options=dict(use_fallback=True))]
    cfg = dict(optimizer=dict(type=optim.Muon, lr=0.1))
    wrapper = GroupedOptimWrapperConstructor(cfg, dict(rules=rules))(model)
    wrapper.update_params(model(torch.ones(8)).sum())
    assert ['exp_avg_sq' in wrapper.optimizer.state[p] for p in model.parameters()] == [False, True]
