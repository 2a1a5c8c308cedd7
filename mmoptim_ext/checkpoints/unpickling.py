"""Opens a checkpoint without running code from it.

torch's own `weights_only` cannot serve: it needs an allow-list that is global to the process, and
torch 2.1 has none. This unpickler has its own, and gives the same answer on every version.
"""

import errno
import functools
import io
import os
import pickle
import re
import tarfile
import types
import zipfile
from pathlib import Path
from typing import Any

import torch
from mmengine.logging import HistoryBuffer
from mmengine.optim import OneCycleParamScheduler
from torch import load as torch_load  # weights.py replaces `torch.load` while it reads

from ..checks import ConfigError
from . import safetensors

# Containers and number types. None of them can call a function that the file chooses.
_ALLOWED = re.compile(
    r"""builtins\.(set|frozenset|slice|range|complex|bytes|bytearray|dict|list|tuple|int|float|str)
    |collections\.(OrderedDict|Counter|defaultdict|deque)
    |_codecs\.encode|argparse\.Namespace
    |numpy\.(ndarray|dtype|_?core\.multiarray\.(_reconstruct|scalar)|dtypes\.\w+DType)
    |torch\.(Size|device|Tensor|[A-Z]\w*Storage|storage\.(Untyped|Typed)Storage)
    |torch\.(nn\.parameter\.Parameter|serialization\._get_layout|_tensor\._rebuild_from_type_v2)
    |torch\._utils\._rebuild_(tensor(_v\d)?|parameter(_with_state)?|sparse_tensor|qtensor)
    |torch\.(b?float\w+|complex\d+|u?int\d+|qu?int\d+|bool|per_\w+_affine)
    |torch_npu\.(utils\.storage\._rebuild_npu_tensor|npu\._format\.Format)
    |mmengine\.(logging\.history_buffer\.HistoryBuffer|config\.config\.ConfigDict)
    |mmengine\.optim\.scheduler\.\w+\.OneCycle(LR|ParamScheduler)""",
    re.VERBOSE,
)
_OLD_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, 'little')
# pickle saves a method as getattr(class, name).
_METHODS = {
    HistoryBuffer: ('min', 'max', 'mean', 'current'),
    OneCycleParamScheduler: ('_annealing_cos', '_annealing_linear'),
}


class DamagedCheckpoint(ConfigError):
    """The file is cut short, has changed since it was written, or is not a checkpoint."""


def _untrusted(what: str) -> ConfigError:
    return ConfigError(f'it needs {what}, and loading that could run code')


def _getattr(owner: Any, name: str) -> Any:
    if isinstance(owner, type) and name in _METHODS.get(owner, ()):
        return getattr(owner, name)
    raise _untrusted(f'the attribute {name!r} of {owner!r}')


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = 'builtins' if module == '__builtin__' else module
        name = {'long': 'int', 'unicode': 'str', 'xrange': 'range'}.get(name, name)
        if (module, name) == ('builtins', 'getattr'):
            return _getattr
        if '.' in name or not _ALLOWED.fullmatch(f'{module}.{name}'):
            raise _untrusted(f'{module}.{name}')
        try:
            return super().find_class(module, name)
        except ModuleNotFoundError:  # written by numpy 2 and read by numpy 1
            return super().find_class(module.replace('._core', '.core'), name)


class _Inert(dict):
    """Takes the place of any object, and does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Also serves as `__setstate__` and `append`."""

    __setstate__ = append = extend = __init__


class _Peeker(_Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except ConfigError:
            return _Inert


def _as_module(unpickler: type[pickle.Unpickler]) -> types.ModuleType:
    module = types.ModuleType('restricted_pickle')
    vars(module).update(Unpickler=unpickler, load=lambda f, **kw: unpickler(f, **kw).load())
    return module


def verify(path: str) -> None:
    """Raise DamagedCheckpoint unless the file, or each file in the folder, is as it was written."""
    files = [Path(path)]
    if os.path.isdir(path):  # as DeepSpeed writes
        if not os.listdir(path):
            raise DamagedCheckpoint(f'{path} is empty.')
        files = [file for file in Path(path).rglob('*') if file.suffix in ('.pt', '.pth')]
    for file in files:
        status = file.stat()
        if damage := _damage(str(file), (status.st_ino, status.st_size, status.st_ctime_ns)):
            raise DamagedCheckpoint(f'{file} is {damage}.')


@functools.lru_cache
def _damage(path: str, version: tuple) -> str | None:
    """`version` tells the cache when the file has changed: one resume asks several times."""
    if path.endswith(safetensors.SUFFIX):
        return safetensors.damage(path)
    with open(path, 'rb') as file:
        start = file.read(32)
    if not start.startswith(b'PK'):  # to tarfile, a file of zeros is an empty archive
        is_old_format = _OLD_MAGIC in start or (any(start) and tarfile.is_tarfile(path))
        return None if is_old_format else 'cut short, or is not a checkpoint'
    try:
        with zipfile.ZipFile(path) as archive:
            # torch can be told to leave the checksums out.
            has_sums = any(member.CRC for member in archive.infolist())
            member = archive.testzip() if has_sums else None
    except Exception as error:  # a damaged table of contents raises errors of many kinds
        for cause in (error, error.__context__):
            # A failure to read says nothing of the file. EINVAL comes from a damaged offset.
            if isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL):
                raise cause from None
        return f'cut short or damaged ({error})'
    return member and f'damaged (the checksum of {member} is wrong)'


def load_checkpoint(
    path: str, map_location: Any = 'cpu', trust: bool = False, **options: Any
) -> Any:
    """Load tensors, containers and what MMEngine saves beside them. With `trust`, anything.

    The file is verified first. `options` go to `torch.load`.
    """
    path = os.path.expanduser(path)
    if not os.path.isfile(path):
        raise FileNotFoundError(f'There is no checkpoint at {path}.')
    verify(path)
    if path.endswith(safetensors.SUFFIX):
        return safetensors.load(path)
    if trust:
        return torch_load(path, map_location, weights_only=False, **options)
    return _load(path, map_location, _Unpickler, **options)


def peek(path: str) -> dict | None:
    """Return a checkpoint's plain data, if it opens. No tensor is read, and no code runs."""
    try:
        return dict(_load(path, 'cpu', _Peeker, mmap=True))
    except Exception:  # loading it in earnest will say what is wrong
        return None


def plain_copy(state: Any) -> Any:
    """Return `state` as a resume would load it, on the CPU. Raise if a resume would refuse it."""
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch_load(file, 'cpu', pickle_module=_as_module(_Unpickler), weights_only=False)


def _load(path: str, map_location: Any, unpickler: type[_Unpickler], **options: Any) -> Any:
    try:
        # torch.load sends these two formats past the unpickler.
        if tarfile.is_tarfile(path):
            raise _untrusted("torch's old tar format")
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if any(name.endswith('/constants.pkl') for name in archive.namelist()):
                    raise _untrusted('TorchScript')
        return torch_load(
            path, map_location, pickle_module=_as_module(unpickler), weights_only=False, **options
        )
    except ConfigError as error:
        raise ConfigError(
            f'Cannot load {path}: {error}. If you trust the file, pass --trust-checkpoint, or use '
            'SafeResumeHook(trust=True).'
        ) from None
    except (pickle.UnpicklingError, EOFError) as error:
        raise DamagedCheckpoint(f'{path} is damaged ({error}).') from None
