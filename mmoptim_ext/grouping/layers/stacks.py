"""Finds the blocks of a model in its module tree. No model is named here.

A *stack* is a numbered list of blocks, or of stages that hold blocks. A *trunk* is a stack that is
not just a part of a stem or a head. A model with two trunks, such as CLIP, has two *towers*.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from ...checks import ConfigError
from ..tensors import join, leaf_of, parent_of
from .tree import Node, words

HEAD_WORDS = {'head', 'heads', 'neck', 'classifier', 'pooler', 'predictor', 'projector', 'fpn'}
HEAD_WORDS |= {'upscale', 'upsample', 'upsampler'}
STEM_WORDS = {'stem', 'patch', 'emb', 'embed', 'embeds', 'embedding', 'embeddings'}
DOWN_WORDS = {'down', 'downs', 'downsample', 'downsamples', 'downsampling', 'merge', 'merges'}
DOWN_WORDS |= {'merging', 'transition', 'transitions'}
_BLOCK_WORDS = {'block', 'blocks', 'resblocks', 'layer', 'layers', 'h'}
_STAGE_WORDS = {'stage', 'stages', 'level', 'levels'}
# The members of these lists run side by side, not one after another.
_PARALLEL_WORDS = {'expert', 'experts', 'heads', 'branch', 'branches', 'tower', 'towers'}
_PARALLEL_WORDS |= {'backbones', 'models', 'adapters'}


class SeveralTowers(ConfigError):
    """`lists` has the path of each tower's list of blocks."""

    def __init__(self, message: str, lists: Sequence[str]) -> None:
        super().__init__(message)
        self.lists = lists


@dataclass(eq=False)
class Stack:
    label: str  # `encoder.layers`; or `layer`, for layer1 to layer4
    parent: Node
    stages: list[tuple[Node, list[Node]]]  # without stages: the parent, and all the blocks

    @property
    def blocks(self) -> list[Node]:
        return [block for _, blocks in self.stages for block in blocks]

    @property
    def names(self) -> list[str]:
        return [name for block in self.blocks for name in block.names]

    @property
    def has_real_blocks(self) -> bool:
        """Does some block have several matrices? In an MLP, each has one."""
        return any(block.weights > 1 for block in self.blocks)

    @property
    def is_named_for_blocks(self) -> bool:
        return words(leaf_of(self.label)) <= _BLOCK_WORDS | _STAGE_WORDS

    @property
    def is_surely_blocks(self) -> bool:
        return self.is_named_for_blocks and self.has_real_blocks

    @property
    def is_aside(self) -> bool:
        """Does its name make it a part of the stem, the downsampling or a head?"""
        name_words = words(self.label)
        if name_words & (HEAD_WORDS | {'fc'}):
            return True
        return bool(name_words & (STEM_WORDS | DOWN_WORDS)) and not self.is_surely_blocks


def _repeats(nodes: list[Node]) -> bool:
    """Do at least two of the nodes have the same class?"""
    return len({node.kind for node in nodes}) < len(nodes)


def _name_has(name: str, vocabulary: set[str]) -> bool:
    return bool(words(leaf_of(name)) & vocabulary)


def _without_single_layers(members: list[Node]) -> list[Node]:
    """Drop the single layers that lie among blocks, and the norms that lie among layers."""
    real = [member for member in members if member.weights > 1]
    layers = [member for member in members if member.weights]
    if not real or (len(real) == 1 and _repeats([m for m in layers if m.children])):
        return layers
    kinds = {member.kind for member in real if not member.is_container}
    return [member for member in layers if member.weights > 1 or member.kind in kinds]


def _blocks_in(node: Node) -> list[Node]:
    """Return the blocks that `node` would have if it were a stage."""
    for child in node.children:
        if child.is_container and 'blocks' in words(child.name):
            return _without_single_layers(child.children)
    for prefix, members in node.numbered_lists().items():
        blocks = _without_single_layers(members)
        if _repeats(blocks) and blocks[-1].weights > 1 and _is_list(node, prefix, members):
            return blocks
    for child in node.children:  # a child's blocks count if they hold most of the node's tensors
        is_parallel = _name_has(child.name, _PARALLEL_WORDS)
        if (child.is_container or not node.is_container) and not is_parallel:
            blocks = _blocks_in(child)
            if 2 * sum(len(block.shapes) for block in blocks) > len(node.shapes):
                return blocks
    return [child for child in node.children if child.weights > 1] if node.is_container else []


def _one_layer_blocks_in(node: Node, is_stage: bool) -> list[Node]:
    """Return blocks of one layer each, unless `node` is only an MLP or a stem."""
    layers = [child for child in node.children if child.weights] if node.is_container else []
    if len({layer.kind for layer in layers}) != 1:
        return []
    return layers if is_stage or (layers[0].children and not layers[0].is_container) else []


def _are_stages(label: str, lists: dict[Node, list[Node]]) -> bool:
    """Are the keys of `lists` stages? Blocks hold lists too (experts), so more proof is needed."""
    several = {member: blocks for member, blocks in lists.items() if len(blocks) > 1}

    def is_evident(member: Node) -> bool:
        """Is it a list of equal blocks, or does a name say `blocks` or `stages`?"""
        blocks = lists[member]
        holder = parent_of(blocks[0].path)
        ends_alike = all(block.shapes == blocks[-1].shapes for block in blocks[-2:])
        twins = blocks == member.children and ends_alike
        named = holder != member.path and _name_has(holder, {'blocks'})
        return twins or named or _name_has(label, _STAGE_WORDS)

    if any(map(is_evident, several)) or (all(lists.values()) and all(map(is_evident, lists))):
        return True
    # Without a telling name: stages differ in width or depth, and each one holds blocks.
    repeating = {member.kind for member, blocks in several.items() if _repeats(blocks)}
    alike = [blocks for member, blocks in lists.items() if member.kind in repeating]
    sizes = {(len(blocks), *blocks[-1].shapes.values()) for blocks in alike if blocks}
    return len(sizes) > 1 and (all(alike) or repeating == {nn.Sequential})


def _stages(label: str, members: list[Node]) -> list[tuple[Node, list[Node]]]:
    """Return the members that are stages, with their blocks; none if the members are blocks."""
    named = _name_has(label, _STAGE_WORDS)
    lists = {member: _blocks_in(member) for member in members}
    if not any(lists.values()):
        lists = {member: _one_layer_blocks_in(member, named) for member in members}
    if not _are_stages(label, lists):
        return []
    # A member with no blocks is downsampling, a stem or a head. But if it has the class of a stage
    # or of a block, it is a stage of one block.
    kinds = {
        node.kind
        for member, blocks in lists.items()
        for node in (member, *blocks)
        if len(blocks) > 1 and not node.is_container
    }
    return [(m, lists[m] or [m]) for m in members if lists[m] or m.kind in kinds]


def _blocks(parent: Node, members: list[Node]) -> list[Node]:
    blocks = _without_single_layers(members)
    if not blocks and _name_has(parent.name, _BLOCK_WORDS):
        blocks = members
    if isinstance(parent.module, nn.Sequential) and not _name_has(parent.name, {'blocks'}):
        # It may hold the stem and the head as well.
        kinds = Counter(block.kind for block in blocks)
        repeated = [i for i, block in enumerate(blocks) if kinds[block.kind] > 1]
        return blocks[repeated[0] : repeated[-1] + 1] if repeated else []
    return blocks


def _is_list(parent: Node, prefix: str, members: list[Node]) -> bool:
    """Do these numbered children run one after another, as layers?"""
    if _name_has(prefix or parent.name, _PARALLEL_WORDS):
        return False
    if not prefix:
        is_declared = isinstance(parent.module, nn.ModuleList) or _name_has(parent.name, {'blocks'})
        return is_declared or _repeats(members)
    # fc1 and fc2 are the parts of one block; layer1 and layer2 are two blocks.
    are_blocks = _name_has(prefix, _BLOCK_WORDS) or any(member.children for member in members)
    return _repeats(members) and are_blocks


def _stack(parent: Node, prefix: str, members: list[Node]) -> Stack | None:
    label = join(parent.path, prefix.rstrip('_-'))
    if stages := _stages(label, members):
        return Stack(label, parent, stages)
    blocks = _blocks(parent, members)
    return Stack(label, parent, [(parent, blocks)]) if blocks else None


def _find_stacks(node: Node) -> Iterator[Stack]:
    """Yield the outermost stacks below a node."""
    lists = node.numbered_lists()
    layers, stages = ([member.name for member in lists.get(key, ())] for key in ('layer', 'stage'))
    if layers == ['layer1'] and stages[:1] == ['stage2']:  # then `layer1` is the first stage
        lists['stage'] = lists.pop('layer') + lists['stage']
    taken: set[Node] = set()
    for prefix, members in lists.items():
        if _is_list(node, prefix, members) and (stack := _stack(node, prefix, members)):
            taken.update(stack.blocks, (stage for stage, _ in stack.stages))
            yield stack
    for child in node.children:
        if child not in taken:
            yield from _find_stacks(child)


def find_trunks(root: Node) -> list[Stack]:
    """Return the trunk of each tower."""
    # An MLP in the head is not a trunk, even where there is no other list.
    stacks = [stack for stack in _find_stacks(root) if not stack.is_aside or stack.is_surely_blocks]
    for prefer in (  # each test narrows the choice, unless it would leave nothing
        lambda stack: not stack.is_aside,
        lambda stack: stack.has_real_blocks or stack.is_named_for_blocks,
        lambda stack: stack.has_real_blocks or not isinstance(stack.parent.module, nn.Sequential),
    ):
        stacks = [stack for stack in stacks if prefer(stack)] or stacks
    return stacks


def pick_trunk(trunks: list[Stack], idle: Collection[str], num_layers: int) -> Stack:
    """Return the only trunk. One whose tensors are all `idle`, as a teacher's are, does not count.

    Of several lists in one module, it is the one with `num_layers` blocks.
    """
    trunks = [trunk for trunk in trunks if any(name not in idle for name in trunk.names)] or trunks
    if not trunks:
        raise ConfigError('it has no numbered list of blocks')
    if len({parent_of(trunk.parent.path) for trunk in trunks}) == 1:
        trunks = [trunk for trunk in trunks if len(trunk.blocks) == num_layers] or trunks
    if len(trunks) > 1:
        lists = [trunk.label or 'its own list' for trunk in trunks]
        raise SeveralTowers(f'it has {len(lists)} towers, with blocks in {", ".join(lists)}', lists)
    return trunks[0]
