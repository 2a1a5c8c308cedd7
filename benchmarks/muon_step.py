"""Times a Muon step on the hidden matrices of four models, and prints a Markdown table.

timm's Muon is left out if timm is not installed; scripts/benchmark.sh shows how to fetch it. It and
torch's work in bfloat16: on a CPU with no arithmetic for that, pass --no-bfloat16, or wait an hour.
"""

import argparse
import copy
import time
from collections.abc import Callable
from functools import partial

import torch
from mmengine.logging import MMLogger
from step import measure, report
from step.contenders import from_timm
from step.models import ResNet50, Stack
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from mmoptim_ext import FastMuon, param_groups

MODELS = {
    '384x6': partial(Stack, 384, 6),
    '192x12': partial(Stack, 192, 12),
    '64x96': partial(Stack, 64, 96),
    'resnet50': ResNet50,
}
OPTIONS = dict(lr=1e-5, weight_decay=0.05, momentum=0.95, nesterov=True)
DTYPES = ('float32', 'bfloat16')
SQUARE = 1024  # the side of the product that gives the machine's rate


@torch.no_grad()
def plain_loop(weights: list[Tensor], buffers: list[Tensor]) -> None:
    """The formulas in float32, a matrix at a time, with no needless pass or temporary."""
    lr, decay, momentum = OPTIONS['lr'], OPTIONS['weight_decay'], OPTIONS['momentum']
    for weight, buffer in zip(weights, buffers):
        buffer.lerp_(weight.grad, 1 - momentum)
        update = weight.grad.lerp(buffer, momentum)
        is_tall = len(update) > update.shape[1]
        x = update.T if is_tall else update
        x.div_(x.norm().clamp(min=1e-7))
        for _ in range(5):
            gram = x @ x.T
            x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
        weight.mul_(1 - lr * decay).add_(x.T if is_tall else x, alpha=-lr * 0.2 * x.shape[1] ** 0.5)


def hidden_matrices(model: torch.nn.Module) -> list[Tensor]:
    """Kernels are flattened, as torch's Muon takes nothing else."""
    groups = param_groups(model, 1.0, optimizer=FastMuon)
    weights = [
        p.detach().flatten(1) for group in groups if group['use_muon'] for p in group['params']
    ]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    return weights


def operations(step: Callable[[], None]) -> int:
    """Count the floating-point operations in the matrix products of a step."""

    def in_place(_: tuple, left: tuple, right: tuple, **__: object) -> int:
        return 2 * left[0] * left[1] * left[2] * right[2]

    mapping = {torch.ops.aten.baddbmm_: in_place}
    with FlopCounterMode(display=False, custom_mapping=mapping) as counter:
        step()
    return counter.get_total_flops()


def row(name: str, seconds: float, clock: Callable[[], float], bfloat16: bool) -> list[str]:
    weights = hidden_matrices(MODELS[name]())
    ours = FastMuon(weights, **OPTIONS)
    tasks = {
        'loop': partial(plain_loop, weights, [torch.zeros_like(w) for w in weights]),
        'ours': ours.step,
    }
    dtypes = DTYPES if bfloat16 else DTYPES[:1]
    for dtype in dtypes:
        square = torch.randn(SQUARE, SQUARE, dtype=getattr(torch, dtype))
        tasks[dtype] = FastMuon(weights, **OPTIONS, ns_dtype=dtype).step
        tasks[f'{dtype} product'] = partial(torch.mm, square, square, out=torch.empty_like(square))
    peers = {'torch': getattr(torch.optim, 'Muon', None), 'timm': from_timm('Muon')}
    tasks |= {peer: cls(weights, **OPTIONS).step for peer, cls in peers.items() if cls and bfloat16}
    found = measure.race(tasks, seconds, clock=clock)

    ms = {key: timing.median for key, timing in found.items()}
    shares = dict.fromkeys(DTYPES, '')
    for dtype in dtypes:
        rate = 2 * SQUARE**3 / ms[f'{dtype} product']
        shares[dtype] = f'{operations(tasks[dtype]) / ms[dtype] / rate:.0%} of {rate / 1e6:.0f}'
    timed = *peers, 'loop', 'ours', *DTYPES
    return [
        name,
        *(report.milliseconds(found[key]) if key in found else '' for key in timed),
        f'{ms["loop"] / ms["ours"]:.1f}',
        f'{min(ms[key] for key in ms.keys() & {*peers, "loop"}) / ms["ours"]:.1f}',
        *shares.values(),
        f'{measure.peak_megabytes(copy.copy(ours).step):.0f}',  # a copy has no scratch yet
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--models', nargs='+', choices=MODELS, default=list(MODELS))
    parser.add_argument('--seconds', type=float, default=20, help='spent on each model')
    parser.add_argument('--no-bfloat16', action='store_true', help='where that is slow')
    args = parser.parse_args()

    MMLogger.get_instance('muon_step', log_level='WARNING')  # print only the table
    threads = torch.get_num_threads()
    clock = time.process_time if threads == 1 else time.perf_counter  # other jobs do not count
    heads = ['model', 'torch', 'timm', 'float32 loop', 'FastMuon', *DTYPES, 'loop / ours']
    heads += ['fastest peer / ours', *(f'share of {d} GFLOP/s' for d in DTYPES), 'scratch, MB']
    rows = (row(name, args.seconds, clock, not args.no_bfloat16) for name in args.models)
    print(
        report.table(f'Muon step, ms: torch {torch.__version__}, threads: {threads}', heads, rows)
    )


if __name__ == '__main__':
    main()
