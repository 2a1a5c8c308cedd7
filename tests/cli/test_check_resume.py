import os
import re
import signal
import tempfile
import time

import numpy as np
import processes
import pytest
import torch
from mmengine.structures import BaseDataElement, InstanceData
from toy_runs import VALIDATION, by_iteration, loader, optim, write_config

from mmoptim_ext.cli import main
from mmoptim_ext.cli.check_resume import command as check_resume
from mmoptim_ext.cli.check_resume.record import summarize
from mmoptim_ext.cli.check_resume.verdict import differences, verdict

IMPORTS = dict(imports=['mmoptim_ext', 'toy_runs', 'check_resume_parts'])
LONG = dict(by_epoch=True, max_epochs=100)
EXACT = 'The resume is exact'
COMMAND = """
import multiprocessing, processes, sys, tempfile
from mmoptim_ext.cli import check_resume, main
check_resume.PROCESSES = {}
tempfile.tempdir = sys.argv[1]
sys.exit(main(['check-resume', *sys.argv[2:]]))
"""


@pytest.fixture
def check(tmp_path, capfd, monkeypatch):
    """Run the command here, and its runs in processes that need not import torch again."""
    monkeypatch.setattr(check_resume, 'PROCESSES', processes._server())
    monkeypatch.setattr(tempfile, 'tempdir', str(tmp_path / 'tmp'))
    (tmp_path / 'tmp').mkdir()

    def run(*flags, **overrides):
        overrides = dict(custom_imports=IMPORTS, train_cfg=LONG) | overrides
        status = main(['check-resume', write_config(tmp_path / 'c.py', **overrides), *flags])
        captured = capfd.readouterr()
        assert not list((tmp_path / 'tmp').glob('check_resume*'))
        return status, captured.out or captured.err

    return run


def model(**arguments):
    return dict(model=dict(type='Preprocessing', **arguments))


def data(name):
    return dict(train_dataloader=loader() | dict(dataset=dict(type=name)))


def hook(name, **arguments):
    return dict(custom_hooks=[dict(type=name, **arguments)])


def test_a_sound_config_with_no_seed_passes_and_its_folders_stay_empty(check, tmp_path):
    status, answer = check(
        **model(preprocessor='DeclaredRescaling'),  # it has followed the advice
        **VALIDATION,
        **hook('SafeResumeHook', save_on_signal=False, branch_from=str(tmp_path / 'none.pth')),
        randomness={},
        resume=True,
        train_dataloader=loader(workers=1, noise=0.1),
        optim_wrapper=optim(wrapper=dict(accumulative_counts=4)),
        default_hooks=dict(
            checkpoint=dict(type='CheckpointHook', interval=1, out_dir=str(tmp_path / 'saved')),
            logger=dict(type='LoggerHook', interval=1, out_dir=str(tmp_path / 'logs')),
        ),
        visualizer=dict(
            type='Visualizer',
            save_dir=str(tmp_path / 'drawn'),
            vis_backends=[dict(type='Uploading', path=str(tmp_path / 'uploaded'))],
        ),
    )
    assert status == 0
    assert answer.startswith(EXACT)
    assert answer.endswith('only iterations 1 to 26, with a stop after 13.\n')
    assert sorted(path.name for path in tmp_path.iterdir()) == ['c.py', 'tmp']


def test_three_processes_follow_the_configs_own_schedule_to_its_end(check, tmp_path):
    status, answer = check(
        *('--cfg-options', 'train_cfg.max_iters=4'),
        **by_iteration(1000, interval=2),  # the stop falls on a regular checkpoint
        **hook('NotesTheRun', stem=str(tmp_path / 'notes')),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.03)),
        param_scheduler=dict(type='PolyLR', power=1, by_epoch=False),
    )
    pids, iterations, lrs = np.loadtxt(tmp_path / 'notes.txt').T
    assert status == 0
    assert 'iterations 1 to 4, with a stop after 2' in answer
    assert iterations.tolist() == [0, 1, 2, 3] * 2
    assert len({pids[0], pids[4], pids[6], os.getpid()}) == 4
    assert lrs == pytest.approx([0.03, 0.02, 0.01, 0] * 2)


@pytest.mark.parametrize(
    ('overrides', 'name', 'advice'),
    [
        (data('CachedMixing'), 'batch.inputs', 'sampler, data set or hook'),
        (model(preprocessor='Rescaling', noisy_from=1), 'forward.inputs', 'data preprocessor'),
        (hook('SetsTheLr'), 'optimizer.base_lr.0', 'that sets the lr'),
    ],
    ids=['data', 'preprocessor behind noisy kernels', 'lr'],
)
def test_the_first_difference_is_named_with_its_cure(check, overrides, name, advice):
    status, answer = check(**overrides)
    assert status == 1
    assert answer.startswith(f'The resume is NOT exact. {name} differs in iteration 14:')
    assert advice in answer


def test_kernels_that_differ_only_after_the_stop_are_not_blamed_on_the_resume(check):
    status, answer = check('--iters=8', **model(noisy_from=6))
    assert status == 1
    assert answer.startswith('Batches, inputs and lr resume exactly.')
    assert 'weights.head.weight differs in iteration 6:' in answer
    assert 'randomness.deterministic=True' in answer


def test_unseeded_data_are_blamed_neither_on_the_resume_nor_on_kernels():
    def records(target):
        return [dict(batch={'batch.target': target}, model={'losses.loss': target})]

    answer = verdict(
        differences(records('1'), records('2')), differences(records('1'), records('3'))
    )
    assert re.match(r'The resume cannot be judged.* batch.target differs in iteration 1:', answer)
    assert 'kernels' not in answer


def test_a_resumed_run_that_ends_early_is_no_pass():
    unbroken = [dict(batch={'batch': '1'}), dict(batch={'batch': '2'})]
    assert '2 against nothing' in verdict(differences(unbroken, unbroken[:1]), [])


def test_a_resume_that_crashes_is_no_pass(check):
    with pytest.raises(KeyError, match='my_state'):
        check('--iters=2', **hook('CannotResume'))


@pytest.mark.parametrize(
    ('flags', 'overrides', 'message'),
    [
        (['--iters=1'], {}, '--iters must be a whole number, 2 or more'),
        ([], dict(train_cfg=None), "has no 'train_cfg'"),
        ([], dict(model=dict(type='ToyNett')), "Did you mean 'ToyNet'?"),
        ([], by_iteration(1), 'was not stopped and saved'),
    ],
)
def test_mistakes_get_one_message(check, flags, overrides, message):
    status, answer = check(*flags, **overrides)
    assert status == 2
    assert message in answer
    assert 'Traceback' not in answer


def test_a_summary_shows_a_change_in_any_kind_of_value():
    def sample(box=0.0, path='a.jpg', mask=0, half=0.0, sparse=1.0):
        boxes = InstanceData(boxes=torch.tensor([[0.0, box], [1, 1]]).T)
        element = BaseDataElement(metainfo=dict(path=path), truth=boxes, mask=np.full((2, 2), mask))
        values = [element, torch.full([2], half).bfloat16(), (torch.eye(2) * sparse).to_sparse()]
        return dict(
            summarize('batch', [*values, torch.ones(()).expand(1), torch.empty(0, 4), object()])
        )

    for change, name in [
        (dict(box=1.0), 'batch.0.truth.boxes'),
        (dict(path='b.jpg'), 'batch.0.path'),
        (dict(mask=1), 'batch.0.mask'),
        (dict(half=1.0), 'batch.1'),
        (dict(sparse=2.0), 'batch.2'),
    ]:
        assert [key for key, _ in sample(**change).items() - sample().items()] == [name]


def test_sigterm_ends_the_training_process_and_removes_the_folder(tmp_path):
    notes = tmp_path / 'notes.txt'
    path = write_config(
        tmp_path / 'c.py',
        custom_imports=IMPORTS,
        **by_iteration(10**6),
        **hook('NotesTheRun', stem=str(tmp_path / 'notes')),
    )
    command = COMMAND.format("multiprocessing.get_context('fork')")
    with processes.Job(None, '-c', command, tmp_path, path, '--iters=99999') as job:
        while job.is_running and not (notes.exists() and notes.stat().st_size):
            time.sleep(0.05)
        os.kill(job.processes[0].pid, signal.SIGTERM)
        assert job.wait() == [143], job.output
        with pytest.raises(ProcessLookupError):
            os.kill(int(notes.read_text().split()[0]), 0)
    assert not list(tmp_path.glob('check_resume*'))


def test_a_difference_on_any_rank_is_found(tmp_path):
    path = write_config(
        tmp_path / 'c.py', custom_imports=IMPORTS, model=dict(type='CountsItsSteps')
    )
    flags = '--launcher=pytorch', '--iters=8'
    command = COMMAND.format('processes._server()')  # a fork would inherit the process group
    statuses, output = processes.run_ranks(2, '-c', command, tmp_path, path, *flags)
    assert statuses == [1, 1], output
    assert len(re.findall(r'NOT exact. losses.loss differs in iteration . on rank 1:', output)) == 1
