"""The iteration loop's batches: one pass after another, without end."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from ..compat.data import LoopBatches
from . import random_state
from .passes import Pass, Passes, set_epoch


class EndlessBatches(LoopBatches):
    """Takes the place of MMEngine's iterator from the moment that the loop is built.

    Args:
        loader: The loop's.
        opens_pass: Open the first pass at once, as MMEngine does. A resume opens its own.

    Attributes:
        first: The first pass, from which a replay starts.
        planned: Saved passes to open again, by their number.
    """

    def __init__(self, loader: DataLoader, opens_pass: bool) -> None:
        self.passes = Passes(loader)
        self.planned: dict[int, Pass] = {}
        self.ignore(0, lambda: False)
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

    def ignore(self, count: int, is_skipping: Callable[[], bool]) -> None:
        """Give the loop no real batches for the `count` that it skips on a resume."""
        self._to_ignore, self._is_skipping = count, is_skipping

    def __next__(self) -> Any:
        if self._to_ignore and self._is_skipping():
            self._to_ignore -= 1
            return None
        self._to_ignore = 0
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
