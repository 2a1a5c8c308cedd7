"""A real Runner on a device other than the CPU: a simulated one, and CUDA where there is a GPU."""

import contextlib
import math
import warnings
from collections import Counter, deque
from unittest import mock

import pytest
import torch
from mmengine.device import get_device
from mmengine.hooks import Hook
from mmengine.registry import MODELS
from second_device import DEVICE, second_device
from toy_runs import (
    VALIDATION,
    NormNet,
    ToyNet,
    assert_same_weights,
    build,
    loader,
    log_of,
    make_runner,
    optim,
)

from mmoptim_ext import Controller, FastLamb

OPTIMIZERS = ['AdamW', 'FastLamb', 'FastMuon']
CLIP = dict(clip_grad=dict(max_norm=0.5))


@contextlib.contextmanager
def real_cuda():
    """Yield a list, which gets the source line of each wait that torch itself reports."""
    waits = []

    def note(message, category, filename, lineno, *_):
        if 'synchronizing CUDA operation' in str(message):
            waits.append(f'{filename}:{lineno}')

    with warnings.catch_warnings():
        warnings.simplefilter('always')
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode('warn')
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode('default')


@pytest.fixture(params=['simulated', 'cuda'])
def device(request):
    return second_device if request.param == 'simulated' else real_cuda


@pytest.mark.parametrize(
    ('action', 'count'),
    [
        (lambda x: x.sum().item(), 1),
        (lambda x: bool(x.isfinite().all()), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x.cpu(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x.new_tensor([1.0]), 1),
        (lambda x: x.copy_(torch.ones(2)), 1),
        (lambda x: x.copy_(torch.ones(2), non_blocking=True), 0),
        (lambda x: x.mul_(torch.tensor(2.0)).clamp(max=1), 0),
    ],
)
def test_waits_are_counted(device, action, count):
    with device() as waits:
        x = torch.ones(2, device=get_device())
        action(x)
    assert len(waits) == count


@pytest.mark.parametrize(
    'action',
    [
        lambda x: x + torch.ones(2),
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: torch._foreach_lerp_([torch.ones(2)], [x], 0.5),
    ],
)
def test_mixing_the_cpu_and_the_simulated_device_fails(action):
    with second_device(), pytest.raises(AssertionError, match='mixes devices, at test_devices'):
        action(torch.ones(2, device=DEVICE))


class BadBatch(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == 4:
            data_batch['inputs'][0] = math.nan


class Waits(Hook):
    """Splits the list of waits at the start of each iteration."""

    priority = 'HIGHEST'

    def __init__(self, waits):
        self.waits, self.by_iteration = waits, []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.by_iteration.append(Counter(self.waits))
        self.waits.clear()


def run(folder, *hooks, resume_from=None, **overrides):
    runner = make_runner(folder, resume_from, **overrides)
    for hook in hooks:
        runner.register_hook(hook)
    runner.train()
    return runner


def everything(optimizer, **wrapper):
    """Twelve iterations, with a checkpoint inside an accumulation window."""
    rules = [
        dict(match='embed', freeze=True),
        dict(match='norm', freeze_until=2, freeze_stats=True),
        dict(match='head', freeze_until=5),
    ]
    options = dict(type=optimizer, lr=0.01, weight_decay=0.1)
    if optimizer == 'FastMuon':
        options['ns_dtype'] = 'float32'
    return dict(
        model=dict(type='NormNet', width=16),
        optim_wrapper=optim('LayerDecay', options, wrapper, rules=rules),
        param_scheduler=dict(type='WarmupAnnealingLR', by_epoch=False, warmup=2),
        train_cfg=dict(by_epoch=True, max_epochs=2),
        default_hooks=dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=3)),
        custom_hooks=[
            dict(type='SafeResumeHook'),
            dict(type='FastEMAHook', momentum=0.2, update_buffers=True),
            dict(type='OptimMonitorHook', interval=12),
        ],
        **VALIDATION,
    )


@pytest.mark.parametrize('optimizer', OPTIMIZERS)
def test_a_run_trains_as_on_the_host_and_resumes_exactly(tmp_path, device, optimizer):
    cfg = everything(optimizer, accumulative_counts=2, **CLIP)
    with mock.patch('mmengine.device.utils.DEVICE', 'cpu'):
        run(tmp_path / 'cpu', BadBatch(), **cfg)
    with device():
        whole = run(tmp_path / 'whole', BadBatch(), **cfg)
        run(tmp_path / 'resumed', BadBatch(), resume_from=tmp_path / 'whole/iter_3.pth', **cfg)
    assert not whole.model.head.weight.is_cpu
    assert 'Update 3 is skipped' in log_of(whole)
    cpu, unbroken, resumed = (
        tmp_path / f'{name}/iter_12.pth' for name in ('cpu', 'whole', 'resumed')
    )
    assert_same_weights(unbroken, cpu, tolerance=1e-4)
    assert_same_weights(resumed, unbroken)


@MODELS.register_module(force=True)
class KeepsItsInputs(ToyNet):
    """Its extra state has a queue on the device, and a generator's state that is not."""

    def __init__(self):
        super().__init__()
        self.queue, self.generator = deque(maxlen=2), torch.Generator().manual_seed(0)

    def forward(self, inputs, target=None, mode='loss'):
        self.queue.append(inputs * torch.rand((), generator=self.generator))
        return super().forward(sum(self.queue), target, mode)

    def get_extra_state(self):
        return dict(generator=self.generator.get_state(), queue=self.queue)

    def set_extra_state(self, state):
        self.generator.set_state(state['generator'])
        self.queue = state['queue']


class PullsTheHead(Hook):
    """Keeps a running mean of a weight in each of the three ways that MMEngine's hooks have."""

    declared = added = None

    def after_train_iter(self, runner, *args, **kwargs):
        weight = runner.model.head.weight.detach()
        means = self.declared, self.added, runner.message_hub.get_info('mean')
        means = [weight.clone() if mean is None else mean.lerp(weight, 0.5) for mean in means]
        weight.lerp_(sum(means) / 3, 0.1)
        self.declared, self.added = means[:2]
        runner.message_hub.update_info('mean', means[2])

    def state_dict(self):
        return dict(mean=self.declared, on_host=torch.ones(2))

    def load_state_dict(self, state):
        assert state['on_host'].is_cpu
        self.declared = state['mean']

    def before_save_checkpoint(self, runner, checkpoint):
        checkpoint['added'] = self.added

    def after_load_checkpoint(self, runner, checkpoint):
        self.added = checkpoint['added']


@pytest.mark.parametrize('runner_type', ['Runner', 'FlexibleRunner'])
def test_users_state_comes_back_on_its_device_or_else_on_the_cpu(tmp_path, device, runner_type):
    cfg = dict(model=dict(type='KeepsItsInputs'), runner_type=runner_type)
    cfg |= dict(train_cfg=dict(by_epoch=True, max_epochs=2))
    cfg['custom_hooks'] = [dict(type='SafeResumeHook'), dict(type=PullsTheHead)]
    start = dict(resume_from=tmp_path / 'whole/epoch_1.pth')
    with device():
        whole = run(tmp_path / 'whole', **cfg).model.head.weight.cpu()
        resumed = run(tmp_path / 'resumed', **start, **cfg).model.head.weight.cpu()
    with mock.patch('mmengine.device.utils.DEVICE', 'cpu'):
        on_host = run(tmp_path / 'on_host', **start, **cfg).model.head.weight
    assert torch.equal(resumed, whole)
    torch.testing.assert_close(on_host, whole, rtol=0, atol=1e-4)


def steady_waits(folder, device, **cfg):
    """Return the waits of the seventh update, with the hooks after it and the batch before it."""
    cfg |= dict(train_dataloader=loader(size=32), train_cfg=dict(by_epoch=True, max_epochs=1))
    cfg |= dict(default_hooks=dict(checkpoint=None), val_cfg=None)
    cfg |= dict(val_dataloader=None, val_evaluator=None)
    with device() as waits:
        run(folder, counts := Waits(waits), **cfg)
    return counts.by_iteration[-1]


@pytest.mark.parametrize('clipping', [{}, CLIP], ids=['plain', 'clipped'])
@pytest.mark.parametrize('optimizer', OPTIMIZERS)
def test_an_update_waits_once(tmp_path, device, optimizer, clipping):
    waits = steady_waits(tmp_path, device, **everything(optimizer, **clipping))
    assert waits.total() == 4, waits  # MMEngine copies inputs and target, and logs the loss


def test_the_host_waits_only_after_the_step_is_launched(device):
    if device is not real_cuda and torch.__version__ < '2.4':
        pytest.skip('the simulated device has only the kernels of the CPU, and none is fused')
    with device() as waits:
        model = NormNet().to(get_device())
        wrapper, seen = build(model, 'Grouped', dict(type='AdamW'), CLIP), []
        controller = Controller.of(wrapper)
        step = controller.kernel
        controller.kernel = lambda *args: (step(*args), seen.append(len(waits)))
        for _ in range(3):
            for param in model.parameters():
                param.grad = torch.ones_like(param)
            waits.clear()
            wrapper.step()
    assert (seen[-1], len(waits)) == (0, 1)


def test_a_step_count_from_the_device_is_waited_for(device):
    param = torch.nn.Parameter(torch.ones(2))
    optimizer, param.grad = FastLamb([param]), torch.ones(2)
    optimizer.step()
    with device() as waits:  # as after loading with `map_location`
        optimizer.state[param]['step'] = torch.full((), 5.0, device=get_device())
        optimizer.step()
    assert len(waits) == 1 and optimizer.state[param]['step'] == 6
