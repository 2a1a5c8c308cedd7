"""`mmoptim train`."""

import argparse
import os

from mmengine.config import Config

from ..checkpoints.claim import refuse_if_claimed
from ..checkpoints.files import find_resumable
from ..checkpoints.unpickling import peek
from ..checks import ConfigError
from ..logs import warn
from .runners import (
    add_runner_arguments,
    open_runner,
    require_training,
    resume_arguments,
    runner_config,
    type_name,
    wrapper_cfgs,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_runner_arguments(parser)
    parser.add_argument(
        '--resume',
        nargs='?',
        const='auto',
        metavar='PATH',
        help='go on from PATH, or from the latest sound checkpoint in the work dir',
    )
    parser.add_argument(
        '--new-schedule',
        action='store_true',
        help="on resuming, follow the config's schedulers though the checkpoint has others",
    )
    parser.add_argument(
        '--save-every-minutes',
        type=float,
        metavar='N',
        help='also save whenever the last checkpoint is this old',
    )
    parser.add_argument('--amp', action='store_true', help='use mixed precision')
    parser.add_argument(
        '--auto-scale-lr', action='store_true', help='scale the lr with the total batch size'
    )


def _use_mixed_precision(cfg: Config) -> None:
    for wrapper in wrapper_cfgs(cfg).values():
        name = type_name(wrapper) or 'OptimWrapper'
        if name not in ('OptimWrapper', 'AmpOptimWrapper', 'AutocastOptimWrapper'):
            raise ConfigError(f'--amp cannot replace {name}; set its own precision instead.')
        wrapper['type'] = 'AutocastOptimWrapper'


def _choose_checkpoint(cfg: Config, flag: str | None) -> None:
    wanted = flag or cfg.get('resume')
    if wanted is True:  # MMEngine's spelling: resume from `load_from`, or else the latest
        wanted = cfg.get('load_from') or 'auto'
    path = wanted
    if wanted == 'auto':
        saving = (cfg.get('default_hooks') or {}).get('checkpoint') or {}
        path = find_resumable(cfg.work_dir, saving.get('out_dir'), saving.get('filename_tmpl'))
    cfg.resume = bool(path)
    if path:
        path = os.path.expanduser(path)
        if '://' not in path and not os.path.exists(path):
            raise ConfigError(f'There is no checkpoint at {path} to resume from.')
        cfg.load_from = path
    elif wanted:  # not an error, so that a job that may be pre-empted can always pass --resume
        warn(f'There is nothing to resume in {cfg.work_dir}: training starts from the beginning.')


def _keep_seed(cfg: Config) -> None:
    """A Runner seeds its sampler before it reads the checkpoint, so it must be told in advance."""
    randomness = cfg.get('randomness') or {}
    if cfg.resume and randomness.get('seed') is None:
        meta = (peek(cfg.load_from) or {}).get('meta', {})
        cfg.randomness = {**randomness, 'seed': meta.get('seed')}


def run(args: argparse.Namespace) -> int:
    cfg = runner_config(args)
    require_training(cfg)
    if args.amp:
        _use_mixed_precision(cfg)
    if args.auto_scale_lr:
        if 'base_batch_size' not in (cfg.get('auto_scale_lr') or {}):
            raise ConfigError('--auto-scale-lr needs auto_scale_lr = dict(base_batch_size=N).')
        cfg.auto_scale_lr.enable = True
    resuming = resume_arguments(
        cfg,
        trust=args.trust_checkpoint,
        new_schedule=args.new_schedule,
        save_every_minutes=args.save_every_minutes,
    )
    refuse_if_claimed(cfg.work_dir)  # already here, as building a Runner writes into the work dir
    _choose_checkpoint(cfg, args.resume)
    _keep_seed(cfg)
    with open_runner(cfg, resuming) as runner:
        runner.train()
    return 0
