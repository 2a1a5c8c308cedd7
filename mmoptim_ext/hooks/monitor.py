"""Shows what the optimizer is doing to each layer."""

import math
from collections import defaultdict
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from torch import Tensor

from ..checks import count, some
from ..compat.fsdp import is_dtensor, is_sharded
from ..grouping.tensors import layer_of, list_tensors
from ..logs import log, warn
from ..registry import register
from ..update.controller import Controller
from ..update.part import Part
from ..update.wrappers import named_wrappers
from .ranges import LogLines, log_ranges

_Norms = dict[Tensor, tuple[float, float, float]]  # of each tensor's gradient, update and weights


def _norms(tensors: list[Any]) -> list[float]:
    """Return each tensor's norm, synchronizing only once. A DTensor gives the whole tensor's."""
    norms = []
    for tensor in tensors:
        tensor = tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach()
        norm = torch.linalg.vector_norm(tensor.float() if tensor.element_size() < 4 else tensor)
        norms.append(norm.full_tensor() if is_dtensor(norm) else norm)
    return torch.stack([n.float().to(norms[0].device) for n in norms]).tolist() if norms else []


class _Probe(Part):
    """Once armed, measures the next update."""

    name = 'monitor'
    is_armed = False
    result: _Norms | None = None

    def before_update(self) -> None:
        if self.is_armed:
            self.params = [param for param in self.controller.params() if param.grad is not None]
            scaler = getattr(self.controller.wrapper, 'loss_scaler', None)
            scale = scaler.get_scale() if scaler is not None else 1.0
            self.gradients = [norm / scale for norm in _norms([p.grad for p in self.params])]
            self.before = [param.detach().clone() for param in self.params]

    def after_update(self) -> None:
        if self.is_armed:
            weights = _norms(self.before)
            updates = _norms([old.sub_(p.detach()) for old, p in zip(self.before, self.params)])
            self.result = dict(zip(self.params, zip(self.gradients, updates, weights)))
            self.is_armed, self.before = False, []


@register(HOOKS)
class OptimMonitorHook(Hook):
    """Logs lr and decay ranges, and every `interval` iterations the norms of each layer.

    It touches no tensor between reports. For a report it briefly holds a copy of the weights.

    Args:
        interval: Iterations between two reports.
    """

    priority = 'LOW'  # after LoggerHook, so that a report can repeat its values

    def __init__(self, interval: int = 100) -> None:
        self.interval = count('interval', interval, at_least=1)
        self._names: dict[Tensor, str] = {}
        self._probes: list[_Probe] = []
        self._no_gradient: dict[Tensor, Any] = {}
        self._warned = False

    def before_train(self, runner: Runner) -> None:
        self._names = {tensor.param: tensor.name for tensor in list_tensors(runner.model)}
        wrappers = named_wrappers(runner.optim_wrapper).values()
        self._probes = [Controller.of(wrapper).add(_Probe()) for wrapper in wrappers]
        self._watch_gradients()

    def _watch_gradients(self) -> None:
        """Put a hook on each tensor that removes itself at the first gradient."""
        waiting = self._no_gradient

        def arrived(param: Tensor) -> None:
            if param in waiting:
                waiting.pop(param).remove()

        for param in (param for probe in self._probes for param in probe.controller.params()):
            # FSDP computes gradients on tensors of its own, which these hooks would never see.
            if param.requires_grad and param in self._names and not is_sharded(param):
                waiting[param] = param.register_post_accumulate_grad_hook(arrived)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        log_ranges(runner)
        if self.every_n_train_iters(runner, self.interval):
            for probe in self._probes:
                probe.is_armed = True

    def after_train_iter(self, runner: Runner, batch_idx: int, *args: Any, **kwargs: Any) -> None:
        for probe in self._probes:
            if probe.result is not None:
                self._report(runner, batch_idx, probe.result)
                probe.result = None

    def after_train(self, runner: Runner) -> None:
        for probe in self._probes:
            probe.controller.remove(probe)
        self._warn_of_unused(runner.iter)
        while self._no_gradient:
            self._no_gradient.popitem()[1].remove()

    def _warn_of_unused(self, iteration: int) -> None:
        if self._no_gradient and not self._warned:
            self._warned = True
            warn(
                f'Up to iteration {iteration}, these trainable tensors never got a gradient: '
                f'{some((self._names[param] for param in self._no_gradient), 10)}.'
            )

    def _report(self, runner: Runner, batch_idx: int, norms: _Norms) -> None:
        step = runner.iter + 1
        in_order = {name: norms[param] for param, name in self._names.items() if param in norms}
        broken = [name for name, (gradient, *_) in in_order.items() if not math.isfinite(gradient)]
        if broken:
            warn(
                f'At iteration {step} the gradient of {broken[0]} is not finite (the first of '
                f'{len(broken)}).'
            )
        self._warn_of_unused(step)
        by_layer = defaultdict(list)
        for name, triple in in_order.items():
            by_layer[layer_of(name)].append(triple)
        scalars, rows = {}, []
        for layer, triples in by_layer.items():
            gradient, update, weight = (math.hypot(*column) for column in zip(*triples))
            ratio = update / weight if weight else 0.0
            scalars.update({f'grad_norm/{layer}': gradient, f'update_ratio/{layer}': ratio})
            rows.append(f'{gradient:>11.3e} {ratio:>13.3e}  {layer}')
        if rows:
            # OpenMMLab's analyze_logs.py takes any row without the usual values for a validation.
            lines = LogLines.of(runner)
            if lines.latest.get('iter') != step:  # asking again would reset the peak of memory
                lines(runner, batch_idx, 'train')
            runner.visualizer.add_scalars(scalars | lines.latest, step=step)
            header = f'{"grad_norm":>11} {"update_ratio":>13}  layer'
            log('\n'.join([f'Layers at iteration {step}:', header, *rows]))
