"""What xtuner 0.2.0 and Harmon do around an optimizer, for where they are not installed."""

import argparse
import itertools
from collections import OrderedDict

import torch
from mmengine.config import Config, DictAction
from mmengine.model import BaseModel
from mmengine.optim import DefaultOptimWrapperConstructor
from mmengine.registry import (
    MODELS,
    OPTIM_WRAPPER_CONSTRUCTORS,
    OPTIM_WRAPPERS,
    OPTIMIZERS,
    RUNNERS,
)
from mmengine.runner import FlexibleRunner, IterBasedTrainLoop, Runner


def _train(default_runner):
    parser = argparse.ArgumentParser()
    for name in ('config', '--work-dir', '--resume'):
        parser.add_argument(name)
    parser.add_argument('--launcher', default='none')
    parser.add_argument('--cfg-options', nargs='+', action=DictAction, default={})
    args = parser.parse_args()
    cfg = Config.fromfile(args.config)
    cfg.merge_from_dict(args.cfg_options | dict(work_dir=args.work_dir, launcher=args.launcher))
    if args.resume:  # the script opens the file itself, before there is any hook
        cfg.randomness.seed = torch.load(args.resume)['meta']['seed']
        cfg.resume, cfg.load_from = True, args.resume
    (RUNNERS.build(cfg) if 'runner_type' in cfg else default_runner.from_cfg(cfg)).train()


def train_as_xtuner():
    _train(Runner)


def train_as_harmon():
    OPTIM_WRAPPER_CONSTRUCTORS.register_module(module=MAROptimWrapperConstructor)
    _train(CustomRunner)


class CustomRunner(FlexibleRunner):
    """Builds a `collate_fn` that is a class, where MMEngine would call it with each batch."""

    @staticmethod
    def build_dataloader(dataloader, *args, **kwargs):
        if isinstance(dataloader, dict):
            dataloader = dict(dataloader, collate_fn=MODELS.build(dataloader['collate_fn']))
        return FlexibleRunner.build_dataloader(dataloader, *args, **kwargs)


class TrainLoop(IterBasedTrainLoop):
    """Counts iterations, also when it is given epochs."""

    def __init__(self, runner, dataloader, max_iters=None, max_epochs=None):
        if max_epochs:
            dataloader = runner.build_dataloader(dataloader, seed=runner.seed)
        super().__init__(runner, dataloader, max_iters or max_epochs * len(dataloader))


class SupervisedFinetune(BaseModel):
    """Trains and saves only the adapters."""

    def __init__(self, llm, lora, use_activation_checkpointing):
        import peft

        super().__init__()
        self.llm = peft.get_peft_model(MODELS.build(llm), MODELS.build(lora))

    def forward(self, data, mode):
        return dict(loss=self.llm(**data).loss)

    def state_dict(self, **kwargs):
        return OrderedDict(
            item for item in super().state_dict(**kwargs).items() if 'lora_' in item[0]
        )


class LengthGroupedSampler:
    """Its order comes from the seed and the epoch, but it does not keep its arguments."""

    def __init__(self, dataset, per_device_batch_size, seed):
        self.size, self.seed, self.epoch = len(dataset), seed, 0

    def __len__(self):
        return self.size

    def __iter__(self):
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        return iter(torch.randperm(self.size, generator=generator).tolist())

    def set_epoch(self, epoch):
        self.epoch = epoch


class FixedBatchMultiSourceSampler:
    """Has one endless stream for each data set, and takes `repeat` batches from each in turn."""

    def __init__(self, dataset, repeat, batch_size, seed):
        self.dataset, self.repeat, self.batch_size, self.seed = dataset, repeat, batch_size, seed
        bounds = itertools.pairwise([0, *dataset.cumulative_sizes])
        self.streams = [self._stream(*pair) for pair in bounds]

    def _stream(self, start, end):
        generator = torch.Generator().manual_seed(self.seed)
        while True:
            yield from (start + torch.randperm(end - start, generator=generator)).tolist()

    def __len__(self):
        return len(self.dataset)

    def __iter__(self):
        for stream, batches in itertools.cycle(zip(self.streams, self.repeat)):
            yield from itertools.islice(stream, batches * self.batch_size)


class MAROptimWrapperConstructor(DefaultOptimWrapperConstructor):
    """Two groups with no names, the one without decay first."""

    def __call__(self, model):
        groups = [dict(params=[], weight_decay=0.0), dict(params=[])]
        for name, param in getattr(model, 'module', model).named_parameters():
            if param.requires_grad:
                groups[param.ndim > 1 and 'diffloss' not in name]['params'].append(param)
        optimizer = OPTIMIZERS.build(dict(self.optimizer_cfg, params=groups))
        defaults = dict(type='OptimWrapper', optimizer=optimizer)
        return OPTIM_WRAPPERS.build(self.optim_wrapper_cfg, default_args=defaults)
