import gc
import uuid

import pytest
from mmengine.logging import MMLogger


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that the tests have imported


@pytest.fixture(autouse=True)
def own_logger():
    """MMEngine logs through its newest logger, whose stream an earlier test may have closed."""
    MMLogger.get_instance(uuid.uuid4().hex)
