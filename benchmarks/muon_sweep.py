"""Trains MAR and a ViT with AdamW and with FastMuon, over three learning rates and two seeds.

Muon's updates cost more, so AdamW at its best rate is then trained again for as long as Muon took.
With --split, FastMuon is instead compared with itself under split_fused=True.
Prints tables and draws a chart. A finished run is kept in the work dir, and is not repeated.
"""

import argparse
import itertools
import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

CONFIGS = Path(__file__).parents[1] / 'configs'
EVALUATIONS = 5
LONGER = 'AdamW, equal time'
SPLIT = 'FastMuon, split_fused'
COLOURS = {'AdamW': '#6b7280', LONGER: '#e0a030', 'FastMuon': '#1f66c1'}


class Task(NamedTuple):
    title: str
    config: str
    updates: int
    metric: str
    sign: int  # 1 if more is better
    digits: int


TASKS = {
    'mar': Task('MAR on the digits', 'mar/mar_digits_muon.py', 700, 'loss', -1, 3),
    'vit': Task('ViT on Fashion-MNIST', 'muon/fashion_mnist_vit.py', 470, 'accuracy', 1, 1),
}


class Curve(Hook):
    """Notes (updates, seconds of training, held-out result) at each evaluation.

    The seconds are CPU time. On one thread that is the wall time of a machine with no other work.
    """

    def __init__(self, metric: str) -> None:
        self.metric, self.points, self.seconds = metric, [], 0.0

    def before_train(self, runner: Runner) -> None:
        self.start = time.process_time()

    def before_val(self, runner: Runner) -> None:
        self.seconds += time.process_time() - self.start

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        self.points.append((runner.iter, self.seconds, metrics[f'held_out/{self.metric}']))
        self.start = time.process_time()


def train(task: Task, optimizer: str, lr: float, seed: int, updates: int, folder: Path) -> list:
    path = folder / f'{optimizer}_lr{lr:g}_seed{seed}_updates{updates}' / 'curve.json'
    if not path.exists():
        cfg = Config.fromfile(CONFIGS / task.config)
        cfg.update(work_dir=str(path.parent), custom_hooks=[], log_level='WARNING')
        arguments = (
            dict(type='FastMuon', split_fused=True) if optimizer == SPLIT else dict(type=optimizer)
        )
        cfg.optim_wrapper.optimizer.update(arguments, lr=lr)
        cfg.train_cfg = dict(by_epoch=False, max_iters=updates, val_interval=updates // EVALUATIONS)
        cfg.train_dataloader.sampler.type = 'InfiniteSampler'
        cfg.log_processor.by_epoch, cfg.default_hooks.checkpoint = False, None
        cfg.randomness.seed = seed
        runner, curve = Runner.from_cfg(cfg), Curve(task.metric)
        runner.register_hook(curve)
        runner.train()
        path.write_text(json.dumps(curve.points))
    return json.loads(path.read_text())


def sweep(task: Task, lrs: list[float], seeds: list[int], folder: Path) -> dict:
    """Return an array (seed, evaluation, 3) for each optimizer and lr."""
    lists: dict[tuple[str, float], list] = {}
    for seed, lr, name in itertools.product(seeds, lrs, ('AdamW', 'FastMuon')):
        lists.setdefault((name, lr), []).append(train(task, name, lr, seed, task.updates, folder))
    runs = {key: np.array(curves) for key, curves in lists.items()}
    ratio = np.median([runs['FastMuon', lr][:, -1, 1] / runs['AdamW', lr][:, -1, 1] for lr in lrs])
    updates = EVALUATIONS * round(task.updates * max(1, ratio) / EVALUATIONS)  # below 1 is noise
    lr = best_lr(task, runs, 'AdamW')
    runs[LONGER, lr] = np.array([train(task, 'AdamW', lr, s, updates, folder) for s in seeds])
    return runs


def compare_split(task: Task, lrs: list[float], seeds: list[int], folder: Path) -> dict:
    """Return what `sweep` does, for fused and for split attention weights."""
    return {
        (name, lr): np.array([train(task, name, lr, seed, task.updates, folder) for seed in seeds])
        for lr, name in itertools.product(lrs, ('FastMuon', SPLIT))
    }


def best_lr(task: Task, runs: dict, name: str) -> float:
    lrs = [lr for other, lr in runs if other == name]
    return max(lrs, key=lambda lr: task.sign * runs[name, lr][:, -1, 2].mean())


def table(task: Task, runs: dict) -> str:
    rows = [['optimizer', 'peak lr', 'updates', 'seconds', f'held-out {task.metric}'], ['---'] * 5]
    for (name, lr), curves in sorted(runs.items()):
        updates, seconds, result = curves[:, -1].mean(0)
        each = ', '.join(f'{value:.{task.digits}f}' for value in curves[:, -1, 2])
        cell = f'{result:.{task.digits}f} ({each})'
        rows.append([name, f'{lr:g}', f'{updates:.0f}', f'{seconds:.0f}', cell])
    return f'### {task.title}\n\n' + ''.join(f'| {" | ".join(row)} |\n' for row in rows)


def chart(results: dict[Task, dict]) -> Figure:
    figure = Figure(figsize=(8.4, 3 * len(results)), dpi=110, layout='constrained')
    grid = figure.subplots(len(results), 2, sharey='row', squeeze=False)
    for (task, runs), pair in zip(results.items(), grid):
        for column, (axes, label) in enumerate(zip(pair, ('updates', 'seconds of training'))):
            for name, colour in COLOURS.items():
                curves = runs[name, lr := best_lr(task, runs, name)]
                x, y = curves[..., column].mean(0), curves[..., 2]
                axes.plot(
                    x,
                    y.mean(0),
                    '--' if name == LONGER else '-',
                    color=colour,
                    label=f'{name}, lr {lr:g}',
                )
                axes.plot(x, y.T, 'o', markersize=3, color=colour)
            axes.set_xlabel(label)
            axes.spines[['top', 'right']].set_visible(False)
            axes.grid(axis='y', alpha=0.3)
        pair[0].set_title(f'{task.title} (a dot for each seed)', fontsize=10, loc='left')
        pair[0].set_ylabel(f'held-out {task.metric}')
        pair[0].legend(frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/muon_sweep'))
    parser.add_argument('--tasks', nargs='+', choices=TASKS, default=list(TASKS))
    parser.add_argument('--lrs', type=float, nargs='+', default=[2e-3, 6e-3, 1.8e-2])
    parser.add_argument('--seeds', type=int, nargs='+', default=[0, 1])
    parser.add_argument('--split', action='store_true', help='compare split_fused with fused')
    args = parser.parse_args()

    torch.set_num_threads(1)
    compare = compare_split if args.split else sweep
    results = {
        TASKS[name]: compare(TASKS[name], args.lrs, args.seeds, args.work_dir / name)
        for name in args.tasks
    }
    print(*itertools.starmap(table, results.items()), sep='\n')
    if not args.split:
        chart(results).savefig(picture := args.work_dir / 'muon_sweep.png')
        print(f'The chart is in {picture}')


if __name__ == '__main__':
    main()
