"""What one checkpoint holds, be it ours or stock MMEngine's. No code from the file runs."""

import ast
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from mmengine.logging import HistoryBuffer

from ..checkpoints.unpickling import DamagedCheckpoint, peek, verify
from ..checkpoints.version import has_optimizer, read_record, read_run
from ..checkpoints.weights import read_checkpoint, weights_of
from ..checks import ConfigError, some, walk_nested
from ..ema.checkpoint import kind_of_weights, live_weights
from ..run.report import settings_in


@dataclass
class Summary:
    """The fields of `mmoptim inspect --json`.

    Attributes:
        problems: Why it is not sound, or not resumable.
        weights: What `state_dict` holds: 'live', 'ema' or 'schedule-free'.
        averaged: The tensors whose EMA differs from their live value.
        best: The best scores so far, by the names of their files.
        sizes: Bytes, by what takes them.
    """

    path: str
    iter: int | None = None
    epoch: int | None = None
    sound: bool = True
    resumable: bool = False
    problems: list[str] = field(default_factory=list)
    optimizers: list[dict[str, Any]] = field(default_factory=list)
    weights: str | None = None
    averaged: list[str] = field(default_factory=list)
    best: dict[str, float] = field(default_factory=dict)
    origin: dict[str, Any] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)


def saved_setting(checkpoint: dict, key: str) -> Any:
    """Return a value from the config of the saved run, or None."""
    with contextlib.suppress(KeyError, SyntaxError, TypeError, ValueError):
        return ast.literal_eval(dict(settings_in(checkpoint['meta']['cfg']))[key])
    return None


def _tensors(node: Any) -> dict[str, torch.Tensor]:
    found = ((key, value) for key, value in walk_nested(node) if torch.is_tensor(value))
    return {key: t for key, t in found if t.layout == torch.strided and not t.is_quantized}


def _optimizers(checkpoint: dict) -> Iterator[dict[str, Any]]:
    saved = checkpoint.get('optimizer') or {}
    for name, state in ({'': saved} if 'param_groups' in saved else saved).items():
        if not (isinstance(state, dict) and state.get('param_groups')):
            continue
        kind = read_record(state)['parts'].get('names', {}).get('optimizer')
        key = '.'.join(filter(None, ['optim_wrapper', name, 'optimizer.type']))
        rates = [float(group.get('lr') or 0) for group in state['param_groups']]
        kind = kind or saved_setting(checkpoint, key)
        yield dict(name=name, type=kind, lr=max(rates), lr_min=min(rates))


def _sizes(path: Path, checkpoint: dict, weights: dict, record: dict) -> dict[str, int]:
    """Tensors that share their memory count once, under the first heading."""
    sizes: dict[str, int] = {}
    seen: set[tuple[int, int]] = set()
    for heading, part in {
        'weights': weights,
        'live weights': checkpoint.get('ema_state_dict'),
        'state of the ranks': record.get('ranks'),
        'optimizer': checkpoint.get('optimizer') or checkpoint.get('optim_wrapper'),
    }.items():
        storages = (tensor.untyped_storage() for tensor in _tensors(part).values())
        new = {(storage.data_ptr(), storage.nbytes()) for storage in storages} - seen
        sizes[heading] = sum(size for _, size in new)
        seen |= new
    logs = (v for _, v in walk_nested(checkpoint.get('message_hub')) if type(v) is HistoryBuffer)
    sizes['logged values'] = sum(array.nbytes for buffer in logs for array in buffer.data)
    sizes['other'] = max(0, path.stat().st_size - sum(sizes.values())) if path.exists() else 0
    return {heading: size for heading, size in sizes.items() if size}


def _fill(summary: Summary, checkpoint: dict) -> None:
    meta, weights = checkpoint.get('meta') or {}, weights_of(checkpoint, 'this file')
    if not all(isinstance(checkpoint.get(key) or {}, dict) for key in ('meta', 'optimizer')):
        raise ConfigError("Its layout is not MMEngine's.")
    summary.iter, summary.epoch = meta.get('iter'), meta.get('epoch')
    record, tensors = read_run(checkpoint), _tensors(weights)
    if not has_optimizer(checkpoint):
        summary.problems.append('It has no optimizer state.')
    elif summary.iter is None or 'message_hub' not in checkpoint:
        summary.problems.append("It lacks the progress that MMEngine's runners save.")
    summary.resumable = not summary.problems
    if broken := [key for key, tensor in tensors.items() if tensor.isnan().any()]:
        summary.sound = summary.resumable = False
        summary.problems.append(f'There is NaN in {some(broken)}.')
    summary.optimizers = list(_optimizers(checkpoint))
    summary.weights = kind_of_weights(checkpoint)
    if live := live_weights(checkpoint):
        live = weights_of(checkpoint | dict(state_dict=live), 'this file')
        summary.averaged = [k for k, t in tensors.items() if not t.equal(live.get(k, t).to(t))]
    info = checkpoint.get('message_hub', {}).get('runtime_info', {})
    for key, score in info.items():  # with several metrics, both keys have a suffix
        if key.startswith('best_score') and (file := info.get(key.replace('score', 'ckpt', 1))):
            summary.best[Path(file).name] = float(score)
    identity = record.get('identity', {})
    origin = dict(
        run=identity.get('id'),
        experiment=meta.get('experiment_name'),
        saved=meta.get('time'),
        branched_from=(identity.get('origin') or {}).get('path'),
        first_weights=identity.get('weights'),
        load_from=None if identity else saved_setting(checkpoint, 'load_from'),
    )
    summary.origin = {key: value for key, value in origin.items() if value}
    summary.sizes = _sizes(Path(summary.path), checkpoint, weights, record)


def summarize(path: Path | str) -> Summary:
    summary = Summary(str(path))
    try:
        if Path(path).is_dir():
            verify(str(path))
            raise ConfigError("It is a folder of shards, which is left to the run's strategy.")
        try:
            checkpoint = read_checkpoint(path, mmap=True)
        except ConfigError as error:  # if only a foreign object is in the way, show the rest
            if isinstance(error, DamagedCheckpoint) or (checkpoint := peek(str(path))) is None:
                raise
            summary.problems.append(str(error))
        _fill(summary, checkpoint if isinstance(checkpoint, dict) else {})
    except ConfigError as error:
        summary.sound = not isinstance(error, DamagedCheckpoint)
        summary.problems.append(str(error))
    return summary
