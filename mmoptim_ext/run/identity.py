"""Holds the work dir for one run, and gives its checkpoints an id and serial numbers."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process

from ..checkpoints.claim import claim
from ..checkpoints.files import step_of
from ..checkpoints.folder import Folder, Header
from ..logs import warn
from . import ranks
from .part import RunPart
from .start import Request, Start, new_identity, remember_rollback


class Identity(RunPart):
    """Attributes: `identity` is empty on all ranks but 0."""

    def __init__(self, request: Request, start: Start, folder: Folder) -> None:
        self.request, self.start, self.folder = request, start, folder
        self.identity: dict[str, Any] = {}

    def attach(self, stack: ExitStack) -> None:
        with ranks.stopping_together():
            if is_main_process():
                stack.enter_context(claim(self.runner.work_dir))
                self._begin()

    def _begin(self) -> None:
        resume, start, folder = self.run.resume, self.start, self.folder
        saved = resume.record.get('identity', {}) if resume else {}
        if resume is None and (found := next(folder.ranked(), None)):
            warn(
                f'{found.path} is from an earlier run, and this one starts from the beginning and '
                'may overwrite it. To go on from it, stop now and pass --resume to our train '
                'command, or give SafeResumeHook auto_resume=True.'
            )
        self.identity = new_identity(folder, start, saved, self.runner.iter)
        if start.path and not start.is_newest and os.path.exists(start.path):
            remember_rollback(folder, start.path, Header.read(Path(start.path)).milestone)
        folder.note(id=self.identity['id'])
        origin, asked = (self.identity['origin'] or {}).get('path'), self.request.branch_from
        if asked and start.is_newest and origin not in (asked, os.path.abspath(asked)):
            warn(
                f'This work dir holds a run that was not branched from {asked}, and that run goes '
                'on. For a new branch, choose another work dir.'
            )

    def rival_of(self, latest: str | None) -> Path | None:
        """Return an earlier run's checkpoint, if a resume would take it in place of `latest`."""
        top = next(self.folder.ranked(), None) if self.identity and latest else None
        is_rival = top and top.identity.get('id') != self.identity['id']
        return top.path if top and is_rival and top.path != Path(latest or '').absolute() else None

    def stamp(self, record: dict[str, Any]) -> None:
        if self.identity:
            self.identity['serial'] += 1
            record['identity'] = dict(self.identity)

    def has_written(self, name: str) -> None:
        """A file that a rollback had abandoned counts again once this run has overwritten it."""
        if self.identity and name in (abandoned := self.folder.notes()['abandoned']):
            self.folder.note(abandoned=[other for other in abandoned if other != name])

    def is_behind(self, path: Path, iteration: int) -> bool:
        """Go by the name, but a new batch size may have lowered the run's count of iterations."""
        return step_of(path) <= iteration or (self.start.is_newest and str(path) == self.start.path)
