"""The rules that users write in `paramwise_cfg.rules`, and the patterns that they select by."""

import contextlib
import re
import signal
import threading
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ...checks import ConfigError, as_list, count, strings, suggest
from ..effects import Context, Effect, Rule, Source
from ..tensors import TensorInfo

SELECTOR_KEYS = ('match', 'regex', 'module', 'min_ndim', 'max_ndim', 'exclude')
_SECONDS_FOR_A_REGEX = 2


def segment_pattern(pattern: str) -> re.Pattern:
    """Compile a pattern that matches whole dotted segments. `*` matches no dot.

    >>> [bool(segment_pattern('blocks.1').search(n)) for n in ('a.blocks.1.w', 'blocks.10.w')]
    [True, False]
    """
    first, *rest = map(re.escape, pattern.strip().strip('.').split('*'))
    # Backtracking over many stars would take years. A lookahead never backtracks, so each star
    # but the last is matched inside one.
    middle = ''.join(f'(?=(?P<s{i}>[^.]*?{text}))(?P=s{i})' for i, text in enumerate(rest[:-1]))
    last = f'[^.]*{rest[-1]}' if rest else ''
    return re.compile(rf'(?<![^.]){first}{middle}{last}(?![^.])')


def with_segments(pattern: str, names: Iterable[str]) -> list[str]:
    """Return the names in which `segment_pattern` finds the pattern."""
    literal = max(pattern.strip().strip('.').split('*'), key=len)  # `in` is ten times as quick
    return list(filter(segment_pattern(pattern).search, [n for n in names if literal in n]))


def _with_regex(regex: re.Pattern, names: Iterable[str]) -> list[str]:
    """Return the names in which the regex is found, or refuse one that takes too long."""

    def refuse(*_: object) -> None:
        raise ConfigError(
            f'The regex {regex.pattern!r} took more than {_SECONDS_FOR_A_REGEX} s. A repeat inside '
            'a repeat, such as (a+)+, can take years. Remove one of the two, or use `match`.'
        )

    with contextlib.ExitStack() as undo:
        # Only a signal can stop `re`, and only the main thread on Unix gets one.
        if hasattr(signal, 'setitimer') and threading.current_thread() is threading.main_thread():
            handler = signal.signal(signal.SIGVTALRM, refuse)
            undo.callback(signal.signal, signal.SIGVTALRM, handler or signal.SIG_DFL)
            timer = signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS_FOR_A_REGEX)
            undo.callback(signal.setitimer, signal.ITIMER_VIRTUAL, *timer)
        return list(filter(regex.search, names))


def suggest_name(pattern: str, tensors: Iterable[TensorInfo]) -> str:
    """Suggest the part of a tensor's name, of as many dotted segments, that is most alike."""
    length = pattern.strip('.').count('.') + 1
    split = [name.split('.') for tensor in tensors for name in tensor.names]
    pieces = {'.'.join(s[i : i + length]) for s in split for i in range(len(s) - length + 1)}
    return suggest(pattern, sorted(pieces))


def spelling_hint(pattern: str, context: Context, listed: Iterable[str]) -> str:
    """Suggest a spelling, unless the config has `listed` that one beside `pattern` already."""
    if len(context.warnings) >= 20:  # each suggestion reads every name
        return ''
    hint = suggest_name(pattern, context.tensors)
    others = (other.strip('.') for other in listed if other != pattern)
    return '' if any(repr(other) in hint for other in others) else hint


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
        modules = as_list(given.get('module', ()))
        self.modules = strings(f'{label}.module', [getattr(m, '__name__', m) for m in modules])
        self.min_ndim = count(f'{label}.min_ndim', given.get('min_ndim', 0))
        self.max_ndim = count(f'{label}.max_ndim', given.get('max_ndim', 2**31))
        for key, patterns in dict(match=self.match, regex=self.regex, module=self.modules).items():
            if key in given and not patterns:
                raise ConfigError(f'{label}.{key} is empty, so the rule selects nothing.')

    def select(self, context: Context) -> dict[str, TensorInfo]:
        """Return the selected tensors by name. Selecting none is an error."""
        tensors = context.by_name
        found = {text: with_segments(text, tensors) for text in (*self.match, *self.exclude)}
        names = [n for text in self.match for n in found[text]] if self.match else list(tensors)
        if self.regex:
            names = [name for regex in self.regex for name in _with_regex(regex, names)]
        if self.modules:
            names = [name for name in names if not context.classes[name].isdisjoint(self.modules)]
        # A tied tensor is excluded as soon as one of its names is.
        excluded = {tensors[name] for text in self.exclude for name in found[text]}
        names = [name for name in names if self.min_ndim <= tensors[name].ndim <= self.max_ndim]
        selected = {name: tensors[name] for name in names if tensors[name] not in excluded}
        unmatched = [
            f'No name has the whole segments {text!r}.{spelling_hint(text, context, found)}'
            for text in found
            if not found[text]
        ]
        for name in self.modules:
            if name not in (known := frozenset().union(*context.classes.values())):
                hint = suggest(name, sorted(known))
                unmatched.append(f'No module with tensors is a {name}.{hint}')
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
    """Wraps a user's own `Rule`. Like a dict in `rules`, it must select some tensor."""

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
