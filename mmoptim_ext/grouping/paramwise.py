"""Turns a `paramwise_cfg` into rules."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

from ..checks import ConfigError, as_list, flag, number, strings, unknown
from ..registry import PARAM_RULES, build
from .effects import EFFECT_KEYS, Effect, Rule, Source
from .rules.layer_decay import LAYER_KEYS, OPENMMLAB_KEYS, RATE_KEYS, LayerDecayRule
from .rules.no_decay import UserListed
from .rules.offsets import DCN_KEYWORDS, OffsetRule
from .rules.selectors import SELECTOR_KEYS, RegisteredRule, Selector, SelectRule
from .rules.stock import STOCK_KEYS, StockRule

_RULE_KEYS = (*SELECTOR_KEYS, *EFFECT_KEYS, *LAYER_KEYS, 'extra_options')
PARAMWISE_KEYS = (
    *STOCK_KEYS,
    *LAYER_KEYS,
    *OPENMMLAB_KEYS,
    *('no_decay_keywords', 'no_decay_names', 'dcn_lr_mult', 'dcn_keywords', 'rules', 'strict'),
    'force_default_settings',
)
# Keys of other projects' constructors, and what to write instead.
_FOREIGN_KEYS = {
    'base_total_batch_size': "It needs constructor='YOLOOptimWrapperConstructor'.",
    'fc_lr5': "docs/recipes.md has TSM's values as a paramwise_cfg.",
    'offset_lr_scale': (
        "Write dcn_lr_mult, with dcn_keywords=['sampling_offsets', 'reference_points']."
    ),
}


def _unknown_key(label: str, key: str, value: Any, known: Collection[str]) -> ConfigError:
    hint = _FOREIGN_KEYS.get(key)
    if isinstance(value, Mapping) and value and value.keys() <= {'lr_mult', 'decay_mult'}:
        factors = ', '.join(f'{name}={factor!r}' for name, factor in value.items())
        hint = f'If it is part of a name, write rules=[dict(regex={re.escape(key)!r}, {factors})].'
    if hint and label == 'paramwise_cfg':
        return ConfigError(f'Unknown {label} key {key!r}. {hint}')
    return unknown(f'{label} key', key, known)


class Paramwise:
    """A checked `paramwise_cfg`. A key that is None counts as absent.

    `option_names` are the group options that the optimizer takes, or None if that is unknown.
    """

    def __init__(self, cfg: Mapping[str, Any], option_names: Collection[str] | None) -> None:
        self.option_names = option_names
        self.warnings: list[str] = []
        cfg = self._tidy('paramwise_cfg', cfg, PARAMWISE_KEYS)
        if isinstance(cfg.get('custom_keys'), Mapping):
            cfg['custom_keys'] = {
                key: self._tidy(f'custom_keys[{key!r}]', v) if isinstance(v, Mapping) else v
                for key, v in self._tidy('custom_keys', cfg['custom_keys']).items()
            }
        self.cfg = cfg
        flag('strict', cfg.get('strict', False))
        self.rules: list[Rule] = [
            UserListed(
                strings('no_decay_keywords', cfg.get('no_decay_keywords')),
                strings('no_decay_names', cfg.get('no_decay_names')),
            ),
            StockRule(cfg, option_names or ()),
        ]
        for index, rule_cfg in enumerate(as_list(cfg.get('rules', []))):
            self.rules += self._user_rules(f'rules[{index}]', rule_cfg)
        if 'dcn_lr_mult' in cfg:
            keywords = strings('dcn_keywords', cfg.get('dcn_keywords', DCN_KEYWORDS))
            self.rules.append(OffsetRule(number('dcn_lr_mult', cfg['dcn_lr_mult']), keywords))
        elif 'dcn_keywords' in cfg:
            raise ConfigError("paramwise_cfg has 'dcn_keywords', which needs a dcn_lr_mult.")
        # A rule with a rate of its own takes the top-level map and floor as its defaults.
        need_a_rate = OPENMMLAB_KEYS if self.has_layer_decay else OPENMMLAB_KEYS + LAYER_KEYS
        if cfg.keys() & RATE_KEYS:
            self.rules.append(LayerDecayRule(cfg))
        elif stray := cfg.keys() & need_a_rate:
            raise ConfigError(
                f'paramwise_cfg has {min(stray)!r}, which needs a layer_decay_rate beside it.'
            )

    @property
    def has_layer_decay(self) -> bool:
        return any(isinstance(rule, LayerDecayRule) for rule in self.rules)

    def _tidy(
        self, label: str, cfg: Mapping[str, Any], known: Collection[str] | None = None
    ) -> dict[str, Any]:
        """Drop a stray `_delete_`. Given the `known` keys, refuse others and drop None values."""
        tidy = {}
        for key, value in cfg.items():
            if key in ('_delete', '_delete_'):
                self.warnings.append(
                    f'{label} has a stray {key!r}, which is ignored. MMEngine acts on _delete_ '
                    'only where a base config has the same key.'
                )
            elif known is not None and key not in known and key != '_scope_':
                raise _unknown_key(label, key, value, known)
            elif value is not None or known is None:
                tidy[key] = value
        return tidy

    def _user_rules(self, label: str, cfg: Any) -> list[Rule]:
        """Read one item of `rules`. A dict with both an effect and a rate makes two rules."""
        if isinstance(cfg, Rule):
            return [RegisteredRule(label, cfg)]
        if not isinstance(cfg, Mapping):
            raise ConfigError(
                f"{label} must be a dict such as dict(match='head', lr_mult=10), not {cfg!r}."
            )
        if 'type' in cfg:
            return [RegisteredRule(label, build(PARAM_RULES, self._tidy(label, cfg)))]
        cfg = self._tidy(label, cfg, _RULE_KEYS)
        selector = Selector(label, cfg)
        rules: list[Rule] = []
        if cfg.keys() & {*EFFECT_KEYS, 'extra_options'}:
            rules.append(SelectRule(selector, self._effect(label, cfg, selector)))
        if 'layer_decay_rate' in cfg:
            defaults = {key: self.cfg[key] for key in LAYER_KEYS if key in self.cfg}
            rules.append(LayerDecayRule(defaults | cfg, selector))
        elif stray := cfg.keys() & LAYER_KEYS:
            raise ConfigError(f'{label} has {min(stray)!r}, which needs a layer_decay_rate.')
        if not rules:
            raise ConfigError(
                f'{selector.label} does nothing. Give it one of: {", ".join(EFFECT_KEYS)}, '
                'layer_decay_rate.'
            )
        return rules

    def _effect(self, label: str, cfg: Mapping[str, Any], selector: Selector) -> Effect:
        changes = {key: cfg[key] for key in EFFECT_KEYS if key in cfg}
        effect = Effect(reason=selector.label, source=Source(key='rules'), **changes)
        for key in effect.options:
            if self.option_names is not None and key not in self.option_names:
                error = unknown(f'optimizer option in {label}:', key, self.option_names)
                raise ConfigError(
                    f'{error} One that the optimizer reads from its groups, but does not take, '
                    'goes in extra_options.'
                )
        extra = Effect(reason=selector.label, options=cfg.get('extra_options', {})).options
        return dataclasses.replace(effect, options={**effect.options, **extra})
