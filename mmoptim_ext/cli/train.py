"""`mmoptim train`."""

import argparse

from mmengine.config import Config

from ..checkpoints.files import claim
from ..checks import ConfigError
from ..run.start import saved_seed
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
        help='resume PATH, or the latest sound checkpoint in the work dir',
    )
    parser.add_argument(
        '--branch-from',
        metavar='PATH',
        help="resume the work dir's latest checkpoint, or PATH while it has none",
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
        branch_from=args.branch_from,
    )
    if args.branch_from and args.resume not in (None, 'auto'):
        raise ConfigError(
            '--branch-from and --resume PATH each name a file to start from. Give one.'
        )
    wanted = args.resume or cfg.get('resume')
    if wanted == 'auto':
        resuming['auto_resume'], cfg.resume = True, False
    elif isinstance(wanted, str):
        resuming.update(auto_resume=False, branch_from=None)
        cfg.resume, cfg.load_from = True, wanted
    with claim(cfg.work_dir, probe=True):  # before the Runner dumps its config there
        pass
    randomness = cfg.get('randomness') or {}
    if randomness.get('seed') is None and cfg.launcher == 'none':  # ranks cannot agree yet
        seed = saved_seed(cfg, resuming.get('auto_resume', False), resuming.get('branch_from'))
        cfg.randomness = {**randomness, 'seed': seed}
    with open_runner(cfg, resuming) as runner:
        runner.train()
    return 0
