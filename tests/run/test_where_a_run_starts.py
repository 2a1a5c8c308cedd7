"""What is in the work dir, against every way to ask for a start: which file does the run take?"""

import os
import shutil
import types

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from processes import ROOT
from stopped_runs import SAFE, Killed, Kills, config_file, leg, stock, stop_after
from toy_runs import ToyNet, loader, make_runner, optim, weights

from mmoptim_ext import ConfigError
from mmoptim_ext.cli import main

# The config of the two fixtures, which both have 12 iterations behind them.
RUN = dict(
    optim_wrapper=optim(rules=[dict(match='embed', freeze_until=15)]),
    param_scheduler=[
        dict(type='WarmupAnnealingLR', warmup=4, by_epoch=False),
        dict(type='AnnealingWeightDecay', final_weight_decay=0.3, by_epoch=False),
    ],
)
STOCK_RUN = RUN | dict(optim_wrapper=dict(optimizer=dict(type='AdamW', lr=0.01, weight_decay=0.1)))


@HOOKS.register_module(force=True)
class SeesTheStart(Hook):
    def before_train_iter(self, runner, *args, **kwargs):
        raise Killed(runner.iter, runner.model.head.weight.tolist())


def start_at(iteration, source):
    return iteration, weights(source)['head.weight'].tolist()


def released(folder, version):
    folder.mkdir(exist_ok=True)
    shutil.copy(ROOT / f'tests/fixtures/format_{version}.pth', folder / 'epoch_2.pth')
    (folder / 'last_checkpoint').write_text(str(folder / 'epoch_2.pth'))


def empty(folder):
    folder.mkdir()


def format_1(folder):
    released(folder, 1)
    return 12, 'epoch_2.pth'


def format_2(folder):
    released(folder, 2)
    return 12, 'epoch_2.pth'


def own_files(folder):
    leg(folder, stop_after(14), **RUN)
    return 14, 'resume_iter_14.pth'


def stock_files(folder):
    stock(folder, **STOCK_RUN, train_cfg=dict(by_epoch=True, max_epochs=3))
    return 18, 'epoch_3.pth'


def stock_then_own(folder):
    stock(folder, **STOCK_RUN, train_cfg=dict(by_epoch=True, max_epochs=2))
    leg(folder, stop_after(15), resume=True, **RUN)
    return 15, 'resume_iter_15.pth'


def format_2_then_own(folder):
    released(folder, 2)
    leg(folder, Kills(20), resume=True, **RUN)
    return 18, 'epoch_3.pth'


def own_then_stock(folder):
    """The run was resumed without the hook, which on a current torch needs unrestricted loading."""
    leg(folder, Kills(8), **RUN)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv('TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD', '1')
        stock(folder, resume=True, **RUN, train_cfg=dict(by_epoch=True, max_epochs=3))
    return 18, 'epoch_3.pth'


def newest_is_damaged(folder):
    leg(folder, Kills(20), **RUN)
    os.truncate(folder / 'epoch_3.pth', 1000)
    return 12, 'epoch_2.pth'


def pointer_is_lost(folder):
    leg(folder, Kills(20), **RUN)
    (folder / 'last_checkpoint').unlink()
    return 18, 'epoch_3.pth'


def only_the_files_were_copied(folder):
    leg(folder.with_name('elsewhere'), stop_after(14), **RUN)
    folder.mkdir()
    for path in sorted(folder.with_name('elsewhere').glob('*.pth'), reverse=True):
        shutil.copy(path, folder)
    return 14, 'resume_iter_14.pth'


def weights_only(folder):
    folder.mkdir()
    torch.save(dict(state_dict=ToyNet().state_dict()), folder / 'pretrained.pth')


FOLDERS = [
    empty,
    weights_only,
    format_1,
    format_2,
    own_files,
    stock_files,
    stock_then_own,
    format_2_then_own,
    own_then_stock,
    newest_is_damaged,
    pointer_is_lost,
    only_the_files_were_copied,
]

# Flags (None: another script), keys of the config, arguments of the hook; then where the run starts
# if the folder has a checkpoint of its own, and where if not.
SPELLINGS = [
    (None, {}, {}, 'scratch', 'scratch'),
    (None, dict(load_from='WEIGHTS'), {}, 'weights', 'weights'),
    (None, dict(resume=True), {}, 'own', 'scratch'),
    (None, dict(resume=True, load_from='PARENT'), {}, 'parent', 'parent'),
    (None, dict(resume=True, load_from='WEIGHTS'), {}, 'refused', 'refused'),
    (None, {}, dict(auto_resume=True), 'own', 'scratch'),
    (None, dict(load_from='WEIGHTS'), dict(auto_resume=True), 'own', 'weights'),
    (None, dict(load_from='PARENT', resume=True), dict(auto_resume=True), 'refused', 'refused'),
    (None, dict(load_from='WEIGHTS', resume=True), dict(auto_resume=True), 'own', 'weights'),
    (None, dict(load_from='PARENT'), dict(auto_resume=True), 'own', 'its weights'),
    (None, {}, dict(branch_from='PARENT'), 'own', 'parent'),
    (None, dict(load_from='WEIGHTS', resume=True), dict(branch_from='PARENT'), 'own', 'parent'),
    ('', dict(resume=True), None, 'own', 'scratch'),
    ('', dict(load_from='WEIGHTS'), dict(auto_resume=True), 'own', 'weights'),
    ('--resume', {}, None, 'own', 'scratch'),
    ('--resume', dict(load_from='PARENT'), None, 'own', 'its weights'),
    ('--resume PARENT', dict(load_from='WEIGHTS'), None, 'parent', 'parent'),
    ('--resume PARENT', {}, dict(auto_resume=True), 'parent', 'parent'),
    ('--branch-from PARENT', dict(load_from='WEIGHTS'), None, 'own', 'parent'),
    ('--resume --branch-from PARENT', {}, {}, 'own', 'parent'),
]


@pytest.fixture(scope='module')
def outside(tmp_path_factory):
    """A parent run's checkpoint, and a file of weights."""
    folder = tmp_path_factory.mktemp('outside')
    leg(folder, stop_after(3), **RUN)
    state = {name: value + 1 for name, value in ToyNet().state_dict().items()}
    torch.save(dict(state_dict=state), folder / 'weights.pth')
    paths = dict(PARENT=str(folder / 'resume_iter_3.pth'), WEIGHTS=str(folder / 'weights.pth'))
    starts = {
        'scratch': start_at(0, ToyNet()),
        'weights': start_at(0, paths['WEIGHTS']),
        'parent': start_at(3, paths['PARENT']),
        'its weights': start_at(0, paths['PARENT']),
    }
    return types.SimpleNamespace(paths=paths, starts=starts)


def start(folder, flags, keys, hook, paths):
    """Return the iteration and the weights at which a run begins to train."""
    keys = RUN | {key: paths.get(value, value) for key, value in keys.items()}
    hooks = [dict(type='SeesTheStart')]
    if hook is not None:
        hooks.append(SAFE | {key: paths.get(value, value) for key, value in hook.items()})
    try:
        if flags is None:
            make_runner(folder, custom_hooks=hooks, **keys).train()
        else:
            path = config_file(folder.with_name('c.py'), hooks, **keys)
            return main(['train', path, *(paths.get(word, word) for word in flags.split())])
    except ConfigError:
        return 'refused'
    except Killed as seen:
        return seen.args
    return 'nothing was trained'


@pytest.mark.parametrize('fill', FOLDERS)
def test_the_table(tmp_path, outside, fill):
    """Two folders meet every spelling. The others meet a plain resume, and a sixth of the rest."""
    folder, kept = tmp_path / 'run', tmp_path / 'kept'
    own = fill(folder)
    starts = outside.starts | (dict(own=start_at(own[0], folder / own[1])) if own else {})
    folder.rename(kept)
    wrong = {}
    for row, (flags, keys, hook, with_own, without) in enumerate(SPELLINGS):
        is_its_turn = row % 6 == FOLDERS.index(fill) % 6 or (flags, keys) == ('--resume', {})
        if not (is_its_turn or fill in (empty, own_files)):
            continue
        shutil.copytree(kept, folder)
        runner_type = ['Runner', 'FlexibleRunner'][(row + FOLDERS.index(fill) // 4) % 2]
        found = start(folder, flags, keys | dict(runner_type=runner_type), hook, outside.paths)
        found = next((name for name in starts if starts[name] == found), found)
        if found != (with_own if own else without):
            wrong[f'{runner_type} {flags} {keys} {hook}'] = found
        shutil.rmtree(folder)
    assert not wrong


@pytest.mark.parametrize('flag', ['--resume', '--branch-from'])
def test_a_path_that_is_not_there_is_one_message(tmp_path, capsys, flag):
    path = config_file(tmp_path / 'c.py')
    assert main(['train', path, flag, str(tmp_path / 'nowhere.pth')]) == 2
    assert 'nowhere.pth' in capsys.readouterr().err


def test_a_work_dir_in_place_of_a_file_is_named_as_such(tmp_path, outside):
    folder = os.path.dirname(outside.paths['PARENT'])
    with pytest.raises(ConfigError, match=f'is a work dir.* --work-dir {folder} --resume'):
        leg(tmp_path, resume_from=folder)


def test_a_branch_resumes_after_its_parents_file_is_gone(tmp_path):
    leg(tmp_path / 'parent', stop_after(3))
    safe = SAFE | dict(branch_from=str(tmp_path / 'parent/resume_iter_3.pth'))
    leg(tmp_path / 'branch', stop_after(8), safe=safe)
    shutil.rmtree(tmp_path / 'parent')
    assert leg(tmp_path / 'branch', safe=safe).first == 8


def test_branching_from_bare_weights_is_refused(tmp_path, outside):
    with pytest.raises(ConfigError):
        leg(tmp_path, safe=SAFE | dict(branch_from=outside.paths['WEIGHTS']))


@pytest.mark.parametrize('runner_type', ['Runner', 'FlexibleRunner'])
@pytest.mark.parametrize('how', ['auto_resume', 'branch_from'])
def test_testing_takes_load_from_whatever_the_hook_says(tmp_path, outside, how, runner_type):
    leg(tmp_path, stop_after(8), **RUN)
    safe = SAFE | {how: how == 'auto_resume' or outside.paths['PARENT']}
    testing = dict(test_cfg={}, test_dataloader=loader(), test_evaluator=dict(type='ToyError'))
    settings = RUN | testing | dict(runner_type=runner_type, custom_hooks=[safe])
    runner = make_runner(tmp_path, load_from=outside.paths['WEIGHTS'], **settings)
    runner.test()
    assert start_at(0, runner) == outside.starts['weights']
