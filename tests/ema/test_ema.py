"""FastEMAHook, with MMEngine's EMAHook and averages worked out by hand as the oracles."""

import math
import random
import re
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.model import ExponentialMovingAverage
from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.registry import HOOKS, MODELS
from torch import nn
from toy_runs import (
    VALIDATION,
    NormNet,
    ToyNet,
    by_iteration,
    loader,
    log_of,
    make_runner,
    optim,
    resume,
    train,
    weights,
    write_config,
)

from mmoptim_ext import ConfigError, Controller, FastEMAHook, load_checkpoint
from mmoptim_ext.cli import main

SAFE = dict(type='SafeResumeHook')
SGD = dict(optimizer=dict(type='SGD', lr=0.05, momentum=0.9))  # under MMEngine's constructor
TESTING = {key.replace('val', 'test', 1): value for key, value in VALIDATION.items()}


def ema(hook='FastEMAHook', **arguments):
    return dict(type=hook, **dict(momentum=0.2) | arguments)


def read(path):
    checkpoint = load_checkpoint(str(path))
    return dict(checkpoint['state_dict']), dict(checkpoint['ema_state_dict'])


def assert_same_file(path, other, tolerance=0.0):
    torch.testing.assert_close(read(path), read(other), rtol=0, atol=tolerance)


def hook_of(runner):
    return next(hook for hook in runner.hooks if isinstance(hook, FastEMAHook))


@HOOKS.register_module(force=True)
class Watches(Hook):
    """Notes the weights after each iteration, and the scores."""

    def __init__(self, nan_at=()):
        self.nan_at, self.weights, self.scores = nan_at, [], []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter in self.nan_at:
            data_batch['inputs'].fill_(math.nan)

    def after_train_iter(self, runner, *args, **kwargs):
        self.weights.append({k: v.clone() for k, v in runner.model.state_dict().items()})

    def after_val_epoch(self, runner, metrics=None):
        self.scores.append(metrics['toy/loss'])

    after_test_epoch = after_val_epoch


def watched(runner):
    return next(hook for hook in runner.hooks if isinstance(hook, Watches))


def by_hand(history, key, momentum=0.2):
    average = history[0][key].double()
    for later in history[1:]:
        average = (1 - momentum) * average + momentum * later[key].double()
    return average.float()


@MODELS.register_module(force=True)
class WarmingEMA(ExponentialMovingAverage):
    """A project's own formula."""

    def avg_func(self, averaged_param, source_param, steps):
        momentum = max(self.momentum, 9 / (10 + int(steps)))
        averaged_param.mul_(1 - momentum).add_(source_param, alpha=momentum)


@MODELS.register_module(force=True)
class LargestEMA(ExponentialMovingAverage):
    def avg_func(self, averaged_param, source_param, steps):
        averaged_param.copy_(torch.maximum(averaged_param, source_param * self.momentum))


@MODELS.register_module(force=True)
class HalfNet(ToyNet):
    def __init__(self):
        super().__init__()
        self.bfloat16()

    def forward(self, inputs, target=None, mode='loss'):
        return super().forward(inputs.bfloat16(), target.bfloat16(), mode)


@MODELS.register_module(force=True)
class AdapterNet(ToyNet):
    """It saves only what trains, and under other names, as xtuner's models do with peft."""

    def __init__(self):
        super().__init__()
        self.blocks.requires_grad_(False)
        self._register_load_state_dict_pre_hook(self.name_back)

    def state_dict(self, *args, **kwargs):
        whole = super().state_dict(*args, **kwargs)
        kept = (key for key in whole if 'blocks' not in key)
        return OrderedDict((key.replace('head', 'adapter'), whole[key]) for key in kept)

    @staticmethod
    def name_back(weights, *args):
        for key in list(weights):
            weights[key.replace('adapter', 'head')] = weights.pop(key)


@MODELS.register_module(force=True)
class LateNet(NormNet):
    """It releases its first layer after a while, replaces a buffer, and shares a layer."""

    def __init__(self):
        super().__init__()
        self.register_buffer('seen', torch.zeros(()))
        self.blocks[2] = self.blocks[1]

    def train_step(self, data, optim_wrapper):
        self.embed.requires_grad_(bool(self.seen >= 5))
        self.seen = self.seen + 1
        return super().train_step(data, optim_wrapper)


@MODELS.register_module(force=True)
class SpectralNet(ToyNet):
    """It has both of torch's spectral norms, and an additive mask."""

    def __init__(self):
        super().__init__()
        nn.utils.spectral_norm(self.blocks[0])
        nn.utils.parametrizations.spectral_norm(self.blocks[1])
        self.blocks[0].weight = self.blocks[0].weight.detach()  # or it could not be copied
        self.register_buffer('mask', torch.full((3, 3), -math.inf).triu(1))


class MergingLinear(nn.Linear):
    """As loralib's layers do, it adds its adapter to its frozen weight for eval mode."""

    def __init__(self, width):
        super().__init__(width, width)
        self.weight.requires_grad_(False)
        self.adapter = nn.Parameter(torch.zeros(width, width))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -self.adapter if mode else self.adapter
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (x @ self.adapter.T if self.training else 0)


@MODELS.register_module(force=True)
class MergingNet(ToyNet):
    def __init__(self):
        super().__init__()
        self.blocks[0] = MergingLinear(6)


@pytest.mark.parametrize(
    ('arguments', 'tolerance'),
    [
        (dict(momentum=0.2), 0),
        (dict(momentum=0.2, update_buffers=True, interval=3, begin_iter=4), 0),
        (dict(momentum=0.1, ema_type='MomentumAnnealingEMA', gamma=2, begin_epoch=2), 0),
        (dict(ema_type='StochasticWeightAverage', interval=2, update_buffers=True), 1e-5),
        (dict(momentum=0.3, ema_type='WarmingEMA', device='cpu'), 1e-5),
    ],
)
def test_it_equals_the_stock_hook(tmp_path, arguments, tolerance):
    same = dict(model=dict(type='LateNet'), optim_wrapper=SGD, **VALIDATION)
    scores = []
    for name in ('EMAHook', 'FastEMAHook'):
        plain = dict(debias=False) if name == 'FastEMAHook' and 'interval' in arguments else {}
        hooks = [dict(type=name, **arguments, **plain), dict(type='Watches')]
        scores.append(watched(train(tmp_path / name, custom_hooks=hooks, **same)).scores)
    assert scores[0] == pytest.approx(scores[1], rel=0, abs=tolerance)
    for file in ('epoch_1.pth', 'epoch_4.pth'):
        assert_same_file(tmp_path / 'EMAHook' / file, tmp_path / 'FastEMAHook' / file, tolerance)


@pytest.mark.parametrize('model', ['HalfNet', 'MergingNet', 'SpectralNet'])
def test_the_swap_leaves_no_trace_in_training(tmp_path, model):
    same = dict(model=dict(type=model), optim_wrapper=SGD, **VALIDATION)
    plain = train(tmp_path / 'plain', custom_hooks=[dict(type='Watches')], **same)
    averaging = train(tmp_path / 'ema', custom_hooks=[ema(evaluate_on_origin=True)], **same)
    expected = plain.model.state_dict()
    torch.testing.assert_close(averaging.model.state_dict(), expected, rtol=0, atol=0)
    assert not averaging.model.training
    origin = averaging.message_hub.get_scalar('val/toy/loss_origin').current()
    assert origin == watched(plain).scores[-1]


@pytest.mark.parametrize(
    ('arguments', 'accumulation', 'is_debiased'),
    [
        (dict(momentum=2e-4), 1, True),
        (dict(momentum=0.2), 1, False),  # 0.8**23 is under 5%
        (dict(momentum=0.2), 2, True),  # and 0.8**11 is not
        (dict(momentum=0.2, interval=2), 1, True),
        (dict(momentum=0.2, debias=True), 1, True),
        (dict(momentum=2e-4, debias=False), 1, False),
    ],
)
def test_a_short_run_is_debiased(tmp_path, arguments, accumulation, is_debiased):
    hooks, wrapper = (
        [ema(**arguments), dict(type='Watches')],
        dict(accumulative_counts=accumulation),
    )
    runner = train(tmp_path, optim_wrapper=SGD | wrapper, custom_hooks=hooks)
    history = watched(runner).weights[
        accumulation - 1 :: accumulation * arguments.get('interval', 1)
    ]
    expected = by_hand(history, 'head.weight', arguments['momentum'])
    if is_debiased:
        shares = (1 - arguments['momentum']) ** torch.arange(len(history)).flip(0).double()
        expected = sum(
            s * w['head.weight'].double() for s, w in zip(shares / shares.sum(), history)
        )
    torch.testing.assert_close(read(tmp_path / 'epoch_4.pth')[0]['head.weight'], expected.float())


@pytest.mark.parametrize(('first', 'second'), [(1, 4), (4, 2)])
def test_a_resume_of_another_length_keeps_the_choice(tmp_path, first, second):
    def run(name, epochs, start=None, **arguments):
        length = dict(by_epoch=True, max_epochs=epochs)
        train(tmp_path / name, start, train_cfg=length, custom_hooks=[SAFE, ema(**arguments)])
        return tmp_path / name / f'epoch_{epochs}.pth'

    run('first', first)
    resumed = run('resumed', second, tmp_path / 'first/epoch_1.pth')
    assert_same_file(resumed, run('whole', second, debias=first == 1))


@pytest.mark.parametrize('update_buffers', [False, True])
def test_a_mask_stays_as_it_is_and_spectral_norm_stays_1(tmp_path, update_buffers):
    hooks = [SAFE, ema(momentum=0.05, update_buffers=update_buffers), dict(type='Watches')]
    same = dict(model=dict(type='SpectralNet'), custom_hooks=hooks, **VALIDATION)
    same['optim_wrapper'] = dict(optimizer=dict(type='Adam', lr=0.2))
    runner, model = train(tmp_path / 'whole', **same), SpectralNet().eval()
    model.load_state_dict(read(tmp_path / 'whole/epoch_4.pth')[0])
    assert model.mask.equal(SpectralNet().mask)
    data = runner.val_dataloader.dataset.inputs
    assert model(data, data.sum(1))['loss'].item() == pytest.approx(watched(runner).scores[-1])
    for block in model.blocks[:2]:
        assert torch.linalg.matrix_norm(block.weight, 2).item() == pytest.approx(1, abs=1e-3)
    train(tmp_path / 'resumed', tmp_path / 'whole/epoch_2.pth', **same)
    assert_same_file(tmp_path / 'resumed/epoch_4.pth', tmp_path / 'whole/epoch_4.pth')


@pytest.mark.parametrize('hook', ['EMAHook', 'FastEMAHook'])
def test_a_larger_batch_does_not_take_a_resume_back_before_begin_iter(tmp_path, hook):
    hooks = [SAFE, ema(hook, momentum=0.5, begin_iter=14), dict(type='Watches')]
    train(tmp_path / 'small', custom_hooks=hooks)
    start = tmp_path / 'small/epoch_3.pth'
    runner = train(tmp_path / 'large', start, custom_hooks=hooks, train_dataloader=loader(8))
    assert runner.iter == 12
    expected = by_hand([read(start)[0], *watched(runner).weights], 'head.weight', 0.5)
    averaged = read(tmp_path / 'large/epoch_4.pth')[0]
    torch.testing.assert_close(averaged['head.weight'], expected)


@pytest.mark.parametrize(
    'names', [('FastEMAHook',) * 2, ('EMAHook', 'FastEMAHook'), ('EMAHook',) * 2]
)
def test_two_hooks_are_refused(tmp_path, names):
    with pytest.raises(ConfigError, match='more than one EMA hook'):
        train(tmp_path, custom_hooks=[SAFE, *map(ema, names)])


def test_a_bfloat16_model_is_stopped_resumed_tested_and_exported(tmp_path, capsys):
    """At this lr and momentum, bfloat16 would round away the updates of the norm's gain."""
    optimizer, hook = dict(type='AdamW', lr=1e-3), ema(momentum=2e-3, debias=False)

    def command(name, folder, *flags, hooks=(), **settings):
        (tmp_path / folder).mkdir(exist_ok=True)
        settings |= dict(model=dict(type='HalfNet'), optim_wrapper=optim(optimizer=optimizer))
        settings |= VALIDATION | TESTING | by_iteration(12, val_interval=4)
        settings['log_processor']['window_size'] = 1  # or it logs the mean of all validations
        path = write_config(tmp_path / folder / 'c.py', custom_hooks=[hook, *hooks], **settings)
        return main([name, path, *map(str, flags)])

    with pytest.raises(SystemExit):
        command('train', 'stopped', hooks=[dict(type='Sends', at=4)])
    assert command('train', 'stopped', '--resume') == command('train', 'whole') == 0
    last, out = tmp_path / 'stopped/run/iter_12.pth', tmp_path / 'a.safetensors'
    assert_same_file(last, tmp_path / 'whole/run/iter_12.pth')
    assert (read(last)[0]['norm.weight'] != read(last)[0]['norm.weight'].bfloat16()).all()

    assert main(['export', str(last.parent), '--dtype', 'bfloat16', '-o', str(out)]) == 0
    assert command('test', 'whole', last) == command('test', 'whole', out) == 0
    assert command('test', 'whole', last, '--weights', 'live') == 0
    *_, validated, tested, exported, live = re.findall(r'toy/loss: (\S+)', capsys.readouterr().out)
    assert validated == tested == exported != live


def test_the_average_of_bfloat16_weights_moves(tmp_path):
    still = dict(optimizer=dict(type='SGD', lr=0.0))
    runner = make_runner(
        tmp_path, model=dict(type='HalfNet'), optim_wrapper=still, **by_iteration(1)
    )
    runner.register_hook(hook := FastEMAHook(momentum=2e-3, debias=False))
    runner.model.head.bias.data.fill_(1)
    runner.train()
    runner.model.head.bias.data.fill_(2)
    for _ in range(500):
        runner.optim_wrapper.step()
        hook.after_train_iter(runner, 0)
    hook.before_val_epoch(runner)
    assert runner.model.head.bias.item() == pytest.approx(2 - math.exp(-1), abs=0.005)


def test_it_moves_once_for_each_update_that_was_made(tmp_path):
    wrapper = optim(wrapper=dict(accumulative_counts=4, skip_bad_updates=True))
    hooks = [ema(update_buffers=True, debias=False), dict(type='Watches', nan_at=[8])]
    runner = train(tmp_path, model=dict(type='NormNet'), optim_wrapper=wrapper, custom_hooks=hooks)
    history = [watched(runner).weights[i] for i in (3, 7, 15, 19, 23)]
    averaged, rest = read(tmp_path / 'epoch_4.pth')
    assert rest['steps'] == 5
    for key in ('head.weight', 'norm.running_var'):
        torch.testing.assert_close(averaged[key], by_hand(history, key))


@pytest.mark.skipif(torch.__version__ < '2.4', reason='it needs a GradScaler for the CPU')
@pytest.mark.parametrize('fused', [None, True])
def test_a_step_that_the_scaler_leaves_out_does_not_count(tmp_path, fused):
    wrapper = dict(type='AutocastOptimWrapper', dtype='float32', loss_scale='dynamic')
    wrapper['optimizer'] = dict(type='AdamW', lr=0.01, fused=fused)
    hooks = [ema(), dict(type='Watches', nan_at=[2, 3])]
    train(tmp_path, optim_wrapper=wrapper, custom_hooks=hooks, **by_iteration(6))
    assert read(tmp_path / 'iter_6.pth')[1]['steps'] == 4


def test_an_update_never_waits_for_the_device():
    """Reading a value from the meta device raises an error."""
    model = NormNet().to('meta')
    wrapper = OptimWrapper(torch.optim.SGD(model.parameters(), lr=0.1))
    runner = SimpleNamespace(model=model, optim_wrapper=wrapper, hooks=[], iter=0, max_iters=3)
    hook = FastEMAHook(ema_type='MomentumAnnealingEMA', update_buffers=True)
    hook.before_run(runner)
    hook.before_train(runner)
    for _ in range(3):
        wrapper.step()
        hook.after_train_iter(runner, 0)
    assert hook.ema_model.steps == 3
    assert {shadow.average.device.type for shadow in hook.ema_model.shadows} == {'meta'}


def test_prepare_save_with_several_optimizers():
    model = ToyNet()
    parts = dict(embed=model.embed, head=model.head)
    wrappers = {k: OptimWrapper(torch.optim.SGD(m.parameters(), lr=0.1)) for k, m in parts.items()}
    runner = SimpleNamespace(model=model, optim_wrapper=OptimWrapperDict(**wrappers))
    vars(runner).update(hooks=[], iter=0, max_iters=3)
    (hook := FastEMAHook()).before_train(runner)
    assert hook.ema_model.gathered is None
    Controller.of(runner.optim_wrapper).prepare_save()
    assert hook.ema_model.gathered == {}


def test_a_frozen_base_is_neither_averaged_nor_saved_twice(tmp_path):
    wrapper = optim(rules=[dict(match='blocks', freeze=True)])
    runner = train(tmp_path, optim_wrapper=wrapper, custom_hooks=[ema()], **by_iteration(3))
    kept = sum(shadow.average.nbytes for shadow in hook_of(runner).ema_model.tracked)
    assert kept == 4 * (30 + 12 + 7)
    averaged, rest = read(tmp_path / 'iter_3.pth')
    assert averaged['blocks.0.weight'].data_ptr() == rest['module.blocks.0.weight'].data_ptr()


def test_a_state_dict_of_trainable_tensors_under_other_names(tmp_path):
    same = dict(model=dict(type='AdapterNet'), optim_wrapper=SGD)
    same['custom_hooks'] = [SAFE, ema(), dict(type='Watches')]
    history = watched(train(tmp_path / 'whole', **same)).weights
    averaged, _ = read(tmp_path / 'whole/epoch_4.pth')
    torch.testing.assert_close(averaged['adapter.weight'], by_hand(history, 'adapter.weight'))
    train(tmp_path / 'resumed', tmp_path / 'whole/epoch_2.pth', **same)
    assert_same_file(tmp_path / 'resumed/epoch_4.pth', tmp_path / 'whole/epoch_4.pth')


@pytest.mark.parametrize('seed', range(8))
def test_it_resumes_bit_for_bit_from_any_iteration(tmp_path, seed):
    choose = random.Random(seed).choice
    average = ema(update_buffers=choose([False, True]), interval=choose([1, 2]))
    average |= dict(
        begin_iter=choose([0, 5]), ema_type=choose(['WarmingEMA', 'MomentumAnnealingEMA'])
    )
    same = dict(
        model=dict(type=['LateNet', 'HalfNet'][seed % 2]),
        optim_wrapper=dict(SGD, accumulative_counts=choose([1, 3])),
        runner_type=['Runner', 'FlexibleRunner'][seed // 4],
        custom_hooks=[SAFE, average],
        **by_iteration(12, interval=1, val_interval=4),
        **VALIDATION,
    )
    train(tmp_path / 'whole', **same)
    start = tmp_path / f'whole/iter_{choose(range(1, 12))}.pth'
    resume(tmp_path / 'resumed', start, explicit=seed in (2, 3), **same)
    assert_same_file(tmp_path / 'resumed/iter_12.pth', tmp_path / 'whole/iter_12.pth')


@pytest.mark.parametrize('names', [('EMAHook', 'FastEMAHook'), ('FastEMAHook', 'EMAHook')])
def test_each_hook_resumes_the_others_checkpoint(tmp_path, names):
    first, second = ([SAFE, ema(name, update_buffers=True, strict_load=True)] for name in names)
    model = dict(type='NormNet')
    train(tmp_path / 'whole', model=model, custom_hooks=first)
    train(tmp_path / 'resumed', tmp_path / 'whole/epoch_2.pth', model=model, custom_hooks=second)
    assert_same_file(tmp_path / 'resumed/epoch_4.pth', tmp_path / 'whole/epoch_4.pth')


def test_load_from_starts_from_the_average_and_a_file_without_one_is_reported(tmp_path):
    train(tmp_path / 'first', custom_hooks=[ema()])
    start = tmp_path / 'first/epoch_4.pth'
    still = dict(optimizer=dict(type='SGD', lr=0.0))
    same = dict(optim_wrapper=still, custom_hooks=[SAFE, ema()], **by_iteration(2))
    runner = train(tmp_path / 'second', load_from=str(start), **same)
    torch.testing.assert_close(dict(runner.model.state_dict()), read(start)[0], rtol=0, atol=0)
    assert read(tmp_path / 'second/iter_2.pth')[1]['steps'] == 2

    train(tmp_path / 'plain')
    runner = train(tmp_path / 'late', tmp_path / 'plain/epoch_3.pth', custom_hooks=[SAFE, ema()])
    assert 'The checkpoint has no average' in log_of(runner)
    assert read(tmp_path / 'late/epoch_4.pth')[1]['steps'] == 6


def test_both_sets_of_weights_are_evaluated_on_request(tmp_path):
    watches = dict(type='Watches')
    live = watched(train(tmp_path / 'live', custom_hooks=[watches], **VALIDATION)).scores[-1]
    hooks = [SAFE, ema(evaluate_on_origin=True), watches]
    runner = train(tmp_path / 'both', custom_hooks=hooks, **VALIDATION)
    averaged = watched(runner).scores[-1]
    assert runner.message_hub.get_scalar('val/toy/loss_origin').current() == live != averaged

    same = dict(load_from=str(tmp_path / 'both/epoch_4.pth'), **TESTING)
    runner = make_runner(tmp_path / 'test', custom_hooks=hooks, **same)
    assert runner.test()['toy/loss'] == averaged
    assert runner.message_hub.get_scalar('test/toy/loss_origin').current() == live
    only_live = [SAFE, ema(evaluate_on_ema=False)]
    assert make_runner(tmp_path / 'test', custom_hooks=only_live, **same).test()['toy/loss'] == live


@pytest.mark.parametrize('hooks', [[], [ema()], [ema(priority='LOWEST')]])
def test_a_save_after_validation_holds_no_merged_adapter(tmp_path, hooks):
    checkpoint = dict(type='CheckpointHook', interval=1, save_best='toy/loss')
    same = dict(model=dict(type='MergingNet'), default_hooks=dict(checkpoint=checkpoint))
    runner = train(tmp_path, custom_hooks=[SAFE, *hooks], **same, **VALIDATION)
    (model := MergingNet()).load_state_dict(weights(next(tmp_path.glob('best_*'))))
    data = runner.val_dataloader.dataset.inputs
    loss = model.eval()(data, data.sum(1))['loss'].item()
    assert loss == pytest.approx(runner.message_hub.get_info('best_score'), rel=1e-5)


def test_a_save_while_the_model_holds_the_average(tmp_path):
    checkpoint = dict(type='CheckpointHook', interval=1, save_best='toy/loss')
    for priority in ('NORMAL', 'LOWEST'):  # the second comes after CheckpointHook
        hooks = [ema(priority=priority)]
        same = dict(default_hooks=dict(checkpoint=checkpoint), **VALIDATION)
        train(tmp_path / priority, custom_hooks=hooks, **same)
    (best,) = (tmp_path / 'NORMAL').glob('best_*')
    assert_same_file(tmp_path / 'LOWEST' / best.name, best)


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (dict(momentum=2), 'momentum must be in range'),
        (dict(momentum='slow'), 'momentum must be a number'),
        (dict(decay=0.999), "unexpected keyword argument 'decay'"),
        (dict(interval=0), 'interval must be a whole number'),
        (dict(update_buffers='False'), 'must be True or False'),
        (dict(debias='auto'), 'must be True or False'),
        (dict(begin_iter=1, begin_epoch=1), 'not both'),
        (dict(ema_type='MomentumAnnealing'), "Did you mean 'MomentumAnnealingEMA'"),
        (dict(ema_type='LargestEMA'), 'not a weighted mean'),
    ],
)
def test_mistakes_are_refused_before_training(tmp_path, arguments, message):
    with pytest.raises(ConfigError, match=message):
        train(tmp_path, custom_hooks=[ema(**arguments)])
