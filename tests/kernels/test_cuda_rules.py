"""Gradients of real backward passes, through kernels that check their arguments as CUDA's do."""

import cuda_rules
import pytest
import torch
from torch import nn

from mmoptim_ext import GroupedOptimWrapperConstructor
from mmoptim_ext.kernels import routes
from mmoptim_ext.kernels import steps as stepping

HAS_CPU_KERNELS = hasattr(torch, '_fused_adagrad_')
DEVICES = [
    pytest.param('cpu', marks=pytest.mark.skipif(not HAS_CPU_KERNELS, reason='no fused kernels')),
    'cuda',
]
OPTIMIZERS = {
    'AdamW': dict(amsgrad=True),
    'Adam': dict(weight_decay=0.1),
    'SGD': dict(momentum=0.9),
    'Adagrad': {},
    'FastLamb': {},
}
pytestmark = [
    pytest.mark.parametrize('name', OPTIMIZERS),
    pytest.mark.parametrize('device', DEVICES),
]


class Block(nn.Module):
    """As in ConvNeXt and SegFormer, a permutation hands channels-last gradients to convolutions."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, padding=1)
        self.depthwise = nn.Conv2d(4, 4, 3, padding=1, groups=4)
        self.pointwise = nn.Conv2d(4, 6, 1)
        self.head = nn.Linear(6, 1)
        self.token = nn.Parameter(torch.randn(1, 1, 6))
        self.empty = nn.Parameter(torch.zeros(0))

    def forward(self, x):
        x = self.stem(x).contiguous(memory_format=torch.channels_last)
        x = self.pointwise(self.depthwise(x)).permute(0, 2, 3, 1)
        return self.head(x + self.token).square().mean() + self.empty.sum()


def build(name, device, layout=torch.contiguous_format):
    torch.manual_seed(0)
    dtype = torch.float32 if device == 'cpu' else torch.float64  # a GPU's float32 may be TF32
    model = Block().to(device, dtype, memory_format=layout)
    cfg = dict(optimizer=dict(type=name, lr=0.01, **OPTIMIZERS[name]), clip_grad=dict(max_norm=1))
    return model, GroupedOptimWrapperConstructor(cfg)(model)


def train(model, wrapper, steps):
    """Return how many gradients differed from their weight in their strides."""
    odd = 0
    for step in steps:
        torch.manual_seed(step)
        wrapper.backward(model(torch.randn(2, 3, 5, 5).to(model.token)))
        odd += sum(param.grad.stride() != param.stride() for param in model.parameters())
        wrapper.step()
        wrapper.zero_grad()
    return odd


def plain_kind(job, *args):
    job.routes = ()
    return routes.Job.kind_of(job, *args)


def plainly_trained(name, device, monkeypatch, steps):
    with monkeypatch.context() as patch:
        patch.setattr(stepping.Stepper, 'kind_of', plain_kind)
        model, wrapper = build(name, device)
        train(model, wrapper, steps)
    return model


def assert_close(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize('layout', [torch.contiguous_format, torch.channels_last])
def test_every_call_would_pass_on_cuda(name, device, layout, monkeypatch):
    calls = cuda_rules.enforce(monkeypatch)
    model, wrapper = build(name, device, layout)
    odd = train(model, wrapper, range(2))
    calls.clear()
    train(model, wrapper, [2])
    if device == 'cpu':  # elsewhere, the strides and the kernels depend on the versions
        assert odd or layout == torch.channels_last
        assert sum(map(len, calls)) == len([*model.parameters()]) - 1  # all but the empty one
    assert_close(model, plainly_trained(name, device, monkeypatch, range(3)))


def test_autograd_notices_a_step_between_forward_and_backward(name, device):
    model, wrapper = build(name, device)
    train(model, wrapper, range(2))
    inputs = torch.ones(2, 3, 5, 5).to(model.token)
    model(inputs).backward()
    stale = model(inputs)
    wrapper.step()
    with pytest.raises(RuntimeError, match='modified by an inplace operation'):
        stale.backward()
