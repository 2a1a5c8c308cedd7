"""Reads from a module tree which block each tensor belongs to. No model is named here.

A *stack* is a numbered list of blocks, or of stages that hold blocks. A model with one stack is a
stem, that stack, and a top.
"""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from torch import nn

from ..checks import ConfigError
from .tensors import children, join

# Registration order misleads, so the words in a name are heard first.
_INPUT_WORDS = {'in', 'input', 'patch', 'stem', 'pos', 'position', 'positional', 'wte', 'wpe'}
_TOP_WORDS = {'final', 'last', 'post', 'out', 'output', 'head', 'heads', 'neck', 'pooler'}
_TOP_WORDS |= {'classifier', 'logit', 'logits', 'class', 'bbox', 'temperature'}
_STEM_WORDS = {'emb', 'embed', 'embedding', 'embeddings', 'token', 'tokens', 'pre', 'registers'}
_PARALLEL_WORDS = {'expert', 'experts', 'heads', 'branches'}
_PLAIN_NORMS = {'norm', 'ln', 'layernorm', 'layer_norm'}
_NUMBERED = re.compile(r'(.*?)(\d+)')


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


class _Node:
    """A module that has tensors somewhere below it."""

    def __init__(self, module: nn.Module, name: str, path: str, names: list[str]) -> None:
        self.module, self.name, self.path = module, name, path
        self.names = names  # relative to this module
        below: dict[str, list[str]] = {}
        for head, _, rest in (name.partition('.') for name in names):
            if rest:
                below.setdefault(head, []).append(rest)
        self.kids = [
            _Node(child, key, join(path, key), below[key])
            for key, child in children(module)
            if key in below
        ]

    @cached_property
    def full_names(self) -> list[str]:
        return [join(self.path, name) for name in self.names]

    @property
    def is_list(self) -> bool:
        """Is this a container, and not a module that gives each child a role?"""
        return isinstance(self.module, nn.ModuleList | nn.Sequential | nn.ModuleDict) and (
            all(_NUMBERED.fullmatch(kid.name) for kid in self.kids)
            or len({type(kid.module) for kid in self.kids}) == 1
        )

    def is_like(self, other: '_Node') -> bool:
        """A first block may have more than the others: a shortcut, a position bias."""
        mine, theirs = set(self.names), set(other.names)
        return type(self.module) is type(other.module) and (mine <= theirs or theirs <= mine)


@dataclass
class _Stack:
    parent: _Node
    stages: list[tuple[_Node, list[_Node]]]  # each stage, with its blocks

    @property
    def blocks(self) -> list[_Node]:
        return [block for _, blocks in self.stages for block in blocks]


def _words(name: str) -> set[str]:
    return set(re.findall('[a-z]+', name.lower()))


def _blocks_of_stage(node: _Node) -> list[_Node]:
    """Return the blocks that `node` would have if it were a stage."""
    lists = [node] if node.is_list else []
    lists += [kid for kid in node.kids if kid.is_list and not _words(kid.name) & _PARALLEL_WORDS]
    for holder in lists:
        if not holder.kids:
            continue
        kind = Counter(type(kid.module) for kid in reversed(holder.kids)).most_common(1)[0][0]
        blocks = [kid for kid in holder.kids if type(kid.module) is kind]
        # A Sequential of plain layers is one block (an MLP), unless it says otherwise.
        declared = 'blocks' in _words(holder.name) and holder is not node
        plain = not blocks[-1].kids and not isinstance(holder.module, nn.ModuleList)
        alike = all(block.is_like(blocks[-1]) for block in blocks)
        bulk = 2 * sum(len(block.names) for block in blocks) > len(node.names)
        if declared or (alike and bulk and not plain and (len(blocks) > 1 or holder.kids == blocks)):
            return blocks
    return []


def _stack_of(parent: _Node, members: list[_Node]) -> _Stack:
    inner = [_blocks_of_stage(member) for member in members]
    if any(len(blocks) > 1 for blocks in inner):
        return _Stack(parent, [(m, blocks) for m, blocks in zip(members, inner) if blocks])
    if isinstance(parent.module, nn.Sequential):  # may hold the stem and the head as well
        kinds = Counter(type(member.module) for member in members if member.kids)
        hits = [i for i, member in enumerate(members) if kinds[type(member.module)] > 1]
        if hits:
            members = members[hits[0] : hits[-1] + 1]
    return _Stack(parent, [(parent, members)])


def _stacks(node: _Node) -> Iterator[_Stack]:
    """Yield the outermost stacks: lists, and runs of siblings such as layer1 to layer4."""
    runs: dict[str, list[_Node]] = {}
    for kid in node.kids:
        numbered = _NUMBERED.fullmatch(kid.name)
        if numbered:
            runs.setdefault(numbered[1], []).append(kid)
    taken: list[_Node] = []
    for stem, run in runs.items():
        repeats = len({type(kid.module) for kid in run}) < len(run)
        is_stack = repeats and (not stem or any(kid.kids for kid in run) or stem in ('layer', 'block'))
        if is_stack or (isinstance(node.module, nn.ModuleList) and not stem):
            taken += run
            yield _stack_of(node, run)
    for kid in node.kids:
        if kid not in taken:
            yield from _stacks(kid)


def _main_stack(root: _Node, idle: Collection[str]) -> _Stack:
    stacks = list(_stacks(root))
    if not stacks:
        raise ConfigError('it has no numbered list of blocks')

    def label(stack: _Stack) -> str:
        first = stack.stages[0][0] if stack.stages[0][0] is not stack.parent else stack.blocks[0]
        return first.path.rstrip('0123456789').rstrip('.')

    side = _INPUT_WORDS | _TOP_WORDS | _STEM_WORDS | _PARALLEL_WORDS
    side |= {'downsample', 'downsamples', 'norm', 'norms', 'proj', 'projector', 'projection'}
    preferences = (
        lambda s: not _words(label(s)) & side,
        lambda s: any(b.kids for b in s.blocks) or isinstance(s.parent.module, nn.ModuleList),
        lambda s: any(name not in idle for b in s.blocks for name in b.full_names),
    )
    for prefer in preferences:
        stacks = [stack for stack in stacks if prefer(stack)] or stacks
    if len(stacks) > 1:
        raise ConfigError(
            f'it has {len(stacks)} towers, with blocks in {", ".join(map(label, stacks))}'
        )
    return stacks[0]


def _runs_first(name: str, node: _Node | None, before: bool, later: Sequence[_Node]) -> bool:
    """Does a module (or a bare tensor, if `node` is None) beside the blocks run before them?"""
    words = _words(name)
    is_norm = node is not None and 'Norm' in type(node.module).__name__
    if words & _INPUT_WORDS or (node is None and words & _STEM_WORDS):
        return True
    if words & _TOP_WORDS:
        return False
    if words & _STEM_WORDS:
        return True
    if node is None:
        return not words & {'proj', 'projection'}
    if before and is_norm and name in _PLAIN_NORMS and 'Batch' not in type(node.module).__name__:
        # The only norm beside the blocks is the final one, wherever it was registered.
        return any('Norm' in type(other.module).__name__ for other in later)
    return before or isinstance(node.module, nn.Embedding)


class _Reader:
    """Gives each tensor the index of the first block that does not run before it."""

    def __init__(self, root: _Node, stack: _Stack) -> None:
        self.stack = stack
        self.index = {block: i for i, block in enumerate(stack.blocks)}
        self.total = len(self.index)
        self.starts = [0, *itertools.accumulate(len(blocks) for _, blocks in stack.stages)]
        self.stage_of = {node: i for i, (node, _) in enumerate(stack.stages)}
        self.span: dict[_Node, tuple[int, int]] = {}
        self.found: dict[str, tuple[int, bool]] = {}  # name -> (index, is it inside that block)
        self._measure(root)
        self._visit(root, in_stage=False)

    def _measure(self, node: _Node) -> None:
        if node in self.index:
            self.span[node] = (self.index[node], self.index[node] + 1)
            return
        for kid in node.kids:
            self._measure(kid)
        spans = [self.span[kid] for kid in node.kids if kid in self.span]
        if spans:
            self.span[node] = (spans[0][0], spans[-1][1])

    def _put(self, names: list[str], index: int, inside: bool = False) -> None:
        self.found.update(dict.fromkeys(names, (index, inside)))

    def _visit(self, node: _Node, in_stage: bool) -> None:
        if node in self.index:
            return self._put(node.full_names, self.index[node], inside=True)
        in_stage = in_stage or (node in self.stage_of and node is not self.stack.parent)
        first, end = self.span[node]
        for name in node.names:
            if '.' not in name:
                early = _runs_first(name, None, True, ())
                self._put([join(node.path, name)], first if early else end)
        last = max(i for i, kid in enumerate(node.kids) if kid in self.span)
        position = first
        for kid in node.kids:
            if kid in self.span:
                self._visit(kid, in_stage)
                position = self.span[kid][1]
            elif in_stage:
                self._put(kid.full_names, self._within_stage(node, kid, position))
            elif not self._put_per_stage(node, kid):
                if position in (first, end):
                    early = _runs_first(kid.name, kid, position == first, node.kids[last + 1 :])
                    self._put(kid.full_names, first if early else end)
                else:
                    self._put(kid.full_names, position)
        return None

    def _within_stage(self, stage: _Node, kid: _Node, position: int) -> int:
        """Downsampling that the first stage lacks opens a stage; if the last lacks it, it ends."""
        if stage not in self.stage_of or kid.name.isdigit():
            return position
        in_first, in_last = (
            any(other.name == kid.name for other in self.stack.stages[i][0].kids) for i in (0, -1)
        )
        return position if in_first == in_last else self.span[stage][in_first]

    def _put_per_stage(self, parent: _Node, kid: _Node) -> bool:
        """Place what has one member for each stage: `downsample_layers`, or `patch_embed1`..."""
        stages = len(self.stack.stages)
        numbered = _NUMBERED.fullmatch(kid.name)
        leads_in = _words(kid.name) & {'downsample', 'downsamples', 'patch', 'down', 'merges'}
        if stages == 1 or not leads_in:
            return False
        if numbered:
            members = [k for k in parent.kids if k.name.rstrip('0123456789') == numbered[1]]
        else:
            members = kid.kids if isinstance(kid.module, nn.ModuleList | nn.Sequential) else []
            if 'patch' in leads_in and not isinstance(kid.module, nn.ModuleList):
                return False
        if len(members) not in (stages, stages - 1):
            return False
        self._put(kid.full_names, 0)
        for stage, member in enumerate(members, start=stages - len(members)):
            self._put(member.full_names, self.starts[stage])
        return True

    def place(self, name: str) -> Place:
        index, inside = self.found[name]
        if index == self.total:
            return Place('top')
        if index == 0 and not inside:
            return Place('stem')
        stage = max(i for i, start in enumerate(self.starts) if start <= index)
        return Place('block' if inside else 'between', stage, index - self.starts[stage])


def read_structure(root: nn.Module, names: list[str], idle: Collection[str] = ()) -> Structure:
    """Place the tensors `names` of `root`. A tower whose tensors are all `idle` is passed over."""
    tree = _Node(root, '', '', names)
    stack = _main_stack(tree, idle)
    reader = _Reader(tree, stack)
    return Structure(
        depths=[len(blocks) for _, blocks in stack.stages],
        places={name: reader.place(name) for name in names},
    )
