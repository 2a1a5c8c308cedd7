"""Takes part in MMEngine's registering of classes (read in 0.10.7)."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from mmengine.registry import Registry


@contextlib.contextmanager
def forcing_if(may_replace: Callable[[Registry, str, type], bool]) -> Iterator[None]:
    """Register a class as if with `force=True` wherever `may_replace(registry, name, cls)`."""
    stock = Registry._register_module

    def register(
        self: Registry, module: type, module_name: Any = None, force: bool = False
    ) -> None:
        name = module_name or getattr(module, '__name__', None)
        forced = isinstance(name, str) and may_replace(self, name, module)
        stock(self, module, module_name, force or forced)

    Registry._register_module = register
    try:
        yield
    finally:
        Registry._register_module = stock
