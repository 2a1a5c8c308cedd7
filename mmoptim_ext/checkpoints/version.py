"""The version of what this package adds to a checkpoint. docs/checkpoints.md has the format."""

from collections.abc import Mapping
from typing import Any

from ..checks import ConfigError

KEY = 'mmoptim_ext'
FORMAT_VERSION = 1


def check_version(record: Mapping[str, Any]) -> None:
    if record.get('version', FORMAT_VERSION) > FORMAT_VERSION:
        raise ConfigError(
            f'The checkpoint has format {record["version"]}, and this mmoptim_ext reads up to '
            f'{FORMAT_VERSION}. Upgrade it to resume.'
        )
