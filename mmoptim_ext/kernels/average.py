"""The arithmetic of the EMA."""

from typing import Any

import torch
from torch import Tensor

from . import shards
from .master import HALVES
from .routes import Job, back_end, trial_tensors
from .table import ABSENT, Kind, Table


class Lerp(Job):
    """Moves averages toward weights, or toward the float32 values behind half-precision ones."""

    def __init__(self) -> None:
        self._table = Table()

    @torch.no_grad()
    def __call__(
        self, averages: list[Tensor], weights: list[Tensor], remainders: list, momentum: float
    ) -> None:
        """`remainders` has None for a weight with none, and is empty if no weight has one."""
        columns = {'weight': shards.locals_of(weights, weights), 'first': averages}
        if remainders:
            present = [ABSENT if remainder is None else remainder for remainder in remainders]
            columns['remainder'] = shards.locals_of(present, weights)
        batches = self._table.reuse(columns, ())
        if batches is None:
            rows = [dict(zip(columns, row)) for row in zip(*columns.values())]
            for row in rows:  # a remainder from before the model was cast
                if row.get('remainder', ABSENT).dtype is not HALVES.get(row['weight'].dtype):
                    row.pop('remainder', None)
            places = [
                (self.kind_of(row), (row['first'].device, row['first'].dtype)) for row in rows
            ]
            batches = self._table.sort(columns, places)
            self._table.key = ()
        for batch in batches:
            back_end(batch).average(batch, momentum)

    def trial(self, route: str, kind: Kind, options: Any) -> list[Tensor]:
        job, weights = Lerp(), trial_tensors(kind, 0)
        job.forced = route
        averages = trial_tensors(kind._replace(dtype=torch.float32), 1)
        remainders = [(4000 * w).short() for w in averages] if 'remainder' in kind.columns else []
        job(averages, weights, remainders, 0.25)
        return averages
