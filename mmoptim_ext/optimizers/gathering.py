"""Brings each rank's tensors into rank 0's main memory, with no copy on the other ranks."""

from typing import Any

import torch
import torch.distributed as dist
from mmengine.dist import gather_object, get_comm_device
from mmengine.utils import apply_to
from torch import Tensor

from ..kernels.layouts import in_memory_order


def gather_on_first(own: Any) -> list:
    """Return each rank's nest of dicts and lists on rank 0, and an empty list elsewhere.

    Pickling makes several copies, on the device too. So we pickle only an outline, with meta
    tensors in place of the real ones, and then send those one at a time.
    """
    waiting: list[Tensor] = []

    def outline(tensor: Tensor) -> Tensor:
        if type(tensor) is not Tensor or tensor.is_sparse or tensor.numel() < 2:
            return tensor.cpu()
        waiting.append(tensor)
        return torch.empty_like(tensor, device='meta')

    outlines = gather_object(apply_to(own, torch.is_tensor, outline) if dist.get_rank() else None)
    for tensor in waiting:
        _transfer(dist.isend, in_memory_order(tensor).contiguous().to(get_comm_device()), 0)
    if outlines is None:
        return []
    shares = [apply_to(own, torch.is_tensor, Tensor.cpu)]
    for rank, share in enumerate(outlines[1:], 1):
        shares.append(apply_to(share, torch.is_tensor, lambda t, rank=rank: _receive(t, rank)))
    return shares


def _receive(outline: Tensor, rank: int) -> Tensor:
    if not outline.is_meta:
        return outline
    tensor = torch.empty_like(outline, device=get_comm_device())
    _transfer(dist.irecv, in_memory_order(tensor), rank)
    return tensor.cpu()


def _transfer(operation: Any, tensor: Tensor, peer: int) -> None:
    """Use a batch of one: for a bare `send`, NCCL would open a communicator for each peer."""
    tensor = tensor.view(-1).view(torch.uint8)  # NCCL has no int16
    for request in dist.batch_isend_irecv([dist.P2POp(operation, tensor, peer)]):
        request.wait()
