"""Imports a config's modules as if this package, and any other config, had not come first.

A command has registered our classes before it reads a config, and `--diff` reads two configs.
"""

import contextlib
from collections.abc import Mapping

from mmengine.config import Config
from mmengine.registry import Registry
from mmengine.utils import import_modules_from_strings

from ..checks import ConfigError
from ..compat.registries import forcing_if
from ..registry import OURS, family, register
from .mistakes import describe

# The classes with one of our names that configs have imported. Python imports a module only once,
# so for a later config we must register them again ourselves.
_imported: dict[tuple[Registry, str], type] = {}


def _note_namesake(scope: Registry, name: str, cls: type) -> bool:
    """Tell whether `cls` is another class under one of our names, and record it if so."""
    if name not in OURS or cls is OURS[name][1] or scope not in family(OURS[name][0]):
        return False
    _imported[scope, name] = cls
    return True


def allowing_namesakes() -> contextlib.AbstractContextManager[None]:
    """Let a pasted class take one of our names, as it would if we had not been imported."""
    return forcing_if(_note_namesake)


def _give_names_to(package: str) -> None:
    """Where two packages have a class of one name, register this package's."""
    for (scope, name), cls in _imported.items():
        root, ours = OURS[name]
        if package == cls.__module__.partition('.')[0]:
            scope.register_module(name, force=True, module=cls)
        elif package == 'mmoptim_ext' and scope.module_dict.get(name) is cls:
            register(root)(ours)


def import_modules(cfg: Config) -> None:
    """Act on `custom_imports`, which MMEngine ignores in a lazy-import config.

    Of two classes with one name, the later package's gets it.
    """
    arguments = cfg.get('custom_imports') or dict(imports=None)
    if not (isinstance(arguments, Mapping) and 'imports' in arguments):
        raise ConfigError(f"Write custom_imports as dict(imports=['my_module']), not {arguments}.")
    modules, may_fail = arguments['imports'], arguments.get('allow_failed_imports', False)
    _give_names_to('mmoptim_ext')
    seen = set()
    for module in [modules] if isinstance(modules, str) else modules or ():
        try:
            import_modules_from_strings(module, may_fail)
        except ImportError as error:
            raise ConfigError(describe(error)) from error
        if (package := module.partition('.')[0]) not in seen:
            _give_names_to(package)
        seen.add(package)
    if (scope := cfg.get('default_scope')) not in seen:  # its modules are imported on first use
        _give_names_to(scope)
