"""A tiny model, data set and config, for tests that go through a real Runner."""

import collections
import copy
import functools
import itertools
import logging
import os
import random
import signal as signals
from pathlib import Path

import mmengine._strategy.base
import mmengine.config.config
import mmengine.runner.runner
import numpy as np
import torch
from mmengine.config import Config
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.logging import MMLogger
from mmengine.model import BaseModel
from mmengine.optim import build_optim_wrapper
from mmengine.registry import DATASETS, HOOKS, METRICS, MODELS, RUNNERS
from mmengine.utils import version_utils
from mmengine.visualization import Visualizer
from torch import nn
from yapf.yapflib import yapf_api

import mmoptim_ext

# MMEngine formats the config for each checkpoint, which would be most of a toy run's time.
# Some versions import the formatter with their module, and some when they call it.
mmengine.config.config.FormatCode = yapf_api.FormatCode = lambda text, **_: (text, False)
# It also runs compilers and git to log their versions, and makes a figure for each runner.
mmengine.runner.runner.collect_env = mmengine._strategy.base.collect_env = dict
version_utils._minimal_ext_cmd = lambda command: b'unknown'
_new_figure = functools.cache(lambda new=Visualizer._initialize_fig, **cfg: new(None, cfg))
Visualizer._initialize_fig = lambda visualizer, cfg: _new_figure(**cfg)
_names = itertools.count()


@MODELS.register_module(force=True)
class ToyNet(BaseModel):
    def __init__(self, dropout=0.0, width=6, reverse=False):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            parts = dict(
                embed=nn.Linear(4, width),
                blocks=nn.ModuleList(nn.Linear(width, width) for _ in range(3)),
                norm=nn.LayerNorm(width),
                head=nn.Linear(width, 1),
            )
        for name in reversed(parts) if reverse else parts:
            setattr(self, name, parts[name])
        self.dropout = nn.Dropout(dropout)

    def forward(self, inputs, target=None, mode='loss'):
        x = self.embed(inputs)
        for block in self.blocks:
            x = x + self.dropout(block(x).tanh())
        error = (self.head(self.norm(x)).squeeze(-1) - target).pow(2)
        return {'loss': error.mean()} if mode == 'loss' else [{'error': e.item()} for e in error]


@DATASETS.register_module(force=True)
class ToyData(torch.utils.data.Dataset):
    metainfo = {}

    def __init__(self, size=24, noise=0.0):
        self.inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(1))
        self.noise = noise

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        x = self.inputs[index]
        if not self.noise:
            return dict(inputs=x, target=x.sum())
        drawn = torch.rand(4) + random.random() - np.random.rand()
        return dict(inputs=x + self.noise * drawn, target=x.sum())


@METRICS.register_module(force=True)
class ToyError(BaseMetric):
    default_prefix = 'toy'

    def process(self, data_batch, data_samples):
        self.results += [sample['error'] for sample in data_samples]

    def compute_metrics(self, results):
        return {'loss': sum(results) / len(results)}


@HOOKS.register_module(force=True)
class Recorder(Hook):
    """Notes the lr and decay of each tensor, as each iteration is about to use them."""

    def __init__(self):
        self.lr, self.decay = [], []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        names = collections.defaultdict(str, {p: n for n, p in runner.model.named_parameters()})
        groups = runner.optim_wrapper.optimizer.param_groups
        self.lr.append({names[p]: g['lr'] for g in groups for p in g['params']})
        self.decay.append({names[p]: g.get('weight_decay') for g in groups for p in g['params']})


def loader(batch_size=4, shuffle=True, workers=0, persistent=False, **dataset):
    return dict(
        batch_size=batch_size,
        num_workers=workers,
        persistent_workers=persistent,
        dataset=dict(type='ToyData', **dataset),
        sampler=dict(type='DefaultSampler', shuffle=shuffle),
        collate_fn=dict(type='default_collate'),
    )


VALIDATION = dict(
    val_dataloader=loader(shuffle=False), val_cfg={}, val_evaluator=dict(type='ToyError')
)


def optim(constructor='LayerDecay', optimizer=None, wrapper=None, **paramwise):
    if constructor == 'LayerDecay':
        paramwise.setdefault('layer_decay_rate', 0.5)
    return dict(
        constructor=f'{constructor}OptimWrapperConstructor',
        optimizer=optimizer or dict(type='AdamW', lr=0.01, weight_decay=0.1),
        paramwise_cfg=paramwise,
        **(wrapper or {}),
    )


def build(model=None, *args, **kwargs):
    return build_optim_wrapper(ToyNet() if model is None else model, optim(*args, **kwargs))


def config(work_dir, **overrides):
    """Four epochs of six iterations."""
    return Config(
        copy.deepcopy(
            dict(
                model=dict(type='ToyNet'),
                work_dir=str(work_dir),
                train_dataloader=loader(),
                train_cfg=dict(by_epoch=True, max_epochs=4),
                optim_wrapper=optim(),
                custom_hooks=[dict(type='SafeResumeHook')],
                randomness=dict(seed=0),
                launcher='none',
                env_cfg={},
            )
            | overrides
        )
    )


def by_iteration(max_iters, interval=-1, **train_cfg):
    sampler = dict(type='InfiniteSampler', shuffle=True)
    return dict(
        train_dataloader=loader() | dict(sampler=sampler),
        train_cfg=dict(by_epoch=False, max_iters=max_iters, **train_cfg),
        default_hooks=dict(
            checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=interval)
        ),
        log_processor=dict(by_epoch=False),
    )


def unique_name():
    """MMEngine shares loggers and message hubs between runs of one name in one second."""
    return f'toy{next(_names)}'


def make_runner(work_dir, resume_from=None, **overrides):
    cfg = config(work_dir, experiment_name=unique_name(), **overrides)
    if resume_from:
        cfg.update(resume=True, load_from=str(resume_from))
    runner = RUNNERS.get(cfg.get('runner_type', 'Runner')).from_cfg(cfg)
    runner.recorder = Recorder()
    runner.register_hook(runner.recorder)
    return runner


def train(work_dir, resume_from=None, **overrides):
    runner = make_runner(work_dir, resume_from, **overrides)
    runner.train()
    return runner


def resume(work_dir, path, explicit, **overrides):
    """Train on from `path`: through `runner.resume()` if `explicit`, else through the config."""
    runner = make_runner(work_dir, None if explicit else path, **overrides)
    if explicit:
        runner.resume(str(path))
    runner.train()
    return runner


def log_of(runner):
    return next(Path(runner.log_dir).glob('*.log')).read_text()


def update(model, wrapper, times=1):
    batch = torch.utils.data.default_collate(list(ToyData(4)))
    for _ in range(times):
        with wrapper.optim_context(model):
            loss = model(**batch)['loss']
        wrapper.update_params(loss)


def weights(source):
    if isinstance(source, str | Path):
        return mmoptim_ext.load_checkpoint(str(source))['state_dict']
    return getattr(source, 'model', source).state_dict()


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(dict(weights(first)), dict(weights(second)), rtol=0, atol=tolerance)


def write_config(path, **overrides):
    imports = dict(imports=['mmoptim_ext', 'toy_runs'])
    defaults = dict(custom_imports=imports, custom_hooks=[], experiment_name=unique_name())
    cfg = config(path.parent / 'run', **defaults | overrides)
    path.write_text('\n'.join(f'{key} = {value!r}' for key, value in cfg.to_dict().items()))
    return str(path)


class Messages(logging.Handler):
    """Collects what is logged through MMEngine's current logger."""

    def __enter__(self):
        self.text = ''
        self.logger = MMLogger.get_instance(unique_name())
        self.logger.addHandler(self)
        return self

    def __exit__(self, *_):
        self.logger.removeHandler(self)

    def emit(self, record):
        self.text += record.getMessage() + '\n'


@MODELS.register_module(force=True)
class NormNet(ToyNet):
    """With BatchNorm, whose statistics move in the forward pass."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.norm = nn.BatchNorm1d(self.head.in_features)


@HOOKS.register_module(force=True)
class Sends(Hook):
    """Signals its own process at one event: before iteration `at`, or as that many are done."""

    def __init__(self, at, signal='SIGTERM', event='before_train_iter', rank=None, times=1):
        def send(runner, *args, **kwargs):
            if runner.iter == at and rank in (None, runner.rank) and not self.has_sent:
                self.has_sent = True
                for _ in range(times):
                    os.kill(os.getpid(), getattr(signals, signal))

        self.has_sent = False
        setattr(self, event, send)


@MODELS.register_module(force=True)
class FrozenStem(ToyNet):
    def __init__(self):
        super().__init__()
        self.embed.requires_grad_(False)


@HOOKS.register_module(force=True)
class Releases(Hook):
    def before_train_epoch(self, runner):
        if runner.epoch == 1:
            runner.model.requires_grad_(True)
