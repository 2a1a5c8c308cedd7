"""A test process either hides the GPU, or runs nothing but the tests that are marked `cuda`.

MMEngine chooses its device on import, and CUDA cannot be hidden once it has started. So the choice
is made here for the whole process and its children: `GPU_TESTS=1 pytest` uses the GPU.
"""

import gc
import os
import uuid
from unittest import mock

import pytest

if USES_GPU := os.environ.get('GPU_TESTS') == '1':
    os.environ.setdefault('CUBLAS_WORKSPACE_CONFIG', ':4096:8')  # for deterministic kernels
else:
    os.environ['CUDA_VISIBLE_DEVICES'] = ''
    os.environ['TRITON_INTERPRET'] = '1'

from mmengine.logging import MessageHub, MMLogger
from mmengine.runner import Runner

# `pytest -m quick` runs these folders and files, which start no processes and train little.
QUICK = (
    'tests/cli/test_configs.py',
    'tests/cli/test_unread_keys.py',
    'tests/constructors/',
    'tests/cli/explain/test_no_wrong_reassurance.py',
    'tests/grouping/',
    'tests/kernels/test_kernels.py',
    'tests/optimizers/test_lamb.py',
    'tests/saved_state/test_state_by_name.py',
    'tests/optimizers/test_autocast.py',
    'tests/update/test_closures.py',
    'tests/update/test_controller.py',
    'tests/update/test_freezing.py',
)


def pytest_ignore_collect(collection_path, config):
    """Under `-m quick`, save the time that importing all other test files would take."""
    if config.option.markexpr == 'quick' and collection_path.name.startswith('test_'):
        name = collection_path.relative_to(config.rootpath).as_posix()
        if not name.startswith(QUICK):
            return True
    return None


def pytest_itemcollected(item):
    if item.nodeid.startswith(QUICK):
        item.add_marker('quick')
    values = item.callspec.params.values() if hasattr(item, 'callspec') else ()
    if any(isinstance(value, str) and value == 'cuda' for value in values):
        item.add_marker('cuda')


def pytest_collection_modifyitems(config, items):
    others = [item for item in items if bool(item.get_closest_marker('cuda')) != USES_GPU]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if bool(item.get_closest_marker('cuda')) == USES_GPU]


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that the tests have imported


@pytest.fixture(params=['cpu', 'cuda'])
def device(request):
    """The name of the device. A Runner goes there by itself."""
    return request.param


@pytest.fixture(autouse=True)
def own_logger():
    """MMEngine logs through its newest logger, whose stream an earlier test may have closed."""
    MMLogger.get_instance(uuid.uuid4().hex)
    MessageHub.get_instance(uuid.uuid4().hex)  # that of a stopped run says that it still trains


@pytest.fixture(autouse=True, scope='session')
def runs_share_nothing():
    """Two runs of one config that start within a second would share a log and a message hub."""
    build_logger = Runner.build_logger

    def build_afresh(runner, *args, **kwargs):
        for manager in (MMLogger, MessageHub):
            manager._instance_dict.pop(runner.experiment_name, None)
        return build_logger(runner, *args, **kwargs)

    with mock.patch.object(Runner, 'build_logger', build_afresh):
        yield
