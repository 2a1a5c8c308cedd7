"""Which file a run starts from. Rank 0 decides, for the commands and for any other script."""

import os
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process

from ..checkpoints.files import step_of
from ..checkpoints.folder import Folder, Header, Milestone
from ..checkpoints.unpickling import peek, verify
from ..checkpoints.version import read_run
from ..checks import ConfigError, some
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
        """Does the same request go on from the newest checkpoint, each time that it is made?"""
        is_latest = self.resume and not self.load_from
        return bool(self.auto_resume or self.branch_from or is_latest)


@dataclass
class Start:
    """The decision.

    Attributes:
        path: The checkpoint to resume, or None to start from the beginning.
        weights: Where the run gets its first weights, or first got them.
        is_newest: `path` was found in the work dir, and not named by the user.
        seed: The saved run's.
        has_data_position: The checkpoint says where the data stand.
        keys: Those of its `state_dict`.
    """

    path: str | None = None
    weights: str | None = None
    is_newest: bool = False
    seed: int | None = None
    has_data_position: bool = False
    keys: frozenset[str] = frozenset()


def choose(request: Request, folder: Folder) -> Start:
    """Decide alone. `agree` makes that the decision of all ranks."""
    weights = None if request.resume and not request.is_repeatable else request.load_from
    if request.is_repeatable:
        newest = folder.newest()
        path = newest or request.branch_from
    else:
        newest, path = None, request.load_from if request.resume else None
    if path is None:
        return Start(weights=weights)
    path = os.path.expanduser(path)
    checkpoint = peek(path) or {}
    record = read_run(checkpoint)
    first = record.get('identity', {}).get('weights')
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
            start = choose(request, folder)
    start = ranks.from_main(start)
    with ranks.stopping_together():
        require_file(start.path)
    return start


def require_file(path: str | None) -> None:
    if path and '://' not in path:
        if not os.path.exists(path):
            raise ConfigError(f'There is no checkpoint at {path} to resume from.')
        verify(path)


def new_identity(folder: Folder, start: Start, saved: dict[str, Any], iteration: int) -> dict:
    """Return the identity that this run's checkpoints will have. Rank 0 calls this.

    A resume in the same folder keeps its id. Any other is a branch, which records its origin.
    """
    identity = dict(id=uuid.uuid4().hex[:12], serial=0, origin=None, weights=start.weights)
    if start.weights and os.path.exists(start.weights):
        identity['weights'] = os.path.abspath(start.weights)
    if start.path and saved and folder.holds(start.path):
        identity |= saved
    elif start.path:
        where = os.path.abspath(start.path) if os.path.exists(start.path) else start.path
        identity['origin'] = dict(path=where, id=saved.get('id'), iteration=iteration)
    top = next(folder.ranked(), None)  # after a rollback, its serial number is the highest
    serials = saved.get('serial', 0), top.identity.get('serial', 0) if top else 0
    return identity | dict(serial=max(serials), work_dir=str(folder.work_dir.resolve()))


def remember_rollback(folder: Folder, path: str, milestone: Milestone) -> None:
    """If the folder has checkpoints beyond `path`, have every later resume pass them over."""
    later: list[Path] = []
    for paths in filter(None, folder.series()):
        top = Header.read(paths[0])
        if top.milestone > milestone and not folder.is_foreign(top):
            # The number in a name counts epochs or iterations. The top file shows which.
            counts_epochs = step_of(top.path) == top.milestone.epoch != top.milestone.iteration
            step = milestone.epoch if counts_epochs else milestone.iteration
            later += [p for p in paths if step_of(p) > step or p == top.path]
    if later:
        names = [p.name for p in sorted(later, key=step_of)]
        folder.point_to(os.path.abspath(path))
        folder.note(abandoned=sorted({*folder.notes()['abandoned'], *names}))
        warn(
            f'This run rolls back to {path}. The later checkpoints ({some(names)}) will not be '
            'resumed from, and training will overwrite them. Copy those that you want to keep.'
        )


def how_to_go_on(request: Request, is_our_command: bool, option: str | None) -> str:
    """Return the step that resumes a stopped run in the script that is running.

    Other scripts differ in what their flags do to `resume` and `load_from`, so they get the hook's
    own argument. `option` is the hook's place in the config, such as 'custom_hooks.0'.
    """
    if request.is_repeatable:
        return 'run the same command'
    if is_our_command:  # there it also overrides an earlier `--resume PATH`
        return 'run the same command with `--resume` at its end'
    advice = 'give SafeResumeHook `auto_resume=True`'
    if option:
        advice += f', in the config or with `--cfg-options {option}.auto_resume=True`'
    return f'{advice}, and run the same command'
