"""Loops, runners and scripts as users write them lose nothing under the hook."""

import copy
import io

import pytest
import torch
from mmengine.fileio import BaseStorageBackend, FileClient, register_backend
from mmengine.hooks import CheckpointHook, Hook
from mmengine.registry import DATASETS, HOOKS, LOOPS, RUNNERS
from mmengine.runner import (
    BaseLoop,
    CheckpointLoader,
    EpochBasedTrainLoop,
    IterBasedTrainLoop,
    Runner,
)
from stopped_runs import (
    DDP,
    PLAIN_SGD,
    SAFE,
    Kills,
    Trace,
    assert_exact,
    broken,
    data,
    leg,
    looping,
    on_two_ranks,
    saving,
    stock,
    stop_after,
)
from toy_runs import VALIDATION, ToyData, by_iteration, log_of, make_runner


@LOOPS.register_module(force=True)
class ReadsAhead(EpochBasedTrainLoop):
    def run_epoch(self):
        self.runner.call_hook('before_train_epoch')
        batches = iter(self.dataloader)
        index, upcoming = 0, next(batches, None)
        while upcoming is not None:
            batch, upcoming = upcoming, next(batches, None)
            self.run_iter(index, batch)
            index += 1
        self.runner.call_hook('after_train_epoch')
        self._epoch += 1


def test_a_loop_that_reads_ahead_loses_no_batch(tmp_path):
    settings = dict(train_cfg=dict(type='ReadsAhead', max_epochs=3))
    run = broken(tmp_path / 'broken', 8, **settings)
    assert run.steps == stock(tmp_path, **settings).steps
    assert run.caveats


@LOOPS.register_module(force=True)
class OwnIterations(IterBasedTrainLoop):
    def __init__(self, skips, **kwargs):
        super().__init__(**kwargs)
        self.skips = skips

    def run(self):
        self.runner.call_hook('before_train')
        self.runner.call_hook('before_train_epoch')
        self.runner.model.train()
        for _ in range(self.iter * self.skips):
            next(self.dataloader_iterator)
        while self.iter < self.max_iters:
            self.run_iter(next(self.dataloader_iterator))
        self.runner.call_hook('after_train')


@pytest.mark.parametrize('skips', [False, True])
def test_an_iteration_loop_may_skip_or_not(tmp_path, skips):
    settings = by_iteration(18) | dict(
        train_cfg=dict(type='OwnIterations', max_iters=18, skips=skips)
    )
    assert_exact(broken(tmp_path / 'broken', 8, **settings), stock(tmp_path, **settings))


@DATASETS.register_module(force=True)
class HasACorruptFile(ToyData):
    def __getitem__(self, index):
        if index == 5:
            raise OSError('corrupt')
        return super().__getitem__(index)


@LOOPS.register_module(force=True)
class PassesOverErrors(EpochBasedTrainLoop):
    def run_epoch(self):
        self.runner.call_hook('before_train_epoch')
        batches = iter(self.dataloader)
        while True:
            try:
                self.run_iter(0, next(batches))
            except OSError:
                continue
            except StopIteration:
                break
        self.runner.call_hook('after_train_epoch')
        self._epoch += 1


@pytest.mark.parametrize('workers', [0, 1])
def test_a_loop_may_go_on_after_a_batch_that_fails(tmp_path, workers):
    settings = dict(
        train_cfg=dict(type='PassesOverErrors', max_epochs=3),
        train_dataloader=data(dataset='HasACorruptFile', workers=workers),
    )
    assert_exact(broken(tmp_path / 'broken', 8, **settings), stock(tmp_path, **settings))


@LOOPS.register_module(force=True)
class FromScratch(BaseLoop):
    _iter = _epoch = 0
    max_epochs, max_iters = 3, 18
    iter, epoch = EpochBasedTrainLoop.iter, EpochBasedTrainLoop.epoch
    run_epoch, run_iter = EpochBasedTrainLoop.run_epoch, EpochBasedTrainLoop.run_iter

    def run(self):
        self.runner.call_hook('before_train')
        while self.epoch < self.max_epochs:
            self.run_epoch()
            self.runner.val_loop.run()
        self.runner.call_hook('after_train')


@RUNNERS.register_module(force=True)
class WrapsItsSave(Runner):
    def save_checkpoint(self, *args, **kwargs):
        super().save_checkpoint(*args, **kwargs)


def test_a_loop_and_a_runner_of_the_users_own(tmp_path):
    settings = VALIDATION | dict(train_cfg=dict(type='FromScratch'), runner_type='WrapsItsSave')
    assert_exact(broken(tmp_path / 'broken', Kills(8), **settings), stock(tmp_path, **settings))


def test_a_copy_of_the_loader_reads_its_own_data(tmp_path):
    class Copies(Hook):
        def after_train_epoch(self, runner):
            loader = runner.train_dataloader
            assert len(list(type(loader)(ToyData(4), batch_size=2))) == 2
            twin = copy.deepcopy(loader)
            twin.dataset.inputs = twin.dataset.inputs * 0
            self.largest = next(iter(twin))['inputs'].abs().max()

    leg(tmp_path, copies := Copies())
    assert copies.largest == 0


def test_auto_resume_in_a_script_that_validates_first(tmp_path):
    leg(tmp_path / 'base')
    settings = looping('iterations', data(workers=1)) | VALIDATION
    settings['load_from'] = str(tmp_path / 'base/epoch_4.pth')
    safe = SAFE | dict(auto_resume=True)
    leg(tmp_path, stop_after(15), safe=safe, **settings)
    runner = make_runner(tmp_path, optim_wrapper=PLAIN_SGD, custom_hooks=[safe], **settings)
    runner.register_hook(trace := Trace())
    runner.val()
    runner.train()
    assert min(trace.steps) == 15
    assert 'not exact' not in log_of(runner)


def test_a_script_that_declines_the_optimizer_state_is_not_told_otherwise(tmp_path):
    leg(tmp_path, stop_after(8))
    runner = make_runner(tmp_path, optim_wrapper=PLAIN_SGD)
    runner.resume(str(tmp_path / 'resume_iter_8.pth'), resume_optimizer=False)
    runner.train()
    assert 'not exact: the script has declined the optimizer' in log_of(runner)


class InMemory(BaseStorageBackend):
    files = {}

    def get(self, path):
        return self.files[path]

    def get_text(self, path):
        return self.files[path].decode()

    def put(self, content, path):
        self.files[str(path)] = content

    def join_path(self, *parts):
        return '/'.join(map(str, parts))

    def exists(self, path):
        return path in self.files

    @classmethod
    def load(cls, path, map_location=None):
        return torch.load(io.BytesIO(cls.files[path]), weights_only=False)


def test_a_remote_folder_and_no_seed(tmp_path):
    register_backend('memory', InMemory, force=True, prefixes='memory')
    FileClient.register_backend('memory', InMemory, force=True, prefixes='memory')
    CheckpointLoader.register_scheme('memory://', InMemory.load, force=True)
    settings = saving(1, by_epoch=True, out_dir='memory://bucket') | dict(
        randomness=dict(seed=None)
    )
    run = broken(tmp_path / 'broken', 8, **settings)
    assert_exact(run, stock(tmp_path, randomness=dict(seed=run.runner.seed)))


class SavesAlone(Hook):
    def after_train_iter(self, runner, *args, **kwargs):
        if runner.rank == 0 and runner.iter == 4:
            next(h for h in runner.hooks if isinstance(h, CheckpointHook))._save_checkpoint(runner)


@HOOKS.register_module(force=True)
class OwnCheckpointHook(CheckpointHook):
    def _save_checkpoint(self, runner):
        if runner.rank == 0:
            super()._save_checkpoint(runner)


def saves_on_rank_0(folder):
    leg(folder / 'alone', SavesAlone(), **DDP)
    settings = DDP | dict(model=dict(type='ToyNet', dropout=0.2), train_dataloader=data())
    hook = saving(1, by_epoch=True, type='OwnCheckpointHook')
    assert_exact(broken(folder, Kills(8), **settings | hook), stock(folder / 'stock', **settings))
    return 'done'


def test_a_save_on_rank_0_alone_does_not_hang(tmp_path):
    assert on_two_ranks(saves_on_rank_0, tmp_path, timeout=60) == ['done', 'done']
