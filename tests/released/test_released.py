"""Programs, configs and checkpoints of release 0.1.0 keep working, with the same numbers."""

import json
from inspect import Parameter

import pytest
import released_runs
from processes import ROOT

import mmoptim_ext

RECORD = json.loads((ROOT / 'tests/fixtures/release_0.1.0.json').read_text())


def assert_as_recorded(found, recorded):
    for key in ('lr', 'decay'):
        assert found[key] == pytest.approx(recorded[key], rel=1e-12, abs=0)
    # Kernels differ in their rounding from one torch and processor to another.
    assert found['weights'] == pytest.approx(recorded['weights'], rel=0, abs=2e-5)


@pytest.mark.parametrize('name', RECORD['signatures'])
def test_a_call_that_worked_still_binds_alike(name):
    before, now = RECORD['signatures'][name], released_runs.signatures()[name]
    positional = [p for p in before if p[1] == 'POSITIONAL_OR_KEYWORD']
    assert now[: len(positional)] == positional
    assert not [p for p in before if p not in now]
    required = [p for p in now if p[2] == repr(Parameter.empty) and not p[1].startswith('VAR')]
    assert not [p for p in required if p not in before]


def test_flags_and_registries_are_still_there():
    for command, flags in RECORD['flags'].items():
        assert {*flags} <= {*released_runs.flags(command)}
    assert {*RECORD['registries']} <= {*mmoptim_ext.registry.__all__}


@pytest.mark.parametrize('name', RECORD['runs'])
def test_a_run_gives_the_same_numbers(tmp_path, name):
    found = released_runs.outcome(tmp_path, released_runs.RUNS[name])
    assert_as_recorded(found, RECORD['runs'][name])


def test_runs_on_two_ranks_give_the_same_numbers(tmp_path):
    found = released_runs.outcomes_on_two_ranks(tmp_path)
    for name, recorded in RECORD['rank_runs'].items():
        assert_as_recorded(found[name], recorded)
