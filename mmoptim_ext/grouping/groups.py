"""What an optimizer's groups hold beside their lr, their decay and the optimizer's options."""

from collections.abc import Iterable, Mapping
from typing import Any

#: The tensors, and what they are called.
NAME_KEYS = frozenset({'params', 'param_names', 'param_name'})
#: Records of factors that are already in the lr and the decay.
FACTOR_KEYS = frozenset({'lr_scale', 'weight_decay_scale', 'lr_mult', 'decay_mult'})
#: What a constructor calls the group.
LABEL_KEYS = frozenset({'group_name', 'layer_id', 'name'})
#: These choose a kernel, and change no update.
KERNEL_KEYS = frozenset({'fused', 'foreach', 'capturable', 'differentiable'})


def params_of(groups: Iterable[Mapping[str, Any]]) -> list[Any]:
    """Return the tensors of all groups. For the groups of a saved state, these are indices."""
    return [param for group in groups for param in group['params']]


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return a group without its tensors and their names."""
    return {key: value for key, value in group.items() if key not in NAME_KEYS}
