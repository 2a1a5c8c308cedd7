"""What a release does, seen through its public interface alone.

`python tests/released/released_runs.py FILE` records it. Run that on the released commit, and never
write a record again: add one.
"""

import contextlib
import io
import json
import re
import sys
import tempfile
from pathlib import Path

import torch
from processes import ROOT, run_ranks
from toy_runs import VALIDATION, by_iteration, loader, optim, train

import mmoptim_ext
from mmoptim_ext.cli import main

FORMAT_1 = ROOT / 'tests/fixtures/format_1.pth'
SGD = dict(type='SGD', lr=0.05, momentum=0.9, weight_decay=0.01)
CLIP = dict(clip_grad=dict(max_norm=0.5))
HELD = [dict(match='embed', freeze_until=15)]
OURS = [
    dict(type='WarmupAnnealingLR', warmup=4, by_epoch=False),
    dict(type='AnnealingWeightDecay', final_weight_decay=0.3, by_epoch=False),
]
STOCK = [
    dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=5),
    dict(type='CosineAnnealingLR', by_epoch=False, begin=5, eta_min_ratio=0.1),
]
INFINITE = dict(sampler=dict(type='InfiniteSampler', shuffle=True))
RUNS = dict(
    accumulation=dict(
        optim_wrapper=optim(
            wrapper=CLIP | dict(accumulative_counts=5), rules=[dict(match='embed', freeze_until=2)]
        ),
        param_scheduler=dict(type='WarmupAnnealingLR', warmup=1, per_update=True, by_epoch=False),
    ),
    flexible=dict(
        runner_type='FlexibleRunner',
        optim_wrapper=optim('MAR', SGD, CLIP),
        param_scheduler=STOCK,
        **by_iteration(15),
    ),
    spark=dict(
        optim_wrapper=optim('CLIP', dict(type='FastLamb', lr=0.01)),
        custom_hooks=[dict(type='LrWdAnnealingHook', warmup_epochs=1, final_weight_decay=0.2)],
    ),
    augmented=dict(train_dataloader=loader(noise=0.3), **VALIDATION),
    workers=dict(train_dataloader=loader(workers=2, noise=0.3), **VALIDATION),
    persistent=dict(train_dataloader=loader(workers=2, persistent=True, noise=0.3)),
    infinite=by_iteration(15) | dict(train_dataloader=loader(workers=2, noise=0.3) | INFINITE),
    resumed=dict(resume_from=FORMAT_1, optim_wrapper=optim(rules=HELD), param_scheduler=OURS),
    resumed_with_changes=dict(
        resume_from=FORMAT_1,
        optim_wrapper=optim('MAR', dict(type='AdamW', lr=0.02, betas=(0.8, 0.9)), rules=HELD),
        param_scheduler=OURS,
        train_cfg=dict(by_epoch=True, max_epochs=5),
    ),
)
RANK_RUNS = dict(
    ddp=dict(optim_wrapper=optim('DCN', SGD, CLIP, rules=HELD), param_scheduler=STOCK),
    zero=dict(
        optim_wrapper=optim(optimizer=dict(type='ZeroShardedOptimizer', optimizer_type='AdamW')),
        custom_hooks=[dict(type='SafeResumeHook'), dict(type='ZeroCheckpointHook')],
        train_dataloader=loader(noise=0.3),
    ),
)


def outcome(folder, overrides):
    runner = train(folder, **overrides)
    first, last = (
        next(name for name in runner.recorder.lr[0] if name.endswith(end))
        for end in ('embed.weight', 'head.weight')
    )
    return dict(
        lr=[step[name] for step in runner.recorder.lr for name in (first, last)],
        decay=[step[last] for step in runner.recorder.decay],
        weights=torch.nn.utils.parameters_to_vector(runner.model.parameters()).tolist(),
    )


def outcomes_on_two_ranks(folder):
    statuses, output = run_ranks(2, __file__, '--rank', folder)
    assert statuses == [0, 0], output[-3000:]
    return json.loads(Path(folder, 'ranks.json').read_text())


def on_each_rank(folder):
    torch.distributed.init_process_group('gloo')
    wrapper = dict(type='MMDistributedDataParallel', device_ids=None)
    ddp = dict(launcher='pytorch', model_wrapper_cfg=wrapper)
    found = {name: outcome(folder / name, ddp | run) for name, run in RANK_RUNS.items()}
    if torch.distributed.get_rank() == 0:
        (folder / 'ranks.json').write_text(json.dumps(found))
    torch.distributed.barrier()


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([command, '--help'])
    return sorted(set(re.findall(r'^ +(--[\w-]+)', text.getvalue(), re.MULTILINE)))


if __name__ == '__main__':
    if sys.argv[1] == '--rank':
        on_each_rank(Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            record = dict(
                flags={command: flags(command) for command in ('train', 'test', 'explain')},
                registries=mmoptim_ext.registry.__all__,
                runs={name: outcome(Path(scratch, name), run) for name, run in RUNS.items()},
                rank_runs=outcomes_on_two_ranks(scratch),
            )
        Path(sys.argv[1]).write_text(json.dumps(record) + '\n')
