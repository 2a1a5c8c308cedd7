"""Finds each tensor's position: in the stem, in a block, between two blocks, or at the top."""

import bisect
import itertools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from torch import nn

from ..tensors import join
from .stacks import DOWN_WORDS, HEAD_WORDS, STEM_WORDS, find_trunks, pick_trunk
from .tree import Node, Shapes, split_number, words

_INPUT_WORDS = {'in', 'input', 'patch', 'stem', 'pos', 'position', 'positional', 'wte', 'wpe'}
_OUTPUT_WORDS = HEAD_WORDS | {'final', 'last', 'post', 'out', 'output', 'logit', 'logits'}
_OUTPUT_WORDS |= {'loss', 'criterion', 'temperature', 'decoder', 'unembed', 'query', 'queries'}
_TOKEN_WORDS = STEM_WORDS | {'token', 'tokens', 'register', 'registers'}
# ResNet's names for its first and last layers, which other models also use elsewhere.
_USUALLY_FIRST = {'conv1': True, 'fc': False}
_BARE_NORM_NAMES = {'norm', 'ln', 'layernorm', 'layer_norm'}


@dataclass(frozen=True)
class Position:
    """Where a tensor sits. One that lies `between` blocks has the numbers of the next block."""

    kind: Literal['stem', 'block', 'between', 'top']
    stage: int = 0
    block: int = 0


def _tensor_runs_first(name: str, shape: tuple[int, ...]) -> bool:
    """Take a tensor beside the blocks for a token or a table, unless it is a scalar or output."""
    name_words = words(name)
    if name_words & (_INPUT_WORDS | _TOKEN_WORDS):
        return True
    return shape not in ((), (1,)) and not name_words & (_OUTPUT_WORDS | {'proj', 'projection'})


def _named_as_first(node: Node) -> bool | None:
    """Does a module's name or class say that it runs before the blocks, after them, or neither?"""
    name_words = words(node.name)
    if name_words & _OUTPUT_WORDS:
        return False
    if name_words & _INPUT_WORDS or isinstance(node.module, nn.Embedding):
        return True
    if name_words & {'class', 'bbox', 'mask'} and 'embed' in name_words:  # a detector's heads
        return None
    return True if name_words & _TOKEN_WORDS or node.name.startswith('pre_') else None


def _is_final_norm(parent: Node, child: Node) -> bool:
    """Is this the only norm beside the blocks, and just called `norm`? Then it runs last."""
    is_alone = [other for other in parent.children if other.is_norm] == [child]
    return is_alone and child.name in _BARE_NORM_NAMES and 'Batch' not in child.kind.__name__


class Structure:
    """Finds the blocks of `module`, and each tensor's position relative to them.

    A list of blocks whose tensors are all `idle` is ignored.

    Attributes:
        depths: The number of blocks in each stage.
        positions: The position of each tensor, by name.
        doubts: Guesses to warn the user of.
    """

    def __init__(
        self, module: nn.Module, shapes: Shapes, idle: Collection[str] = (), num_layers: int = 0
    ) -> None:
        self.root = root = Node(module, shapes)
        trunks = find_trunks(root)
        self.stack = stack = pick_trunk(trunks, idle, num_layers)
        self.depths = [len(blocks) for _, blocks in stack.stages]
        # The tensors in the blocks of other towers. They get the lr of the top.
        self.foreign = {name for other in trunks if other is not stack for name in other.names}
        self.index = {block: i for i, block in enumerate(stack.blocks)}
        self.starts = [0, *itertools.accumulate(self.depths)]  # each stage's first block
        self.stages = {node for node, _ in stack.stages if node is not stack.parent}
        self.span: dict[Node, tuple[int, int]] = {}  # the range of blocks that a node holds
        # For each tensor, the number of blocks before it, and whether it is inside the next one.
        self.found: dict[str, tuple[int, bool]] = {}
        self.doubts: list[str] = []
        self._measure(root)
        self._visit(root, in_stage=False)
        self.positions = {name: self._position(name) for name in shapes}

    def _position(self, name: str) -> Position:
        index, inside = self.found[name]
        if index == len(self.index):
            return Position('top')
        if index == 0 and not inside:
            return Position('stem')
        stage = bisect.bisect_right(self.starts, index) - 1
        return Position('block' if inside else 'between', stage, index - self.starts[stage])

    def _measure(self, node: Node) -> None:
        """Fill `span` for this node and all below it."""
        if node in self.index:
            self.span[node] = (self.index[node], self.index[node] + 1)
            return
        for child in node.children:
            self._measure(child)
        if spans := [self.span[child] for child in node.children if child in self.span]:
            self.span[node] = (min(spans)[0], max(spans)[1])

    def _put(self, names: list[str], index: int, inside: bool = False) -> None:
        self.found.update(dict.fromkeys(names, (index, inside)))

    def _visit(self, node: Node, in_stage: bool) -> None:
        if node in self.index:
            self._put(node.names, self.index[node], inside=True)
            return
        in_stage = in_stage or node in self.stages
        first, end = self.span[node]
        for name, shape in node.own.items():
            # In a model with a second tower, `level_embed` belongs to that tower's pyramid.
            is_foreign = self.foreign and 'level' in words(name)
            early = _tensor_runs_first(name, shape) and not is_foreign
            self._put([join(node.path, name)], first if early else end)
        position = first  # the number of blocks that are registered before `child`
        for child in node.children:
            if child in self.span:
                self._visit(child, in_stage)
                position = max(position, self.span[child][1])
            elif not self.foreign.isdisjoint(child.names):
                self._put(child.names, len(self.index))
            elif isinstance(node.module, nn.Sequential) or child.name.isdigit():
                self._put(child.names, position)  # these run in the order of registration
            elif in_stage:
                self._put(child.names, self._within_stage(node, child, position))
            elif position not in (first, end):
                self._put(child.names, position)
            else:
                early = self._runs_first(node, child, registered_first=position == first)
                self._put(child.names, first if early else end)
        if not in_stage:
            self._put_companions(node)

    def _runs_first(self, parent: Node, child: Node, registered_first: bool) -> bool:
        by_name = _named_as_first(child)
        if by_name is not None:
            return by_name
        if (by_widths := self._fits_first(child)) is not None:
            return by_widths
        if _USUALLY_FIRST.get(child.name, registered_first) != registered_first:
            role = 'head' if registered_first else 'stem'
            self.doubts.append(f'{child.path} is taken for the {role}, by its name alone')
            return not registered_first
        if registered_first and _is_final_norm(parent, child):
            self.doubts.append(
                f'{child.path} is registered before the blocks, but is taken for the final norm'
            )
            return False
        is_list = isinstance(child.module, nn.ModuleList) and child.weights > 1
        is_large = child.weights >= max(sum(block.weights for block in self.stack.blocks), 2)
        # A large head is usual, but a large stem may be the real trunk.
        if registered_first and (is_list or is_large) and not words(child.name) & DOWN_WORDS:
            self.doubts.append(
                f'the blocks are taken to be those in {self.stack.label}, and all of {child.path} '
                'for a part of the stem'
            )
        return registered_first

    def _fits_first(self, child: Node) -> bool | None:
        """Do a module's widths show that it feeds the first block, or reads the last, or neither?

        It feeds the blocks if nothing gives what it takes. It ends the model if nothing takes what
        it gives. A multiple of a width counts too, since features get flattened, joined and split.
        """
        if not (own := list(child.layers.values())):
            return None
        takes, gives = own[0][0], own[-1][1]
        others = [pair for path, pair in self.root.layers.items() if path not in child.layers]
        first, last = (self.stack.blocks[i].layers.values() for i in (0, -1))
        if gives in {w for w, _ in first} and all(takes % w for _, w in others if w > 1):
            return True if len(own) == 1 else None  # more may be a new branch, as in ViT-Adapter
        if takes in {w for _, w in last} and gives % takes and all(gives != w for w, _ in others):
            return False
        return None

    def _within_stage(self, stage: Node, child: Node, position: int) -> int:
        """Return the position of a stage's child that is not a block, such as its downsampling.

        If only the last stage lacks it, it ends each stage. If only the first does, it opens each.
        """
        if stage not in self.stages:
            return position
        in_first, in_last = (
            any(other.name == child.name for other in self.stack.stages[i][0].children)
            for i in (0, -1)
        )
        start, end = self.span[stage]
        if in_first != in_last and not child.is_norm:
            return end if in_first else start
        return start if _named_as_first(child) else position

    def _put_companions(self, node: Node) -> None:
        """Position the lists with a member per stage (`downsample_layers`) or block (`norms`)."""
        staged = len(self.stack.stages) > 1
        starts = self.starts if staged else list(range(len(self.index) + 1))
        for name, members in self._series(node).items():
            name_words = words(name)
            missing = len(starts) - 1 - len(members)  # 1 for members that lie between the stages
            if name_words & (_OUTPUT_WORDS | {'stem'}) or missing not in (0, 1):
                continue
            one_for_each_block = not staged and not missing and len(members) > 1
            if name_words & DOWN_WORDS or (staged and name_words & _INPUT_WORDS):
                follows = missing or name_words & {'transition', 'transitions'}
                for names, start in zip(members, starts[1:] if follows else starts):
                    self._put(names, start)
            elif one_for_each_block and not name_words & (_TOKEN_WORDS | _INPUT_WORDS):
                for index, names in enumerate(members):
                    self._put(names, index, inside=True)
                if not any(word in name for word in ('norm', 'bn', 'ln')):
                    path = join(node.path, name)
                    self.doubts.append(f'each member of {path} is taken for a part of one block')

    def _series(self, node: Node) -> dict[str, list[list[str]]]:
        """Return the numbered lists beside the blocks, each as the tensor names of its members."""
        beside = {
            child
            for child in node.children
            if child not in self.span and self.foreign.isdisjoint(child.names)
        }
        series = {
            prefix: [member.names for member in members]
            for prefix, members in node.numbered_lists().items()
            if prefix and beside.issuperset(members) and words(prefix) & (DOWN_WORDS | _INPUT_WORDS)
        }
        for name in node.own:
            if (parts := split_number(name)) and words(name) & _INPUT_WORDS:  # pos_embed1, ...
                series.setdefault(parts[0], []).append([join(node.path, name)])
        for child in node.children:
            # A Sequential runs in one piece, though some keep their downsampling layers in one.
            is_list = isinstance(child.module, nn.ModuleList) or words(child.name) & DOWN_WORDS
            if child in beside and child.is_container and is_list:
                series[child.name] = [member.names for member in child.children]
        return series
