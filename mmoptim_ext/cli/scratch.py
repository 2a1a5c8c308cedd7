"""Sets a config up for a trial run, which must leave the user's files and online logs alone."""

import os
import re
import shutil
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..checkpoints.files import size_of
from ..checks import ConfigError
from .runners import open_runner, resume_arguments, type_name

#: The arguments by which MMEngine's hooks, metrics and visualizers are told where to write.
_OUTPUT_KEYS = 'out_dir', 'output_dir', 'save_dir', 'outfile_prefix'
_PATH_KEY = re.compile('path|file|dir|folder')
_MOST_BYTES = 2**30  # in a folder that is copied


def isolate(cfg: Config, work_dir: Path, rank: int = 0) -> None:
    """Have the run write only in `work_dir`, start from the beginning, and repeat its numbers."""
    copies = work_dir / f'copies_{rank}'
    for hook in (*(cfg.get('default_hooks') or {}).values(), *(cfg.get('custom_hooks') or ())):
        if type_name(hook) != 'SafeResumeHook':
            _redirect(hook, work_dir, copies, is_hook=True)
    for key in ('visualizer', 'val_evaluator'):
        _redirect(cfg.get(key), work_dir, copies)
    randomness = cfg.get('randomness') or {}
    cfg.randomness = {**randomness, 'seed': randomness.get('seed') or 0}
    cfg.update(work_dir=str(work_dir), log_level='WARNING', resume=False)


def open_trial(cfg: Config, trust: bool, save_on_signal: bool) -> AbstractContextManager[Any]:
    """Build a runner that neither resumes nor saves by itself, whatever its hook's config says."""
    off = dict(save_every_minutes=None, auto_resume=False, branch_from=None)
    resuming = resume_arguments(cfg, trust=trust) | off | dict(save_on_signal=save_on_signal)
    return open_runner(cfg, resuming)


def _redirect(part: Any, work_dir: Path, copies: Path, is_hook: bool = False) -> None:
    """Any other path may be read or written, so the part gets a copy of what is there."""
    if isinstance(part, list | tuple):
        for child in part:
            _redirect(child, work_dir, copies)
    if not isinstance(part, dict):
        return
    part.pop('vis_backends', None)
    if part.get('out_dir'):
        part.pop('backend_args', None)  # the new folder is a local one
    for key, value in list(part.items()):
        if key in _OUTPUT_KEYS and value:
            part[key] = str(work_dir / key)
        elif not (value and isinstance(value, str | Path)):
            _redirect(value, work_dir, copies)
        # A folder further down is the input of a data set or a tokenizer.
        elif os.path.isfile(value) or (is_hook and os.path.isdir(value)):
            is_path = _PATH_KEY.search(str(key)) or Path(value).stem != str(value)
            if is_path:  # and not a word that happens to name a file, as in mode='train'
                part[key] = _copy(Path(value).resolve(), copies, f"{type_name(part)}'s {key}")


def _copy(source: Path, copies: Path, owner: str) -> str:
    target = copies.joinpath(*source.parts[1:])
    if not target.exists():  # a resume finds what the stopped run has left
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir() and (source in copies.parents or size_of([source]) > _MOST_BYTES):
            raise ConfigError(
                f'{owner} is {source}, which this trial could overwrite, and which is too large to '
                'copy. Name another folder with --cfg-options.'
            )
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, target)
    return str(target)
