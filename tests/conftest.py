import uuid

import pytest
from mmengine.logging import MMLogger


@pytest.fixture(autouse=True)
def own_logger():
    """MMEngine logs through its newest logger, whose stream an earlier test may have closed."""
    MMLogger.get_instance(uuid.uuid4().hex)
