"""Gives torch's own optimizers our step.

torch's `fused=True` applies to all tensors, and is silently wrong for some strides and dtypes. A
model may also change its device, dtype or memory format after its optimizer is built. Our step
checks each tensor every time.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from ..compat.torch_optimizers import TAKES_FOUND_INF
from ..compat.wrappers import never_compiled
from ..grouping.groups import params_of
from ..kernels import routes
from ..kernels.steps import Stepper, TorchStep
from ..kernels.table import unpool_counts
from .closure import run_closure
from .controller import Controller
from .part import Part


def speed_up(optimizer: Optimizer, master_weights: bool = True) -> None:
    """Give a freshly built Adam, AdamW, SGD or Adagrad the fastest step for its tensors.

    The optimizer keeps its class, its hooks and the layout of its state. Nothing is done if it is
    of another class (a subclass too), or if `fused` or `foreach` is set anywhere.

    Args:
        master_weights: Keep a float32 value and float32 moments behind half-precision weights.
            False also turns off the master weights of `FastLamb` and `FastMuon`.
    """
    offer_step(optimizer, params_of(optimizer.param_groups))
    if stepper := stepper_of(optimizer):
        stepper.master_weights = master_weights


def offer_step(optimizer: Optimizer, params: list[Tensor]) -> None:
    """Replace the step, unless the user has chosen one or no device of `params` has kernels."""
    groups = [optimizer.defaults, *optimizer.param_groups]
    is_chosen = any(g.get('fused') is not None or g.get('foreach') is not None for g in groups)
    has_kernels = any(param.device.type in routes.FUSED_DEVICES for param in params)
    if has_kernels and not is_chosen and 'step' not in vars(optimizer):
        replace_step(optimizer)


def replace_step(optimizer: Optimizer) -> None:
    """Put our step in place of torch's, if it can do all that torch's would."""
    groups = [optimizer.defaults, *optimizer.param_groups]
    is_special = any(g.get('differentiable') or g.get('capturable') for g in groups)
    if type(optimizer) in (Adagrad, Adam, AdamW, SGD) and not is_special:
        Controller.of(optimizer).add(Kernel(type(optimizer)))


def stepper_of(optimizer: Optimizer) -> Stepper | None:
    """Return what does the arithmetic of an optimizer's step, if that is ours."""
    controller = Controller.find(optimizer)
    part = controller.parts.get(Kernel.name) if controller else None
    found = part.stepper if isinstance(part, Kernel) else getattr(optimizer, 'stepper', None)
    return found if isinstance(found, Stepper) else None


class Kernel(Part):
    """Steps in place of one of torch's optimizers."""

    name = 'kernel'

    def __init__(self, cls: type) -> None:
        self.stepper = TorchStep(cls)

    def on_attach(self) -> None:
        self.controller.kernel = self.step
        # With `fused=True`, torch has told GradScaler to leave the gradients scaled.
        self._took_found_inf = vars(self.controller.optimizer).pop(TAKES_FOUND_INF, False)

    def on_detach(self) -> None:
        self.controller.kernel = None
        if self._took_found_inf:
            vars(self.controller.optimizer)[TAKES_FOUND_INF] = True

    @never_compiled
    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return Optimizer.profile_hook_step(self._step)(optimizer, *args, **kwargs)

    def _step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        loss = run_closure(closure)
        self.stepper(optimizer.param_groups, optimizer.state)
        return loss

    def before_save(self, saved: dict[str, Any]) -> None:
        unpool_counts(saved['state'])
