"""Tells a mistake in a config from a crash, and turns the mistake into one message."""

import contextlib
import inspect
import itertools
import re
import traceback
from collections.abc import Callable, Iterator

from mmengine import registry as registries

from ..checks import ConfigError, suggest
from ..registry import names_in

_UNREGISTERED = re.compile(r'(\S+) is not in the (?:\S+::)?(.+?) registry')
_UNEXPECTED = re.compile(r"(\w+)(?:\.__init__)?\(\) got an unexpected keyword argument '(\w+)'")
_READER = re.compile(r'(mmengine|mmoptim_ext(?!.examples)|torch.optim|torch.utils.data|os)\b')


def _unknown_argument(error: BaseException) -> str | None:
    """Name the key of a config that the class being built does not take, if that is the error."""
    found = _UNEXPECTED.search(str(error))
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames) if found else ():
        local = frame.f_locals
        cls = local.get('obj_cls') or local.get('scheduler_cls') or frame.f_globals.get(found[1])
        if isinstance(cls, type) and found[2] in local.get('args', local.get('loop_cfg', ())):
            # These two are taken out of `optim_wrapper` before the wrapper sees it.
            names = {'constructor', 'paramwise_cfg'} if 'OptimWrapper' in cls.__name__ else set()
            names.update(*(inspect.signature(owner.__init__).parameters for owner in cls.__mro__))
            return f'{cls.__name__} has no argument {found[2]!r}.{suggest(found[2], names)}'
    return None


def _is_mistake(error: Exception) -> bool:
    """Tell whether only readers of configs have run since a registry was last handed one."""
    modules = [f.f_globals.get('__name__', '') for f, _ in traceback.walk_tb(error.__traceback__)]
    since = itertools.takewhile(lambda name: 'mmengine.registry' not in name, reversed(modules))
    line = traceback.extract_tb(error.__traceback__)[-1].line or ''
    failed = isinstance(error, MemoryError | RuntimeError) and not line.startswith('raise')
    return not failed and all(map(_READER.match, since))


def describe(error: BaseException) -> str:
    text = str(error.args[0]) if isinstance(error, KeyError) and error.args else str(error)
    if found := _UNREGISTERED.search(text):
        name, registry = found.groups()
        roots = [r for r in vars(registries).values() if getattr(r, 'name', None) == registry]
        hint = suggest(name, names_in(*roots)) or ' Is its module in custom_imports?'
        return f'Unknown {registry} type {name!r}.{hint}'
    if isinstance(error, ImportError) and error.__cause__:
        return f'Cannot import custom_imports: {error.__cause__}.'
    if isinstance(error, OSError):
        return text
    place = traceback.extract_tb(error.__traceback__)[-1]
    where = f'at {place.filename}:{place.lineno}; --traceback shows more'
    return _unknown_argument(error) or f'{type(error).__name__}: {text} ({where})'


@contextlib.contextmanager
def as_config_errors(until: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Raise the block's mistakes as ConfigError, `until` the work has begun. The rest crashes."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        is_named = isinstance(error, FileNotFoundError) or _unknown_argument(error)
        if until() or not (is_named or _is_mistake(error)):
            raise
        raise ConfigError(describe(error)) from error
