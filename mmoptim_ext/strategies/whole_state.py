"""Gathers sharded optimizer state for a save, and shards it again for a resume."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from mmengine.dist import all_gather_object, get_comm_device, is_main_process
from torch import Tensor

from ..update.part import Part


class FlatPiece(NamedTuple):
    """This rank has the elements `span` of a flattened tensor, and `group` has the others."""

    shape: tuple[int, ...]
    span: slice
    group: Any = None
    is_averaged_here: bool = True

    def share(self, whole: Tensor) -> Tensor:
        return whole.flatten()[self.span]

    def join(self, share: Tensor) -> Tensor:
        return self.gather(share, share.dtype)

    def gather(self, piece: Tensor | None, dtype: torch.dtype) -> Tensor:
        whole = torch.zeros(self.shape, dtype=dtype, device=get_comm_device(self.group))
        if piece is not None:
            whole.view(-1)[self.span] = piece.detach()
        flat = whole.view(-1)  # collectives take no int16, which bfloat16's remainders are
        dist.all_reduce(flat.view(torch.uint8) if dtype is torch.int16 else flat, group=self.group)
        return whole

    def cut(self, state: dict[str, Any]) -> dict[str, Any]:
        if self.span.start == self.span.stop:
            return {}
        own = {}
        for key, value in state.items():
            is_moment = key != 'step' and torch.is_tensor(value) and value.shape == self.shape
            own[key] = self.share(value).clone() if is_moment else _on_cpu(value)
        return own


class MeshPiece(NamedTuple):
    """`param` is a DTensor, and so is its state."""

    param: Any
    is_averaged_here: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        return self.param.shape

    def share(self, whole: Tensor) -> Tensor:
        return self.distribute(whole).to_local()

    def join(self, share: Tensor) -> Tensor:
        sharded: Any = torch.empty_like(self.param, dtype=share.dtype)
        sharded.to_local().copy_(share)
        return sharded.full_tensor()

    def gather(self, piece: Any, dtype: torch.dtype) -> Tensor:
        return piece.int().full_tensor().short() if dtype is torch.int16 else piece.full_tensor()

    def distribute(self, whole: Tensor) -> Any:
        from torch.distributed.tensor import distribute_tensor

        if whole.dtype is torch.int16:
            return self.distribute(whole.int()).short()
        return distribute_tensor(whole, self.param.device_mesh, self.param.placements)

    def cut(self, state: dict[str, Any]) -> dict[str, Any]:
        return {
            key: self.distribute(v) if _has_elements(v) else _on_cpu(v) for key, v in state.items()
        }


class OwnedPiece(NamedTuple):
    """Under ZeRO, every rank has the whole tensor, and one of them keeps its state."""

    shape: tuple[int, ...]
    is_averaged_here: bool

    def share(self, whole: Tensor) -> Tensor:
        return whole

    def join(self, share: Tensor) -> Tensor:
        return FlatPiece(self.shape, slice(share.numel())).join(share.flatten())


def _has_elements(value: Any) -> bool:
    """True for state such as Adam's moments, and False for a step count."""
    return torch.is_tensor(value) and value.ndim > 0


class WholeState(Part):
    """Makes the optimizer save and load as an unsharded one. All ranks must take part in both.

    State is gathered one tensor at a time, and kept in the main memory of rank 0 only.

    Args:
        pieces: What this rank holds of each tensor that is split.
        has_gradients: Between iterations, each tensor's `grad` is its piece of the ranks' mean.
    """

    def __init__(
        self, pieces: Mapping[Tensor, FlatPiece | MeshPiece], has_gradients: bool = True
    ) -> None:
        self.pieces, self.has_gradients = pieces, has_gradients

    def _by_index(self) -> dict[int, FlatPiece | MeshPiece]:
        params = enumerate(self.controller.params())
        return {index: self.pieces[param] for index, param in params if param in self.pieces}

    def before_save(self, saved: dict[str, Any]) -> None:
        own, pieces = saved['state'], self._by_index()
        # A rank with no element of a tensor has no state for it, and must learn what to gather.
        outline = {
            index: {key: v.dtype if _has_elements(v) else _on_cpu(v) for key, v in state.items()}
            for index, state in own.items()
            if index in pieces and any(_has_elements(v) and v.numel() for v in state.values())
        }
        states = {i: state for other in all_gather_object(outline) for i, state in other.items()}
        for index, state in sorted(states.items()):
            for key, dtype in state.items():
                if isinstance(dtype, torch.dtype):
                    whole = pieces[index].gather(own.get(index, {}).get(key), dtype)
                    state[key] = whole.cpu() if is_main_process() else None
        saved['state'] = own | states

    def before_load(self, saved: dict[str, Any]) -> None:
        pieces = self._by_index()
        states = saved['state'].items()
        cut = {i: pieces[i].cut(state) if i in pieces else state for i, state in states}
        saved['state'] = {index: state for index, state in cut.items() if state}


def _on_cpu(value: Any) -> Any:
    return value.to('cpu', copy=True) if torch.is_tensor(value) else value
