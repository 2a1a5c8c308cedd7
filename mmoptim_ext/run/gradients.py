"""What a checkpoint needs of the backward pass: unapplied gradients, and the order of DDP's sum."""

import itertools
from collections import ChainMap
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from mmengine.optim import OptimWrapper
from torch import Tensor

from ..compat.ddp import bucket_order, ddp_modules, teach_bucket_order
from ..compat.fsdp import is_sharded
from ..compat.runners import replaced
from ..compat.wrappers import max_iters, never_compiled, set_inner_count
from ..grouping.tensors import join, list_tensors
from ..strategies.whole_state import WholeState
from ..update.controller import Controller
from ..update.engines import engine_of
from ..update.guard import Guard
from . import ranks
from .handover import Handover, controllers
from .part import RunPart

#: If the gradients of all ranks together are larger, a checkpoint holds only their mean.
MOST_GRADIENT_BYTES = 256 * 2**20


def _window(controller: Controller) -> tuple[int, int, int]:
    """Return the wrapper's count at the start of its accumulation window, now, and at the end."""
    clock, wrapper = controller.clock, controller.wrapper
    count = getattr(wrapper, 'inner_count', clock.iteration)
    start = count - count % clock.accumulation
    last = max_iters(wrapper) if isinstance(wrapper, OptimWrapper) else clock.max_iters
    end = start + clock.accumulation
    return start, count, last if last and count <= last < end else end


def is_inside_window(controller: Controller) -> bool:
    """Have gradients been accumulated for an update that is still to come?"""
    start, count, end = _window(controller)
    return start < count < end


def can_save_gradients(controller: Controller) -> bool:
    """DeepSpeed and MMEngine's own FSDP strategy accumulate in tensors of their own."""
    if isinstance(whole_state := controller.parts.get(WholeState.name), WholeState):
        return whole_state.has_gradients
    is_stock = isinstance(controller.wrapper, OptimWrapper) and not engine_of(controller.wrapper)
    return is_stock and not any(map(is_sharded, controller.params()))


def _pieces(controller: Controller) -> Mapping[Tensor, Any]:
    whole_state = controller.parts.get(WholeState.name)
    return whole_state.pieces if isinstance(whole_state, WholeState) else {}


class Gradients(RunPart):
    """The gradients so far, where a checkpoint falls inside an accumulation window."""

    name = 'gradients'

    def __init__(self) -> None:
        self._means: dict[str, dict[str, Tensor]] = {}  # by wrapper; empty on all ranks but 0
        self._starts: dict[tuple[str, int], int] = {}  # of resumed windows, by wrapper and update

    def attach(self, stack: ExitStack) -> None:
        self._stack = stack

    def _unfinished(self) -> dict[str, Controller]:
        found = controllers(self.runner).items()
        return {name: c for name, c in found if is_inside_window(c) and can_save_gradients(c)}

    def _params(self, controller: Controller) -> dict[str, Tensor]:
        own = set(controller.params())
        return {t.name: t.param for t in list_tensors(self.runner.model) if t.param in own}

    def prepare_save(self) -> None:
        world_size, unfinished = self.runner.world_size, self._unfinished()
        trained = (p for c in unfinished.values() for p in c.params() if p.requires_grad)
        is_large = world_size * sum(p.nbytes for p in trained) > MOST_GRADIENT_BYTES
        if (world_size > 1 and is_large) or any(map(_pieces, unfinished.values())):
            self._means = {name: self._mean(c) for name, c in unfinished.items()}

    def _mean(self, controller: Controller) -> dict[str, Tensor]:
        """The update averages over ranks in any case. FSDP has already done so."""
        params, pieces, means = self._params(controller), _pieces(controller), {}
        is_used = ranks.start_greatest(*(p.grad is not None for p in params.values()))()
        for name, param in itertools.compress(params.items(), is_used):
            if param in pieces:
                mean = pieces[param].gather(param.grad, param.dtype)
            else:
                own = torch.zeros_like(param) if param.grad is None else param.grad.to_dense()
                mean = ranks.mean_to_main(own)
            if self.runner.rank == 0:
                means[name] = mean.to('cpu', param.dtype)
        return means

    def state_dict(self) -> dict[str, Any]:
        means, self._means = self._means, {}
        # The Runner takes a wrapper's count for the iteration, which does not hold for a GAN's.
        found = controllers(self.runner).items()
        windows: dict[str, dict[str, Any]] = {
            name: dict(count=_window(c)[1]) for name, c in found if c.clock.accumulation > 1
        }
        for name, controller in self._unfinished().items():
            start, count, end = _window(controller)
            start = self._starts.get((name, controller.clock.update), start)
            guard, gradients = controller.parts.get(Guard.name), means.get(name)
            if gradients is None:
                params = self._params(controller).items()
                gradients = {key: p.grad.cpu() for key, p in params if p.grad is not None}
            windows[name] = dict(
                count=count,
                done=count - start,
                size=end - start,
                gradients=gradients,
                is_mean=name in means,
                is_rounded=name in means and not _pieces(controller),
                guard=guard.window_state() if isinstance(guard, Guard) else None,
            )
        return windows

    def before_train(self) -> None:
        if (resume := self.run.resume) is None:
            return
        for name, controller in controllers(self.runner).items():
            window, can_restore = self.saved.get(name, {}), can_save_gradients(controller)
            if window and can_restore and not resume.is_renumbered:
                set_inner_count(controller.wrapper, window['count'])
            if 'gradients' in window and can_restore:
                if window.get('is_mean') or _pieces(controller):
                    window = window | dict(gradients=self._saved_mean(resume.record, name))
                # Format 3 has the accumulation in place of `done` and `size`.
                done = (
                    window['done'] if 'done' in window else window['count'] % window['accumulation']
                )
                size = self._resize_window(name, controller, done)
                self._restore(controller, window, window.get('size', size) / size)
                continue
            is_known = self.run.has_own_state and can_restore
            is_complete = is_known or self.run.part(Handover).was_finished
            is_inside = self.runner.iter % controller.clock.accumulation != 0
            if 'gradients' in window or (is_inside and not is_complete):
                resume.report.inexact('the gradients of its last accumulation window are lost')
            if isinstance(controller.wrapper, OptimWrapper):
                self._resize_window(name, controller, done=0)

    def _resize_window(self, name: str, controller: Controller, done: int) -> int:
        """Make the first update a mean of `done` saved iterations and the rest of its window.

        MMEngine divides by the length of a whole window, also where a run is extended inside one.
        Return the number of iterations in that update.
        """
        wrapper: Any = controller.wrapper
        (start, count, end), clock = _window(controller), controller.clock
        update, size, scale_loss = clock.update, max(1, done + end - count), wrapper.scale_loss

        @never_compiled
        def rescaled(loss: Tensor) -> Tensor:
            return scale_loss(loss) * ((end - start) / size if clock.update == update else 1)

        if count < end and size != end - start:
            self._starts[name, update] = count - done
            self._stack.enter_context(replaced(wrapper, 'scale_loss', rescaled))
        return size

    def _saved_mean(self, record: dict[str, Any], name: str) -> dict[str, Any]:
        windows = [state[self.name][name] for state in record['ranks']]
        if windows[0].get('is_mean'):
            return windows[0]['gradients']
        saved = [window['gradients'] for window in windows]  # by DDP, and FSDP resumes
        return {key: sum(g.get(key, 0) for g in saved) / len(saved) for key in ChainMap(*saved)}

    def _restore(self, controller: Controller, window: dict[str, Any], factor: float) -> None:
        pieces = _pieces(controller)
        for name, param in self._params(controller).items():
            saved = window['gradients'].get(name)
            if saved is not None and param in pieces:
                saved = pieces[param].cut(dict(grad=saved)).get('grad')
            if saved is not None and saved.is_sparse:
                param.grad = saved.to(param) * factor
            elif saved is not None:  # fused kernels need the weight's strides
                param.grad = torch.empty_like(param).copy_(saved).mul_(factor)
        if window['guard'] and isinstance(guard := controller.parts.get(Guard.name), Guard):
            guard.load_window_state(window['guard'])
        self.run.report.restored.append('the gradients of the unfinished accumulation window')
        if window.get('is_rounded', window.get('is_mean')):
            self.run.report.inexact(
                'the unfinished gradients were large, and were saved as their mean over ranks, '
                'so the next update is right only up to rounding'
            )


class Buckets(RunPart):
    """The order of DDP's gradients in its buckets, which decides how 3 or more ranks round a sum.

    DDP learns it from the first backward pass, so a resumed run would make that one in another.
    """

    name = 'buckets'

    def __init__(self) -> None:
        self._orders: dict[str, list[int]] = {}

    def _wrappers(self) -> dict[str, Any]:
        """The key is 'order' for the whole model, and 'order.NAME' for a part with its own DDP."""
        return {join('order', name): ddp for name, ddp in ddp_modules(self.runner.model).items()}

    def prepare_save(self) -> None:
        if self.runner.world_size > 2:
            for key, ddp in self._wrappers().items():
                self._orders[key] = self._orders.get(key) or bucket_order(ddp)

    def state_dict(self) -> dict[str, Any]:
        return {key: order for key, order in self._orders.items() if order}

    def before_train(self) -> None:
        for key, ddp in self._wrappers().items():
            if key in self.saved:
                teach_bucket_order(ddp, self.saved[key])
