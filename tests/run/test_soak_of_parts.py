"""A dozen seeds of the soak with users' kinds of parts."""

import pytest
import soak_parts


@pytest.mark.parametrize('seed', range(12))
def test_a_stopped_run_is_equal_to_the_unbroken_one_or_says_that_it_is_not(tmp_path, seed):
    verdict, reason = soak_parts.trial(tmp_path, seed)
    assert verdict != 'wrong', reason
