"""Where the rest of a tensor is, when FSDP has split it between processes."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..compat.deepspeed import is_zero3_shard
from ..compat.fsdp import is_dtensor, is_flat_view
from .layouts import PLAIN_TYPES


def holders(param: Any, known: Mapping[Tensor, Any]) -> tuple[Any, ...]:
    """Return the process groups over which `param` is split; none if it is whole.

    A DTensor names its own groups. FSDP1's shards are looked up in `known`. If that is empty, we
    assume that they are split over all processes.
    """
    if is_dtensor(param):
        mesh = param.device_mesh
        group_of = getattr(mesh, 'get_group', None) or mesh.get_dim_groups  # its name in torch 2.1
        split = [dim for dim, place in enumerate(param.placements) if not place.is_replicate()]
        return tuple(group_of(dim) for dim in split)
    if known:
        return (known[param],) if param in known else ()
    if is_flat_view(param) and dist.is_initialized():
        return (dist.group.WORLD,)
    return ()


def local(tensor: Any, param: Any) -> Tensor:
    """Return the part of `tensor` that goes with this process's part of `param`."""
    if not is_dtensor(tensor):
        return tensor
    if tensor.placements != param.placements:  # a gradient that is still a partial sum
        return tensor.redistribute(param.device_mesh, param.placements).to_local()
    return tensor._local_tensor  # `to_local` takes many times as long


def locals_of(tensors: list[Tensor], params: list[Tensor]) -> list[Tensor]:
    is_plain = PLAIN_TYPES.issuperset(map(type, params))
    return tensors if is_plain else [*map(local, tensors, params)]


def add_up(values: Tensor, groups: tuple[Any, ...], op: str = 'SUM') -> Tensor:
    """Return the sum, or another reduction, of `values` over the processes of all `groups`."""
    device = values.device
    for group in groups:
        if values.is_cpu and dist.get_backend(group) == 'nccl':  # offloaded parameters
            values = values.to(torch.cuda.current_device())
        dist.all_reduce(values, getattr(dist.ReduceOp, op), group)
    return values.to(device)


def is_flat_piece(param: Tensor) -> bool:
    """Has FSDP1 or DeepSpeed's ZeRO-3 flattened this tensor?"""
    return param.ndim == 1 and (is_flat_view(param) or is_zero3_shard(param))


def layout(param: Any) -> tuple | None:
    """Return the mesh and the placements of a DTensor; None for a plain tensor."""
    return (param.device_mesh, param.placements) if is_dtensor(param) else None


def ranks(param: Any) -> int:
    """Return the number of processes that hold a DTensor; 1 for a plain tensor."""
    return param.device_mesh.size() if is_dtensor(param) else 1


def map_whole(function: Callable[[Tensor], Tensor], parts: Tensor, like: Any) -> Tensor:
    """Apply `function` to a batch of tensors, given this process's `parts` of them.

    The tensors are sharded as `like` is. Each is gathered in one process, and computed there.
    """
    if not is_dtensor(like):
        return function(parts)
    from torch.distributed.tensor import DTensor, Shard

    def join(part: Tensor, placements: Any, shape: tuple[int, ...]) -> Any:
        stride = torch.empty(shape, device='meta').stride()
        return DTensor.from_local(part, mesh, placements, shape=torch.Size(shape), stride=stride)

    mesh = like.device_mesh
    split: Any = torch.stack([join(part, like.placements, like.shape) for part in parts])
    dealt = [Shard(0)] * mesh.ndim
    own = split.redistribute(mesh, dealt).to_local()
    done = join(function(own).contiguous() if len(own) else own, dealt, split.shape)
    return torch.stack([local(one, like) for one in done.redistribute(mesh, split.placements)])
