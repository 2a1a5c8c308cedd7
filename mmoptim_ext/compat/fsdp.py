"""How FSDP marks its tensors. Read in torch 2.1 and 2.13."""

from typing import Any

from torch import Tensor


def is_flat_parameter(param: Tensor, name: str) -> bool:
    """Has FSDP1 merged several tensors into this one?"""
    return type(param).__name__ == 'FlatParameter' or name.endswith('_flat_param')


def is_flat_view(param: Tensor) -> bool:
    """Is this a view of one of FSDP1's flat tensors?"""
    return hasattr(param, '_fsdp_flattened')


def is_dtensor(tensor: Tensor) -> bool:
    """Is this a DTensor, as FSDP2 makes them? The class has no public name in torch 2.1."""
    return hasattr(tensor, 'placements')


def is_sharded(param: Tensor) -> bool:
    """Has either version of FSDP split this tensor between the ranks?"""
    return is_dtensor(param) or is_flat_view(param)


def local_share(tensor: Any) -> Tensor:
    """Return this rank's part of a DTensor, or any other tensor as it is."""
    return tensor.to_local() if is_dtensor(tensor) else tensor
