"""Show the lr and weight decay that a config gives each tensor, and why."""

import argparse
import contextlib
import io
import json
import logging
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from ...checks import count, printable
from ..config import add_config_arguments, load_config
from ..keys import unread_keys
from ..mistakes import as_config_errors
from ..output import ignoring_broken_pipe, reserving_stdout, writing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add = parser.add_argument
    view = parser.add_mutually_exclusive_group().add_argument
    view('--why', metavar='NAME', help='show the rules behind the tensors that match NAME')
    view('--diff', metavar='OTHER_CONFIG', help='list the tensors that differ; exit 1 if any do')
    add('--json', action='store_true', help='print JSON, and nothing else, on standard output')
    add('--plot', metavar='FILE', type=Path, help='draw the schedules as a .png, .pdf or .svg')
    add('--html', metavar='FILE', type=Path, help='write one page with the plots and all tensors')
    add('--iters-per-epoch', metavar='N', type=int, help='stands in for the data set')
    add('--strict', action='store_true', help='exit 1 if there are warnings')


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Drop what models and constructors print or log: often several lines for each tensor."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with reserving_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter('ignore')
            yield
    finally:
        logging.disable(level)


def run(args: argparse.Namespace) -> int:
    # Imported here, so that `train` and `test` do not wait for matplotlib.
    from . import diff, documents, plot, schedule, terminal
    from .build import decayed_tables, explain
    from .explanation import jsonable

    if args.iters_per_epoch is not None:
        count('--iters-per-epoch', args.iters_per_epoch, at_least=1)
    if args.plot:
        plot.check_format(args.plot)
    differences: dict[str, diff.Changes] = {}
    with _quiet(), as_config_errors():
        cfg = load_config(args.config, args.cfg_options)
        explanation = explain(cfg, str(args.config), args.iters_per_epoch)
        explanation.warnings += unread_keys(cfg)
        chosen = explanation.tensors(args.why)
        if args.plot or args.html:  # now, so that the plot has no notes on other matters
            figure = plot.draw(explanation, schedule.simulate(explanation))
        if args.diff:
            other = explain(load_config(args.diff), args.diff, args.iters_per_epoch)
            other.warnings += unread_keys(other.cfg)
            differences = diff.compare(explanation, other)
            explanation.warnings += [f'{other.path}: {message}' for message in other.warnings]
        elif args.why is None:
            explanation.notes += decayed_tables(explanation)
        if args.plot:
            with writing(args.plot):
                plot.save(figure, args.plot)
        if args.html:
            with writing(args.html):
                args.html.write_text(documents.as_html(explanation, figure), encoding='utf-8')

    with ignoring_broken_pipe():
        if args.json:
            data = documents.as_json(explanation, chosen)
            if args.diff:
                data['constructors'] = [explanation.constructor, other.constructor]
                changed = jsonable(differences).items()
                data['differences'] = [dict(name=name, changes=found) for name, found in changed]
            print(json.dumps(data, indent=1))
            for note in explanation.notes:
                print(f'note: {printable(note)}', file=sys.stderr)
        else:
            console = terminal.open_console()
            if args.diff:
                terminal.show_differences(console, explanation, other, differences)
            elif args.why is not None:
                terminal.show_reasons(console, chosen)
            else:
                terminal.show_groups(console, explanation)
            terminal.show_remarks(console, explanation)
    return int(bool(differences or (args.strict and explanation.warnings)))
