"""What each rank holds for itself, and MMEngine does not save."""

from collections.abc import Iterator
from typing import Any

from mmengine.hooks import EMAHook
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner
from torch import Tensor

from ..compat.ddp import bucket_order, teach_bucket_order
from ..compat.fsdp import is_sharded
from ..compat.wrappers import set_inner_count
from ..grouping.tensors import list_tensors, unwrap
from ..logs import log
from ..runtime.controller import Controller
from ..runtime.engines import engine_of
from ..runtime.guard import Guard
from .handover import controllers
from .run import RunPart


def is_inside_window(controller: Controller) -> bool:
    """Have gradients been accumulated for an update that is still to come?"""
    clock = controller.clock
    done = getattr(controller.wrapper, 'inner_count', clock.iteration)
    return done % clock.accumulation != 0 and done != clock.max_iters


def can_save_gradients(controller: Controller) -> bool:
    """FSDP and DeepSpeed accumulate in tensors of their own."""
    is_plain = isinstance(controller.wrapper, OptimWrapper) and not engine_of(controller.wrapper)
    return is_plain and not any(map(is_sharded, controller.params()))


class Gradients(RunPart):
    """The gradients so far, where a checkpoint falls inside an accumulation window."""

    name = 'gradients'

    def _params(self) -> dict[str, Tensor]:
        return {tensor.name: tensor.param for tensor in list_tensors(self.runner.model)}

    def state_dict(self) -> dict[str, Any]:
        windows = {}
        for name, controller in controllers(self.runner).items():
            if is_inside_window(controller) and can_save_gradients(controller):
                own = {param for param in controller.params() if param.grad is not None}
                guard = controller.parts.get('guard')
                windows[name] = dict(
                    count=controller.wrapper.inner_count,  # type: ignore[union-attr]
                    accumulation=controller.clock.accumulation,
                    gradients={n: p.grad.cpu() for n, p in self._params().items() if p in own},  # type: ignore[union-attr]
                    guard=guard.window_state() if isinstance(guard, Guard) else None,
                )
        return windows

    def before_train(self, runner: Runner) -> None:
        for name, controller in controllers(runner).items() if self.run.loaded else ():
            window, accumulation = self.saved.get(name), controller.clock.accumulation
            if (
                window
                and window['accumulation'] == accumulation
                and not self.run.handover.is_refitted
            ):
                self._restore(controller, window)
            elif window or (runner.iter % accumulation and runner.iter < runner.max_iters):
                self.run.inexact('the gradients of its last accumulation window are lost')
        self.saved.clear()

    def _restore(self, controller: Controller, window: dict[str, Any]) -> None:
        set_inner_count(controller.wrapper, window['count'])  # an OptimWrapperDict does not
        own = set(controller.params())
        for name, param in self._params().items():
            if param in own and name in window['gradients']:
                param.grad = window['gradients'][name].to(param)
        if window['guard'] and isinstance(guard := controller.parts.get('guard'), Guard):
            guard.load_window_state(window['guard'])
        log('The gradients of the unfinished accumulation window are restored.')


class Buckets(RunPart):
    """The order of DDP's gradients in its buckets, which decides how 3 or more ranks round a sum.

    DDP learns it from the first backward pass, so a resumed run would make that one in another.
    """

    name = 'buckets'
    order: list[int] | None = None

    def state_dict(self) -> dict[str, Any]:
        if self.order is None and self.runner.world_size > 2:
            self.order = bucket_order(self.runner.model)
        return dict(order=self.order) if self.order else {}

    def before_train(self, runner: Runner) -> None:
        if self.saved:
            teach_bucket_order(runner.model, self.saved['order'])


class Buffers(RunPart):
    """BatchNorm's statistics and the like on all ranks but the first, whose are in the weights."""

    name = 'buffers'

    def _buffers(self) -> Iterator[tuple[str, Tensor]]:
        averages = [hook.ema_model for hook in self.runner.hooks if isinstance(hook, EMAHook)]
        for index, model in enumerate([unwrap(self.runner.model), *averages]):
            yield from model.named_buffers(prefix=str(index))

    def state_dict(self) -> dict[str, Any]:
        if not self.runner.rank:
            return {}
        # Masks and tables of indices are the same everywhere, and can be large.
        own = ((name, b) for name, b in self._buffers() if b.ndim <= 1 and not is_sharded(b))
        return {name: buffer.detach().cpu() for name, buffer in own}

    def before_train(self, runner: Runner) -> None:
        for name, buffer in self._buffers() if self.saved else ():
            if name in self.saved and self.saved[name].shape == buffer.shape:
                buffer.detach().copy_(self.saved[name])
