"""A cool-down starts without a jump, from any checkpoint, and resumes exactly."""

import math

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.optim import CosineAnnealingLR
from mmengine.registry import HOOKS, PARAM_SCHEDULERS
from toy_runs import VALIDATION, assert_same_weights, by_iteration, log_of, optim, resume, train

from mmoptim_ext import ConfigError, WarmupAnnealingLR, load_checkpoint

pytestmark = pytest.mark.filterwarnings('ignore:Detected call')
SAFE = dict(type='SafeResumeHook')
STOCK = dict(
    optimizer=dict(type='AdamW', lr=0.01),
    paramwise_cfg=dict(custom_keys=dict(embed=dict(lr_mult=0.1))),
)


@PARAM_SCHEDULERS.register_module(force=True)
class KeepsCountLR(CosineAnnealingLR):
    def __init__(self, *args, **kwargs):
        self.calls = 0
        super().__init__(*args, **kwargs)

    def _get_value(self):
        self.calls += 1
        return super()._get_value()


@HOOKS.register_module(force=True)
class HalvesLR(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == 2:
            for group in runner.optim_wrapper.param_groups:
                group['lr'] /= 2


def steps(kind, **arguments):
    return dict(type=kind, by_epoch=False, **arguments)


def cool_down(**arguments):
    return steps('WarmupAnnealingLR', curve='sqrt', from_present=True, **arguments)


def rates(runner, name='head.weight'):
    return [step[name] for step in runner.recorder.lr]


def sqrt_curve(start, length):
    expected = [start * (1 - math.sqrt(step / length)) for step in range(length)]
    return pytest.approx(expected, rel=1e-12)


PARENTS = dict(
    none=[],
    ours=[steps('WarmupAnnealingLR', warmup=3)],
    in_warmup=[steps('LinearLR', start_factor=0.1, end=8), steps('PolyLR', begin=8)],
    floor=[steps('CosineAnnealingLR', eta_min=0.002)],
    one_cycle=[steps('OneCycleLR', eta_max=0.03)],
    cooling=[cool_down(end=16)],
)


@pytest.mark.parametrize('way', ['gained', 'replaced'])
@pytest.mark.parametrize('parent', PARENTS)
@pytest.mark.parametrize('wrapper', ['layer decay', 'stock'])
def test_a_branch_starts_without_a_jump_and_resumes_exactly(tmp_path, wrapper, parent, way):
    variant = list(PARENTS).index(parent) + (wrapper == 'stock')
    shared = dict(
        optim_wrapper=STOCK if wrapper == 'stock' else optim(),
        runner_type='FlexibleRunner' if variant % 3 == 2 else 'Runner',
    )
    if parent == 'one_cycle' and wrapper != 'stock':  # it would erase layer decay
        shared['optim_wrapper'] = optim('MAR')
    first = train(
        tmp_path,
        param_scheduler=PARENTS[parent] or None,
        custom_hooks=[SAFE, dict(type='HalvesLR')],
        **by_iteration(16, interval=6),
        **shared,
    )
    kept = PARENTS[parent] if way == 'gained' else []
    begin = dict(begin=6) if variant % 2 or parent == 'cooling' else {}
    shared |= dict(
        param_scheduler=[*kept, cool_down(**begin)],
        custom_hooks=[SAFE | dict(new_schedule=variant % 4 < 2)],
        **by_iteration(12, interval=3),
    )
    branch = train(tmp_path / 'branch', tmp_path / 'iter_6.pth', **shared)
    for name, start in first.recorder.lr[6].items():
        assert rates(branch, name)[0] == start
        assert rates(branch, name) == sqrt_curve(start, 6)
    assert 'starts from the lr in the checkpoint at step 6' in log_of(branch)
    again = train(tmp_path / 'again', tmp_path / 'branch/iter_9.pth', **shared)
    assert again.recorder.lr == branch.recorder.lr[3:]
    assert_same_weights(again, branch)
    assert 'starts from the lr' not in log_of(again)


@pytest.mark.parametrize(
    'parent',
    [
        dict(type='MultiStepLR', milestones=[1, 3]),
        dict(type='ReduceOnPlateauLR', monitor='toy/loss', rule='greater', patience=0),
    ],
)
def test_it_ends_a_stock_schedule_that_counts_epochs(tmp_path, parent):
    first = train(tmp_path, param_scheduler=[parent], **VALIDATION)
    path = tmp_path / 'epoch_1.pth'
    schedule = [parent, cool_down(begin=6)]
    branch = train(tmp_path / 'b', path, param_scheduler=schedule, **VALIDATION)
    assert rates(branch) == sqrt_curve(rates(first)[6], 18)
    assert 'cannot be replayed' not in log_of(branch)


def test_the_lr_holds_until_a_later_begin(tmp_path):
    first = train(tmp_path, param_scheduler=steps('CosineAnnealingLR'))
    schedule = dict(type='WarmupAnnealingLR', curve='linear', begin=2, from_present=True)
    branch = train(tmp_path / 'b', tmp_path / 'epoch_1.pth', param_scheduler=schedule)
    start = rates(first)[6]
    assert rates(branch) == [start] * 12 + [start / 2] * 6


@pytest.mark.parametrize('how', ['config', 'runner.resume', 'no optimizer', 'no hook'])
def test_a_planned_cool_down_resumes_before_in_and_after_it(tmp_path, how):
    schedule = [
        steps('WarmupAnnealingLR', curve='linear'),
        cool_down(begin=8, end=14, end_ratio=0.5),
    ]
    checkpoint = dict(type='CheckpointHook', interval=1, save_optimizer=how != 'no optimizer')
    shared = dict(param_scheduler=schedule, default_hooks=dict(checkpoint=checkpoint))
    whole = train(tmp_path, **shared)
    start = 0.01 * (1 - 8 / 24)
    falling = [start * (1 - 0.5 * math.sqrt(step / 6)) for step in range(6)]
    assert rates(whole)[8:] == pytest.approx(falling + [start / 2] * 10)
    if how == 'no hook':
        shared['custom_hooks'] = []
    for epoch in (1, 2, 3):
        path = tmp_path / f'epoch_{epoch}.pth'
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv('TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD', '1')
            resumed = resume(tmp_path / 'b' / str(epoch), path, how == 'runner.resume', **shared)
        assert resumed.recorder.lr == whole.recorder.lr[6 * epoch :]


def test_a_cool_down_follows_new_groups_and_a_new_lr(tmp_path):
    schedule = [steps('WarmupAnnealingLR'), cool_down(begin=8)]
    whole = train(tmp_path, param_scheduler=schedule)
    wrapper = optim('Grouped', dict(type='AdamW', lr=0.02))
    path = tmp_path / 'epoch_2.pth'
    resumed = train(tmp_path / 'b', path, param_scheduler=schedule, optim_wrapper=wrapper)
    assert rates(resumed, 'embed.weight') == pytest.approx([2 * lr for lr in rates(whole)[12:]])


def test_a_plain_loop_cools_down_from_wherever_it_is():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    seen = []
    for lr in (0.5, 0.25):
        optimizer.param_groups[0]['lr'] = lr
        scheduler = WarmupAnnealingLR(optimizer, curve='linear', end=2, from_present=True)
        for _ in range(2):
            seen.append(optimizer.param_groups[0]['lr'])
            optimizer.step()
            scheduler.step()
    assert seen == [0.5, 0.25, 0.25, 0.125]


@pytest.mark.parametrize(
    ('schedule', 'message'),
    [
        (cool_down(warmup=2), 'takes no warm-up'),
        ([steps('WarmupAnnealingLR', warmup=2), cool_down()], 'would both set the lr'),
        (steps('WarmupAnnealingLR', curve='sqr'), "Did you mean 'sqrt'"),
    ],
)
def test_mistakes_are_refused(tmp_path, schedule, message):
    with pytest.raises(ConfigError, match=message):
        train(tmp_path, param_scheduler=schedule)


def test_wsd_takes_a_curve_for_its_decay(tmp_path):
    curve = dict(type='wsd', decay='sqrt', decay_ratio=1 / 3)
    runner = train(tmp_path, param_scheduler=steps('WarmupAnnealingLR', curve=curve))
    assert rates(runner)[:16] == [0.01] * 16
    assert rates(runner)[16:] == sqrt_curve(0.01, 8)


@pytest.mark.parametrize(
    'schedule',
    [
        PARENTS['in_warmup'],
        PARENTS['floor'],
        PARENTS['one_cycle'],
        [steps('KeepsCountLR'), steps('CosineAnnealingMomentum', eta_min=0.8)],
        [dict(type='MultiStepLR', milestones=[1, 3])],
    ],
)
@pytest.mark.parametrize('constructor', ['Default', 'Grouped'])
def test_an_unchanged_schedule_in_a_stock_file_does_not_differ(tmp_path, schedule, constructor):
    wrapper = (
        STOCK | dict(paramwise_cfg=dict(custom_keys=dict(embed={})))
        if schedule is PARENTS['one_cycle']
        else STOCK
    )
    stock = train(tmp_path, param_scheduler=schedule, optim_wrapper=wrapper, custom_hooks=[])
    path = tmp_path / 'epoch_2.pth'
    wrapper = wrapper | dict(constructor=f'{constructor}OptimWrapperConstructor')
    hook = SAFE | dict(trust=True)
    assert 'mmoptim_ext' not in load_checkpoint(str(path), trust=True)
    resumed = train(
        tmp_path / 'b', path, param_scheduler=schedule, optim_wrapper=wrapper, custom_hooks=[hook]
    )
    assert resumed.recorder.lr == stock.recorder.lr[12:]
    assert 'which differ' not in log_of(resumed)


@pytest.mark.parametrize('optimizer', ['AdamW', 'FastMuon'])
def test_a_momentum_schedule_resumes_exactly(tmp_path, optimizer):
    shared = dict(
        optim_wrapper=optim('Grouped', dict(type=optimizer, lr=0.01)),
        param_scheduler=steps('CosineAnnealingMomentum', eta_min=0.5),
    )
    whole = train(tmp_path, **shared)
    assert_same_weights(train(tmp_path / 'b', tmp_path / 'epoch_2.pth', **shared), whole)
