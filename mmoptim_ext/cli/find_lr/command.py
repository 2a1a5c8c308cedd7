"""`mmoptim find-lr`: suggests an lr, from a short run in which it rises."""

import argparse
import contextlib
import copy
import json
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from mmengine.config import Config
from mmengine.dist import is_main_process

from ...checks import ConfigError, count, number
from .. import runners
from ..output import reserving_stdout, writing
from ..scratch import isolate, open_trial
from .suggestion import Curve, suggest_lr
from .sweep import Sweep


def add_arguments(parser: argparse.ArgumentParser) -> None:
    runners.add_runner_arguments(parser, is_trial=True)
    add = parser.add_argument
    add('--start', metavar='LR', type=float, default=1e-7, help='the first lr (%(default)g)')
    add('--stop', metavar='LR', type=float, default=10, help='the last lr (%(default)g)')
    add('--steps', metavar='N', type=int, default=200, help='the most updates (%(default)d)')
    add('--plot', metavar='FILE', type=Path, help='draw loss against lr as a .png, .pdf or .svg')
    add('--json', action='store_true', help='print JSON, and nothing else, on standard output')


def _present_lrs(cfg: Config) -> dict[str, float]:
    """Return each optimizer's lr, with 0 where the config gives none."""
    runners.require_training(cfg)
    optimizers = {name: wrapper.optimizer for name, wrapper in runners.wrapper_cfgs(cfg).items()}
    if not optimizers or not all(isinstance(o, Mapping) for o in optimizers.values()):
        raise ConfigError("optim_wrapper needs an 'optimizer' that is a dict.")
    return {name: number('optimizer.lr', o.get('lr', 0)) for name, o in optimizers.items()}


def _keep_only_training(cfg: Config, work_dir: str) -> None:
    cfg.update(val_dataloader=None, val_cfg=None, val_evaluator=None)
    cfg.update(experiment_name=Path(work_dir).name, param_scheduler=None)
    isolate(cfg, Path(work_dir))
    for key in ('max_epochs', 'max_iters'):
        if cfg.train_cfg.get(key):
            cfg.train_cfg[key] = 10**7  # the sweep ends the run


def _sweep(
    args: argparse.Namespace, cfg: Config, name: str, present_lr: float, stack: contextlib.ExitStack
) -> Curve:
    """Sweep one optimizer, in a new runner. `stack` keeps its process group for the next."""
    cfg = copy.deepcopy(cfg)
    _keep_only_training(cfg, stack.enter_context(tempfile.TemporaryDirectory()))
    # The lr is nudged, so that no group with an absolute lr merges with one that follows the base.
    optimizer = runners.wrapper_cfgs(cfg)[name].optimizer
    built_lr = optimizer.lr = (present_lr or args.start) * (1 + 1e-9)
    runner = stack.enter_context(open_trial(cfg, args.trust_checkpoint, save_on_signal=False))
    lrs = np.geomspace(args.start, args.stop, args.steps).tolist()
    return Sweep(lrs, built_lr, name).run(runner)


def _as_json(curves: Mapping[str, Curve]) -> str:
    records = {
        name: dict(lr=curve.lrs, loss=curve.losses, suggestion=suggest_lr(curve).lr)
        for name, curve in curves.items()
    }
    return json.dumps(records.get('', records))


def _as_text(name: str, curve: Curve, present_lr: float) -> str:
    lr, advice = suggest_lr(curve)
    label, key = (f' for {name}', f'{name}.optimizer.lr') if name else ('', 'optimizer.lr')
    if lr is None:
        return f'No suggestion{label}. {advice}'
    present = f' (the config has {present_lr:g})' if present_lr else ''
    return f'Suggested lr{label}: {lr:g}{present}\n  --cfg-options optim_wrapper.{key}={lr:g}'


def run(args: argparse.Namespace) -> int:
    # Imported here, so that `train` and `test` do not wait for matplotlib.
    from ..explain.plot import check_format, save
    from .plot import draw

    if number('--start', args.start, positive=True) >= number('--stop', args.stop):
        raise ConfigError(f'--stop must be above --start, which is {args.start:g}.')
    count('--steps', args.steps, at_least=10)
    if args.plot:
        check_format(args.plot)
    with reserving_stdout(sys.stderr), contextlib.ExitStack() as stack:
        cfg = runners.runner_config(args)
        present = _present_lrs(cfg)
        curves = {name: _sweep(args, cfg, name, lr, stack) for name, lr in present.items()}
        if not is_main_process():
            return 0
    for name, curve in curves.items():
        print(_as_text(name, curve, present[name]), file=sys.stderr if args.json else sys.stdout)
    if args.json:
        print(_as_json(curves))
    if args.plot:
        with writing(args.plot):
            save(draw(curves, present), args.plot)
    return 0
