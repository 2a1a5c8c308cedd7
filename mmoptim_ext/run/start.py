"""Which file a run starts from. Rank 0 decides, for the commands and for any other script."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mmengine.config import Config
from mmengine.dist import is_main_process

from ..checkpoints.folder import Folder
from ..checkpoints.unpickling import peek, verify
from ..checkpoints.version import has_optimizer, read_run
from ..checks import ConfigError
from ..logs import warn
from . import ranks


@dataclass
class Request:
    """What the config, the script and the hook ask for."""

    resume: bool = False
    load_from: str | None = None
    auto_resume: bool = False
    branch_from: str | None = None

    @property
    def is_repeatable(self) -> bool:
        """Does the same request resume the newest checkpoint, each time that it is made?"""
        is_latest = self.resume and not self.load_from
        return bool(self.auto_resume or self.branch_from or is_latest)


@dataclass
class Start:
    """Where a run starts.

    Attributes:
        path: The checkpoint to resume, or None to start from the beginning.
        weights: Where the run gets its first weights, or first got them.
        is_newest: `path` was found in the work dir, and not named by the user.
        seed: The saved run's.
        has_data_position: The checkpoint has the position in the data.
        keys: Those of its `state_dict`.
    """

    path: str | None = None
    weights: str | None = None
    is_newest: bool = False
    seed: int | None = None
    has_data_position: bool = False
    keys: frozenset[str] = frozenset()


def _choose(request: Request, folder: Folder, tell: Callable[[str], None] = warn) -> Start:
    """Choose on one rank. `agree` sends the choice to the others."""
    weights = None if request.resume and not request.is_repeatable else request.load_from
    if weights and os.path.exists(weights):
        weights = os.path.abspath(weights)
    if request.is_repeatable:
        newest = folder.newest(tell)
        path = newest or request.branch_from
    else:
        newest, path = None, request.load_from if request.resume else None
    path = path and os.path.expanduser(path)
    checkpoint = (peek(path) if path else None) or {}
    record = read_run(checkpoint)
    first = record.get('identity', {}).get('weights')
    is_overruled = request.resume and weights not in (None, first, path and os.path.abspath(path))
    if is_overruled and has_optimizer(peek(str(weights)) or {}):
        raise ConfigError(
            f'resume=True asks to resume {weights}, but SafeResumeHook has auto_resume or '
            'branch_from, which would take at most its weights. To resume that file, start once '
            "without those. Otherwise remove resume=True, or the script's --resume."
        )
    if path is None:
        if request.is_repeatable:  # not an error, so that a job can always ask to resume
            tell(f'There is nothing to resume in {folder.work_dir}, so training starts afresh.')
        return Start(weights=weights)
    if first and (not weights or '://' in first or os.path.exists(first)):
        weights = first
    has_data_position = any('data' in state for state in record.get('ranks', ()) if state)
    seed, keys = checkpoint.get('meta', {}).get('seed'), frozenset(checkpoint.get('state_dict', ()))
    return Start(path, weights, bool(newest), seed, has_data_position, keys)


def agree(request: Request, folder: Folder) -> Start:
    """Return rank 0's choice, once every rank has found that it can read that file."""
    start = Start()
    with ranks.stopping_together():
        if is_main_process():
            start = _choose(request, folder)
    start = ranks.from_main(start)
    with ranks.stopping_together():
        _require_file(start.path)
    return start


def saved_seed(cfg: Config, auto_resume: bool, branch_from: str | None) -> int | None:
    """Return the seed of the run that a config resumes, before a runner has built the model."""
    request = Request(bool(cfg.get('resume')), cfg.get('load_from'), auto_resume, branch_from)
    return _choose(request, Folder(cfg.work_dir), tell=lambda message: None).seed


def _require_file(path: str | None) -> None:
    if path and '://' not in path:
        if not os.path.exists(path):
            moved = sorted(Path(path).parent.glob(f'earlier/*/{Path(path).name}'))
            hint = f' Do you mean {" or ".join(map(str, moved))}?' if moved else ''
            raise ConfigError(f'There is no checkpoint at {path} to resume from.{hint}')
        if Path(path, 'last_checkpoint').exists():
            raise ConfigError(f'{path} is a work dir. To resume it: --work-dir {path} --resume')
        verify(path)


def how_to_resume(request: Request, is_our_command: bool, option: str | None) -> str:
    """Return the step that resumes a stopped run in the script that is running.

    Other scripts differ in what their flags do to `resume` and `load_from`, so they get the hook's
    own argument. `option` is the hook's key in the config, such as 'custom_hooks.0'.
    """
    if request.is_repeatable:
        return 'run the same command'
    if is_our_command:  # there it also overrides an earlier `--resume PATH`
        return 'run the same command with `--resume` at its end'
    advice = 'give SafeResumeHook `auto_resume=True`'
    if option:
        advice += f', in the config or with `--cfg-options {option}.auto_resume=True`'
    return f'{advice}, and run the same command'
