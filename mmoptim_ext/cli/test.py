"""`mmoptim test`."""

import argparse

from ..checks import ConfigError
from .runners import add_runner_arguments, open_runner, resume_arguments, runner_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_runner_arguments(parser)
    parser.add_argument('checkpoint', help='the weights to evaluate')


def run(args: argparse.Namespace) -> int:
    cfg = runner_config(args)
    if not cfg.get('test_dataloader'):
        raise ConfigError(f"{args.config} has no 'test_dataloader', which testing needs.")
    cfg.load_from, cfg.resume = args.checkpoint, False
    with open_runner(cfg, resume_arguments(cfg, trust=args.trust_checkpoint)) as runner:
        runner.test()
    return 0
