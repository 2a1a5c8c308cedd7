import json
import math
import re
from pathlib import Path

import pytest
import torch
from mmengine.registry import MODELS
from torch import nn
from toy_runs import (
    ToyNet,
    assert_same_weights,
    by_iteration,
    log_of,
    make_runner,
    optim,
    resume,
    train,
)

from mmoptim_ext import ConfigError
from mmoptim_ext.hooks import monitor

HOOK = dict(type='LrWdAnnealingHook', warmup_epochs=1, final_weight_decay=0.2)
SAFE = dict(type='SafeResumeHook')
EVERY_ITERATION = dict(logger=dict(type='LoggerHook', interval=1))


def spark_lr(t, warmup=6, total=24):
    if t < warmup:
        return 0.005 + 0.995 * t / warmup
    return 0.001 + 0.999 * (1 + math.cos(math.pi * (t - warmup) / (total - 1 - warmup))) / 2


def spark_decay(t, start=0.1, final=0.2, total=24):
    return final + (start - final) * (1 + math.cos(math.pi * t / (total - 1))) / 2


def scalars(runner):
    lines = (Path(runner.log_dir) / 'vis_data/scalars.json').read_text().splitlines()
    return [json.loads(line) for line in lines]


PLACES = [dict(default_hooks=dict(param_scheduler=HOOK)), dict(custom_hooks=[HOOK])]


@pytest.mark.parametrize('place', PLACES)
@pytest.mark.parametrize('runner_type', ['Runner', 'FlexibleRunner'])
def test_the_hook_gives_sparks_schedules_and_others_step_once(tmp_path, place, runner_type):
    momentum = dict(type='ExponentialMomentum', gamma=0.99, by_epoch=False)
    runner = train(tmp_path, param_scheduler=momentum, runner_type=runner_type, **place)
    for t, (lr, decay) in enumerate(zip(runner.recorder.lr, runner.recorder.decay, strict=True)):
        assert lr['head.weight'] == pytest.approx(0.01 * spark_lr(t), rel=1e-12)
        assert lr['embed.weight'] == pytest.approx(0.01 * 0.5**4 * spark_lr(t), rel=1e-12)
        assert decay['head.weight'] == pytest.approx(spark_decay(t), rel=1e-12)
        assert decay['head.bias'] == 0
    assert runner.param_schedulers[0]._global_step == 24


def test_logs_hold_the_values_that_each_iteration_used(tmp_path):
    runner = train(tmp_path, custom_hooks=[HOOK], default_hooks=EVERY_ITERATION)
    for row, lr, decay in zip(
        scalars(runner), runner.recorder.lr, runner.recorder.decay, strict=True
    ):
        assert (row['lr_min'], row['lr_max']) == (min(lr.values()), max(lr.values()))
        assert (row['wd_min'], row['wd_max']) == (0, max(decay.values()))
        assert row['base_lr'] == lr['head.weight']
    assert 'base_lr: 5.0000e-05 lr: 3.1250e-06' in log_of(runner)
    assert 'lr_m' not in log_of(runner)  # those two are the greatest and the least
    wrapper = optim('Grouped', rules=[dict(match='head', lr_mult=10)])
    log = log_of(train(tmp_path / 'b', custom_hooks=[HOOK], optim_wrapper=wrapper))
    assert 'lr_max: ' in log and 'lr_min' not in log


def test_ranges_that_say_nothing_reach_the_visualizer_but_not_the_console(tmp_path):
    runner = train(
        tmp_path,
        optim_wrapper=optim('MAR'),
        param_scheduler=dict(type='CosineAnnealingLR', by_epoch=False),
        custom_hooks=[dict(type='OptimMonitorHook')],
        default_hooks=EVERY_ITERATION,
    )
    lines = [line for line in log_of(runner).splitlines() if 'Epoch(train)' in line]
    assert {tuple(re.findall(r'(\w+): ', line)) for line in lines} == {
        ('base_lr', 'lr', 'eta', 'time', 'data_time', 'loss')
    }
    rows = scalars(runner)
    assert [(r['lr_min'], r['lr_max'], r['wd_min'], r['wd_max']) for r in rows] == [
        (lr['head.weight'], lr['head.weight'], 0, 0.1) for lr in runner.recorder.lr
    ]


def test_a_second_lr_schedule_beside_the_hook_is_an_error(tmp_path):
    with pytest.raises(ConfigError, match='LrWdAnnealingHook and MultiStepLR'):
        train(
            tmp_path, custom_hooks=[HOOK], param_scheduler=dict(type='MultiStepLR', milestones=[2])
        )


@pytest.mark.parametrize('explicit', [False, True])
def test_the_hook_resumes_exactly(tmp_path, explicit):
    overrides = dict(custom_hooks=[HOOK, SAFE], auto_scale_lr=dict(enable=True, base_batch_size=8))
    whole = train(tmp_path, **overrides)
    resumed = resume(tmp_path / 'again', tmp_path / 'epoch_2.pth', explicit, **overrides)
    assert resumed.recorder.lr == whole.recorder.lr[12:]
    assert_same_weights(resumed, whole)


def test_the_hook_follows_a_longer_run_and_says_so(tmp_path):
    train(tmp_path, custom_hooks=[HOOK, SAFE])
    longer = dict(custom_hooks=[HOOK, SAFE], train_cfg=dict(by_epoch=True, max_epochs=5))
    resumed = train(tmp_path / 'again', tmp_path / 'epoch_4.pth', **longer)
    assert resumed.recorder.lr[0]['head.weight'] == pytest.approx(0.01 * spark_lr(24, total=30))


@MODELS.register_module(force=True)
class TwoOptimizerNet(ToyNet):
    def train_step(self, data, optim_wrapper):
        loss = self(**data)['loss']
        loss.backward()
        for wrapper in optim_wrapper.values():
            wrapper.step()
        self.zero_grad()
        return {'loss': loss}


@pytest.mark.parametrize(
    'schedule',
    [
        dict(custom_hooks=[HOOK, SAFE]),
        dict(param_scheduler=dict(type='WarmupAnnealingLR', warmup=1, start_ratio=0.1)),
    ],
)
def test_each_of_several_optimizers_is_scheduled_and_resumed(tmp_path, schedule):
    def run(work_dir, resume_from=None):
        wrappers = dict(
            constructor='MAROptimWrapperConstructor',
            blocks=dict(optimizer=dict(type='AdamW', lr=0.01)),
            head=dict(optimizer=dict(type='SGD', lr=0.1, momentum=0.9)),
        )
        runner = make_runner(
            work_dir,
            resume_from,
            model=dict(type='TwoOptimizerNet'),
            optim_wrapper=wrappers,
            **schedule,
        )
        runner.hooks.remove(runner.recorder)
        runner.train()
        return runner

    whole = run(tmp_path)
    assert_same_weights(run(tmp_path / 'again', tmp_path / 'epoch_2.pth'), whole)
    blocks, head = (
        whole.message_hub.get_scalar(f'train/{n}.lr').data[0] for n in ('blocks', 'head')
    )
    assert head == pytest.approx(10 * blocks)
    assert len(set(head)) > 2


def test_the_monitor_reports_the_norms_of_each_layer(tmp_path):
    sgd = optim('Grouped', dict(type='SGD', lr=0.1))
    hooks = [dict(type='OptimMonitorHook', interval=1)]
    runner = train(tmp_path, optim_wrapper=sgd, custom_hooks=hooks, **by_iteration(1))
    row = next(row for row in scalars(runner) if 'grad_norm/head' in row)
    before, after = (
        nn.utils.parameters_to_vector(m.blocks[1].parameters()) for m in (ToyNet(), runner.model)
    )
    moved = (after - before).norm().item()
    assert row['grad_norm/blocks.1'] == pytest.approx(moved / 0.1, rel=1e-4)
    assert row['update_ratio/blocks.1'] == pytest.approx(moved / before.norm().item(), rel=1e-4)


def test_the_monitor_touches_tensors_only_at_its_interval_and_changes_nothing(
    tmp_path, monkeypatch
):
    calls = []
    norms = monitor._norms
    monkeypatch.setattr(monitor, '_norms', lambda tensors: calls.append(1) or norms(tensors))
    overrides = dict(
        optim_wrapper=optim(wrapper=dict(accumulative_counts=3)),
        param_scheduler=dict(type='CosineAnnealingLR', by_epoch=False),
    )
    watched = train(
        tmp_path, custom_hooks=[dict(type='OptimMonitorHook', interval=10)], **overrides
    )
    assert [row['step'] for row in scalars(watched) if 'grad_norm/head' in row] == [12, 21]
    assert len(calls) == 2 * 3
    assert_same_weights(watched, train(tmp_path, **overrides))


@MODELS.register_module(force=True)
class FaultyNet(ToyNet):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(2, 2, bias=False)
        self.blocks[1].bias.register_hook(lambda grad: torch.full_like(grad, math.nan))


def test_the_monitor_names_bad_and_missing_gradients(tmp_path):
    runner = train(
        tmp_path,
        model=dict(type='FaultyNet'),
        optim_wrapper=optim('MAR', wrapper=dict(clip_grad=dict(max_norm=1))),
        custom_hooks=[dict(type='OptimMonitorHook', interval=1)],
        **by_iteration(3),
    )
    log = log_of(runner)
    assert 'iteration 1 the gradient of blocks.1.bias is not finite' in log
    assert log.count('never got a gradient: spare.weight.') == 1


def test_the_console_shows_a_decay_that_changes_and_the_ranges_follow_the_hierarchy(tmp_path):
    runner = train(
        tmp_path,
        optim_wrapper=optim('MAR'),
        param_scheduler=dict(type='LinearParamScheduler', param_name='weight_decay', end=2),
        custom_hooks=[dict(type='OptimMonitorHook')],
        log_processor=dict(log_with_hierarchy=True),
        default_hooks=EVERY_ITERATION,
    )
    assert 'wd_max: 1.0000e-01' in log_of(runner) and 'wd_min' not in log_of(runner)
    logged = [row['train/wd_max'] for row in scalars(runner)]
    assert logged == [decay['head.weight'] for decay in runner.recorder.decay]
