"""The checkpoints of a work dir. Names say which files count, and contents give their order."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..checks import ConfigError
from ..logs import warn
from .files import EXTRA_TEMPLATE, fits, write_atomically
from .unpickling import DamagedCheckpoint, peek, verify
from .version import has_optimizer, read_run


@dataclass
class Header:
    """The fields of a checkpoint that give its position in a history.

    Attributes:
        progress: Epochs done, whether another has begun, and iterations done.
        identity: Empty before format 3. Its `past`, from format 4 on, has the stamps of the files
            that the run had saved before, by name.
        stamp: Tells this save from any other. A copy of the file has the same.
    """

    path: Path
    meta: dict[str, Any]
    progress: tuple[int, bool, int]
    identity: dict[str, Any]
    stamp: str

    @classmethod
    def read(cls, path: Path) -> 'Header | None':
        """Return None if the file does not open, or is not a runner's checkpoint."""
        shards = sorted(path.rglob('*.pt*')) if path.is_dir() else [path]
        for checkpoint in filter(None, map(peek, map(str, shards))):
            if 'message_hub' in checkpoint and 'iter' in (meta := checkpoint.get('meta', {})):
                record = read_run(checkpoint)
                progress = meta.get('epoch', 0), is_mid_epoch(checkpoint, record), meta['iter']
                identity = record.get('identity', {})
                marks = progress, meta.get('time'), identity.get('id'), has_optimizer(checkpoint)
                return cls(path, meta, progress, identity, identity.get('stamp', repr(marks)))
        return None

    def follows(self, other: 'Header', same_folder: bool) -> bool:
        """Is `other` this file or its past? For a stock file, any earlier one in its folder is."""
        own, theirs = self.identity, other.identity
        if 'past' in own:
            return other.stamp in (self.stamp, *own['past'].values())
        if own and theirs:
            is_older = 'past' not in theirs and theirs['serial'] <= own['serial']
            return is_older and theirs['id'] == own['id']
        return same_folder and other.progress <= self.progress


def is_mid_epoch(checkpoint: dict[str, Any], record: dict[str, Any]) -> bool:
    """In a stock file from the end of an epoch, the logged epoch is one behind the saved one."""
    logged = checkpoint.get('message_hub', {}).get('runtime_info', {}).get('epoch')
    return record.get('mid_epoch', logged == checkpoint.get('meta', {}).get('epoch'))


class Folder:
    """A work dir, and its folders under `out_dir`. The latest start leaves notes in `.run.json`.

    Args:
        series: `out_dir` and `filename_tmpl` of each CheckpointHook. By default those in the notes.

    Attributes:
        dirs: Where each series lies. Those that are local, and the work dir, are the `roots`.
        start: A file elsewhere, which is resumed until the latest start has saved one of its own.
            It is None if the notes are lost.
        abandoned: The files that a rollback under release 0.3 has left here.
    """

    def __init__(self, work_dir: str | Path, series: Iterable[tuple[Any, Any]] = ()) -> None:
        self.work_dir = Path(os.path.abspath(work_dir))
        noted, self.abandoned = [], []
        self.start: str | None = None
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError, AttributeError):
            notes = json.loads((self.work_dir / '.run.json').read_bytes())
            self.start, self.abandoned = str(notes.get('start', '')), [*notes.get('abandoned', ())]
            noted = [(out and self.path(out), str(name)) for out, name in notes.get('series', ())]
        self.series = list(series) or noted
        self.dirs = [self._dir_under(str(out or self.work_dir)) for out, _ in self.series]
        local = [*(Path(path) for path in self.dirs if '://' not in path), self.work_dir]
        self.roots = list({root.resolve(): root for root in local}.values())
        given = (template for _, template in (*self.series, *noted) if template)
        self.templates = {EXTRA_TEMPLATE, 'epoch_{}.pth', 'iter_{}.pth', *given}

    def _dir_under(self, out_dir: str) -> str:
        if out_dir == str(self.work_dir):
            return out_dir
        parent = out_dir if '://' in out_dir else os.path.abspath(out_dir)
        return os.path.join(parent, self.work_dir.name)

    def name(self, path: str | Path) -> str:
        """Return a path relative to the work dir, if it is inside. `path` is the inverse."""
        whole = str(path) if '://' in str(path) else os.path.abspath(path)
        return whole.removeprefix(f'{self.work_dir}{os.sep}')

    def path(self, name: str) -> str:
        return name if '://' in name else os.path.join(self.work_dir, name)

    def within(self, path: str | Path) -> Path | None:
        """Return a path relative to the nearest root, or None if it is outside all roots."""
        file, roots = Path(os.path.abspath(path)), [root.resolve() for root in self.roots]
        return next((file.relative_to(up) for up in file.parents if up.resolve() in roots), None)

    def relocated(self, path: Path, new: Path, old: Path = Path()) -> Path:
        """Return a file's path after a move from the subfolder `old` of its root to `new`."""
        relative = self.within(path) or path
        return path.parents[len(relative.parts) - 1] / new / relative.relative_to(old)

    def point_to(self, path: str | Path | None) -> None:
        """Record what `--resume` takes, in our notes and in MMEngine's `last_checkpoint`."""
        series = [(out and self.name(out), template) for out, template in self.series]
        self.start = self.name(path) if path and Path(path) not in self.files(best=False) else ''
        notes = json.dumps(dict(series=series, start=self.start)).encode()
        write_atomically(self.work_dir / '.run.json', lambda file: file.write(notes))
        pointer = self.work_dir / 'last_checkpoint'
        if path is None:
            pointer.unlink(missing_ok=True)
        else:
            whole = os.fsencode(self.path(self.name(path)))
            write_atomically(pointer, lambda file: file.write(whole))

    def pointer(self) -> str:
        """Return the text of `last_checkpoint`."""
        with contextlib.suppress(FileNotFoundError):
            text = (self.work_dir / 'last_checkpoint').read_text(errors='replace').strip()
            return text.replace('\0', '')
        return ''

    def _pointed(self) -> Path | None:
        """Find the pointer's file here. It is an absolute path, but the folder may have moved."""
        pointer = self.pointer()
        alike = (p for p in self.files(best=False) if pointer.endswith(f'{os.sep}{self.within(p)}'))
        return next(alike, None)

    def files(self, under: str | Path = '', *, best: bool = True) -> list[Path]:
        """Return the files that are named as the run's checkpoints are. Others are the user's."""
        best_ones = [f'best_*_{template.replace("/", "_")}' for template in self.templates if best]
        found = set()
        for root, template in itertools.product(self.roots, [*self.templates, *best_ones]):
            paths = (root / under).glob(re.sub('{.*?}', '*', template))
            found |= {p for p in paths if fits(p.relative_to(root / under).as_posix(), template)}
        return sorted(found)

    def earlier(self) -> list[Path]:
        """Return each `earlier/N` that a root has, relative to the roots."""
        names = {path.name for root in self.roots for path in root.glob('earlier/*')}
        return [Path('earlier', name) for name in sorted(filter(str.isdecimal, names), key=int)]

    def next_earlier(self) -> Path:
        taken, paths = self.earlier(), (Path('earlier', str(n)) for n in itertools.count(1))
        return next(path for path in paths if path not in taken)

    def last_of_single_run(self) -> Header | None:
        """Return the pointer's file if it lists all others as its past. This opens only one."""
        last = Header.read(path) if (path := self._pointed()) else None
        if last is None or 'past' not in last.identity:
            return None
        known = {*last.identity['past'], self.name(last.path)}
        return last if known.issuperset(map(self.name, self.files())) else None

    def history(self) -> list[Header]:
        """Return the checkpoints that can be resumed, oldest first.

        Stock MMEngine and release 0.3 may have left several runs here. The longest comes last.
        """
        paths = (path for path in self.files(best=False) if path.name not in self.abandoned)
        headers, pointed = list(filter(None, map(Header.read, paths))), self._pointed()
        # Among stock files, only the pointer knows of a restart or a rollback.
        for last in [h for h in headers if h.path == pointed and not h.identity]:
            headers = [h for h in headers if h.identity or h.progress <= last.progress]

        def order(header: Header) -> tuple:
            run = header.identity.get('id', '')
            same = (h.progress for h in headers if h.identity.get('id') == run)
            serial = header.identity.get('serial', 0)
            return max(same, default=header.progress), run, serial, header.path == pointed

        return sorted(headers, key=order)

    def require_own(self, header: Header) -> None:
        """Two work dirs of one name share a folder under `out_dir`. Refuse the other's files."""
        writer = Path(header.identity.get('work_dir', self.work_dir))
        if self.work_dir in header.path.parents or writer.resolve() == self.work_dir.resolve():
            return
        is_new = self.start is None and not self.pointer()
        if is_new or (writer / '.run.json').exists():  # or else that work dir was moved here
            raise ConfigError(
                f'{header.path} belongs to the run in {writer}. Choose another out_dir, or a work '
                'dir of another name.'
            )

    def _candidates(self, is_sound: Callable[[Path], bool]) -> Iterator[Path]:
        """Yield what a resume may take, in the order in which it tries them."""
        pointer, pointed, start = self.pointer(), self._pointed(), self.start
        if start is None and Path('earlier') in (self.within(pointer) or Path()).parents:
            start = pointer
        # Stock MMEngine may since have trained here, and then it has moved the pointer.
        if start and os.path.exists(self.path(start)) and (pointer.endswith(start) or not pointed):
            yield Path(self.path(start))
        if last := self.last_of_single_run():
            self.require_own(last)
            yield last.path
        history = self.history()
        for path in sorted({*self.files(best=False)} - {header.path for header in history}):
            is_sound(path)  # one that does not open may be the newest, so report its damage
        for header in reversed(history):
            self.require_own(header)
            yield header.path
        # The pointer may lead to a former out_dir. In a copied work dir it leads to the original,
        # which is not ours to resume.
        notes = (folder / '.run.json' for folder in Path(pointer).parents[:2])
        is_copy = start is not None and any(map(os.path.exists, notes))
        if pointed or (os.path.exists(pointer) and not is_copy):
            yield pointed or Path(pointer)  # perhaps only its strategy can open it

    def newest(self, tell: Callable[[str], None] = warn) -> str | None:
        """Return the sound checkpoint that a resume takes, or None if the run has written none."""
        if '://' in (pointer := self.pointer()):
            return pointer
        damaged = set()

        def is_sound(path: Path) -> bool:
            try:
                verify(str(path))
            except DamagedCheckpoint as error:
                if path not in damaged:
                    tell(f'{error} It is passed over.')
                damaged.add(path)
            return path not in damaged

        found = next(filter(is_sound, self._candidates(is_sound)), None)
        if damaged and not found:
            raise ConfigError(
                f'Every checkpoint in {self.work_dir} is damaged. Start without resuming, or in '
                'another work dir.'
            )
        return str(found) if found else None
