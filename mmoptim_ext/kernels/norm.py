"""The norm of all gradients, over all ranks that hold shards of them."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from . import shards
from .routes import Job, back_end, trial_tensors
from .table import Batch, Kind, Place, Table, with_gradients
from .torch_ops import norm_method


class GradientNorm(Job):
    """Call it on every rank, also on one with no gradients.

    Args:
        shard_groups: For FSDP1, the process group over which each parameter is split.
    """

    def __init__(self, shard_groups: Mapping[Tensor, Any]) -> None:
        self.shard_groups, self._table = shard_groups, Table()
        self._always = [(group,) for group in dict.fromkeys(shard_groups.values())]

    @torch.no_grad()
    def __call__(self, params: list[Any], order: float = 2.0) -> Tensor:
        """Return the norm of the gradients that `params` have, without waiting for the device."""
        powers: dict[tuple, list[Tensor]] = {holders: [] for holders in self._always}
        for batch in self._batches(params):
            own = powers.setdefault(batch.kind.holders, [])
            own += [back_end(batch).square_sum(batch)] if order == 2 else _powers(batch, order)
        device = params[0].device if params else 'cpu'
        is_max = order == math.inf

        def total(values: list[Tensor]) -> Tensor:
            values = [value.to(device) for value in values]
            if len(values) < 2:
                return values[0] if values else torch.zeros((), dtype=torch.float32, device=device)
            return torch.stack(values).amax() if is_max else torch.stack(values).sum()

        op = 'MAX' if is_max else 'SUM'
        whole = total([shards.add_up(total(own), holders, op) for holders, own in powers.items()])
        return whole if is_max else whole ** (1 / order)

    def _batches(self, everything: list[Any]) -> list[Batch]:
        table, scope = self._table, [*map(id, everything)]
        params, grads, is_live = with_gradients(everything)
        columns = {'grad': shards.locals_of(grads, params)}
        if (batches := table.reuse(columns, (scope, is_live))) is None:
            rows = zip(params, columns['grad'], table.recall(scope, params, columns))
            batches = table.sort(columns, [known or self._place(p, g) for p, g, known in rows])
            table.key = scope, is_live
        return batches

    def _place(self, param: Tensor, grad: Tensor) -> Place:
        kind = self.kind_of({'grad': grad}, shards.holders(param, self.shard_groups))
        return self._table.remember(param, [grad], (kind, norm_method(grad)))

    def trial(self, route: str, kind: Kind, options: Any) -> list[Tensor]:
        job, params = GradientNorm({}), trial_tensors(kind, 0)
        job.forced = route
        for param, grad in zip(params, trial_tensors(kind, 1)):
            param.grad = grad
        return [job(params), job(params[1:]), job(params[2:])]


def _powers(batch: Batch, order: float) -> list[Tensor]:
    grads = (grad.coalesce().values() if grad.is_sparse else grad for grad in batch.columns['grad'])
    dtype = torch.promote_types(batch.kind.dtype, torch.float32)
    norms = [torch.linalg.vector_norm(grad, order, dtype=dtype) for grad in grads if grad.numel()]
    # A maximum over ranks may drop a NaN.
    return [n.nan_to_num(math.inf, math.inf) if order == math.inf else n**order for n in norms]
