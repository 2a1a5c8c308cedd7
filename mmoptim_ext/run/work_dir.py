"""Keeps a work dir one line of history: what is not this run's past moves to `earlier/N/`."""

import itertools
import os
import shutil
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import CheckpointHook

from ..checkpoints import stores
from ..checkpoints.claim import claim
from ..checkpoints.files import in_units, size_of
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


class WorkDir(RunPart):
    """Rank 0 plans in `attach`, and moves files in `before_train`, when most refusals are over.

    Attributes:
        past: The stamps of this run's files, by name. It replaces or deletes no others.
        aside: The `earlier/N` of this start.
        leaving: Where each file goes that is not this run's past. The newest is the last.
        returning: The same for its past, if it resumes a file in `earlier/N/`.
        resumes: The file that `--resume` takes until this run has saved one.
        is_slip: This may be a forgotten `--resume`: a fresh start with an unchanged config, and
            with no regular checkpoint yet. `resumes` is then the earlier run's file.
    """

    def __init__(self, request: Request, start: Start, folder: Folder) -> None:
        self.request, self.start, self.folder = request, start, folder
        self.identity: dict[str, Any] = {}
        self.past: dict[str, str] = {}
        self.leaving: dict[Path, Path] = {}
        self.returning: dict[Path, Path] = {}
        self.resumes, self.is_slip = start.path, False
        self.tip: str | None = None  # what `--resume` took before this start
        self.shared: str | None = None  # the stamp of the file at which a rollback has forked

    def attach(self, stack: ExitStack) -> None:
        self.hooks, hub = checkpoint_hooks(self.runner), self.runner.message_hub
        with ranks.stopping_together():
            if is_main_process():
                for root in self.folder.roots:
                    stack.enter_context(claim(root))
                self._plan()
        if steps := hub.get_info('keep_ckpt_ids'):  # `max_keep_ckpts` deletes by these numbers
            hub.update_info('keep_ckpt_ids', ranks.from_main([*filter(self._has_step, steps)]))

    def _has_step(self, step: int) -> bool:
        names = (hook.filename_tmpl.format(step) for hook in self.hooks)
        return any(map(self.owns, map(os.path.join, self.folder.dirs, names)))

    def owns(self, path: str | Path) -> bool:
        if '://' in (name := self.folder.name(path)):  # no other run is let into a store
            return name.startswith(tuple(f'{place}/' for place in self.folder.dirs))
        return name in self.past

    def _plan(self) -> None:
        folder, path, resume = self.folder, self.start.path, self.run.resume
        start, tip = Header.read(Path(path)) if path else None, folder.plain_tip()
        self.aside = self._free_place()
        if start and tip and start.stamp == tip.stamp and not (resume and resume.is_refitted):
            past = tip.identity['past'] | {folder.name(tip.path): tip.stamp}
            self.past = {name: past[name] for name in past if os.path.exists(folder.path(name))}
            self.resumes = str(tip.path)
        elif start is None and self.start.is_newest:  # only its store or its strategy can open it
            self.past = dict.fromkeys(map(folder.name, folder.files()), '')
        else:
            self._divide_files(start)
        is_own = bool(start and (folder.within(start.path) or self.past))
        if resume and path and (resume.changes or not (is_own or self.start.is_newest)):
            self._refuse_if_finished(resume.changes)
        saved = start.identity if start else resume.record.get('identity', {}) if resume else {}
        self._identify(saved, is_own)

    def _divide_files(self, start: Header | None) -> None:
        folder, history = self.folder, self.folder.history()
        if history:
            folder.require_own(history[-1])
        known = {header.path: header for header in history}
        headers = {path: Header.read(path) for path in folder.files() if path not in known} | known
        is_beside = any(start and header.stamp == start.stamp for header in history)
        for path, header in headers.items():
            counts = path.name not in folder.abandoned
            if start and header and counts and self._stays(header, start, is_beside):
                self.past[folder.name(path)] = header.stamp
            elif header or not peek(str(path)):  # exported weights are left alone
                self.leaving[path] = self._rerooted(path, self.aside)
        with suppress(ConfigError):  # all are damaged
            self.tip = folder.newest(tell=lambda message: None)
        if start:
            self.shared = start.stamp if self.leaving else None
            self._find_past_in_earlier(start)
        elif self.tip and not self.start.path and self._is_unchanged(Path(self.tip)):
            self.resumes, self.is_slip = self.tip, True

    def _find_past_in_earlier(self, start: Header) -> None:
        folder = self.folder
        for under in {*folder.earlier()} & {*(folder.within(start.path) or Path()).parents}:
            headers = filter(None, map(Header.read, folder.files(under)))
            for header in sorted(headers, key=lambda header: header.stamp == start.stamp):
                home = self._rerooted(header.path, Path(), under)
                if self._stays(header, start, True) and (home in self.leaving or not home.exists()):
                    self.returning[header.path], self.past[folder.name(home)] = home, header.stamp

    def _stays(self, header: Header, start: Header, is_beside: bool) -> bool:
        """A larger batch lowers the count of iterations, so the run would reuse some names."""
        by_iteration = any(not hook.by_epoch for hook in self.hooks)
        is_ahead = by_iteration and header.meta['iter'] > self.runner.iter
        is_in_the_way = is_ahead and not header.path.name.startswith('best_')
        return start.follows(header, is_beside) and not is_in_the_way

    def _free_place(self) -> Path:
        taken, places = self.folder.earlier(), (Path('earlier', str(n)) for n in itertools.count(1))
        return next(place for place in places if place not in taken)

    def _rerooted(self, path: Path, new: Path, old: Path = Path()) -> Path:
        """Return where a file lies once it has moved from `old` to `new` within its root."""
        relative = self.folder.within(path) or path
        return path.parents[len(relative.parts) - 1] / new / relative.relative_to(old)

    def _is_unchanged(self, path: Path) -> bool:
        tip, weights = Header.read(path), self.start.weights
        return (
            tip is not None
            and randomness(self.runner).get('seed') in (None, tip.meta.get('seed'))
            and tip.identity.get('weights', weights) == weights
            and not config_changes(tip.meta.get('cfg', ''), self.runner.cfg.pretty_text)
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

    def _identify(self, saved: dict[str, Any], is_own: bool) -> None:
        """A resume of the work dir's own file keeps its id. Any other is a branch."""
        path, weights = self.start.path, _after(self.leaving, self.start.weights)
        if path and not is_own and not (self.start.is_newest and self.owns(path)):
            where = self.folder.path(self.folder.name(path))
            saved = dict(origin=dict(path=where, id=saved.get('id'), iteration=self.runner.iter))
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
                self._take_over()
        self.resumes, self.is_slip = ranks.from_main((self.resumes, self.is_slip))

    def _check_store(self, hook: CheckpointHook) -> None:
        """A remote store cannot move files, so a run must follow all that it holds."""
        resume = self.run.resume
        saved = resume.record.get('identity', {}).get('past', ()) if resume else ()
        is_renumbered = resume and resume.is_refitted and not hook.by_epoch
        for path in stores.checkpoints(hook, self.folder.pointer()):
            if is_renumbered or not (self.start.is_newest or path in (self.start.path, *saved)):
                raise ConfigError(
                    f'This run could overwrite {path}, and that store cannot move files aside. '
                    'Choose another out_dir, or resume its newest file with the same batch size.'
                )
            self.past[path] = ''
        stores.require_writable(hook)

    def _take_over(self) -> None:
        """After a kill at any point, `--resume` takes the old newest file or this run's start."""
        tip = _after(self.leaving, self.tip)
        advice = f' To go back: --resume {tip}' if tip != self.tip else ''
        if self.is_slip:
            advice += " (or plain --resume, until this run's first regular checkpoint)"
        start = _after(self.leaving, self.resumes)
        self.resumes = _after(self.returning, start)
        self.folder.point_to(start)
        self._set_aside(self.leaving, advice)
        _move(self.returning)
        self.folder.point_to(self.resumes)

    def _set_aside(self, moves: dict[Path, Path], advice: str = '') -> None:
        if moves:
            names, size = some([path.name for path in moves]), in_units(size_of(moves))
            places = ' and '.join(sorted({str(path.parent) for path in moves.values()}))
            _move(moves)
            warn(f'Moved {names} ({size}) to {places}.{advice}')

    def make_room(self, path: str, is_numbered: bool) -> None:
        """Move aside what a save would overwrite, unless it is this run's to replace."""
        if not (is_main_process() and os.path.exists(path) and self.folder.within(path)):
            return
        file, header = Path(path), Header.read(Path(path)) if is_numbered else None
        is_older = header and header.meta['iter'] != self.run.progress.iteration
        is_shared = header and header.stamp == self.shared  # `save_best` may save it again
        if is_older or is_shared or not self.owns(path):
            target = self._rerooted(file, self.aside)
            if target.exists():
                target = self._rerooted(file, self._free_place())
            if self.folder.pointer() == os.path.abspath(path):  # the save may be cut short
                self.folder.point_to(target)
            self.leaving.pop(file, None)  # a hook may save before the run has taken over
            self._set_aside({file: target})

    def stamp(self, record: dict[str, Any], deleted: list[str]) -> None:
        if self.identity:  # only rank 0 has one
            self.identity.update(serial=self.identity['serial'] + 1, stamp=uuid.uuid4().hex[:12])
            gone = {*map(self.folder.name, deleted)}
            past = {name: stamp for name, stamp in self.past.items() if name not in gone}
            record['identity'] = self.identity | dict(past=past)

    def advance(self, path: str, is_regular: bool) -> None:
        """Have `--resume` take this new checkpoint, unless the start may still be a slip."""
        self.is_slip &= not is_regular
        if is_main_process() and not self.is_slip:
            self.folder.point_to(path)

    def add(self, path: str, stamp: str | None = None) -> None:
        """Count a file as this run's. By default it has the stamp of the latest save."""
        if self.identity and (self.folder.within(path) or self.owns(path)):
            self.past[self.folder.name(path)] = stamp or self.identity.get('stamp', '')


def _after(moves: dict[Path, Path], path: str | None) -> str | None:
    """Return where a file is after these moves."""
    new = (new for old, new in moves.items() if path and old.resolve() == Path(path).resolve())
    return next(map(str, new), path)


def _move(moves: dict[Path, Path]) -> None:
    for source, target in moves.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source, target)
        with suppress(OSError):  # the folder is not empty
            os.removedirs(source.parent)
