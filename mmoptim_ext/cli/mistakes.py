"""Tells a mistake in a config from a crash, and turns the mistake into one message."""

import contextlib
import inspect
import itertools
import re
import sys
import traceback
from collections.abc import Callable, Iterator

from mmengine import registry as registries

from ..checks import ConfigError, is_quoted_number, suggest
from ..registry import names_in
from .keys import SPELLINGS

_UNREGISTERED = re.compile(r'(\S+) is not in the (?:\S+::)?(.+?) registry')
_UNEXPECTED = re.compile(r"(\w+)(?:\.__init__)?\(\) got an unexpected keyword argument '(\w+)'")
_READER = re.compile(r'(mmengine|mmoptim_ext(?!.examples)|torch.optim|torch.utils.data)\b')
_BUILDER_KEYS = 'constructor', 'paramwise_cfg'  # taken out before the wrapper sees its config


def _bad_argument(error: BaseException) -> str | None:
    """Name the key that the class being built does not take, or that is a number in quotes."""
    found = _UNEXPECTED.search(str(error))
    met_text = isinstance(error, TypeError) and re.search(r'\bstr\b', str(error))
    # MMEngine's builders keep the class and its arguments in these local variables.
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        local = frame.f_locals
        named_in_error = frame.f_globals.get(found[1]) if found else None
        cls = local.get('obj_cls') or local.get('scheduler_cls') or named_in_error
        given = local.get('args', local.get('loop_cfg'))
        if not (isinstance(cls, type) and isinstance(given, dict)):
            continue
        for key in given:
            if found and key == found[2]:
                names = set(_BUILDER_KEYS if 'OptimWrapper' in cls.__name__ else ())
                inits = (vars(c)['__init__'] for c in cls.__mro__ if '__init__' in vars(c))
                names.update(*(inspect.signature(init).parameters for init in inits))
                hint = f' Use {SPELLINGS[key]}.' if key in SPELLINGS else ''
                return f'{cls.__name__} has no argument {key!r}.{suggest(key, names) or hint}'
            if met_text and is_quoted_number(given[key]):
                return f"{cls.__name__}'s {key} is the text {given[key]!r}. Drop the quotes."
    return None


def _is_mistake(error: Exception) -> bool:
    """Did the error come from code that reads configs, and not from a model or a data set?

    Only the frames below the last call of a registry count, as the ones above are its callers.
    """
    modules = [f.f_globals.get('__name__', '') for f, _ in traceback.walk_tb(error.__traceback__)]
    since = itertools.takewhile(lambda name: 'mmengine.registry' not in name, reversed(modules))
    others = [name for name in since if name.partition('.')[0] not in sys.stdlib_module_names]
    line = traceback.extract_tb(error.__traceback__)[-1].line or ''
    # With no `raise` on its line, such an error comes from compiled code: out of memory, say.
    is_crash = isinstance(error, MemoryError | RuntimeError) and not line.startswith('raise')
    return not is_crash and all(map(_READER.match, others))


def describe(error: BaseException) -> str:
    """Put a mistake into one line, with a spelling or the place where it was found."""
    text = str(error.args[0]) if isinstance(error, KeyError) and error.args else str(error)
    if found := _UNREGISTERED.search(text):
        name, registry = found.groups()
        roots = [r for r in vars(registries).values() if getattr(r, 'name', None) == registry]
        hint = suggest(name, names_in(*roots)) or ' Is its module in custom_imports?'
        return f'Unknown {registry} type {name!r}.{hint}'
    if isinstance(error, ImportError) and error.__context__:
        return f'{text}: {error.__context__}.'
    if isinstance(error, OSError):
        return text
    place = traceback.extract_tb(error.__traceback__)[-1]
    where = f'at {place.filename}:{place.lineno}; --traceback shows more'
    return _bad_argument(error) or f'{type(error).__name__}: {text} ({where})'


@contextlib.contextmanager
def as_config_errors(until: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Turn the config's mistakes into ConfigError, until `until()` says that work has begun."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        is_named = isinstance(error, FileNotFoundError) or _bad_argument(error)
        if until() or not (is_named or _is_mistake(error)):
            raise
        raise ConfigError(describe(error)) from error
