"""`FastEMAHook`: MMEngine's `EMAHook`, without the copy of the model."""

import copy
import functools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from mmengine.hooks import EMAHook
from mmengine.model import is_model_wrapper
from mmengine.registry import HOOKS
from mmengine.runner import FlexibleRunner, Runner
from torch import Tensor
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present
from torch.nn.parallel import DistributedDataParallel

from ..checkpoints.foresight import may_save
from ..checks import ConfigError, count, flag, number, some
from ..compat.fsdp import is_sharded
from ..grouping.groups import params_of
from ..logs import log, warn
from ..optimizers.zero import ZeroShardedOptimizer
from ..registry import register
from ..strategies.whole_state import OwnedPiece, WholeState
from ..update.controller import Controller
from ..update.engines import engine_of
from ..update.wrappers import named_wrappers
from .average import Averaging, Shadow, WeightAverage
from .checkpoint import live_weights
from .momentum import Momentum
from .stock import ema_hooks, keep_begun, refuse_several

_CHECKS: dict[str, Callable] = dict(
    momentum=number, interval=functools.partial(count, at_least=1), update_buffers=flag
)


def _pieces(runner: Runner, controller: Controller) -> Mapping[Tensor, Any]:
    """Return how the ranks split the averages of one optimizer's tensors."""
    optimizer, whole_state = controller.optimizer, controller.parts.get(WholeState.name)
    if engine := engine_of(controller.wrapper):
        raise ConfigError(
            f'FastEMAHook cannot work under {engine}, which trains its own copies of the weights. '
            'Use FSDP2Strategy, SafeFSDPStrategy, or DDP with ZeroShardedOptimizer.'
        )
    if isinstance(whole_state, WholeState):
        return whole_state.pieces
    if isinstance(optimizer, ZeroShardedOptimizer) and runner.world_size > 1:
        own = set(params_of(optimizer.local.param_groups))
        return {p: OwnedPiece(tuple(p.shape), p in own) for p in controller.params()}
    return {}


@register(HOOKS)
class FastEMAHook(EMAHook):
    """Averages the trained tensors in float32, once for each update that was really made.

    Args:
        ema_type: A registered averaged model, whose formula gives the momentum of each update.
        strict_load: Refuse to resume from a checkpoint that lacks the average of a tensor.
        begin_iter: The average follows the weights exactly until this iteration.
        begin_epoch: Or until this epoch.
        evaluate_on_ema: Validate and test the average.
        evaluate_on_origin: Also evaluate the live weights, and log the scores as `*_origin`.
        debias: Give the first weights no more than their own step's share, as Adam does for its
            moments. None: if they would be over 5% of the average at the end of the run.
        **kwargs: For `ema_type`: `momentum`, `interval`, `update_buffers`, `device` and its own.
    """

    def __init__(
        self,
        ema_type: Any = 'ExponentialMovingAverage',
        strict_load: bool = False,
        begin_iter: int = 0,
        begin_epoch: int = 0,
        evaluate_on_ema: bool = True,
        evaluate_on_origin: bool = False,
        debias: bool | None = None,
        **kwargs: Any,
    ) -> None:
        begin = count('begin_iter', begin_iter), count('begin_epoch', begin_epoch)
        if all(begin):
            raise ConfigError('FastEMAHook takes begin_iter or begin_epoch, not both.')
        for key in kwargs.keys() & _CHECKS:
            kwargs[key] = _CHECKS[key](key, kwargs[key])
        super().__init__(ema_type, flag('strict_load', strict_load), *begin, **kwargs)
        self.evaluate_on_ema = flag('evaluate_on_ema', evaluate_on_ema)
        self.evaluate_on_origin = flag('evaluate_on_origin', evaluate_on_origin)
        self.debias = None if debias is None else flag('debias', debias)
        self._bias = 0.0  # the share that debiasing takes from the first weights
        self.ema_model = WeightAverage(kwargs.get('device'), kwargs.get('update_buffers', False))
        self._parts: list[Averaging] = []
        self._loaded: dict[str, Any] = {}  # both sets of weights of a file, until training starts

    def before_run(self, runner: Runner) -> None:
        refuse_several(ema_hooks(runner))

    def _bind(self, runner: Runner, pieces: Mapping[Tensor, Any]) -> None:
        if self.ema_model.shadows:
            return
        is_gatherable = any(WholeState.name in part.controller.parts for part in self._parts)
        if not is_gatherable and any(map(is_sharded, runner.model.parameters())):
            raise ConfigError(
                'Under FSDP, FastEMAHook has both sets of weights only in training, with '
                'SafeFSDPStrategy or FSDP2Strategy. `mmoptim test --weights` tests either set.'
            )
        self.ema_model.bind(runner.model, pieces)

    def _find(self, runner: Runner, weights: Mapping[str, Any]) -> Iterator[tuple[str, Shadow]]:
        """Yield the keys of a `state_dict` that stand for our tensors."""
        shadows = {name: shadow for shadow in self.ema_model.shadows for name in shadow.names}
        if not any(map(is_sharded, runner.model.parameters())):
            # A model's own `state_dict` may rename tensors, as peft's does.
            by_memory = {_memory(shadow.local()): shadow for shadow in self.ema_model.shadows}
            model: Any = runner.model.module if is_model_wrapper(runner.model) else runner.model
            for key, value in model.state_dict().items():
                if torch.is_tensor(value) and value.numel() and _memory(value) in by_memory:
                    shadows[key] = by_memory[_memory(value)]
        for key, value in weights.items():
            if key in shadows and value.shape == shadows[key].shape:
                yield key, shadows[key]

    # Training

    def before_train(self, runner: Runner) -> None:
        controllers = [Controller.of(w) for w in named_wrappers(runner.optim_wrapper).values()]
        pieces = {p: piece for c in controllers for p, piece in _pieces(runner, c).items()}
        self._parts = [controller.add(Averaging(self.ema_model)) for controller in controllers]
        self._bind(runner, pieces)
        self._accumulation = min(controller.clock.accumulation for controller in controllers)
        self.momentum = Momentum(self.ema_cfg, math.ceil(runner.max_iters / self._accumulation))
        loaded, self._loaded = self._loaded, {}
        if runner.iter and loaded:
            self._resume(runner, loaded)
        elif runner.iter and not self.ema_model.steps:
            warn('The checkpoint has no average, so FastEMAHook starts one from its weights.')
        keep_begun(self)
        super().before_train(runner)

    def _is_debiased(self, runner: Runner) -> bool:
        if self.debias is not None:
            return self.debias
        steps = 1 + (runner.max_iters - runner.iter - 1) / self._accumulation
        if left := self.momentum.excess(steps):
            log(f'FastEMAHook debiases, or the first weights would end as {left:.0%} of the EMA.')
        return bool(left)

    def _move(self, runner: Runner) -> None:
        average, has_begun, momentum = self.ema_model, self._ema_started(runner), 1.0
        if has_begun and average.steps:
            momentum = self.momentum(average.steps)
            self._bias *= 1 - momentum
            momentum = momentum and momentum / (1 - self._bias)
        elif has_begun:
            self._bias = 1 - self.momentum.first if self._is_debiased(runner) else 0.0
        average.move(momentum, [part.controller.optimizer.state for part in self._parts])
        average.steps += has_begun

    def after_train_iter(self, runner: Runner, batch_idx: int, *args: Any, **kwargs: Any) -> None:
        if any(part.has_stepped for part in self._parts):
            self._move(runner)
        for part in self._parts:
            part.has_stepped = False
        if may_save(runner, 'after_train_iter'):
            self.ema_model.gather()

    def after_train_epoch(self, runner: Runner) -> None:
        if may_save(runner, 'after_train_epoch'):
            self.ema_model.gather()

    def after_train(self, runner: Runner) -> None:
        self.ema_model.gather()  # a script may save now

    # Validation and testing

    def _swap_in(self, runner: Runner, averaged: bool) -> None:
        """In training the model holds the live weights. For a test it has loaded the EMA."""
        average = self.ema_model
        if averaged and average.tracked:
            average.swap_in(runner.model, average.values(Shadow.whole_average))
        elif self._loaded and not averaged:
            self._bind(runner, {})
            live = self._loaded['live']
            average.swap_in(runner.model, ((s, live[key]) for key, s in self._find(runner, live)))

    def before_val_epoch(self, runner: Runner) -> None:
        self._swap_in(runner, self.evaluate_on_ema)

    before_test_epoch = before_val_epoch

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        self.ema_model.swap_out(runner.model)
        if metrics is not None:  # else a signal has interrupted the validation
            self._evaluate_origin(runner, runner.val_loop, 'val')
            if may_save(runner, 'after_val_epoch'):
                self.ema_model.gather()

    def after_test_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        self.ema_model.swap_out(runner.model)
        self._evaluate_origin(runner, runner.test_loop, 'test')

    def _evaluate_origin(self, runner: Runner, loop: Any, mode: str) -> None:
        if not (self.evaluate_on_ema and self.evaluate_on_origin):
            return
        self._swap_in(runner, averaged=False)
        for index, batch in enumerate(loop.dataloader):
            loop.run_iter(index, batch)
        for key, score in loop.evaluator.evaluate(len(loop.dataloader.dataset)).items():
            runner.message_hub.update_scalar(f'{mode}/{key}_origin', score)
        self.ema_model.swap_out(runner.model)

    # Checkpoints

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        average, weights = self.ema_model, checkpoint['state_dict']
        if isinstance(runner, FlexibleRunner) and isinstance(runner.model, DistributedDataParallel):
            consume_prefix_in_state_dict_if_present(weights, 'module.')
        live, found = copy.copy(weights), dict(self._find(runner, weights))
        live.update(
            {key: average.set_aside[s] for key, s in found.items() if s in average.set_aside}
        )
        is_split = average.gathered is None and any(shadow.piece for shadow in average.tracked)
        if is_split or any(live[key].shape != shadow.shape for key, shadow in found.items()):
            raise RuntimeError(
                'The average is split over the ranks. Before a save of your own, call '
                'Controller.of(runner.optim_wrapper).prepare_save() on every rank.'
            )
        gathered = average.gathered or {}
        values = dict(average.values(lambda shadow: gathered.get(shadow, shadow.average).cpu()))
        weights.update({key: values.get(shadow, live[key]) for key, shadow in found.items()})
        checkpoint.setdefault('meta', {})['ema_bias'] = self._bias
        checkpoint['ema_state_dict'] = OrderedDict(steps=torch.tensor(average.steps))
        checkpoint['ema_state_dict'].update({f'module.{key}': live[key] for key in live})

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        """The runner loads the EMA into the model. A resume then restores the live weights."""
        self.ema_model.forget()
        self._loaded = {}
        if live := live_weights(checkpoint):
            self._loaded = dict(
                live=live,
                averaged=dict(checkpoint['state_dict']),
                steps=int(checkpoint['ema_state_dict']['steps']),
                bias=checkpoint.get('meta', {}).get('ema_bias', 0.0),
            )

    def _resume(self, runner: Runner, loaded: Mapping[str, Any]) -> None:
        average, live, averaged = self.ema_model, loaded['live'], loaded['averaged']
        keys = {shadow: key for key, shadow in self._find(runner, live) if key in averaged}
        trained = (s for s in average.shadows if not s.is_buffer and s.source.requires_grad)
        missing = [shadow.names[0] for shadow in trained if shadow not in keys]
        if missing and self.strict_load:
            raise ConfigError(f'The checkpoint has no average of {some(missing)}.')
        # A weight that equals its average is tracked once it trains, so frozen ones cost nothing.
        moved = {shadow for shadow, key in keys.items() if not live[key].equal(averaged[key])}
        kept = [s for s in keys if (average.update_buffers if s.is_buffer else s in moved)]
        average.track((shadow, shadow.share(averaged[keys[shadow]])) for shadow in kept)
        for shadow, key in keys.items():
            if shadow in moved:
                shadow.local().copy_(shadow.share(live[key]))
        average.steps, self._bias = loaded['steps'], loaded['bias']


def _memory(tensor: Tensor) -> tuple:
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
