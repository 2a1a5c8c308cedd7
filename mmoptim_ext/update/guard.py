"""`skip_bad_updates`: one bad batch must not ruin a run."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from mmengine.dist import all_reduce
from mmengine.hooks import EMAHook
from mmengine.logging import MessageHub
from torch import Tensor, nn

from ..checks import count, flag, number, refuse_unknown
from ..compat.fsdp import local_share
from ..compat.runners import calling_runner
from ..grouping.plan import Plan
from ..logs import warn
from .clipping import Clipping
from .part import Part

_SPIKE_WARMUP = 10  # nothing counts as a spike in this many first updates
_SPIKE_MEMORY = 100  # the usual norm is a moving average over about this many updates


def guard_settings(cfg: Any) -> dict[str, Any] | None:
    """Check the value of `skip_bad_updates`, and return the arguments of `Guard`, or None."""
    if cfg is None:
        return dict(only_beside_clipping=True)
    if not isinstance(cfg, Mapping):
        return {} if flag('skip_bad_updates', cfg) else None
    refuse_unknown('skip_bad_updates key', cfg, ['max_in_a_row', 'spike_sigmas'])
    sigmas = cfg.get('spike_sigmas')
    return dict(
        max_in_a_row=count('max_in_a_row', cfg.get('max_in_a_row', 10), at_least=1),
        spike_sigmas=None if sigmas is None else number('spike_sigmas', sigmas, positive=True),
    )


class Statistics:
    """A copy of the running statistics of norm layers, which move in the forward pass."""

    def __init__(self, model: nn.Module) -> None:
        self.norms = [m for m in model.modules() if getattr(m, 'track_running_stats', False)]
        self.copy: list[Tensor] = []

    def _buffers(self) -> list[list[Tensor]]:
        """Return the buffers in lists that can each be copied with one call."""
        alike = defaultdict(list)
        for buffer in (b for norm in self.norms for b in norm.buffers(recurse=False)):
            if not nn.parameter.is_lazy(buffer):
                alike[buffer.device, buffer.dtype, buffer.ndim].append(buffer)
        return list(alike.values())

    def take(self) -> list[Tensor]:
        return [torch.cat(same) if same[0].ndim else torch.stack(same) for same in self._buffers()]

    def restore(self) -> None:
        for same, joined in zip(self._buffers(), self.copy):
            for buffer, part in zip(same, joined.split([b.numel() for b in same])):
                buffer.copy_(part.view_as(buffer))


class Guard(Part):
    """Skips an update whose gradient is not finite, or whose norm is a spike.

    It goes by the norm of the whole gradient, which is the same on every rank. With
    `only_beside_clipping` it takes no norm of its own.
    """

    name = 'guard'

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        clipping: Clipping,
        max_in_a_row: int = 10,
        spike_sigmas: float | None = None,
        only_beside_clipping: bool = False,
    ) -> None:
        wants_guard = getattr(clipping.controller.wrapper, 'wants_guard', False)
        self.only_beside_clipping = only_beside_clipping and not wants_guard
        self.plan, self.clipping = plan, clipping
        self.max_in_a_row, self.spike_sigmas = max_in_a_row, spike_sigmas
        self.statistics = Statistics(model)
        self.losses: list[Tensor] = []  # since the last update; looked at only if it is bad
        self.load_state_dict({})

    @functools.cached_property
    def averaged(self) -> Statistics:
        """EMAHook takes the statistics into its copy at each batch, before we judge the update."""
        hooks = (h for h in getattr(calling_runner(), 'hooks', ()) if isinstance(h, EMAHook))
        return Statistics(nn.ModuleList(h.ema_model for h in hooks if hasattr(h, 'ema_model')))

    def has_work(self) -> bool:
        """By default, active only with norm clipping and error_if_nonfinite=False."""
        options = getattr(self.clipping.controller.wrapper, 'clip_grad_kwargs', None) or {}
        is_wanted = self.clipping.takes_norm() and not options.get('error_if_nonfinite')
        return is_wanted or not self.only_beside_clipping

    def state_dict(self) -> dict[str, Any]:
        keys = 'skipped', 'in_a_row', 'seen', 'mean', 'variance'
        return {key: getattr(self, key) for key in keys}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skipped = self.in_a_row = self.seen = 0
        self.mean = self.variance = 0.0  # of the norm
        vars(self).update(state)
        self.statistics.copy = self.statistics.take()

    def window_state(self) -> dict[str, list[Tensor]]:
        """Return what this rank needs to undo an accumulation window that has begun."""
        return dict(
            statistics=[t.cpu() for t in self.statistics.copy],
            averaged=[t.cpu() for t in self.averaged.copy],
            losses=[t.cpu() for t in self.losses],
        )

    def load_window_state(self, state: dict[str, list[Tensor]]) -> None:
        self.statistics.copy, self.losses = state['statistics'], state['losses']
        self.averaged.copy = state.get('averaged', [])

    def on_start(self) -> None:
        # Copy the statistics again, as weights may have been loaded. But a batch that has already
        # run may have spoilt them, and then the old copy stays.
        if self.losses:
            return
        present = self.statistics.take()
        if all(t.isfinite().all() for t in present):
            self.statistics.copy = present

    def before_backward(self, loss: Tensor) -> None:
        if not self.losses:
            self.averaged.copy = self.averaged.take()
        self.losses.append(loss.detach())

    def before_update(self) -> None:
        scaler = getattr(self.controller.wrapper, 'loss_scaler', None)
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._problem: str | None = None
        self._reached_step = self._scaler_overflowed = False
        self._find_culprit()
        self._norm = None
        if not (self.clipping.takes_norm() or self.only_beside_clipping):
            scale = self._scaler.get_scale() if self._scaler else 1.0
            self._norm = self.clipping.measure() / scale

    def before_step(self) -> None:
        self._reached_step = True
        self._judge_update()
        if self._problem:
            self.controller.skipping = True
            # GradScaler calls a `fused=True` optimizer after an overflow too, and tells it so.
            self._scaler_overflowed = bool(getattr(self.controller.optimizer, 'found_inf', False))

    def after_closure(self) -> None:
        """The step has begun and cannot be skipped, so bad gradients are taken away from it."""
        if not self._problem:
            self._find_culprit()
            self._judge(self.clipping.measure())
        if self._problem:
            for param in self.controller.params():
                param.grad = None

    def _judge_update(self) -> None:
        norm = self.clipping.norm if self._norm is None else self._norm
        # Before a closure has run, the gradients may be old ones, which say nothing about spikes.
        if norm is not None and not (self.controller.has_closure and math.isfinite(norm)):
            self._judge(norm)

    def _judge(self, norm: float) -> None:
        if not math.isfinite(norm):
            self._problem = 'the gradient is not finite'
        elif self.spike_sigmas is not None:
            # Without the floor, any change in a very steady norm would count as a spike.
            limit = self.mean + self.spike_sigmas * max(math.sqrt(self.variance), 0.05 * self.mean)
            if self.seen >= _SPIKE_WARMUP and norm > limit > 0:
                self._problem = (
                    f'the norm of the gradient is {norm:.3g}, against a usual {self.mean:.3g}'
                )
                norm = limit  # a spike counts as the limit, so only a lasting rise lifts that
            self.seen += 1
            weight, gap = 1 / min(self.seen, _SPIKE_MEMORY), norm - self.mean
            self.mean += weight * gap
            self.variance = (1 - weight) * (self.variance + weight * gap**2)

    def after_update(self) -> None:
        if not self._reached_step:
            self._scaler_overflowed = True  # if there is a scaler, it has left the step out
            self._judge_update()
        is_search = self._problem and self._is_scalers_search()
        self.losses = []
        if self._problem is None:
            self.in_a_row = 0
        if self._problem is None or is_search:
            self.statistics.copy = self.statistics.take()
            return
        self.statistics.restore()
        self.averaged.restore()
        self.skipped += 1
        self.in_a_row += 1
        MessageHub.get_current_instance().update_scalar('train/skipped_updates', self.skipped)
        update = self.controller.clock.update
        warn(f'Update {update} is skipped: {self._problem}. Skipped so far: {self.skipped}.')
        if self.in_a_row >= self.max_in_a_row:
            raise RuntimeError(
                f'{self.in_a_row} updates in a row were skipped, because {self._problem}. The '
                f'first bad gradient is that of {self._culprit}. The weights are those of the last '
                'good update.'
            )

    def _is_scalers_search(self) -> bool:
        """GradScaler finds its scale by overflowing. With a finite loss, that is no bad update."""
        if self._scaler is None or not self._scaler_overflowed:
            return False
        has_bad_loss = torch.tensor(float(not all(loss.isfinite().all() for loss in self.losses)))
        all_reduce(has_bad_loss, 'max')
        return not has_bad_loss and self._scaler.get_scale() >= 1

    def _find_culprit(self) -> None:
        """If one more skip stops the run, note the worst gradient before clipping spreads it."""
        if self.in_a_row + 1 < self.max_in_a_row:
            return
        norms = {}
        for entry in self.plan.entries:
            if (grad := entry.tensor.param.grad) is not None:
                norm = float(torch.linalg.vector_norm(local_share(grad)))
                norms[entry.name] = norm if math.isfinite(norm) else math.inf
        self._culprit = max(norms, key=norms.__getitem__, default=None)
