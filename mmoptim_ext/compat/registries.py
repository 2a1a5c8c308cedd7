"""Takes part in MMEngine's registering of classes (read in 0.10.7)."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from mmengine.registry import Registry

from .runners import replaced


def forcing_if(may_replace: Callable[[Registry, str, type], bool]) -> AbstractContextManager:
    """Register a class as if with `force=True` wherever `may_replace(registry, name, cls)`."""
    stock = Registry._register_module

    def register(
        self: Registry, module: type, module_name: Any = None, force: bool = False
    ) -> None:
        name = module_name or getattr(module, '__name__', None)
        forced = isinstance(name, str) and may_replace(self, name, module)
        stock(self, module, module_name, force or forced)

    return replaced(Registry, '_register_module', register)
