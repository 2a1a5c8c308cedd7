"""Muon's step on matrices, over a table whose rows are the matrices in the weights."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from ..logs import log
from . import shards
from .newton_schulz import orthogonalize, orthogonalize_half
from .ns_dtype import choose_dtype
from .routes import back_end
from .steps import Stepper
from .table import ABSENT, Batch, Columns, Group, Kind

SCALES: dict[str, Callable[[int, int], float]] = {
    'adamw': lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    'original': lambda rows, columns: math.sqrt(max(1, rows / columns)),
    'spectral': lambda rows, columns: math.sqrt(rows / columns),
}
# Elements that a process orthogonalizes at once. On a GPU, each takes up to 14 bytes of scratch
# if it is packed in float16, and otherwise up to 32.
_CPU_CHUNK, _HALF_CHUNK, _CHUNK = 2**22, 2**26, 2**25
_SHARED = 'ns_steps', 'ns_dtype', 'default_ns_dtype', 'transposed', 'scale'


class MuonStep(Stepper):
    """Takes Muon's step on every tensor of the groups that it is given."""

    routes, is_counted, tolerance = ('triton',), False, 2e-2
    has_logged = False

    def moments(self, group: Group) -> tuple[str, ...]:
        return ('momentum_buffer',)

    def shared(self, group: Group) -> Hashable:
        return *map(group.get, _SHARED), *_cut(group)

    def rows(self, columns: Columns, owners: list[int], groups: list[Group]) -> tuple:
        local, _, params = whole = super().rows(columns, owners, groups)
        if not any(map(_has_pieces, groups)):
            return whole
        rows: list[tuple] = []
        for *row, owner, param in zip(*local.values(), owners, params):
            if _is_cut_after_gathering(param, groups[owner]):
                rows.append((*row, owner, param))
                continue
            cut = [None if t is ABSENT else _pieces(t, groups[owner]) for t in row]
            for index, piece in enumerate(cut[0] or ()):
                source = piece if _has_pieces(groups[owner]) else param
                rows.append((*(c[index] if c else ABSENT for c in cut), owner, source))
        *parts, owners, sources = ([row[i] for row in rows] for i in range(len(local) + 2))
        return dict(zip(local, parts)), owners, sources

    def place(self, row: dict, param: Tensor, group: Group, label: int) -> tuple[Kind, Hashable]:
        layout = shards.layout(param)
        name = 'float16' if choose_dtype(group, row['first']) is torch.float16 else 'float32'
        kind = self.kind_of(row, layout or (), group | {'ns_dtype': name}, name)
        # The lr and the decay split no run, and neither does the way in which a matrix was cut out.
        options = *map(group.get, _SHARED), *(_cut(group) if layout else ())
        return kind, (options, param.shape, row['weight'].stride())

    def on_sort(self, batches: list[Batch], groups: list[Group], sources: list[Tensor]) -> None:
        for batch in batches:
            batch.memo['sources'] = [sources[row] for row in batch.rows if batch.kind.holders]

    def run(self, batches: list[Batch], groups: list[Group]) -> None:
        turns = [Turn(batch, groups) for batch in batches]
        for turn in turns:
            back_end(turn.batch).muon(turn.batch, groups, self.gate, turn)
        if not self.has_logged and (dtypes := sum((t.dtypes for t in turns), Counter())):
            self.has_logged = True
            counts = ', '.join(f'{count} in {dtype}' for dtype, count in dtypes.items())
            log(f'FastMuon orthogonalizes matrices: {counts}. ns_dtype overrides this.')


class Turn:
    """Turns stacked momenta of a batch into directions, for either back end."""

    def __init__(self, batch: Batch, groups: list[Group]) -> None:
        self.batch, self.groups = batch, groups
        self.dtypes: Counter[torch.dtype] = Counter()  # of the matrices, where the choice was ours

    def _first(self, rows: slice) -> tuple[Tensor, Group]:
        """Return a row's matrix, which is a DTensor if it is sharded, and its group."""
        weights = self.batch.memo['sources'] or self.batch.columns['weight']
        return weights[rows.start], self.groups[self.batch.owners[rows.start]]

    def packed_dtype(self, rows: slice) -> torch.dtype:
        """For float16 steps, Triton packs a whole matrix in float16, divided by its norm."""
        kind, (weight, group) = self.batch.kind, self._first(rows)
        is_half = kind.route == 'triton' and choose_dtype(group, weight) is torch.float16
        return torch.float16 if is_half and not kind.holders else torch.float32

    def chunks(self) -> list[slice]:
        """Cut the runs by the size of whole matrices, so that all ranks cut alike."""
        chunks = []
        for run in self.batch.runs:
            weight, _ = self._first(run)
            limit = _HALF_CHUNK if self.packed_dtype(run) is torch.float16 else _CHUNK
            size = max(1, (_CPU_CHUNK if weight.is_cpu else limit) // weight.numel())
            size *= shards.ranks(weight)
            starts = range(run.start, run.stop, size)
            chunks += [slice(start, min(start + size, run.stop)) for start in starts]
        return chunks

    def __call__(self, rows: slice, stacked: Tensor) -> tuple[Tensor, float]:
        """Return the directions, and the factor that they have yet to be scaled by."""
        weight, group = self._first(rows)
        if self.batch.kind.holders and _has_pieces(group):
            return shards.map_whole(lambda whole: self._pieces(whole, group), stacked, weight), 1
        directions = shards.map_whole(lambda whole: self._whole(whole, group), stacked, weight)
        return directions, _scale(weight, group)

    def _whole(self, stacked: Tensor, group: Group) -> Tensor:
        """Orthogonalize each tensor of a stack as a matrix (out, everything else)."""
        # For a plain matrix, transposing before and after would change nothing.
        out = 2 if group['transposed'] and stacked.ndim > 3 else 1
        turned = stacked.transpose(1, out)
        matrices = turned.flatten(2).contiguous()
        dtype, steps = choose_dtype(group, matrices, is_batch=True), group['ns_steps']
        self.dtypes[dtype] += 0 if group['ns_dtype'] else len(matrices)
        if dtype is torch.float16:
            with torch.autocast(matrices.device.type, enabled=False):
                matrices = orthogonalize_half(matrices, steps)
        else:
            matrices = orthogonalize(matrices, steps, dtype, self.batch.scratch)
        # torch refuses to write between two views of one memory whose strides differ at all.
        is_in_place = matrices.data_ptr() == stacked.data_ptr()
        return stacked if is_in_place else matrices.view(turned.shape).transpose(1, out)

    def _pieces(self, stacked: Tensor, group: Group) -> Tensor:
        """Orthogonalize and scale each matrix in each tensor of a stack, in place."""
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for piece in (piece for tensor in stacked for piece in _pieces(tensor, group)):
            by_shape.setdefault(piece.shape, []).append(piece)
        for pieces in by_shape.values():
            for piece, direction in zip(pieces, self._whole(torch.stack(pieces), group)):
                torch.mul(direction, _scale(piece, group), out=piece)
        return stacked


def _cut(group: Group) -> tuple:
    return group['stacked'], group['split']


def _has_pieces(group: Group) -> bool:
    return group['stacked'] or group['split'] != 1


def _is_cut_after_gathering(param: Tensor, group: Group) -> bool:
    """A rank that holds whole experts cuts them out itself, and exchanges nothing."""
    if (layout := shards.layout(param)) is None:
        return False
    is_by_rows = all(place.is_replicate() or place.is_shard(0) for place in layout[1])
    return not (group['stacked'] and is_by_rows)


def _pieces(tensor: Tensor, group: Group) -> Sequence[Tensor]:
    """Return views of the matrices in a weight, or in a tensor of its shape."""
    matrices = tensor.unbind() if group['stacked'] else [tensor]
    split, out = group['split'], 1 if group['transposed'] else 0
    if split == 1:
        return matrices
    cut: Callable = torch.chunk if isinstance(split, int) else torch.split
    return [piece for matrix in matrices for piece in cut(matrix, split, out)]


def _scale(matrix: Tensor, group: Group) -> float:
    rows = matrix.shape[1 if group['transposed'] else 0]
    return SCALES[group['scale']](rows, matrix.numel() // rows)
