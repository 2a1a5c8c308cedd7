"""Time optimizer steps, whole updates and whole iterations, and print Markdown tables.

    scripts/benchmark.sh --chart docs/images/optimizer_step.png

That script fetches timm, for its Lamb; without it that column is left out. The full run takes
about 10 minutes on 2 cores, and 9 GB of memory.
"""

import argparse
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from mmengine.logging import MMLogger
from step import measure, report
from step.models import MODELS, Stack

TENFOLD = 'deep x 10'


def in_new_process(task: Callable, name: str, *args: Any, device: str = 'cpu') -> Any:
    """Stock steps allocate, so their speed depends on what earlier models have left in the heap."""
    with ProcessPoolExecutor(1, multiprocessing.get_context('spawn')) as pool:
        return pool.submit(_on_model, task, name, device, *args).result()


def _on_model(task: Callable, name: str, device: str, *args: Any) -> Any:
    MMLogger.get_instance('benchmark', log_level='ERROR')
    torch.manual_seed(0)
    with torch.device(device):
        model = Stack(64, 960) if name == TENFOLD else MODELS[name]()
    return task(model, *args)


def cost_table(names: list[str], seconds: float) -> str:
    rows = []
    for case in names + [TENFOLD] * ('deep' in names):
        costs = in_new_process(measure.costs, case, seconds)
        for (optimizer, name), (build, peak, step) in costs.items():
            cells = f'{build:.2f}', f'{peak:.0f}', report.milliseconds(step)
            rows.append([case, f'{optimizer}, {name}', *cells])
    heads = ['model', 'optimizer', 'build, s', 'peak memory, MB', 'step, ms']
    return report.table('Build time and memory', heads, rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument('--models', nargs='+', choices=MODELS, default=list(MODELS))
    parser.add_argument('--seconds', type=float, default=40, help='spent on the steps of a model')
    parser.add_argument('--device', choices=['cpu', 'cuda'], default='cpu')
    parser.add_argument('--layer-decay', action='store_true', help='give each block its own lr')
    parser.add_argument('--no-costs', action='store_true', help='skip build time and memory')
    parser.add_argument('--chart', type=Path, help='where to save the chart')
    args = parser.parse_args()
    if not hasattr(torch, '_fused_adagrad_'):
        parser.error('the fused contenders need torch 2.4 or later')
    if args.chart and not args.chart.parent.is_dir():
        parser.error(f'--chart: there is no folder {args.chart.parent}')

    results = {}
    for name in args.models:
        print(f'Timing {name}', file=sys.stderr)
        results[name] = in_new_process(
            measure.time_all, name, args.layer_decay, args.seconds, device=args.device
        )

    on_cpu = args.device == 'cpu'
    machine = f'{torch.get_num_threads()} CPU threads' if on_cpu else torch.cuda.get_device_name()
    caption = f'torch {torch.__version__}, {machine}, float32, medians'
    print(caption, *(report.timing_table(kind, results) for kind in report.TITLES), sep='\n')
    sys.stdout.flush()
    if args.chart:
        report.draw(results, args.chart, caption)
    if on_cpu and not args.no_costs:
        print(cost_table(args.models, args.seconds / 5))


if __name__ == '__main__':
    main()
