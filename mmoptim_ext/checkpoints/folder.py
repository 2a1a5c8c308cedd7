"""The checkpoints of a work dir, and which of them is furthest on. No clock decides that."""

import contextlib
import json
import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..checks import ConfigError
from ..logs import warn
from .files import EXTRA_TEMPLATE, step_of, write_atomically
from .unpickling import DamagedCheckpoint, peek, verify
from .version import read_run


class Milestone(NamedTuple):
    """How far a run had come. Tuples of this kind compare by progress, across batch sizes too."""

    epoch: float = -1
    is_mid_epoch: bool = False
    iteration: int = -1


@dataclass
class Header:
    """What a checkpoint says of itself. Before format 3 its `identity` is empty."""

    path: Path
    milestone: Milestone
    identity: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> 'Header':
        checkpoint = peek(str(path)) or {}
        meta, record = checkpoint.get('meta', {}), read_run(checkpoint)
        mid_epoch = is_mid_epoch(checkpoint, record)
        milestone = Milestone(meta.get('epoch', -1), mid_epoch, meta.get('iter', -1))
        return cls(path, milestone, record.get('identity', {}))


def is_mid_epoch(checkpoint: dict[str, Any], record: dict[str, Any]) -> bool:
    """With no record, go by the log's epoch: at an epoch's end it has not moved on yet."""
    logged = checkpoint.get('message_hub', {}).get('runtime_info', {}).get('epoch')
    return record.get('mid_epoch', logged == checkpoint.get('meta', {}).get('epoch'))


class Folder:
    """A work dir. The last two arguments are CheckpointHook's, as the config gives them.

    Beside MMEngine's pointer `last_checkpoint`, it holds `.run.json`. That has the `id` of the run
    that last started here, and the names of the files that a rollback has `abandoned`.
    """

    def __init__(
        self, work_dir: str, out_dir: str | None = None, filename_tmpl: str | None = None
    ) -> None:
        self.work_dir = Path(work_dir).absolute()
        self.dirs = [self.work_dir]
        if out_dir and Path(out_dir).absolute() != self.work_dir:
            self.dirs.append(Path(out_dir, self.work_dir.name).absolute())
        own = [filename_tmpl] if filename_tmpl else ['epoch_{}.pth', 'iter_{}.pth']
        self.templates = [EXTRA_TEMPLATE, *own]

    def _read(self, name: str) -> str:
        with contextlib.suppress(FileNotFoundError):
            return (self.work_dir / name).read_text(errors='replace').strip()
        return ''

    def notes(self) -> dict[str, Any]:
        return dict(id=None, abandoned=[]) | json.loads(self._read('.run.json') or '{}')

    def note(self, **changes: Any) -> None:
        text = json.dumps(self.notes() | changes)
        write_atomically(self.work_dir / '.run.json', lambda file: file.write(text.encode()))

    def point_to(self, path: str) -> None:
        pointer = self.work_dir / 'last_checkpoint'
        write_atomically(pointer, lambda file: file.write(os.fsencode(path)))

    def holds(self, path: str | Path) -> bool:
        return Path(path).resolve().parent in [folder.resolve() for folder in self.dirs]

    def series(self) -> list[list[Path]]:
        """Return the files of each folder and each kind of name, highest number first."""
        found, abandoned = [], self.notes()['abandoned']
        for folder in filter(Path.is_dir, self.dirs):
            names = [name for name in os.listdir(folder) if name not in abandoned]
            for template in self.templates:
                pattern = r'\d+'.join(map(re.escape, re.split('{.*?}', template)))
                paths = [folder / name for name in names if re.fullmatch(pattern, name)]
                found.append(sorted(paths, key=step_of, reverse=True))
        return found

    def _pointed(self) -> Path | None:
        """The pointer is absolute, and the folder may have been moved or copied since."""
        pointed = Path(self._read('last_checkpoint'))
        if not pointed.name:
            return None
        is_abandoned = pointed.name in self.notes()['abandoned']
        places = [folder / pointed.name for folder in self.dirs] + [pointed]
        for path in places:
            if path.exists() and not (is_abandoned and self.holds(path)):
                return path
        return None

    def is_foreign(self, header: Header) -> bool:
        """Two work dirs of one name share a folder under `out_dir`. Did the other write this?"""
        identity = header.identity
        is_shared = header.path.parent in self.dirs[1:]
        is_ours = identity.get('id') == self.notes()['id']
        work_dir = str(self.work_dir.resolve())
        return is_shared and not is_ours and identity.get('work_dir', work_dir) != work_dir

    def ranked(self) -> Iterator[Header]:
        """Yield the checkpoints, furthest on first. Only the top of each series is opened."""
        pointed = self._pointed()
        series = [[path for path in paths if path != pointed] for paths in self.series()]
        series += [[pointed]] if pointed else []
        headers: dict[Path, Header] = {}
        while tops := [paths[0] for paths in series if paths]:
            headers |= {path: Header.read(path) for path in tops if path not in headers}
            best = _furthest([headers[path] for path in tops], pointed)
            yield best
            series = [paths[1:] if best.path in paths[:1] else paths for paths in series]

    def newest(self, tell: Callable[[str], None] = warn) -> str | None:
        """Return the sound checkpoint that a resume takes, or None if the run has written none."""
        if '://' in (pointed := self._read('last_checkpoint')):
            return pointed
        obstacle = None
        for header in self.ranked():
            if self.is_foreign(header):
                obstacle = (
                    f'{header.path} belongs to the run in {header.identity["work_dir"]}. Choose '
                    'another out_dir, or a work dir of another name.'
                )
                continue
            try:
                verify(str(header.path))
                return str(header.path)
            except DamagedCheckpoint as error:
                tell(f'{error} It is passed over.')
                obstacle = (
                    f'Every checkpoint in {self.work_dir} is damaged. To start again, delete them.'
                )
        if obstacle:
            raise ConfigError(obstacle)
        return None


def _furthest(headers: list[Header], pointed: Path | None) -> Header:
    """Within a run the highest serial number wins. Among runs, the one that has come furthest."""

    def is_outdated(header: Header) -> bool:
        own = header.identity
        if not own:  # among files with no identity, only the pointer knows of a rollback
            return any(h.path == pointed != header.path and not h.identity for h in headers)
        rivals = [h.identity for h in headers if h.identity.get('id') == own['id']]
        return any(rival['serial'] > own['serial'] for rival in rivals)

    def rank(header: Header) -> tuple:
        # A file that does not open may be the newest. It is tried, so that damage is reported.
        milestone = Milestone(math.inf) if header.milestone.iteration < 0 else header.milestone
        return milestone, header.path == pointed, step_of(header.path)

    return max((header for header in headers if not is_outdated(header)), key=rank)
