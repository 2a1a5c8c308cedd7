"""The version of what this package adds to a checkpoint. docs/checkpoints.md has the format."""

from collections.abc import Mapping
from typing import Any

from ..checks import ConfigError

KEY = 'mmoptim_ext'
FORMAT_VERSION = 2


def check_version(record: Mapping[str, Any]) -> None:
    if record.get('version', FORMAT_VERSION) > FORMAT_VERSION:
        raise ConfigError(
            f'The checkpoint has format {record["version"]}, and this mmoptim_ext reads up to '
            f'{FORMAT_VERSION}. Upgrade it to resume.'
        )


def new_record(parts: Mapping[str, Any], **fields: Any) -> dict[str, Any]:
    return dict(version=FORMAT_VERSION, **fields, parts=dict(parts))


def read_record(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return our record in a checkpoint or an optimizer's state, in the present format.

    A part that finds no state under its name starts afresh, so new parts need no new version.
    """
    record = saved.get(KEY, {})
    check_version(record)
    if record.get('version') == 1:  # it had the fields of all parts side by side
        parts = dict.fromkeys(('names', 'values', 'schedules'), record)
        ranks = [dict(random=state) for state in record.get('random', ())]
        return {**record, 'parts': parts, 'ranks': ranks}
    return {'parts': {}, **record}
