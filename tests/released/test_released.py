"""Programs, configs and checkpoints of every release keep working, with the same numbers."""

import json
import shutil
import tarfile

import pytest
import released_runs
import released_runs_0_2
import work_dirs_0_3
from processes import ROOT

import mmoptim_ext

RECORD = json.loads((ROOT / 'tests/fixtures/release_0.1.0.json').read_text())
RECORD_0_2 = json.loads((released_runs_0_2.FOLDER / 'record.json').read_text())
RECORDS = {'0.1': RECORD, '0.2': RECORD_0_2}


def assert_as_recorded(found, recorded):
    assert found.keys() == recorded.keys()
    for key in recorded.keys() - {'weights'}:
        assert found[key] == pytest.approx(recorded[key], rel=1e-12, abs=0)
    # Kernels differ in their rounding from one torch and processor to another.
    assert found['weights'] == pytest.approx(recorded['weights'], rel=0, abs=2e-5)


@pytest.mark.parametrize('release', RECORDS)
def test_flags_and_registries_are_still_there(release):
    for command, flags in RECORDS[release]['flags'].items():
        assert {*flags} <= {*released_runs.flags(command)}
    assert {*RECORDS[release]['registries']} <= {*mmoptim_ext.registry.__all__}


@pytest.mark.parametrize('name', RECORD['runs'])
def test_a_run_gives_the_same_numbers(tmp_path, name):
    found = released_runs.outcome(tmp_path, released_runs.RUNS[name])
    assert_as_recorded(found, RECORD['runs'][name])


def test_runs_on_two_ranks_give_the_same_numbers(tmp_path):
    found = released_runs.outcomes_on_two_ranks(tmp_path)
    for name, recorded in RECORD['rank_runs'].items():
        assert_as_recorded(found[name], recorded)


@pytest.mark.parametrize('name', RECORD_0_2['runs'])
def test_a_run_of_0_2_gives_the_same_numbers(tmp_path, name):
    found = released_runs.outcome(tmp_path, released_runs_0_2.RUNS[name])
    assert_as_recorded(found, RECORD_0_2['runs'][name])


@pytest.mark.parametrize('name', RECORD_0_2['resumed'])
def test_a_checkpoint_of_0_2_resumes_to_the_same_weights(tmp_path, name):
    assert_as_recorded(released_runs_0_2.resumed(tmp_path, name), RECORD_0_2['resumed'][name])


@pytest.mark.parametrize('name', ['endless', 'signalled'])
def test_a_checkpoint_of_0_2_is_found_in_the_work_dir(tmp_path, name):
    file, _ = released_runs_0_2.CHECKPOINTS[name]
    shutil.copy(released_runs_0_2.FOLDER / f'{name}.pth', tmp_path / file)
    found = released_runs_0_2.resumed(tmp_path, name, resume=True)
    assert_as_recorded(found, RECORD_0_2['resumed'][name])


def test_a_checkpoint_of_0_2_resumes_on_two_ranks(tmp_path):
    ranks = released_runs_0_2.on_two_ranks('resume', tmp_path)
    for found, recorded in zip(ranks, RECORD_0_2['ranks'], strict=True):
        assert_as_recorded(found, recorded)


@pytest.mark.parametrize('name', [case.__name__ for case in work_dirs_0_3.CASES])
def test_a_work_dir_of_0_3_resumes_as_it_did_and_loses_nothing(tmp_path, name):
    with tarfile.open(work_dirs_0_3.ARCHIVE) as archive:
        archive.extractall(tmp_path, filter='data')
    folder, recorded = tmp_path / name, json.loads((tmp_path / 'record.json').read_text())[name]
    regular = {path.read_bytes() for path in folder.glob('iter_*.pth')}
    assert_as_recorded(work_dirs_0_3.resumed(folder), recorded)
    assert regular <= {path.read_bytes() for path in folder.rglob('*.pth')}
