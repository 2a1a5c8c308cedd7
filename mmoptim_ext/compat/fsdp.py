"""How FSDP marks its tensors. Read in torch 2.1 and 2.13."""

from torch import Tensor


def is_flat_parameter(param: Tensor, name: str) -> bool:
    """Has FSDP1 merged several tensors into this one?"""
    return type(param).__name__ == 'FlatParameter' or name.endswith('_flat_param')


def is_flat_view(param: Tensor) -> bool:
    """Is this a view of one of FSDP1's flat tensors?"""
    return hasattr(param, '_fsdp_flattened')


def local_share(tensor: Tensor) -> Tensor:
    """Return this rank's part of a DTensor, or any other tensor as it is."""
    return tensor.to_local() if hasattr(tensor, 'to_local') else tensor


def is_sharded(param: Tensor) -> bool:
    """Is this a DTensor of FSDP2, or a view of one of FSDP1's flat tensors?"""
    return hasattr(param, 'placements') or is_flat_view(param)
