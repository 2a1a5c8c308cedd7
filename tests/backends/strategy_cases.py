"""Checks of the sharding strategies, through `mmoptim train`, with plain DDP as the oracle.

They run on every rank, as those of distributed_cases.py do. `engine` is a key of STRATEGIES.
"""

import contextlib
import functools
import io
import os
import signal
from unittest import mock

import mmengine._strategy.deepspeed
import pytest
import torch
import torch.distributed as dist
import toy_runs
from distributed_cases import CLIP, OPTIMIZERS, SCHEDULE, run_named_cases, sharded
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, MODELS, OPTIM_WRAPPER_CONSTRUCTORS, OPTIM_WRAPPERS
from mmengine.registry import OPTIMIZERS as REGISTERED_OPTIMIZERS
from processes import ROOT
from torch import nn
from toy_runs import VALIDATION, ToyNet, loader, optim, weights, write_config

from mmoptim_ext import ConfigError, FSDP2Strategy, load_checkpoint
from mmoptim_ext.cli import main

STRATEGIES = dict(
    ddp=dict(type='DDPStrategy'),
    ddp_zero=dict(type='DDPStrategy'),
    fsdp1=dict(type='FSDPStrategy', units='Linear'),
    fsdp2=dict(type='FSDP2Strategy', units='Linear'),
    **{
        f'zero{stage}': dict(
            type='DeepSpeedStrategy',
            zero_optimization=dict(stage=stage, reduce_bucket_size=1000)
            | dict(stage3_param_persistence_threshold=8, stage3_prefetch_bucket_size=100),
        )
        for stage in (1, 2, 3)
    },
)
STRATEGIES |= dict(
    fsdp2_bf16=STRATEGIES['fsdp2']
    | dict(mixed_precision=dict(param_dtype='bfloat16'), reshard_after_forward=False),
    zero2_bf16=STRATEGIES['zero2'] | dict(bf16=dict(enabled=True)),
    zero3_bf16=STRATEGIES['zero3'] | dict(bf16=dict(enabled=True)),
)
OPTIMIZERS = OPTIMIZERS | dict(
    adagrad=dict(type='Adagrad', lr=0.01, weight_decay=0.1, lr_decay=0.1),
    muon=dict(type='FastMuon', lr=0.01, weight_decay=0.1),
)
ESSENTIAL = ['matches_ddp', 'skips_bad_updates', 'saves_on_a_signal', 'ranks_make_the_same_calls']
FURTHER = ['follows_a_changed_config', 'starts_from_weights_that_partly_fit']
RUN = dict(
    runner_type='FlexibleRunner',
    model=dict(type='OddNet'),
    param_scheduler=[
        SCHEDULE,
        dict(type='AnnealingWeightDecay', final_weight_decay=0.3, by_epoch=False),
    ],
    train_cfg=dict(by_epoch=True, max_epochs=2),
)
_ddp_runs = {}


@MODELS.register_module(force=True)
class OddNet(ToyNet):
    """Its tensors do not divide by 2 or 3, two are tied, and one buffer counts the batches."""

    def __init__(self, **kwargs):
        super().__init__(width=5, **kwargs)
        self.scale = nn.Parameter(torch.ones(1))
        self.same_scale = self.scale
        self.register_buffer('batches', torch.zeros(()))

    def forward(self, inputs, target=None, mode='loss'):
        self.batches += self.training
        dtype = self.scale.dtype
        return super().forward(inputs.to(dtype) * self.scale, target.to(dtype), mode)


@HOOKS.register_module(force=True)
class Mishap(Hook):
    """On the last rank only: a batch of NaN, or a signal."""

    def __init__(self, nan_at=(), signal_at=None):
        self.nan_at, self.signal_at = nan_at, signal_at

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.rank == runner.world_size - 1:
            if runner.iter in self.nan_at:
                data_batch['inputs'].fill_(torch.nan)
            if runner.iter == self.signal_at:
                os.kill(os.getpid(), signal.SIGTERM)


@HOOKS.register_module(force=True)
class SpoilsAWeight(Hook):
    def after_train_epoch(self, runner):
        if runner.epoch == 1 and runner.rank == runner.world_size - 1:
            named = runner.model.named_parameters()
            weight = next(p for name, p in named if name.endswith('blocks.2.weight')).detach()
            (weight.to_local() if hasattr(weight, 'to_local') else weight).fill_(torch.nan)


@REGISTERED_OPTIMIZERS.register_module(force=True)
class ToyAdamW8bit(torch.optim.AdamW):
    """bitsandbytes' optimizers are known by their names."""


@OPTIM_WRAPPERS.register_module(force=True)
class OwnDeepSpeedOptimWrapper(mmengine._strategy.deepspeed.DeepSpeedOptimWrapper):
    pass


@MODELS.register_module(force=True)
class ExpertNet(ToyNet):
    def __init__(self):
        from deepspeed.moe.layer import MoE

        super().__init__()
        self.experts = MoE(6, nn.Linear(6, 6), num_experts=2, min_capacity=0)
        self.norm.register_forward_pre_hook(lambda _, x: x[0] + self.experts(x[0])[0])


@OPTIM_WRAPPER_CONSTRUCTORS.register_module(force=True)
class ByExperts(mmengine.optim.DefaultOptimWrapperConstructor):
    """DeepSpeed's ZeRO wants the experts in marked groups."""

    def __call__(self, model):
        from deepspeed.moe.utils import configure_moe_param_groups

        groups = configure_moe_param_groups(list(model.parameters()))
        return mmengine._strategy.deepspeed.DeepSpeedOptimWrapper(torch.optim.AdamW(groups))


@HOOKS.register_module(force=True)
class NotesScores(Hook):
    """All ranks write LoggerHook's file of scores at once, which now and then garbles it."""

    def after_test_epoch(self, runner, metrics=None):
        NotesScores.found = metrics


def recipe(engine, optimizer='adamw', wrapper=CLIP):
    rules = [dict(match='blocks.0', freeze=True)]
    if not engine.startswith('zero'):
        rules.append(dict(match='embed', freeze_until=8))  # past the checkpoint of epoch 1
    return optim('LayerDecay', OPTIMIZERS.get(str(optimizer), optimizer), wrapper, rules=rules)


def command(name, folder, engine, *flags, **overrides):
    """Two epochs of six iterations, whose batches are the same on 1, 2 or 3 ranks."""
    folder.mkdir(parents=True, exist_ok=True)
    ranks = dist.get_world_size()
    settings = dict(
        RUN,
        strategy=STRATEGIES.get(engine),
        optim_wrapper=recipe(engine),
        train_dataloader=loader(6 // ranks, size=36),
        experiment_name=f'{folder.parent.name}_{folder.name}',
        log_level='WARNING',
    )
    settings |= overrides
    if engine == 'ddp_zero':
        wrapper = settings['optim_wrapper']
        settings['optim_wrapper'] = dict(wrapper, optimizer=sharded(wrapper['optimizer']))
    path = write_config(folder / f'rank{dist.get_rank()}.py', **settings)
    status = main([name, path, *map(str, flags), '--launcher', 'pytorch'])
    dist.barrier()
    return status


def train(folder, engine, *flags, **overrides):
    """Return the last checkpoint. Engines share the runs of their oracle."""
    key = repr((flags, overrides))
    if engine == 'ddp' and key in _ddp_runs:
        return _ddp_runs[key]
    assert command('train', folder, engine, *flags, **overrides) == 0
    last = folder / 'run/epoch_2.pth'
    return _ddp_runs.setdefault(key, last) if engine == 'ddp' else last


def first(last):
    return last.with_name('epoch_1.pth')


def refusal(folder, engine, *flags, **overrides):
    with contextlib.redirect_stderr(io.StringIO()) as error:
        assert command('train', folder, engine, *flags, **overrides) == 2
    assert not list(folder.glob('run/*.pth'))
    return error.getvalue()


def bare_weights(path):
    return {name.removeprefix('module.'): value for name, value in weights(path).items()}


def assert_same_run(path, other, tolerance=0.0):
    torch.testing.assert_close(bare_weights(path), bare_weights(other), rtol=0, atol=tolerance)
    saved = [load_checkpoint(str(p))['optimizer'] for p in (path, other)]
    for group, expected in zip(*(s['param_groups'] for s in saved), strict=True):
        assert {**group, 'differentiable': False} == {**expected, 'differentiable': False}
    torch.testing.assert_close(saved[0]['state'], saved[1]['state'], rtol=0, atol=tolerance)


def matches_ddp(folder, engine, optimizer='adamw'):
    """The file is DDP's, so each resumes the other's."""
    same = dict(optim_wrapper=recipe(engine, optimizer))
    plain, own = train(folder / 'ddp', 'ddp', **same), train(folder / 'own', engine, **same)
    assert_same_run(own, plain, 1e-5)
    assert torch.equal(bare_weights(own)['blocks.0.weight'], OddNet().blocks[0].weight)
    resumed = train(folder / 'resumed', engine, '--resume', first(plain), **same)
    assert_same_run(resumed, plain, 1e-5)

    if dist.get_rank() == 0:
        lacking = load_checkpoint(str(first(plain)))
        del lacking['state_dict']['module.head.weight']
        torch.save(lacking, folder / 'lacking.pth')
    dist.barrier()
    flags = '--resume', folder / 'lacking.pth'
    assert 'head.weight' in refusal(folder / 'lacking', engine, *flags, **same)


def scales_the_loss_as_ddp_does(folder, engine):
    wrapper = dict(CLIP, type='AutocastOptimWrapper', dtype='float32')
    wrapper |= dict(loss_scale=dict(growth_interval=3))
    same = dict(optim_wrapper=recipe(engine, wrapper=wrapper))
    same |= dict(custom_hooks=[dict(type='Mishap', nan_at=[0, 4])])
    ends = [train(folder / name, name, **same) for name in (engine, 'ddp')]
    assert_same_run(*ends, 1e-5)
    scalers = [load_checkpoint(str(end))['optimizer']['loss_scaler'] for end in ends]
    assert scalers[0] == scalers[1]


def resumes_on_other_ranks(folder, engine, saved_by):
    last = folder.parent / f'matches_ddp-{saved_by}/own/run/epoch_2.pth'
    resumed = train(folder, engine, '--resume', first(last), optim_wrapper=recipe(saved_by))
    assert_same_run(resumed, last, 1e-5)


def resumes_exactly(folder, engine):
    """With dropout, accumulation and validation, and with a seed that only the file knows."""
    same = dict(
        model=dict(type='OddNet', dropout=0.3),
        optim_wrapper=recipe(engine, wrapper=dict(CLIP, accumulative_counts=2)),
        default_hooks=dict(
            checkpoint=dict(type='CheckpointHook', interval=1, save_best='toy/loss')
        ),
        randomness=dict(seed=None),
        **VALIDATION,
    )
    whole = train(folder / 'whole', engine, **same)
    assert_same_run(train(folder / 'resumed', engine, '--resume', first(whole), **same), whole)
    tests = {key.replace('val', 'test', 1): value for key, value in VALIDATION.items()}
    (best,) = whole.parent.glob('best_*.pth')
    tests['custom_hooks'], NotesScores.found = [dict(type='NotesScores')], None
    assert command('test', folder / 'test', engine, best, **same, **tests) == 0
    score = load_checkpoint(str(whole))['message_hub']['runtime_info']['best_score']
    assert NotesScores.found['toy/loss'] == pytest.approx(score)


def keeps_unfinished_gradients(folder, engine):
    """The first epoch ends inside a window, and a validation follows. DDP takes the file too."""
    same = dict(optim_wrapper=recipe(engine, wrapper=dict(CLIP, accumulative_counts=4)))
    same |= dict(
        VALIDATION,
        default_hooks=dict(
            checkpoint=dict(type='CheckpointHook', interval=1, save_best='toy/loss')
        ),
    )
    whole = train(folder / 'whole', engine, **same)
    assert_same_run(train(folder / 'resumed', engine, '--resume', first(whole), **same), whole)
    assert_same_run(train(folder / 'ddp', 'ddp', '--resume', first(whole), **same), whole, 1e-5)
    plain = train(folder / 'plain', 'ddp', **same)
    assert_same_run(whole, plain, 1e-5)
    assert_same_run(train(folder / 'back', engine, '--resume', first(plain), **same), whole, 1e-5)


def follows_a_changed_config(folder, engine):
    """The lr, the schedule and the accumulation change, the last window is short, a layer thaws."""
    saved = first(folder.parent / f'matches_ddp-{engine}/own/run/epoch_2.pth')
    optimizer = dict(OPTIMIZERS['adamw'], lr=0.03)
    changed = dict(
        optim_wrapper=optim('LayerDecay', optimizer, dict(accumulative_counts=3)),
        param_scheduler=dict(SCHEDULE, curve='linear'),
        train_dataloader=loader(3, size=42),
    )
    flags = '--resume', saved, '--new-schedule'
    ends = [train(folder / name, name, *flags, **changed) for name in (engine, 'ddp')]
    assert_same_run(*ends, 1e-5)


def starts_from_weights_that_partly_fit(folder, engine):
    folder.mkdir(exist_ok=True)
    state = {f'module.{key}': value + 0.1 for key, value in OddNet().state_dict().items()}
    state |= {'module.head.weight': torch.ones(7, 5), 'stranger': torch.ones(1)}
    del state['module.norm.bias']
    torch.save(dict(state_dict=state), path := folder / f'{dist.get_rank()}.pth')
    same = dict(load_from=str(path), optim_wrapper=recipe(engine))
    assert_same_run(*(train(folder / name, name, **same) for name in (engine, 'ddp')), 1e-5)


def skips_bad_updates(folder, engine):
    for index, wrapper in enumerate([CLIP, dict(skip_bad_updates=True)]):
        same = dict(
            custom_hooks=[dict(type='Mishap', nan_at=[0, 4])],
            optim_wrapper=recipe(engine, wrapper=wrapper),
        )
        ends = [train(folder / f'{name}{index}', name, **same) for name in (engine, 'ddp')]
        assert_same_run(*ends, 1e-5)
        states = load_checkpoint(str(ends[0]))['optimizer']['state'].values()
        assert max(state['step'] for state in states) == 10


def keeps_the_last_finite_checkpoint(folder, engine):
    """Only the last rank has a piece of the weight that goes bad."""
    assert command('train', folder, engine, custom_hooks=[dict(type='SpoilsAWeight')]) == 1
    assert sorted(path.name for path in folder.glob('run/*.pth')) == [
        'epoch_1.pth',
        'nonfinite.pth',
    ]


def keeps_the_stock_strategys_last_finite_folder(folder):
    strategy = dict(type='mmengine.FSDPStrategy', model_wrapper=dict(device_id='cpu'))
    plain = dict(model=dict(type='ToyNet'), optim_wrapper=optim())
    plain |= dict(strategy=strategy, custom_hooks=[dict(type='SpoilsAWeight')])
    assert command('train', folder, 'fsdp1', **plain) == 1
    assert sorted(str(path.relative_to(folder / 'run')) for path in folder.glob('run/*.pth/*')) == [
        f'{name}.pth/rank{rank}.pth' for name in ('epoch_1', 'nonfinite') for rank in (0, 1)
    ]


def saves_on_a_signal(folder, engine):
    """One rank gets it, in the middle of an epoch and of an accumulation window."""
    same = dict(
        model=dict(type='OddNet', dropout=0.3),
        optim_wrapper=recipe(engine, wrapper=dict(CLIP, accumulative_counts=4)),
        default_hooks=dict(checkpoint=dict(type='CheckpointHook', interval=2)),
    )
    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        train(folder / 'own', engine, custom_hooks=[dict(type='Mishap', signal_at=1)], **same)
    done = 4 if engine.startswith('zero') else 2  # DeepSpeed finishes the window first
    assert [path.name for path in folder.glob('own/run/*.pth')] == [f'resume_iter_{done}.pth']
    dist.barrier()
    resumed = train(folder / 'own', engine, '--resume', **same)
    assert_same_run(resumed, train(folder / 'whole', engine, **same))


def ranks_make_the_same_calls(folder, engine):
    """Only one element trains, so one rank has nothing to clip, to step or to save."""
    rules = [dict(match=name, freeze=True) for name in ('scale', 'embed', 'blocks', 'norm')]
    rules.append(dict(match='head.weight', freeze=True))
    if not engine.startswith('zero'):
        rules.append(dict(match='head.bias', freeze_until=1))
    same = dict(optim_wrapper=optim('Grouped', None, CLIP, rules=rules))
    same['train_dataloader'] = loader(3, size=12)
    with torch.profiler.profile() as profile:
        own = train(folder / 'own', engine, **same)
        train(folder / 'resumed', engine, '--resume', first(own), **same)
    calls = [None] * dist.get_world_size()
    events = profile.profiler.kineto_results.events()  # `profile.events()` takes seconds
    dist.all_gather_object(calls, [e.name() for e in events if e.name().startswith('c10d::')])
    assert calls[0] == calls[1]
    assert len(calls[0]) > 20
    assert_same_run(own, train(folder / 'ddp', 'ddp', **same), 1e-5)


def trains_the_shipped_config(folder, name):
    options = 'train_cfg.max_epochs=1', 'train_dataloader.batch_size=200', 'val_cfg=None'
    options += 'val_dataloader=None', 'val_evaluator=None', 'param_scheduler.warmup_ratio=0.4'
    options += ('optim_wrapper.optimizer.eps=1e-3',)  # or rounding decides where a gradient is 0
    for run, strategy in ('own', ()), ('ddp', ('strategy=None',)):
        flags = '--launcher', 'pytorch', '--work-dir', str(folder / run), '--cfg-options'
        path = str(ROOT / f'configs/sharded/{name}_digits.py')
        assert (
            main(['train', path, *flags, *options, *strategy, f'experiment_name={name}{run}']) == 0
        )
        dist.barrier()
    assert_same_run(folder / 'own/epoch_1.pth', folder / 'ddp/epoch_1.pth', 1e-5)


def takes_deepspeeds_own_keys(folder, engine):
    strategy = STRATEGIES[engine] | dict(gradient_clipping=0.5, gradient_accumulation_steps=5)
    wrapper = recipe(engine, wrapper=dict(type='DeepSpeedOptimWrapper'))
    own = train(folder / 'own', engine, strategy=strategy, optim_wrapper=wrapper)
    wrapper = recipe(engine, wrapper=dict(CLIP, accumulative_counts=5))
    assert_same_run(own, train(folder / 'ddp', 'ddp', optim_wrapper=wrapper), 1e-5)


def offloads(folder, engine, ratio):
    """Under partial offload, DeepSpeed has a second optimizer for some of the groups."""
    offload = dict(offload_optimizer=dict(device='cpu', ratio=float(ratio)))
    zero = STRATEGIES[engine]['zero_optimization'] | offload
    optimizer = dict(OPTIMIZERS['adamw'], type='DeepSpeedCPUAdam')
    same = dict(strategy=STRATEGIES[engine] | dict(zero_optimization=zero))
    same |= dict(optim_wrapper=recipe(engine, optimizer))
    same |= dict(custom_hooks=[dict(type='Mishap', nan_at=[3])])
    own = train(folder / 'own', engine, **same)
    assert_same_run(train(folder / 'resumed', engine, '--resume', first(own), **same), own, 1e-6)
    plain = train(
        folder / 'ddp', 'ddp', optim_wrapper=recipe(engine), custom_hooks=same['custom_hooks']
    )
    torch.testing.assert_close(bare_weights(own), bare_weights(plain), rtol=0, atol=1e-5)


def resumes_exactly_in_float16(folder, engine):
    """The loss scale falls more than ten times in a row, and then grows again."""
    from deepspeed.accelerator import get_accelerator

    fp16 = dict(enabled=True, initial_scale_power=25, loss_scale_window=2, hysteresis=1)
    same = dict(strategy=STRATEGIES[engine] | dict(fp16=fp16), train_dataloader=loader(1, size=36))
    with mock.patch.object(get_accelerator(), 'is_fp16_supported', lambda: True):
        whole = train(folder / 'whole', engine, **same)
        assert_same_run(train(folder / 'resumed', engine, '--resume', first(whole), **same), whole)
    states = load_checkpoint(str(first(whole)))['optimizer']['state'].values()
    assert 0 < max(state['step'] for state in states) <= 18 - 10


def stock_step_on_gloo():
    wrapper = mmengine._strategy.deepspeed.DeepSpeedOptimWrapper
    return mock.patch.object(wrapper, 'step', torch.no_grad()(wrapper.step))


def stock_run(folder, engine, **overrides):
    """MMEngine's own strategy, as in a script that is not ours."""
    settings = dict(
        RUN,
        train_dataloader=loader(3, size=36),
        launcher='pytorch',
        strategy=STRATEGIES[engine] | dict(gradient_clipping=0.5),
        optim_wrapper=recipe(engine, wrapper=dict(type='DeepSpeedOptimWrapper')),
    )
    with stock_step_on_gloo():
        return toy_runs.train(folder, **settings | overrides)


def resumes_the_stock_strategys_folder(folder, engine):
    whole = train(folder / 'whole', engine)
    stock_run(folder / 'stock', engine)
    resumed = train(folder / 'resumed', engine, '--resume', folder / 'stock/epoch_1.pth')
    assert_same_run(resumed, whole, 1e-6)

    lean = STRATEGIES[engine] | dict(exclude_frozen_parameters=True, gradient_clipping=0.5)
    stock_run(folder / 'lean', engine, strategy=lean)
    resumed = train(
        folder / 'again', engine, '--resume', folder / 'lean/epoch_1.pth', strategy=lean
    )
    found = bare_weights(resumed)
    torch.testing.assert_close(found, {k: bare_weights(whole)[k] for k in found}, rtol=0, atol=1e-6)


def opens_what_the_stock_fsdp_strategy_wrote(folder):
    """That is a folder of shards by default, and one file whose state goes by name on request."""
    one_file = dict(
        state_dict_type='FULL_STATE_DICT',
        state_dict_config=dict(type='FullStateDictConfig', rank0_only=True),
        optim_state_dict_config=dict(
            type='FullOptimStateDictConfig', rank0_only=True, offload_to_cpu=False
        ),
    )
    same = dict(model=dict(type='ToyNet'), optim_wrapper=optim(wrapper=CLIP))
    whole = train(folder / 'whole', 'fsdp1', **same)
    for name, layout in dict(shards='local', file=one_file).items():
        strategy = dict(type='FSDPStrategy', state_dict_cfg=layout)
        strategy |= dict(model_wrapper=dict(device_id='cpu'))
        stock = strategy | dict(type='mmengine.FSDPStrategy')
        saved = first(train(folder / name, 'fsdp1', strategy=stock, **same))
        assert saved.is_dir() == (name == 'shards')
        flags = '--resume', saved, '--trust-checkpoint'
        resumed = train(folder / f'{name}_resumed', 'fsdp1', *flags, strategy=strategy, **same)
        assert_same_run(resumed, whole, 1e-6)


def advises_the_stock_strategy(folder, engine):
    """These configs train under MMEngine's strategy, and their state cannot be gathered."""
    eight_bit = dict(OPTIMIZERS['adamw'], type='ToyAdamW8bit')
    if engine == 'fsdp1':
        strategy = dict(type='FSDPStrategy', model_wrapper=dict(device_id='cpu'))
        flat = strategy | dict(model_wrapper=dict(device_id='cpu', use_orig_params=False))
        cases = [
            dict(strategy=flat, optim_wrapper=dict(optimizer=OPTIMIZERS['adamw'])),
            dict(strategy=strategy, optim_wrapper=optim('MAR', eight_bit)),
        ]
    else:
        strategy = STRATEGIES[engine] | dict(config=dict(zero_allow_untested_optimizer=True))
        stock = dict(type='DeepSpeedOptimWrapper')
        float32_gradients = dict(config=dict(data_types=dict(grad_accum_dtype='fp32')))
        cases = [
            dict(strategy=dict(type='DeepSpeedStrategy')),
            dict(
                model=dict(type='ExpertNet'),
                optim_wrapper=dict(stock, constructor='ByExperts', optimizer=OPTIMIZERS['adamw']),
            ),
            dict(
                strategy=STRATEGIES['zero1'] | dict(bf16=dict(enabled=True)) | float32_gradients,
                model=dict(type='OddNet'),
            ),
            dict(optim_wrapper=optim('MAR', None, dict(type='OwnDeepSpeedOptimWrapper'))),
            dict(optim_wrapper=optim('MAR', eight_bit, stock)),
        ]
        cases = [
            dict(strategy=strategy, optim_wrapper=optim('MAR', None, stock)) | c for c in cases
        ]
    for index, case in enumerate(cases):
        case, name = dict(model=dict(type='ToyNet')) | case, f'mmengine.{strategy["type"]}'
        assert f"set strategy.type='{name}'" in refusal(folder / str(index), engine, **case)
        case['strategy'] = case['strategy'] | dict(type=name)
        with stock_step_on_gloo():
            assert train(folder / str(index), engine, **case).is_dir()


def stock_strategy_refuses_lamb(folder, engine):
    strategy = STRATEGIES[engine] | dict(config=dict(zero_allow_untested_optimizer=True))
    wrapper = recipe(engine, 'lamb', dict(type='DeepSpeedOptimWrapper'))
    with pytest.raises(ConfigError, match='FastLamb needs whole tensors'):
        stock_run(folder, engine, strategy=strategy, optim_wrapper=wrapper)


def keeps_the_mark_for_no_decay(folder):
    model = ToyNet()
    model.head.weight._no_weight_decay = True
    model = FSDP2Strategy(env_kwargs=dict(launcher='pytorch')).prepare(model)
    assert [n for n, p in model.named_parameters() if hasattr(p, '_no_weight_decay')] == [
        'head.weight'
    ]


def refuses(folder, engine):
    def with_strategy(**options):
        return dict(strategy=STRATEGIES[engine] | options)

    def with_optimizer(name):
        return dict(optim_wrapper=recipe(engine, dict(type=name, lr=0.1, weight_decay=0)))

    several = dict(constructor='MAROptimWrapperConstructor', head=dict(optimizer=OPTIMIZERS['sgd']))
    flat = [
        (with_optimizer('FastMuon'), 'pieces'),
        (with_optimizer('TorchAdafactor'), 'pieces'),
        (dict(optim_wrapper=several), 'one optimizer'),
    ]
    cases = dict(
        fsdp1=flat,
        fsdp2=[
            flat[1],
            (with_optimizer('ToyAdamW8bit'), '8-bit'),
            (with_strategy(mixed_precision=dict(param_dtype='bf16')), 'param_dtype'),
            (with_strategy(mixed_precision=dict(params_dtype='bfloat16')), "mean 'param_dtype'"),
            (with_strategy(mixed_precision='bfloat16'), 'mixed_precision must be a dict'),
            (with_strategy(reshard_after_forward='no'), 'reshard_after_forward must be'),
            (with_strategy(units=['Liner']), "Did you mean 'Linear'?"),
        ],
        zero2=[
            *flat,
            (with_optimizer('FastLamb'), 'pieces'),
            (dict(optim_wrapper=recipe('ddp')), 'freeze_until cannot work under DeepSpeed'),
            (with_strategy(gradient_clipping=2.0), 'optim_wrapper.clip_grad is'),
            (dict(optim_wrapper=recipe(engine, wrapper=dict(type='AmpOptimWrapper'))), 'bf16='),
        ],
    )
    if engine == 'fsdp2':
        assert 'is a folder' in refusal(folder / 'shards', engine, '--resume', folder)
    for index, (overrides, reason) in enumerate(cases[engine]):
        assert reason in refusal(folder / str(index), engine, **overrides)


if __name__ == '__main__':
    # This registers DeepSpeed's optimizers, and raises for a second strategy in one process.
    stock = mmengine._strategy.deepspeed
    stock.register_deepspeed_optimizers = functools.cache(stock.register_deepspeed_optimizers)
    run_named_cases(globals())
