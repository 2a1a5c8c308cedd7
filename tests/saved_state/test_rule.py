"""The config wins only where the config has changed."""

import copy
import gc
import random

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.optim import CosineAnnealingLR
from mmengine.registry import HOOKS, OPTIMIZERS, PARAM_SCHEDULERS
from toy_runs import (
    VALIDATION,
    Messages,
    ToyNet,
    assert_same_weights,
    build,
    loader,
    log_of,
    make_runner,
    optim,
    resume,
    train,
    update,
)

from mmoptim_ext import ConfigError, load_checkpoint

SAFE = dict(type='SafeResumeHook')


@OPTIMIZERS.register_module(force=True)
class Decides(torch.optim.SGD):
    """Works an option out at its first step, as optimi's AdamW does with `kahan_sum`."""

    def __init__(self, params, lr=0.01, weight_decay=0, momentum=0.5, boost=None):
        super().__init__(params, lr, momentum, weight_decay=weight_decay)
        self.defaults['boost'] = boost
        for group in self.param_groups:
            group['boost'] = boost

    def step(self, closure=None):
        for group in self.param_groups:
            if not self.state:
                group['boost'] = 2.0
            for param in group['params']:
                param.grad *= group['boost'] or 1
        super().step()


@PARAM_SCHEDULERS.register_module(force=True)
class CountingLR(CosineAnnealingLR):
    """Keeps progress under a name of its own."""

    def __init__(self, *args, **kwargs):
        self.cuts = 0
        super().__init__(*args, **kwargs)

    def _get_value(self):
        self.cuts += 1
        return [group['lr'] * (1 - 0.01 * self.cuts) for group in self.optimizer.param_groups]


@HOOKS.register_module(force=True)
class Cuts(Hook):
    def __init__(self, key='lr', at=3):
        self.key, self.at = key, at

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        for group in runner.optim_wrapper.param_groups if runner.iter == self.at else ():
            if self.key in group:
                group[self.key] *= 0.1


@HOOKS.register_module(force=True)
class WarmsUpByHand(Hook):
    """As MMCV 1's and mmyolo's hooks do."""

    def before_train(self, runner):
        for group in runner.optim_wrapper.optimizer.param_groups:
            group.setdefault('initial_lr', group['lr'])

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        for group in runner.optim_wrapper.optimizer.param_groups if runner.iter < 9 else ():
            group['lr'] = group['initial_lr'] * (1 + runner.iter) / 12


OPTIMIZER_TYPES = ['AdamW', 'Adam', 'SGD', 'RMSprop', 'Adagrad', 'NAdam', 'RAdam', 'Adadelta']
OPTIMIZER_TYPES += ['ASGD', 'Adamax', 'FastLamb', 'Decides']
ONE_CYCLE = dict(type='OneCycleLR', eta_max=0.02, by_epoch=False)
SCHEDULES = [
    None,
    dict(type='WarmupAnnealingLR', warmup=3, by_epoch=False),
    dict(type='WarmupAnnealingLR', end_ratio=0.3),
    dict(type='WarmupAnnealingLR', end=5, end_ratio=0.3, by_epoch=False),
    dict(type='AnnealingWeightDecay', final_weight_decay=0.3, by_epoch=False),
    dict(type='MultiStepLR', milestones=[1, 2]),
    dict(type='CountingLR', by_epoch=False),
    ONE_CYCLE,
    dict(
        type='CosineRestartLR', periods=[9, 9], restart_weights=[1, 0.5], eta_min=0, by_epoch=False
    ),
    dict(type='ReduceOnPlateauLR', monitor='toy/loss', patience=9),
    [dict(type='LinearLR', by_epoch=False, end=8), dict(type='PolyLR', by_epoch=False, begin=8)],
    [
        dict(type='WarmupAnnealingLR', warmup=4, end=4, by_epoch=False),
        dict(type='ExponentialLR', gamma=0.9, begin=4, by_epoch=False),
    ],
]
HOOK_LISTS = [
    [],
    [dict(type='Cuts')],
    [dict(type='Cuts', at=5)],
    [dict(type='Cuts', key='weight_decay')],
    [dict(type='Cuts', key='initial_lr')],
    [dict(type='Cuts', key='eps')],
    [dict(type='WarmsUpByHand')],
]


@pytest.mark.parametrize('seed', range(36))
def test_an_unchanged_config_changes_nothing(tmp_path, seed):
    rng = random.Random(seed)
    optimizer = dict(type=OPTIMIZER_TYPES[seed % 12], lr=0.01, weight_decay=0.1)
    runner_type = rng.choice(['Runner', 'FlexibleRunner'])
    overrides = dict(
        runner_type=runner_type,
        optim_wrapper=optim(rng.choice(['LayerDecay', 'MAR', 'Default']), optimizer),
        param_scheduler=SCHEDULES[(seed + seed // 12 * 5) % 12],
        custom_hooks=[SAFE, *HOOK_LISTS[seed % 7]],
        train_cfg=dict(by_epoch=True, max_epochs=3),
        **VALIDATION,
    )
    if overrides['param_scheduler'] is ONE_CYCLE:  # it would erase layer decay
        overrides['optim_wrapper'] = optim('MAR', optimizer)
    explicit = runner_type == 'Runner' and rng.random() < 0.3
    if not explicit and rng.random() < 0.3:
        overrides['auto_scale_lr'] = dict(enable=True, base_batch_size=8)
    whole, epoch = train(tmp_path, **overrides), rng.choice([1, 2])
    resumed = resume(tmp_path / 'again', tmp_path / f'epoch_{epoch}.pth', explicit, **overrides)
    assert resumed.recorder.lr == whole.recorder.lr[6 * epoch :]
    assert_same_weights(resumed, whole)
    assert 'differ' not in log_of(resumed).replace('different', '')


def head_lr(runner):
    return runner.recorder.lr[0]['head.weight']


def test_a_cut_stays_unless_the_config_has_another_lr(tmp_path):
    def run(name, *args, **optimizer):
        wrapper = optim(optimizer=dict(type='AdamW', lr=0.01) | optimizer)
        hooks = [SAFE, dict(type='Cuts')]
        return train(tmp_path / name, *args, optim_wrapper=wrapper, custom_hooks=hooks)

    run('a')
    path = tmp_path / 'a/epoch_3.pth'
    assert head_lr(run('b', path, betas=(0.8, 0.9))) == 0.001
    assert head_lr(run('c', path, lr=0.02)) == 0.02


def test_without_the_hook_a_hand_written_schedule_follows_a_new_lr(tmp_path, monkeypatch):
    monkeypatch.setenv('TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD', '1')
    hooks = [dict(type='WarmsUpByHand')]
    train(tmp_path, custom_hooks=hooks)
    edited = dict(optim_wrapper=optim(optimizer=dict(type='AdamW', lr=0.02)), custom_hooks=hooks)
    assert head_lr(train(tmp_path / 'b', tmp_path / 'epoch_1.pth', **edited)) == 0.02 * 7 / 12


def test_a_rule_for_one_group_leaves_the_cut_in_the_others(tmp_path):
    shared = dict(
        param_scheduler=dict(type='MultiStepLR', milestones=[1]),
        custom_hooks=[SAFE, dict(type='Cuts')],
    )
    before, after = (optim('Grouped', rules=[dict(match='embed', lr_mult=x)]) for x in (2, 3))
    train(tmp_path, optim_wrapper=before, **shared)
    resumed = train(tmp_path / 'b', tmp_path / 'epoch_3.pth', optim_wrapper=after, **shared)
    assert head_lr(resumed) == pytest.approx(1e-4)
    assert resumed.recorder.lr[0]['embed.weight'] == pytest.approx(3e-3)


@pytest.mark.parametrize('explicit', [False, True])
@pytest.mark.parametrize(('batch', 'expected'), [(4, 0.0005), (8, 0.01)])
def test_auto_scale_lr_is_a_part_of_the_config(tmp_path, explicit, batch, expected):
    shared = dict(
        auto_scale_lr=dict(enable=True, base_batch_size=8), custom_hooks=[SAFE, dict(type='Cuts')]
    )
    train(tmp_path, **shared)
    path = tmp_path / 'epoch_2.pth'
    resumed = resume(tmp_path / 'b', path, explicit, train_dataloader=loader(batch), **shared)
    assert head_lr(resumed) == expected


@pytest.mark.parametrize('same_wrapper', [True, False])
def test_an_lr_set_by_hand_is_not_the_config(same_wrapper):
    wrapper = build(None, 'MAR')
    state = copy.deepcopy(wrapper.state_dict())
    wrapper = wrapper if same_wrapper else build(None, 'MAR')
    for group in wrapper.param_groups:
        group['lr'] = 5
    wrapper.load_state_dict(state)
    assert [group['lr'] for group in wrapper.param_groups] == [0.01] * 3


@pytest.mark.parametrize('record', ['format 2', 'format 1', 'none'])
def test_a_default_that_was_never_written_overwrites_nothing(record):
    model = ToyNet()
    wrapper = build(model, 'MAR', dict(type='Decides', lr=0.01))
    update(model, wrapper)
    state = copy.deepcopy(wrapper.state_dict())
    if record != 'format 2':
        state['mmoptim_ext'] = dict(version=1, options=['lr']) if record == 'format 1' else {}
    other = build(model, 'MAR', dict(type='Decides', lr=0.02))
    other.load_state_dict(state)
    assert {(g['boost'], g['lr']) for g in other.optimizer.param_groups} == {(2, 0.02)}


def test_optimi_keeps_its_kahan_sums():
    optimi = pytest.importorskip('optimi')
    model = ToyNet().bfloat16()
    first, second = (build(model, 'MAR', dict(type=optimi.AdamW, lr=1e-5)) for _ in range(2))
    first.update_params(sum(param.sum() for param in model.parameters()))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert all(group['kahan_sum'] for group in second.optimizer.param_groups)


@pytest.mark.parametrize(
    ('lr', 'rules'), [(0.001, []), (0.01, [dict(match='embed', lr_mult=2)]), (0.01, [])]
)
def test_torchs_own_schedulers_are_refitted(lr, rules):
    def start(lr, rules):
        wrapper = build(model, 'MAR', dict(type='AdamW', lr=lr), rules=rules)
        return wrapper, torch.optim.lr_scheduler.LambdaLR(wrapper.optimizer, lambda t: 0.5**t)

    model = ToyNet()
    wrapper, scheduler = start(0.01, [])
    update(model, wrapper)
    scheduler.step()
    other, other_scheduler = start(lr, rules)
    with Messages() as messages:
        other.load_state_dict(copy.deepcopy(wrapper.state_dict()))
    other_scheduler.load_state_dict(scheduler.state_dict())
    assert ('lr 0.01 -> 0.001' in messages.text) == (lr == 0.001)
    for factor in (0.5, 0.25):
        groups = other.optimizer.param_groups
        assert [g['lr'] for g in groups] == pytest.approx(
            [lr * g['lr_scale'] * factor for g in groups]
        )
        update(model, other)
        other_scheduler.step()


def test_torchs_lambda_scheduler_reaches_a_group_that_is_added():
    model = ToyNet()
    wrapper = build(model, 'MAR')
    scheduler = torch.optim.lr_scheduler.LambdaLR(wrapper.optimizer, lambda t: 0.5**t)
    extra = torch.zeros(1, requires_grad=True)
    wrapper.optimizer.add_param_group(dict(params=[extra], lr=1.0, initial_lr=1.0))
    update(model, wrapper)
    scheduler.step()
    assert scheduler.get_last_lr() == [0.005, 0.005, 0.5]


def test_the_state_of_a_zero_optimizer_is_that_of_the_plain_one():
    model = ToyNet()
    wrapper = build(model, 'MAR', dict(type='ZeroShardedOptimizer', optimizer_type='AdamW'))
    update(model, wrapper, 2)
    state = wrapper.state_dict()
    assert not any(group['fused'] for group in state['param_groups'])
    steps = [item['step'] for item in state['state'].values()]
    assert len({step.untyped_storage().data_ptr() for step in steps}) == len(steps)


@pytest.mark.parametrize('runner_type', ['Runner', 'FlexibleRunner'])
def test_each_runner_has_its_own_trust(tmp_path, runner_type):
    short = dict(runner_type=runner_type, train_cfg=dict(by_epoch=True, max_epochs=1))
    train(tmp_path, **short)
    path = tmp_path / 'epoch_1.pth'
    torch.save(load_checkpoint(str(path)) | dict(extra=torch.nn.ReLU()), path)
    short['train_cfg']['max_epochs'] = 2
    wary, trusting, also_wary = (
        make_runner(tmp_path / 'b', path, custom_hooks=[SAFE | dict(trust=trust)], **short)
        for trust in (False, True, False)
    )
    trusting.train()
    for runner in (wary, also_wary):
        with pytest.raises(ConfigError, match='--trust-checkpoint'):
            runner.train()
    del runner, wary, also_wary
    gc.collect()
