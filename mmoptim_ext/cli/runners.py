"""What the commands that run a config share: their flags, and building the runner."""

import argparse
import contextlib
import inspect
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.registry import RUNNERS, STRATEGIES
from mmengine.runner import FlexibleRunner

from ..checks import ConfigError
from ..hooks.ranges import RangesHook
from ..hooks.zero import ZeroCheckpointHook
from ..logs import warn
from ..registry import class_name, find, full_name, lookup
from ..run import patches
from ..run.hook import SafeResumeHook
from .config import add_config_arguments, load_config
from .keys import unread_keys
from .mistakes import as_config_errors


def add_runner_arguments(parser: argparse.ArgumentParser, is_trial: bool = False) -> None:
    add_config_arguments(parser)
    add = parser.add_argument
    parser.set_defaults(work_dir=None)
    if not is_trial:  # a trial runs in a temporary folder
        add('--work-dir', help='for logs and checkpoints; work_dirs/CONFIG by default')
    add('--launcher', choices=['none', 'pytorch', 'slurm', 'mpi'])
    add('--trust-checkpoint', action='store_true', help='let a checkpoint run code as it loads')
    add('--local-rank', '--local_rank', help=argparse.SUPPRESS)


def type_name(cfg: Any) -> str:
    """Return the name of the class in `dict(type=...)`, in either style of config."""
    return class_name(cfg.get('type', '') if isinstance(cfg, Mapping) else cfg)


def has_flexible_runner(cfg: Config) -> bool:
    return issubclass(find(RUNNERS, cfg.get('runner_type', 'Runner')) or object, FlexibleRunner)


def wrapper_cfgs(cfg: Config) -> dict[str, Any]:
    """Return each optimizer wrapper's config by name, or a lone one under ''."""
    top = cfg.optim_wrapper
    if 'optimizer' in top:
        return {'': top}
    return {name: v for name, v in top.items() if isinstance(v, Mapping) and 'optimizer' in v}


def require_training(cfg: Config) -> None:
    for key in ('train_dataloader', 'train_cfg', 'optim_wrapper'):
        if not cfg.get(key):
            raise ConfigError(f'{cfg.filename} has no {key!r}, which training needs.')
    if {'type', 'by_epoch'} <= cfg.train_cfg.keys():
        raise ConfigError("Only one of 'type' and 'by_epoch' may be in train_cfg.")
    collate = cfg.train_dataloader.get('collate_fn')
    if isinstance(collate, Mapping) and 'runner_type' not in cfg:
        cls = collate.get('type')
        # A Runner passes the batch as the first argument, even to a class.
        if isinstance(cls, type) and next(iter(inspect.signature(cls).parameters), '') in collate:
            raise ConfigError(
                f"MMEngine's Runner cannot build the collate_fn {cls.__name__}. If your train "
                "script has its own runner, add runner_type = 'my_module.MyRunner'."
            )


def resume_arguments(cfg: Config, **flags: Any) -> dict[str, Any]:
    """Return what the config gives SafeResumeHook, with the flags that are set on top."""
    listed = [*(cfg.get('custom_hooks') or []), *(cfg.get('default_hooks') or {}).values()]
    own: Mapping = next((hook for hook in listed if type_name(hook) == 'SafeResumeHook'), {})
    arguments = {key: value for key, value in own.items() if key not in ('type', 'priority')}
    return arguments | {key: v for key, v in flags.items() if v is not None and v is not False}


def runner_config(args: argparse.Namespace) -> Config:
    cfg = load_config(args.config, args.cfg_options, for_training=args.command != 'test')
    for message in unread_keys(cfg):
        warn(message)
    cfg.work_dir = args.work_dir or cfg.get('work_dir') or f'work_dirs/{Path(args.config).stem}'
    cfg.launcher = args.launcher or cfg.get('launcher') or 'none'
    cfg.env_cfg = cfg.get('env_cfg') or dict(dist_cfg=dict(backend='nccl'))  # Runner's default
    if args.local_rank is not None:
        os.environ.setdefault('LOCAL_RANK', args.local_rank)
    if cfg.launcher == 'pytorch' and 'RANK' not in os.environ:
        if args.launcher:
            raise ConfigError('--launcher pytorch needs torchrun, or tools/dist_train.sh.')
        cfg.launcher = 'none'  # this is the config that a run on several ranks has dumped
    if cfg.launcher == 'none' and int(os.environ.get('WORLD_SIZE', 1)) > 1:
        raise ConfigError('Under torchrun, add --launcher pytorch: the ranks would train alone.')
    if isinstance(cfg.get('custom_hooks'), Mapping):
        cfg.custom_hooks = [cfg.custom_hooks]
    return cfg


def _mend_strategy(cfg: Config) -> None:
    """MMEngine's own FSDP strategy cannot resume, and its DeepSpeed strategy calls no hook.

    `mmengine.` before the name declines our subclass.
    """
    name = type_name(cfg.get('strategy'))
    if name == 'DeepSpeedStrategy':  # FlexibleRunner fills this in under that exact name only
        batch = (cfg.get('train_dataloader') or {}).get('batch_size', 1)
        cfg.strategy.train_micro_batch_size_per_gpu = batch
    if name in ('FSDPStrategy', 'DeepSpeedStrategy'):
        named = lookup(STRATEGIES, cfg.strategy.type)  # xtuner, for one, has a namesake
        if named.__module__.startswith('mmengine.') and cfg.strategy.type != f'mmengine.{name}':
            cfg.strategy.type = f'Safe{name}'
        else:
            warn(f'{full_name(named)} runs this config, so a resume will not be exact.')
    is_plain_runner = type_name(cfg.get('runner_type', 'Runner')) == 'Runner'
    if isinstance(cfg.get('strategy'), Mapping) and is_plain_runner:
        raise ConfigError(
            f"Runner ignores the strategy {name}. Add runner_type = 'FlexibleRunner'."
        )


def _start_cpu_ranks(cfg: Config) -> None:
    """MMEngine's launcher, and its arguments to DDP, assume that each rank has a GPU."""
    if not dist.is_initialized():
        dist.init_process_group('gloo')
    # The config is changed in place, since a copy of a lazy-import config cannot be dumped.
    ddp = dict(type='MMDistributedDataParallel', broadcast_buffers=False)
    if has_flexible_runner(cfg):
        cfg.strategy = cfg.get('strategy') or dict(type='DDPStrategy')
        if type_name(cfg.strategy) == 'DDPStrategy':
            cfg.strategy.model_wrapper = cfg.strategy.get('model_wrapper') or ddp
            cfg.strategy.model_wrapper.device_ids = None
        return
    ddp['find_unused_parameters'] = cfg.get('find_unused_parameters', False)
    cfg.model_wrapper_cfg = cfg.get('model_wrapper_cfg') or ddp
    if 'FullySharded' not in type_name(cfg.model_wrapper_cfg):
        cfg.model_wrapper_cfg.device_ids = None


@contextlib.contextmanager
def open_runner(cfg: Config, resuming: Mapping[str, Any]) -> Iterator[Any]:
    """Build the runner that the config names, with our hooks, and end its process group after.

    `resuming` goes to SafeResumeHook, the config's if it has one. It stays out of the config,
    which the runner dumps: trust in one checkpoint must not pass to the next run.
    """
    had_group = dist.is_available() and dist.is_initialized()
    with as_config_errors() as stage:
        _mend_strategy(cfg)
        if cfg.launcher == 'pytorch' and get_device() == 'cpu':
            _start_cpu_ranks(cfg)
        safe_resume = SafeResumeHook(**resuming)  # first, for a model that loads as it is built
        runner = lookup(RUNNERS, cfg.get('runner_type', 'Runner')).from_cfg(cfg)
        own = next((hook for hook in runner.hooks if isinstance(hook, SafeResumeHook)), None)
        if own is None:
            runner.register_hook(own := safe_resume)
        else:
            patches.remove(safe_resume.resume_launch)
            for name in resuming:
                setattr(own, name, getattr(safe_resume, name))
        own.is_our_command = True
        runner.hooks[:] = [hook for hook in runner.hooks if type(hook) is not ZeroCheckpointHook]
        for hook in (RangesHook(), stage):
            runner.register_hook(hook)
        yield runner
    if not had_group and dist.is_available() and dist.is_initialized():
        dist.barrier()  # rank 0 may still be saving
        dist.destroy_process_group()
