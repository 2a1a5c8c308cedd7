"""Our groups under timm's schedulers and optimizers."""

import re

import pytest
import torch
from processes import ROOT
from torch import nn

from mmoptim_ext import GroupedOptimWrapperConstructor, param_groups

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
def test_its_schedulers_apply_each_factor_once(name, arguments, expected):
    rules = [dict(match='bias', lr_mult=10)]
    groups = param_groups(nn.Linear(2, 2), 1.0, rules=rules, apply_lr_scale=False)
    optimizer = torch.optim.SGD(groups, lr=1.0)
    schedule = getattr(scheduler, name)(optimizer, **arguments)
    for epoch, lr in enumerate(expected):
        assert [group['lr'] for group in optimizer.param_groups] == pytest.approx([lr, 10 * lr])
        schedule.step(epoch + 1)


def test_the_manuals_example_gives_the_head_ten_times_the_lr():
    page = (ROOT / 'docs/other_trainers.md').read_text()
    names = dict(model=nn.ModuleDict(dict(body=nn.Linear(2, 2), head=nn.Linear(2, 2))))
    exec(re.search(r'## timm.*?```py\n(.*?)```', page, re.DOTALL)[1], names)
    names['schedule'].step(50)
    assert [g['lr'] for g in names['optimizer'].param_groups] == pytest.approx([5e-4, 5e-3])


def test_extra_options_reach_its_muon():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    rules = [dict(match=1, extra_options=dict(use_fallback=True))]
    cfg = dict(optimizer=dict(type=optim.Muon, lr=0.1))
    wrapper = GroupedOptimWrapperConstructor(cfg, dict(rules=rules))(model)
    wrapper.update_params(model(torch.ones(8)).sum())
    assert ['exp_avg_sq' in wrapper.optimizer.state[p] for p in model.parameters()] == [False, True]
