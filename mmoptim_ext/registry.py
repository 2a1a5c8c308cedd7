"""The registries through which users extend this package."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from mmengine.config import Config
from mmengine.registry import Registry

from .checks import ConfigError, unknown, walk_nested

__all__ = ['CURVES', 'LAYER_MAPS', 'PARAM_RULES']

_Class = TypeVar('_Class', bound=type)

PARAM_RULES = Registry('parameter rule', scope='mmoptim_ext')
LAYER_MAPS = Registry('layer map', scope='mmoptim_ext')
CURVES = Registry('curve', scope='mmoptim_ext')

#: Each class that `register` has given to MMEngine, and its registry, by name.
OURS: dict[str, tuple[Registry, type]] = {}


def family(registry: Registry) -> Iterator[Registry]:
    """Yield a registry and those that other projects have derived from it."""
    yield registry
    for child in registry.children.values():
        yield from family(child)


def names_in(*registries: Registry) -> set[str]:
    return {name for root in registries for scope in family(root) for name in scope.module_dict}


def register(registry: Registry) -> Callable[[_Class], _Class]:
    """Register one of our classes with MMEngine, replacing a pasted class of the same name."""

    def decorate(cls: _Class) -> _Class:
        OURS[cls.__name__] = registry, cls
        for scope in family(registry):  # a child scope would shadow the root
            other = scope.module_dict.get(cls.__name__)
            if other is not None and other.__module__ != cls.__module__:
                warnings.warn(
                    f'{cls.__name__} from {other.__module__} is replaced by the one in '
                    'mmoptim_ext.',
                    stacklevel=2,
                )
            if other is not None or scope is registry:
                scope.register_module(module=cls, force=True)
        return cls

    return decorate


def class_name(kind: str | type) -> str:
    """Return the bare name of a config's `type`, which may be a class or have a scope."""
    return getattr(kind, '__name__', str(kind)).rpartition('.')[2]


def full_name(cls: type) -> str:
    """Return the name by which a config gets this class and no namesake."""
    is_ours = cls.__name__ in OURS and cls is OURS[cls.__name__][1]
    return f'{"mmoptim_ext" if is_ours else cls.__module__}.{cls.__name__}'


def namesakes(cfg: Config) -> list[str]:
    """Say which of our names in a config stand for another class, under the current scope."""
    if len(cfg):
        nodes = [node for _, node in walk_nested(cfg.to_dict()) if isinstance(node, Mapping)]
        keys = 'type', 'constructor', 'optimizer_type'
        used = [(node.get(key), node.get('_scope_')) for node in nodes for key in keys]
    else:  # a Runner that was built from arguments has an empty config, and may use any name
        used = [(name, None) for name in OURS]
    found = {}
    for name, scope in used:
        if isinstance(name, str) and name in OURS:
            registry, ours = OURS[name]
            if (other := find(registry, name, scope)) is not ours:
                found[name] = full_name(other)
    return [
        f'{name!r} stands for {other}, not for our class of that name. Write '
        f"'mmoptim_ext.{name}' for ours, or {other!r} to keep that one."
        for name, other in found.items()
    ]


def find(registry: Registry, name: Any, scope: str | None = None) -> Any:
    """Return what `name` stands for in a scope, by default the current one; else None."""
    if not isinstance(name, str):
        return name
    if registry.scope == 'mmoptim_ext':  # ours have no children to switch to
        return registry.module_dict.get(name)
    with registry.switch_scope_and_registry(scope) as scoped:
        return scoped.get(name)


def lookup(registry: Registry, name: Any) -> Any:
    """Return what `name` stands for under the current scope. A class stands for itself."""
    found = find(registry, name)
    if found is None and name is not None:
        raise unknown(registry.name, name, names_in(registry))
    return found


def build(registry: Registry, cfg: Any) -> Any:
    """Build from a name, a class or `dict(type=...)`. Functions and instances pass through."""
    arguments = dict(cfg) if isinstance(cfg, Mapping) else {'type': cfg}
    if 'type' not in arguments:
        raise ConfigError(f"The {registry.name} {arguments} needs a 'type'.")
    arguments.pop('_scope_', None)
    target = lookup(registry, arguments.pop('type'))
    if not inspect.isclass(target):
        if arguments or not callable(target):
            raise ConfigError(f'Cannot build a {registry.name} from {cfg!r}.')
        return target
    parameters = inspect.signature(target).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if not takes_any and (stray := [key for key in arguments if key not in parameters]):
        raise unknown(f'{target.__name__} argument', stray[0], parameters)
    return target(**arguments)
