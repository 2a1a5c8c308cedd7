"""Trains at the lr that `mmoptim find-lr` suggests, and at a grid around the config's own.

Prints a table of held-out losses. Each training run is noted in the work dir and is not repeated.
"""

import argparse
import contextlib
import io
import json
import math
import statistics
import tempfile
from pathlib import Path

from mmengine.config import Config
from mmengine.runner import Runner

from mmoptim_ext.cli import main as mmoptim

CONFIGS = Path(__file__).parents[1] / 'configs'
NAMES = ['clip/clip_digits_sgd.py', 'dcn/dcn_digits.py', 'mar/mar_digits.py']
GRID = [0.1, 0.3, 1, 3, 10]  # times the config's lr


def suggestion(name: str, seed: int) -> float | None:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        mmoptim(
            ['find-lr', str(CONFIGS / name), '--json', '--cfg-options', f'randomness.seed={seed}']
        )
    return json.loads(output.getvalue())['suggestion']


def held_out_loss(name: str, lr: float, seed: int, epochs: int) -> float:
    cfg = Config.fromfile(CONFIGS / name)
    cfg.optim_wrapper.optimizer.lr = lr
    cfg.randomness.seed = seed
    cfg.train_cfg.update(max_epochs=epochs, val_interval=epochs)
    cfg.default_hooks.checkpoint = None
    with tempfile.TemporaryDirectory() as folder:
        cfg.update(work_dir=folder, custom_hooks=[], log_level='ERROR')
        runner = Runner.from_cfg(cfg)
        runner.train()
    return float(runner.message_hub.get_scalar('val/held_out/loss').current())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/find_lr'))
    parser.add_argument('--seeds', type=int, nargs='+', default=[0, 1, 2])
    parser.add_argument('--epochs', type=int, default=8)
    args = parser.parse_args()
    args.work_dir.mkdir(parents=True, exist_ok=True)

    def losses(name: str, lrs: list[float]) -> list[float]:
        """Train once for each seed, at the lr in the same place."""
        paths = []
        for lr, seed in zip(lrs, args.seeds):
            path = args.work_dir / f'{Path(name).stem}_lr{lr:g}_seed{seed}_epochs{args.epochs}.json'
            if not path.exists():
                path.write_text(json.dumps(held_out_loss(name, lr, seed, args.epochs)))
            paths.append(path)
        return [json.loads(path.read_text()) for path in paths]

    def cell(runs: list[float]) -> str:
        return f'{statistics.mean(runs):.3f} ({min(runs):.3f} to {max(runs):.3f})'

    grids = {}
    for name in NAMES:
        own = Config.fromfile(CONFIGS / name).optim_wrapper.optimizer.lr
        grids[name] = {own * k: losses(name, [own * k] * len(args.seeds)) for k in GRID}

    print('| config | suggestions | spread | their loss | best lr of the grid | its loss |')
    print('|---|---|---|---|---|---|')
    for name, grid in grids.items():
        lrs = [suggestion(name, seed) for seed in args.seeds]
        best = min(
            (lr for lr in grid if math.isfinite(sum(grid[lr]))), key=lambda lr: sum(grid[lr])
        )
        row = [f'`{Path(name).name}`', ', '.join(map(str, lrs)), '-', '-']
        if all(lrs):
            row[2:] = f'{max(lrs) / min(lrs):.1f}x', cell(losses(name, lrs))
        print(f'| {" | ".join(row)} | {best:g} | {cell(grid[best])} |')
    for name, grid in grids.items():
        print(f'\n{name}', *(f'lr {lr:g}: {cell(runs)}' for lr, runs in grid.items()), sep='\n  ')


if __name__ == '__main__':
    main()
