"""`mmoptim inspect`: a checkpoint, or each checkpoint of a work dir."""

import argparse
import dataclasses
import json
from pathlib import Path

from ..checkpoints.files import in_units, size_of
from ..checkpoints.folder import Folder
from ..checkpoints.unpickling import peek
from ..checks import ConfigError, printable, some
from .output import ignoring_broken_pipe
from .summary import Summary, saved_setting, summarize

_COLUMNS = ('iteration', 'epoch', 'state', 'lr', 'weights', 'size')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('path', metavar='PATH', help='a checkpoint or a work dir')
    parser.add_argument('--json', action='store_true', help='print only JSON')


def _in_words(summary: Summary) -> dict[str, str]:
    optimizers = summary.optimizers
    rates = (dict.fromkeys(f'{o[key]:.3g}' for key in ('lr_min', 'lr')) for o in optimizers)
    usable = 'sound, resumable' if summary.resumable else 'sound, not resumable'
    return {
        'iteration': '' if summary.iter is None else str(summary.iter),
        'epoch': '' if summary.epoch is None else str(summary.epoch),
        'state': usable if summary.sound else 'damaged',
        'why': ' '.join(summary.problems),
        'optimizer': ', '.join(f'{o["name"]} {o["type"] or "unknown"}'.strip() for o in optimizers),
        'lr': ', '.join(map(' to '.join, rates)),
        'weights': summary.weights or '',
        'averaged': some(summary.averaged),
        'best': ', '.join(f'{score:.4g} in {name}' for name, score in summary.best.items()),
        **{key.replace('_', ' '): str(value) for key, value in summary.origin.items()},
        'size': in_units(sum(summary.sizes.values())) if summary.sizes else '',
        **{f'  {heading}': in_units(size) for heading, size in summary.sizes.items()},
    }


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ['  '.join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _details(summary: Summary) -> list[str]:
    return [summary.path, *_table([['', *row] for row in _in_words(summary).items() if row[1]])]


def open_folder(work_dir: Path) -> Folder:
    """Stock MMEngine leaves no notes of its `out_dir` and file names, but saves its config."""
    folder = Folder(work_dir)
    if folder.series:
        return folder
    last = work_dir / Path(folder.pointer()).name
    checkpoint = peek(str(last)) or peek(folder.pointer()) or {}
    keys = 'default_hooks.checkpoint.out_dir', 'default_hooks.checkpoint.filename_tmpl'
    return Folder(
        work_dir, [(saved_setting(checkpoint, keys[0]), saved_setting(checkpoint, keys[1]))]
    )


def _earlier_run(folder: Folder, under: Path) -> dict:
    paths = sorted(folder.files(under), key=lambda path: (len(path.name), path.name))
    return dict(folder=str(under), size=size_of(paths), files=list(map(folder.name, paths)))


def _inspect_folder(work_dir: Path) -> tuple[dict, list[str]]:
    folder, advice = open_folder(work_dir), '--resume would start from the beginning.'
    try:
        newest = folder.newest(tell=lambda message: None)  # the table shows damaged files
    except ConfigError as error:
        newest, advice = None, f'--resume would be refused: {error}'
    paths = {path for root in folder.roots for path in root.glob('*.pth')} | {*folder.files()}
    paths |= {Path(newest)} if newest else set()
    summaries = [summarize(path) for path in sorted(paths) if path.exists()]
    earlier = [_earlier_run(folder, under) for under in folder.earlier() if folder.files(under)]
    if not summaries and not earlier:
        raise ConfigError(f'There is no checkpoint in {work_dir}.')
    summaries.sort(key=lambda summary: -1 if summary.iter is None else summary.iter)
    chosen = next((summary for summary in summaries if summary.path == newest), Summary(''))
    rows = [['', 'file', *_COLUMNS]]
    for summary in summaries:
        cells = map(_in_words(summary).__getitem__, _COLUMNS)
        rows.append(['*' if summary is chosen else '', folder.name(summary.path), *cells])
    end = ['* --resume would take this file:', *_details(chosen)] if chosen.path else [advice]
    files = list(map(dataclasses.asdict, summaries))
    record = dict(resume=newest, iter=chosen.iter, epoch=chosen.epoch, checkpoints=files)
    runs = [
        [run['folder'], in_units(run['size']), some(Path(f).name for f in run['files'])]
        for run in earlier
    ]
    lines = ['', *_table([['earlier runs', 'size', 'files'], *runs])] if runs else []
    return record | dict(earlier=earlier), [*_table(rows), *lines, '', *end]


def run(args: argparse.Namespace) -> int:
    path = Path(args.path)
    if '://' not in args.path and not path.exists():
        raise ConfigError(f'There is no checkpoint or work dir at {path}.')
    if path.is_dir() and path.suffix != '.pth':
        record, lines = _inspect_folder(path)
    else:
        summary = summarize(args.path)
        record, lines = dataclasses.asdict(summary), _details(summary)
    with ignoring_broken_pipe():
        print(json.dumps(record, default=str) if args.json else '\n'.join(map(printable, lines)))
    return 0
