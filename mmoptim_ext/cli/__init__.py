"""The `mmoptim` command. `tools/*.py` call the same `main`."""

import argparse
import sys
from collections.abc import Sequence

from ..checkpoints.files import DiskFull, RuinedWeights
from ..checks import ConfigError, printable
from ..version import __version__
from . import export, inspect, test, train
from .check_resume import command as check_resume
from .explain import command as explain
from .find_lr import command as find_lr
from .imports import allowing_namesakes

__all__ = ['main']


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 2 for a mistake in the config."""
    parser = argparse.ArgumentParser(prog='mmoptim')
    parser.add_argument('--version', action='version', version=__version__)
    commands = parser.add_subparsers(dest='command', required=True)
    for name, module, summary in (
        ('train', train, 'train a model'),
        ('test', test, 'evaluate a checkpoint'),
        ('explain', explain, 'show what each tensor gets, and why, without training'),
        ('find-lr', find_lr, 'suggest an lr, from a short run in which it rises'),
        ('inspect', inspect, 'describe a checkpoint, or those of a work dir'),
        ('check-resume', check_resume, 'see whether a resumed run equals an unbroken one'),
        ('export', export, 'write weights that load without MMEngine'),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.add_argument(
            '--traceback', action='store_true', help='show where a mistake was found'
        )
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        with allowing_namesakes():
            return args.run(args)
    except (ConfigError, DiskFull, RuinedWeights) as error:
        if args.traceback:
            raise
        sys.stdout.flush()
        print(printable(f'mmoptim {args.command}: error: {error}', keep='\n'), file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
