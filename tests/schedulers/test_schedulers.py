import math
import random

import pytest
import torch
from mmengine.optim import CosineAnnealingLR, LinearLR, MultiStepLR, OptimWrapper
from toy_runs import (
    build,
    by_iteration,
    log_of,
    make_runner,
    optim,
    resume,
    train,
)

from mmoptim_ext import AnnealingWeightDecay, ConfigError, WarmupAnnealingLR
from mmoptim_ext.registry import CURVES

pytestmark = pytest.mark.filterwarnings('ignore:Detected call')
HEAD_GROUP = dict(rules=[dict(match='head', group='head')])


def plain(lr=1.0):
    return OptimWrapper(torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=lr))


def trace(wrapper, schedulers, steps, key='lr', group=0):
    values = []
    for _ in range(steps):
        values.append(wrapper.param_groups[group][key])
        for scheduler in schedulers:
            scheduler.step()
    return values


def curve(steps, **arguments):
    wrapper = plain()
    return trace(wrapper, [WarmupAnnealingLR(wrapper, by_epoch=False, **arguments)], steps)


def ours(**arguments):
    return dict(type='WarmupAnnealingLR', by_epoch=False) | arguments


def head_lr(runner):
    return [step['head.weight'] for step in runner.recorder.lr]


def exactly(values):
    return pytest.approx(values, rel=1e-12, abs=0)


@pytest.mark.parametrize('name', ['linear', 'cosine', 'constant'])
@pytest.mark.parametrize('warmup', [0, 1, 13, 99])
def test_curves_equal_transformers(name, warmup):
    optimization = pytest.importorskip('transformers.optimization')
    warmup = 0 if name == 'constant' else warmup
    theirs = plain().optimizer
    oracle = optimization.get_scheduler(name, theirs, warmup, num_training_steps=100)
    assert curve(100, curve=name, warmup=warmup, end=100) == exactly(trace(theirs, [oracle], 100))


@pytest.mark.parametrize(
    ('arguments', 'expected'),
    [
        (dict(end=1), [1, 0, 0]),
        (dict(end=1, endpoint=True), [1, 0, 0]),
        (dict(end=4, warmup=3, endpoint=True, start_ratio=0.25), [0.25, 0.5, 0.75, 1, 0, 0]),
        (dict(end=4, warmup=4), [0, 0.25, 0.5, 0.75, 1, 1]),
        (dict(end=4, warmup_ratio=0.5, curve='linear', end_ratio=0.5), [0, 0.5, 1, 0.75, 0.5, 0.5]),
        (dict(begin=2, end=4, curve='linear'), [1, 1, 1, 0.5, 0, 0]),
        (dict(end=6, curve=dict(type='wsd', decay_ratio=0.5)), [1, 1, 1, 1, 2 / 3, 1 / 3, 0]),
        (dict(end=2, curve=lambda p: 1 - p * p, end_ratio='1e-1'), [1, 0.775, 0.1]),
    ],
)
def test_edges_give_these_values(arguments, expected):
    assert curve(len(expected), **arguments) == pytest.approx(expected)


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (dict(), 'needs an `end`'),
        (dict(end=10, warmup=500), 'by_epoch=False'),
        (dict(end=10, warmup=0.1), 'warmup_ratio'),
        (dict(end=10, warmup=1, warmup_ratio=0.1), 'not both'),
        (dict(end=10, curve='cosin'), "Did you mean 'cosine'"),
        (dict(end=10, curve=lambda p: -p), 'finite'),
        (dict(end=10, groups='haed'), "Did you mean 'head'"),
        (dict(end=10, per_update=True), 'by_epoch=False'),
        (dict(end=10, end_ratio=2), 'end_ratio'),
        (dict(begin=10, end=10), 'after begin'),
    ],
)
def test_mistakes_are_refused_when_built(arguments, message):
    with pytest.raises(ConfigError, match=message):
        WarmupAnnealingLR(build(**HEAD_GROUP), **arguments)


def test_a_registered_curve_is_found_by_name():
    CURVES.register_module('square', force=True, module=lambda p: (1 - p) ** 2)
    assert curve(3, end=2, curve='square') == [1, 0.25, 0]


@pytest.mark.parametrize('seed', range(10))
def test_ratios_hold_and_zero_stays_zero(seed):
    rng = random.Random(seed)
    wrapper = build(rules=[dict(match='embed', lr_mult=0), dict(match='head', decay_mult=3)])
    end = rng.randint(2, 30)
    shared = dict(
        curve=rng.choice(['cosine', 'linear', 'wsd']), endpoint=rng.random() < 0.5, end=end
    )
    schedulers = [
        WarmupAnnealingLR(wrapper, warmup=rng.randint(0, end), end_ratio=rng.random(), **shared),
        AnnealingWeightDecay(wrapper, rng.random(), **shared),
    ]
    *groups, base = wrapper.param_groups
    for _ in range(end + 3):
        for key in ('lr', 'weight_decay'):
            assert [g[key] for g in groups] == exactly(
                [base[key] * g[f'{key}_scale'] for g in groups]
            )
        for scheduler in schedulers:
            scheduler.step()


def test_decay_of_stock_groups_anneals_by_their_factors():
    wrapper = build(
        None, 'Default', bias_decay_mult=0, custom_keys={'head.weight': dict(decay_mult=2)}
    )
    AnnealingWeightDecay(wrapper, 0.4, end=2).seek(2)
    decays = [group['weight_decay'] for group in wrapper.optimizer.param_groups]
    assert (decays[0], decays[1], decays[-2]) == (0.4, 0, 0.8)


def test_decay_can_rise_from_zero():
    wrapper = build(None, 'MAR', dict(type='AdamW', lr=1))
    AnnealingWeightDecay(wrapper, 0.4, end=2).seek(2)
    assert [group['weight_decay'] for group in wrapper.optimizer.param_groups] == [0, 0.4]


def test_a_group_added_later_joins_the_schedule():
    wrapper = build()
    scheduler = WarmupAnnealingLR(wrapper, curve='linear', end=4)
    scheduler.step()
    wrapper.optimizer.add_param_group(dict(params=torch.zeros(1, requires_grad=True), lr=2.0))
    assert wrapper.get_lr()['lr'][-1] == 1.5
    scheduler.step()
    assert wrapper.optimizer.param_groups[-1]['lr'] == 1.0


@pytest.mark.parametrize('order', [1, -1])
def test_windows_hand_over_to_and_from_stock_schedulers(order):
    wrapper = plain()
    makers = [
        lambda: WarmupAnnealingLR(wrapper, warmup=2, end=2),
        lambda: MultiStepLR(wrapper, milestones=[1], gamma=0.5, begin=2, end=5),
    ]
    assert trace(wrapper, [make() for make in makers[::order]], 7) == [
        0,
        0.5,
        1,
        0.5,
        0.5,
        0.5,
        0.5,
    ]
    wrapper = plain()
    makers = [
        lambda: LinearLR(wrapper, start_factor=0.5, end=2),
        lambda: WarmupAnnealingLR(wrapper, curve='linear', begin=2, end=4),
    ]
    assert trace(wrapper, [make() for make in makers[::order]], 6) == [0.5, 1, 1, 0.5, 0, 0]


@pytest.mark.parametrize('order', [1, -1])
def test_a_named_group_has_a_schedule_of_its_own(tmp_path, order):
    schedules = [ours(curve='linear'), ours(curve='constant', groups='head')][::order]
    runner = train(tmp_path, optim_wrapper=optim('MAR', **HEAD_GROUP), param_scheduler=schedules)
    assert head_lr(runner) == [0.01] * 24
    assert runner.recorder.lr[12]['embed.weight'] == 0.005


@pytest.mark.parametrize(
    'schedules',
    [
        [ours(), ours(begin=5)],
        [ours(groups='head'), ours(groups=['head'])],
        [ours(), ours(groups='head', begin=3)],
        [dict(type='WarmupAnnealingLR'), ours(groups='head', end=4)],
        [dict(type='LinearLR', by_epoch=False, end=5), ours()],
        [ours(), dict(type='MultiStepLR', milestones=[3])],
        [ours(end=7), dict(type='CosineAnnealingLR', begin=1)],
    ],
)
def test_schedules_that_fight_stop_the_run_before_an_update(tmp_path, schedules):
    runner = make_runner(tmp_path, optim_wrapper=optim(**HEAD_GROUP), param_scheduler=schedules)
    with pytest.raises(ConfigError, match='would both set the lr'):
        runner.train()
    assert runner.recorder.lr == []


@pytest.mark.parametrize('order', [1, -1])
def test_a_fight_in_a_plain_loop_is_found_before_an_update(order):
    wrapper = plain()
    _alive = [kind(wrapper, end=5) for kind in (WarmupAnnealingLR, CosineAnnealingLR)[::order]]
    with pytest.raises(ConfigError, match='would both set the lr'):
        wrapper.step()


def test_a_plain_loop_may_change_the_lr_between_steps():
    optimizer = plain().optimizer
    scheduler = WarmupAnnealingLR(optimizer, curve='linear', warmup=1, end=5)
    optimizer.step()
    optimizer.param_groups[0]['lr'] = 7
    assert trace(optimizer, [scheduler], 3) == [7, 1, 0.75]


def test_iterations_of_warmup_hand_over_to_stock_epochs(tmp_path):
    schedules = [ours(warmup=6, end=6), dict(type='MultiStepLR', milestones=[1], begin=1)]
    values = head_lr(train(tmp_path, param_scheduler=schedules))
    assert values[5:7] + values[12:13] == pytest.approx([0.01 * 5 / 6, 0.01, 0.001])


@pytest.mark.parametrize('runner_type', ['Runner', 'FlexibleRunner'])
def test_end_comes_from_the_runner_in_each_unit(tmp_path, runner_type):
    def values(scheduler, **overrides):
        runner = train(tmp_path, param_scheduler=scheduler, runner_type=runner_type, **overrides)
        return head_lr(runner)

    expected = [0.01 * t / 3 if t < 3 else 0.01 * (24 - t) / 21 for t in range(24)]
    converted = ours(curve='linear', warmup=0.5, by_epoch=True, convert_to_iter_based=True)
    assert values(converted) == exactly(expected)
    assert values(ours(curve='linear', warmup=3), **by_iteration(24)) == exactly(expected)
    by_epoch = values(dict(type='WarmupAnnealingLR', curve='linear'))
    assert by_epoch == exactly([0.01 * (1 - t // 6 / 4) for t in range(24)])


@pytest.mark.parametrize('runner_type', ['Runner', 'FlexibleRunner'])
@pytest.mark.parametrize('warmup', [dict(warmup=10), dict(warmup_ratio=0.1)])
def test_per_update_makes_accumulation_invisible(tmp_path, runner_type, warmup):
    def values(batch, counts):
        overrides = by_iteration(100 * counts)
        overrides['train_dataloader']['batch_size'] = batch
        runner = train(
            tmp_path,
            runner_type=runner_type,
            optim_wrapper=optim(wrapper=dict(accumulative_counts=counts)),
            param_scheduler=ours(per_update=True, **warmup),
            **overrides,
        )
        return head_lr(runner)[counts - 1 :: counts]

    assert values(2, 4) == values(8, 1)


def test_per_update_converts_epochs(tmp_path):
    scheduler = ours(
        curve='linear', warmup=1, by_epoch=True, convert_to_iter_based=True, per_update=True
    )
    runner = train(
        tmp_path,
        optim_wrapper=optim(wrapper=dict(accumulative_counts=3)),
        param_scheduler=scheduler,
    )
    assert head_lr(runner)[2::3] == pytest.approx(
        [0, 0.005] + [0.01 * n / 6 for n in range(6, 0, -1)]
    )


@pytest.mark.parametrize('saved_at', [2, 5, 11])
@pytest.mark.parametrize('explicit', [False, True])
def test_resume_is_exact_at_any_step(tmp_path, saved_at, explicit):
    decay = dict(type='AnnealingWeightDecay', final_weight_decay=0.5, by_epoch=False)
    overrides = dict(param_scheduler=[ours(warmup=5), decay], **by_iteration(12, saved_at))
    whole = train(tmp_path, **overrides)
    resumed = resume(tmp_path / 'again', tmp_path / f'iter_{saved_at}.pth', explicit, **overrides)
    assert resumed.recorder.lr == whole.recorder.lr[saved_at:]
    assert resumed.recorder.decay == whole.recorder.decay[saved_at:]


def test_resuming_with_more_epochs_follows_the_longer_curve(tmp_path):
    train(tmp_path, param_scheduler=ours())
    longer = dict(param_scheduler=ours(), train_cfg=dict(by_epoch=True, max_epochs=8))
    resumed = train(tmp_path / 'again', tmp_path / 'epoch_4.pth', **longer)
    assert head_lr(resumed) == exactly(
        [0.005 * (1 + math.cos(math.pi * t / 48)) for t in range(24, 48)]
    )
    assert 'end 24 -> 48' in log_of(resumed)


def test_the_state_of_another_scheduler_is_refused_by_name():
    scheduler = WarmupAnnealingLR(build(), end=5)
    for other in (CosineAnnealingLR(build(), end=5), AnnealingWeightDecay(build(), 1, end=5)):
        with pytest.raises(ConfigError, match=f'state of {type(other).__name__} where'):
            scheduler.load_state_dict(other.state_dict())


@pytest.mark.parametrize(
    'scheduler',
    [
        dict(type='WarmupAnnealingLR', warmup=1),
        dict(type='AnnealingWeightDecay', final_weight_decay=0.2),
    ],
)
def test_the_iteration_loops_end_of_one_epoch_is_refused(tmp_path, scheduler):
    scheduler = scheduler | dict(convert_to_iter_based=True)
    with pytest.raises(ConfigError, match='ends after one pass'):
        train(tmp_path, param_scheduler=scheduler, **by_iteration(12))
    train(tmp_path, param_scheduler=scheduler | dict(end=2), **by_iteration(12))
    train(tmp_path, param_scheduler=scheduler | dict(end=1))  # the epoch loop means what it says


def test_a_scheduler_may_be_replaced():
    optimizer = plain().optimizer
    scheduler = WarmupAnnealingLR(optimizer, end=2)
    scheduler.step()
    scheduler = WarmupAnnealingLR(optimizer, curve='linear', end=4)
    assert trace(optimizer, [scheduler], 3) == [1, 0.75, 0.5]
    assert scheduler.get_last_lr() == [0.25]
