"""FSDP1 hands out flat shards, so whatever takes a norm has to be told how they are spread."""

from typing import Any

import torch
from torch import nn

from ..grouping.tensors import fsdp_units


def is_sharded(param: torch.Tensor) -> bool:
    """Is this a DTensor of FSDP2, or a view of one of FSDP1's flat tensors?"""
    return hasattr(param, 'placements') or hasattr(param, '_fsdp_flattened')


def use_whole_norms(model: nn.Module, wrapper: Any) -> None:
    units = fsdp_units(model)
    if not units:
        return
    if hasattr(wrapper.optimizer, 'shard_groups'):
        groups = {param: unit for unit in units for param in unit.parameters()}
        wrapper.optimizer.shard_groups = {
            param: unit.process_group
            for param, unit in groups.items()
            if unit.sharding_strategy.name != 'NO_SHARD'
        }
    if model is units[0] and getattr(wrapper, 'clip_func', None) is torch.nn.utils.clip_grad_norm_:
        # The wrapper would clip each rank by the norm of its own shard.
        def clip(_: Any, max_norm: float, norm_type: float = 2.0, **__: Any) -> Any:
            return units[0].clip_grad_norm_(max_norm, norm_type)

        wrapper.clip_func = clip
