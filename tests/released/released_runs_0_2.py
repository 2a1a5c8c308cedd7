"""What release 0.2 does, and what its checkpoints resume to, through its public interface alone.

`python tests/released/released_runs_0_2.py` wrote the record and the checkpoints, on that release
and the classic stack. Never write them again.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from mmengine.registry import MODELS
from processes import ROOT, run_ranks
from released_runs import CLIP, INFINITE, OURS, SGD, STOCK, flags, outcome
from toy_runs import VALIDATION, NormNet, by_iteration, loader, make_runner, optim, train

import mmoptim_ext

FOLDER = ROOT / 'tests/fixtures/release_0.2'
SAFE = dict(type='SafeResumeHook')
EMA = dict(type='EMAHook', momentum=0.2)
STOPPING = dict(type='EarlyStoppingHook', monitor='toy/loss', min_delta=99, patience=2)
PLATEAU = dict(type='ReduceOnPlateauLR', monitor='toy/loss', patience=0, threshold=0.99, factor=0.5)
MUON = dict(type='FastMuon', lr=0.01, weight_decay=0.1, ns_dtype='float32')
DDP = dict(
    launcher='pytorch', model_wrapper_cfg=dict(type='MMDistributedDataParallel', device_ids=None)
)


@MODELS.register_module(force=True)
class ShakyNet(NormNet):
    """Draws with torch.rand, since dropout draws other numbers in another build of torch."""

    def forward(self, inputs, target=None, mode='loss'):
        if self.training:
            inputs = inputs + 0.3 * torch.rand_like(inputs)
        return super().forward(inputs, target, mode)


def saving(interval, by_epoch=False, **options):
    hook = dict(type='CheckpointHook', by_epoch=by_epoch, interval=interval, **options)
    return dict(default_hooks=dict(checkpoint=hook))


def noisy(accumulation, **overrides):
    """A run with noise and BatchNorm. SGD keeps it clear of the rounding that Adam magnifies."""
    wrapper = CLIP | dict(accumulative_counts=accumulation)
    model = dict(type='ShakyNet')
    return dict(model=model, optim_wrapper=optim('MAR', SGD, wrapper), **VALIDATION) | overrides


RUNS = dict(
    muon=dict(optim_wrapper=optim('Grouped', MUON), param_scheduler=OURS),
    guarded=dict(optim_wrapper=optim(wrapper=dict(skip_bad_updates=dict(spike_sigmas=6)))),
    monitored=dict(custom_hooks=[SAFE, dict(type='OptimMonitorHook', interval=2)]),
    averaged=noisy(4, custom_hooks=[SAFE, EMA], train_dataloader=loader(workers=2, noise=0.3)),
    plateau=noisy(1, param_scheduler=PLATEAU, train_dataloader=loader(noise=0.3)),
    passes=noisy(2, **by_iteration(15, val_interval=4))
    | dict(train_dataloader=loader(workers=2, persistent=True, noise=0.3)),
)

# Each name has the file that its run saved, and the config. An epoch has 6 iterations.
CHECKPOINTS = dict(
    epochs=(
        'iter_9.pth',
        noisy(4, custom_hooks=[SAFE, EMA], param_scheduler=OURS, **saving(9))
        | dict(train_dataloader=loader(workers=2, persistent=True, noise=0.3)),
    ),
    endless=(
        'iter_7.pth',
        noisy(3, custom_hooks=[SAFE, EMA], param_scheduler=STOCK)
        | by_iteration(15, 7, val_interval=4)
        | dict(train_dataloader=loader(workers=2, noise=0.3) | INFINITE),
    ),
    passes=(
        'iter_9.pth',
        noisy(2, runner_type='FlexibleRunner', **by_iteration(20, 9, val_interval=4))
        | dict(train_dataloader=loader(workers=2, noise=0.3)),
    ),
    early_stopping=(
        'iter_15.pth',
        noisy(4, custom_hooks=[SAFE, STOPPING], train_dataloader=loader(noise=0.3), **saving(15)),
    ),
    before_validation=(
        'epoch_2.pth',
        noisy(5, param_scheduler=PLATEAU, train_dataloader=loader(workers=1, noise=0.3)),
    ),
    signalled=(
        'resume_iter_9.pth',
        dict(
            optim_wrapper=optim('Grouped', MUON, dict(accumulative_counts=2)),
            train_dataloader=loader(noise=0.3),
            param_scheduler=OURS,
        ),
    ),
)
RANK_CHECKPOINTS = dict(
    two_ranks=(
        'iter_9.pth',
        noisy(4, custom_hooks=[SAFE, EMA], **DDP, **saving(9))
        | dict(train_dataloader=loader(2, workers=1, noise=0.3)),
    ),
)


def vector(tensors):
    return torch.cat([tensor.flatten().float() for tensor in tensors]).tolist()


def resumed(folder, name, **how):
    """Resume the checkpoint of this name, by its path unless `how` says otherwise."""
    _, overrides = (CHECKPOINTS | RANK_CHECKPOINTS)[name]
    runner = train(folder, **overrides, **how or dict(resume_from=FOLDER / f'{name}.pth'))
    averages = [hook.ema_model for hook in runner.hooks if hasattr(hook, 'ema_model')]
    models = [runner.model, *averages]
    return dict(
        iter=runner.iter,
        lr=[max(step.values()) for step in runner.recorder.lr],
        weights=vector(tensor for model in models for tensor in model.state_dict().values()),
    )


def save(folder, name):
    file, overrides = (CHECKPOINTS | RANK_CHECKPOINTS)[name]
    if file.startswith('resume'):
        overrides = overrides | dict(custom_hooks=[SAFE, dict(type='Sends', at=8)])
    runner = make_runner(folder, **overrides)
    try:
        runner.train()
    except SystemExit as stop:
        assert stop.code == 143
    if runner.rank == 0:
        shutil.copy(folder / file, FOLDER / f'{name}.pth')


def on_two_ranks(action, folder):
    statuses, output = run_ranks(2, __file__, action, folder)
    assert statuses == [0, 0], output[-3000:]
    return [json.loads(path.read_text()) for path in sorted(Path(folder).glob('rank_*.json'))]


def on_each_rank(action, folder):
    torch.distributed.init_process_group('gloo')
    if action == 'save':
        save(folder / 'saved', 'two_ranks')
    else:
        found = json.dumps(resumed(folder / 'resumed', 'two_ranks'))
        (folder / f'rank_{torch.distributed.get_rank()}.json').write_text(found)
    torch.distributed.barrier()


def write_record(scratch):
    FOLDER.mkdir()
    for name in CHECKPOINTS:
        save(scratch / 'saved' / name, name)
    on_two_ranks('save', scratch)
    record = dict(
        flags={command: flags(command) for command in ('train', 'test', 'explain', 'find-lr')},
        registries=mmoptim_ext.registry.__all__,
        runs={name: outcome(scratch / name, run) for name, run in RUNS.items()},
        resumed={name: resumed(scratch / 'resumed' / name, name) for name in CHECKPOINTS},
        ranks=on_two_ranks('resume', scratch),
    )
    (FOLDER / 'record.json').write_text(json.dumps(record) + '\n')


if __name__ == '__main__':
    if sys.argv[1:]:
        on_each_rank(sys.argv[1], Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            write_record(Path(scratch))
