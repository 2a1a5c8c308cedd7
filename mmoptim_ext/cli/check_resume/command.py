"""`mmoptim check-resume`: trains with and without a stop, each time in a new process."""

import argparse
import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch.distributed as dist
from mmengine.dist import all_gather_object, get_rank, init_dist, is_main_process
from mmengine.runner import find_latest_checkpoint

from ...checks import ConfigError, count, printable
from .. import runners
from ..imports import allowing_namesakes
from ..output import reserving_stdout
from ..scratch import isolate, open_trial
from .record import Finished, Record, RecordingHook
from .verdict import differences, verdict

#: A forked process would share its parent's hash seed, which a real resume does not.
PROCESSES = multiprocessing.get_context('spawn')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    runners.add_runner_arguments(parser, is_trial=True)
    add = parser.add_argument
    # Half of 26 is a prime, so the stop falls inside an epoch and inside an accumulation window.
    # It also follows the first change of what changes every 10 iterations, such as YOLOX's size.
    add('--iters', metavar='N', type=int, default=26, help='iterations to compare (%(default)d)')


def _train(
    args: argparse.Namespace,
    port: int,
    rank: int,
    work_dir: Path,
    stop: int = 0,
    resume: str | None = None,
) -> list[Record]:
    """Train in this new process: from the checkpoint `resume`, or until a SIGTERM at `stop`."""
    os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE='False')
    multiprocessing.set_start_method(None, force=True)  # as in a process that a shell has started
    with allowing_namesakes():
        cfg = runners.runner_config(args)
        isolate(cfg, work_dir, rank)
        cfg.update(resume=bool(resume), load_from=resume or cfg.get('load_from'))
        recorder = RecordingHook(args.iters, stop)
        endings = (Finished, SystemExit) if stop else (Finished,)
        trial = open_trial(cfg, args.trust_checkpoint, save_on_signal=True)
        with trial as runner, contextlib.suppress(*endings):
            runner.register_hook(recorder)
            runner.train()
    return recorder.records


def _train_anew(args: argparse.Namespace, label: str, work_dir: Path, **how: Any) -> list[Record]:
    """Have each rank train in a new process, and return this rank's records."""
    if is_main_process():
        print(f'== Training {label}', flush=True)
    # The new processes meet at a port of their own, as the launcher's store holds old addresses.
    with socket.create_server(('127.0.0.1', 0)) as probe:
        port = all_gather_object(probe.getsockname()[1])[0]
    with ProcessPoolExecutor(1, PROCESSES) as pool:
        return pool.submit(_train, args, port, get_rank(), work_dir, **how).result()


def _check(args: argparse.Namespace, folder: Path) -> tuple[int, str]:
    """Return the exit status and the answer."""
    if not all(all_gather_object(folder.is_dir())):
        raise ConfigError(f'Not all ranks see {folder}. Set TMPDIR to a folder that they share.')
    unbroken = _train_anew(args, 'without a stop', folder / 'unbroken')
    stop = max(len(unbroken) // 2, 1)
    stopped = _train_anew(args, f'with a SIGTERM in iteration {stop}', folder / 'run', stop=stop)
    checkpoint = find_latest_checkpoint(str(folder / 'run'))
    if not checkpoint or len(stopped) >= len(unbroken):
        raise ConfigError(f'The run was not stopped and saved before iteration {len(unbroken)}.')
    resumed = _train_anew(args, 'from the checkpoint', folder / 'run', resume=checkpoint)
    found = differences(unbroken, stopped + resumed)
    noise = [one for one in found if one.iteration <= len(stopped)]
    if found:  # Kernels may first differ after the stop, which only a second unbroken run shows.
        noise += differences(unbroken, _train_anew(args, 'without a stop again', folder / 'again'))
    scope = f'The check saw only iterations 1 to {len(unbroken)}, with a stop after {len(stopped)}.'
    return int(bool(found)), f'{verdict(found, noise)}\n{scope}'


def _exit_with_children(number: int, frame: Any) -> None:
    for child in multiprocessing.active_children():
        child.kill()
    sys.exit(128 + number)


def run(args: argparse.Namespace) -> int:
    count('--iters', args.iters, at_least=2)
    with reserving_stdout(sys.stderr), contextlib.ExitStack() as stack:
        cfg = runners.runner_config(args)
        runners.require_training(cfg)
        if cfg.launcher == 'pytorch':
            dist.init_process_group('gloo')
        elif cfg.launcher != 'none':
            init_dist(cfg.launcher, backend='gloo')
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, _exit_with_children))
        own_folder = stack.enter_context(tempfile.TemporaryDirectory(prefix='check_resume_'))
        status, answer = _check(args, Path(all_gather_object(own_folder)[0]))
    if is_main_process():
        print(printable(answer, keep='\n'), flush=True)
    if cfg.launcher != 'none':
        dist.barrier()  # the launcher ends rank 0 as soon as another rank exits with 1
        dist.destroy_process_group()
    return status
