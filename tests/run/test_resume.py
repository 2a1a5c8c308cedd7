"""SafeResumeHook, through real runners."""

import re
from pathlib import Path

import pytest
from toy_runs import (
    VALIDATION,
    assert_same_weights,
    by_iteration,
    loader,
    log_of,
    make_runner,
    optim,
    resume,
    train,
)

from mmoptim_ext import ConfigError

RUNNERS = pytest.mark.parametrize('runner_type', ['Runner', 'FlexibleRunner'])
RANDOM = dict(model=dict(type='ToyNet', dropout=0.3), **VALIDATION)
STOCK = [
    dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=9),
    dict(type='CosineAnnealingLR', by_epoch=False, begin=9, eta_min_ratio=0.1),
]


@RUNNERS
@pytest.mark.parametrize('save_best', [None, 'toy/loss'])
def test_dropout_augmentation_and_bf16_resume_bit_for_bit(tmp_path, runner_type, save_best):
    overrides = dict(
        runner_type=runner_type,
        train_dataloader=loader(noise=0.1),
        optim_wrapper=optim(
            wrapper=dict(type='AutocastOptimWrapper', dtype='bfloat16', accumulative_counts=2)
        ),
        param_scheduler=STOCK,
        default_hooks=dict(checkpoint=dict(type='CheckpointHook', interval=1, save_best=save_best)),
        **RANDOM,
    )
    whole = train(tmp_path, **overrides)
    resumed = train(tmp_path / 'again', tmp_path / 'epoch_1.pth', **overrides)
    assert_same_weights(resumed, whole)
    assert 'exact' not in log_of(resumed)


@RUNNERS
def test_the_iteration_loop_resumes_bit_for_bit(tmp_path, runner_type):
    overrides = by_iteration(16, 5, val_interval=5) | RANDOM | dict(runner_type=runner_type)
    overrides['train_dataloader']['dataset']['noise'] = 0.1
    whole = train(tmp_path, **overrides)
    assert_same_weights(train(tmp_path / 'again', tmp_path / 'iter_5.pth', **overrides), whole)


@pytest.mark.parametrize(
    'schedulers',
    [
        STOCK,
        dict(type='MultiStepLR', milestones=[1, 3]),
        dict(
            type='OneCycleLR',
            eta_max=[0.05 / 2**n for n in (4, 4, 3, 3, 2, 2, 1, 1, 0, 0, 0)],
            by_epoch=False,
        ),
        dict(type='CosineAnnealingMomentum', eta_min=0.5),
        dict(type='ReduceOnPlateauLR', monitor='toy/loss', patience=9),
    ],
)
@pytest.mark.parametrize('explicit', [False, True])
def test_stock_schedulers_resume_exactly(tmp_path, schedulers, explicit):
    overrides = dict(param_scheduler=schedulers, **VALIDATION)
    whole = train(tmp_path, **overrides)
    resumed = resume(tmp_path / 'again', tmp_path / 'epoch_1.pth', explicit, **overrides)
    assert resumed.recorder.lr == whole.recorder.lr[6:]
    assert_same_weights(resumed, whole)


@RUNNERS
def test_a_run_switches_from_the_stock_constructor(tmp_path, runner_type):
    keys = dict(bias_decay_mult=0, custom_keys=dict(head=dict(lr_mult=3)))
    shared = dict(param_scheduler=STOCK, runner_type=runner_type)
    whole = train(tmp_path, optim_wrapper=optim('Default', **keys), **shared)
    switched = train(
        tmp_path / 'again',
        tmp_path / 'epoch_2.pth',
        optim_wrapper=optim('Grouped', **keys),
        **shared,
    )
    assert switched.recorder.lr == whole.recorder.lr[12:]
    assert_same_weights(switched, whole, 1e-6)


@RUNNERS
def test_changed_stock_schedulers_follow_the_config(tmp_path, runner_type):
    train(tmp_path, param_scheduler=STOCK, runner_type=runner_type)
    changed = dict(
        runner_type=runner_type,
        param_scheduler=STOCK,
        train_cfg=dict(by_epoch=True, max_epochs=6),
        optim_wrapper=optim('MAR', dict(type='AdamW', lr=0.02)),
    )
    resumed = train(tmp_path / 'again', tmp_path / 'epoch_4.pth', **changed)
    assert resumed.recorder.lr == train(tmp_path / 'whole', **changed).recorder.lr[24:]
    assert 'CosineAnnealingLR end 24 -> 36' in log_of(resumed)


@pytest.mark.parametrize('order', [1, -1])
def test_another_kind_of_scheduler_needs_new_schedule(tmp_path, order):
    before, after = [dict(type='CosineAnnealingLR'), dict(type='WarmupAnnealingLR')][::order]
    train(tmp_path, param_scheduler=before)
    path = tmp_path / 'epoch_2.pth'
    with pytest.raises(ConfigError, match=f'{before["type"]} where the config has {after["type"]}'):
        train(tmp_path / 'a', path, param_scheduler=after)
    hooks = [dict(type='SafeResumeHook', new_schedule=True)]
    resumed = train(tmp_path / 'b', path, param_scheduler=after, custom_hooks=hooks)
    assert resumed.recorder.lr == train(tmp_path / 'c', param_scheduler=after).recorder.lr[12:]


def test_load_from_takes_the_weights_and_no_progress(tmp_path):
    train(tmp_path, param_scheduler=STOCK)
    scheduler = dict(type='WarmupAnnealingLR', warmup=1, convert_to_iter_based=True)
    runner = train(
        tmp_path / 'b', load_from=str(tmp_path / 'epoch_2.pth'), param_scheduler=scheduler
    )
    assert [step['head.weight'] for step in runner.recorder.lr[::6]][:2] == [0, 0.01]


def test_another_seed_and_a_missing_optimizer_state_are_reported(tmp_path):
    weights_only = dict(type='CheckpointHook', interval=1, save_optimizer=False)
    train(tmp_path, default_hooks=dict(checkpoint=weights_only))
    log = log_of(train(tmp_path / 'again', tmp_path / 'epoch_3.pth', randomness=dict(seed=1)))
    assert 'set randomness=dict(seed=0)' in log
    assert 'has no optimizer state' in log


@RUNNERS
@pytest.mark.parametrize(
    'schedule',
    [
        dict(param_scheduler=dict(type='WarmupAnnealingLR', by_epoch=False)),
        dict(param_scheduler=dict(type='CosineAnnealingLR', by_epoch=False)),
        dict(custom_hooks=[dict(type='LrWdAnnealingHook'), dict(type='SafeResumeHook')]),
    ],
)
def test_a_larger_batch_keeps_its_place_on_the_schedule(tmp_path, runner_type, schedule):
    train(tmp_path, runner_type=runner_type, **schedule)
    larger = dict(train_dataloader=loader(8), runner_type=runner_type, **schedule)
    resumed = train(tmp_path / 'again', tmp_path / 'epoch_2.pth', **larger)
    assert resumed.recorder.lr == train(tmp_path / 'whole', **larger).recorder.lr[6:]
    assert 'an epoch had 6 iterations and now has 3' in log_of(resumed)


def tenth(name):
    return optim('Grouped', rules=[dict(match=name, lr_mult=0.1)])


def warmup_then_stock(end_ratio):
    ours = dict(type='WarmupAnnealingLR', end=2, end_ratio=end_ratio)
    return [ours, dict(type='ExponentialLR', gamma=0.5, begin=2)]


FLOOR = dict(param_scheduler=dict(type='CosineAnnealingLR', eta_min=5e-4))
OURS = dict(param_scheduler=dict(type='WarmupAnnealingLR'))
HELD = FLOOR | dict(optim_wrapper=optim(rules=[dict(match='embed', freeze_until=9)]))
NO_OPTIMIZER = dict(checkpoint=dict(type='CheckpointHook', interval=1, save_optimizer=False))


@pytest.mark.parametrize(
    ('before', 'after'),
    [
        (FLOOR | dict(optim_wrapper=tenth('embed')), FLOOR | dict(optim_wrapper=tenth('head'))),
        (
            dict(param_scheduler=warmup_then_stock(0.5)),
            dict(param_scheduler=warmup_then_stock(0.1)),
        ),
        (
            OURS | dict(optim_wrapper=optim('Default')),
            OURS | dict(optim_wrapper=optim('Default', dict(type='AdamW', lr=0.5))),
        ),
        (HELD | dict(default_hooks=NO_OPTIMIZER), HELD),
    ],
)
def test_the_lr_is_always_the_one_that_the_config_would_have_reached(tmp_path, before, after):
    train(tmp_path, **before)
    resumed = train(tmp_path / 'again', tmp_path / 'epoch_3.pth', **after)
    assert resumed.recorder.lr == train(tmp_path / 'whole', **after).recorder.lr[18:]
    assert resumed.model.embed.weight in resumed.optim_wrapper.optimizer.state


def test_an_empty_list_of_schedulers_and_publishing_work(tmp_path):
    hooks = dict(checkpoint=dict(type='CheckpointHook', interval=1, published_keys='state_dict'))
    whole = train(tmp_path, param_scheduler=[], default_hooks=hooks)
    assert_same_weights(next(tmp_path.glob('epoch_4-*.pth')), whole)
    runner = make_runner(tmp_path / 'again', param_scheduler=[])
    runner.resume(str(tmp_path / 'epoch_3.pth'))
    assert_same_weights(runner.train(), whole)


# No dropout: its masks differ from one build of torch to another.
FIXTURE = dict(
    optim_wrapper=optim(rules=[dict(match='embed', freeze_until=15)]),
    param_scheduler=[
        dict(type='WarmupAnnealingLR', warmup=4, by_epoch=False),
        dict(type='AnnealingWeightDecay', final_weight_decay=0.3, by_epoch=False),
    ],
)


@pytest.mark.parametrize('path', sorted(Path(__file__).parents[1].glob('fixtures/format_*.pth')))
def test_every_released_format_resumes_whole(tmp_path, path):
    """Each fixture is `epoch_2.pth` of a run of FIXTURE. Never write one again: add one."""
    whole, resumed = train(tmp_path / 'a', **FIXTURE), train(tmp_path / 'b', path, **FIXTURE)
    assert resumed.recorder.lr == whole.recorder.lr[12:]
    assert_same_weights(resumed, whole, 1e-5)
    assert not re.search('not exact|random state|Resuming', log_of(resumed))


@RUNNERS
def test_a_batch_traded_for_accumulation_keeps_its_update(tmp_path, runner_type):
    def run(name, counts, resume_from=None):
        overrides = by_iteration(8 * counts, 4 * counts)
        overrides['train_dataloader']['batch_size'] = 4 // counts
        return train(
            tmp_path / name,
            resume_from,
            runner_type=runner_type,
            optim_wrapper=optim(wrapper=dict(accumulative_counts=counts)),
            param_scheduler=dict(type='WarmupAnnealingLR', per_update=True, by_epoch=False),
            **overrides,
        )

    whole = run('whole', 1)
    resumed = run('again', 2, tmp_path / 'whole/iter_4.pth')
    assert resumed.recorder.lr[1::2] == whole.recorder.lr[4:]
    assert_same_weights(resumed, whole, tolerance=1e-5)
