"""Gives torch's own optimizers a fused step, for each tensor on which that is valid.

torch's `fused=True` applies to all tensors, and is silently wrong for some strides and dtypes. A
model may also change its device, dtype or memory format after its optimizer is built. So we choose
for each tensor at each step, and one that does not fit takes torch's unfused step.
"""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from ..compat.wrappers import never_compiled
from ..grouping.groups import params_of
from ..kernels.fused_step import CLASSES, FusedStep, kernel_works, unpool_counters, without_flags
from ..kernels.layouts import PLAIN_TYPES
from .closure import run_closure
from .controller import Controller
from .part import Part


def speed_up(optimizer: Optimizer) -> None:
    """Turn on fused kernels in a freshly built Adam, AdamW, SGD or Adagrad.

    The optimizer keeps its class, its hooks and the layout of its state. Nothing is done if it is
    of another class (a subclass too), if `fused` or `foreach` is set anywhere, or if no kernel
    works for its tensors. torch then chooses: `foreach` on a GPU, and on a CPU a plain loop, which
    `foreach` does not beat.
    """
    cls = type(optimizer)
    if cls not in CLASSES or 'step' in vars(optimizer):
        return
    if not all(map(_names_no_kernel, [optimizer.defaults, *optimizer.param_groups])):
        return
    params = params_of(optimizer.param_groups)
    kinds = {(p.device, p.dtype) for p in params if type(p) in PLAIN_TYPES}
    if any(kernel_works(cls, *kind) for kind in kinds):
        Controller.of(optimizer).add(FusedKernel())


class FusedKernel(Part):
    """Sets `fused=True` in the groups. Only our step makes that safe, so it is never saved."""

    name = 'kernel'

    def __init__(self) -> None:
        self.fused_step = FusedStep()

    def on_attach(self) -> None:
        self.controller.kernel = self.step
        self.controller.override_optimizer('__getstate__', self.copy_without_flags)
        self.on_start()

    def on_detach(self) -> None:
        self.controller.kernel = None
        vars(self.controller.optimizer).update(self.copy_without_flags())

    def on_start(self) -> None:
        # An optimizer that is built with `fused=True` unscales gradients in its kernel. We set the
        # flag later, so GradScaler still unscales them, which the unfused step needs.
        optimizer = self.controller.optimizer
        for group in filter(_names_no_kernel, [optimizer.defaults, *optimizer.param_groups]):
            group['fused'] = True

    @never_compiled
    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return Optimizer.profile_hook_step(self._step)(optimizer, *args, **kwargs)

    def _step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        loss = run_closure(closure)
        self.fused_step(optimizer)
        return loss

    def before_save(self, saved: dict[str, Any]) -> None:
        saved['param_groups'] = without_flags(saved['param_groups'])
        unpool_counters(saved['state'])

    def copy_without_flags(self) -> dict[str, Any]:
        optimizer = self.controller.optimizer
        defaults, *groups = without_flags([optimizer.defaults, *optimizer.param_groups])
        state = type(optimizer).__getstate__(optimizer)
        return state | {'defaults': defaults, 'param_groups': groups}


def _names_no_kernel(group: dict[str, Any]) -> bool:
    special = group.get('differentiable') or group.get('capturable')
    return group.get('fused') is None and group.get('foreach') is None and not special
