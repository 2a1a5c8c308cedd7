"""The iteration loop's batches: one pass after another, without end."""

from typing import Any

from torch.utils.data import DataLoader

from ...compat.data import LoopBatches
from . import random_state
from .passes import Pass, Passes, set_epoch

_SKIPPED = object()


class EndlessBatches(LoopBatches):
    """Takes the place of MMEngine's iterator from the moment that the loop is built.

    Args:
        loader: The loop's.
        opens_pass: Open the first pass at once, as MMEngine does. A resume opens its own.

    Attributes:
        first: The first pass, from which a replay starts.
        planned: Saved passes to open again, by their number.
        given: Real batches that the loop has had.
        to_skip: A resumed loop reads this many batches only to drop them. It gets placeholders.
    """

    def __init__(self, loader: DataLoader, opens_pass: bool) -> None:
        self.passes = Passes(loader)
        self.planned: dict[int, Pass] = {}
        self.given = self.to_skip = 0
        self.passes.is_expected = opens_pass
        super().__init__(loader, opens_pass)
        self.passes.is_expected = False
        self.first, self._opened = self.passes.current, self.batches

    def is_followed(self) -> bool:
        """False if a hook has put another pass in the place of ours."""
        return self.batches is self._opened

    def restart(self, pass_count: int) -> None:
        """Drop the open pass, and with it its workers."""
        self.batches = self._opened = None
        self.pass_count = pass_count
        if pass_count:
            set_epoch(self.passes.loader, pass_count)

    def close(self) -> None:
        """Ending the workers now is quick. The garbage collector takes seconds for each."""
        self.batches = self._opened = self.passes.upcoming = None
        self.passes.detach()

    def real(self, batch: Any) -> Any:
        """Return a batch to train on. A loop that does not skip has wrongly got a placeholder."""
        if batch is not _SKIPPED:
            return batch
        self.to_skip = 0
        return next(self)

    def __next__(self) -> Any:
        if self.to_skip:
            self.to_skip -= 1
            return _SKIPPED
        batch = self._load()
        self.given += 1
        return batch

    def _load(self) -> Any:
        if self.batches is None:
            self._open()
        if self.passes.current is self.first and not self.first.batches:
            self._before_first_read()
        try:
            return next(self.batches)
        except StopIteration:
            self.pass_count += 1
            set_epoch(self.passes.loader, self.pass_count)
            self._open()
            return next(self.batches)

    def _open(self) -> None:
        passes = self.passes
        passes.is_expected = True
        passes.upcoming = self.planned.pop(self.pass_count, passes.upcoming)
        self.batches = self._opened = iter(passes.loader)
        if not self.pass_count:
            self.first = passes.current

    def _before_first_read(self) -> None:
        first = self.first
        if first.first_read is None:
            first.first_read = first.drawn, random_state.capture(device=False)
        else:  # this is a replay
            random_state.restore(first.first_read[1])

    def skip_iter(self, count: int) -> None:
        """onedl-mmengine skips through this on a resume, when the place has been found."""
        self.to_skip = 0
