"""A run resumes bit for bit from any iteration, and reads no sample twice."""

import collections
import itertools
import random

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import DATA_SAMPLERS, DATASETS, HOOKS, MODEL_WRAPPERS
from toy_runs import (
    VALIDATION,
    ToyData,
    assert_same_weights,
    by_iteration,
    loader,
    log_of,
    make_runner,
    optim,
    train,
)

from mmoptim_ext import load_checkpoint

SAFE = dict(type='SafeResumeHook')
INFINITE = dict(type='InfiniteSampler', shuffle=True)


def every(interval, by_epoch=False, **options):
    hook = dict(type='CheckpointHook', by_epoch=by_epoch, interval=interval, **options)
    return dict(default_hooks=dict(checkpoint=hook))


def assert_exact(tmp_path, names, **overrides):
    whole = train(tmp_path, **overrides)
    for name in names:
        resumed = train(tmp_path / name, tmp_path / f'{name}.pth', **overrides)
        assert_same_weights(resumed, whole)
        assert resumed.recorder.lr == whole.recorder.lr[-len(resumed.recorder.lr) :]
        assert 'not exact' not in log_of(resumed)
    return whole


@pytest.mark.parametrize(
    ('seed', 'workers', 'loop'),
    [
        (0, (0, False), 'epochs'),
        (1, (0, False), 'passes'),
        (2, (0, False), 'endless'),
        (3, (2, False), 'epochs'),
        (7, (2, True), 'passes'),
        (11, (3, True), 'endless'),
    ],
)
def test_from_any_iteration(tmp_path, seed, workers, loop):
    rng = random.Random(seed)
    data = loader(workers=workers[0], persistent=workers[1], noise=0.3, size=20)
    epochs = dict(train_cfg=dict(by_epoch=True, max_epochs=3))
    overrides = (epochs if loop == 'epochs' else by_iteration(15, val_interval=4)) | every(1)
    assert_exact(
        tmp_path,
        [f'iter_{i}' for i in (rng.randint(1, 4), rng.choice([5, 10]), rng.randint(6, 14))],
        runner_type=['Runner', 'FlexibleRunner'][seed % 2],
        model=dict(type='NormNet', dropout=0.2),
        optim_wrapper=optim(wrapper=dict(accumulative_counts=rng.choice([1, 2, 4]))),
        param_scheduler=dict(type='ExponentialLR', gamma=0.9, by_epoch=loop == 'epochs'),
        randomness=dict(seed=rng.choice([0, None])),
        **VALIDATION,
        **overrides
        | dict(train_dataloader=data | (dict(sampler=INFINITE) if loop == 'endless' else {})),
    )


@HOOKS.register_module(force=True)
class Switches(Hook):
    """Changes the augmentation and restarts persistent workers, as RTMDet's hook does."""

    has_switched = False

    def before_train_epoch(self, runner):
        if runner.epoch >= 2 and not self.has_switched:
            self.has_switched = True
            runner.train_dataloader.dataset.noise = 1.0
            runner.train_dataloader._iterator = None
        if runner.epoch == 1:
            runner.optim_wrapper.param_groups[0]['lr'] /= 2
        torch.rand(1)


@pytest.mark.parametrize(
    ('saving', 'names'),
    [(every(1, True), ['epoch_1', 'epoch_2', 'epoch_3']), (every(1), ['iter_8', 'iter_15'])],
)
def test_hooks_that_act_at_the_start_of_an_epoch(tmp_path, saving, names):
    assert_exact(
        tmp_path,
        names,
        model=dict(type='ToyNet', dropout=0.2),
        train_dataloader=loader(workers=2, persistent=True, noise=0.3),
        custom_hooks=[SAFE, dict(type='Switches')],
        **saving,
    )


@DATA_SAMPLERS.register_module(force=True)
class GlobalSampler(torch.utils.data.RandomSampler):
    """Takes its order from torch's global generator."""

    def __init__(self, dataset, seed):
        super().__init__(dataset)


@pytest.mark.parametrize('workers', [(0, False), (2, False), (2, True)])
def test_a_sampler_with_no_seed_of_its_own(tmp_path, workers):
    data = loader(workers=workers[0], persistent=workers[1]) | dict(
        sampler=dict(type='GlobalSampler')
    )
    model = dict(type='ToyNet', dropout=0.2)
    assert_exact(tmp_path, ['iter_9'], model=model, train_dataloader=data, **every(9))


@DATASETS.register_module(force=True)
class Counted(ToyData):
    reads = collections.Counter()

    def __getitem__(self, index):
        self.reads[index] += 1
        return super().__getitem__(index)


class Indices(Hook):
    def __init__(self):
        self.seen = []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.seen.append(batch_idx)


@pytest.mark.parametrize(
    'overrides', [dict(train_cfg=dict(by_epoch=True, max_epochs=1)), by_iteration(6)]
)
def test_no_sample_is_read_twice_and_hooks_see_the_true_index(tmp_path, overrides):
    overrides = overrides | every(4)
    overrides['train_dataloader'] = overrides.get('train_dataloader', loader()) | dict(
        dataset=dict(type='Counted')
    )
    train(tmp_path, **overrides)
    Counted.reads.clear()
    runner = make_runner(tmp_path / 'again', tmp_path / 'iter_4.pth', **overrides)
    runner.register_hook(indices := Indices())
    runner.train()
    assert (Counted.reads.total(), indices.seen) == (8, [4, 5])
    assert type(runner.train_dataloader) is torch.utils.data.DataLoader


class Stream(torch.utils.data.IterableDataset):
    metainfo = {}

    def __len__(self):
        return 24

    def __iter__(self):
        return iter(list(ToyData(noise=0.3)))


DATASETS.register_module(module=Stream, force=True)


@pytest.mark.parametrize('overrides', [{}, by_iteration(20)])
def test_an_iterable_data_set_is_read_again_with_a_progress_bar(tmp_path, overrides, capsys):
    data = loader(workers=1) | dict(dataset=dict(type='Stream'), sampler=None)
    assert_exact(tmp_path, ['iter_9'], **overrides | every(9) | dict(train_dataloader=data))
    assert 'Reading up to the checkpoint' in capsys.readouterr().out


@DATA_SAMPLERS.register_module(force=True)
class Forgetful:
    """Cannot be built again, since it does not keep `dataset`."""

    def __init__(self, dataset, seed, keeps):
        self.seed, self.size, self.keeps = seed, len(dataset), keeps
        self.source = random.Random(seed)
        if keeps == 'generator':
            self.stream = (self.source.randrange(self.size) for _ in itertools.count())

    def __len__(self):
        return self.size

    def __iter__(self):
        if self.keeps == 'generator':
            return self.stream
        source = self.source if self.keeps == 'source' else random.Random(self.seed)
        return iter(source.sample(range(self.size), self.size))


@DATA_SAMPLERS.register_module(force=True)
class Eager(list):
    """Uses its seed once, when it is built."""

    def __init__(self, dataset, seed):
        self.dataset, self.seed = dataset, seed
        super().__init__(random.Random(seed).sample(range(len(dataset)), len(dataset)))


@pytest.mark.parametrize('by_epoch', [False, True])
def test_with_no_seed_a_sampler_is_built_with_the_saved_one(tmp_path, by_epoch):
    overrides = {} if by_epoch else by_iteration(5, 2)
    overrides['train_dataloader'] = loader() | dict(sampler=dict(type='Eager'))
    overrides['randomness'] = dict(seed=None)
    whole = train(tmp_path, **overrides)
    saved = tmp_path / ('epoch_1.pth' if by_epoch else 'iter_2.pth')
    assert_same_weights(train(tmp_path / 'resumed', saved, **overrides), whole)


@pytest.mark.parametrize('workers', [0, 1])
@pytest.mark.parametrize('keeps', ['nothing', 'source', 'generator'])
def test_with_no_seed_any_sampler_is_exact(tmp_path, keeps, workers):
    data = loader(workers=workers) | dict(sampler=dict(type='Forgetful', keeps=keeps))
    overrides = by_iteration(5, 2) | dict(train_dataloader=data, randomness=dict(seed=None))
    whole = train(tmp_path, **overrides)
    resumed = train(tmp_path / 'unseeded', tmp_path / 'iter_2.pth', **overrides)
    assert_same_weights(resumed, whole)
    assert 'not exact' not in log_of(resumed)


@MODEL_WRAPPERS.register_module(force=True)
class Engine(torch.nn.Module):
    """As DeepSpeed's, it passes the mode on and never sets its own."""

    def __init__(self, module):
        super().__init__()
        self.module, self.train, self.train_step = module, module.train, module.train_step


def test_no_batch_is_lost_under_a_wrapper_that_is_always_training(tmp_path):
    whole = train(tmp_path, **by_iteration(5, 2))
    resumed = make_runner(tmp_path / 'resumed', tmp_path / 'iter_2.pth', **by_iteration(5, 2))
    resumed.model = Engine(resumed.model)
    resumed.train()
    assert_same_weights(resumed.model.module, whole)


@pytest.mark.parametrize('sampler', [INFINITE, loader()['sampler']])
def test_other_workers_keep_the_order_and_are_named(tmp_path, sampler):
    def overrides(workers):
        return by_iteration(20, 9) | dict(
            train_dataloader=loader(workers=workers) | dict(sampler=sampler)
        )

    whole = train(tmp_path, **overrides(0))
    resumed = train(tmp_path / 'again', tmp_path / 'iter_9.pth', **overrides(2))
    assert_same_weights(resumed, whole)
    assert 'num_workers 0 -> 2' in log_of(resumed)


def test_format_1_reads_again_to_get_its_workers_state_back(tmp_path):
    overrides = by_iteration(12, 7) | dict(
        train_dataloader=loader(workers=2, noise=0.3) | dict(sampler=INFINITE)
    )
    whole = train(tmp_path, **overrides)
    checkpoint = load_checkpoint(str(tmp_path / 'iter_7.pth'))
    run = checkpoint['optimizer']['mmoptim_ext'].pop('run')
    checkpoint['mmoptim_ext'] = dict(version=1, random=[run['ranks'][0]['random']])
    torch.save(checkpoint, tmp_path / 'old.pth')
    assert_same_weights(train(tmp_path / 'again', tmp_path / 'old.pth', **overrides), whole)


def test_a_new_batch_size_keeps_the_place_in_the_epoch(tmp_path):
    train(tmp_path, **every(10))
    resumed = train(tmp_path / 'again', tmp_path / 'iter_10.pth', train_dataloader=loader(8))
    assert len(resumed.recorder.lr) == 12 - 5


@pytest.mark.parametrize('runner_type', ['Runner', 'FlexibleRunner'])
def test_the_averaged_weights_resume(tmp_path, runner_type):
    hooks = [SAFE, dict(type='EMAHook', momentum=0.1)]
    assert_exact(tmp_path, ['epoch_2'], runner_type=runner_type, custom_hooks=hooks)
    assert_same_weights(tmp_path / 'epoch_2/epoch_4.pth', tmp_path / 'epoch_4.pth')


@pytest.mark.parametrize(
    ('overrides', 'name'), [({}, 'epoch_2'), (by_iteration(24, 12, val_interval=6), 'iter_12')]
)
def test_a_plateau_scheduler_gets_the_validation_that_it_missed(tmp_path, overrides, name):
    plateau = dict(
        type='ReduceOnPlateauLR', monitor='toy/loss', patience=0, threshold=0.99, factor=0.5
    )
    whole = assert_exact(tmp_path, [name], param_scheduler=plateau, **VALIDATION, **overrides)
    assert whole.recorder.lr[-1]['head.weight'] == 0.0025


def test_a_validation_on_which_nothing_depends_is_not_run_again(tmp_path):
    train(tmp_path, **VALIDATION)
    assert 'Epoch(val) [2]' not in log_of(
        train(tmp_path / 'b', tmp_path / 'epoch_2.pth', **VALIDATION)
    )


def test_early_stopping_keeps_its_count(tmp_path):
    stopping = dict(type='EarlyStoppingHook', monitor='toy/loss', min_delta=99, patience=2)
    whole = assert_exact(tmp_path, ['epoch_2'], custom_hooks=[SAFE, stopping], **VALIDATION)
    assert whole.epoch == 3


@DATA_SAMPLERS.register_module(force=True)
class Understates(torch.utils.data.BatchSampler):
    """Yields more batches than its length says, as samplers that sort into buckets may."""

    def __len__(self):
        return super().__len__() - 1


def test_an_epoch_that_is_longer_than_its_loader_says(tmp_path):
    data = loader() | dict(batch_sampler=dict(type='Understates', drop_last=False))
    assert_exact(tmp_path, ['epoch_1'], train_dataloader=data)


class ReadsAhead(torch.utils.data.DataLoader):
    def __iter__(self):
        yield from [dict(batch) for batch in super().__iter__()]


def test_a_loader_with_an_iterator_of_its_own_is_read_again(tmp_path):
    def run(name, *args):
        runner = make_runner(tmp_path / name, *args, **every(8))
        runner.train_loop.dataloader = ReadsAhead(ToyData(), 4, shuffle=True, num_workers=2)
        return runner.train()

    assert_same_weights(run('a'), run('b', tmp_path / 'a/iter_8.pth'))


@HOOKS.register_module(force=True)
class Meddles(Hook):
    """Reads the training data for itself, as PreciseBN does, and sets the model's mode."""

    priority = 'LOWEST'

    def before_train_epoch(self, runner):
        runner.model.train()
        if runner.max_epochs > 1:
            next(iter(runner.train_dataloader))

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == 1:
            next(iter(runner.train_dataloader))


@pytest.mark.parametrize('loop', [{}, by_iteration(12) | dict(train_dataloader=loader())])
def test_a_hook_may_read_the_training_data(tmp_path, loop):
    assert_exact(tmp_path, ['iter_4'], **loop | every(4), custom_hooks=[SAFE, dict(type='Meddles')])


@HOOKS.register_module(force=True)
class Scores(Hook):
    priority = 'HIGHEST'

    def after_val_epoch(self, runner, metrics=None):
        metrics['toy/loss'] = [5, 6, 1, 2, 3, 4][runner.epoch - 1]


def test_early_stopping_sees_a_score_that_was_saved_as_the_best(tmp_path):
    stopping = dict(type='EarlyStoppingHook', monitor='toy/loss', patience=2)
    whole = assert_exact(
        tmp_path,
        ['epoch_3'],
        custom_hooks=[SAFE, dict(type='Scores'), stopping],
        train_cfg=dict(by_epoch=True, max_epochs=6),
        **every(1, True, save_best='toy/loss') | VALIDATION,
    )
    assert whole.epoch == 5


def test_a_resume_that_no_hook_was_told_of_still_finds_its_place_in_the_data(tmp_path):
    """MMEngine's DeepSpeedStrategy loads so."""
    whole = train(tmp_path, **by_iteration(9, 4))
    runner = make_runner(tmp_path / 'again', tmp_path / 'iter_4.pth', **by_iteration(9))
    runner.hooks[0].after_load_checkpoint = lambda *args, **kwargs: None
    assert_same_weights(runner.train(), whole)
    assert 'has no random state' in log_of(runner)
