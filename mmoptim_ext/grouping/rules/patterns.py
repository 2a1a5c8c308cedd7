"""Finds the patterns that users write in tensor names, in bounded time."""

import contextlib
import re
import signal
import threading
from collections.abc import Iterable

from ...checks import ConfigError

_SECONDS_FOR_A_REGEX = 2


def segment_pattern(pattern: str) -> re.Pattern:
    """Compile a pattern that matches whole dotted segments. `*` stays inside its segment.

    >>> [bool(segment_pattern('blocks.1').search(n)) for n in ('a.blocks.1.w', 'blocks.10.w')]
    [True, False]
    """
    first, *rest = map(re.escape, _pieces(pattern))
    # Backtracking over many stars would take years. A lookahead never backtracks, so each star
    # but the last is matched inside one.
    middle = ''.join(f'(?=(?P<s{i}>[^.]*?{text}))(?P=s{i})' for i, text in enumerate(rest[:-1]))
    last = f'[^.]*{rest[-1]}' if rest else ''
    return re.compile(rf'(?<![^.]){first}{middle}{last}(?![^.])')


def _pieces(pattern: str) -> list[str]:
    return pattern.strip().strip('.').split('*')


def with_segments(pattern: str, names: Iterable[str]) -> list[str]:
    """Return the names in which `segment_pattern` finds the pattern."""
    literal = max(_pieces(pattern), key=len)  # a substring test is ten times as quick
    return list(filter(segment_pattern(pattern).search, [n for n in names if literal in n]))


def with_regex(regex: re.Pattern, names: Iterable[str]) -> list[str]:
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
