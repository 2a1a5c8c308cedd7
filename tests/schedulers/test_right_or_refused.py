"""A schedule does what its config says, or the run is refused before its first iteration."""

import math
import re

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.logging import MessageHub
from mmengine.optim import LinearLR
from mmengine.registry import HOOKS, MODELS
from toy_runs import (
    VALIDATION,
    ToyNet,
    assert_same_weights,
    build,
    by_iteration,
    loader,
    log_of,
    make_runner,
    optim,
    resume,
    train,
)

from mmoptim_ext import (
    AnnealingWeightDecay,
    ConfigError,
    WarmupAnnealingLR,
    load_checkpoint,
    param_groups,
)

SAFE = dict(type='SafeResumeHook')
HOOK_OR_NONE = pytest.mark.parametrize('hooks', [[SAFE], []], ids=['hook', 'no hook'])
STEM_AT_ZERO = optim('Grouped', rules=[dict(match='embed', lr_mult=0)])


@pytest.fixture(autouse=True)
def stock_loading(monkeypatch):
    monkeypatch.setenv('TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD', '1')


def steps(kind, **arguments):
    return dict(type=kind, by_epoch=False, **arguments)


def head_lr(runner):
    return [step['head.weight'] for step in runner.recorder.lr]


def refusal(*args, **overrides):
    runner = make_runner(*args, **overrides)
    with pytest.raises(ConfigError) as error:
        runner.train()
    assert runner.recorder.lr == []
    return str(error.value)


@HOOK_OR_NONE
def test_one_cycle_over_layer_decay_is_refused_with_a_list_that_works(tmp_path, hooks):
    cycle = steps('OneCycleLR', eta_max=0.02)
    message = refusal(tmp_path, param_scheduler=cycle, custom_hooks=hooks)
    peaks = eval(re.search(r'eta_max=(\[.*\])', message)[1])
    runner = train(tmp_path, param_scheduler=cycle | dict(eta_max=peaks), custom_hooks=hooks)
    assert [16 * step['embed.weight'] for step in runner.recorder.lr] == head_lr(runner)


@HOOK_OR_NONE
def test_a_floor_never_trains_what_has_lr_mult_0(tmp_path, hooks):
    shared = dict(optim_wrapper=STEM_AT_ZERO, param_scheduler=steps('PolyLR', eta_min=1e-3))
    assert 'freeze=True' in refusal(tmp_path, custom_hooks=hooks, **shared)


@pytest.mark.parametrize(
    ('runner_type', 'scheduler'),
    [
        ('Runner', steps('CosineAnnealingLR', eta_min_ratio=0.1)),
        ('FlexibleRunner', steps('CosineRestartLR', periods=[24], eta_min_ratio=0.1)),
        ('Runner', dict(type='ReduceOnPlateauLR', monitor='toy/loss', patience=0, threshold=0.999)),
    ],
)
def test_without_the_hook_a_stock_scheduler_follows_new_groups_and_a_new_lr(
    tmp_path, runner_type, scheduler
):
    shared = dict(runner_type=runner_type, param_scheduler=scheduler, custom_hooks=[], **VALIDATION)
    whole = train(tmp_path, optim_wrapper=optim('Grouped'), **shared)
    edited = optim('LayerDecay', dict(type='AdamW', lr=0.02))
    resumed = train(tmp_path / 'b', tmp_path / 'epoch_1.pth', optim_wrapper=edited, **shared)
    same = train(tmp_path / 'c', tmp_path / 'epoch_1.pth', optim_wrapper=optim('Grouped'), **shared)
    assert head_lr(same)[-1] < head_lr(whole)[0]
    assert head_lr(resumed) == pytest.approx([2 * lr for lr in head_lr(same)])
    assert [16 * step['embed.weight'] for step in resumed.recorder.lr] == head_lr(resumed)


def test_without_the_hook_a_run_of_one_epoch_may_have_a_stock_scheduler(tmp_path):
    short = dict(train_cfg=dict(by_epoch=True, max_epochs=1), custom_hooks=[])
    runner = train(tmp_path, param_scheduler=dict(type='StepLR', step_size=1), **short)
    assert head_lr(runner) == [0.01] * 6


@HOOK_OR_NONE
@pytest.mark.parametrize(
    ('overrides', 'cure'),
    [
        (dict(param_scheduler=dict(type='WarmupAnnealingLR', warmup=1)), 'convert_to_iter_based'),
        (dict(param_scheduler=dict(type='WarmupAnnealingLR'), **by_iteration(9)), 'by_epoch=False'),
        (dict(param_scheduler=steps('WarmupAnnealingLR', end=6)), 'Raise the `end`'),
    ],
)
def test_our_schedule_never_idles(tmp_path, hooks, overrides, cure):
    assert cure in refusal(tmp_path, custom_hooks=hooks, **overrides)


@pytest.mark.parametrize(
    ('scheduler', 'cure'),
    [
        (dict(type='StepLR', step_size=1), 'by_epoch=False'),
        (dict(type='CosineAnnealingLR', convert_to_iter_based=True), 'an end in epochs'),
        (steps('PolyLR', end=5), 'Raise the `end`'),
    ],
)
def test_a_stock_schedule_never_idles(tmp_path, scheduler, cure):
    assert cure in refusal(tmp_path, param_scheduler=scheduler, **by_iteration(9))


@HOOK_OR_NONE
def test_a_finished_poly_run_is_not_extended_at_lr_0(tmp_path, hooks):
    shared = dict(param_scheduler=dict(type='PolyLR', end=4), custom_hooks=hooks)
    whole = train(tmp_path, **shared)
    assert_same_weights(train(tmp_path / 'a', tmp_path / 'epoch_3.pth', **shared), whole)
    shared['train_cfg'] = dict(by_epoch=True, max_epochs=6)
    assert 'lr is 0 from iteration 24' in refusal(
        tmp_path / 'b', tmp_path / 'epoch_4.pth', **shared
    )
    shared |= dict(param_scheduler=dict(type='PolyLR'), custom_hooks=[SAFE])
    cured = train(tmp_path / 'c', tmp_path / 'epoch_4.pth', **shared)
    assert head_lr(cured)[0] == pytest.approx(0.002)


def test_edits_that_runner_resume_would_ignore_are_refused(tmp_path):
    train(tmp_path, param_scheduler=dict(type='StepLR', step_size=1))
    edited = dict(type='StepLR', step_size=2)
    with pytest.raises(ConfigError, match='would ignore this.*step_size 1 -> 2'):
        resume(tmp_path / 'b', tmp_path / 'epoch_2.pth', True, param_scheduler=edited)


def test_a_plateau_scheduler_keeps_its_cuts_and_takes_its_edits(tmp_path):
    plateau = dict(type='ReduceOnPlateauLR', monitor='toy/loss', patience=0, threshold=0.999)
    short = dict(train_cfg=dict(by_epoch=True, max_epochs=2))
    train(tmp_path, param_scheduler=plateau, **short, **VALIDATION)
    path, edited = tmp_path / 'epoch_2.pth', plateau | dict(factor=0.5, min_value=0.003)
    resumed = train(tmp_path / 'b', path, param_scheduler=edited, **VALIDATION)
    assert head_lr(resumed)[::6] == [0.005, 0.003]
    more = [plateau, dict(type='ExponentialLR', gamma=0.9)]
    assert '--new-schedule' in refusal(tmp_path / 'c', path, param_scheduler=more, **VALIDATION)


@HOOKS.register_module(force=True)
class SetsLR(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        for group in runner.optim_wrapper.optimizer.param_groups:
            group['lr'] = 1e-4 * runner.iter


def test_the_report_states_the_lr_that_is_used(tmp_path):
    hooks = [SAFE, dict(type='SetsLR')]
    train(tmp_path, custom_hooks=hooks)
    resumed = train(tmp_path / 'b', tmp_path / 'epoch_3.pth', custom_hooks=hooks)
    assert 'lr 0.0017 -> 0.0018 ' in log_of(resumed)


def test_an_edited_lr_holds_under_the_stock_constructor(tmp_path):
    train(tmp_path, optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.01)))
    edited = dict(optimizer=dict(type='SGD', lr=0.02))
    assert head_lr(train(tmp_path / 'b', tmp_path / 'epoch_3.pth', optim_wrapper=edited))[0] == 0.02


@pytest.mark.parametrize(
    ('constructor', 'scheduler', 'runner_type'),
    [
        ('LayerDecay', None, 'Runner'),
        ('LayerDecay', dict(type='CosineAnnealingLR', eta_min_ratio=0.1), 'FlexibleRunner'),
        ('MAR', dict(type='WarmupAnnealingLR'), 'Runner'),
        ('Default', None, 'Runner'),
        ('Default', dict(type='CosineAnnealingLR', eta_min_ratio=0.1), 'Runner'),
    ],
)
def test_auto_scale_lr_holds_where_batch_size_is_traded_for_accumulation(
    tmp_path, constructor, scheduler, runner_type
):
    def run(name, path, counts, base=8):
        return train(
            tmp_path / name,
            path and tmp_path / path,
            runner_type=runner_type,
            auto_scale_lr=dict(enable=True, base_batch_size=base),
            train_dataloader=loader(4 // counts),
            optim_wrapper=optim(constructor, wrapper=dict(accumulative_counts=counts)),
            param_scheduler=scheduler,
        )

    whole, traded = run('a', None, 1), run('b', 'a/epoch_2.pth', 2)
    assert head_lr(traded)[::2] == pytest.approx(head_lr(whole)[12:])
    assert f' -> {head_lr(traded)[0]:.4g} ' in log_of(traded)
    assert_same_weights(run('c', 'b/epoch_3.pth', 2), traded)
    assert head_lr(run('d', 'b/epoch_3.pth', 1)) == pytest.approx(head_lr(whole)[18:])
    by_hand = run('e', 'a/epoch_3.pth', 2, base=4)
    assert head_lr(by_hand)[::2] == pytest.approx(head_lr(whole)[18:])


@MODELS.register_module(force=True)
class CountingNet(ToyNet):
    """The gradient of `head.bias` is the number of the iteration."""

    def forward(self, inputs, target=None, mode='loss'):
        return dict(loss=self.head.bias.sum() * MessageHub.get_current_instance().get_info('iter'))


@pytest.mark.parametrize(
    ('legs', 'windows'),
    [
        ([(6, 4, 6), (12, 4, 12)], [(0, 4), (4, 6), (6, 8), (8, 12)]),
        ([(6, 4, 5), (12, 4, 12)], [(0, 4), (4, 8), (8, 12)]),
        ([(6, 4, 6), (12, 4, 7), (12, 4, 12)], [(0, 4), (4, 6), (6, 8), (8, 12)]),
        ([(12, 4, 5), (7, 4, 7)], [(0, 4), (4, 7)]),
        ([(12, 4, 6), (12, 3, 7), (12, 3, 12)], [(0, 4), (4, 9), (9, 12)]),
        ([(12, 2, 2), (12, 5, 12)], [(0, 2), (2, 5), (5, 10), (10, 12)]),
    ],
)
def test_each_update_is_the_mean_of_its_window(tmp_path, legs, windows):
    """Each leg is the length of the run, its accumulation, and the checkpoint to take from it."""
    path = None
    for index, (length, counts, saved_at) in enumerate(legs):
        sgd = optim('Grouped', dict(type='SGD', lr=1), dict(accumulative_counts=counts))
        overrides = dict(model=dict(type='CountingNet'), optim_wrapper=sgd)
        runner = train(tmp_path / str(index), path, **overrides, **by_iteration(length, 1))
        path = tmp_path / f'{index}/iter_{saved_at}.pth'
        assert 'not exact' not in log_of(runner)
    moved = ToyNet().head.bias - runner.model.head.bias
    assert moved.item() == pytest.approx(sum((start + end - 1) / 2 for start, end in windows))


@MODELS.register_module(force=True)
class ResettingGAN(ToyNet):
    """Trains as mmagic's GANs do. `head` stands for the generator."""

    def train_step(self, data, optim_wrapper):
        critic, generator = optim_wrapper['blocks'], optim_wrapper['head']
        loss = self(**data)['loss']
        self.head.requires_grad_(False)
        critic.update_params(self(**data)['loss'])
        self.head.requires_grad_(True)
        if critic.inner_count % 2 == 0:
            generator.initialize_count_status(self.head, 0, 2)
            self.blocks.requires_grad_(False)
            for _ in range(2):
                generator.update_params(self(**data)['loss'])
            self.blocks.requires_grad_(True)
        return dict(loss=loss)

    def __init__(self):
        super().__init__()
        self.embed.requires_grad_(False)
        self.norm.requires_grad_(False)


class BothRates(Hook):
    def __init__(self):
        self.lr = []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        rates = runner.optim_wrapper.get_lr()
        self.lr.append((rates['blocks.lr'][0], rates['head.lr'][0]))


@HOOK_OR_NONE
def test_a_gans_counters_change_no_schedule(tmp_path, hooks):
    def run(name, path=None):
        each = dict(optimizer=dict(type='AdamW', lr=0.01), accumulative_counts=2)
        runner = make_runner(
            tmp_path / name,
            path,
            model=dict(type='ResettingGAN'),
            optim_wrapper=dict(
                constructor='GroupedOptimWrapperConstructor', blocks=each, head=each
            ),
            param_scheduler=steps('WarmupAnnealingLR', curve='linear', per_update=True),
            custom_hooks=hooks,
            **by_iteration(8, 1),
        )
        runner.hooks.remove(runner.recorder)
        runner.register_hook(rates := BothRates())
        runner.train()
        return runner, rates.lr

    whole, rates = run('a')
    assert rates == [(0.01 * (1 - t // 2 / 4),) * 2 for t in range(8)]
    for saved_at in (3, 4) if hooks else (4,):
        resumed, later = run(f'b{saved_at}', tmp_path / f'a/iter_{saved_at}.pth')
        assert later == rates[saved_at:]
        assert not hooks or 'not exact' not in log_of(resumed)
        if hooks:
            assert_same_weights(resumed, whole)


def test_a_factor_applies_once_under_loops_and_schedulers_that_know_it_or_not(tmp_path):
    rules = [dict(match='embed', lr_mult=0.1)]
    optimizer = torch.optim.SGD(param_groups(ToyNet(), 1.0, rules=rules), lr=1.0)
    for group in optimizer.param_groups:  # as MAE and SparK do, at a step where lr == lr_scale
        group['lr'] = 0.1 * group['lr_scale'] if 'lr_scale' in group else 0.1
    assert [(g['lr'], g['lr_scale']) for g in optimizer.param_groups] == [
        (0.1 * 0.1, 0.1),
        (0.1, 1),
    ]
    torch.save(optimizer.param_groups, tmp_path / 'groups.pth')
    assert load_checkpoint(str(tmp_path / 'groups.pth'))[0]['lr_scale'] == 0.1
    wrapper = build(None, 'Grouped', dict(type='SGD', lr=1.0), rules=rules)
    LinearLR(wrapper, start_factor=0.1, end=5)
    assert (wrapper.param_groups[0]['lr'], wrapper.param_groups[0]['lr_scale']) == (0.1 * 0.1, 0.1)


def test_sparks_and_mars_schedules_run_in_a_plain_loop():
    def run(constructor, make, **paramwise):
        groups = param_groups(
            ToyNet(), 0.1, 0.04, f'{constructor}OptimWrapperConstructor', **paramwise
        )
        optimizer, seen = torch.optim.AdamW(groups), []
        schedulers = make(optimizer)
        for _ in range(12):
            seen.append([(g['lr'], g['weight_decay']) for g in optimizer.param_groups])
            optimizer.step()
            for scheduler in schedulers:
                scheduler.step()
        return seen

    def half_cosine(progress):
        return (1 + math.cos(math.pi * progress)) / 2

    def spark(optimizer):
        ratios = dict(start_ratio=0.005, end_ratio=0.001)
        return [
            WarmupAnnealingLR(optimizer, warmup=3, **ratios, endpoint=True, end=12),
            AnnealingWeightDecay(optimizer, 0.2, endpoint=True, end=12),
        ]

    for t, (first, *_, last) in enumerate(run('LayerDecay', spark, layer_decay_rate=0.5)):
        lr = 0.1 * (0.005 + 0.995 * t / 3 if t < 3 else 0.001 + 0.999 * half_cosine((t - 3) / 8))
        assert first == pytest.approx((lr / 16, 0))
        assert last == pytest.approx((lr, 0.2 - 0.16 * half_cosine(t / 11)))
    mar = run(
        'MAR', lambda optimizer: [WarmupAnnealingLR(optimizer, warmup=4, end_lr=0.01, end=12)]
    )
    for t, (_, decayed) in enumerate(mar):
        lr = 0.1 * t / 4 if t < 4 else 0.01 + 0.09 * half_cosine((t - 4) / 8)
        assert decayed == pytest.approx((lr, 0.04))
