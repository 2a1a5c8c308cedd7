"""Real processes that start at once: they are forked from a server that has imported torch."""

import contextlib
import functools
import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[1]


def child_env(**extra):
    path = os.pathsep.join([str(ROOT), str(ROOT / 'tests'), str(ROOT / 'tests/backends')])
    path += os.pathsep + os.environ['PYTHONPATH'] if os.environ.get('PYTHONPATH') else ''
    return os.environ | dict(PYTHONPATH=path, OMP_NUM_THREADS='1', GLOO_SOCKET_IFNAME='lo') | extra


def free_port():
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        return str(probe.getsockname()[1])


@functools.cache
def _server():
    context = multiprocessing.get_context('forkserver')
    drawing = ['cv2', 'matplotlib.figure', 'matplotlib.backends.backend_agg']  # for the Visualizer
    context.set_forkserver_preload(['toy_runs', 'mmoptim_ext.cli', 'torch._dynamo', *drawing])
    with mock.patch.dict(os.environ, child_env(CUDA_VISIBLE_DEVICES='')):
        multiprocessing.forkserver.ensure_running()
    return context


def _as_python(arguments, env, output):
    os.setsid()  # a process group of its own, with its data workers
    os.environ.update(env)
    for descriptor in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), descriptor)
    multiprocessing.set_start_method('fork', force=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if arguments[0] == '-c':
        sys.argv = ['-c', *arguments[2:]]
        exec(arguments[1], {'__name__': '__main__'})
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).parent))
        runpy.run_path(arguments[0], run_name='__main__')


class Job:
    """`python ARGUMENTS` as `ranks` ranks on 127.0.0.1; with `ranks=None`, as a lone process."""

    def __init__(self, ranks, *arguments, **env):
        self._output = tempfile.NamedTemporaryFile('r')  # noqa: SIM115
        envs = [env]
        if ranks:
            env |= dict(MASTER_ADDR='127.0.0.1', MASTER_PORT=free_port(), WORLD_SIZE=str(ranks))
            envs = [env | dict(RANK=str(rank), LOCAL_RANK=str(rank)) for rank in range(ranks)]
        words, log = [*map(str, arguments)], self._output.name
        self.processes = [_server().Process(target=_as_python, args=(words, e, log)) for e in envs]
        for process in self.processes:
            process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.signal_groups(signal.SIGKILL)
        self._output.close()

    @property
    def output(self):
        return Path(self._output.name).read_text(errors='replace')

    @property
    def is_running(self):
        return any(process.is_alive() for process in self.processes)

    def signal_groups(self, number):
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)

    def wait(self, timeout=240):
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        assert not self.is_running, f'No end after {timeout} s:\n{self.output[-3000:]}'
        return [process.exitcode for process in self.processes]


def run_ranks(count, *arguments, timeout=240, **env):
    """Run a `Job` to its end. Return the statuses and the output."""
    with Job(count, *arguments, **env) as job:
        return job.wait(timeout), job.output
