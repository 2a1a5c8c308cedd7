"""Fine-tunes DINOv2-small on Fashion-MNIST with a flat lr and with layer decay.

Prints a table and draws a chart. Each run leaves its result in the work dir and is not repeated,
so a sweep can be stopped and taken up again. With one thread of an AMD EPYC (Zen 3), the twelve
runs take 36 minutes. Another CPU or number of threads rounds differently, which can move a run at
the highest rate by two or three points.

Data: the first 3,200 training and 2,000 test images, resized to 56 x 56, with random flips.
Model: a linear head on the class token; cross-entropy with label smoothing 0.1; float32.
Optimizer: AdamW with weight decay 0.05, and gradients clipped to the norm 1.
Schedule: 100 updates of 32 images; 10 of warm-up, then a cosine to 0.

For data in another folder, which holds the four standard files (gzipped or not), pass
`--cfg-options train_dataloader.dataset.data_root=DIR val_dataloader.dataset.data_root=DIR`.
"""

import argparse
import itertools
import json
import statistics
import time
from pathlib import Path

from matplotlib.figure import Figure
from mmengine.config import Config, DictAction
from mmengine.runner import Runner

CONFIG = Path(__file__).parents[1] / 'configs/layer_decay/dinov2_fashion_mnist.py'


def train(settings: dict, work_dir: Path) -> dict:
    cfg = Config.fromfile(CONFIG)
    cfg.merge_from_dict(settings)
    cfg.work_dir = str(work_dir)
    cfg.default_hooks.checkpoint = None
    start = time.perf_counter()
    runner = Runner.from_cfg(cfg)
    runner.train()
    accuracy = runner.message_hub.get_scalar('val/held_out/accuracy').current()
    return {'accuracy': accuracy, 'seconds': time.perf_counter() - start}


def label(rate: float) -> str:
    return 'flat lr' if rate == 1 else f'layer decay {rate:g}'


def table(accuracy: dict, rates: list[float], lrs: list[float]) -> str:
    def cell(runs: list[float]) -> str:
        return f'{statistics.mean(runs):.1f} ({", ".join(f"{run:.1f}" for run in runs)})'

    rows = [['peak lr', *map(label, rates)], ['---'] * (1 + len(rates))]
    rows += [[f'{lr:.0e}', *(cell(accuracy[rate, lr]) for rate in rates)] for lr in lrs]
    return '\n'.join(f'| {" | ".join(row)} |' for row in rows)


def chart(accuracy: dict, rates: list[float], lrs: list[float]) -> Figure:
    figure = Figure(figsize=(5.6, 3.4), dpi=130, layout='constrained')
    axes = figure.subplots()
    for rate in rates:
        runs = [accuracy[rate, lr] for lr in lrs]
        (line,) = axes.semilogx(lrs, list(map(statistics.mean, runs)), label=label(rate))
        axes.semilogx(lrs, runs, 'o', markersize=4, color=line.get_color())
    axes.set_xticks(lrs, [f'{lr:.0e}' for lr in lrs])
    axes.minorticks_off()
    axes.set(xlabel='peak lr', ylabel='held-out accuracy (%)')
    axes.set_title('DINOv2-small on Fashion-MNIST (a dot for each seed)', fontsize=10)
    axes.spines[['top', 'right']].set_visible(False)
    axes.grid(axis='y', alpha=0.3)
    axes.legend(frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/finetune_sweep'))
    parser.add_argument('--lrs', type=float, nargs='+', default=[2e-5, 1e-4, 5e-4])
    parser.add_argument('--rates', type=float, nargs='+', default=[1, 0.75], help='1 is a flat lr')
    parser.add_argument('--seeds', type=int, nargs='+', default=[0, 1])
    parser.add_argument('--cfg-options', nargs='+', action=DictAction, default={})
    args = parser.parse_args()

    accuracy: dict[tuple[float, float], list[float]] = {}
    seconds = 0.0
    for seed, lr, rate in itertools.product(args.seeds, args.lrs, args.rates):
        settings = {
            **args.cfg_options,
            'optim_wrapper.optimizer.lr': lr,
            'optim_wrapper.paramwise_cfg.layer_decay_rate': float(rate),
            'randomness.seed': seed,
        }
        path = args.work_dir / f'rate{rate:g}_lr{lr:g}_seed{seed}' / 'result.json'
        result = json.loads(path.read_text()) if path.exists() else {}
        if result.get('settings') != repr(settings):
            result = {'settings': repr(settings), **train(settings, path.parent)}
            path.write_text(json.dumps(result))
        accuracy.setdefault((rate, lr), []).append(result['accuracy'])
        seconds += result['seconds']

    picture = args.work_dir / 'finetune_sweep.png'
    chart(accuracy, args.rates, args.lrs).savefig(picture)
    print(f'\nHeld-out accuracy (%): mean (each seed)\n\n{table(accuracy, args.rates, args.lrs)}\n')
    print(f'The runs took {seconds / 60:.0f} minutes. The chart is in {picture}')


if __name__ == '__main__':
    main()
