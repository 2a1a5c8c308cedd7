"""The registries through which users extend this package."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from mmengine.registry import Registry

from .checks import ConfigError, unknown

__all__ = ['CURVES', 'LAYER_MAPS', 'PARAM_RULES']

_Class = TypeVar('_Class', bound=type)

PARAM_RULES = Registry('parameter rule', scope='mmoptim_ext')
LAYER_MAPS = Registry('layer map', scope='mmoptim_ext')
CURVES = Registry('curve', scope='mmoptim_ext')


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


def lookup(registry: Registry, name: Any) -> Any:
    """Return what `name` stands for under the current scope. A class stands for itself."""
    if not isinstance(name, str):
        return name
    if registry.scope == 'mmoptim_ext':  # ours have no children to switch to
        found = registry.module_dict.get(name)
    else:
        with registry.switch_scope_and_registry(None) as scoped:
            found = scoped.get(name)
    if found is None:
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
        for key in arguments.keys() - parameters.keys():
            raise unknown(f'{target.__name__} argument', key, parameters)
    return target(**arguments)
