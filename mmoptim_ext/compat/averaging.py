"""What the weight average needs of torch's private names. Read in torch 2.1 and 2.13."""

import sys

import torch
from torch import Tensor, nn


def lerp_all(averages: list[Tensor], tensors: list[Tensor], weight: float) -> None:
    if averages:
        torch._foreach_lerp_(averages, tensors, weight)


def saved_buffers(module: nn.Module) -> list[str]:
    """Return the names of a module's own buffers that go into its `state_dict`."""
    own = (name for name, buffer in module._buffers.items() if buffer is not None)
    return [name for name in own if name not in module._non_persistent_buffers_set]


def reshard(model: nn.Module) -> None:
    """Make FSDP drop the whole weights that it keeps after a forward pass and would use again."""
    fsdp = sys.modules.get('torch.distributed.fsdp')
    if fsdp is None:
        return
    for module in model.modules():
        if isinstance(module, getattr(fsdp, 'FSDPModule', ())):
            module.reshard()  # type: ignore[operator]
        elif isinstance(module, fsdp.FullyShardedDataParallel) and module._is_root is not None:
            handle = module._handle
            if handle and handle.uses_sharded_strategy and not handle.needs_unshard():
                handle.reshard(free_unsharded_flat_param=True)
