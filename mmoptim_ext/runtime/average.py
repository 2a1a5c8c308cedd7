"""The average of a model's weights over its updates. hooks/ema.py drives it."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.dist import is_main_process
from mmengine.registry import MODELS
from torch import Tensor, nn

from ..checks import ConfigError
from ..compat.averaging import lerp_all, reshard, saved_buffers
from ..compat.fsdp import local_share
from ..grouping.tensors import join, leaf_of, list_tensors, unwrap, walk
from ..registry import lookup
from .part import Part

_HALVES = torch.float16, torch.bfloat16


class Momentum:
    """Reads the momentum off an `ema_type` by letting it average a model of two numbers."""

    def __init__(self, ema_cfg: Mapping[str, Any]) -> None:
        cls = lookup(MODELS, ema_cfg['type'])
        self.name = cls.__name__
        self.model = nn.ParameterList([torch.tensor([1.0, 5.0], dtype=torch.float64)])
        arguments = {key: ema_cfg[key] for key in ema_cfg if key not in ('type', 'device')}
        try:
            self.averaged = cls(model=self.model, **arguments)
        except (AssertionError, TypeError) as error:
            raise ConfigError(f'Cannot build the average {self.name}: {error}') from error
        self.start = torch.tensor([0.0, 2.0], dtype=torch.float64)
        self.interval = self.averaged.interval
        self(self.interval)  # a type that does not fit is refused before training

    def __call__(self, step: int) -> float:
        """Return how far the average moves to the weights: 1 at step 0, and 0 between intervals."""
        average = self.averaged.module[0]
        average.copy_(self.start)
        self.averaged.steps.fill_(step)
        self.averaged.update_parameters(self.model)
        momentum, from_two_to_five = average.tolist()
        if abs(from_two_to_five - (2 + 3 * momentum)) > 1e-9:
            raise ConfigError(f'{self.name} is not a weighted mean of two tensors. Use EMAHook.')
        return momentum


@dataclass(eq=False)
class Slot:
    """One tensor of the model, and this rank's share of its average.

    Attributes:
        source: A weight, or the module of a buffer, since a module may replace its buffers.
        piece: From strategies/whole_state.py, if the average is split over the ranks.
        average: None until the tensor first trains. Until then the tensor is its own average.
    """

    names: list[str]
    source: Any
    piece: Any = None
    average: Any = None

    @property
    def is_buffer(self) -> bool:
        return isinstance(self.source, nn.Module)

    @property
    def is_averaged_here(self) -> bool:
        return self.piece is None or self.piece.is_averaged_here

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.piece.shape if self.piece else self.local().shape)

    def local(self) -> Tensor:
        """Return what the model holds of the tensor on this rank."""
        if self.is_buffer:
            return getattr(self.source, leaf_of(self.names[0])).detach()
        return local_share(self.source.detach())

    def share(self, whole: Tensor) -> Tensor:
        return self.piece.share(whole) if self.piece else whole

    def whole_average(self) -> Tensor:
        return self.piece.join(self.average) if self.piece else self.average


class WeightAverage(nn.Module):
    """Keeps the averages. It is a module so that a run saves each rank's averaged buffers.

    Attributes:
        steps: The updates that it has seen, as MMEngine's averaged models count them.
        set_aside: The model's own values, in main memory, while it holds others.
        gathered: The split averages as whole tensors on rank 0. None if they have moved since.
    """

    def __init__(self, device: Any, update_buffers: bool) -> None:
        super().__init__()
        self.device, self.update_buffers, self.steps = device, update_buffers, 0
        self.slots: list[Slot] = []
        self.set_aside: dict[Slot, Tensor] = {}
        self.forget()

    def bind(self, model: nn.Module, pieces: Mapping[Tensor, Any]) -> None:
        reshard(model)
        self.slots = [Slot(t.names, t.param, pieces.get(t.param)) for t in list_tensors(model)]
        buffers: dict[tuple, Slot] = {}
        for path, (*_, module) in walk(unwrap(model)):
            for name in saved_buffers(module):
                slot = buffers.setdefault((module, name), Slot([], module))
                slot.names.append(join(path, name))
        self.slots += buffers.values()
        self.forget()

    def forget(self) -> None:
        """Start again from whatever the model holds at the next update."""
        self.gathered: dict[Slot, Tensor] | None = None
        for slot in self.slots:
            slot.average = None
        self.track([])

    def track(self, starts: Iterable[tuple[Slot, Tensor]]) -> None:
        """Begin to average more tensors, each from this rank's share of a value."""
        for slot, start in starts:
            tensor = slot.local()
            dtype = torch.float32 if tensor.dtype in _HALVES else tensor.dtype
            if slot.is_averaged_here:
                slot.average = torch.empty_like(tensor, dtype=dtype, device=self.device)
                slot.average.copy_(start)
            else:
                slot.average = tensor.new_empty(0, dtype=dtype)
            if slot.is_buffer:
                self.register_buffer(slot.names[0].replace('.', '/') + '/', slot.average)
        self.tracked = [slot for slot in self.slots if slot.average is not None]
        untracked = [slot for slot in self.slots if slot.average is None]
        self._waiting = [slot for slot in untracked if self.update_buffers or not slot.is_buffer]
        own = [slot for slot in self.tracked if slot.is_averaged_here]
        self._others = [slot for slot in own if not _fits_one_kernel(slot)]
        if self.update_buffers:  # MMEngine then moves a tied tensor once for each of its names
            self._others += [slot for slot in own for _ in slot.names[1:]]
        # The kernel's arguments are listed once. Only buffers and shards are read at each update.
        alike = [slot for slot in own if _fits_one_kernel(slot)]
        plain = [slot for slot in alike if type(slot.source) is nn.Parameter]
        self._changing = [slot for slot in alike if type(slot.source) is not nn.Parameter]
        self._weights = [slot.source for slot in plain]
        self._averages = [slot.average for slot in plain + self._changing]

    def track_what_trains(self, optimized: Container[Tensor]) -> None:
        """Call this before each update: a model may release a frozen tensor at any time."""
        new = [
            slot
            for slot in self._waiting
            if slot.is_buffer or (slot.source.requires_grad and slot.source in optimized)
        ]
        if new:
            self.track((slot, slot.local()) for slot in new)

    @torch.no_grad()
    def move(self, momentum: float) -> None:
        """Move each average that part of the way to its tensor."""
        self.gathered = None
        if momentum == 1:  # as in MMEngine, this is the only time that integers follow
            for slot in self.tracked:
                if slot.is_averaged_here:
                    slot.average.copy_(slot.local())
        elif momentum:
            tensors = self._weights + [slot.local() for slot in self._changing]
            lerp_all(self._averages, tensors, momentum)
            for slot in self._others:
                if slot.average.is_floating_point() or slot.average.is_complex():
                    slot.average.lerp_(slot.local().to(slot.average), momentum)

    def show(self, model: nn.Module, wholes: Iterable[tuple[Slot, Tensor]]) -> None:
        """Put other values into the model, until `hide`. Every rank must call both."""
        reshard(model)
        for slot, whole in wholes:
            if slot not in self.set_aside:
                self.set_aside[slot] = slot.local().to('cpu', copy=True)
            slot.local().copy_(slot.share(whole))

    def hide(self, model: nn.Module) -> None:
        reshard(model)
        while self.set_aside:
            slot, value = self.set_aside.popitem()
            slot.local().copy_(value)

    def gather(self) -> None:
        """Bring the split averages to rank 0, one at a time. Every rank must call this."""
        if self.gathered is None:
            wholes = ((slot, slot.whole_average()) for slot in self.tracked if slot.piece)
            self.gathered = {slot: whole.cpu() for slot, whole in wholes if is_main_process()}


def _fits_one_kernel(slot: Slot) -> bool:
    tensor, average = slot.local(), slot.average
    is_alike = tensor.dtype == average.dtype and tensor.device == average.device
    return is_alike and tensor.is_floating_point()


class Averaging(Part):
    """Tells the average of one optimizer's updates and saves.

    Attributes:
        has_stepped: An update was really made. The hook resets this when it moves the average.
    """

    name = 'average'

    def __init__(self, average: WeightAverage) -> None:
        self.average, self.has_stepped = average, False

    def on_start(self) -> None:
        self._optimized = set(self.controller.params())

    def before_update(self) -> None:
        self.average.track_what_trains(self._optimized)
        self._is_stepping = False

    def before_step(self) -> None:
        # GradScaler leaves out the step after an overflow, or tells a fused optimizer to.
        self._is_stepping = not getattr(self.controller.optimizer, 'found_inf', False)

    def after_update(self) -> None:
        self.has_stepped |= self._is_stepping and not self.controller.skipping

    def prepare_save(self) -> None:
        self.average.gather()
