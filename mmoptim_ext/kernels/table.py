"""The table of tensors: rows sorted into batches, each of which one back end takes at once.

Flat weights and gradients would need no table. But that takes over the model's memory: `.to()`,
`zero_grad` and DDP's buckets would undo it, and no tensor could go without a gradient.
"""

import copy
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain, compress, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import layouts
from .scratch import Scratch

Group = dict[str, Any]
#: Some of 'weight', 'grad', 'remainder', and the moments 'first', 'second' and 'third'.
Columns = dict[str, list[Tensor]]
MOMENTS = 'first', 'second', 'third'
#: Fills a place in a column that its row does not use.
ABSENT = torch.empty(0, device='cpu')


class Kind(NamedTuple):
    """What the rows of a batch share.

    Attributes:
        route: 'triton', 'fused' for torch's fused kernels, or 'plain' for its public operations.
        widens: The arithmetic is float32, and the weights are not.
        holders: The process groups over which the tensors are split, if that matters to the job.
    """

    route: str
    device: torch.device
    dtype: torch.dtype
    columns: tuple[str, ...]
    widens: bool
    holders: tuple


#: The kind of a row's batch, and the label of its run in that.
Place = tuple[Kind, Hashable]


class Batch:
    """Rows of one kind. Only the copies that `filled` makes hold tensors, so none is kept alive.

    Attributes:
        rows: Their indices in the table.
        runs: Slices of the rows that the job has given one label.
        owners: Each row's group.
        counts: Each row's number of steps, and `steps` has a view of each.
        has_odd_strides: Alike tensors differ in the stride of a dimension of size 1.
        memo, scratch: What the back end keeps between steps.
    """

    columns: Columns
    counts: Tensor | None = None
    steps: Sequence[Tensor] = ()

    def __init__(self, kind: Kind, runs: list[list[int]], table: Columns, owners: list[int]):
        self.kind, self.rows, self.runs = kind, [*chain(*runs)], list[slice]()
        for run in runs:
            start = self.runs[-1].stop if self.runs else 0
            self.runs.append(slice(start, start + len(run)))
        self.owners = [owners[row] for row in self.rows]
        self.sizes = [table[kind.columns[0]][row].numel() for row in self.rows]
        self.memo: dict[Any, Any] = {}
        self.scratch: dict[str, Scratch] = defaultdict(Scratch)
        self.has_odd_strides = kind.route == 'fused' and any(
            len({table[name][row].stride() for name in kind.columns}) > 1 for row in self.rows
        )
        self._is_whole = self.rows == [*range(len(owners))]

    def filled(self, table: Columns) -> 'Batch':
        batch = copy.copy(self)
        batch.columns = {
            name: table[name] if self._is_whole else [*map(table[name].__getitem__, self.rows)]
            for name in self.kind.columns
        }
        return batch

    def part(self, rows: slice) -> Columns:
        return {name: column[rows] for name, column in self.columns.items()}

    def chunks(self, limit: int, alone: float = math.inf) -> list[slice]:
        """Cut the runs into slices of up to `limit` elements, and of one row from `alone` on."""
        if (limit, alone) not in self.memo:
            self.memo[limit, alone] = [*self._cut(limit, alone)]
        return self.memo[limit, alone]

    def _cut(self, limit: int, alone: float) -> Iterator[slice]:
        for run in self.runs:
            start, total = run.start, 0
            for row in range(run.start, run.stop):
                if row > start and (total + self.sizes[row] > limit or self.sizes[row] >= alone):
                    yield slice(start, row)
                    start, total = row, 0
                total += self.sizes[row]
            yield slice(start, run.stop)

    def pool_counts(self, states: list[dict]) -> None:
        """Make the step counts views of one tensor, so that one addition advances all."""
        counts = [states[row].get('step', 0) for row in self.rows]
        counts = [torch.as_tensor(count, dtype=torch.float32) for count in counts]
        # torch's plain step reads the counts on the host. A copy to there must be waited for.
        is_read = self.kind.route == 'plain' and any(self.sizes)
        device = torch.device('cpu') if is_read else self.kind.device
        self.counts = torch.stack([c.to(device, non_blocking=device.type != 'cpu') for c in counts])
        self.steps = self.counts.unbind()
        for row, step in zip(self.rows, self.steps):
            states[row]['step'] = step


class Table:
    """Remembers a sorting, which costs as much as a step, for as long as it holds."""

    def __init__(self) -> None:
        self.key: Any = None
        self.has_remainders, self._present = False, list[bool]()
        self._batches: list[Batch] = []
        self._same_layouts: Callable[..., bool] = lambda *_: False
        self._scope: Any = None
        self._known: dict[int, tuple[Callable[..., bool], Place]] = {}

    def __reduce__(self) -> tuple[type, tuple]:
        return Table, ()  # a copy sorts its own tensors

    def reuse(self, columns: Columns, key: Any) -> list[Batch] | None:
        """Return the batches, or None if the key or the layout of any tensor has changed."""
        tensors, present = _listed(columns)
        if (key, present) != (self.key, self._present) or not self._same_layouts(*tensors):
            return None
        return [batch.filled(columns) for batch in self._batches]

    def recall(self, scope: Any, params: list[Tensor], columns: Columns) -> list[Place | None]:
        """Return the places that still hold, which spares most work when gradients come and go."""
        if scope != self._scope:
            self._scope, self._known = scope, {}
        rows = zip(map(self._known.get, map(id, params)), zip(*columns.values()))
        return [known[1] if known and known[0](*row) else None for known, row in rows]

    def remember(self, param: Tensor, row: Sequence[Tensor], place: Place) -> Place:
        self._known[id(param)] = layouts.snapshot(row), place
        return place

    def sort(
        self,
        columns: Columns,
        places: Sequence[Place],
        owners: list[int] | None = None,
        counted: list[dict] | None = None,
    ) -> list[Batch]:
        """Sort the rows by their `places`. The caller then sets `key`.

        `counted` has the optimizer's state for each row, if that counts steps.
        """
        owners = owners or [0] * len(places)
        kinds: dict[Kind, dict] = defaultdict(lambda: defaultdict(list))
        for row, (kind, label) in enumerate(places):
            # torch 2.1's CUDA kernels mishandle a list in which an empty tensor follows others.
            kinds[kind][label, columns[kind.columns[0]][row].numel() == 0].append(row)
        tensors, self._present = _listed(columns)
        self.key, self._same_layouts = None, layouts.snapshot(tensors)
        self._batches = [Batch(k, [*runs.values()], columns, owners) for k, runs in kinds.items()]
        # The plain route waits for the device, so it comes after the launches of the others.
        self._batches.sort(key=lambda batch: batch.kind.route == 'plain' and not batch.kind.holders)
        for batch in self._batches if counted else ():
            batch.pool_counts(counted)  # type: ignore[arg-type]
        return [batch.filled(columns) for batch in self._batches]


def _listed(columns: Columns) -> tuple[list[Tensor], list[bool]]:
    """Return all tensors, and which rows have a remainder. A snapshot takes no tensor twice."""
    remainders = columns.get('remainder', [])
    present = [*map(operator.is_not, remainders, repeat(ABSENT))]
    others = (column for column in columns.values() if column is not remainders)
    return [*chain(*others, compress(remainders, present))], present


def with_gradients(params: list[Tensor]) -> tuple[list[Tensor], list[Tensor], list[bool]]:
    """Return the tensors that have a gradient, those gradients, and which tensors they are."""
    grads = [*map(operator.attrgetter('grad'), params)]
    is_live = [*map(operator.is_not, grads, repeat(None))]
    return [*compress(params, is_live)], [*compress(grads, is_live)], is_live


def unpool_counts(saved_states: dict) -> None:
    """Give each saved step count its own memory: some file formats refuse views of one tensor."""
    for index, state in saved_states.items():
        if isinstance(state, dict) and torch.is_tensor(state.get('step')):
            saved_states[index] = state | {'step': state['step'].to('cpu', copy=True)}
