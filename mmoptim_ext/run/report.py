"""What a resume did: one block in the log."""

import ast
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from mmengine.logging import MMLogger

from ..checks import printable
from ..logs import log
from . import ranks

# These settings say how the run was started, not what it trains.
_HOW_STARTED = ('work_dir', 'resume', 'load_from', 'launcher', 'experiment_name', 'randomness.seed')
_HOOK_FLAGS = ('.auto_resume', '.branch_from', '.new_schedule', '.trust', '.save_every_minutes')
_MOST_CHANGES = 30


@dataclass(eq=False)
class Report:
    """Collects lines from when the checkpoint is read until the first iteration.

    Attributes:
        facts: Where the run resumes, and with which settings.
        restored: What was restored, besides the weights.
        problems: Why the run will differ from one that was never stopped.
        false_warnings: The first words of MMEngine's warnings that do not hold under our hook.
    """

    facts: list[str] = field(default_factory=list)
    restored: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    false_warnings: tuple[str, ...] = (
        'Resumed iteration number is not divisible',
        'Advance dataloader',
        'Skip advancing dataloader',
    )

    def listen(self) -> None:
        MMLogger.get_current_instance().addFilter(self)

    def stop_listening(self) -> None:
        MMLogger.get_current_instance().removeFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        """Drop false warnings, and keep what the controller's parts say of a resume for later."""
        if getattr(record, 'is_about_resume', False):
            self.facts.append(record.getMessage())
            return False
        return not record.getMessage().startswith(self.false_warnings)

    def inexact(self, reason: str | None) -> None:
        if reason and reason not in self.problems:
            self.problems.append(reason)

    def write(self, headline: str) -> None:
        """Log the block, with the problems of all ranks. Every rank must call this."""
        for problems in ranks.from_all(self.problems):
            for problem in problems:
                self.inexact(problem)
        lines = [line for fact in self.facts for line in fact.splitlines()]
        if self.restored:
            lines.append(f'restored: {", ".join(dict.fromkeys(self.restored))}')
        lines += [f'not exact: {problem}' for problem in self.problems]
        text = printable('\n  '.join([headline, *lines]), keep='\n')
        log(text, logging.WARNING if self.problems else logging.INFO)


def config_changes(before: str, now: str) -> list[str]:
    """Compare two configs as MMEngine dumps them. They are parsed, and never run."""
    try:
        old, new = (dict(settings_in(text)) for text in (before, now))
    except SyntaxError:  # it holds an object that has no Python spelling
        return [] if before == now else ['the config has changed']
    changes = [
        f'config: {key} {_change(old.get(key, "unset"), new.get(key, "unset"))}'
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key) and not (key in _HOW_STARTED or key.endswith(_HOOK_FLAGS))
    ]
    if len(changes) > _MOST_CHANGES:
        changes[_MOST_CHANGES:] = [f'config: {len(changes) - _MOST_CHANGES} more changes']
    return changes


def _change(old: str, new: str) -> str:
    """Of long values, show the part where they begin to differ."""
    skip = max(0, len(os.path.commonprefix([old, new])) - 100)  # noqa: RUF071  (not paths)
    return ' -> '.join(('...' if skip else '') + text[skip : skip + 200] for text in (old, new))


def settings_in(text: str) -> Iterator[tuple[str, str]]:
    """Yield each dotted key of a dumped config, with the source of its value."""
    for statement in ast.parse(text).body:
        if isinstance(statement, ast.Assign):
            yield from _leaves(ast.unparse(statement.targets[0]), statement.value)


def _leaves(key: str, node: ast.expr) -> Iterator[tuple[str, str]]:
    if isinstance(node, ast.Call) and not node.args:  # dict(a=1)
        for keyword in node.keywords:
            yield from _leaves(f'{key}.{keyword.arg}', keyword.value)
    elif isinstance(node, ast.List) and any(isinstance(item, ast.Call) for item in node.elts):
        for index, item in enumerate(node.elts):
            yield from _leaves(f'{key}.{index}', item)
    else:
        yield key, ast.unparse(node)
