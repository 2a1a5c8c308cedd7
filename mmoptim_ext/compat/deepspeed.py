"""The insides of DeepSpeed's ZeRO optimizers, here called `zero`. Read in 0.18.9."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

#: The attributes of the loss scaler that are progress, and not settings.
SCALER_PROGRESS = ('cur_scale', 'cur_iter', 'last_overflow_iter', 'cur_hysteresis')


def is_zero3_shard(param: Tensor) -> bool:
    """Has stage 3 split this tensor between the ranks?"""
    return hasattr(param, 'ds_shape')


def locate(zero: Any, param: Any, group: int) -> tuple[Tensor, int, slice]:
    """Say where this rank keeps the float32 copy of its piece of a tensor.

    Return the flat tensor, the offset in it, and the piece's place in the flattened `param`.
    """
    if hasattr(param, 'ds_id'):  # stage 3 splits each tensor
        index, offset, size = zero.grad_position[zero.get_param_id(param)]
        flat, numel = zero.fp32_partitioned_groups_flat[index], param.ds_numel
        start = size * dist.get_rank()
    else:  # stages 1 and 2 split each group, whose tensors are views of one block
        (flat,), numel = zero.optimizer.param_groups[group]['params'], param.numel()
        size = flat.numel()
        start = size * dist.get_rank() - param.storage_offset()
        offset = min(max(-start, 0), size)
    first, last = (min(max(end, 0), numel) for end in (start, start + size))
    return flat, offset, slice(first, last)


def gradient_norm(zero: Any) -> Tensor:
    """Return the norm of all gradients. DeepSpeed's own norm hides one that is not finite."""
    zero.check_overflow()
    if zero.overflow:
        return torch.tensor(math.inf)
    if hasattr(zero, '_get_norm_groups'):
        return torch.stack(zero._get_norm_groups()).norm() / zero.loss_scale
    return zero.scaled_global_norm() / zero.loss_scale


def step(engine: Any, skip: bool) -> None:
    """With `skip`, drop the gradients as DeepSpeed does after an overflow."""
    zero = engine.optimizer
    zero.overflow = skip
    if skip:
        zero.check_overflow = lambda *args, **kwargs: None
    with torch.no_grad():  # gloo refuses DeepSpeed's in-place gather otherwise
        engine.step()
    vars(zero).pop('check_overflow', None)


def keep_optimizer(zero: Any, optimizer: torch.optim.Optimizer) -> None:
    """DeepSpeed builds Adagrad anew to start its state, and loses the groups in doing so."""
    if zero.optimizer is not optimizer:
        optimizer.state, zero.optimizer = zero.optimizer.state, optimizer
        if hasattr(zero, '_link_all_hp_params'):  # stages 1 and 2 do this for each group
            zero._link_all_hp_params()


def join_offload_optimizers(zero: Any) -> None:
    """Partial offload adds a second AdamW. Share our group and state, to schedule and save it."""
    if backup := getattr(zero, 'backup_optimizer', None):
        first = zero.optimizer.param_groups[0]
        first.update(backup.param_groups[0] | first)
        backup.param_groups[0] = first
        backup.state = zero.optimizer.state
