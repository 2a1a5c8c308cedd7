"""The steps of torch's elementwise optimizers and of LAMB, over a table."""

import copy
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import chain, compress, repeat
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD

from ..checks import ConfigError
from ..compat.torch_optimizers import mark_changed, moment_keys
from . import layouts, shards
from .gate import OPEN, Gate
from .master import HALVES, REMAINDER, Masters
from .routes import Job, back_end, trial_tensors
from .table import ABSENT, MOMENTS, Batch, Columns, Group, Kind, Place, Table, with_gradients

_NO_STATE: dict[str, Any] = {}


class Stepper(Job):
    """Steps the groups of an optimizer, and keeps its state as torch would.

    Attributes:
        gate: How the next step clips and skips.
        master_weights: Half-precision weights get a remainder and float32 moments.
        shard_groups: For FSDP1, the process group over which each parameter is split.
    """

    routes: tuple[str, ...] = 'triton', 'fused'
    gate = OPEN
    master_weights = is_counted = True
    #: The step needs whole dense tensors, and float32 moments even with no master weights.
    is_layerwise = True

    def __init__(self) -> None:
        self.shard_groups: dict[Tensor, Any] = {}
        self._tables: dict[tuple[str, ...], Table] = defaultdict(Table)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict(shard_groups={})  # a process group cannot be copied

    def moments(self, group: Group) -> tuple[str, ...]:
        """Name the tensors in the state of a weight in this group."""
        raise NotImplementedError

    def shared(self, group: Group) -> Hashable:
        """Return what two groups must share for one call of torch's to step both."""
        return id(group)

    def run(self, batches: list[Batch], groups: list[Group]) -> None:
        raise NotImplementedError

    @torch.no_grad()
    def __call__(self, groups: list[Group], state: dict) -> None:
        by_moments = defaultdict(list)
        for group in groups:
            by_moments[self.moments(group)].append(group)
        for keys, members in by_moments.items():
            self._step(members, state, keys)

    def _step(self, groups: list[Group], state: dict, keys: tuple) -> None:
        # This runs for every tensor at every step, so the loops are left to `map`.
        table, classes = self._tables[keys], dict[Hashable, int]()
        labels = [classes.setdefault(self.shared(group), len(classes)) for group in groups]
        sizes = [len(group['params']) for group in groups]
        everything = [*chain(*(group['params'] for group in groups))]
        params, grads, is_live = with_gradients(everything)
        group_of = [*compress(chain(*map(repeat, range(len(groups)), sizes)), is_live)]
        scope = [*map(id, everything)], sizes, labels, self.master_weights

        def read() -> tuple:
            states = [*map(state.get, params, repeat(_NO_STATE))]
            columns, names = {'weight': params, 'grad': grads}, dict(zip(MOMENTS, keys))
            if table.has_remainders:
                names['remainder'] = REMAINDER
            for name, key in names.items():
                columns[name] = [*map(dict.get, states, repeat(key), repeat(ABSENT))]
            return states, *self.rows(columns, group_of, groups)

        def step_ids(states: list[dict]) -> list[int]:
            return [*map(id, map(dict.get, states, repeat('step')))] if self.is_counted else []

        states, columns, _, sources = read()
        if (batches := table.reuse(columns, (scope, is_live, step_ids(states)))) is None:
            known = table.recall(scope, params, columns) if sources is params else []
            for param, owner, place in zip(params, group_of, chain(known, repeat(None))):
                if place is None:
                    self._prepare_state(param, groups[owner], state, keys)
                    table.has_remainders |= REMAINDER in state.get(param, ())
            states, columns, owners, sources = read()
            places, rows = [], zip(*columns.values())
            for row, owner, source, place in zip(rows, owners, sources, chain(known, repeat(None))):
                if place is None:
                    place = self.place(
                        dict(zip(columns, row)), source, groups[owner], labels[owner]
                    )
                    if known:
                        table.remember(source, row, place)
                places.append(place)
            batches = table.sort(columns, places, owners, states if self.is_counted else None)
            self.on_sort(batches, groups, sources)
            table.key = scope, is_live, step_ids(states)
        self.run(batches, groups)
        mark_changed(params)

    def rows(self, columns: Columns, owners: list[int], groups: list[Group]) -> tuple:
        """Return this rank's part of the columns, with each row's group and parameter."""
        params = columns['weight']
        return {name: shards.locals_of(c, params) for name, c in columns.items()}, owners, params

    def place(self, row: dict, param: Tensor, group: Group, label: int) -> Place:
        return self.kind_of(row, (), group), label

    def on_sort(self, batches: list[Batch], groups: list[Group], sources: list[Tensor]) -> None:
        """The rows have been sorted afresh."""

    def _prepare_state(self, param: Any, group: Group, states: dict, keys: tuple) -> None:
        """Start a weight's state, or fit it to a weight that was cast, moved or laid out anew."""
        if self.is_layerwise and (param.grad.layout is not torch.strided or param.is_complex()):
            raise ConfigError(
                'This optimizer supports neither sparse gradients nor complex weights.'
            )
        is_half = param.dtype in HALVES
        is_wide = is_half and (self.master_weights or self.is_layerwise)
        dtypes = dict.fromkeys(keys, torch.float32 if is_wide else param.dtype)
        if is_half and self.master_weights:
            dtypes[REMAINDER] = HALVES[param.dtype]
        state = states[param] if dtypes else states.get(param, {})
        if state.get(REMAINDER, ABSENT).dtype is not dtypes.get(REMAINDER):
            state.pop(REMAINDER, None)
        for key, dtype in dtypes.items():
            if (old := state.get(key)) is None:
                start = group.get('initial_accumulator_value', 0) if key == 'sum' else 0
                state[key] = torch.full_like(param, start, dtype=dtype)
            elif old.shape != param.shape:
                raise ConfigError(
                    f'{key} has shape {tuple(old.shape)} and its parameter {tuple(param.shape)}: '
                    'the optimizer state is from another model.'
                )
            elif old.is_sparse or (old.dtype, old.device, old.stride()) != _layout(param, dtype):
                whole = old.to_dense() if old.is_sparse else old
                state[key] = torch.empty_like(param, dtype=dtype).copy_(whole)

    def trial(self, route: str, kind: Kind, options: Any) -> list[Tensor]:
        """Take a plain step, a skipped one and a clipped one. Return the moves and the moments."""
        job, params, state = copy.copy(self), trial_tensors(kind, 0), defaultdict[Any, dict](dict)
        Stepper.__init__(job)
        job.forced, job.master_weights = route, 'remainder' in kind.columns
        common = options | dict(eps=1e-3, split=1, stacked=False, dampening=0)
        groups = [
            common | dict(params=params[:1], lr=0.5, weight_decay=0.25),
            common | dict(params=params[1:], lr=0.25, weight_decay=0.0),
        ]
        starts = [param.to(torch.float32, copy=True) for param in params]
        for seed, norm in enumerate((0.5, math.inf, 2.0), start=1):
            for param, grad in zip(params, trial_tensors(kind, seed)):
                param.grad = grad
            job.gate = Gate(starts[0].new_full((), norm), max_norm=1.0)
            job.gate.skip_above(math.inf)
            job(groups, state)
        remainders = [state[p][REMAINDER] for p in params] if job.master_weights else None
        moves = map(torch.sub, Masters(params, remainders).values, starts)
        return [*moves, *(state[p][key].float() for p in params for key in job.moments(options))]


def _layout(param: Any, dtype: torch.dtype) -> tuple:
    strides = layouts.dense_strides(param) if type(param) in layouts.PLAIN_TYPES else param.stride()
    return dtype, param.device, strides


class TorchStep(Stepper):
    """The step of `cls`, which is Adam, AdamW, SGD or Adagrad."""

    is_layerwise = False

    def __init__(self, cls: type) -> None:
        super().__init__()
        self.cls, self.is_counted = cls, cls is not SGD
        if cls is torch.optim.Adagrad:
            self.routes = ('fused',)

    def moments(self, group: Group) -> tuple[str, ...]:
        return moment_keys(self.cls, group)

    def __call__(self, groups: list[Group], state: dict) -> None:
        if any(group.get('dampening') and group['momentum'] for group in groups):
            if self.gate.skips():
                return
            groups = [*chain(*(_undampened_start(group, state) for group in groups))]
        super().__call__(groups, state)

    def place(self, row: dict, param: Tensor, group: Group, label: int) -> Place:
        return self.kind_of(row, (), group, self.cls), label

    def run(self, batches: list[Batch], groups: list[Group]) -> None:
        for batch in batches:
            back_end(batch).step(batch, self.cls, groups, self.gate)


def _undampened_start(group: Group, state: dict) -> Iterator[Group]:
    """SGD takes a tensor's first gradient as its momentum, without dampening."""
    started = [state.get(p, _NO_STATE).get('momentum_buffer') is not None for p in group['params']]
    yield group | {'params': [p for p, has in zip(group['params'], started) if has]}
    new = [p for p, has in zip(group['params'], started) if not has]
    yield group | {'params': new, 'dampening': 0}


class LambStep(Stepper):
    """LAMB's step. The norms of sharded tensors take one reduction for each set of ranks."""

    def __init__(self) -> None:
        super().__init__()
        self._sharded: dict[tuple, tuple[int, torch.device]] = {}  # how many, by their holders

    def moments(self, group: Group) -> tuple[str, ...]:
        return 'exp_avg', 'exp_avg_sq'

    def shared(self, group: Group) -> Hashable:
        keys = 'eps', 'weight_decay', 'bias_correction', 'max_weight_norm', 'always_adapt'
        return *group['betas'], *map(group.get, keys)  # not the lr, so layer decay splits no run

    def place(self, row: dict, param: Tensor, group: Group, label: int) -> Place:
        kind = self.kind_of(row, shards.holders(param, self.shard_groups), group)
        return kind, (label, row['weight'].shape, row['weight'].stride())

    def on_sort(self, batches: list[Batch], groups: list[Group], sources: list[Tensor]) -> None:
        """Number the sharded tensors as all ranks do. Under FSDP1 some have no gradient here."""
        numbers: dict[tuple, dict[Tensor, int]] = defaultdict(dict)
        for param in (param for group in groups for param in group['params']):
            if holders := shards.holders(param, self.shard_groups):
                numbers[holders][param] = len(numbers[holders])
        self._sharded = {key: (len(own), next(iter(own)).device) for key, own in numbers.items()}
        for batch in (batch for batch in batches if batch.kind.holders):
            own = [numbers[batch.kind.holders][sources[row]] for row in batch.rows]
            batch.memo['numbers'] = layouts.upload(own, torch.int64, batch.kind.device)

    def run(self, batches: list[Batch], groups: list[Group]) -> None:
        begun = defaultdict(list)
        for batch in batches:
            for rows, squares, apply in back_end(batch).lamb(batch, groups, self.gate):
                if batch.kind.holders:
                    begun[batch.kind.holders].append((batch.memo['numbers'][rows], squares, apply))
                else:
                    apply(squares)
        for holders, (count, device) in self._sharded.items():
            total = torch.zeros(count, 2, dtype=torch.float64, device=device)
            for numbers, squares, _ in begun[holders]:
                total.index_copy_(0, numbers, squares.double())
            total = shards.add_up(total, holders)
            for numbers, squares, apply in begun[holders]:
                apply(total[numbers].to(squares.dtype))
