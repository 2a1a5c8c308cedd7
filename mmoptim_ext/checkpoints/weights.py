"""Reads weights from a path or a URL, under any of MMEngine's schemes."""

import hashlib
import os
import re
import tempfile
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import torch
from mmengine.runner.checkpoint import CheckpointLoader

from ..checks import ConfigError, some, walk_nested
from ..compat.modules import TRANSPARENT, versions_of, with_versions
from ..compat.runners import replaced, replaced_function
from .unpickling import load_checkpoint
from .version import read_run

_load_by_scheme = CheckpointLoader.load_checkpoint


def _download(url: str) -> str:
    """torch's cache is keyed by file name, so a name with no hash in it gets that of its URL."""
    name = os.path.basename(urlparse(url).path)
    if not re.search(r'-[0-9a-f]{8,}\.\w+$', name):
        name = f'{hashlib.sha256(url.encode()).hexdigest()[:12]}-{name}'
    path = Path(torch.hub.get_dir(), 'checkpoints', name)
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), progress=False)  # it is atomic
        except OSError as error:
            raise ConfigError(f'Cannot download {url} to {path}: {error}.') from None
    return str(path)


def read_checkpoint(
    name: Any,
    map_location: Any = 'cpu',
    logger: Any = 'silent',
    *,
    trust: bool = False,
    mmap: bool = False,
) -> Any:
    """Let MMEngine fetch the file, on rank 0 first, and open it with the restricted loader.

    With `mmap`, a tensor stays on the disk until it is used.
    """

    def load(source: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(source, str | os.PathLike):
            can_map = mmap and zipfile.is_zipfile(source)  # not torch's format from before 1.6
            return load_checkpoint(os.fspath(source), map_location, trust, mmap=can_map)
        with tempfile.TemporaryDirectory() as folder:  # s3:// gives the bytes
            (path := Path(folder, os.path.basename(name))).write_bytes(source.read())
            return load_checkpoint(str(path), map_location, trust)

    def load_url(url: str, **kwargs: Any) -> Any:
        return load(_download(url))

    with replaced(torch, 'load', load), replaced_function('load_url', load_url):
        try:
            return _load_by_scheme(os.fspath(name), map_location, logger)
        except RuntimeError as error:
            if 'unable to mmap' not in str(error):
                raise
            raise ConfigError(
                f'{name} cannot be mapped into memory, which may be smaller than it: {error}'
            ) from None


def weights_of(checkpoint: Any, name: Any) -> dict[str, Any]:
    """Return the `state_dict` of a file, under the names that its model has when unwrapped."""
    weights = checkpoint.get('state_dict', checkpoint) if isinstance(checkpoint, Mapping) else {}
    if weights is checkpoint:
        rest = {k: v for k, v in weights.items() if not str(k).endswith('_extra_state')}
        if nested := [str(key) for key, value in rest.items() if _nests_tensors(value)]:
            raise ConfigError(
                f"The layout of {name} is not MMEngine's: it has no state_dict, and has tensors "
                f'under {some(nested)}. Save the ones that you want as dict(state_dict=...).'
            )
    if not (isinstance(weights, Mapping) and any(map(torch.is_tensor, weights.values()))):
        raise ConfigError(f'{name} has no weights: it is no state_dict, and has no such key.')
    if all(key.startswith('module.') for key in weights):  # FlexibleRunner keeps DDP's prefix
        weights = of_module(weights, 'module')
    weights = renamed(weights, plain_name)
    for path in read_run(checkpoint).get('tensors', {}).get('wrapped', ()):
        inner = re.compile(rf'^{re.escape(path)}\.module\.')
        weights = renamed(weights, lambda key: inner.sub(f'{path}.', key))  # noqa: B023
    return weights


def _nests_tensors(value: Any) -> bool:
    return not torch.is_tensor(value) and any(torch.is_tensor(v) for _, v in walk_nested(value))


def left_out_of(checkpoint: Mapping[str, Any]) -> dict[str, int | None]:
    """Return the checksums of the frozen weights that a checkpoint or an export of ours lacks."""
    meta = checkpoint.get('meta')
    exported = meta.get('left_out', {}) if isinstance(meta, Mapping) else {}
    return exported | read_run(checkpoint).get('left_out', {})


def plain_name(key: str) -> str:
    return '.'.join(name for name in key.split('.') if name not in TRANSPARENT)


def of_module(weights: Mapping[str, Any], module: str) -> dict[str, Any]:
    prefix = f'{module}.'
    return renamed(weights, lambda key: key[len(prefix) :] if key.startswith(prefix) else None)


def renamed(weights: Mapping[str, Any], rename: Callable[[str], str | None]) -> dict[str, Any]:
    """Rename the tensors, and the versions of their modules. `rename` returns None to drop one."""
    paths = ((rename(f'{path}.' if path else ''), v) for path, v in versions_of(weights).items())
    versions = {path.removesuffix('.'): version for path, version in paths if path is not None}
    kept = {new: value for key, value in weights.items() if (new := rename(key)) is not None}
    return with_versions(kept, versions)
