"""The Triton back end: a few launches for all tensors of a batch, and no wait for the device."""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import SGD, AdamW

from . import triton_kernels as kernels
from .gate import LARGEST, OPEN, Gate
from .layouts import alike, upload
from .table import Batch, Group
from .torch_ops import Apply

BLOCK = 2048
_COLUMNS = 'weight', 'grad', 'remainder', 'first', 'second'
_TILE, _DEPTH, _LEAST_SIDE = 128, 64, 512


class Rates(NamedTuple):
    """A group's numbers. Each moment becomes keep * moment + take * gradient."""

    lr: float = 0
    decay: float = 0
    l2: float = 0
    sign: float = 1
    keep1: float = 0
    take1: float = 0
    keep2: float = 0
    take2: float = 0
    eps: float = 0
    nesterov: float = 0
    cap: float = 0
    log1: float = -math.inf  # of each beta, for the bias correction
    log2: float = -math.inf


def _adam_rates(group: Group, **others: float) -> Rates:
    beta1, beta2 = map(float, group['betas'])
    if group.get('bias_correction', True):
        logs = (math.log(beta) if beta else -math.inf for beta in (beta1, beta2))
        others.update(zip(('log1', 'log2'), logs))
    moments = dict(take1=1 - beta1, keep2=beta2, take2=1 - beta2, eps=group['eps'])
    return Rates(float(group['lr']), **moments, **others)


class _DeviceTable:
    """A batch's table in the device's memory, and the launches over it."""

    def __init__(self, batch: Batch) -> None:
        self.device, self.tensors = batch.kind.device, len(batch.rows)
        blocks = [-(-size // BLOCK) for size in batch.sizes]
        self.starts = [0, *accumulate(blocks)]
        self.addresses: list[list[int]] = [[0] * self.tensors] * len(_COLUMNS)
        self.table = self._upload([*self.addresses, batch.sizes, self.starts[:-1], batch.owners])
        owners = np.repeat(np.arange(self.tensors), blocks)
        self.owners = self._upload(owners, torch.int32)
        self.sums = torch.zeros(2 * self.starts[-1] + 2, dtype=torch.float32, device=self.device)
        self.stats = self.sums.new_zeros(self.tensors, 4)
        self.rates = self.norm = self.zero = self.sums.new_zeros(())
        self.max_norm, self.limit = LARGEST, -1.0
        self.options = dict(
            HALF=batch.kind.dtype is torch.bfloat16, LOW='remainder' in batch.columns, BLOCK=BLOCK
        )

    def _upload(self, values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        return upload(values, dtype, self.device)

    @classmethod
    def of(
        cls, batch: Batch, rates: list[Rates] | None = None, gate: Gate = OPEN
    ) -> '_DeviceTable':
        """Return the table with every address read afresh: a stale one would corrupt memory."""
        if cls not in batch.memo:
            batch.memo[cls] = cls(batch)
        self = batch.memo[cls]
        for index, name in enumerate(_COLUMNS):
            addresses = [*map(Tensor.data_ptr, batch.columns.get(name, ()))]
            if addresses and addresses != self.addresses[index]:
                self.table[index].copy_(self._upload(addresses))
                self.addresses[index] = addresses
        if rates:
            self.rates = self._upload(rates, torch.float32)
        self.norm = self.zero if gate is OPEN else gate.norm.to(self.device, torch.float32)
        self.max_norm = float(min(gate.max_norm, LARGEST))
        self.limit = -1.0 if gate.limit is None else gate.limit
        return self

    def _launch(self, kernel: Any, programs: int, *args: Any, **options: Any) -> None:
        if programs:
            with torch.cuda.device_of(self.table):
                kernel[programs,](*args, **options)

    def walk(
        self, stage: str, rows: slice = slice(None), packed: Tensor | None = None, scale: float = 0
    ) -> None:
        first, last, _ = rows.indices(self.tensors)
        where = self.owners, self.table, self.tensors, self.starts[first], first
        memory = self.rates, self.stats, self.sums, self.zero if packed is None else packed
        numbers = self.norm, self.max_norm, self.limit, float(scale)
        blocks = self.starts[last] - self.starts[first]
        arguments = *where, *memory, *numbers, stage
        # With no fused multiply-adds, the aligned and the unaligned branch must round alike.
        options = self.options | dict(num_warps=8, enable_fp_fusion=False)
        self._launch(kernels.walk, blocks, *arguments, **options)

    def count(self, counts: Tensor | None) -> None:
        arguments = self.table, self.tensors, counts, self.rates, self.stats, self.norm, self.limit
        self._launch(kernels.count, -(-self.tensors // 128), *arguments, 128)

    def add_up(self) -> Tensor:
        """Return a view of each tensor's two squared norms."""
        arguments = self.table, self.tensors, self.sums, self.stats, BLOCK
        self._launch(kernels.add_up, self.tensors, *arguments)
        return self.stats[:, 2:]


def square_sum(batch: Batch) -> Tensor:
    table = _DeviceTable.of(batch)
    table.walk('norm')
    return table.sums.sum()


def average(batch: Batch, momentum: float) -> None:
    _DeviceTable.of(batch).walk('average', scale=momentum)


def step(batch: Batch, cls: type, groups: list[Group], gate: Gate) -> None:
    rates = []
    for group in groups:
        decays = 'decay' if group.get('decoupled_weight_decay', cls is AdamW) else 'l2'
        common = {decays: float(group['weight_decay']), 'sign': -1 if group.get('maximize') else 1}
        if cls is SGD:
            momentum = dict(keep1=group['momentum'], take1=1 - group['dampening'])
            rates.append(
                Rates(float(group['lr']), nesterov=group['nesterov'], **momentum, **common)
            )
        else:
            rates.append(_adam_rates(group, **common))
    table = _DeviceTable.of(batch, rates, gate)
    if cls is SGD:
        table.walk('sgd momentum' if 'first' in batch.columns else 'sgd')
    else:
        table.count(batch.counts)
        table.walk('adam')


def lamb(batch: Batch, groups: list[Group], gate: Gate) -> Iterator[tuple[slice, Tensor, Apply]]:
    rates = []
    for group in groups:
        adapts = group['always_adapt'] or group['weight_decay']
        cap = (group['max_weight_norm'] or math.inf) if adapts else 0
        rates.append(_adam_rates(group, decay=group['weight_decay'], cap=cap))
    table = _DeviceTable.of(batch, rates, gate)
    table.count(batch.counts)
    table.walk('lamb moments')
    own = table.add_up()

    def apply(squares: Tensor) -> None:
        if squares is not own:
            own.copy_(squares)
        table.walk('lamb apply')  # it computes the update again, as keeping it would cost memory

    yield slice(None), own, apply


def muon(batch: Batch, groups: list[Group], gate: Gate, turn: Any) -> None:
    rates = []
    for group in groups:
        keep, nesterov = group['momentum'], group['nesterov']
        momentum = dict(keep1=keep, take1=1 - keep, nesterov=nesterov)
        rates.append(Rates(float(group['lr']), group['weight_decay'], **momentum))
    table = _DeviceTable.of(batch, rates, gate)
    table.walk('muon momentum')
    table.add_up()
    for rows in turn.chunks():
        like = batch.columns['weight'][rows.start]
        shape, strides = (rows.stop - rows.start, *like.shape), (like.numel(), *like.stride())
        dtype = turn.packed_dtype(rows)
        packed = torch.empty_strided(shape, strides, dtype=dtype, device=like.device)
        table.walk('muon pack', rows, packed)
        directions, scale = turn(rows, packed)
        if directions.dtype is not dtype or not alike([directions, packed]):
            directions = packed.copy_(directions)
        table.walk('muon apply', rows, directions, scale)
        del packed, directions  # before the next chunk takes its memory


def takes_product(left: Tensor) -> bool:
    """cuBLAS keeps the matrices that are small or ragged."""
    _, side, inner = left.shape
    return side >= _LEAST_SIDE and not (side % _TILE or inner % _DEPTH) and side * inner < 2**31


def symmetric_product(
    left: Tensor, right: Tensor, added: Tensor | None, beta: float, alpha: float
) -> Tensor:
    """Return beta * added + alpha * left @ right for dense float16 batches. It is symmetric."""
    count, side, inner = left.shape
    out, tiles = left.new_empty(count, side, side), side // _TILE
    tensors = left, right, out if added is None else added, out
    numbers = side, *left.stride()[1:], *right.stride()[1:], float(beta), float(alpha)
    with torch.cuda.device_of(out):
        kernels.symmetric[tiles * (tiles + 1) // 2, count](
            *tensors, *numbers, inner, _TILE, _DEPTH, added is not None, num_warps=8, num_stages=3
        )
    return out
