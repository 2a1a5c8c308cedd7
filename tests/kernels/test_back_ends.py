"""Whole updates on each back end, against torch's optimizers and the formulas in float64."""

import copy
import math
import random
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from back_ends import each_back_end, using
from formulas import Formula, by_pieces, by_the_formulas, error
from processes import child_env
from torch import nn
from toy_runs import Messages

from mmoptim_ext import FastMuon, GroupedOptimWrapperConstructor
from mmoptim_ext.kernels import newton_schulz, routes
from mmoptim_ext.kernels.average import Lerp
from mmoptim_ext.kernels.master import REMAINDER
from mmoptim_ext.kernels.norm import GradientNorm
from mmoptim_ext.kernels.scratch import Scratch

SHAPES = [(41, 53), (), (0,), (8, 4, 3, 3), (70,)]  # the first has a whole block and a tail
CASES = {
    'AdamW': dict(betas=(0.8, 0.9)),
    'Adam': dict(maximize=True, eps=1e-3),
    'SGD': {},
    'SGD nesterov': dict(momentum=0.9, nesterov=True),
    'SGD dampened': dict(momentum=0.9, dampening=0.5),
    'FastLamb': dict(max_weight_norm=3.0, always_adapt=False),
    'FastLamb raw': dict(bias_correction=False),
}
pytestmark = pytest.mark.filterwarnings('ignore::RuntimeWarning')  # numpy's, in the interpreter
DTYPES = pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16], ids=str)


def wrap(params, name, rules=(), **options):
    optimizer = dict(type=name, lr=0.01, weight_decay=0.1) | options
    cfg = dict(optimizer=optimizer, clip_grad=dict(max_norm=20.0))
    return GroupedOptimWrapperConstructor(cfg, dict(rules=list(rules)))(nn.ParameterList(params))


def placed(values, like, offset):
    """Copy into fresh memory with the strides of `like`. An offset of 1 is not aligned."""
    memory = like.new_empty(offset + like.numel())
    return memory[offset:].as_strided(like.shape, like.stride()).copy_(values)


def value(wrapper, param):
    """Return the float32 value behind a weight, by the definition of its remainder."""
    if param.dtype is not torch.bfloat16:
        return param.detach().cpu().double()
    low = wrapper.optimizer.state[param].get(REMAINDER, 0)
    return (param.detach().float().view(torch.int32) + low).view(torch.float32).cpu().double()


@each_back_end
@DTYPES
@pytest.mark.parametrize('case', CASES)
def test_updates_follow_float64(case, dtype, back_end, device):
    """Gradients come and go, are clipped or bad, and tensors move to other addresses."""
    (name, *_), options, draw = case.split(), CASES[case], random.Random(case)
    torch.manual_seed(0)
    ours = [nn.Parameter((torch.randn(shape) / 8).to(device, dtype)) for shape in SHAPES]
    ours[3].data = ours[3].data.contiguous(memory_format=torch.channels_last)
    exact = [nn.Parameter(param.detach().cpu().double()) for param in ours]
    starts = copy.deepcopy(exact)
    groups = [dict(params=exact[:3]), dict(params=exact[3:], lr=0.005, weight_decay=0)]
    cls = Formula if name == 'FastLamb' else getattr(torch.optim, name)
    oracle = cls(groups, lr=0.01, weight_decay=0.1, **options)
    wrapper = wrap(ours, name, [dict(match=['3', '4'], lr_mult=0.5, decay_mult=0)], **options)
    with using(back_end) as stages:
        for size in (math.nan, 0.1, 3.0, math.inf, 0.1):
            for param, twin in zip(ours, exact):
                grad = (size * torch.randn(param.shape)).to(dtype)
                param.data = placed(param.data, param, draw.choice([0, 1]))
                param.grad, twin.grad = placed(grad, param, draw.choice([0, 1])), grad.double()
            if size == 3:
                ours[4].grad = exact[4].grad = None
            wrapper.step()
            if math.isfinite(norm := nn.utils.clip_grad_norm_(exact, 20.0)):
                oracle.step()
                logged = wrapper.message_hub.get_scalar('train/grad_norm').current()
                assert logged == pytest.approx(float(norm), rel=1e-5)
    assert bool(stages) == (back_end == 'triton')
    for param, twin, start in zip(ours, exact, starts):
        assert (value(wrapper, param) - twin).norm() <= 2e-4 * (twin - start).norm()


@each_back_end
@DTYPES
@pytest.mark.parametrize(('ns_dtype', 'limit'), [('float32', 1e-3), ('float16', 2e-2)])
def test_muon_follows_float64(ns_dtype, limit, dtype, back_end, device):
    if (device, ns_dtype) == ('cpu', 'float16') and torch.__version__ < '2.4':
        pytest.skip('this torch has no float16 products on a CPU')
    torch.manual_seed(0)
    layouts = [
        ((25, 99), {}),
        ((25, 99), dict(nesterov=False, momentum=0.5)),  # it is packed at an unaligned address
        ((12, 4, 3, 3), dict(scale='spectral')),
        ((4, 12, 2, 2), dict(transposed=True, split=2)),
        ((2, 18, 8), dict(stacked=True, split=[12, 6])),
    ]
    starts = [(torch.randn(shape) / 64).to(dtype) for shape, _ in layouts]
    ours = [nn.Parameter(start.to(device, copy=True)) for start in starts]
    ours[2].data = ours[2].data.contiguous(memory_format=torch.channels_last)
    grads = [(torch.randn(2, *shape) / 8).to(dtype) for shape, _ in layouts]
    rules = [
        dict(match=str(index), options=dict(use_muon=True, stacked=False) | own)
        for index, (_, own) in enumerate(layouts)
    ]
    wrapper = wrap(ours, 'FastMuon', rules, ns_dtype=ns_dtype)
    with using(back_end) as stages:
        for step, factor in (0, 1), (0, math.nan), (1, 1):
            for param, grad in zip(ours, grads):
                param.grad = placed(factor * grad[step], param, step)
            wrapper.step()
    assert ('muon apply' in stages) == (back_end == 'triton')
    for param, start, grad, (_, own) in zip(ours, starts, grads, layouts):
        expected = by_pieces(start, grad, lr=0.01, weight_decay=0.1, **own)
        assert error(value(wrapper, param) - start, expected - start) < limit


@each_back_end
@pytest.mark.parametrize(('shape', 'transposed'), [((8, 6, 1, 1), False), ((8, 1, 3, 3), True)])
def test_muon_takes_any_stride_for_a_dimension_of_size_one(shape, transposed, back_end, device):
    grad = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
    param = nn.Parameter(torch.zeros(shape, device=device).to(memory_format=torch.channels_last))
    param.grad = placed(grad[0], param, 0)
    with using(back_end):
        FastMuon([param], use_muon=True, transposed=transposed, ns_dtype='bfloat16').step()
    expected = by_pieces(torch.zeros(shape), grad, transposed=transposed)
    assert error(param.detach().cpu(), expected) < 0.1


@each_back_end
@pytest.mark.parametrize('shape', [(256, 256), (256, 448), (448, 256)])
def test_float16_is_more_exact_than_bfloat16(shape, back_end, device, monkeypatch):
    if torch.__version__ < '2.4' and device == 'cpu':
        pytest.skip('this torch has no float16 products on a CPU')
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    grad = left / torch.arange(1, 257) @ right
    options = dict(lr=1, weight_decay=0, scale='spectral')
    expected = -by_the_formulas(0 * grad, [grad], **options) / math.sqrt(shape[0] / shape[1])
    with using(back_end):
        if back_end == 'triton':
            monkeypatch.setattr('mmoptim_ext.kernels.triton_ops._LEAST_SIDE', 256)
        found = newton_schulz.orthogonalize_half(grad[None].to(device, copy=True), 5)
    coarse = newton_schulz.orthogonalize(grad[None], 5, torch.bfloat16, defaultdict(Scratch))
    assert error(found[0].cpu(), expected) < min(0.012, error(coarse[0], expected) / 2)


@each_back_end
@DTYPES
def test_the_average_follows_the_value_behind_each_weight(dtype, back_end, device):
    torch.manual_seed(0)
    values = [torch.randn(shape, device=device) for shape in SHAPES]
    bits = [v.view(torch.int32) for v in values]
    remainders = [b.short() if dtype is torch.bfloat16 else None for b in bits]
    weights = [(b - (0 if r is None else r)).view(torch.float32) for b, r in zip(bits, remainders)]
    averages, lerp = [torch.ones_like(v) for v in values], Lerp()
    with using(back_end):
        for offset in 0, 1:
            lerp(averages, [placed(w, w.to(dtype), offset) for w in weights], remainders, 0.5)
    torch.testing.assert_close(averages, [0.25 + 0.75 * v for v in values], atol=1e-6, rtol=0)


@each_back_end
def test_a_weight_that_is_set_wins_and_nan_stays_nan(back_end, device):
    param = nn.Parameter(torch.linspace(1, 2, 64).to(device, torch.bfloat16))
    wrapper = wrap([param], 'SGD', lr=1e-3, weight_decay=0)
    with using(back_end):
        param.grad = torch.linspace(-1, 1, 64).to(param)
        wrapper.step()
        assert wrapper.optimizer.state[param][REMAINDER].min() < 0
        wanted = torch.tensor([0.0, -0.0, 0.5, -3.0] * 16).to(param)
        param.data.copy_(wanted)
        param.grad.zero_()
        wrapper.step()
        assert torch.equal(param, wanted)
        wrapper.optimizer.state[param][REMAINDER].fill_(-1)
        param.data.view(torch.int16).fill_(-0x8000 + 1)
        param.data.view(torch.int16)[0] = 0x7FFF
        wrapper.optimizer.state[param][REMAINDER][0] = 0x7FFF
        wrapper.step()
    assert param.isnan().tolist() == [True] + [False] * 63


@pytest.mark.parametrize('name', ['AdamW', 'FastLamb'])
def test_results_do_not_depend_on_alignment(name, device):
    """A resume must repeat a run whose gradients were at other places in DDP's buckets."""
    results = []
    for offset in 0, 1:
        torch.manual_seed(0)
        param = nn.Parameter(torch.randn(70, 99, device=device))
        wrapper = wrap([param], name)
        with using('triton'):
            for _ in range(2):
                param.grad = placed(torch.randn(70, 99), param, offset)
                wrapper.step()
        results.append(param)
    assert torch.equal(*results)


def test_a_tensor_of_over_1024_blocks_is_summed_whole(device):
    with using('triton'):
        from mmoptim_ext.kernels import triton_kernels

        table = torch.zeros(8, 2, dtype=torch.int64, device=device)
        table[5], table[6] = torch.tensor([3 * 2048, 2500 * 2048]), torch.tensor([0, 3])
        sums, stats = (
            torch.tensor([1.0, 2.0] * 2503, device=device),
            torch.zeros(2, 4, device=device),
        )
        triton_kernels.add_up[2,](table, 2, sums, stats, 2048)
    assert stats[:, 2:].tolist() == [[3, 6], [2500, 5000]]


@pytest.mark.parametrize('fault', ['wrong', 'no compiler'])
def test_a_kernel_that_fails_its_check_gives_way_with_one_line(fault, device, monkeypatch):
    def broken(batch):
        if fault == 'wrong':
            return torch.ones((), device=device)
        raise RuntimeError('Failed to find C compiler.\nPlease specify one.')

    param = nn.Parameter(torch.zeros(2, device=device))
    param.grad = torch.tensor([3.0, 4.0], device=device)
    routes._report.cache_clear()
    with using('triton'), monkeypatch.context() as patch, Messages() as messages:
        patch.setattr(routes, '_verdicts', {})
        patch.setattr('mmoptim_ext.kernels.triton_ops.square_sum', broken)
        assert [float(GradientNorm({})([param])) for _ in range(2)] == [5, 5]
    assert messages.text.count("The update uses torch's operations") == 1


def test_every_kernel_compiles_for_a100_and_h100_with_wide_loads(tmp_path):
    pytest.importorskip('triton', routes.OLDEST_TRITON)
    env = child_env(TRITON_INTERPRET='0', TRITON_CACHE_DIR=str(tmp_path))
    script = Path(__file__).with_name('compile_kernels.py')
    done = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
