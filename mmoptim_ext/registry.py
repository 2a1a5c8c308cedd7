"""The registries through which users extend this package."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from mmengine.config import Config
from mmengine.registry import Registry

from .checks import ConfigError, refuse_unknown, unknown, walk_nested

__all__ = ['CURVES', 'LAYER_MAPS', 'PARAM_RULES']

_Class = TypeVar('_Class', bound=type)

#: Subclasses of `Rule`, for `dict(type=...)` in `paramwise_cfg.rules`.
PARAM_RULES = Registry('parameter rule', scope='mmoptim_ext')
#: Subclasses of `LayerMap`, for `paramwise_cfg.layer_map`.
LAYER_MAPS = Registry('layer map', scope='mmoptim_ext')
#: Functions of a schedule's progress, for a scheduler's `curve`.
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
    """Return the dotted name by which a config gets this class, even if it has a namesake."""
    is_ours = cls.__name__ in OURS and cls is OURS[cls.__name__][1]
    return f'{"mmoptim_ext" if is_ours else cls.__module__}.{cls.__name__}'


def namesakes(cfg: Config) -> list[str]:
    """Return a warning for each of our names that, in this config, means another's class."""
    if len(cfg):
        nodes = [node for _, node in walk_nested(cfg.to_dict()) if isinstance(node, Mapping)]
        keys = 'type', 'constructor', 'optimizer_type'
        used = [(node.get(key), node.get('_scope_')) for node in nodes for key in keys]
    else:  # a Runner that was built from arguments has an empty config, and may use any name
        used = [(name, None) for name in OURS]
    messages = {}
    for name, scope in used:
        if isinstance(name, str) and name in OURS:
            registry, ours = OURS[name]
            if (other := find(registry, name, scope)) is not ours:
                messages[name] = (
                    f'{name!r} stands for {full_name(other)}, not for our class of that name. '
                    f'Write {full_name(ours)!r} for ours, or {full_name(other)!r} to keep that one.'
                )
    return list(messages.values())


def find(registry: Registry, name: Any, scope: str | None = None) -> Any:
    """Return what `name` stands for in a scope, by default the current one; else None."""
    if not isinstance(name, str):
        return name
    if registry.scope == 'mmoptim_ext':  # our own registries have only this scope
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
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        refuse_unknown(f'{target.__name__} argument', arguments, parameters)
    return target(**arguments)
