import gc
import uuid
from unittest import mock

import pytest
from mmengine.logging import MessageHub, MMLogger
from mmengine.runner import Runner


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that the tests have imported


@pytest.fixture(autouse=True)
def own_logger():
    """MMEngine logs through its newest logger, whose stream an earlier test may have closed."""
    MMLogger.get_instance(uuid.uuid4().hex)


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
