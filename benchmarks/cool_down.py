"""Branches cool-downs from one constant run of the MAR example, beside a cosine of each length.

Prints a table of held-out losses. A run that is already in the work dir is not repeated.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

from mmengine.config import Config
from mmengine.runner import Runner

CONFIGS = Path(__file__).parents[1] / 'configs/mar'
#: Epochs in all, and the epoch at which the cool-down branches: the last fifth cools down.
BRANCHES = {15: 12, 30: 24, 60: 48}


def train(name: str, folder: Path, seed: int, epochs: int, start: Path | None = None) -> dict:
    """Return the held-out loss after each validation, by epoch, and the CPU seconds."""
    result = folder / 'result.json'
    if not result.exists():
        cfg = Config.fromfile(CONFIGS / name)
        cfg.update(work_dir=str(folder), log_level='ERROR', experiment_name=f'{folder.name}_{seed}')
        cfg.custom_hooks = [dict(type='SafeResumeHook', branch_from=start and str(start))]
        cfg.randomness.seed = seed
        cfg.train_cfg.update(max_epochs=epochs, val_interval=12 if 'constant' in name else epochs)
        began = time.process_time()
        runner = Runner.from_cfg(cfg)
        runner.train()
        losses = runner.message_hub.get_scalar('val/held_out/loss').data[0].tolist()
        result.write_text(json.dumps(dict(losses=losses, seconds=time.process_time() - began)))
    return json.loads(result.read_text())


def one_seed(folder: Path, seed: int) -> dict[tuple[str, int], dict]:
    longest = max(BRANCHES.values())
    runs = {('constant', 0): train('mar_digits_constant.py', folder / 'constant', seed, longest)}
    for epochs, branch in BRANCHES.items():
        start = folder / f'constant/epoch_{branch}.pth'
        runs['cool-down', epochs] = train(
            'mar_digits_cool_down.py', folder / f'cool_down_{epochs}', seed, epochs, start
        )
        runs['cosine', epochs] = train('mar_digits.py', folder / f'cosine_{epochs}', seed, epochs)
    return runs


def cell(losses: list[float]) -> str:
    return f'{statistics.mean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f})'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/cool_down'))
    parser.add_argument('--seeds', type=int, nargs='+', default=[0, 1, 2])
    args = parser.parse_args()
    seeds = [one_seed(args.work_dir / f'seed_{seed}', seed) for seed in args.seeds]

    print('| epochs | at the branch | after the cool-down | cosine |\n|---|---|---|---|')
    for epochs, branch in BRANCHES.items():
        before = [runs['constant', 0]['losses'][branch // 12 - 1] for runs in seeds]
        cooled = [runs['cool-down', epochs]['losses'][-1] for runs in seeds]
        cosine = [runs['cosine', epochs]['losses'][-1] for runs in seeds]
        print(
            f'| {branch} + {epochs - branch} | {cell(before)} | {cell(cooled)} | {cell(cosine)} |'
        )
    branched = max(BRANCHES.values()) + sum(BRANCHES) - sum(BRANCHES.values())
    print(f'\nEpochs in all: {branched} with branches, {sum(BRANCHES)} with cosines.')
    for kind in ('constant', 'cool-down', 'cosine'):
        seconds = sum(run['seconds'] for runs in seeds for key, run in runs.items() if kind in key)
        print(f'{kind}: {seconds / len(seeds):.0f} s of CPU for each seed')


if __name__ == '__main__':
    main()
