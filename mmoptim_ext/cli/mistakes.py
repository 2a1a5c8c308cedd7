"""Tells a mistake in a config from a crash, and turns the mistake into one message."""

import contextlib
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

import mmengine.registry
import mmengine.runner
from mmengine.hooks import Hook
from mmengine.registry import Registry

from ..checks import ConfigError, is_quoted_number, suggest
from ..compat.runners import replaced
from ..registry import find, names_in
from .keys import SPELLINGS

_UNREGISTERED = re.compile(r'(\S+) is not in the (?:\S+::)?(.+?) registry')
_UNEXPECTED = re.compile(r"(\w+)(?:\.__init__)?\(\) got an unexpected keyword argument '(\w+)'")
# Classes from these packages only check their arguments. A model or a data set runs its own code.
_READER = re.compile(r'(mmengine|mmoptim_ext(?!.examples)|torch.optim|torch.utils.data)\b')
_BUILDER_KEYS = 'constructor', 'paramwise_cfg'  # taken out before the wrapper sees its config


def _bad_argument(error: Exception, cls: Any, cfg: Mapping[str, Any]) -> str | None:
    """Name the key of `cfg` that `cls` does not take, or that is a number in quotes."""
    found = _UNEXPECTED.search(str(error))
    if found and not cfg:  # a Runner builds its default loops without a registry
        cls, cfg = getattr(mmengine.runner, found[1], None), {found[2]: None}
    if not (isinstance(error, TypeError) and isinstance(cls, type)):
        return None
    if found and (key := found[2]) in cfg:
        names = set(_BUILDER_KEYS if 'OptimWrapper' in cls.__name__ else ())
        inits = (vars(c)['__init__'] for c in cls.__mro__ if '__init__' in vars(c))
        names.update(*(inspect.signature(init).parameters for init in inits))
        hint = f' Use {SPELLINGS[key]}.' if key in SPELLINGS else ''
        return f'{cls.__name__} has no argument {key!r}.{suggest(key, names) or hint}'
    quoted = [key for key in cfg if is_quoted_number(cfg[key])]
    if quoted and re.search(r'\bstr\b', str(error)):
        return f"{cls.__name__}'s {quoted[0]} is the text {cfg[quoted[0]]!r}. Drop the quotes."
    return None


def describe(error: BaseException) -> str:
    """Put a mistake into one line, with a spelling if there is one to suggest."""
    text = str(error.args[0]) if isinstance(error, KeyError) and error.args else str(error)
    if found := _UNREGISTERED.search(text):
        name, kind = found.groups()
        roots = [r for r in vars(mmengine.registry).values() if getattr(r, 'name', None) == kind]
        hint = suggest(name, names_in(*roots)) or ' Is its module in custom_imports?'
        return f'Unknown {kind} type {name!r}.{hint}'
    if isinstance(error, ImportError) and error.__context__:
        return f'{text}: {error.__context__}.'
    if isinstance(error, OSError):
        return text
    return f'{type(error).__name__}: {text} (--traceback shows where)'


class Stage(Hook):
    """Notes how far a run has come. Register it with the runner."""

    priority = 'HIGHEST'
    is_built = False  # from here on, the code of hooks and models runs
    has_started = False  # from here on, every failure is a crash

    def before_run(self, runner: Any) -> None:
        self.is_built = True

    def before_train_epoch(self, runner: Any) -> None:
        self.has_started = True

    before_test_epoch = before_train_epoch


@contextlib.contextmanager
def as_config_errors() -> Iterator[Stage]:
    """Turn a config's mistakes into ConfigError. A crash keeps its traceback."""
    stage, stock = Stage(), Registry.build
    failed: dict[str, Any] = {}  # the innermost build that the latest error came from

    def build(registry: Registry, cfg: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return stock(registry, cfg, *args, **kwargs)
        except Exception as error:
            if failed.get('error') is not error and isinstance(cfg, Mapping):
                cls = find(registry, cfg.get('type'), cfg.get('_scope_'))
                failed.update(error=error, cls=cls, cfg=cfg)
            raise

    try:
        with replaced(Registry, 'build', build):
            yield stage
    except Exception as error:
        if isinstance(error, ConfigError | MemoryError | RuntimeError) or stage.has_started:
            raise
        cls, cfg = (failed['cls'], failed['cfg']) if failed.get('error') is error else (None, {})
        if message := _bad_argument(error, cls, cfg):
            raise ConfigError(message) from error
        is_missing = isinstance(error, FileNotFoundError) or _UNREGISTERED.search(str(error))
        is_refusal = _READER.match(getattr(cls, '__module__', '')) if cls else not stage.is_built
        if is_missing or is_refusal:
            raise ConfigError(describe(error)) from error
        raise
