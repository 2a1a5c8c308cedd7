"""Muon's rules. They find the hidden matrices, and the weights that hold several matrices."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from ..effects import Context, Effect, Rule
from ..layers.stacks import STEM_WORDS, find_trunks
from ..layers.tree import Node, words
from ..tensors import TensorInfo, class_names, join, leaf_of, parent_of, relative

_OUTPUT_WORDS = {'head', 'classifier', 'cls', 'reg', 'logit', 'logits', 'unembed'}
# GPT-NeoX's and Falcon's `query_key_value` is absent, as it interleaves the three head by head.
_QKV_NAMES = {'in_proj_weight', 'qkv', 'qkv_proj', 'to_qkv', 'Wqkv', 'c_attn'}
_KV_NAMES = {'kv', 'kv_proj', 'to_kv'}


def is_matrix(shape: Sequence[int]) -> bool:
    """Has it several rows and several columns, taken as (first dimension, everything else)?

    >>> is_matrix((8, 3, 1, 1)), is_matrix((8, 1, 1)), is_matrix((1, 197, 8))
    (True, False, False)
    """
    return len(shape) > 1 and shape[0] > 1 and max(shape[1:]) > 1


class HiddenMatrices(Rule):
    """Sets `use_muon` for every tensor: True for the weights of hidden layers."""

    def effects(self, context: Context) -> Iterable[tuple[TensorInfo, Effect]]:
        layers = list_layers(context)
        # An adapter's rank must not count as a width of the model, so the model's own layers are
        # judged without the adapters.
        own = [layer for layer in layers if not _is_adapter(layer.tensor)]
        ends = {tensor: reason for tensor, reason in _ends(layers).items() if _is_adapter(tensor)}
        ends |= _ends(own)
        for tensor in context.tensors:
            reason = _why_not_a_layers_matrix(tensor) or ends.get(tensor)
            options = {'use_muon': reason is None}
            if is_matrix(tensor.shape) and _is_transposed(tensor.module):
                options['transposed'] = True
            yield tensor, Effect(reason=reason or 'a hidden matrix', options=options)


def _why_not_a_layers_matrix(tensor: TensorInfo) -> str | None:
    if tensor.ndim < 2:
        return 'a flat tensor'
    if _is_embedding(tensor):
        return 'an embedding' if len(tensor.names) == 1 else 'an embedding, or tied to one'
    if not is_weight(tensor):
        return 'a token or a table, not the weight of a layer'
    if tensor.shape[1] == 1 and getattr(tensor.module, 'groups', 1) != 1:
        return 'a depthwise kernel'
    return None if is_matrix(tensor.shape) else 'a single row or column'


def _is_embedding(tensor: TensorInfo) -> bool:
    return any(isinstance(chain[-1], nn.Embedding | nn.EmbeddingBag) for chain in tensor.owners)


def _is_adapter(tensor: TensorInfo) -> bool:
    return 'lora' in words(tensor.name)


def is_weight(tensor: TensorInfo) -> bool:
    """Is it named like a layer's weight: `weight`, `in_proj_weight`, `weight_hh_l0`, `lora_A`?"""
    name_words = words(leaf_of(tensor.name))
    is_norm = 'Norm' in type(tensor.module).__name__
    return bool(name_words & {'weight', 'lora'}) and not (name_words & STEM_WORDS or is_norm)


def _is_transposed(module: nn.Module) -> bool:
    """A transposed convolution stores (in, out, ...), and so does transformers' Conv1D."""
    return getattr(module, 'transposed', None) is True or 'Conv1D' in class_names(type(module))


@dataclass(eq=False)
class LayerWeight:
    """A weight, with the widths that it takes and gives, and the repeated block that it is in."""

    tensor: TensorInfo
    takes: int
    gives: int
    block: Node | None


def list_layers(context: Context) -> list[LayerWeight]:
    """List layers and embeddings, frozen ones too, in the order of registration."""
    root = Node(context.model, {name: t.shape for t in context.tensors for name in t.names})
    blocks = [block for trunk in find_trunks(root) for block in trunk.blocks if block.weights > 1]
    block_of = {name: block for block in blocks for name in block.names}
    layers = []
    for tensor in context.tensors:
        if tensor.ndim > 1 and is_weight(tensor):
            groups = getattr(tensor.module, 'groups', 1) if tensor.ndim > 2 else 1
            gives, takes = tensor.shape[0], tensor.shape[1] * groups
            if _is_embedding(tensor):
                gives, takes = takes, 0
            elif _is_transposed(tensor.module):
                gives, takes = takes, gives
            elif isinstance(tensor.module, nn.RNNBase | nn.RNNCellBase):  # the rows hold all gates
                gives = tensor.module.hidden_size
            layers.append(LayerWeight(tensor, takes, gives, block_of.get(tensor.name)))
    return layers


def _ends(layers: list[LayerWeight]) -> dict[TensorInfo, str]:
    """Return the input and output layers, each with the words that `explain` shows."""
    ends = {layer.tensor: 'an input layer' for layer in _inputs(layers)}
    # A decoder's output has the width of the data, so the input layers must not count.
    inner = [layer for layer in layers if layer.tensor not in ends and layer.takes]
    return ends | {layer.tensor: 'an output layer' for layer in _outputs(inner)}


def _fits_block(layer: LayerWeight, layers: list[LayerWeight], width: int) -> bool:
    """Is it in a block that both takes and gives `width`, as a residual block does?"""
    mates = [other for other in layers if layer.block and other.block is layer.block]
    return any(m.takes == width for m in mates) and any(m.gives == width for m in mates)


def _inputs(layers: list[LayerWeight]) -> Iterator[LayerWeight]:
    """Yield the layers that take a width which no earlier layer gives."""
    given: set[int] = set()
    for layer in layers:
        if layer.block:
            if not given and not _fits_block(layer, layers, layer.takes):
                yield layer
        elif layer.takes not in given:
            # Between layers, features may be flattened or joined.
            is_derived = any(layer.takes % w == 0 or layer.takes - w in given for w in given - {1})
            if not is_derived or words(layer.tensor.name) & STEM_WORDS:
                yield layer
        given.add(layer.gives)


def _outputs(layers: list[LayerWeight]) -> list[LayerWeight]:
    """Return the layers that give a width which no other takes, those named so, and the last."""
    if not layers:
        return []
    last, taken = layers[-1], {layer.takes for layer in layers}
    found = []
    for layer, after in zip(layers, [*layers[1:], last]):
        is_fused = layer.gives % layer.takes == 0  # queries, keys and values in one, say
        is_flattened = layer.tensor.ndim > after.tensor.ndim and after.takes % layer.gives == 0
        module_name = leaf_of(parent_of(layer.tensor.name))
        is_first_half = after.takes == layer.gives != layer.takes  # of a head with two layers
        is_named = bool(words(module_name) & _OUTPUT_WORDS) and not is_first_half
        is_used = layer.gives in taken or is_fused or is_flattened
        if not layer.block and (is_named or not is_used):
            found.append(layer)
    # Some heads register their output layer before the layers that feed it.
    feeds = any(other.takes == last.gives for other in found)
    if not (feeds or _fits_block(last, layers, last.gives)):
        found.append(last)
    return found


class MatrixPieces(Rule):
    """Sets `stacked`, and with `split_fused` also `split`, for the tensors that take Muon."""

    stage = 1  # to see what the user's rules have set

    def __init__(self, split_fused: bool) -> None:
        self.split_fused = split_fused

    def effects(self, context: Context) -> Iterable[tuple[TensorInfo, Effect]]:
        layers = {layer.tensor: layer for layer in list_layers(context)} if self.split_fused else {}
        for tensor in context.tensors:
            options = {k: v for e in context.effects[tensor] for k, v in e.options.items()}
            if options['use_muon'] and 'stacked' not in options and _is_stack(tensor):
                found = {'stacked': True}
                if getattr(tensor.module, 'is_transposed', False):  # transformers' experts say so
                    found['transposed'] = options.get('transposed', True)
                yield tensor, Effect(reason='a stack of matrices', options=found)
            may_split = options['use_muon'] and 'split' not in options and tensor in layers
            if may_split and (split := _attention_split(layers[tensor], layers.values())):
                yield tensor, Effect(reason='fused attention weights', options={'split': split})


def _is_stack(tensor: TensorInfo) -> bool:
    module = tensor.module
    if tensor.ndim != 3 or min(tensor.shape[1:]) == 1 or isinstance(module, nn.Bilinear):
        return False
    if any(hasattr(module, name) for name in ('kernel_size', 'stride', 'padding')):  # a convolution
        return False
    return is_weight(tensor) or getattr(module, 'num_experts', None) == tensor.shape[0]


def _attention_split(
    fused: LayerWeight, layers: Iterable[LayerWeight]
) -> int | tuple[int, ...] | None:
    """Return the `split` of a weight that gives queries, keys and values, or the last two."""
    parent, _, name = fused.tensor.name.removesuffix('.weight').rpartition('.')
    if fused.tensor.ndim != 2 or name not in _QKV_NAMES | _KV_NAMES:
        return None
    siblings = {x.tensor.name: x for x in layers if relative(x.tensor.name, parent)}
    if name in _KV_NAMES or join(parent, 'q_attn.weight') in siblings:  # GPT-2's cross-attention
        return 2 if fused.gives % 2 == 0 else None
    # The queries are as wide as the input of the output projection. With grouped queries, that is
    # a multiple of the width of the keys.
    for queries in sorted(x.takes for x in siblings.values() if x.gives == fused.takes):
        keys, is_odd = divmod(fused.gives - queries, 2)
        if queries and keys > 0 and not is_odd and queries % keys == 0:
            return 3 if queries == keys else (queries, keys, keys)
    return None
