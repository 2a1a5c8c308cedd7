"""Takes the norm of an update's gradients, and clips them by it or has the step do so."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from mmengine.optim import AmpOptimWrapper, OptimWrapper
from torch import Tensor, nn
from torch.optim import SGD, Adagrad, Adam, AdamW

from ..compat.fsdp import local_share
from ..compat.torch_optimizers import has_step_hooks
from ..compat.wrappers import CLIP_METHOD
from ..grouping.tensors import shard_groups
from ..kernels.gate import OPEN, Gate
from ..kernels.norm import GradientNorm
from ..kernels.steps import Stepper
from .kernel import stepper_of
from .part import Part

# These classes touch no gradient between clipping and the arithmetic of the step. A subclass
# may, so ours declare the same in `leaves_gradients_alone`, which is not inherited.
_LEAVE_GRADIENTS_ALONE = OptimWrapper, AmpOptimWrapper, Adagrad, Adam, AdamW, SGD


def leaves_gradients_alone(target: Any) -> bool:
    is_declared = 'leaves_gradients_alone' in vars(type(target)) and target.leaves_gradients_alone
    return is_declared or type(target) in _LEAVE_GRADIENTS_ALONE


class Clipping(Part):
    """Takes the place of torch's `clip_grad_norm_` in a wrapper that clips with it.

    Attributes:
        gate: Has the norm of this update's gradients before clipping. None until that is taken.
        stepper: Set if the step itself will clip and skip by the gate. The host then reads the
            norm only after it has launched the step.
    """

    name = 'clipping'

    def __init__(self, model: nn.Module) -> None:
        self.norm = GradientNorm(shard_groups(model))
        self._engine_norm: Callable[[], Tensor] | None = None
        self.gate: Gate | None = None
        self.stepper: Stepper | None = None
        self._is_logged_later = False

    def on_attach(self) -> None:
        if getattr(self.controller.wrapper, 'clip_func', None) is nn.utils.clip_grad_norm_:
            self.controller.override_wrapper('clip_func', self.clip)
        # MMEngine's own method would only look for gradients a second time.
        if self.norm.shard_groups or leaves_gradients_alone(self.controller.wrapper):
            self.clip_across_ranks(None)

    def clip_across_ranks(self, engine_norm: Callable[[], Tensor] | None) -> None:
        """Have a rank with no gradients take the norm too. An engine gives its own, and clips."""
        self._engine_norm = engine_norm
        if self.takes_norm():
            self.controller.override_wrapper(CLIP_METHOD, self._clip_on_every_rank)

    def _clip_on_every_rank(self) -> None:
        wrapper: Any = self.controller.wrapper
        self._log(wrapper.clip_func(self.controller.params(), **wrapper.clip_grad_kwargs))

    def takes_norm(self) -> bool:
        """Will the wrapper clip by the norm? A script that steps the optimizer bypasses that."""
        is_ours = getattr(self.controller.wrapper, 'clip_func', None) == self.clip
        return is_ours and not self.controller.is_bare_step

    def before_update(self) -> None:
        controller, optimizer = self.controller, self.controller.optimizer
        self.gate, self.stepper, self._is_logged_later = None, stepper_of(optimizer), False
        others = (type(part) for part in controller.parts.values() if part.name != 'guard')
        is_watched = any(cls.before_step is not Part.before_step for cls in others)
        is_direct = leaves_gradients_alone(optimizer) and leaves_gradients_alone(controller.wrapper)
        if self.stepper:
            self.stepper.gate = OPEN
            if is_watched or controller.has_closure or has_step_hooks(optimizer) or not is_direct:
                self.stepper = None

    def measure(self) -> Gate:
        """Take the norm, and clip nothing."""
        return self._keep(Gate(self.norm(self.controller.params())))

    def _keep(self, gate: Gate) -> Gate:
        self.gate = gate
        if self.stepper:
            self.stepper.gate = gate
        return gate

    def clip(
        self,
        parameters: Iterable[Tensor],
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> float | None:
        """Return the norm for the wrapper to log, or None if it is logged after the step."""
        params = [*parameters]
        norm = self._engine_norm() if self._engine_norm else self.norm(params, float(norm_type))
        gate = self._keep(Gate(norm, float(max_norm)))
        if error_if_nonfinite and not math.isfinite(gate.value):
            raise RuntimeError(f'The norm of the gradients is non-finite ({gate.value}).')
        if self.stepper:
            self._is_logged_later = True
            return None
        by_device = defaultdict(list)
        for grad in (p.grad for p in params if p.grad is not None and not self._engine_norm):
            by_device[grad.device].append(local_share(grad.detach()))
        for grads in by_device.values():
            gate.clip(grads)
        return gate.value

    def after_step(self) -> None:
        if self.stepper:
            self.stepper.gate, self.stepper = OPEN, None

    def after_update(self) -> None:
        if self._is_logged_later and self.gate:
            self._log(self.gate.value)

    def _log(self, norm: Any) -> None:
        if norm is not None:
            self.controller.wrapper.message_hub.update_scalar('train/grad_norm', float(norm))  # type: ignore[union-attr]
