"""Turns what MMEngine raises over a faulty config into one message."""

import contextlib
import inspect
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from mmengine import registry as registries

from ..checks import ConfigError, suggest
from ..registry import family

_UNREGISTERED = re.compile(r'(\S+) is not in the (?:\S+::)?(.+?) registry')
_UNEXPECTED = re.compile(r"(\w+)(?:\.__init__)?\(\) got an unexpected keyword argument '(\w+)'")


def _registered(name: str) -> set[str]:
    roots = [r for r in vars(registries).values() if getattr(r, 'name', None) == name]
    return {key for root in roots for registry in family(root) for key in registry.module_dict}


def _arguments(error: BaseException, callee: str) -> tuple[str, set[str]]:
    """Return the class that was being built when `error` was raised, and what it takes."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        local = frame.f_locals
        cls: Any = local.get('obj_cls') or local.get('scheduler_cls') or frame.f_globals.get(callee)
        if cls is not None:
            # These two are taken out of `optim_wrapper` before the wrapper sees it.
            names = {'constructor', 'paramwise_cfg'} if 'OptimWrapper' in cls.__name__ else set()
            for owner in getattr(cls, '__mro__', [cls]):
                with contextlib.suppress(ValueError, TypeError):
                    names.update(inspect.signature(owner).parameters)
            return cls.__name__, names
    return callee, set()


def describe(error: BaseException) -> str:
    text = str(error.args[0]) if isinstance(error, KeyError) and error.args else str(error)
    if found := _UNREGISTERED.search(text):
        name, registry = found.groups()
        hint = suggest(name, _registered(registry)) or ' Is its module in custom_imports?'
        return f'Unknown {registry} type {name!r}.{hint}'
    if found := _UNEXPECTED.search(text):
        owner, names = _arguments(error, found[1])
        return f'{owner} has no argument {found[2]!r}.{suggest(found[2], names)}'
    if isinstance(error, ImportError) and error.__cause__:
        return f'Cannot import custom_imports: {error.__cause__}.'
    if isinstance(error, OSError):
        return text
    place = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f'{type(error).__name__}: {text} (at {place.filename}:{place.lineno}; --traceback shows '
        'more)'
    )


@contextlib.contextmanager
def as_config_errors(until: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Count whatever fails in the block as a mistake in the config, `until` the work has begun."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        if until():
            raise
        raise ConfigError(describe(error)) from error
