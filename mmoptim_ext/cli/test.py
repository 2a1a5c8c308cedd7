"""`mmoptim test`."""

import argparse
import inspect
from typing import Any

from mmengine.config import Config
from mmengine.evaluator import DumpResults
from mmengine.hooks import EMAHook, Hook
from mmengine.registry import HOOKS, DefaultScope
from mmengine.runner import Runner

from ..checkpoints.fitting import Fit
from ..checkpoints.version import read_run
from ..checkpoints.weights import read_checkpoint, weights_of
from ..checks import ConfigError, some
from ..compat.modules import versions_of, with_versions
from ..ema.checkpoint import choose_weights, live_weights
from ..grouping.tensors import unwrap
from ..logs import warn
from ..registry import lookup
from ..run.model_state import comparable_checksums
from .runners import add_runner_arguments, open_runner, resume_arguments, runner_config

# Flags of OpenMMLab's test scripts that need the package's own code.
_PACKAGE_FLAGS = ('--show', '--wait-time', '--interval', '--out-item', '--dump', '--format-only')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_runner_arguments(parser)
    add = parser.add_argument
    add('checkpoint', help='the weights to evaluate')
    add('--weights', choices=['ema', 'live'], help='the averaged weights, or those that trained')
    add('--out', metavar='FILE', help='save the predictions as a .pkl')
    add('--show-dir', metavar='DIR', help="draw the predictions, with the config's own hook")
    add('--tta', action='store_true', help="augment by the config's tta_model and tta_pipeline")
    for flag in _PACKAGE_FLAGS:
        add(flag, dest=flag, nargs='?', const=True, help=argparse.SUPPRESS)


class _Weights(Hook):
    """Has the runner load the chosen set of weights, over the frozen ones that the file lacks."""

    priority = 'VERY_HIGH'  # before an EMA hook reads the checkpoint

    def __init__(self, args: argparse.Namespace, base: str | None) -> None:
        self.args, self.base = args, base
        self.fit: Fit | None = None  # DeepSpeed calls no hook when it loads a folder

    def after_load_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        choose_weights(checkpoint, self.args.weights, self.args.checkpoint)
        fit = self.fit = Fit(runner.model, checkpoint, self.args.checkpoint)
        required = fit.required(fit.absent)
        if not len(required) < len(fit.absent) < fit.count:  # it is no adapter
            return
        if not live_weights(checkpoint):  # EMAHook would swap in a copy that lacks the base
            _drop_ema_hooks(runner)
        # Get the frozen weights as training did. A Runner does not initialize a model to test it.
        model: Any = unwrap(runner.model)
        if isinstance(runner, Runner) and hasattr(model, 'init_weights'):
            model.init_weights()
        if path := self.base or read_run(checkpoint).get('identity', {}).get('weights'):
            base = weights_of(read_checkpoint(path, trust=self.args.trust_checkpoint), path)
            own, kept = checkpoint['state_dict'], {k: base[k] for k in base if k not in required}
            checkpoint['state_dict'] = with_versions(
                kept | own, versions_of(base) | versions_of(own)
            )
        self.fit = Fit(runner.model, checkpoint, self.args.checkpoint)

    def before_test(self, runner: Any) -> None:
        if not self.fit:
            return
        self.fit.check(complete=True)
        found = comparable_checksums(runner.model, saved := self.fit.left_out)
        if others := some(name for name in found if found[name] != saved[name]):
            warn(
                f'The file leaves out frozen weights ({others}), and they differ from those that '
                'it was trained with. Point load_from or init_cfg to the base of that run.'
            )


def _drop_ema_hooks(runner: Runner) -> None:
    runner.hooks[:] = [hook for hook in runner.hooks if not isinstance(hook, EMAHook)]


def _unsupported(cfg: Config, reason: str) -> ConfigError:
    package = cfg.get('default_scope') or 'PACKAGE'
    return ConfigError(f"{reason}. Use the package's own tools/test.py, or `mim test {package}`.")


def _use_tta(cfg: Config) -> None:
    if not (cfg.get('tta_model') and cfg.get('tta_pipeline')):
        raise _unsupported(cfg, '--tta needs tta_model and tta_pipeline in the config')
    dataset = cfg.test_dataloader.dataset
    while 'dataset' in dataset:
        dataset = dataset.dataset
    if 'datasets' in dataset:
        raise _unsupported(cfg, '--tta cannot choose among several data sets')
    dataset.pipeline = cfg.tta_pipeline
    cfg.tta_model.module = cfg.model
    cfg.model = cfg.tta_model


def _draw_into(cfg: Config, folder: str) -> None:
    """Each package has a visualization hook, with its own words for a switch and a folder."""
    hook = (cfg.get('default_hooks') or {}).get('visualization') or {}
    with DefaultScope.overwrite_default_scope(cfg.get('default_scope')):
        takes = inspect.signature(lookup(HOOKS, hook['type'])).parameters.keys() if hook else set()
    if not (switches := takes & {'draw', 'enable'}):
        raise _unsupported(cfg, '--show-dir needs a default_hooks.visualization to switch on')
    folders = takes & {'test_out_dir', 'out_dir'}
    hook.update(dict.fromkeys(switches, True), **dict.fromkeys(folders, folder))
    if not folders:
        cfg.merge_from_dict({'visualizer.save_dir': folder})


def run(args: argparse.Namespace) -> int:
    cfg = runner_config(args)
    for flag in _PACKAGE_FLAGS:
        if getattr(args, flag):
            raise _unsupported(cfg, f'MMEngine alone cannot serve {flag}')
    if not cfg.get('test_dataloader'):
        raise ConfigError(f"{args.config} has no 'test_dataloader', which testing needs.")
    if args.out and not args.out.endswith(('.pkl', '.pickle')):
        raise _unsupported(cfg, '--out writes only a .pkl or .pickle file')
    if args.tta:
        _use_tta(cfg)
    if args.show_dir:
        _draw_into(cfg, args.show_dir)
    weights = _Weights(args, None if cfg.get('resume') else cfg.get('load_from'))
    cfg.load_from, cfg.resume = args.checkpoint, False
    with open_runner(cfg, resume_arguments(cfg, trust=args.trust_checkpoint)) as runner:
        if args.weights:  # the config's hook would swap the chosen set out again
            _drop_ema_hooks(runner)
        runner.register_hook(weights)
        if args.out:
            runner.test_evaluator.metrics.append(DumpResults(args.out))
        runner.test()
    return 0
