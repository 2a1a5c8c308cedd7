"""The rules that users write in `paramwise_cfg.rules`."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ...checks import ConfigError, count, strings, suggest
from ..effects import Context, Effect, Rule, Source
from ..tensors import TensorInfo, class_names

SELECTOR_KEYS = ('match', 'regex', 'module', 'min_ndim', 'max_ndim', 'exclude')


def segment_pattern(pattern: str) -> re.Pattern:
    """Compile a run of whole dotted segments, in which `*` stays inside its segment.

    >>> [bool(segment_pattern('blocks.1').search(n)) for n in ('a.blocks.1.w', 'blocks.10.w')]
    [True, False]
    """
    body = '[^.]*'.join(map(re.escape, pattern.strip().strip('.').split('*')))
    return re.compile(rf'(?<![^.]){body}(?![^.])')


def name_runs(tensors: Iterable[TensorInfo], length: int) -> set[str]:
    """Return every run of `length` segments in the names, to suggest a spelling from."""
    split = [name.split('.') for tensor in tensors for name in tensor.names]
    return {'.'.join(s[i : i + length]) for s in split for i in range(len(s) - length + 1)}


def suggest_name(pattern: str, tensors: Iterable[TensorInfo]) -> str:
    return suggest(pattern, sorted(name_runs(tensors, pattern.strip('.').count('.') + 1)))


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
        self.match = {p: segment_pattern(p) for p in _patterns(f'{label}.match', cfg.get('match'))}
        self.exclude = {
            p: segment_pattern(p) for p in _patterns(f'{label}.exclude', cfg.get('exclude'))
        }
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

    def names_in(self, tensor: TensorInfo) -> list[str]:
        """Return those of the tensor's names under which it is selected."""
        if not self.min_ndim <= tensor.ndim <= self.max_ndim:
            return []
        if any(p.search(name) for p in self.exclude.values() for name in tensor.names):
            return []
        return [
            name
            for name, chain in zip(tensor.names, tensor.owners)
            if (not self.match or any(p.search(name) for p in self.match.values()))
            and (not self.regex or any(p.search(name) for p in self.regex))
            and (not self.modules or any(class_names(type(m)) & {*self.modules} for m in chain))
        ]

    def select(self, context: Context) -> list[TensorInfo]:
        """Return the selected tensors; it is an error if there are none."""
        selected = [tensor for tensor in context.tensors if self.names_in(tensor)]
        dead = self._dead_patterns(context.tensors)
        if not selected:
            raise ConfigError(f'{self.label} selects no tensor. {" ".join(dead)}'.strip())
        for message in dead:
            context.warn(f'{self.label}: {message}')
        return selected

    def _dead_patterns(self, tensors: list[TensorInfo]) -> list[str]:
        names = [name for tensor in tensors for name in tensor.names]
        dead = [
            f'No name has the whole segments {text!r}.{suggest_name(text, tensors)}'
            for text, pattern in (self.match | self.exclude).items()
            if not any(map(pattern.search, names))
        ]
        if self.modules:
            kinds = {type(m) for tensor in tensors for chain in tensor.owners for m in chain}
            classes = sorted({name for kind in kinds for name in class_names(kind)})
            dead += [
                f'No module with tensors is a {name}.{suggest(name, classes)}'
                for name in self.modules
                if name not in classes
            ]
        return dead


class SelectRule(Rule):
    """Gives one effect to all that a selector picks."""

    def __init__(self, selector: Selector, effect: Effect) -> None:
        self.selector = selector
        self.shared_effect = effect

    def effects(self, context: Context) -> Iterable[tuple[TensorInfo, Effect]]:
        return [(tensor, self.shared_effect) for tensor in self.selector.select(context)]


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
