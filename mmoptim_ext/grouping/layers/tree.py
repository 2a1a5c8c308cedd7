"""A module tree cut down to what the structural map looks at: names, kinds and shapes."""

import re
from collections.abc import Mapping
from functools import cached_property

from torch import nn

from ..tensors import children, join, leaf_of

Shapes = Mapping[str, tuple[int, ...]]
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d


def words(name: str) -> set[str]:
    """Split a name into its lower-case words.

    >>> sorted(words('encoder.embLayerNorm_2'))
    ['emb', 'encoder', 'layer', 'norm']
    """
    return {word.lower() for word in re.findall('[A-Z]?[a-z]+|[A-Z]+(?![a-z])', name)}


def split_number(name: str) -> tuple[str, int] | None:
    """Split off the number that ends a name, if there is one.

    >>> split_number('layer12'), split_number('3'), split_number('head')
    (('layer', 12), ('', 3), None)
    """
    found = re.fullmatch(r'(.*?)(\d+)', name)
    return (found[1], int(found[2])) if found else None


class Node:
    """A module that has tensors somewhere below it. `shapes` lists them by relative name."""

    def __init__(self, module: nn.Module, shapes: Shapes, path: str = '') -> None:
        self.module, self.shapes, self.path = module, shapes, path
        self.name, self.kind = leaf_of(path), type(module)
        self.own = {name: shape for name, shape in shapes.items() if '.' not in name}
        below: dict[str, dict[str, tuple[int, ...]]] = {}
        for name, shape in shapes.items():
            head, _, rest = name.partition('.')
            if rest:
                below.setdefault(head, {})[rest] = shape
        self.children = [
            Node(child, below[key], join(path, key))
            for key, child in children(module)
            if key in below
        ]

    @cached_property
    def names(self) -> list[str]:
        """The full names of all the tensors below."""
        return [join(self.path, name) for name in self.shapes]

    @cached_property
    def weights(self) -> int:
        """The number of matrices and kernels below: 0 for a norm, 1 for a layer, else a block."""
        if 'Norm' in self.kind.__name__ and not self.children:
            return 0  # a LayerNorm over several axes has a matrix
        own = sum(len(shape) > 1 for shape in self.own.values())
        return own + sum(child.weights for child in self.children)

    @cached_property
    def layers(self) -> dict[str, tuple[int, int]]:
        """The input and output width of each linear layer and convolution below, by path."""
        if isinstance(self.module, nn.Linear):
            return {self.path: (self.module.in_features, self.module.out_features)}
        if isinstance(self.module, _CONVOLUTIONS):
            return {self.path: (self.module.in_channels, self.module.out_channels)}
        return {path: pair for child in self.children for path, pair in child.layers.items()}

    @property
    def is_container(self) -> bool:
        return isinstance(self.module, nn.ModuleList | nn.Sequential | nn.ModuleDict)

    @property
    def is_norm(self) -> bool:
        return 'Norm' in self.kind.__name__ and not self.weights

    def numbered_lists(self) -> dict[str, list['Node']]:
        """Return the numbered children in order: `layer1` and `layer2` are under `'layer'`."""
        numbers = {child: parts for child in self.children if (parts := split_number(child.name))}
        lists: dict[str, list[Node]] = {}
        for child in sorted(numbers, key=lambda child: numbers[child][1]):
            lists.setdefault(numbers[child][0], []).append(child)
        return lists
