"""Keeps a work dir one line of history. Files that are not this run's past move to `earlier/N/`."""

import os
import shutil
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import CheckpointHook

from ..checkpoints import stores
from ..checkpoints.files import claim, in_units, size_of
from ..checkpoints.folder import Folder, Header
from ..checkpoints.foresight import checkpoint_hooks
from ..checkpoints.unpickling import peek
from ..checks import ConfigError, some
from ..compat.runners import randomness
from ..logs import warn
from . import ranks
from .part import RunPart
from .report import config_changes
from .start import Request, Start


class Moves(dict[Path, Path]):
    """The target of each file, in the order in which they move."""

    def after(self, path: str | None) -> str | None:
        """Return where a file will be after these moves."""
        targets = {source.resolve(): str(target) for source, target in self.items()}
        return path and targets.get(Path(path).resolve(), path)

    def run(self) -> None:
        for source, target in self.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(source, target)
            with suppress(OSError):  # the folder is not empty
                os.removedirs(source.parent)

    def run_and_warn(self, advice: str = '') -> None:
        if self:
            names, size = some([path.name for path in self]), in_units(size_of(self))
            folders = ' and '.join(sorted({str(path.parent) for path in self.values()}))
            self.run()
            warn(f'Moved {names} ({size}) to {folders}.{advice}')


class WorkDir(RunPart):
    """Rank 0 plans in `attach`. It moves files only in `before_train`, after most refusals.

    Attributes:
        own: The stamp of each of this run's files, by name. It replaces or deletes no others.
        identity: What each checkpoint records about the run. It is empty on the other ranks.
        resume_target: The file that `--resume` takes until this run has saved one.
        may_be_accident: The user may have forgotten `--resume`: this is a fresh start with an
            unchanged config, and has no regular checkpoint yet. `resume_target` is then the
            earlier run's file.
    """

    def __init__(self, request: Request, start: Start, folder: Folder) -> None:
        self.request, self.start, self.folder = request, start, folder
        self.own: dict[str, str] = {}
        self.identity: dict[str, Any] = {}
        self.resume_target, self.may_be_accident = start.path, False
        self._to_earlier, self._from_earlier = Moves(), Moves()
        self._previous_target: str | None = None  # what `--resume` took before this start
        self._fork_stamp: str | None = None  # the last file that a rollback shares with the old run

    def attach(self, stack: ExitStack) -> None:
        self.hooks, hub = checkpoint_hooks(self.runner), self.runner.message_hub
        with ranks.stopping_together():
            if is_main_process():
                for root in self.folder.roots:
                    stack.enter_context(claim(root))
                self._plan()
        if steps := hub.get_info('keep_ckpt_ids'):  # `max_keep_ckpts` deletes by these numbers
            hub.update_info('keep_ckpt_ids', ranks.from_main([*filter(self._owns_step, steps)]))

    def owns(self, path: str | Path) -> bool:
        if '://' in (name := self.folder.name(path)):  # `_check_store` admits no other run's files
            return name.startswith(tuple(f'{out_dir}/' for out_dir in self.folder.dirs))
        return name in self.own

    def _owns_step(self, step: int) -> bool:
        names = (hook.filename_tmpl.format(step) for hook in self.hooks)
        return any(map(self.owns, map(os.path.join, self.folder.dirs, names)))

    def _plan(self) -> None:
        folder, path, resume = self.folder, self.start.path, self.run.resume
        start, last = Header.read(Path(path)) if path else None, folder.last_of_single_run()
        self._earlier_dir = folder.next_earlier()
        if start and last and start.stamp == last.stamp and not (resume and resume.is_renumbered):
            # This is a plain resume. It moves nothing, and opens no other file.
            files = last.identity['past'] | {folder.name(last.path): last.stamp}
            self.own = {name: files[name] for name in files if os.path.exists(folder.path(name))}
            self.resume_target = str(last.path)
        elif start is None and self.start.is_newest:  # only its store or its strategy can open it
            self.own = dict.fromkeys(map(folder.name, folder.files()), '')
        else:
            self._plan_moves(start)
        is_from_here = bool(start and (folder.within(start.path) or self.own))
        if resume and path and (resume.changes or not (is_from_here or self.start.is_newest)):
            self._refuse_if_finished(resume.changes)
        saved = start.identity if start else resume.record.get('identity', {}) if resume else {}
        self._set_identity(saved, is_from_here)

    def _plan_moves(self, start: Header | None) -> None:
        """Keep the past of `start` here, and send all other checkpoints to `earlier/N/`."""
        folder, history = self.folder, self.folder.history()
        if history:
            folder.require_own(history[-1])
        # The newest file moves last, so that `--resume` still takes it after a kill in between.
        known = {header.path: header for header in history}
        headers = {path: Header.read(path) for path in folder.files() if path not in known} | known
        is_here = any(start and header.stamp == start.stamp for header in history)
        for path, header in headers.items():
            is_abandoned = path.name in folder.abandoned
            if start and header and not is_abandoned and self._keeps(header, start, is_here):
                self.own[folder.name(path)] = header.stamp
            elif header or not peek(str(path)):  # damaged files move, and exported weights stay
                self._to_earlier[path] = folder.relocated(path, self._earlier_dir)
        with suppress(ConfigError):  # all are damaged
            self._previous_target = folder.newest(tell=lambda message: None)
        if start:
            self._fork_stamp = start.stamp if self._to_earlier else None
            self._plan_return(start)
        elif not self.start.path and self._has_config_of(self._previous_target):
            self.resume_target, self.may_be_accident = self._previous_target, True

    def _plan_return(self, start: Header) -> None:
        """If `start` is in `earlier/N/`, bring it back with its past. It moves last."""
        folder = self.folder
        for earlier in {*folder.earlier()} & {*(folder.within(start.path) or Path()).parents}:
            headers = filter(None, map(Header.read, folder.files(earlier)))
            for header in sorted(headers, key=lambda header: header.stamp == start.stamp):
                target = folder.relocated(header.path, Path(), earlier)
                is_free = target in self._to_earlier or not target.exists()
                if is_free and self._keeps(header, start, same_folder=True):
                    self._from_earlier[header.path] = target
                    self.own[folder.name(target)] = header.stamp

    def _keeps(self, header: Header, start: Header, same_folder: bool) -> bool:
        """Keep the run's past, except names that it will reach again after a larger batch size."""
        by_iteration = any(not hook.by_epoch for hook in self.hooks)
        is_ahead = by_iteration and header.meta['iter'] > self.runner.iter
        is_in_the_way = is_ahead and not header.path.name.startswith('best_')
        return start.follows(header, same_folder) and not is_in_the_way

    def _has_config_of(self, path: str | None) -> bool:
        saved, weights = Header.read(Path(path)) if path else None, self.start.weights
        return (
            saved is not None
            and randomness(self.runner).get('seed') in (None, saved.meta.get('seed'))
            and saved.identity.get('weights', weights) == weights
            and not config_changes(saved.meta.get('cfg', ''), self.runner.cfg.pretty_text)
        )

    def _refuse_if_finished(self, changes: list[str]) -> None:
        runner = self.runner
        done, length, unit = runner.iter, runner.max_iters, 'iters'
        if self.run.has_epochs:
            done, length, unit = runner.epoch, runner.max_epochs, 'epochs'
        if done >= length:
            advice = (
                f'This would train nothing: {self.start.path} has done {done} {unit}, and '
                f'max_{unit} is {length}. To train longer, raise that. To start afresh, choose '
                'another work dir, or start once without --resume, auto_resume and branch_from: '
                'the checkpoints here then move to earlier/.'
            )
            raise ConfigError('\n  '.join([advice, *changes]))

    def _set_identity(self, saved: dict[str, Any], is_from_here: bool) -> None:
        """A resume from this work dir keeps the run's id. A resume from elsewhere is a branch."""
        path, weights = self.start.path, self._to_earlier.after(self.start.weights)
        if path and not is_from_here and not (self.start.is_newest and self.owns(path)):
            parent = self.folder.path(self.folder.name(path))
            saved = dict(origin=dict(path=parent, id=saved.get('id'), iteration=self.runner.iter))
        fresh: dict[str, Any] = dict(id=uuid.uuid4().hex[:12], serial=0, origin=None)
        self.identity = fresh | dict(weights=weights) | saved
        self.identity['work_dir'] = str(self.folder.work_dir.resolve())
        origin, asked = (self.identity['origin'] or {}).get('path'), self.request.branch_from
        if asked and self.start.is_newest and origin not in (asked, os.path.abspath(asked)):
            warn(
                f'This work dir holds a run that was not branched from {asked}, and that run '
                'resumes. For a new branch, choose another work dir.'
            )

    def before_train(self) -> None:
        with ranks.stopping_together():
            if is_main_process():
                for hook in (hook for hook in self.hooks if not stores.is_local(hook)):
                    self._check_store(hook)
                self._move_files()
        decided = self.resume_target, self.may_be_accident
        self.resume_target, self.may_be_accident = ranks.from_main(decided)

    def _check_store(self, hook: CheckpointHook) -> None:
        """A remote store cannot move files, so all of its checkpoints must be this run's past."""
        resume = self.run.resume
        past = resume.record.get('identity', {}).get('past', ()) if resume else ()
        reuses_names = resume and resume.is_renumbered and not hook.by_epoch
        for path in stores.checkpoints(hook, self.folder.pointer()):
            if reuses_names or not (self.start.is_newest or path in (self.start.path, *past)):
                raise ConfigError(
                    f'This run could overwrite {path}, and that store cannot move files aside. '
                    'Choose another out_dir, or resume its newest file with the same batch size.'
                )
            self.own[path] = ''
        stores.require_writable(hook)

    def _move_files(self) -> None:
        """After a kill at any point, `--resume` takes the previous target or this run's start."""
        previous, advice = self._to_earlier.after(self._previous_target), ''
        if self.may_be_accident or previous != self._previous_target:
            advice = f' To go back: --resume {previous}'
        if self.may_be_accident:
            advice += " (or plain --resume, until this run's first regular checkpoint)"
        meanwhile = self._to_earlier.after(self.resume_target)
        self.resume_target = self._from_earlier.after(meanwhile)
        self.folder.point_to(meanwhile)
        self._to_earlier.run_and_warn(advice)
        self._from_earlier.run()
        self.folder.point_to(self.resume_target)

    def make_room(self, path: str, is_numbered: bool) -> None:
        """Move aside the file that a save would overwrite, unless this run may replace it."""
        if not (is_main_process() and os.path.exists(path) and self.folder.within(path)):
            return
        file, header = Path(path), Header.read(Path(path)) if is_numbered else None
        is_other_iteration = header and header.meta['iter'] != self.run.progress.iteration
        is_fork = header and header.stamp == self._fork_stamp  # `save_best` may save it again
        if is_other_iteration or is_fork or not self.owns(path):
            target = self.folder.relocated(file, self._earlier_dir)
            if target.exists():
                target = self.folder.relocated(file, self.folder.next_earlier())
            if self.folder.pointer() == os.path.abspath(path):  # the save may be cut short
                self.folder.point_to(target)
            self._to_earlier.pop(file, None)  # a hook may save before `before_train` moves files
            Moves({file: target}).run_and_warn()

    def stamp(self, record: dict[str, Any], deleted: list[str]) -> None:
        """Give a new checkpoint its identity, with the files that will be left as its past."""
        if self.identity:
            self.identity.update(serial=self.identity['serial'] + 1, stamp=uuid.uuid4().hex[:12])
            gone = {*map(self.folder.name, deleted)}
            past = {name: stamp for name, stamp in self.own.items() if name not in gone}
            record['identity'] = self.identity | dict(past=past)

    def advance(self, path: str, is_regular: bool) -> None:
        """Have `--resume` take this new checkpoint, unless the start may still be an accident."""
        self.may_be_accident &= not is_regular
        if is_main_process() and not self.may_be_accident:
            self.folder.point_to(path)

    def add(self, path: str, stamp: str | None = None) -> None:
        """Count a file as this run's. By default it has the stamp of the latest save."""
        if self.identity and (self.folder.within(path) or self.owns(path)):
            self.own[self.folder.name(path)] = stamp or self.identity.get('stamp', '')
