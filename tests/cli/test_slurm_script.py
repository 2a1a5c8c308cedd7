"""tools/slurm_train.sh, with a real run, and stand-ins that act as Slurm's manual pages say."""

import os
import re
import signal
import subprocess
import sys
import time

import pytest
from processes import ROOT, child_env, free_port
from toy_runs import assert_same_weights, by_iteration, log_of, train, write_config

SCRIPT = ROOT / 'tools/slurm_train.sh'
STAND_INS = dict(
    # Starts the one task in a process group of its own.
    srun="""
        echo "srun $*" >> calls
        shift
        set -m
        SLURM_PROCID=0 SLURM_LOCALID=0 "$@" &
        echo $! > task
        wait $!; status=$?
        rm task
        exit $status
    """,
    # Signals every process of the step, but not the batch shell or srun.
    scancel="""
        kill -s "${1#--signal=}" -- -$(cat task)
        echo "scancel $*" >> calls
    """,
    scontrol="""
        if [ "$1" = show ]; then echo 127.0.0.1; else echo "scontrol $*" >> calls; fi
    """,
    squeue="""
        echo "${PREEMPT_TIME:-N/A}"
    """,
    # Takes the place of a training run where only its status matters.
    quick="""
        trap 'touch signalled' TERM
        touch waiting
        until [ -e go ]; do sleep 0.02; done
        echo "$LAST_WORDS"
        exit $STATUS
    """,
)
SAVED = 'Stopped by SIGTERM after iteration 5. resume_iter_5.pth is the latest checkpoint.'
PARTS = """
import os, pathlib, time, torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

torch.cuda.set_device = lambda rank: None  # MMEngine's Slurm launcher assumes a GPU

@HOOKS.register_module()
class Waits(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        while runner.iter == 4 and not os.path.exists('go'):
            pathlib.Path('waiting').touch()
            time.sleep(0.02)
"""


class Cluster:
    def __init__(self, folder):
        self.folder, self.shell = folder, None
        (folder / 'bin').mkdir()
        for name, text in STAND_INS.items():
            (folder / 'bin' / name).write_text(f'#!/usr/bin/env bash\n{text}')
            (folder / 'bin' / name).chmod(0o755)
        (folder / 'slurm_script').write_text(SCRIPT.read_text())  # Slurm runs a copy

    def start(self, *arguments, **env):
        job = dict(SLURM_JOB_ID='77', SLURM_NTASKS='1', SLURM_NODELIST='node', PYTHON='quick')
        path = f'{self.folder / "bin"}{os.pathsep}{os.environ["PATH"]}'
        env = child_env(PATH=path, CUDA_VISIBLE_DEVICES='', **job | env)
        with open(self.folder / 'output', 'a') as output:
            self.shell = subprocess.Popen(
                ['bash', 'slurm_script', *arguments],
                cwd=self.folder,
                env=env,
                stdout=output,
                stderr=output,
            )

    def read(self, name):
        return (self.folder / name).read_text() if (self.folder / name).exists() else ''

    def wait_until(self, condition):
        deadline = time.monotonic() + 400
        while not condition():
            assert self.shell.poll() is None and time.monotonic() < deadline, self.read('output')
            time.sleep(0.02)

    def warn_of_the_time_limit(self):
        self.wait_until((self.folder / 'waiting').exists)
        name = re.search(r'^#SBATCH --signal=B:(\w+)@', SCRIPT.read_text(), re.MULTILINE)[1]
        self.shell.send_signal(signal.Signals[f'SIG{name}'])
        self.wait_until(lambda: 'scancel --signal=TERM' in self.read('calls'))

    def finish(self):
        """Return the script's status, and how often the job has been requeued."""
        (self.folder / 'go').touch()
        return self.shell.wait(400), self.read('calls').count('scontrol requeue 77')


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    yield cluster
    for task in cluster.read('task').split():
        subprocess.run(['bash', '-c', f'kill -KILL -- -{task}'])


def test_a_run_is_requeued_at_the_time_limit_and_ends_as_an_unbroken_run(cluster, tmp_path):
    (tmp_path / 'parts.py').write_text(PARTS)
    settings = by_iteration(12, interval=12)
    config = write_config(
        tmp_path / 'a config.py',
        **settings,
        custom_imports=dict(imports=['toy_runs', 'parts']),
        custom_hooks=[dict(type='Waits')],
        env_cfg=dict(dist_cfg=dict(backend='gloo')),
        model_wrapper_cfg=dict(type='MMDistributedDataParallel', device_ids=None),
    )
    job = dict(PYTHON=sys.executable, MASTER_PORT=free_port())
    cluster.start(config, '--cfg-options', 'train_dataloader.num_workers=1', **job)
    cluster.warn_of_the_time_limit()
    assert cluster.finish() == (143, 1), cluster.read('output')
    (saved,) = (tmp_path / 'run').glob('resume_iter_*.pth')
    assert '--resume' in cluster.read('calls').splitlines()[0].split()
    assert f'Resumed from {saved}' in log_of(train(tmp_path / 'run', resume=True, **settings))
    assert_same_weights(train(tmp_path / 'alone', **settings), tmp_path / 'run/iter_12.pth')


@pytest.mark.parametrize('status', [0, 1, 143], ids=['finished', 'crashed', 'stopped by hand'])
def test_without_the_warning_nothing_is_requeued(cluster, status):
    cluster.start('c.py', STATUS=str(status))
    assert cluster.finish() == (status, 0)


@pytest.mark.parametrize(
    ('status', 'words', 'requeues'),
    [(0, '', 0), (143, SAVED, 1), (137, SAVED, 1), (143, '', 0), (137, 'No space is left', 0)],
    ids=['finished', 'saved', 'saved, and srun killed a rank', 'still starting', 'failed to save'],
)
def test_after_the_warning_only_a_run_that_has_saved_is_requeued(cluster, status, words, requeues):
    cluster.start('c.py', STATUS=str(status), LAST_WORDS=words)
    cluster.warn_of_the_time_limit()
    cluster.wait_until((cluster.folder / 'signalled').exists)
    assert 'requeue' not in cluster.read('calls')  # a requeue would cut the save short
    assert cluster.finish() == (status, requeues)


def test_a_preempted_job_is_requeued(cluster):
    """Only the tasks get SIGTERM when the grace time begins."""
    cluster.start('c.py', STATUS='143', PREEMPT_TIME='2024-01-01T12:00:00')
    assert cluster.finish() == (143, 1)


def test_a_task_of_an_array_signals_and_requeues_only_itself(cluster):
    array = dict(SLURM_ARRAY_JOB_ID='77', SLURM_ARRAY_TASK_ID='3')
    cluster.start('c.py', STATUS='143', LAST_WORDS=SAVED, **array)
    cluster.warn_of_the_time_limit()
    cluster.finish()
    calls = cluster.read('calls').splitlines()[1:]
    assert calls == ['scancel --signal=TERM 77_3', 'scontrol requeue 77_3']


def test_a_job_that_is_cancelled_while_it_saves_stays_cancelled(cluster):
    cluster.start('c.py', STATUS='143', LAST_WORDS=SAVED)
    cluster.warn_of_the_time_limit()
    cluster.shell.terminate()
    assert cluster.finish() == (143, 0)


@pytest.mark.parametrize(
    ('arguments', 'env', 'message'),
    [
        ([], {}, 'Usage'),
        (['c.py'], dict(SLURM_JOB_ID=''), 'Usage'),
        (['c.py', '--resume', 'iter_3.pth'], {}, '--branch-from'),
        (['c.py', '--resume=iter_3.pth'], {}, '--branch-from'),
    ],
)
def test_a_wrong_call_starts_nothing(cluster, arguments, env, message):
    cluster.start(*arguments, **env)
    assert cluster.finish() == (2, 0)
    assert message in cluster.read('output')
    assert not cluster.read('calls')


def test_sbatch_sees_every_directive():
    """It stops reading them at the first command."""
    commands = SCRIPT.read_text().split('\nset -u\n')
    assert all(line.startswith('#') for line in commands[0].splitlines())
    assert '#SBATCH' not in commands[1]
