"""The average of a model's weights over its updates. hook.py drives it."""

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
from ..update.part import Part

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
class Shadow:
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
        self.shadows: list[Shadow] = []
        self.set_aside: dict[Shadow, Tensor] = {}
        self.forget()

    def bind(self, model: nn.Module, pieces: Mapping[Tensor, Any]) -> None:
        reshard(model)
        self.shadows = [Shadow(t.names, t.param, pieces.get(t.param)) for t in list_tensors(model)]
        buffers: dict[tuple, Shadow] = {}
        for path, (*_, module) in walk(unwrap(model)):
            for name in saved_buffers(module):
                shadow = buffers.setdefault((module, name), Shadow([], module))
                shadow.names.append(join(path, name))
        self.shadows += buffers.values()
        self.forget()

    def forget(self) -> None:
        """Start again from whatever the model holds at the next update."""
        self.gathered: dict[Shadow, Tensor] | None = None
        for shadow in self.shadows:
            shadow.average = None
        self.track([])

    def track(self, starts: Iterable[tuple[Shadow, Tensor]]) -> None:
        """Begin to average more tensors, each from this rank's share of a value."""
        for shadow, start in starts:
            tensor = shadow.local()
            dtype = torch.float32 if tensor.dtype in _HALVES else tensor.dtype
            if shadow.is_averaged_here:
                shadow.average = torch.empty_like(tensor, dtype=dtype, device=self.device)
                shadow.average.copy_(start)
            else:
                shadow.average = tensor.new_empty(0, dtype=dtype)
            if shadow.is_buffer:
                self.register_buffer(shadow.names[0].replace('.', '/') + '/', shadow.average)
        self.tracked = [shadow for shadow in self.shadows if shadow.average is not None]
        untracked = [shadow for shadow in self.shadows if shadow.average is None]
        self._waiting = [
            shadow for shadow in untracked if self.update_buffers or not shadow.is_buffer
        ]
        own = [shadow for shadow in self.tracked if shadow.is_averaged_here]
        self._others = [shadow for shadow in own if not _fits_one_kernel(shadow)]
        if self.update_buffers:  # MMEngine then moves a tied tensor once for each of its names
            self._others += [shadow for shadow in own for _ in shadow.names[1:]]
        # The kernel's arguments are listed once. Only buffers and shards are read at each update.
        alike = [shadow for shadow in own if _fits_one_kernel(shadow)]
        plain = [shadow for shadow in alike if type(shadow.source) is nn.Parameter]
        self._changing = [shadow for shadow in alike if type(shadow.source) is not nn.Parameter]
        self._weights = [shadow.source for shadow in plain]
        self._averages = [shadow.average for shadow in plain + self._changing]

    def track_what_trains(self, optimized: Container[Tensor]) -> None:
        """Call this before each update: a model may release a frozen tensor at any time."""
        new = [
            shadow
            for shadow in self._waiting
            if shadow.is_buffer or (shadow.source.requires_grad and shadow.source in optimized)
        ]
        if new:
            self.track((shadow, shadow.local()) for shadow in new)

    @torch.no_grad()
    def move(self, momentum: float) -> None:
        """Move each average that part of the way to its tensor."""
        self.gathered = None
        if momentum == 1:  # as in MMEngine, this is the only time that integers follow
            for shadow in self.tracked:
                if shadow.is_averaged_here:
                    shadow.average.copy_(shadow.local())
        elif momentum:
            tensors = self._weights + [shadow.local() for shadow in self._changing]
            lerp_all(self._averages, tensors, momentum)
            for shadow in self._others:
                if shadow.average.is_floating_point() or shadow.average.is_complex():
                    shadow.average.lerp_(shadow.local().to(shadow.average), momentum)

    def show(self, model: nn.Module, wholes: Iterable[tuple[Shadow, Tensor]]) -> None:
        """Put other values into the model, until `hide`. Every rank must call both."""
        reshard(model)
        for shadow, whole in wholes:
            if shadow not in self.set_aside:
                self.set_aside[shadow] = shadow.local().to('cpu', copy=True)
            shadow.local().copy_(shadow.share(whole))

    def hide(self, model: nn.Module) -> None:
        reshard(model)
        while self.set_aside:
            shadow, value = self.set_aside.popitem()
            shadow.local().copy_(value)

    def gather(self) -> None:
        """Bring the split averages to rank 0, one at a time. Every rank must call this."""
        if self.gathered is None:
            wholes = ((shadow, shadow.whole_average()) for shadow in self.tracked if shadow.piece)
            self.gathered = {shadow: whole.cpu() for shadow, whole in wholes if is_main_process()}


def _fits_one_kernel(shadow: Shadow) -> bool:
    tensor, average = shadow.local(), shadow.average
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
