"""Chooses the fastest route for a row, and first checks that route against the plain one."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from ..logs import log
from . import layouts, torch_ops
from .master import HALVES
from .table import ABSENT, MOMENTS, Batch, Kind

OLDEST_TRITON = '3.2'
FUSED_DEVICES = 'cpu', 'cuda'
_verdicts: dict[Hashable, bool] = {}


def back_end(batch: Batch) -> Any:
    return triton_for(batch.kind.device) if batch.kind.route == 'triton' else torch_ops


@functools.cache
def triton_for(device: torch.device) -> ModuleType | None:
    """Return the Triton back end, if it is meant for this device and can be imported."""
    if (
        device.type != 'cuda'
        or torch.version.hip
        or torch.cuda.get_device_capability(device)[0] < 8
    ):
        return None
    try:
        import triton

        if Version(triton.__version__) < Version(OLDEST_TRITON):
            raise ImportError(f'it is {triton.__version__}, and {OLDEST_TRITON} is needed')
        from . import triton_ops
    except Exception as error:  # a broken installation raises all kinds
        _report(str(error))
        return None
    return triton_ops


@functools.cache
def _report(reason: str) -> None:
    log(f"The update uses torch's operations, which are slower than Triton's here: {reason}.")


def passes(name: tuple, route: str, trial: Callable[[str], list[Tensor]], limit: float) -> bool:
    """Say whether `trial` gives the plain route's results on `route`. It runs once for a name."""
    if (name, route) not in _verdicts:
        try:
            pairs = zip(trial(route), trial('plain'), strict=True)
            agrees = all((a - b).norm() <= limit * b.norm() for a, b in pairs)
            problem = None if agrees else 'a kernel gave other results than torch'
        except Exception as error:  # no such kernel or signature; no C compiler
            problem = f'{type(error).__name__}: {error}'.strip().splitlines()[0]
        if problem and route == 'triton':
            _report(problem)
        _verdicts[name, route] = not problem
    return _verdicts[name, route]


class Job:
    """One piece of arithmetic over a table.

    Attributes:
        routes: Those that it has beside the plain one, fastest first.
        forced: A route that is taken unchecked, by the check itself.
    """

    routes: tuple[str, ...] = ('triton',)
    forced: str | None = None
    tolerance = 1e-4

    def trial(self, route: str, kind: Kind, options: Any) -> list[Tensor]:
        """Run a fresh job of this sort on `trial_tensors`, and return what it has changed."""
        raise NotImplementedError

    def kind_of(
        self, row: Mapping[str, Tensor], holders: tuple = (), options: Any = None, name: Any = None
    ) -> Kind:
        """Choose the route of a row. `options` go to `trial`, and `name` tells trials apart."""
        row = {column: tensor for column, tensor in row.items() if tensor is not ABSENT}
        first = next(iter(row.values()))
        moments = {row[column].dtype for column in MOMENTS if column in row}
        widens = first.dtype in HALVES and ('remainder' in row or moments == {torch.float32})
        kind = Kind('plain', first.device, first.dtype, tuple(row), widens, ())
        for route in self._fitting(row, kind, moments):
            trial = functools.partial(self.trial, kind=kind, options=options)
            is_coarse = kind.dtype in HALVES and 'weight' in row and 'remainder' not in row
            limit = 16 * torch.finfo(kind.dtype).eps if is_coarse else 0
            if self.forced or passes(
                (type(self), name, kind), route, trial, self.tolerance + limit
            ):
                return kind._replace(route=route, holders=holders)
        return kind._replace(holders=holders)

    def _fitting(self, row: Mapping[str, Tensor], kind: Kind, moments: set) -> Iterator[str]:
        """Yield the routes whose kernels can walk this row's raw memory."""
        routes = [self.forced] if self.forced else self.routes
        if row.get('grad', ABSENT.to(kind.dtype)).dtype != kind.dtype:
            return
        if not (kind.dtype.is_floating_point and layouts.alike([*row.values()])):
            return
        has_dtypes = kind.dtype in (torch.float32, torch.bfloat16) and moments <= {torch.float32}
        if 'triton' in routes and has_dtypes and 'third' not in row and triton_for(kind.device):
            yield 'triton'
        if 'fused' in routes and kind.device.type in FUSED_DEVICES and row['weight'].numel():
            yield 'fused'


def trial_tensors(kind: Kind, seed: int) -> list[Tensor]:
    """Return matrices with whole blocks and a tail; the second starts at an unaligned address."""
    generator, tensors = torch.Generator().manual_seed(seed), []
    for offset, (rows, columns) in (0, (45, 101)), (1, (45, 101)), (0, (3, 5)):
        size = offset + rows * columns
        noise = torch.randn(size, generator=generator, dtype=torch.float32, device='cpu')
        tensors.append(noise.to(kind.device, kind.dtype)[offset:].view(rows, columns))
    return tensors
