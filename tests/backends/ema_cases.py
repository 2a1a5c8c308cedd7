"""Checks of FastEMAHook on every rank, with plain DDP as the oracle. See strategy_cases.py."""

import pytest
import torch
import torch.distributed as dist
from distributed_cases import CLIP, run_named_cases, sharded
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from strategy_cases import OddNet, first, recipe, refusal, train
from toy_runs import VALIDATION, loader, make_runner

from mmoptim_ext import FastEMAHook, load_checkpoint

EMA = dict(type='FastEMAHook', momentum=0.2, update_buffers=True)
BEST = dict(checkpoint=dict(type='CheckpointHook', interval=1, save_best='toy/loss'))


@HOOKS.register_module(force=True)
class NotesAverage(Hook):
    def after_val_epoch(self, runner, metrics=None):
        (hook,) = (hook for hook in runner.hooks if isinstance(hook, FastEMAHook))
        weights = (shadow for shadow in hook.ema_model.tracked if not shadow.is_buffer)
        NotesAverage.bytes = torch.tensor(sum(shadow.average.nbytes for shadow in weights))
        NotesAverage.score = metrics['toy/loss']


def assert_same_file(path, other, tolerance=0.0):
    for key in ('state_dict', 'ema_state_dict'):
        both = (dict(load_checkpoint(str(p))[key]) for p in (path, other))
        torch.testing.assert_close(*both, rtol=0, atol=tolerance)


def settings(engine):
    hooks = [EMA, dict(type='NotesAverage'), dict(type='Mishap', nan_at=[2])]
    wrapper = recipe(engine, wrapper=dict(CLIP, accumulative_counts=2))
    return dict(optim_wrapper=wrapper, custom_hooks=hooks, default_hooks=BEST, **VALIDATION)


def averages_as_ddp_does(folder, engine):
    own = train(folder / 'own', engine, **settings(engine))
    score, kept = NotesAverage.score, NotesAverage.bytes.clone()
    plain = train(folder / 'ddp', 'ddp', **settings(engine))
    assert_same_file(own, plain, 1e-5)
    assert_same_file(*(next(path.parent.glob('best_*')) for path in (own, plain)), 1e-5)
    best = load_checkpoint(str(plain))['message_hub']['runtime_info']['best_score']
    assert score == pytest.approx(best, rel=1e-4)

    trained = sum(p.numel() for name, p in OddNet().named_parameters() if 'blocks.0' not in name)
    assert kept < 3 * trained
    dist.all_reduce(kept)
    assert kept == 4 * trained

    resumed = train(folder / 'resumed', engine, '--resume', first(own), **settings(engine))
    assert_same_file(resumed, own)


def equals_the_stock_hook(folder):
    """That one runs under Runner, since FlexibleRunner crashes it."""
    stock = dict(runner_type='Runner', custom_hooks=[EMA | dict(type='EMAHook')])
    arguments = dict(model=dict(type='NormNet'), optim_wrapper=recipe('ddp'), **VALIDATION)
    plain = [EMA | dict(debias=False)]
    expected = train(folder / 'stock', 'runner', **stock, **arguments)
    assert_same_file(train(folder / 'own', 'ddp', custom_hooks=plain, **arguments), expected)


def gathers_for_a_save_in_a_plain_script(folder):
    ends = []
    for name in ('plain', 'zero'):
        optimizer = dict(type='AdamW', lr=0.01)
        runner = make_runner(
            folder / name,
            launcher='pytorch',
            env_cfg=dict(dist_cfg=dict(backend='gloo')),
            model_wrapper_cfg=dict(type='MMDistributedDataParallel', device_ids=None),
            train_dataloader=loader(2),
            train_cfg=dict(by_epoch=True, max_epochs=2),
            optim_wrapper=dict(optimizer=sharded(optimizer) if name == 'zero' else optimizer),
            custom_hooks=[EMA, dict(type='ZeroCheckpointHook')],
            default_hooks=BEST,
            **VALIDATION,
        )
        runner.train()
        dist.barrier()
        ends.append(folder / name / 'epoch_1.pth')
    assert_same_file(*ends, 1e-6)


def refuses_the_stock_hook(folder, engine, words):
    assert words in refusal(folder, engine, custom_hooks=[dict(type='EMAHook')])


def is_refused(folder, engine):
    assert 'cannot work under DeepSpeed' in refusal(folder, engine, custom_hooks=[EMA])


if __name__ == '__main__':
    run_named_cases(globals())
