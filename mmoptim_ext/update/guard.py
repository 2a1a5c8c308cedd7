"""`skip_bad_updates`: one bad batch must not ruin a run."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from mmengine.dist import all_reduce
from mmengine.logging import MessageHub
from torch import Tensor, nn

from ..checks import count, flag, number, refuse_unknown
from ..compat.fsdp import local_share
from ..compat.torch_optimizers import TAKES_FOUND_INF
from ..grouping.plan import Plan
from ..kernels.gate import Gate
from ..logs import warn
from .clipping import Clipping
from .part import Part
from .statistics import Statistics

_SPIKE_WARMUP = 10  # nothing counts as a spike in this many first updates
_SPIKE_MEMORY = 100  # the usual norm is a moving average over about this many updates
_NOT_FINITE = 'the gradient is not finite'


def guard_settings(cfg: Any) -> dict[str, Any] | None:
    """Check the value of `skip_bad_updates`, and return the arguments of `Guard`, or None."""
    if cfg is None:
        return {}
    if not isinstance(cfg, Mapping):
        return {} if flag('skip_bad_updates', cfg) else None
    refuse_unknown('skip_bad_updates key', cfg, ['max_in_a_row', 'spike_sigmas'])
    sigmas = cfg.get('spike_sigmas')
    return dict(
        max_in_a_row=count('max_in_a_row', cfg.get('max_in_a_row', 10), at_least=1),
        spike_sigmas=None if sigmas is None else number('spike_sigmas', sigmas, positive=True),
    )


class Guard(Part):
    """Skips an update whose gradient is not finite, or whose norm is a spike.

    It goes by the norm of the whole gradient, which is the same on every rank. Where the step can
    skip by itself, the guard learns of that afterwards, so that the host need not wait before it.
    """

    name = 'guard'

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        clipping: Clipping,
        max_in_a_row: int = 10,
        spike_sigmas: float | None = None,
    ) -> None:
        self.plan, self.clipping = plan, clipping
        self.max_in_a_row, self.spike_sigmas = max_in_a_row, spike_sigmas
        self.statistics = Statistics(model)
        self.losses: list[Tensor] = []  # since the last update; looked at only if it is bad
        self.load_state_dict({})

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
            losses=[t.cpu() for t in self.losses],
        )

    def load_window_state(self, state: dict[str, list[Tensor]]) -> None:
        self.statistics.copy, self.losses = state['statistics'], state['losses']

    def on_start(self) -> None:
        # Copy the statistics again, as weights may have been loaded. But a batch that has already
        # run may have spoilt them, and then the old copy stays.
        if self.losses:
            return
        present = self.statistics.take()
        if all(t.isfinite().all() for t in present):
            self.statistics.copy = present

    def before_backward(self, loss: Tensor) -> None:
        self.losses.append(loss.detach())

    def after_backward(self) -> None:
        # Before the window's update is judged, a validation, an EMA or a save may read them.
        wrapper: Any = self.controller.wrapper
        if self.controller.clock.accumulation > 1 and not wrapper.should_update():
            self.statistics.repair()

    def before_update(self) -> None:
        controller = self.controller
        scaler = getattr(controller.wrapper, 'loss_scaler', None)
        is_scaled = scaler is not None and scaler.is_enabled() and not controller.is_bare_step
        self._scaler = scaler if is_scaled else None
        self._problem: str | None = None
        self._overflow: Any = is_scaled and not controller.skipping  # until the step is reached
        self._is_judged = False
        self._find_culprit()
        if is_scaled:
            # If this is False, GradScaler unscales, waits, and leaves out a step that overflowed.
            self._took_found_inf = getattr(controller.optimizer, TAKES_FOUND_INF, False)
            vars(controller.optimizer)[TAKES_FOUND_INF] = self._can_skip_for(scaler)
        elif not self.clipping.takes_norm():
            self.clipping.measure()

    def _can_skip_for(self, scaler: Any) -> bool:
        """Can the step skip an overflow by its norm? The gradients must be unscaled by then."""
        controller: Any = self.controller
        if controller.skipping or not self.clipping.stepper or self.clipping.norm.shard_groups:
            return False
        if self.clipping.takes_norm():
            return True
        if controller.wrapper.clip_grad_kwargs:  # clipping by value would hide an overflow
            return False
        if has_gradients := any(param.grad is not None for param in controller.params()):
            scaler.unscale_(controller.optimizer)
        return has_gradients

    def before_step(self) -> None:
        self._overflow = False
        if self._scaler and hasattr(optimizer := self.controller.optimizer, 'found_inf'):
            self._overflow, vars(optimizer)['found_inf'] = vars(optimizer)['found_inf'], None
        gate = self.clipping.gate or self.clipping.measure()
        if self.clipping.stepper:
            gate.skip_above(self._limit())
        # Before a closure has run, the gradients may be old ones, which say nothing about spikes.
        elif not (self.controller.has_closure and math.isfinite(gate.value)):
            self.controller.skipping |= self._judge(gate)

    def after_closure(self) -> None:
        """The step has begun and cannot be skipped, so bad gradients are taken away from it."""
        if not self._problem:
            self._find_culprit()
            self._judge(self.clipping.measure())
        if self._problem:
            for param in self.controller.params():
                param.grad = None

    def after_step(self) -> None:
        controller, gate = self.controller, self.clipping.gate
        if self._scaler:
            vars(controller.optimizer)[TAKES_FOUND_INF] = self._took_found_inf
        self._present = self.statistics.take()  # the last launch, before the one wait
        if gate and not (self._is_judged or controller.has_closure):
            controller.skipping |= self._judge(gate)
        if self._overflow is True:
            self._problem = _NOT_FINITE

    def _limit(self) -> float:
        if self.spike_sigmas is None or self.seen < _SPIKE_WARMUP:
            return math.inf
        # Without the floor, any change in a very steady norm would count as a spike.
        spread = max(math.sqrt(self.variance), 0.05 * self.mean)
        return self.mean + self.spike_sigmas * spread or math.inf

    def _judge(self, gate: Gate) -> bool:
        """Say whether the update is bad, and learn what norms are usual."""
        gate.skip_above(limit := self._limit())
        self._is_judged, norm = True, gate.value
        if not math.isfinite(norm) or (gate.skips() and limit == math.inf):
            self._problem = _NOT_FINITE
        elif self.spike_sigmas is not None:
            if gate.skips():
                self._problem = (
                    f'the norm of the gradient is {norm:.3g}, against a usual {self.mean:.3g}'
                )
            self.seen += 1
            # A spike counts as the limit, so only a lasting rise lifts that.
            weight, gap = 1 / min(self.seen, _SPIKE_MEMORY), min(norm, limit) - self.mean
            self.mean += weight * gap
            self.variance = (1 - weight) * (self.variance + weight * gap**2)
        return gate.skips()

    def after_update(self) -> None:
        is_search = self._problem and self._is_scalers_search()
        self.losses = []
        if self._problem is None:
            self.in_a_row = 0
        if self._problem is None or is_search:
            self.statistics.copy = self._present
            return
        self.statistics.restore(self.statistics.copy)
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
        if self._scaler is None or not self._overflow:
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
                norm = float(local_share(grad).norm())
                norms[entry.name] = norm if math.isfinite(norm) else math.inf
        self._culprit = max(norms, key=norms.__getitem__, default=None)
