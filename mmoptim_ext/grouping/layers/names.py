"""The layer that a tensor is reported under, in logs and plots."""

import re

from ..tensors import parent_of

# A second number is a block within a stage, unless it is one layer of a Sequential.
_NUMBERED = re.compile(r'(?P<stage>.*?(^|\.)\d+)((\.[a-z_]+)??\.\d+(?!\.(weight|bias)$))?(?=\.)')


def layer_of(name: str, whole_stages: bool = False) -> str:
    """Return a tensor's numbered block (or the stage that holds it), or else its module.

    >>> [layer_of(n) for n in ('blocks.3.mlp.0.bias', 'stages.1.blocks.0.gamma', 'head.bias')]
    ['blocks.3', 'stages.1.blocks.0', 'head']
    """
    found = _NUMBERED.match(name)
    if not found:
        return parent_of(name) or name
    return found['stage'] if whole_stages else found[0]
