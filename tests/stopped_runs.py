"""Runs that are stopped and resumed, seen from outside: their batches, scores, weights and log."""

import contextlib
import copy
import dataclasses
import json
import random
import re
import shlex
import sys
import types
from pathlib import Path

import mmengine.runner.loops
import numpy as np
import torch
import users_parts  # noqa: F401  (it registers them)
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from processes import run_ranks
from toy_runs import Sends, by_iteration, loader, make_runner, write_config

from mmoptim_ext.run.data.random_state import reseed

# The iteration loop sleeps for two seconds between passes.
mmengine.runner.loops.time = types.SimpleNamespace(sleep=lambda seconds: None)

SAFE = dict(type='SafeResumeHook')
PLAIN_SGD = dict(optimizer=dict(type='SGD', lr=0.02, momentum=0.9))
IMPORTS = dict(imports=['mmoptim_ext', 'stopped_runs'])
DDP = dict(
    launcher='pytorch',
    model_wrapper_cfg=dict(
        type='MMDistributedDataParallel', device_ids=None, broadcast_buffers=False
    ),
)


class Killed(Exception):
    """Ends a run with no chance to save."""


class Kills(Hook):
    def __init__(self, at):
        self.at = at

    def before_train_iter(self, runner, *args, **kwargs):
        if runner.iter == self.at:
            raise Killed


def stop_after(iterations, **options):
    """Return a hook that sends SIGTERM during the last of this many iterations."""
    return Sends(iterations - 1, **options)


@HOOKS.register_module(force=True)
class Trace(Hook):
    """Notes what each iteration trains on, and each validation's scores."""

    priority = 'LOW'

    def __init__(self, to_file=False):
        self.steps, self.scores, self.to_file = {}, {}, to_file

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        lr = runner.optim_wrapper.optimizer.param_groups[0]['lr']
        self.steps[runner.iter] = dict(inputs=data_batch['inputs'].tolist(), lr=lr)
        if self.to_file:
            with open(Path(runner.work_dir, f'trained_{runner.rank}.txt'), 'a') as file:
                print(runner.iter, file=file)

    def after_val_epoch(self, runner, metrics=None):
        self.scores[runner.iter] = repr(metrics.get('toy/loss'))


def trained(work_dir, rank=0):
    """Return the iterations that `Trace(to_file=True)` has seen in a work dir."""
    path = Path(work_dir, f'trained_{rank}.txt')
    return [int(word) for word in path.read_text().split()] if path.exists() else []


@HOOKS.register_module(force=True)
class ValidatesAside(Hook):
    """Gives validation random sequences of its own, as our hook is documented to."""

    def before_val(self, runner):
        self.states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        reseed(runner.iter)

    def after_val(self, runner):
        random.setstate(self.states[0])
        np.random.set_state(self.states[1])
        torch.set_rng_state(self.states[2])


@dataclasses.dataclass
class Leg:
    """One start of a run, or several in a row."""

    status: int
    iter: int
    steps: dict
    scores: dict
    weights: dict
    log: str
    runner: object

    @property
    def first(self):
        return min(self.steps, default=None)

    @property
    def caveats(self):
        return [line for line in self.log.splitlines() if 'not exact' in line]

    def then(self, later):
        return dataclasses.replace(
            later,
            steps=self.steps | later.steps,
            scores=self.scores | later.scores,
            log=self.log + later.log,
        )


def leg(folder, *events, hooks=(), safe=SAFE, **overrides):
    """Train until the end, or until one of `events` (hooks that are no part of the config)."""
    overrides = dict(optim_wrapper=PLAIN_SGD, custom_hooks=[safe, *hooks]) | overrides
    runner, trace, status = make_runner(folder, **overrides), Trace(), 0
    for hook in (trace, *events):
        runner.register_hook(hook)
    try:
        runner.train()
    except SystemExit as stop:
        status = stop.code
    except Killed:
        status = -9
    # Stock MMEngine leaves workers running, and the garbage collector takes 5 s to end each.
    runner.train_loop.dataloader_iterator = None
    for loop in filter(None, (runner.train_loop, runner.val_loop)):
        loop.dataloader._iterator = None
    averages = [hook.ema_model for hook in runner.hooks if hasattr(hook, 'ema_model')]
    weights = [
        dict(model.state_dict()) | dict(model.named_buffers())
        for model in (runner.model, *averages)
    ]
    log = Path(runner.log_dir, f'{runner.timestamp}.log').read_text() if runner.rank == 0 else ''
    done = max(trace.steps) + 1 if trace.steps else runner.iter
    return Leg(status, done, trace.steps, trace.scores, copy.deepcopy(weights), log, runner)


def stock(folder, **overrides):
    """Train without our hook."""
    return leg(folder, safe=dict(type='ValidatesAside'), **overrides)


def broken(folder, *stops, **overrides):
    """Train to the end, with a resume after each stop. A number means SIGTERM at that iteration."""
    run = None
    for stop in (*stops, None):
        events = [stop_after(stop) if isinstance(stop, int) else stop] if stop else []
        new = leg(folder, *events, resume=run is not None, **overrides)
        assert not isinstance(stop, int) or (new.status, new.iter) == (143, stop), new.log[-2000:]
        run = run.then(new) if run else new
    return run


def difference(run, oracle):
    """Name the first thing in which two runs differ, or return None."""
    for step in sorted(run.steps.keys() | oracle.steps.keys()):
        found, wanted = run.steps.get(step), oracle.steps.get(step)
        if not found or not wanted:
            return f'iteration {step} is trained in one run only'
        if found != wanted:
            return f'iteration {step} has other {"lr" if found["lr"] != wanted["lr"] else "inputs"}'
    if run.iter != oracle.iter:
        return f'it ends at {run.iter}, not {oracle.iter}'
    # A validation on which nothing depends may be left out, but not be another.
    for step, score in run.scores.items():
        if score != oracle.scores.get(step):
            return f'the score at {step}: {score}, not {oracle.scores.get(step)}'
    try:
        torch.testing.assert_close(run.weights, oracle.weights, rtol=0, atol=0, equal_nan=True)
    except AssertionError as error:
        return f'the weights: {str(error).splitlines()[-1]}'
    return None


def assert_exact(run, oracle):
    found = difference(run, oracle)
    assert found is None and not run.caveats, (found, run.caveats)


def assert_exact_or_said(run, oracle):
    found = difference(run, oracle)
    assert found is None or run.caveats, f'Without a word, {found}'


def data(sampler='DefaultSampler', dataset='ToyData', workers=0, persistent=False, **options):
    """Return a loader's config, with augmentation. A stream takes no sampler."""
    own = {key: options.pop(key) for key in ('size', 'log') if key in options}
    cfg = loader(workers=workers, persistent=persistent, noise=options.pop('noise', 0.3), **own)
    cfg['dataset']['type'] = dataset
    cfg['sampler'] = None if 'Stream' in dataset else dict(type=sampler)
    if dataset == 'StacksItsRows':
        cfg['collate_fn'] = dict(type='already_a_batch')
    return cfg | options


def looping(loop, train_dataloader=None, **train_cfg):
    """Return the settings for 18 iterations, or 3 epochs of 6, under one of the two loops."""
    if loop == 'epochs':
        settings = dict(train_cfg=dict(by_epoch=True, max_epochs=3, **train_cfg))
    else:
        settings = by_iteration(18, **train_cfg)
    return settings | dict(train_dataloader=train_dataloader or data())


def saving(interval, **options):
    hook = dict(type='CheckpointHook', by_epoch=False, interval=interval) | options
    return dict(default_hooks=dict(checkpoint=hook))


def config_file(path, hooks=(), **overrides):
    """Write a config for a command. Its work dir is `run` beside it, and gets a trace."""
    hooks = [*hooks, dict(type='Trace', to_file=True)]
    defaults = dict(custom_imports=IMPORTS, custom_hooks=hooks, optim_wrapper=PLAIN_SGD)
    return write_config(path, **defaults | overrides)


def follow_advice(command, output):
    """Return the command that the last stop message asks for, as its reader would type it."""
    sentence = re.findall(r'Stopped by SIG.*To resume,(.*)', output)[-1]
    pieces = [shlex.split(words) for words in re.findall('`(--.*?)`', sentence)]
    assert pieces or 'run the same command' in sentence, sentence
    command = list(command)
    if re.search('replac|in place of|instead of', sentence):
        old = next(piece for piece in pieces[::-1] if piece[1:] and piece[0] in command)
        pieces.remove(old)
        place = command.index(old[0])
        del command[place : place + len(old)]
    return [*command, *(word for piece in pieces for word in piece)]


def on_two_ranks(function, folder, *arguments, timeout=120):
    """Call `function(folder, *arguments)` on two ranks. Return each rank's result."""
    module = sys.modules[function.__module__]
    call = json.dumps([module.__file__, function.__name__, str(folder), arguments])
    program = 'import sys, stopped_runs; stopped_runs.as_a_rank(sys.argv[1])'
    statuses, output = run_ranks(2, '-c', program, call, timeout=timeout)
    assert statuses == [0, 0], output[-4000:]
    return [json.loads(Path(folder, f'result_{rank}.json').read_text()) for rank in range(2)]


def as_a_rank(call):
    file, name, folder, arguments = json.loads(call)
    sys.path.insert(0, str(Path(file).parent))
    function = getattr(__import__(Path(file).stem), name)
    torch.distributed.init_process_group('gloo')
    result = function(Path(folder), *arguments)
    Path(folder, f'result_{torch.distributed.get_rank()}.json').write_text(json.dumps(result))
    with contextlib.suppress(RuntimeError):  # the other rank has left already
        torch.distributed.barrier()
