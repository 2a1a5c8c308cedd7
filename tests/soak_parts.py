"""Runs made of users' kinds of parts, drawn from a seed, and stopped at random places.

With no stop, a run must equal stock MMEngine's. With stops it must equal the unbroken run, or say
that it does not. If all its parts declare their state, it must be equal, and say nothing.
benchmarks/stops.py runs many seeds, and tests/run/test_soak_of_parts.py a few.
"""

import os
import random
import signal
import traceback

from mmengine.hooks import Hook
from stopped_runs import (
    DDP,
    Kills,
    data,
    difference,
    leg,
    on_two_ranks,
    saving,
    stock,
)
from toy_runs import VALIDATION, Sends, loader, optim

ITERATIONS = 18
SAMPLERS = [
    'DefaultSampler',
    'InfiniteSampler',
    'ClassBalanced',
    'TorchRandom',
    'DrawsAsItGoes',
    'OwnGenerator',
    'Unseeded',
    'DeclaresItsGenerator',
    'DeclaresItsPlace',
    'HardExamples',
]
DATA_SETS = [
    *['ToyData'] * 3,
    'StacksItsRows',
    'DeclaresItsCache',
    'HasABadSample',
    'ShardedStream',
    'DeclaredStream',
]
UNDECLARED = ['DrawsAsItGoes', 'OwnGenerator', 'Unseeded', 'ShardedStream']
UNDECLARED += ['ReadsTheLoader', 'ReplacesTheLoader']
EVENTS = ['before_train_iter', 'after_train_iter', 'before_val_iter', 'after_val_epoch']


def ranks_of(seed):
    return 2 if seed % 6 == 5 else 1


def draw_data(rng, by_epoch, ranks):
    samplers = [name for name in SAMPLERS if not by_epoch or name != 'InfiniteSampler']
    workers = rng.choice([0, 0, 1, 2])
    cfg = data(
        rng.choice(samplers),
        rng.choice(DATA_SETS),
        workers=workers,
        persistent=workers > 0 and rng.random() < 0.5,
        batch_size=4 // ranks,
    )
    if cfg['sampler'] and rng.random() < 0.2:
        cfg['batch_sampler'] = dict(type='RotatesBatches')
    if cfg['dataset']['type'] != 'StacksItsRows' and rng.random() < 0.2:
        cfg['collate_fn'] = dict(type='mixes_the_batch')
    return cfg


def draw_hooks(rng, by_epoch, sampler):
    priority = rng.choice(['VERY_HIGH', 'NORMAL', 'LOWEST'])
    event = rng.choice(['after_train_iter', 'before_train_epoch', 'after_val_epoch'])
    replaces = dict(type='ReplacesTheLoader', epoch=1, catches_up=rng.random() < 0.5)
    chances = [
        (0.3, dict(type='DeclaresItsMean', priority=priority)),
        (0.2, dict(type='CountsEvents', event=event, priority=priority)),
        # Under stock too, a second reader of an InfiniteSampler ends it.
        (0.15 * (sampler != 'InfiniteSampler'), dict(type='ReadsTheLoader')),
        (0.25 * by_epoch, replaces),
        (0.2, dict(type='EMAHook', momentum=0.2)),
        (0.15, dict(type='EarlyStoppingHook', monitor='toy/loss', min_delta=99, patience=1)),
        (sampler == 'HardExamples', dict(type='MinesHardExamples')),
    ]
    return [hook for chance, hook in chances if rng.random() < chance]


def draw_model(rng):
    shape = rng.choice([(), (8,), (1, 8), (2, 3, 4)])
    models = [
        dict(type='NormNet'),
        dict(type='KeepsACentre', shape=shape),
        dict(type='DeclaresItsScale'),
    ]
    return rng.choice(models) | dict(dropout=0.2)


def draw(seed):
    """Return a run's settings, its stops, and the names of the parts that keep state in secret."""
    rng, ranks = random.Random(seed), ranks_of(seed)
    by_epoch = rng.random() < 0.5
    train_data = draw_data(rng, by_epoch, ranks)
    sampler = (train_data['sampler'] or {}).get('type')
    hooks = draw_hooks(rng, by_epoch, sampler)
    train_cfg = dict(by_epoch=True, max_epochs=ITERATIONS // 6)
    if not by_epoch:
        train_cfg = dict(by_epoch=False, max_iters=ITERATIONS, val_interval=rng.choice([5, 6]))
    wrapper = dict(accumulative_counts=rng.choice([1, 1, 2, 4]), clip_grad=dict(max_norm=1))
    schedules = [
        dict(type='WarmupAnnealingLR', warmup=3, by_epoch=False),
        dict(type='ReduceOnPlateauLR', monitor='toy/loss', patience=0, threshold=0.99),
    ]
    saves_by_epoch = by_epoch and rng.random() < 0.6
    settings = dict(
        runner_type='Runner' if ranks > 1 else rng.choice(['Runner', 'FlexibleRunner']),
        model=draw_model(rng),
        train_dataloader=train_data,
        train_cfg=train_cfg,
        optim_wrapper=optim('MAR', dict(type='AdamW', lr=0.02), wrapper),
        param_scheduler=rng.choice(schedules),
        log_processor=dict(by_epoch=by_epoch),
        hooks=hooks,
        randomness=dict(seed=seed, diff_rank_seed=rng.random() < 0.2 and sampler == 'TorchRandom'),
        **VALIDATION | dict(val_dataloader=loader(shuffle=False, noise=0.3)),
        **saving(1 if saves_by_epoch else rng.choice([3, 4]), by_epoch=saves_by_epoch),
        **DDP if ranks > 1 else {},
    )
    parts = [sampler, train_data['dataset']['type'], *(hook['type'] for hook in hooks)]
    secrets = [name for name in parts if name in UNDECLARED]
    # These act after CheckpointHook has saved.
    secrets += [hook['type'] for hook in hooks if hook.get('priority') == 'LOWEST']
    places = sorted(rng.sample([*range(1, ITERATIONS - 1), 5, 6, 11, 12], rng.randint(1, 3)))
    stops = [(at, rng.choice(['kill', *EVENTS]), rng.randrange(ranks)) for at in places]
    return settings, stops, secrets


def stopper(at, event, rank):
    if event == 'kill':
        return Kills(at)
    if 'val' in event:  # at the next validation that comes
        return SignalsInValidation(at, event, rank)
    return Sends(at, event=event, rank=rank)


class SignalsInValidation(Hook):
    def __init__(self, at, event, rank):
        def send(runner, *args, **kwargs):
            if at <= runner.iter < ITERATIONS and runner.rank == rank and not self.has_sent:
                self.has_sent = True
                os.kill(os.getpid(), signal.SIGTERM)

        self.has_sent = False
        setattr(self, event, send)


def judge(folder, seed):
    """Return what this rank has seen: the first difference, and what the log called not exact."""
    settings, stops, secrets = draw(seed)
    whole = leg(folder / 'whole', **settings)
    oracle = whole if 'Unseeded' in secrets else stock(folder / 'stock', **settings)
    run = None
    for stop in (*stops, None):
        new = leg(folder / 'broken', *[stopper(*stop)] if stop else [], resume=True, **settings)
        run = run.then(new) if run else new
        if new.status == 0:
            break
    if 'Unseeded' in secrets and new.first == 0:  # it has not resumed, so there is no order to keep
        run = whole
    return dict(
        from_stock=difference(whole, oracle),
        from_unbroken=difference(run, whole),
        caveats=run.caveats,
    )


def trial(folder, seed):
    """Return 'equal', 'said' or 'wrong', and the reason."""
    try:
        ranks = on_two_ranks(judge, folder, seed) if ranks_of(seed) > 1 else [judge(folder, seed)]
    except Exception:
        return 'wrong', traceback.format_exc()
    *_, secrets = draw(seed)
    caveats = ranks[0]['caveats']
    for rank in ranks:
        if rank['from_stock']:
            return 'wrong', f'With no stop it differs from stock at {rank["from_stock"]}'
        if rank['from_unbroken'] and not caveats:
            return 'wrong', f'It differs without a word at {rank["from_unbroken"]}'
    if caveats and not secrets:
        return 'wrong', f'All state is declared, and yet: {caveats[0]}'
    if any(rank['from_unbroken'] for rank in ranks):
        return 'said', caveats[0]
    return 'equal', ''
