"""A schedule-free optimizer under SafeResumeHook. As a script, this file is one rank."""

import datetime
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from mmengine.hooks import Hook
from mmengine.registry import OPTIMIZERS
from processes import run_ranks
from toy_runs import (
    VALIDATION,
    ToyData,
    ToyNet,
    assert_same_weights,
    build,
    loader,
    make_runner,
    optim,
    weights,
)

from mmoptim_ext import ConfigError
from mmoptim_ext.compat.strategies import DeepSpeedOptimWrapper
from mmoptim_ext.update.controller import Controller
from mmoptim_ext.update.modes import Modes

AdamWScheduleFree = pytest.importorskip('schedulefree').AdamWScheduleFree
OPTIMIZERS.register_module(module=AdamWScheduleFree, force=True)
PLAIN = dict(type='AdamWScheduleFree', lr=0.02)
SHARDED = PLAIN | dict(type='ZeroShardedOptimizer', optimizer_type='AdamWScheduleFree')


class Witness(Hook):
    """Notes the weights that validation gets, and sends this process a signal in one iteration."""

    def __init__(self, signal_in):
        self.signal_in, self.validated = signal_in, {}

    def before_train_iter(self, runner, **_):
        if runner.iter + 1 == self.signal_in:
            os.kill(os.getpid(), signal.SIGUSR1)

    def before_val_iter(self, runner, **_):
        model = getattr(runner.model, 'module', runner.model)
        self.validated[runner.iter] = {k: v.clone() for k, v in model.state_dict().items()}


def run(folder, resume_from=None, signal_in=None, **overrides):
    """Two epochs of six updates, on the same batches at any number of ranks."""
    settings = dict(
        optim_wrapper=optim('Grouped', PLAIN),
        train_dataloader=loader(2 if dist.is_initialized() else 4, shuffle=False),
        train_cfg=dict(by_epoch=True, max_epochs=2),
    )
    runner = make_runner(folder, resume_from, **settings | overrides)
    runner.register_hook(witness := Witness(signal_in))
    runner.train()
    if dist.is_initialized():
        dist.barrier()
    return getattr(runner.model, 'module', runner.model), witness.validated


def average_after(updates):
    model = ToyNet()
    optimizer = AdamWScheduleFree(model.parameters(), lr=0.02)
    optimizer.train()
    for batch in ([*torch.utils.data.DataLoader(ToyData(), 4)] * 2)[:updates]:
        optimizer.zero_grad()
        model(**batch)['loss'].backward()
        optimizer.step()
    optimizer.eval()
    return model


def check(folder, tolerance=0.0, **overrides):
    best = dict(checkpoint=dict(type='CheckpointHook', interval=1, save_best='toy/loss'))
    whole, validated = run(folder / 'a', default_hooks=best, **VALIDATION, **overrides)
    assert_same_weights(whole, average_after(12), tolerance)
    assert_same_weights(folder / 'a/epoch_1.pth', average_after(6), tolerance)
    torch.testing.assert_close(
        validated[6], dict(weights(folder / 'a/epoch_1.pth')), rtol=0, atol=0
    )
    assert_same_weights(run(folder / 'b', folder / 'a/epoch_1.pth', **overrides)[0], whole)

    never = dict(checkpoint=dict(type='CheckpointHook', interval=-1, save_last=False))
    assert_same_weights(run(folder / 'c', None, 4, default_hooks=never, **overrides)[0], whole)
    (on_signal,) = (folder / 'c').glob('*.pth')
    assert_same_weights(on_signal, average_after(4), tolerance)
    assert_same_weights(run(folder / 'd', on_signal, **overrides)[0], whole)


@pytest.mark.parametrize(
    'overrides',
    [
        {},
        dict(runner_type='FlexibleRunner'),
        dict(optim_wrapper=dict(optimizer=PLAIN)),
    ],
    ids=['runner', 'flexible runner', 'stock constructor'],
)
def test_validation_and_checkpoints_get_the_average_and_leave_no_trace(overrides, tmp_path):
    check(tmp_path, **overrides)


def test_the_same_holds_under_zero(tmp_path):
    statuses, output = run_ranks(2, __file__, tmp_path)
    assert statuses == [0, 0], output[-3000:]


def test_without_the_hook_a_runner_is_refused(tmp_path):
    runner = make_runner(tmp_path, optim_wrapper=optim('Grouped', PLAIN), custom_hooks=[])
    with pytest.raises(ConfigError, match='not their average.*SafeResumeHook'):
        runner.train()
    assert_same_weights(runner, ToyNet())


def test_a_plain_loop_calls_eval_itself():
    wrapper = build(model := ToyNet(), 'Grouped', PLAIN)
    for batch in torch.utils.data.DataLoader(ToyData(), 4):
        wrapper.update_params(model(**batch)['loss'])
    wrapper.optimizer.eval()
    assert_same_weights(model, average_after(6))


def test_deepspeed_is_refused():
    optimizer = AdamWScheduleFree(ToyNet().parameters())
    wrapper = DeepSpeedOptimWrapper(optimizer)
    with pytest.raises(ConfigError, match='AdamWScheduleFree cannot work under DeepSpeed'):
        Controller.of(wrapper).add(Modes(optimizer))


if __name__ == '__main__':
    dist.init_process_group('gloo', timeout=datetime.timedelta(seconds=60))
    check(
        Path(sys.argv[1]),
        tolerance=1e-5,
        optim_wrapper=optim('Grouped', SHARDED),
        custom_hooks=[dict(type='SafeResumeHook'), dict(type='ZeroCheckpointHook')],
        launcher='pytorch',
        model_wrapper_cfg=dict(type='MMDistributedDataParallel', device_ids=None),
    )
    dist.barrier()  # as our commands do, so that no collective is still running
    dist.destroy_process_group()
