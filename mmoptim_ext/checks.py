"""Checks on what users type, and the one error that they raise."""

import difflib
import math
import numbers
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

# YAML 1.1 wants a dot in a float, so it loads `1e-4` as a string.
SCIENTIFIC = re.compile(r'[+-]?(\d+\.?\d*|\.\d+)[eE][+-]?\d+$')
_DECIMAL = re.compile(r'[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?')
# A run may well be named after its lr, as in `work_dir: '1e-4'`.
_TEXT_KEY = re.compile(r'(.*_)?(dir|file|name|path|root)|load_from')


class ConfigError(ValueError):
    """A mistake in a config, or a checkpoint that does not fit it.

    The message names the cause. The commands print it without a traceback, and exit with status 2.
    """


def nearest(word: object, choices: Iterable[object], cutoff: float = 0.6) -> str | None:
    """Return the choice that is spelt most like `word`, if any is close."""
    by_lower = {str(choice).lower(): str(choice) for choice in choices}
    close = difflib.get_close_matches(str(word).lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[close[0]] if close else None


def suggest(word: object, choices: Iterable[object]) -> str:
    """Return a sentence that suggests the nearest choice, or nothing if none is close.

    >>> suggest('lr_mul', ['lr_mult', 'decay_mult'])
    " Did you mean 'lr_mult'?"
    """
    match = nearest(word, choices)
    return f' Did you mean {match!r}?' if match else ''


def unknown(what: str, word: object, choices: Iterable[str]) -> ConfigError:
    """Return the error for a name that is not one of `choices`."""
    choices = sorted(choices)
    hint = suggest(word, choices) or f' Choose from: {", ".join(choices)}.'
    return ConfigError(f'Unknown {what} {word!r}.{hint}')


def refuse_unknown(what: str, words: Iterable[object], choices: Collection[str]) -> None:
    """Raise ConfigError for the first of `words` that is not one of `choices`."""
    if strays := [word for word in words if word not in choices]:
        raise unknown(what, strays[0], choices)


def some(names: Iterable[str], limit: int = 3) -> str:
    """List the first few names.

    >>> some('abcde')
    'a, b, c and 2 more'
    """
    names = list(names)
    rest = f' and {len(names) - limit} more' if len(names) > limit else ''
    return ', '.join(names[:limit]) + rest


def printable(text: str, keep: str = '') -> str:
    r"""Escape the control characters that a terminal would act on.

    >>> print(printable('a\x1b[2J'))
    a\x1b[2J
    """
    return ''.join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


def walk_nested(node: Any, path: str = '') -> Iterator[tuple[str, Any]]:
    """Yield every node of nested config data, with its path as `--cfg-options` spells it."""
    yield path, node
    if isinstance(node, Mapping | list | tuple):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from walk_nested(child, f'{path}.{key}' if path else str(key))


def read_numbers(value: Any, key: str = '') -> Any:
    """Copy nested config data into plain containers, reading `'1e-4'` as a number.

    It stays text under a `key` that holds a name or a path.

    >>> read_numbers({'eps': '1e-4', 'work_dir': '1e-4'})
    {'eps': 0.0001, 'work_dir': '1e-4'}
    """
    if isinstance(value, Mapping):
        return {name: read_numbers(item, str(name)) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(read_numbers(item, key) for item in value)
    if isinstance(value, str) and SCIENTIFIC.fullmatch(value) and not _TEXT_KEY.fullmatch(key):
        return float(value)
    return value


def is_quoted_number(value: object) -> bool:
    return isinstance(value, str) and bool(_DECIMAL.fullmatch(value.strip()))


def _unquoted(value: Any) -> Any:
    """Where only a number will do, `'0.05'` is read as one."""
    return float(value) if is_quoted_number(value) else value


def number(key: str, value: Any, *, at_most: float = math.inf, positive: bool = False) -> float:
    """Return `value` as a finite float in [0, at_most], or (0, at_most] if `positive`."""
    value = _unquoted(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        value = float(value)
        if math.isfinite(value) and 0 <= value <= at_most and (value > 0 or not positive):
            return value
    lower = '(0' if positive else '[0'
    upper = 'inf)' if at_most == math.inf else f'{at_most:g}]'
    raise ConfigError(f'{key} must be a number in {lower}, {upper}, not {value!r}.')


def count(key: str, value: Any, *, at_least: int = 0) -> int:
    """Return `value` as an int. A whole float, such as `1e3`, is accepted."""
    value = _unquoted(value)
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_real and float(value).is_integer() and value >= at_least:
        return int(value)
    raise ConfigError(f'{key} must be a whole number, {at_least} or more, not {value!r}.')


def flag(key: str, value: Any) -> bool:
    """Return `value` as a bool; the string `'False'` would otherwise count as true."""
    if value not in (True, False):
        raise ConfigError(f'{key} must be True or False, not {value!r}.')
    return bool(value)


def as_list(value: Any) -> list:
    """Return a list or a tuple as a list, and put anything else into a list of one."""
    return list(value) if isinstance(value, list | tuple) else [value]


def strings(key: str, value: Any) -> tuple[str, ...]:
    """Return one string, or a collection of them, as a tuple."""
    if value is None:
        return ()
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    items = tuple(as_list(value))
    if not all(isinstance(item, str) and item for item in items):
        raise ConfigError(f'{key} must be a non-empty string or a list of them, not {value!r}.')
    return items
