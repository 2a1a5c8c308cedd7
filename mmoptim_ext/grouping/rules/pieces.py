"""Finds the weights that hold several matrices: stacked experts, and fused attention layers."""

from collections.abc import Iterable

from torch import nn

from ..effects import Context, Effect, Rule
from ..tensors import TensorInfo, join, relative
from .hidden import LayerWeight, is_weight, list_layers

# GPT-NeoX's and Falcon's `query_key_value` is absent, as it interleaves the three head by head.
_QKV_NAMES = {'in_proj_weight', 'qkv', 'qkv_proj', 'to_qkv', 'Wqkv', 'c_attn'}
_KV_NAMES = {'kv', 'kv_proj', 'to_kv'}


class MatrixPieces(Rule):
    """Sets `stacked`, and with `split_fused` also `split`, for the tensors that take Muon."""

    stage = 1  # to see what the user's rules have set

    def __init__(self, split_fused: bool) -> None:
        self.split_fused = split_fused

    def effects(self, context: Context) -> Iterable[tuple[TensorInfo, Effect]]:
        layers = {layer.tensor: layer for layer in list_layers(context)} if self.split_fused else {}
        for tensor in context.tensors:
            options = {
                k: v for effect in context.effects[tensor] for k, v in effect.options.items()
            }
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
