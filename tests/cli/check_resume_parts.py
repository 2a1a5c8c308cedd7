"""Parts with state, as users write them. The first two are modelled on mmdet's."""

import os
import random

from mmengine.hooks import Hook
from mmengine.logging import MessageHub
from mmengine.model import BaseDataPreprocessor
from mmengine.registry import DATASETS, HOOKS, MODELS, VISBACKENDS
from mmengine.visualization import LocalVisBackend
from toy_runs import ToyData, ToyNet


@MODELS.register_module(force=True)
class Rescaling(BaseDataPreprocessor):
    """Draws a new scale every 10 iterations, as BatchSyncRandomResize draws a size."""

    scale = 1.0

    def forward(self, data, training=False):
        data = dict(data, inputs=data['inputs'] * self.scale)
        if (MessageHub.get_current_instance().get_info('iter') + 1) % 10 == 0:
            self.scale = random.uniform(0.5, 1.5)
        return data


@MODELS.register_module(force=True)
class DeclaredRescaling(Rescaling):
    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, state):
        self.scale = state


@DATASETS.register_module(force=True)
class CachedMixing(ToyData):
    """Mixes each sample with a recent one, as CachedMosaic does."""

    def __init__(self):
        super().__init__()
        self.cache = []

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        self.cache = [*self.cache[-9:], sample['inputs']]
        return dict(sample, inputs=sample['inputs'] + random.choice(self.cache))


@DATASETS.register_module(force=True)
class DeclaredMixing(CachedMixing):
    def state_dict(self):
        return dict(cache=self.cache)

    def load_state_dict(self, state):
        self.cache = state['cache']


@MODELS.register_module(force=True)
class Preprocessing(ToyNet):
    """From iteration `noisy_from` on, its gradients differ between runs, as on a GPU."""

    def __init__(self, preprocessor='BaseDataPreprocessor', noisy_from=None):
        super().__init__(dropout=0.1)
        self.data_preprocessor = MODELS.build(dict(type=preprocessor))
        self.noisy_from = noisy_from
        self.head.weight.register_hook(self.add_noise)

    def add_noise(self, gradient):
        iteration = MessageHub.get_current_instance().get_info('iter') + 1
        if self.noisy_from is None or iteration < self.noisy_from:
            return gradient
        return gradient + random.SystemRandom().uniform(-0.1, 0.1)


@MODELS.register_module(force=True)
class CountsItsSteps(ToyNet):
    """Ramps its loss up on the last rank, by a count that it does not save."""

    steps = 0

    def forward(self, inputs, target=None, mode='loss'):
        self.steps += int(os.environ.get('RANK', 0)) + 1 == int(os.environ.get('WORLD_SIZE', 1))
        return {'loss': super().forward(inputs, target)['loss'] * (1 + self.steps / 10)}


@HOOKS.register_module(force=True)
class SetsTheLr(Hook):
    steps = 0

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.steps += 1
        for group in runner.optim_wrapper.param_groups:
            group['lr'] = 0.01 / self.steps


@HOOKS.register_module(force=True)
class DeclaresTheLr(SetsTheLr):
    def state_dict(self):
        return dict(steps=self.steps)

    def load_state_dict(self, state):
        self.steps = state['steps']


@HOOKS.register_module(force=True)
class CannotResume(Hook):
    def after_load_checkpoint(self, runner, checkpoint):
        self.state = checkpoint['my_state']


@HOOKS.register_module(force=True)
class NotesTheRun(Hook):
    """It adds the suffix itself, or each trial would get its own copy of the file."""

    def __init__(self, stem):
        self.path = f'{stem}.txt'

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        with open(self.path, 'a') as file:
            lr = runner.optim_wrapper.get_lr()['lr'][0]
            print(os.getpid(), runner.iter, lr, file=file)


@VISBACKENDS.register_module(force=True)
class Uploading(LocalVisBackend):
    def __init__(self, path, save_dir):
        super().__init__(path)
