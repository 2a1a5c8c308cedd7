"""Measures each rank's main memory under each way of sharding, in bytes for each parameter.

Usage: python benchmarks/zero_memory.py [--ranks N] [ENGINE ...]

It runs `mmoptim train` on gloo ranks, and needs Linux. A figure is the peak of the process's
anonymous memory, less what it held after the same run with a tiny model.
"""

import argparse
import collections
import ctypes
import functools
import gc
import importlib.util
import os
import re
import tempfile
import threading
import time
from pathlib import Path

import mmengine._strategy.deepspeed as stock
import torch
import torch.distributed as dist
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, HOOKS, MODELS
from torch import nn

from mmoptim_ext.cli import main

WIDTH, DEPTH = 512, 40
PHASES = 'between updates', 'update', 'save', 'resume'
ADAMW = dict(type='AdamW', lr=1e-3)
# DeepSpeed's default buckets are larger than this model.
BUCKETS = dict(reduce_bucket_size=2**19, stage3_prefetch_bucket_size=2**19)
BUCKETS |= dict(stage3_max_reuse_distance=0, sub_group_size=2**19)
ENGINES = dict(
    ddp=dict(type='DDPStrategy'),
    zero=dict(type='DDPStrategy'),
    fsdp1=dict(type='FSDPStrategy', units='Linear'),
    fsdp2=dict(type='FSDP2Strategy', units='Linear'),
    deepspeed2=dict(type='DeepSpeedStrategy', zero_optimization=dict(BUCKETS, stage=2)),
    deepspeed3=dict(type='DeepSpeedStrategy', zero_optimization=dict(BUCKETS, stage=3)),
)
peaks: dict[str, int] = collections.defaultdict(int)


def memory() -> int:
    return 1024 * int(re.findall(r'RssAnon:\s*(\d+)', Path('/proc/self/status').read_text())[0])


@MODELS.register_module()
class Stack(BaseModel):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(DEPTH)))

    def forward(self, inputs: torch.Tensor, mode: str) -> dict:
        return dict(loss=self.layers(inputs).square().mean())


@DATASETS.register_module()
def ones(size: int, width: int) -> list[dict]:
    return [dict(inputs=torch.ones(width))] * size


@HOOKS.register_module()
class Phases(Hook):
    priority = 'HIGHEST'
    now = ''

    def before_train_iter(self, runner, batch_idx, data_batch=None) -> None:
        if Phases.now == 'update':
            peaks['between updates'] = memory()
        Phases.now = 'update'

    def after_train_epoch(self, runner) -> None:
        Phases.now = 'save'


def sample() -> None:
    while True:
        peaks[Phases.now] = max(peaks[Phases.now], memory())
        time.sleep(0.005)


def train(folder: str, engine: str, width: int, epochs: int) -> None:
    sharded = dict(ADAMW, type='ZeroShardedOptimizer', optimizer_type='AdamW')
    cfg = dict(
        runner_type='FlexibleRunner',
        strategy=ENGINES[engine],
        model=dict(type='Stack', width=width),
        optim_wrapper=dict(
            constructor='MAROptimWrapperConstructor',
            optimizer=sharded if engine == 'zero' else ADAMW,
        ),
        train_dataloader=dict(
            batch_size=1,
            dataset=dict(type='ones', size=2 * dist.get_world_size(), width=width),
            sampler=dict(type='DefaultSampler'),
            collate_fn=dict(type='default_collate'),
        ),
        train_cfg=dict(by_epoch=True, max_epochs=epochs),
        custom_hooks=[dict(type='Phases')],
        work_dir=f'{folder}/{width}',
        experiment_name=f'run{width}',
        log_level='ERROR',
    )
    path = Path(folder, f'{dist.get_rank()}.py')
    path.write_text('\n'.join(f'{key} = {value!r}' for key, value in cfg.items()))
    assert main(['train', str(path), '--launcher', 'pytorch', '--resume']) == 0
    dist.barrier()


def measure(rank: int, ranks: int, folder: str, engine: str, epochs: int) -> None:
    """The run of one epoch starts afresh, and that of two resumes it."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    os.environ.update(GLOO_SOCKET_IFNAME='lo', MASTER_ADDR='127.0.0.1', MASTER_PORT='0')
    dist.init_process_group('gloo', f'file://{folder}/group{epochs}', rank=rank, world_size=ranks)
    ctypes.CDLL(None).mallopt(-3, 2**16)  # M_MMAP_THRESHOLD: freed tensors go back to the system
    stock.register_deepspeed_optimizers = functools.cache(stock.register_deepspeed_optimizers)
    train(folder, engine, 8, epochs)
    gc.collect()
    base, Phases.now = memory(), 'resume'
    threading.Thread(target=sample, daemon=True).start()
    train(folder, engine, WIDTH, epochs)
    for phase in PHASES[:-1] if epochs == 1 else PHASES[-1:]:
        figure = (peaks[phase] - base) / (DEPTH * WIDTH * (WIDTH + 1))
        Path(folder, f'{phase}{rank}').write_text(str(figure))
    dist.destroy_process_group()


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--ranks', type=int, default=2)
    has_deepspeed = importlib.util.find_spec('deepspeed')
    usable = [name for name in ENGINES if has_deepspeed or 'deepspeed' not in name]
    parser.add_argument('engines', nargs='*', default=usable)
    args = parser.parse_args()
    print('Rank 0 / the most on any other rank\n', *(f'{x:>16}' for x in ('', *PHASES)))
    for engine in args.engines:
        with tempfile.TemporaryDirectory() as folder:
            for epochs in 1, 2:
                arguments = args.ranks, folder, engine, epochs
                torch.multiprocessing.start_processes(
                    measure, arguments, args.ranks, start_method='fork'
                )
            cells = []
            for phase in PHASES:
                first, *others = (
                    float(Path(folder, f'{phase}{r}').read_text()) for r in range(args.ranks)
                )
                cells.append(f'{first:.1f} / {max(others):.1f}')
        print('', *(f'{cell:>16}' for cell in (engine, *cells)), flush=True)
