"""Measure a save between two updates of gradient accumulation, on CPU ranks, beside stock MMEngine.

python benchmarks/save_on_ranks.py [--ranks 2 4 8]
"""

import argparse
import os
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner

import mmoptim_ext  # noqa: F401  (it registers the hook)

WIDTH, LAYERS = 1000, 12  # 12 million parameters, so 8 ranks' gradients are above the bound


class Net(BaseModel):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))

    def forward(self, inputs: torch.Tensor, mode: str) -> dict:
        return dict(loss=self.layers(inputs).square().mean())


def megabytes(field: str) -> float:
    return int(re.search(rf'{field}:\s*(\d+)', Path('/proc/self/status').read_text())[1]) / 1e3


class BeforeSave(Hook):
    priority = 'LOW'

    def after_train_iter(self, *args: Any, **kwargs: Any) -> None:
        dist.barrier()
        Path('/proc/self/clear_refs').write_text('5')  # resets the peak
        self.memory, self.time = megabytes('VmRSS'), time.perf_counter()


class AfterSave(Hook):
    priority = 'LOWEST'

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        self.peak, self.time = megabytes('VmHWM'), time.perf_counter()
        runner.train_loop.stop_training = runner.iter == 2


def measure(rank: int, ranks: int, folder: str) -> None:
    os.environ.update(LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    dist.init_process_group('gloo', f'file://{folder}/store', rank=rank, world_size=ranks)
    for name in ('stock', 'ours'):
        hooks = [before := BeforeSave(), after := AfterSave()]
        Runner(
            Net(),
            f'{folder}/{name}',
            train_dataloader=dict(
                dataset=[dict(inputs=torch.ones(WIDTH))] * 64,
                sampler=dict(type='InfiniteSampler'),
                collate_fn=dict(type='default_collate'),
            ),
            train_cfg=dict(by_epoch=False, max_iters=8),
            optim_wrapper=dict(optimizer=dict(type='AdamW'), accumulative_counts=2),
            default_hooks=dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=3)),
            custom_hooks=hooks + [dict(type='SafeResumeHook')] * (name == 'ours'),
            launcher='pytorch',
            cfg=dict(model_wrapper_cfg=dict(type='MMDistributedDataParallel', device_ids=None)),
            log_level='ERROR',
        ).train()
        if rank == 0:
            size = os.path.getsize(f'{folder}/{name}/iter_3.pth') / 1e6
            print(
                f'{ranks} ranks, {name}: {after.time - before.time:.2f} s, file {size:.0f} MB, '
                f"{after.peak - before.memory:.0f} MB more at rank 0's peak"
            )
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--ranks', type=int, nargs='+', default=[2, 4, 8])
    # With this, freed tensors go back to the system, and do not hide what the save needs.
    os.environ.update(GLOO_SOCKET_IFNAME='lo', MALLOC_MMAP_THRESHOLD_='65536')
    for ranks in parser.parse_args().ranks:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(measure, (ranks, folder), ranks)


if __name__ == '__main__':
    main()
