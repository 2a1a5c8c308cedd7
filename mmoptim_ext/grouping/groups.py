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


class Group(dict):
    """A group whose `lr` already includes its `lr_scale`, and which is never scaled twice.

    Hand-written loops multiply a base lr by `lr_scale`, so the key must be there. timm's schedulers
    multiply the group's own lr by it, starting in their constructor. That first product is
    recognized and undone, and the key is dropped, so that they take the lr as it is from then on.
    """

    _was_asked = _was_set = False

    def __contains__(self, key: object) -> bool:
        self._was_asked |= key == 'lr_scale'
        return super().__contains__(key)

    def __setitem__(self, key: str, value: Any) -> None:
        if key == 'lr' and not self._was_set:
            self._was_set, start = True, self.get('initial_lr')
            if self._was_asked and start and value == start * self.get('lr_scale', 1) != start:
                del self['lr_scale']
                value = start
        super().__setitem__(key, value)

    def __reduce__(self) -> tuple:
        return dict, (dict(self),)


def params_of(groups: Iterable[Mapping[str, Any]]) -> list[Any]:
    """Return the tensors of all groups. For the groups of a saved state, these are indices."""
    return [param for group in groups for param in group['params']]


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return a group without its tensors and their names."""
    return {key: value for key, value in group.items() if key not in NAME_KEYS}
