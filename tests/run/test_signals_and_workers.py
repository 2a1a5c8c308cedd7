"""Signals to a whole job, and what becomes of its workers. Each job has its own process group."""

import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from mmengine.hooks import Hook
from mmengine.registry import DATASETS, HOOKS
from processes import Job
from stopped_runs import assert_exact, config_file, data, leg, looping, stock, trained
from toy_runs import VALIDATION, Sends, ToyData, assert_same_weights, by_iteration, loader

pytestmark = pytest.mark.skipif(sys.platform != 'linux', reason='It reads /proc.')


def job_of(folder, *flags, ranks=None, **settings):
    """Start `mmoptim train` on a config that can use this file's classes."""
    path = config_file(folder / 'c.py', **settings)
    program = (
        f'import sys; sys.path.append({str(Path(__file__).parent)!r}); import {__name__}; '
        'from mmoptim_ext.cli import main; sys.exit(main(sys.argv[1:]))'
    )
    launcher = 'pytorch' if ranks else 'none'
    return Job(ranks, '-c', program, 'train', path, '--launcher', launcher, *flags)


def wait_until(condition, job, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, job.output[-3000:]
        time.sleep(0.02)


def living(job):
    """Return the ids of the processes in the job's groups."""
    groups, found = {process.pid for process in job.processes}, []
    for path in Path('/proc').glob('[0-9]*/stat'):
        try:
            state, _, group = path.read_text().rpartition(')')[2].split()[:3]
        except OSError:  # it has just ended
            continue
        if int(group) in groups and state != 'Z':
            found.append(int(path.parent.name))
    return found


@HOOKS.register_module(force=True)
class SignalsTheJob(Hook):
    """Signals every process of its own job, as Slurm does, and gives the workers time to die."""

    def __init__(self, at, number, event='before_train_iter'):
        def send(runner, *args, **kwargs):
            mark = Path(runner.work_dir, 'signalled')
            if runner.iter == at and not mark.exists():
                assert os.getpgrp() == os.getpid()
                mark.touch()
                os.killpg(os.getpid(), number)
                time.sleep(0.2)

        setattr(self, event, send)


def with_validation_workers():
    validation = loader(shuffle=False, workers=1, persistent=True)
    return looping('epochs') | VALIDATION | dict(val_dataloader=validation)


JOBS = dict(
    random_sampler=(looping('iterations', data('TorchRandom', workers=2)), 2),
    own_generator=(looping('iterations', data('OwnGenerator', workers=2, persistent=True)), 2),
    stream=(looping('iterations', data(dataset='ShardedStream', workers=2)), 2),
    replaced=(
        looping('epochs', data(workers=2)) | dict(hooks=[dict(type='ReplacesTheLoader', epoch=1)]),
        7,
    ),
    validation=(with_validation_workers(), 8),
)


@pytest.mark.parametrize(
    ('name', 'number'),
    [(name, signal.SIGTERM) for name in JOBS]
    + [('random_sampler', signal.SIGINT), ('replaced', signal.SIGUSR1)],
)
def test_a_signal_to_every_process_saves_under_any_loader(tmp_path, name, number):
    settings, at = JOBS[name]
    sending = dict(type='SignalsTheJob', at=at, number=int(number))
    with job_of(tmp_path, **settings | dict(hooks=[*settings.get('hooks', []), sending])) as job:
        status = 0 if number == signal.SIGUSR1 else 128 + number
        assert job.wait(60) == [status], job.output[-3000:]
        assert 'Traceback' not in job.output, job.output[-3000:]
        wait_until(lambda: not living(job), job, timeout=20)
    if status:
        assert (tmp_path / f'run/resume_iter_{at + 1}.pth').exists()
        run, oracle = leg(tmp_path / 'run', resume=True, **settings), stock(tmp_path, **settings)
        assert (run.first, run.caveats) == (at + 1, [])
        assert_same_weights(run.runner, oracle.runner)


@HOOKS.register_module(force=True)
class EndsAPool(Hook):
    """Has the process use a fork server, as `mp_start_method` does, and ends a pool by SIGTERM."""

    def __init__(self):
        multiprocessing.set_start_method('forkserver', force=True)
        for module in (multiprocessing.forkserver, multiprocessing.resource_tracker):
            importlib.reload(module)  # forget the server that has started this test's job

    def after_train_iter(self, runner, *args, **kwargs):
        if runner.iter == 0:
            with multiprocessing.Pool(1) as pool:
                assert pool.apply(signal.pthread_sigmask, (signal.SIG_BLOCK, ())) == set()


def test_workers_from_a_fork_server_are_shielded_and_a_users_pool_is_not(tmp_path):
    hooks = [dict(type='EndsAPool'), dict(type='SignalsTheJob', at=1, number=15)]
    with job_of(tmp_path, hooks=hooks, **looping('epochs', data(workers=1))) as job:
        assert job.wait(120) == [143], job.output[-3000:]
        wait_until(lambda: not living(job), job, timeout=20)
    assert (tmp_path / 'run/resume_iter_2.pth').exists()


@DATASETS.register_module(force=True)
class RunsADecoder(ToyData):
    """Starts a program and ends it, as data sets that use ffmpeg do."""

    def __getitem__(self, index):
        if index == 0:
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
                child = subprocess.Popen(['sleep', '20'])
                child.send_signal(number)
                try:
                    assert child.wait(5) == -number
                finally:
                    child.kill()
        return super().__getitem__(index)


@pytest.mark.parametrize('loop', ['epochs', 'iterations'])
def test_a_workers_own_child_can_be_ended(tmp_path, loop):
    with job_of(tmp_path, **looping(loop, data(dataset='RunsADecoder', workers=1))) as job:
        assert job.wait(60) == [0], job.output[-3000:]


@pytest.mark.parametrize('loop', ['epochs', 'iterations'])
def test_workers_end_with_a_trainer_that_is_killed(tmp_path, loop):
    settings = looping(loop, data(workers=8, persistent=True, size=400))
    settings['hooks'] = [dict(type='Sends', at=10, signal='SIGKILL')]
    with job_of(tmp_path, **settings) as job:
        wait_until(
            lambda: job.processes[0].pid not in living(job) and trained(tmp_path / 'run'), job
        )
        wait_until(lambda: not living(job), job, timeout=20)


@DATASETS.register_module(force=True)
class Blocks(ToyData):
    """Its ninth read waits for a disk that never answers."""

    def __init__(self, log, **kwargs):
        super().__init__(**kwargs)
        self.mark, self.reads = Path(log), 0

    def __getitem__(self, index):
        self.reads += 1
        if self.reads == 9:
            self.mark.touch()
            time.sleep(600)
        return super().__getitem__(index)


@HOOKS.register_module(force=True)
class OneRankHangs(Hook):
    def __init__(self, mark):
        self.mark = Path(mark)

    def before_train_iter(self, runner, *args, **kwargs):
        if runner.iter == 2 and runner.rank == 1:
            self.mark.touch()
            time.sleep(600)


def test_a_run_that_is_stuck_acknowledges_a_signal_and_a_later_one_ends_it(tmp_path):
    """The three jobs run side by side, as each must wait for ten seconds."""
    folders = [tmp_path / name for name in ('reading', 'workers', 'ranks')]
    marks = [str(folder / 'stuck') for folder in folders]
    for folder in folders:
        folder.mkdir()
    with (
        job_of(folders[0], train_dataloader=data(dataset='Blocks', log=marks[0])) as reading,
        job_of(
            folders[1], train_dataloader=data(dataset='Blocks', log=marks[1], workers=1)
        ) as work,
        job_of(folders[2], ranks=2, hooks=[dict(type='OneRankHangs', mark=marks[2])]) as ranks,
    ):
        jobs = reading, work, ranks
        for job, folder in zip(jobs, folders, strict=True):
            wait_until(lambda: (folder / 'stuck').exists(), job)  # noqa: B023
            wait_until(lambda: len(trained(folder / 'run')) >= 2, job)  # noqa: B023
        time.sleep(1)
        for job in jobs:
            job.signal_groups(signal.SIGTERM)
        for job in jobs:
            wait_until(lambda: 'SIGTERM' in job.output, job, timeout=10)  # noqa: B023
        acknowledged = time.monotonic()
        for job in jobs:
            job.signal_groups(signal.SIGTERM)  # torchrun passes on one that the job has had too
        time.sleep(acknowledged + 10.5 - time.monotonic())
        assert all(job.is_running for job in jobs)
        for job in jobs:
            job.signal_groups(signal.SIGTERM)
        for job in jobs:
            assert 0 not in job.wait(20)
            wait_until(lambda: not living(job), job, timeout=20)  # noqa: B023


def test_two_signals_in_quick_succession_still_save(tmp_path):
    settings = by_iteration(9)
    twice = Sends(3, times=2)
    run = leg(tmp_path, twice, **settings)
    assert (run.status, run.iter) == (143, 4)
    run = run.then(leg(tmp_path, resume=True, **settings))
    assert_exact(run, stock(tmp_path / 'stock', **settings))
