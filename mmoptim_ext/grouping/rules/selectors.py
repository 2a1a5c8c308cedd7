"""The rules that users write in `paramwise_cfg.rules`."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ...checks import ConfigError, count, strings, suggest
from ..effects import Context, Effect, Rule, Source
from ..tensors import TensorInfo
from .patterns import with_regex, with_segments

SELECTOR_KEYS = ('match', 'regex', 'module', 'min_ndim', 'max_ndim', 'exclude')


def suggest_name(pattern: str, tensors: Iterable[TensorInfo]) -> str:
    """Suggest a spelling, from the runs of as many segments in the tensors' names."""
    length = pattern.strip('.').count('.') + 1
    split = [name.split('.') for tensor in tensors for name in tensor.names]
    runs = {'.'.join(s[i : i + length]) for s in split for i in range(len(s) - length + 1)}
    return suggest(pattern, sorted(runs))


def spelling_hint(pattern: str, context: Context) -> str:
    """`suggest_name` reads every name, so only the first warnings get its answer."""
    return suggest_name(pattern, context.tensors) if len(context.warnings) < 20 else ''


def _patterns(key: str, value: Any) -> tuple[str, ...]:
    # `match=0` is how YAML and --cfg-options spell the first child of a Sequential.
    items = value if isinstance(value, list | tuple | set) else [value]
    return strings(key, [str(v) if type(v) is int else v for v in items if v is not None])


class Selector:
    """Picks tensors. All the conditions that are given must hold."""

    def __init__(self, label: str, cfg: Mapping[str, Any]) -> None:
        given = {key: cfg[key] for key in SELECTOR_KEYS if cfg.get(key) is not None}
        shown = ', '.join(f'{key}={value!r}' for key, value in given.items())
        self.label = f'{label} ({shown or "every tensor"})'
        self.match = _patterns(f'{label}.match', cfg.get('match'))
        self.exclude = _patterns(f'{label}.exclude', cfg.get('exclude'))
        try:
            self.regex = [re.compile(p) for p in strings(f'{label}.regex', cfg.get('regex'))]
        except re.error as error:
            raise ConfigError(f'{self.label}: not a regular expression: {error}.') from None
        self.source = Source(self.label, 'rules', (*self.match, *(p.pattern for p in self.regex)))
        modules = given.get('module', ())
        modules = modules if isinstance(modules, list | tuple) else [modules]
        self.modules = strings(f'{label}.module', [getattr(m, '__name__', m) for m in modules])
        self.min_ndim = count(f'{label}.min_ndim', given.get('min_ndim', 0))
        self.max_ndim = count(f'{label}.max_ndim', given.get('max_ndim', 2**31))
        for key in ('match', 'regex', 'module'):
            if key in given and given[key] in ([], ()):
                raise ConfigError(f'{label}.{key} is empty, so the rule selects nothing.')

    def select(self, context: Context) -> dict[str, TensorInfo]:
        """Return the selected tensors by the names that fit; it is an error if there are none."""
        tensors = context.by_name
        found = {text: with_segments(text, tensors) for text in (*self.match, *self.exclude)}
        names = [n for text in self.match for n in found[text]] if self.match else list(tensors)
        if self.regex:
            names = [name for regex in self.regex for name in with_regex(regex, names)]
        if self.modules:
            names = [name for name in names if not context.classes[name].isdisjoint(self.modules)]
        excluded = {tensors[name] for text in self.exclude for name in found[text]}
        selected = {
            name: tensor
            for name in names
            if (tensor := tensors[name]) not in excluded
            and self.min_ndim <= tensor.ndim <= self.max_ndim
        }
        unmatched = [
            f'No name has the whole segments {text!r}.{spelling_hint(text, context)}'
            for text in found
            if not found[text]
        ]
        unmatched += [
            f'No module with tensors is a {name}.'
            + suggest(name, sorted(frozenset().union(*context.classes.values())))
            for name in self.modules
            if not any(name in classes for classes in context.classes.values())
        ]
        if not selected:
            raise ConfigError(f'{self.label} selects no tensor. {" ".join(unmatched)}'.strip())
        for message in unmatched:
            context.warn(f'{self.label}: {message}')
        return selected


class SelectRule(Rule):
    """Gives one effect to all that a selector picks."""

    def __init__(self, selector: Selector, effect: Effect) -> None:
        self.selector = selector
        self.shared_effect = effect

    def effects(self, context: Context) -> Iterable[tuple[TensorInfo, Effect]]:
        return dict.fromkeys(self.selector.select(context).values(), self.shared_effect).items()


class RegisteredRule(Rule):
    """A rule from PARAM_RULES, held to the same standard: it must act on something."""

    def __init__(self, label: str, rule: Any) -> None:
        if not isinstance(rule, Rule):
            raise ConfigError(f'{label}: {rule!r} must be a subclass of mmoptim_ext.Rule.')
        self.label = label
        self.rule = rule
        self.stage = rule.stage

    def effects(self, context: Context) -> Iterable[tuple[TensorInfo, Effect]]:
        effects = list(self.rule.effects(context))
        if not effects:
            raise ConfigError(f'{self.label} ({type(self.rule).__name__}) selects no tensor.')
        for tensor, effect in effects:
            if not isinstance(effect, Effect):
                raise ConfigError(f'{self.label} must return an Effect or None, not {effect!r}.')
            yield tensor, replace(effect, source=Source(f'{self.label} ({effect.reason})', 'rules'))
