"""Count the samples that a resume reads again, and check whether it ends as an unbroken run does.

It compares the MMEngine that is installed with and without SafeResumeHook. To try the fork:

    pip install --no-deps --target /tmp/onedl onedl-mmengine==0.10.12
    PYTHONPATH=/tmp/onedl python benchmarks/resume_fidelity.py
"""

import gc
import multiprocessing
import os
import tempfile
import uuid
from typing import Any

import mmengine
import torch
from mmengine.model import BaseModel
from mmengine.runner import Runner

import mmoptim_ext  # noqa: F401 (registers the hook)

SAMPLES, BATCH_SIZE = 400, 4
STOP, END = 50, 80  # iterations; workers that fetch ahead of END stay in the first pass
CASES: dict[str, dict[str, Any]] = {
    'InfiniteSampler': dict(),
    'InfiniteSampler, 2 workers': dict(workers=2),
    'DefaultSampler': dict(sampler='DefaultSampler'),
    'DefaultSampler, 2 workers': dict(sampler='DefaultSampler', workers=2),
    'InfiniteSampler, dropout': dict(dropout=0.5),
    'InfiniteSampler, 2 workers, augmentation': dict(workers=2, noise=0.1),
    'InfiniteSampler, inside an accumulation window': dict(accumulation=4),
    'epoch loop, in the middle of an epoch': dict(sampler='DefaultSampler', by_epoch=True),
}


class Net(BaseModel):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(dropout), torch.nn.Linear(8, 1))
        self.seen: list[int] = []

    def forward(self, inputs: torch.Tensor, index: torch.Tensor, mode: str) -> dict:
        self.seen += index.tolist()
        return dict(loss=(self.layers(inputs) - 1).square().mean())


class Data(torch.utils.data.Dataset):
    """Marks each sample that is read, in any process."""

    was_read = multiprocessing.Array('b', SAMPLES)  # on the class, as the Runner copies its config

    def __init__(self, noise: float) -> None:
        self.noise = noise

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> dict:
        self.was_read[index] = True
        inputs = torch.arange(index, index + 8).sin()
        return dict(inputs=inputs + self.noise * torch.randn(8), index=index)


def train(
    folder: str,
    has_hook: bool,
    resume_from: str | None = None,
    sampler: str = 'InfiniteSampler',
    workers: int = 0,
    dropout: float = 0.0,
    noise: float = 0.0,
    accumulation: int = 1,
    by_epoch: bool = False,
) -> Net:
    gc.collect()  # end the last run's workers, before new ones inherit them
    torch.manual_seed(0)
    model = Net(dropout)
    Data.was_read[:] = [False] * SAMPLES
    length = dict(max_epochs=1) if by_epoch else dict(max_iters=END)
    runner = Runner(
        model,
        folder,
        train_dataloader=dict(
            dataset=Data(noise),
            batch_size=BATCH_SIZE,
            num_workers=workers,
            sampler=dict(type=sampler, shuffle=True),
            collate_fn=dict(type='default_collate'),
        ),
        train_cfg=dict(by_epoch=by_epoch, **length),
        optim_wrapper=dict(optimizer=dict(type='AdamW'), accumulative_counts=accumulation),
        default_hooks=dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=STOP)),
        custom_hooks=[dict(type='SafeResumeHook')] if has_hook else [],
        resume=resume_from is not None,
        load_from=resume_from,
        randomness=dict(seed=0),
        experiment_name=uuid.uuid4().hex,  # Runners of one name would share a visualizer
        log_level='ERROR',
    )
    runner.train()
    return model


def compare(has_hook: bool, case: dict[str, Any]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        unbroken = train(f'{folder}/unbroken', has_hook, **case)
        checkpoint = f'{folder}/unbroken/iter_{STOP}.pth'
        resumed = train(f'{folder}/resumed', has_hook, checkpoint, **case)
    again = sum(Data.was_read[index] for index in unbroken.seen[: STOP * BATCH_SIZE])
    is_same = torch.equal(unbroken.layers[1].weight, resumed.layers[1].weight)
    weights = 'the same' if is_same else 'other'
    return f'{again} read again, {weights} weights'


def main() -> None:
    os.environ['TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD'] = '1'  # or MMEngine 0.10.7 cannot resume
    rows = [
        f'| {name} | {compare(False, case)} | {compare(True, case)} |'
        for name, case in CASES.items()
    ]
    print(f'| case | MMEngine {mmengine.__version__} | with the hook |')
    print('|---|---|---|')
    print('\n'.join(rows))


if __name__ == '__main__':
    main()
