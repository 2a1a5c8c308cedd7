"""Places every tensor of a tower: in the stem, in a block, between two blocks, or at the top."""

import bisect
import itertools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from torch import nn

from ..tensors import join
from .stacks import DOWN_WORDS, HEAD_WORDS, STEM_WORDS, Stack, find_towers, pick_tower
from .tree import Node, Shapes, split_number, words

_INPUT_WORDS = {'in', 'input', 'patch', 'stem', 'pos', 'position', 'positional', 'wte', 'wpe'}
_OUTPUT_WORDS = HEAD_WORDS | {'final', 'last', 'post', 'out', 'output', 'logit', 'logits'}
_OUTPUT_WORDS |= {'loss', 'criterion', 'temperature', 'decoder', 'unembed'}
_TOKEN_WORDS = STEM_WORDS | {'token', 'tokens', 'register', 'registers'}
_PLAIN_NORMS = {'norm', 'ln', 'layernorm', 'layer_norm'}


@dataclass(frozen=True)
class Place:
    """Where a tensor sits. One that lies `between` blocks has the numbers of the next block."""

    kind: Literal['stem', 'block', 'between', 'top']
    stage: int = 0
    block: int = 0


@dataclass(frozen=True)
class Structure:
    depths: list[int]  # blocks in each stage
    places: dict[str, Place]  # by tensor name
    doubts: list[str]  # guesses that the user should hear about


def _tensor_runs_first(name: str, shape: tuple[int, ...]) -> bool:
    """A bare tensor beside the blocks is a token or a table, unless it says otherwise."""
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
    """The only norm beside the blocks, with a name that says no more, is seldom the stem's."""
    is_alone = [other for other in parent.children if other.is_norm] == [child]
    return is_alone and child.name in _PLAIN_NORMS and 'Batch' not in child.kind.__name__


class _Placer:
    """Gives each tensor the index of the first block that does not run before it."""

    def __init__(self, root: Node, stack: Stack, others: list[Stack]) -> None:
        self.stack = stack
        self.foreign = {name for other in others for name in other.names}
        self.index = {block: i for i, block in enumerate(stack.blocks)}
        self.starts = [0, *itertools.accumulate(len(blocks) for _, blocks in stack.stages)]
        self.stages = {node for node, _ in stack.stages if node is not stack.parent}
        self.span: dict[Node, tuple[int, int]] = {}  # the blocks that a node holds
        self.found: dict[str, tuple[int, bool]] = {}  # the index; is the tensor inside that block
        self.weights = sum(block.weights for block in stack.blocks)
        self.doubts: list[str] = []
        self._measure(root)
        self._visit(root, in_stage=False)

    def place(self, name: str) -> Place:
        index, inside = self.found[name]
        if index == len(self.index):
            return Place('top')
        if index == 0 and not inside:
            return Place('stem')
        stage = bisect.bisect_right(self.starts, index) - 1
        return Place('block' if inside else 'between', stage, index - self.starts[stage])

    def _measure(self, node: Node) -> None:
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
            # Beside a second list, an embedding of pyramid levels is that list's.
            is_foreign = self.foreign and 'level' in words(name)
            early = _tensor_runs_first(name, shape) and not is_foreign
            self._put([join(node.path, name)], first if early else end)
        position = first
        for child in node.children:
            if child in self.span:
                self._visit(child, in_stage)
                position = max(position, self.span[child][1])
            elif not self.foreign.isdisjoint(child.names):
                self._put(child.names, len(self.index))
            elif isinstance(node.module, nn.Sequential) or child.name.isdigit():
                self._put(child.names, position)  # here the order of registration is the truth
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
        if registered_first and _is_final_norm(parent, child):
            self.doubts.append(
                f'{child.path} is registered before the blocks, but is taken for the final norm'
            )
            return False
        is_list = isinstance(child.module, nn.ModuleList) and child.weights > 1
        is_large = child.weights >= max(self.weights, 2)
        # A large head is usual, but a large stem may be the real trunk.
        if registered_first and (is_list or is_large) and not words(child.name) & DOWN_WORDS:
            self.doubts.append(
                f'the blocks are taken to be those in {self.stack.label}, and all of {child.path} '
                'for a part of the stem'
            )
        return registered_first

    def _within_stage(self, stage: Node, child: Node, position: int) -> int:
        """Downsampling that the first stage lacks opens a stage; if the last lacks it, it ends."""
        if stage not in self.stages:
            return position
        in_first, in_last = (
            any(other.name == child.name for other in self.stack.stages[i][0].children)
            for i in (0, -1)
        )
        if in_first != in_last and not child.is_norm:
            return self.span[stage][in_first]
        return self.span[stage][0] if _named_as_first(child) else position

    def _put_companions(self, node: Node) -> None:
        """Place what has a member for each stage (`downsample_layers`) or block (`norms`)."""
        staged = len(self.stack.stages) > 1
        starts = self.starts if staged else list(range(len(self.index) + 1))
        for name, members in self._series(node).items():
            name_words, missing = words(name), len(starts) - 1 - len(members)
            if name_words & (_OUTPUT_WORDS | {'stem'}) or missing not in (0, 1):
                continue
            if name_words & DOWN_WORDS or (staged and name_words & _INPUT_WORDS):
                follows = missing or name_words & {'transition', 'transitions'}
                for names, start in zip(members, starts[1:] if follows else starts):
                    self._put(names, start)
            elif (
                not (staged or missing or name_words & (_TOKEN_WORDS | _INPUT_WORDS))
                and len(members) > 1
            ):
                for index, names in enumerate(members):
                    self._put(names, index, inside=True)
                if not any(word in name for word in ('norm', 'bn', 'ln')):
                    path = join(node.path, name)
                    self.doubts.append(f'each member of {path} is taken for a part of one block')

    def _series(self, node: Node) -> dict[str, list[list[str]]]:
        """Return the numbered things beside the blocks, as the tensor names of each member."""
        beside = {
            child
            for child in node.children
            if child not in self.span and self.foreign.isdisjoint(child.names)
        }
        series = {
            prefix: [member.names for member in run]
            for prefix, run in node.runs().items()
            if prefix and beside.issuperset(run) and words(prefix) & (DOWN_WORDS | _INPUT_WORDS)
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


def read_structure(
    module: nn.Module, shapes: Shapes, idle: Collection[str] = (), num_layers: int = 0
) -> Structure:
    """Place the tensors of `module`. A tower whose tensors are all `idle` is passed over."""
    root = Node(module, shapes)
    towers = find_towers(root)
    stack = pick_tower(towers, idle, num_layers)
    placer = _Placer(root, stack, [tower for tower in towers if tower is not stack])
    return Structure(
        depths=[len(blocks) for _, blocks in stack.stages],
        places={name: placer.place(name) for name in shapes},
        doubts=placer.doubts,
    )
