"""The private side of modules, their tensors and their `state_dict`. Read in torch 2.1 and 2.13."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

COMPILED = '_orig_mod'
#: Children that torch.compile, FSDP and activation checkpointing put around a module.
TRANSPARENT = (COMPILED, '_fsdp_wrapped_module', '_checkpoint_wrapped_module')
#: Mamba, flash-linear-attention and others set this on a parameter that must get no decay.
NO_DECAY_FLAG = '_no_weight_decay'


def registered_children(module: nn.Module) -> dict[str, nn.Module | None]:
    """`named_children()` would drop the second name of a child that is registered twice."""
    return getattr(module, '_modules', None) or dict(module.named_children())


def versions_of(weights: Mapping[str, Any]) -> dict[str, dict]:
    """Return what a `state_dict` says of each module's version. A module may load by that."""
    return dict(getattr(weights, '_metadata', None) or {})


def with_versions(weights: Mapping[str, Any], versions: dict[str, dict]) -> dict[str, Any]:
    state_dict: Any = OrderedDict(weights)
    state_dict._metadata = versions
    return state_dict


def count_writes(tensor: Tensor) -> int:
    return tensor._version
