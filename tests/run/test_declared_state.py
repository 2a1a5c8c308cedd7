"""Whatever has `state_dict` and `load_state_dict` is restored: for each rank, in workers too."""

import gc
import random
import threading

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import DATA_SAMPLERS, DATASETS, HOOKS
from stopped_runs import (
    DDP,
    Kills,
    assert_exact,
    broken,
    data,
    difference,
    leg,
    looping,
    on_two_ranks,
    saving,
    stock,
    stop_after,
)
from toy_runs import VALIDATION, ToyData
from users_parts import DeclaresItsGenerator, DeclaresItsMean, HardExamples

from mmoptim_ext import ConfigError, load_checkpoint

LOOPS = ['epochs', 'iterations']
WORKERS = dict(none={}, fresh=dict(workers=2), persistent=dict(workers=2, persistent=True))
PARTS = dict(
    generator=dict(sampler='DeclaresItsGenerator'),
    place=dict(sampler='DeclaresItsPlace'),
    mined=dict(sampler='HardExamples'),
    batches=dict(batch_sampler=dict(type='RotatesBatches')),
    cache=dict(dataset='DeclaresItsCache'),
    stream=dict(dataset='DeclaredStream'),
)


def with_part(part, loop, **options):
    hooks = [dict(type='MinesHardExamples')] * (part == 'mined')
    return looping(loop, data(**PARTS[part], **options)) | dict(hooks=hooks)


# Each part meets both loops, with workers and without. The soak draws the other combinations.
CASES = [
    (part, workers, LOOPS[(i + j) % 2])
    for i, part in enumerate(PARTS)
    for j, workers in enumerate(WORKERS if 'dataset' in PARTS[part] else ('none', 'persistent'))
] + [('generator', 'fresh', 'epochs')]


@pytest.mark.parametrize(('part', 'workers', 'loop'), CASES)
def test_a_part_of_the_data(tmp_path, part, workers, loop):
    """The stops are inside a pass, at its last batch, and twice in a later pass."""
    settings = with_part(part, loop, **WORKERS[workers])
    run = broken(tmp_path / 'broken', 3, 6, 8, 11, **settings)
    assert_exact(run, stock(tmp_path, **settings))


@pytest.mark.parametrize('part', ['generator', 'batches', 'cache', 'stream'])
def test_a_part_of_the_data_from_an_epochs_checkpoint(tmp_path, part):
    settings = with_part(part, 'epochs', **WORKERS['persistent'])
    assert_exact(broken(tmp_path / 'broken', Kills(14), **settings), stock(tmp_path, **settings))


@DATA_SAMPLERS.register_module(force=True)
class MinesAsItGoes(HardExamples):
    """A hook changes its weights in mid-pass, so its earlier draws cannot be repeated."""

    position = 0

    def __iter__(self):
        while self.position < len(self):
            self.position += 1
            yield torch.multinomial(self.weights, 1, generator=self.generator).item()
        self.position = 0

    def state_dict(self):
        return super().state_dict() | dict(position=self.position)

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.position = state['position']


@pytest.mark.parametrize(('loop', 'workers'), [('epochs', 0), ('iterations', 2)])
def test_a_sampler_resumes_from_its_declared_position(tmp_path, loop, workers):
    settings = looping(loop, data('MinesAsItGoes', workers=workers))
    settings['hooks'] = [dict(type='MinesHardExamples')]
    assert_exact(broken(tmp_path / 'broken', 4, 7, 12, **settings), stock(tmp_path, **settings))


def parts_on_a_rank(folder):
    found = {}
    for index, part in enumerate(PARTS):
        settings = with_part(part, LOOPS[index % 2], workers=index % 3 % 2, batch_size=2) | DDP
        settings['hooks'] += [dict(type='DeclaresItsMean')]
        run = broken(folder / part, 8, **settings)
        found[part] = difference(run, stock(folder / f'stock_{part}', **settings)) or run.caveats
    return found


def test_each_rank_gets_its_own_state(tmp_path):
    assert on_two_ranks(parts_on_a_rank, tmp_path) == [{part: [] for part in PARTS}] * 2


@pytest.mark.parametrize('loop', LOOPS)
@pytest.mark.parametrize('workers', [0, 2])
def test_a_stream_that_declares_its_position_is_not_read_again(tmp_path, workers, loop):
    reads = tmp_path / 'reads.txt'
    stream = data(dataset='DeclaredStream', workers=workers, size=96, log=str(reads))
    settings = looping(loop, stream)
    if loop == 'epochs':
        settings['train_cfg']['max_epochs'] = 1
    leg(tmp_path, stop_after(14), **settings).runner = None
    gc.collect()  # so that the stopped run's workers have ended
    reads.write_text('')
    assert leg(tmp_path, resume=True, **settings).first == 14
    again = [index for index in map(int, reads.read_text().split()) if index < 14 * 4]
    # The iteration loop lets its workers fetch two batches each before any hook has run.
    assert len(again) <= (2 * workers * 4 if loop == 'iterations' else 0)


@pytest.mark.parametrize('runner_type', ['Runner', 'FlexibleRunner'])
@pytest.mark.parametrize('priority', ['HIGHEST', 'NORMAL', 'LOWEST'])
def test_two_hooks_of_one_class_each_get_their_own(tmp_path, priority, runner_type):
    hooks = [dict(type='DeclaresItsMean', momentum=m, priority=priority) for m in (0.3, 0.6)]
    settings = looping('epochs') | dict(hooks=hooks, runner_type=runner_type)
    run = broken(tmp_path / 'broken', 3, 6, Kills(14), **settings)
    assert_exact(run, stock(tmp_path, **settings))


@pytest.mark.parametrize('loop', LOOPS)
@pytest.mark.parametrize('priority', ['NORMAL', 'LOWEST'])
@pytest.mark.parametrize(
    'event', ['after_train_iter', 'before_train_epoch', 'after_train_epoch', 'after_val_epoch']
)
def test_a_hook_that_counts_sees_each_event_once(tmp_path, event, priority, loop):
    settings = looping(loop, val_interval=1 if loop == 'epochs' else 6) | VALIDATION
    settings |= saving(1, by_epoch=True) if loop == 'epochs' else saving(6)
    settings['hooks'] = [dict(type='CountsEvents', event=event, priority=priority)]
    run = broken(tmp_path / 'broken', 3, 6, Kills(14), **settings)
    saved_in = 'after_train_epoch' if loop == 'epochs' else 'after_train_iter'
    if priority == 'LOWEST' and event == saved_in:  # CheckpointHook comes before it
        assert 'CountsEvents acts after the hook that saved' in run.caveats[0]
    else:
        assert_exact(run, stock(tmp_path, **settings))


class DrawsAfterValidation(Hook):
    def __init__(self):
        self.drawn = {}

    def after_val_epoch(self, runner, metrics=None):
        self.drawn[runner.iter] = np.random.rand(), random.random(), torch.rand(()).item()


@pytest.mark.parametrize('loop', LOOPS)
def test_each_validation_draws_new_numbers_which_a_resume_repeats(tmp_path, loop):
    """Training itself draws nothing from numpy or from Python."""
    settings = looping(loop, data(noise=0), val_interval=1 if loop == 'epochs' else 6) | VALIDATION
    whole, parts = DrawsAfterValidation(), DrawsAfterValidation()
    leg(tmp_path / 'whole', whole, **settings)
    leg(tmp_path, parts, stop_after(6), **settings)
    leg(tmp_path, parts, stop_after(8), resume=True, **settings)
    leg(tmp_path, parts, resume=True, **settings)
    assert len({number for drawn in whole.drawn.values() for number in drawn}) == 3 * 3
    assert parts.drawn == whole.drawn


@HOOKS.register_module(force=True)
class StartsAfresh(DeclaresItsMean):
    """Sets its state up in `before_train`, whatever it had."""

    def before_train(self, runner):
        self.mean = torch.zeros(4)


def test_a_hook_that_sets_its_state_up_before_training(tmp_path):
    settings = looping('epochs') | dict(hooks=[dict(type='StartsAfresh')])
    assert_exact(broken(tmp_path / 'broken', 8, **settings), stock(tmp_path, **settings))


def test_a_model_that_declares_extra_state(tmp_path):
    settings = looping('epochs') | dict(model=dict(type='DeclaresItsScale'))
    assert_exact(broken(tmp_path / 'broken', 8, 13, **settings), stock(tmp_path, **settings))


def test_a_hook_that_is_added_or_taken_out_is_named(tmp_path):
    mean, count = dict(type='DeclaresItsMean'), dict(type='CountsEvents', event='after_train_iter')
    leg(tmp_path, stop_after(8), hooks=[mean])
    run = leg(tmp_path, resume=True, hooks=[count])
    assert run.iter == 24
    report = run.log[run.log.index('Resumed from') :]
    assert 'DeclaresItsMean' in report
    assert 'CountsEvents' in report


def test_load_from_gives_no_state_to_a_hook(tmp_path):
    hooks = [dict(type='CountsEvents', event='after_train_iter')]
    leg(tmp_path, stop_after(8), hooks=hooks)
    run = leg(tmp_path / 'new', hooks=hooks, load_from=str(tmp_path / 'resume_iter_8.pth'))
    assert run.steps == stock(tmp_path / 'stock', hooks=hooks).steps


class Settings:
    """Can be pickled, but loading it would import and run a user's code."""


UNLOADABLE = dict(object=Settings, lock=threading.Lock, function=lambda: lambda: None)


class Unloadable:
    def state_dict(self):
        return dict(value=UNLOADABLE.get(self.kind, int)())

    def load_state_dict(self, state):
        raise AssertionError('There is nothing to load.')


@HOOKS.register_module(force=True)
class UnloadableHook(Unloadable, Hook):
    pass


@DATA_SAMPLERS.register_module(force=True)
class UnloadableSampler(Unloadable, DeclaresItsGenerator):
    pass


@DATASETS.register_module(force=True)
class UnloadableData(Unloadable, ToyData):
    pass


@pytest.mark.parametrize(
    ('name', 'options', 'kind'),
    [
        *(('UnloadableHook', {}, kind) for kind in UNLOADABLE),
        ('UnloadableSampler', dict(sampler='UnloadableSampler'), 'function'),
        ('UnloadableData', dict(dataset='UnloadableData'), 'object'),
        ('UnloadableData', dict(dataset='UnloadableData', workers=1, timeout=20), 'lock'),
    ],
)
def test_state_that_could_not_be_loaded_is_refused_before_training_or_else_at_the_save(
    tmp_path, monkeypatch, name, options, kind
):
    settings = looping('epochs', data(**options))
    settings['hooks'] = [dict(type='CountsEvents', event='after_train_iter')]
    settings['hooks'] += [dict(type=name)] * (name == 'UnloadableHook')
    monkeypatch.setattr(Unloadable, 'kind', kind, raising=False)
    with pytest.raises(ConfigError, match=f'The state of {name} cannot be saved'):
        leg(tmp_path / 'refused', **settings)

    class SpoilsTheState(Hook):
        def before_train_epoch(self, runner):
            Unloadable.kind = kind

    Unloadable.kind = 'sound'
    first = leg(tmp_path, SpoilsTheState(), stop_after(3), **settings)
    assert f'The state of {name} cannot be saved' in first.log
    assert load_checkpoint(str(tmp_path / 'resume_iter_3.pth'))['meta']['iter'] == 3
    run = first.then(leg(tmp_path, resume=True, **settings))
    assert any(name in line for line in run.caveats), run.caveats
    assert difference(run, stock(tmp_path / 'stock', **settings)) is None
