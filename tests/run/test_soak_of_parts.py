"""Some seeds of the soak with users' kinds of parts."""

import pytest
import soak_parts


# 10171 saves in an epoch that had no batch left. 10289 skips its first update after a resume.
# 20156 replays a data set that has state.
@pytest.mark.parametrize('seed', [1, 2, 3, 10171, 10289, 20156])
def test_a_stopped_run_is_equal_to_the_unbroken_one_or_says_that_it_is_not(tmp_path, seed):
    verdict, reason = soak_parts.trial(tmp_path, seed)
    assert verdict != 'wrong', reason
