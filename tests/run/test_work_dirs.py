"""A work dir is one line of history, and never loses work."""

import contextlib
import json
import math
import re
import shutil
from pathlib import Path

import pytest
import torch
import work_dir_trials
from mmengine.fileio import BaseStorageBackend, FileClient, register_backend
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner.checkpoint import CheckpointLoader
from stopped_runs import (
    DDP,
    SAFE,
    Kills,
    assert_exact,
    config_file,
    data,
    leg,
    on_two_ranks,
    saving,
    stock,
    stop_after,
)
from toy_runs import VALIDATION, Sends, by_iteration, make_runner, optim, weights

from mmoptim_ext import ConfigError, load_checkpoint
from mmoptim_ext.cli import main

LONG = by_iteration(24, 4)
BEST = by_iteration(24, val_interval=4) | saving(4, save_best='toy/loss') | VALIDATION
OTHER_LR = dict(optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.005)))


def names(folder):
    return sorted(path.name for path in folder.glob('*.pth'))


def contents(folder, pattern='*.pth'):
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob(pattern)}


@pytest.mark.parametrize('seed', range(2))
def test_what_users_do_in_one_folder(tmp_path, seed):
    assert work_dir_trials.trial(tmp_path, seed)['saves']


@pytest.mark.parametrize('has_out_dir', [False, True])
def test_a_second_start_keeps_all_files_and_says_how_to_go_back(tmp_path, capsys, has_out_dir):
    out_dir = str(tmp_path / 'out') if has_out_dir else None
    place = tmp_path / 'out/run' if has_out_dir else tmp_path / 'run'
    settings = BEST | saving(4, save_best='toy/loss', max_keep_ckpts=2, out_dir=out_dir)
    command = ['train', config_file(tmp_path / 'c.py', **settings)]
    assert main(command) == 0
    first = contents(place)
    assert main([*command, '--cfg-options', 'optim_wrapper.optimizer.lr=0.005']) == 0
    second = contents(place)
    assert (len(first), len(second), contents(place / 'earlier/1')) == (3, 3, first)
    _, advice = capsys.readouterr().out.split('To go back: ')

    assert main(['inspect', str(tmp_path / 'run'), '--json']) == 0
    (run,) = json.loads(capsys.readouterr().out)['earlier']
    assert (run['folder'], run['size']) == ('earlier/1', sum(map(len, first.values())))
    assert main(['export', advice.split()[1], '-o', str(tmp_path / 'weights.pth')]) == 0
    assert main([*command, *advice.split()[:2]]) == 0
    assert (contents(place), contents(place / 'earlier/2')) == (first, second)


def test_a_rollback_and_taking_it_back(tmp_path):
    leg(tmp_path, Kills(21), **BEST)
    before = contents(tmp_path)
    leg(tmp_path, Kills(10), resume_from=tmp_path / 'iter_8.pth', **BEST)
    assert [name for name in names(tmp_path) if 'best' not in name] == ['iter_4.pth', 'iter_8.pth']
    assert leg(tmp_path, Kills(10), resume=True, **BEST).first == 8
    with pytest.raises(ConfigError, match='Do you mean .*earlier/1/iter_20.pth'):
        leg(tmp_path, resume_from=tmp_path / 'iter_20.pth', **BEST)
    leg(tmp_path, Kills(22), resume_from=tmp_path / 'earlier/1/iter_20.pth', **BEST)
    assert contents(tmp_path) == before
    assert leg(tmp_path, resume=True, **BEST).first == 20


@pytest.mark.parametrize(
    ('change', 'stop', 'first'),
    [
        ({}, 2, 10),  # a forgotten --resume
        ({}, 5, 5),
        (OTHER_LR, 2, 2),
        (dict(randomness=dict(seed=1)), 2, 2),
    ],
)
def test_resume_continues_the_latest_start_unless_it_was_an_accident(tmp_path, change, stop, first):
    leg(tmp_path, stop_after(10), **LONG)
    before = contents(tmp_path)
    restart = leg(tmp_path, stop_after(stop), **LONG | change)
    assert ('That command would resume' in restart.log) == (first == 10)
    assert leg(tmp_path, Kills(first + 1), resume=True, **LONG | change).first == first
    assert contents(tmp_path if first == 10 else tmp_path / 'earlier/1') == before


def test_an_edit_at_the_end_of_a_long_value_is_a_change(tmp_path):
    def settings(last):
        keys = {f'backbone.stages.{n}': dict(lr_mult=1) for n in range(20)}
        keys['head.weight'] = dict(lr_mult=last)
        return LONG | dict(
            optim_wrapper=OTHER_LR['optim_wrapper'] | dict(paramwise_cfg=dict(custom_keys=keys))
        )

    leg(tmp_path, stop_after(10), **settings(1))
    leg(tmp_path, stop_after(2), **settings(2))
    run = leg(tmp_path, resume=True, **settings(3))
    assert run.first == 2
    assert re.search(r'custom_keys \.\.\..*lr_mult=2.* -> .*lr_mult=3', run.log)


def test_a_second_forgotten_resume_still_says_how_to_go_back(tmp_path):
    for stop in (10, 2, 2):
        log = leg(tmp_path, stop_after(stop), **LONG).log
    assert f'To go back: --resume {tmp_path}/earlier/1/resume_iter_10.pth (or plain' in log


def test_a_command_that_would_train_nothing_is_refused(tmp_path):
    leg(run := tmp_path / 'run', **LONG)
    before = contents(run)
    with pytest.raises(ConfigError, match=r'(?s)train nothing.*without .*auto_resume.*lr 0.02'):
        leg(run, resume=True, **LONG | OTHER_LR)
    branch = SAFE | dict(branch_from=str(run / 'iter_12.pth'))
    with pytest.raises(ConfigError, match='has done 12 iters, and max_iters is 8'):
        leg(tmp_path / 'branch', safe=branch, **by_iteration(8))
    assert leg(run, safe=SAFE | dict(auto_resume=True), **LONG).status == 0
    assert contents(run) == before


@pytest.mark.parametrize('template', ['iter_{}_r50.pth', 'ckpt/iter_{}.pth'])
def test_any_template_after_a_move_and_damage(tmp_path, template):
    settings = LONG | saving(4, filename_tmpl=template)
    leg(tmp_path / 'a', Kills(21), **settings)
    leg(tmp_path / 'a', Kills(17), resume_from=tmp_path / 'a' / template.format(4), **settings)
    folder = (tmp_path / 'a').rename(tmp_path / 'b')
    (folder / template.format(16)).write_bytes(b'')
    assert leg(folder, resume=True, **settings).first == 12


def test_a_renamed_work_dir_finds_its_files_in_out_dir(tmp_path):
    settings = LONG | saving(4, out_dir=str(tmp_path / 'out'), max_keep_ckpts=1)
    leg(tmp_path / 'a', Kills(9), **settings)
    assert leg((tmp_path / 'a').rename(tmp_path / 'b'), resume=True, **settings).first == 8
    assert (names(tmp_path / 'out/a'), names(tmp_path / 'out/b')) == (
        ['iter_8.pth'],
        ['iter_24.pth'],
    )


def test_a_branch_from_an_earlier_run_gets_that_runs_best_file(tmp_path):
    for settings in (BEST, BEST | OTHER_LR):
        leg(tmp_path, Kills(5), **settings)
    leg(tmp_path / 'branch', Kills(5), resume_from=tmp_path / 'earlier/1/iter_4.pth', **BEST)
    best = contents(tmp_path / 'branch')
    assert best == contents(tmp_path / 'earlier/1', 'best_*') != contents(tmp_path, 'best_*')


def test_a_new_numbering_loses_no_file(tmp_path):
    def settings(batch):
        count = 4 // batch
        wrapper = dict(optimizer=dict(type='SGD', lr=0.005), accumulative_counts=count)
        loader = data('InfiniteSampler', batch_size=batch)
        own = dict(optim_wrapper=wrapper, train_dataloader=loader)
        return by_iteration(12 * count) | saving(2, max_keep_ckpts=3) | own

    leg(tmp_path, Kills(13), **settings(2))
    before = contents(tmp_path)
    assert leg(tmp_path, Kills(7), resume=True, **settings(4)).first == 6
    assert leg(tmp_path, resume=True, **settings(4)).first == 6
    assert names(tmp_path) == ['iter_10.pth', 'iter_12.pth', 'iter_8.pth']
    assert (len(before), contents(tmp_path / 'earlier/1')) == (3, before)


def test_a_copy_resumes_from_its_own_files(tmp_path):
    leg(tmp_path / 'a', Kills(9), **LONG)
    for first in (4, 0):
        copy = shutil.copytree(tmp_path / 'a', tmp_path / f'copy{first}')
        for step in range(8, first, -4):
            (copy / f'iter_{step}.pth').unlink()
        assert leg(copy, Kills(5), resume=True, **LONG).first == first


def test_zeros_an_export_and_cut_notes_are_passed_over(tmp_path):
    whole = leg(tmp_path, **LONG)
    torch.save(dict(state_dict=weights(tmp_path / 'iter_4.pth')), tmp_path / 'iter_24.pth')
    export = (tmp_path / 'iter_24.pth').read_bytes()
    (tmp_path / 'iter_20.pth').write_bytes(bytes(50_000))
    (tmp_path / '.run.json').write_text('{"ser')
    run = leg(tmp_path, resume=True, **LONG)
    assert (run.first, 'iter_20.pth is' in run.log) == (16, True)
    torch.testing.assert_close(run.weights, whole.weights, rtol=0, atol=0)
    assert export in contents(tmp_path, 'earlier/*/iter_24.pth').values()
    assert json.loads((tmp_path / '.run.json').read_text())


def test_the_users_own_files_stay_and_a_stock_run_moves_aside(tmp_path):
    stock(tmp_path, **LONG)
    shutil.copy(tmp_path / 'iter_8.pth', tmp_path / 'keep.pth')
    leg(tmp_path, Kills(5), load_from=str(tmp_path / 'iter_24.pth'), **LONG | OTHER_LR)
    assert names(tmp_path) == ['iter_4.pth', 'keep.pth']
    assert len(names(tmp_path / 'earlier/1')) == 6


def test_a_branch_with_a_lower_max_keep_deletes_nothing_of_the_run_that_it_replaces(tmp_path):
    leg(tmp_path / 'parent', Kills(13), **LONG | saving(4, max_keep_ckpts=3))
    leg(tmp_path / 'run', **LONG)
    before, settings = contents(tmp_path / 'run'), LONG | saving(4, max_keep_ckpts=1)
    leg(tmp_path / 'run', resume_from=tmp_path / 'parent/iter_12.pth', **settings)
    assert contents(tmp_path / 'run/earlier/1') == before


def test_a_name_that_the_run_uses_twice_costs_no_file(tmp_path):
    leg(tmp_path, Kills(7), **saving(2, filename_tmpl='{}.pth'))
    before = contents(tmp_path)
    leg(tmp_path, resume=True, **saving(1, by_epoch=True, filename_tmpl='{}.pth'))
    assert {*before.values()} < {*contents(tmp_path, '**/*.pth').values()}


def test_training_twice_with_one_runner_is_one_run(tmp_path):
    leg(tmp_path, Kills(5), **LONG)
    runner = make_runner(tmp_path, resume=True, optim_wrapper=OTHER_LR['optim_wrapper'], **LONG)
    runner.train()
    runner.train_loop._max_iters = 28
    runner.train()
    assert (len(names(tmp_path)), (tmp_path / 'earlier').exists()) == (7, False)


class SpoilsABatch(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == 4:
            data_batch['inputs'][0, 0] = math.nan


def test_a_signal_between_a_bad_batch_and_its_skipped_update(tmp_path):
    wrapper = optim('Grouped', wrapper=dict(accumulative_counts=4, skip_bad_updates=True))
    settings = by_iteration(12) | dict(model=dict(type='NormNet'), optim_wrapper=wrapper)
    leg(tmp_path, SpoilsABatch(), stop_after(6), **settings)
    assert all(t.isfinite().all() for t in weights(tmp_path / 'resume_iter_6.pth').values())
    whole = leg(tmp_path / 'whole', SpoilsABatch(), **settings)
    run = leg(tmp_path, resume=True, **settings)
    torch.testing.assert_close(run.weights, whole.weights, rtol=0, atol=0)


def test_an_out_dir_that_cannot_be_written_is_refused_before_training(tmp_path):
    (tmp_path / 'file').touch()
    with pytest.raises(ConfigError, match='Cannot write in .*file/run'):
        leg(tmp_path / 'run', Kills(0), **LONG | saving(4, out_dir=str(tmp_path / 'file')))


def test_two_work_dirs_of_one_name_do_not_share_an_out_dir(tmp_path):
    settings = LONG | saving(4, out_dir=str(tmp_path / 'out'))
    leg(tmp_path / 'x/run', Kills(9), **settings)
    for resume in (False, True):
        with pytest.raises(ConfigError, match='belongs to the run in'):
            leg(tmp_path / 'y/run', resume=resume, **settings)
    assert leg(tmp_path / 'x/run', Kills(9), resume=True, **settings).first == 8


@pytest.mark.parametrize('config', ['mine.py', 'variants/mine.py'])
def test_the_dump_replaces_neither_the_config_nor_its_base(tmp_path, config):
    config_file(tmp_path / 'mine.py', **by_iteration(2))
    (tmp_path / 'variants').mkdir()
    (tmp_path / 'variants/mine.py').write_text("_base_ = '../mine.py'")
    before = (tmp_path / 'mine.py').read_text()
    assert main(['train', str(tmp_path / config), '--work-dir', str(tmp_path)]) == 0
    assert (tmp_path / 'mine.py').read_text() == before
    assert len([*tmp_path.glob('2*/mine.py')]) == 1


@HOOKS.register_module(force=True)
class WritesResults(Hook):
    def __init__(self, out_dir, path, folder):
        self.paths = Path(out_dir, 'a.txt'), Path(path), Path(folder, 'a.txt')

    def before_train(self, runner):
        assert self.paths[1].read_text().startswith('old')
        for path in self.paths:
            path.parent.mkdir(exist_ok=True)
            path.write_text('old, and new')


def test_find_lr_neither_resumes_nor_overwrites(tmp_path, capsys):
    leg(tmp_path / 'parent', **LONG)
    (results := tmp_path / 'results').mkdir()
    (results / 'a.txt').write_text('old')
    places = dict(out_dir=str(results), path=str(results / 'a.txt'), folder=str(results))
    branch = SAFE | dict(branch_from=str(tmp_path / 'parent/iter_24.pth'))
    curves = []
    for hooks in ([], [branch, dict(type='WritesResults', **places)]):
        path = config_file(tmp_path / 'c.py', hooks, **LONG)
        capsys.readouterr()
        assert main(['find-lr', path, '--steps', '10', '--stop', '0.01', '--json']) == 0
        curves.append(json.loads(capsys.readouterr().out)['loss'])
    assert curves[0] == curves[1]
    assert (results / 'a.txt').read_text() == 'old'


@pytest.fixture
def store(tmp_path):
    """An object store at `toy://`, which has no way to move a file."""
    objects = {}

    class Store(BaseStorageBackend):
        get = get_text = staticmethod(objects.__getitem__)
        isfile = exists = staticmethod(objects.__contains__)
        remove = staticmethod(objects.pop)
        join_path = staticmethod(lambda *parts: '/'.join(parts))

        def put(self, content, path):
            if path.startswith('toy://locked'):
                raise PermissionError('access denied')
            objects[path] = content

        def list_dir_or_file(self, path, list_dir=True, list_file=True, recursive=False):
            return [key.removeprefix(f'{path}/') for key in objects if key.startswith(f'{path}/')]

        def isdir(self, path):
            return bool(self.list_dir_or_file(path))

        @contextlib.contextmanager
        def get_local_path(self, path):
            (tmp_path / 'download').write_bytes(objects[path])
            yield str(tmp_path / 'download')

    def load(path, map_location=None):
        with Store().get_local_path(path) as local:
            return load_checkpoint(local)

    register_backend('toy', Store, force=True, prefixes='toy')
    FileClient.register_backend('toy', Store, force=True, prefixes='toy')
    CheckpointLoader.register_scheme('toy://', load, force=True)
    return objects


def test_a_remote_store_keeps_one_timed_file_and_is_never_overwritten(tmp_path, store):
    folder, settings = tmp_path / 'run', LONG | saving(8, out_dir='toy://bucket', max_keep_ckpts=2)
    timed = dict(safe=SAFE | dict(save_every_minutes=1e-9, auto_resume=True))
    run = leg(folder, Kills(11), **settings | timed)
    run = run.then(leg(folder, Kills(19), **settings | timed))
    assert [Path(key).name for key in store] == ['iter_8.pth', 'iter_16.pth', 'resume_iter_19.pth']
    before = dict(store)
    for how in ({}, dict(resume_from='toy://bucket/run/iter_8.pth')):
        with pytest.raises(ConfigError, match='could overwrite toy://bucket/run/iter_'):
            leg(folder, **settings | how)
    assert store == before
    shutil.rmtree(folder)  # as on a new node
    run = run.then(leg(folder, resume_from='toy://bucket/run/resume_iter_19.pth', **settings))
    assert_exact(run, leg(tmp_path / 'whole', **LONG))
    assert [Path(key).name for key in store] == ['iter_16.pth', 'iter_24.pth']
    with pytest.raises(ConfigError, match='Cannot write in toy://locked/new: access denied'):
        leg(tmp_path / 'new', Kills(0), **LONG | saving(8, out_dir='toy://locked'))


def restart_and_go_back(folder):
    settings = BEST | DDP | saving(4, save_best='toy/loss', max_keep_ckpts=2)
    leg(folder, Kills(13), **settings)
    leg(folder, Sends(0), **settings)  # a forgotten --resume
    firsts = [leg(folder, Kills(13), resume=True, **settings).first]
    leg(folder, Kills(9), **settings | OTHER_LR)
    firsts.append(leg(folder, Kills(9), resume=True, **settings | OTHER_LR).first)
    (back,) = folder.glob('earlier/*/iter_12.pth')
    torch.distributed.barrier()
    return [*firsts, leg(folder, resume_from=back, **settings).first]


def test_on_two_ranks(tmp_path):
    assert on_two_ranks(restart_and_go_back, tmp_path) == [[12, 8, 12]] * 2
    assert [n for n in names(tmp_path) if 'best' not in n] == ['iter_20.pth', 'iter_24.pth']
    assert len([*tmp_path.glob('earlier/*/iter_*.pth')]) == 2
