"""Runs a test on each back end: torch's and Triton's interpreter on the CPU, and both on CUDA."""

import contextlib
import functools
from unittest import mock

import pytest

from mmoptim_ext.kernels import newton_schulz, routes

each_back_end = pytest.mark.parametrize(
    ('back_end', 'device'),
    [(name, device) for name in ('torch', 'triton') for device in ('cpu', 'cuda')],
)


@functools.cache
def _verdicts(name):
    return {}


@contextlib.contextmanager
def using(name):
    """Make it the only one for tensors that fit it. Yield the stages that Triton has launched."""
    module, stages = None, []
    with contextlib.ExitStack() as stack:
        if name == 'triton':
            pytest.importorskip('triton', routes.OLDEST_TRITON)
            from mmoptim_ext.kernels import triton_ops as module

            walk = module._DeviceTable.walk

            def spy(table, stage, *args, **kwargs):
                stages.append(stage)
                walk(table, stage, *args, **kwargs)

            stack.enter_context(mock.patch.object(module._DeviceTable, 'walk', spy))
        for user in routes, newton_schulz:
            stack.enter_context(mock.patch.object(user, 'triton_for', lambda device: module))
        verdicts = stack.enter_context(mock.patch.object(routes, '_verdicts', _verdicts(name)))
        yield stages
    # A kernel that fails its check would give way to torch's operations, and the test would pass.
    assert all(passed for (_, route), passed in verdicts.items() if route == 'triton'), verdicts
