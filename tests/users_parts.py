"""Samplers, data sets, models and hooks as users write them. None of them knows our package."""

import itertools
import math
import random

import numpy as np
import torch
from mmengine.dist import get_dist_info, get_rank
from mmengine.hooks import Hook
from mmengine.registry import DATA_SAMPLERS, DATASETS, FUNCTIONS, HOOKS, MODELS
from mmengine.runner import Runner
from torch.utils.data import (
    BatchSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    default_collate,
    get_worker_info,
)
from toy_runs import NormNet, ToyData


class RankSampler(Sampler):
    """Gives each rank its share of the indices."""

    def __init__(self, dataset, seed=None):
        self.dataset, self.seed = dataset, seed
        self.rank, self.world_size = get_dist_info()

    def __len__(self):
        return len(self.dataset) // self.world_size

    def share(self, indices):
        return indices[self.rank :: self.world_size]

    def shuffled(self, source):
        return self.share(source.sample(range(len(self.dataset)), len(self.dataset)))


@DATA_SAMPLERS.register_module(force=True)
class ClassBalanced(RankSampler):
    """Keeps under an argument's name something else than that argument."""

    def __init__(self, dataset, seed=None, counts=None):
        super().__init__(dataset, seed)
        counts = counts or [1] + [300] * (len(dataset) - 1)
        self.counts = [1 / count for count in counts]
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        source = random.Random(self.seed + self.epoch)
        size = len(self.dataset)
        return iter(self.share(source.choices(range(size), self.counts, k=size)))


@DATA_SAMPLERS.register_module(force=True)
class TorchRandom(RandomSampler):
    def __init__(self, dataset, seed=None):
        super().__init__(dataset, num_samples=len(dataset) // get_dist_info()[1])


@DATA_SAMPLERS.register_module(force=True)
class DrawsAsItGoes(RankSampler):
    """Draws each index from numpy's global generator, between the pipeline's own draws."""

    def __iter__(self):
        for _ in range(len(self)):
            yield (int(np.random.randint(len(self.dataset))) + self.rank) % len(self.dataset)


@DATA_SAMPLERS.register_module(force=True)
class OwnGenerator(RankSampler):
    """Its generator goes on from pass to pass, and it tells nobody."""

    def __init__(self, dataset, seed=None):
        super().__init__(dataset, seed)
        self.source = random.Random(seed)

    def __iter__(self):
        return iter(self.shuffled(self.source))


@DATA_SAMPLERS.register_module(force=True)
class Unseeded(OwnGenerator):
    """Has another order in every run."""

    def __init__(self, dataset, seed=None):
        super().__init__(dataset)


@DATA_SAMPLERS.register_module(force=True)
class DeclaresItsGenerator(OwnGenerator):
    def state_dict(self):
        return dict(source=self.source.getstate())

    def load_state_dict(self, state):
        self.source.setstate(state['source'])


@DATA_SAMPLERS.register_module(force=True)
class DeclaresItsPlace(RankSampler):
    """Goes on by itself from the middle of a pass, as torchdata's samplers do."""

    passes = position = 0

    def __iter__(self):
        order = self.shuffled(random.Random(self.seed + self.passes))
        while self.position < len(order):
            self.position += 1
            yield order[self.position - 1]
        self.passes, self.position = self.passes + 1, 0

    def state_dict(self):
        return dict(passes=self.passes, position=self.position)

    def load_state_dict(self, state):
        self.passes, self.position = state['passes'], state['position']


@DATA_SAMPLERS.register_module(force=True)
class HardExamples(RankSampler):
    """Draws a pass by weights that `MinesHardExamples` updates at every iteration."""

    def __init__(self, dataset, seed=None):
        super().__init__(dataset, seed)
        self.weights = torch.ones(len(dataset))
        self.generator = torch.Generator().manual_seed(seed + self.rank)

    def __iter__(self):
        drawn = torch.multinomial(self.weights, len(self), True, generator=self.generator)
        return iter(drawn.tolist())

    def state_dict(self):
        return dict(weights=self.weights, generator=self.generator.get_state())

    def load_state_dict(self, state):
        self.weights.copy_(state['weights'])
        self.generator.set_state(state['generator'])


@HOOKS.register_module(force=True)
class MinesHardExamples(Hook):
    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        loader = runner.train_dataloader
        weights = loader.batch_sampler.sampler.weights
        weights[runner.iter % len(weights)] += 5 + runner.rank


@DATA_SAMPLERS.register_module(force=True)
class RotatesBatches(BatchSampler):
    """Turns each batch round by one more place than the last."""

    def __init__(self, sampler, batch_size):
        super().__init__(sampler, batch_size, drop_last=True)
        self.made = 0

    def __iter__(self):
        for batch in super().__iter__():
            self.made += 1
            turn = self.made % 5 % len(batch)
            yield batch[turn:] + batch[:turn]

    def state_dict(self):
        return dict(made=self.made)

    def load_state_dict(self, state):
        self.made = state['made']


@DATASETS.register_module(force=True)
class StacksItsRows(ToyData):
    def __getitems__(self, indices):
        rows = [self[index] for index in indices]
        return {key: torch.stack([row[key] for row in rows]) for key in ('inputs', 'target')}


@FUNCTIONS.register_module(force=True)
def already_a_batch(batch):
    return batch


@FUNCTIONS.register_module(force=True)
def mixes_the_batch(rows):
    batch = default_collate(rows)
    return batch | dict(inputs=batch['inputs'] + random.random() * batch['inputs'].flip(0))


@DATASETS.register_module(force=True)
class DeclaresItsCache(ToyData):
    """Mixes each sample with one that it has read before, as CachedMosaic does."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.cache = []

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        self.cache.append(sample['inputs'])
        del self.cache[:-5]
        return sample | dict(inputs=(sample['inputs'] + random.choice(self.cache)) / 2)

    def state_dict(self):
        return dict(cache=self.cache)

    def load_state_dict(self, state):
        self.cache = list(state['cache'])


@DATASETS.register_module(force=True)
class HasABadSample(ToyData):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | dict(target=sample['target'] * (math.nan if index == 7 else 1))


@DATASETS.register_module(force=True)
class ShardedStream(IterableDataset):
    """Each worker of each rank reads its own rows. `log` is a file that lists every read."""

    metainfo = {}

    def __init__(self, size=24, noise=0.0, log=None):
        self.rows, self.log = ToyData(size, noise), log
        self.rank, self.world_size = get_dist_info()

    def __len__(self):
        return len(self.rows) // self.world_size

    def shard(self):
        worker = get_worker_info()
        indices = range(self.rank, len(self.rows), self.world_size)
        return indices[worker.id :: worker.num_workers] if worker else indices

    def read(self, index):
        if self.log:
            with open(self.log, 'a') as file:
                file.write(f'{index}\n')
        return self.rows[index]

    def __iter__(self):
        return map(self.read, self.shard())


@DATASETS.register_module(force=True)
class DeclaredStream(ShardedStream):
    position = 0

    def __iter__(self):
        for index in itertools.islice(self.shard(), self.position, None):
            self.position += 1
            yield self.read(index)
        self.position = 0

    def state_dict(self):
        return dict(position=self.position)

    def load_state_dict(self, state):
        self.position = state['position']


@MODELS.register_module(force=True)
class KeepsACentre(NormNet):
    """Each rank has a running mean of its own inputs, in a buffer of any shape."""

    def __init__(self, shape=(1, 8), persistent=True, **kwargs):
        super().__init__(**kwargs)
        self.register_buffer('centre', torch.zeros(shape), persistent=persistent)

    def forward(self, inputs, target=None, mode='loss'):
        if self.training:
            self.centre.lerp_(inputs.mean().expand_as(self.centre), 0.3)
        return super().forward(inputs - self.centre.mean(), target, mode)


@MODELS.register_module(force=True)
class DeclaresItsScale(NormNet):
    """Draws a new scale now and then, as BatchSyncRandomResize draws a size."""

    scale = 1.0

    def forward(self, inputs, target=None, mode='loss'):
        if self.training and random.random() < 0.3:
            self.scale = random.uniform(0.5, 1.5)
        return super().forward(inputs * self.scale, target, mode)

    def get_extra_state(self):
        return torch.tensor(self.scale, dtype=torch.float64)

    def set_extra_state(self, state):
        self.scale = state.item()


@HOOKS.register_module(force=True)
class DeclaresItsMean(Hook):
    """Centres each batch by a running mean of this rank's batches."""

    def __init__(self, momentum=0.3):
        self.momentum = momentum

    def before_train(self, runner):
        if not hasattr(self, 'mean'):
            self.mean = torch.zeros(4)

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        data_batch['inputs'] -= self.mean

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.mean.lerp_(data_batch['inputs'].mean(0) + get_rank(), self.momentum)

    def state_dict(self):
        return dict(mean=self.mean)

    def load_state_dict(self, state):
        self.mean = state['mean']


@HOOKS.register_module(force=True)
class CountsEvents(Hook):
    """Shifts each batch by how often one event has come, so that none may be lost or repeated."""

    def __init__(self, event):
        self.count = 0
        setattr(self, event, self.add_one)

    def add_one(self, runner, *args, **kwargs):
        self.count += 1

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        data_batch['inputs'] += self.count / 100

    def state_dict(self):
        return dict(count=self.count)

    def load_state_dict(self, state):
        self.count = state['count']


@HOOKS.register_module(force=True)
class ReadsTheLoader(Hook):
    """Looks at a training batch at the start of each epoch, as a visualising hook does."""

    def before_train_epoch(self, runner):
        next(iter(runner.train_dataloader))


@HOOKS.register_module(force=True)
class ReplacesTheLoader(Hook):
    """Builds another loader at one epoch, as mmpose's YOLOXPoseModeSwitchHook does.

    With `catches_up` it also does so in a run that starts after that epoch.
    """

    def __init__(self, epoch, catches_up=False, size=24):
        self.epoch, self.catches_up, self.size = epoch, catches_up, size
        self.is_done = False

    def before_train_epoch(self, runner):
        is_late = self.catches_up and runner.epoch > self.epoch and not self.is_done
        if runner.epoch == self.epoch or is_late:
            self.is_done = True
            cfg = runner.cfg.train_dataloader.to_dict()
            cfg['dataset'] |= dict(noise=1.0, size=self.size)
            runner.train_loop.dataloader = Runner.build_dataloader(cfg, seed=runner.seed)
