"""Records what each iteration saw and did, in a form that two runs can be compared by."""

import numbers
import os
import signal
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement
from torch.nn.parameter import is_lazy

from ...compat.fsdp import local_share
from ...grouping.tensors import unwrap

#: One iteration: the summaries of each aspect, as in {'model': {'losses.loss': '0.25', ...}, ...}.
Record = dict[str, dict[str, str]]


class Finished(Exception):
    """Ends the training loop. A shorter run in the config would have another schedule."""


def summarize(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yield the name and a short summary of each tensor, array, number and text in `value`."""
    if isinstance(value, BaseDataElement):
        value = dict(sorted(value.all_items()))  # it keeps its keys in a set
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from summarize(f'{name}.{key}', item)
    elif isinstance(value, torch.Tensor) and not is_lazy(value):
        tensor = local_share(value.detach()).to_dense().cpu()
        flat = tensor.flatten().clone(memory_format=torch.contiguous_format)
        checksum = zlib.crc32(flat.view(torch.uint8).numpy().data)
        summary = f'shape {tuple(tensor.shape)} with checksum {checksum:08x}'
        yield name, repr(tensor.item()) if tensor.numel() == 1 else summary
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield name, f'shape {value.shape} with checksum {zlib.crc32(value.tobytes()):08x}'
    elif isinstance(value, numbers.Number | str | None):
        yield name, repr(value)


class RecordingHook(Hook):
    """Records each iteration, and ends the run early.

    Args:
        iters: End the run when this many iterations are done.
        stop: Have the run save and exit, by SIGTERM, when this many are done; 0 is never.
    """

    priority = 'BELOW_NORMAL'  # before the schedulers step, and before anything is saved

    def __init__(self, iters: int, stop: int) -> None:
        self.iters, self.stop = iters, stop
        self.records: list[Record] = []

    def _note(self, aspect: str, name: str, value: Any) -> None:
        self.records[-1].setdefault(aspect, {}).update(summarize(name, value))

    def _note_inputs(self, model: torch.nn.Module, args: tuple, kwargs: dict) -> None:
        self._note('inputs', 'forward', {**dict(enumerate(args)), **kwargs})

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self.records.append({})
        self._note('batch', 'batch', data_batch)
        # The forward hook lasts for one iteration, so that it does not see validation.
        self._forward_hook = unwrap(runner.model).register_forward_pre_hook(
            torch.compiler.disable(self._note_inputs), with_kwargs=True
        )
        if runner.iter + 1 == self.stop:
            os.kill(os.getpid(), signal.SIGTERM)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._forward_hook.remove()
        self._note('lr', 'optimizer', runner.optim_wrapper.get_lr())
        self._note('model', 'losses', outputs)
        model = unwrap(runner.model)
        self._note('model', 'weights', dict([*model.named_parameters(), *model.named_buffers()]))
        if runner.iter + 1 >= self.iters:
            raise Finished
