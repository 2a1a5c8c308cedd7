"""The version of what this package adds to a checkpoint. docs/checkpoints.md has the format."""

from collections.abc import Mapping
from typing import Any

from ..checks import ConfigError

KEY = 'mmoptim_ext'
FORMAT_VERSION = 4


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


def has_optimizer(checkpoint: Mapping[str, Any]) -> bool:
    return bool(checkpoint.get('optimizer') or checkpoint.get('optim_wrapper'))  # DeepSpeed's key


def _holders(checkpoint: Mapping[str, Any]) -> list[dict]:
    """Return the dicts in which a checkpoint may keep a run's record.

    It is in the optimizer's state (the first one's, if there are several), or else in the message
    hub's. A script that strips a checkpoint for publishing then takes it out too.
    """
    optimizer = checkpoint.get('optimizer') or checkpoint.get('optim_wrapper') or {}
    first = next(iter(optimizer.values()), None) if isinstance(optimizer, dict) else None
    holders = optimizer, first, checkpoint.get('message_hub')
    return [holder for holder in holders if isinstance(holder, dict) and holder]


def write_run(checkpoint: dict[str, Any], record: dict[str, Any], several: bool) -> None:
    """Put a run's record into a checkpoint, which may have `several` optimizers."""
    holder = _holders(checkpoint)[1 if several and has_optimizer(checkpoint) else 0]
    holder[KEY] = {**holder.get(KEY, {}), 'version': FORMAT_VERSION, 'run': record}


def read_run(checkpoint: Mapping[str, Any], *, take_out: bool = False) -> dict[str, Any]:
    """Return a run's record in the present format. It has no `version` if the file has none."""
    for holder in _holders(checkpoint):
        if 'run' in (ours := holder.get(KEY, {})):
            check_version(ours)
            return ours.pop('run') if take_out else ours['run']
    return read_record(checkpoint)  # formats 1 and 2 kept it at the top
