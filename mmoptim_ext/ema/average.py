"""The EMA of a model's tensors, and swapping it into the model. hook.py drives it."""

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.dist import is_main_process
from torch import Tensor, nn
from torch.nn.functional import normalize

from ..compat.averaging import reshard, saved_buffers, spectral_norms
from ..compat.fsdp import local_share
from ..grouping.tensors import join, leaf_of, list_tensors, unwrap, walk
from ..kernels.average import Lerp
from ..kernels.master import HALVES, REMAINDER
from ..update.part import Part

_POWER_ITERATIONS = 100


@dataclass(eq=False)
class Shadow:
    """One tensor of the model, and this rank's share of its average.

    Attributes:
        source: A weight, or the module of a buffer, since a module may replace its buffers.
        piece: From strategies/whole_state.py, if the average is split over the ranks.
        average: None until the tensor first trains. Until then the tensor is its own average.
        spectral: Under spectral norm, its `dim` and the shadows of the vectors `u` and `v`.
        may_merge: Its module overrides `train`, and may merge an adapter into it, as in loralib.
    """

    names: list[str]
    source: Any
    piece: Any = None
    average: Any = None
    spectral: tuple[int, 'Shadow', 'Shadow'] | None = None
    may_merge: bool = False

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
        weights, buffers = {}, dict[tuple, Shadow]()
        for t in list_tensors(model):
            may_merge = type(t.module).train is not nn.Module.train
            weights[t.param] = Shadow(t.names, t.param, pieces.get(t.param), may_merge=may_merge)
        for path, (*_, module) in walk(unwrap(model)):
            for name in saved_buffers(module):
                shadow = buffers.setdefault((module, name), Shadow([], module))
                shadow.names.append(join(path, name))
        for module in model.modules():
            for weight, dim, owner, stem in spectral_norms(module):
                if weight in weights:
                    u, v = (buffers[owner, stem + letter] for letter in 'uv')
                    weights[weight].spectral = dim, u, v
        self.shadows = [*buffers.values(), *weights.values()]  # `values` needs this order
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
            dtype = torch.float32 if tensor.dtype in HALVES else tensor.dtype
            if shadow.is_averaged_here:
                shadow.average = torch.empty_like(tensor, dtype=dtype, device=self.device)
                shadow.average.copy_(start)
            else:
                shadow.average = tensor.new_empty(0, dtype=dtype)
            if shadow.is_buffer:
                self.register_buffer(shadow.names[0].replace('.', '/') + '/', shadow.average)
        self.tracked = [shadow for shadow in self.shadows if shadow.average is not None]
        untracked = (shadow for shadow in self.shadows if shadow.average is None)
        self._waiting = [s for s in untracked if self.update_buffers or not s.is_buffer]
        own = [shadow for shadow in self.tracked if shadow.is_averaged_here]
        moving = [s for s in own if s.average.is_floating_point() or s.average.is_complex()]
        self._halves = [s for s in moving if not s.is_buffer and s.source.dtype in HALVES]
        # With `update_buffers`, MMEngine moves a tied tensor once for each of its names.
        most = max((len(s.names) for s in moving if self.update_buffers), default=1)
        self._rounds = [[s for s in moving if len(s.names) > done] for done in range(most)]
        self._lerps = [Lerp() for _ in self._rounds]

    def track_what_trains(self, optimized: Container[Tensor]) -> None:
        """Call this before each update: a model may unfreeze a tensor at any time."""
        unfrozen = (s for s in self._waiting if s.is_buffer or s.source.requires_grad)
        if new := [s for s in unfrozen if s.is_buffer or s.source in optimized]:
            self.track((shadow, shadow.local()) for shadow in new)

    @torch.no_grad()
    def move(self, momentum: float, states: Iterable[Mapping] = ()) -> None:
        """Move each average that part of the way to its tensor.

        The optimizers' `states` have the remainders of half-precision weights.
        """
        self.gathered, remainders = None, dict[Shadow, Tensor]()
        for state in states if self._halves else ():
            remainders |= {
                s: state[s.source].get(REMAINDER) for s in self._halves if s.source in state
            }
        if momentum == 1:  # as in MMEngine, this is the only time that integers follow
            for shadow in self.tracked:
                if shadow.is_averaged_here:
                    shadow.average.copy_(shadow.local())
            rounds = [self._halves]
        else:
            rounds = self._rounds if momentum else []
        for shadows, lerp in zip(rounds, self._lerps):
            tensors = [s.source for s in shadows]
            if self.update_buffers:  # a module may have replaced its buffer
                tensors = [s.local() if s.is_buffer else s.source for s in shadows]
            own = [remainders.get(shadow) for shadow in shadows] if remainders else []
            lerp([shadow.average for shadow in shadows], tensors, own, momentum)

    def live(self, shadow: Shadow) -> Tensor:
        return self.set_aside.get(shadow, shadow.local())

    def values(self, whole: Callable[[Shadow], Tensor]) -> Iterator[tuple[Shadow, Tensor]]:
        """Yield the tensors of the averaged model. A later value replaces an earlier one."""
        for shadow in self.tracked:
            value = whole(shadow)
            if shadow.is_buffer:  # infinite entries, as in a mask, have no average
                value = value.where(value.isfinite(), self.live(shadow).to(value))
            yield shadow, value
            if shadow.spectral:  # neither the live vectors nor their average fit this weight
                dim, u, v = shadow.spectral
                yield from zip((u, v), _singular_vectors(value, dim, self.live(u)))

    def swap_in(self, model: nn.Module, wholes: Iterable[tuple[Shadow, Tensor]]) -> None:
        """Put other values into the model, until `swap_out`. Every rank must call both."""
        reshard(model)
        with training_mode(model):
            for shadow in self.shadows:
                if shadow.may_merge:  # merging and unmerging would leave rounding errors
                    self._keep(shadow)
            for shadow, whole in wholes:
                self._keep(shadow)
                shadow.local().copy_(shadow.share(whole))

    def _keep(self, shadow: Shadow) -> None:
        if shadow not in self.set_aside:
            self.set_aside[shadow] = shadow.local().to('cpu', copy=True)

    def swap_out(self, model: nn.Module) -> None:
        if not self.set_aside:
            return
        reshard(model)
        with training_mode(model):
            while self.set_aside:
                shadow, value = self.set_aside.popitem()
                shadow.local().copy_(value)

    def gather(self) -> None:
        """Bring the split averages to rank 0, one at a time. Every rank must call this."""
        if self.gathered is None:
            wholes = ((shadow, shadow.whole_average()) for shadow in self.tracked if shadow.piece)
            self.gathered = {shadow: whole.cpu() for shadow, whole in wholes if is_main_process()}


def _singular_vectors(weight: Tensor, dim: int, u: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first left and right singular vectors, by power iteration from `u`."""
    matrix, u = weight.movedim(dim, 0).flatten(1), u.to(weight)
    for _ in range(_POWER_ITERATIONS):
        v = normalize(matrix.H @ u, dim=0)
        u = normalize(matrix @ v, dim=0)
    return u, v


@contextlib.contextmanager
def training_mode(model: nn.Module) -> Iterator[None]:
    """Edit weights in this block: `train()` drops caches and unmerges adapters."""
    modes = {module: module.training for module in model.modules()}
    model.train()
    yield
    model.train(modes[model])
    for module, mode in modes.items():
        module.training = mode


class Averaging(Part):
    """Notifies the EMA when an optimizer steps or saves.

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

    def after_update(self) -> None:
        self.has_stepped |= not self.controller.skipping

    def prepare_save(self) -> None:
        self.average.gather()
