"""MMEngine's own `paramwise_cfg` keys, as one rule with MMEngine's precedence."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from ...checks import ConfigError, flag, nearest, number
from ..effects import EFFECT_KEYS, Context, Effect, Rule, Source
from ..tensors import TensorInfo, class_names
from .selectors import spelling_hint

_FACTORS = (
    'bias_lr_mult',
    'dcn_offset_lr_mult',
    'norm_decay_mult',
    'bias_decay_mult',
    'dwconv_decay_mult',
    'flat_decay_mult',
)
STOCK_KEYS = ('custom_keys', 'bypass_duplicate', *_FACTORS)
_VALUES = ('lr_mult', 'decay_mult', 'lr', 'weight_decay')
_NORMS = {'_BatchNorm', '_InstanceNorm', 'GroupNorm', 'LayerNorm'}
# MMEngine's list lacks these norms of language models. Others, such as RTMPose's ScaleNorm, stay
# out, because published configs decay them.
_NEWER_NORMS = re.compile(r'(RMS|Layer)Norm(\d[dD])?$')
# In a custom_keys entry these would reach the group, where nothing reads them.
_RULE_ONLY = {*EFFECT_KEYS, 'extra_options', 'layer_decay_rate'} - {'group'}


def is_mmcv_dcn(module: nn.Module) -> bool:
    ops = {cls.__name__ for cls in type(module).__mro__ if cls.__module__.startswith('mmcv.ops')}
    return bool(ops & {'DeformConv2d', 'ModulatedDeformConv2d'})


def _name_in_stock(tensor: TensorInfo) -> str:
    """MMEngine matches against `prefix + '.' + name`, so a root tensor reads `.cls_token`."""
    return tensor.name if '.' in tensor.name else f'.{tensor.name}'


def _factor_effect(key: str, factor: float) -> Effect:
    lr_mult, decay_mult = (factor, 1) if key.endswith('lr_mult') else (1, factor)
    return Effect(reason=key, source=Source(key=key), lr_mult=lr_mult, decay_mult=decay_mult)


def _custom_effect(key: str, cfg: Any) -> Effect:
    label = f'custom_keys[{key!r}]'
    if not isinstance(cfg, Mapping):
        raise ConfigError(f'{label} must be a dict such as dict(lr_mult=0.1), not {cfg!r}.')
    values = {name: value for name, value in cfg.items() if name in _VALUES}
    options = {name: value for name, value in cfg.items() if name not in _VALUES}
    return Effect(reason=label, source=Source(key='custom_keys'), options=options, **values)


class StockRule(Rule):
    """The stock keys. The optimizer's `option_names` serve to find typos in `custom_keys`."""

    def __init__(self, cfg: Mapping[str, Any], option_names: Collection[str]) -> None:
        self.factors = {key: number(key, cfg[key]) for key in _FACTORS if key in cfg}
        self.option_names = option_names
        self.forced = flag('force_default_settings', cfg.get('force_default_settings') or False)
        custom_keys = cfg.get('custom_keys', {})
        if not isinstance(custom_keys, Mapping):
            raise ConfigError(f'custom_keys must be a dict, not {custom_keys!r}.')
        # The longest key wins, and of equally long ones the first in the alphabet.
        keys = sorted(custom_keys, key=lambda key: (-len(str(key)), str(key)))
        self.custom = {str(key): _custom_effect(str(key), custom_keys[key]) for key in keys}

    def effects(self, context: Context) -> Iterable[tuple[TensorInfo, Effect]]:
        by_key = {key: _factor_effect(key, factor) for key, factor in self.factors.items()}
        for tensor in context.tensors:
            name = _name_in_stock(tensor)
            custom = next((effect for key, effect in self.custom.items() if key in name), None)
            lr_key = decay_key = None
            if by_key and (custom is None or self.forced):
                lr_key, decay_key = self._keys_for(tensor)
            if custom is not None:  # with force_default_settings, a stock factor overrides it
                custom = replace(custom, lr_mult=1, lr=None) if lr_key else custom
                custom = replace(custom, decay_mult=1, weight_decay=None) if decay_key else custom
                yield tensor, custom
            yield from ((tensor, by_key[key]) for key in (lr_key, decay_key) if key)
        self._check_keys(context)

    def _keys_for(self, tensor: TensorInfo) -> tuple[str | None, str | None]:
        """Return the key that sets a tensor's lr, and the one that sets its decay."""
        module, chain = tensor.module, tensor.owners[0]
        prefix, _, leaf = tensor.name.rpartition('.')
        in_dcn = len(chain) > 1 and is_mmcv_dcn(chain[-2])
        classes = class_names(type(module))
        is_norm = bool(classes & _NORMS)
        is_conv = isinstance(module, nn.Conv2d)
        lr_key = self._first_given(
            dcn_offset_lr_mult=in_dcn and is_conv and 'conv_offset' in prefix,
            bias_lr_mult=leaf == 'bias' and not is_norm and not in_dcn,
        )
        decay_key = self._first_given(
            norm_decay_mult=is_norm or any(map(_NEWER_NORMS.search, classes)),
            bias_decay_mult=leaf == 'bias' and not in_dcn,
            dwconv_decay_mult=is_conv and module.in_channels == module.groups,
            flat_decay_mult=tensor.ndim == 1 and not in_dcn,
        )
        return lr_key, decay_key

    def _first_given(self, **applies: bool) -> str | None:
        """Return the first key that both applies and is in the config."""
        return next((key for key in applies if applies[key] and key in self.factors), None)

    def _check_keys(self, context: Context) -> None:
        for key, effect in self.custom.items():
            matched = [tensor for tensor in context.tensors if key in _name_in_stock(tensor)]
            if not matched:
                hint = spelling_hint(key, context, self.custom)
                context.warn(f'custom_keys[{key!r}] matches no tensor.{hint}')
            for option in sorted(effect.options.keys() - {*self.option_names}):
                meant = nearest(option, [*_VALUES, *self.option_names], cutoff=0.75)
                rule = f'dict(regex={re.escape(key)!r}, {option}={effect.options[option]!r})'
                start = f'{effect.reason} has {option!r}'
                if option in _RULE_ONLY:
                    context.mistakes.append(f'{start}, which needs a rule: rules=[{rule}].')
                elif meant == 'decay_mult' and all(map(context.has_no_decay, matched)):
                    context.warn(f'{start}. Did you mean {meant!r}?')  # harmless, as in ViTPose
                elif meant:
                    context.mistakes.append(
                        f'{start}. Did you mean {meant!r}? If your optimizer reads {option!r}, '
                        "give it in a rule's extra_options."
                    )
        has_dcn = (is_mmcv_dcn(m) for tensor in context.tensors for m in tensor.owners[0][-2:])
        if 'dcn_offset_lr_mult' in self.factors and not any(has_dcn):
            context.warn(
                "dcn_offset_lr_mult has no offsets to act on: it sees only compiled mmcv's "
                'deformable convolutions. dcn_lr_mult goes by names, and works on any model.'
            )
