"""The `.safetensors` format. Our exports keep in its header what a `.pth` has beside tensors."""

import ast
import os
from typing import Any, BinaryIO

import safetensors.torch

from ..checks import ConfigError
from ..compat.modules import versions_of, with_versions
from .version import KEY

SUFFIX = '.safetensors'


def damage(path: str) -> str | None:
    """The format has no checksums, but its header must account for each byte."""
    try:
        with safetensors.safe_open(path, 'numpy'):
            return None
    except safetensors.SafetensorError as error:
        return f'cut short or damaged ({error})'


def load(path: str) -> dict[str, Any]:
    """Return the tensors by name, and an export of ours as its `.pth` would be."""
    with safetensors.safe_open(path, 'pt') as file:
        weights = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        if KEY not in (header := file.metadata() or {}):
            return weights
    meta, versions = ast.literal_eval(header[KEY])
    return dict(state_dict=with_versions(weights, versions), meta=meta)


def save(export: dict[str, Any], file: BinaryIO) -> None:
    weights = export['state_dict']
    header = {'format': 'pt', KEY: repr((export['meta'], versions_of(weights)))}
    try:
        safetensors.torch.save_file(weights, file.name, header)
    except (safetensors.SafetensorError, KeyError) as error:  # KeyError: a dtype that it lacks
        raise ConfigError(f'safetensors cannot write these weights: {error}') from None
    # The library puts a new file in the place of ours, which only its owner could read.
    os.chmod(file.name, os.fstat(file.fileno()).st_mode)
