"""DeepSpeed's ZeRO, behind an optimizer and a wrapper that look as they do under DDP."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from mmengine.dist import is_main_process
from mmengine.optim import BaseOptimWrapper, OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS, STRATEGIES
from torch import Tensor, nn

from ..checks import ConfigError
from ..compat.modules import count_writes
from ..compat.strategies import (
    DeepSpeedOptimWrapper,
    DeepSpeedStrategy,
    MMDeepSpeedEngineWrapper,
    load_into_model,
)
from ..grouping.tensors import leaf_of, list_tensors
from ..optimizers.arguments import OptimizerSpec
from ..optimizers.traits import require_elementwise
from ..registry import lookup, register
from ..update.controller import Controller
from .base import ShardingStrategy
from .deepspeed_step import DeepSpeedEngineOptimWrapper, EngineStep


@register(STRATEGIES)
class SafeDeepSpeedStrategy(ShardingStrategy, DeepSpeedStrategy):
    """MMEngine's `DeepSpeedStrategy`, with exact resuming. Our commands use it in its place.

    Args:
        **kwargs: As for `DeepSpeedStrategy`. `clip_grad` and `accumulative_counts` in
            `optim_wrapper` may stand for `gradient_clipping` and `gradient_accumulation_steps`.
    """

    alternative = "'mmengine.DeepSpeedStrategy', which does not resume exactly"
    model: Any
    _step: EngineStep | None = None  # a test has none

    def _obstacle(self, model: nn.Module, optim_wrapper: Mapping[str, Any]) -> str | None:
        from deepspeed.moe.utils import has_moe_layers

        zero = self.config.get('zero_optimization', {})
        offloads = [zero.get('offload_optimizer') or {}, zero.get('offload_param') or {}]
        accumulates_in = self.config.get('data_types', {}).get('grad_accum_dtype')
        wrapper = lookup(OPTIM_WRAPPERS, optim_wrapper.get('type', 'OptimWrapper'))
        if not zero.get('stage'):
            return 'without ZeRO nothing is sharded'
        if any(offload.get('device') == 'nvme' for offload in offloads):
            return 'state on NVMe cannot be gathered'
        if has_moe_layers(model)[0] or zero.get('mics_shard_size', 0) > 0:
            return 'MoE layers and MiCS shard over only some of the ranks'
        if zero['stage'] == 1 and self.config.get('bf16', {}).get('enabled') and accumulates_in:
            return 'with bf16 and grad_accum_dtype, stage 1 has an optimizer of another kind'
        if DeepSpeedOptimWrapper in wrapper.__mro__[1:]:
            return f'{wrapper.__name__} drives the engine itself'
        return super()._obstacle(model, optim_wrapper)

    def _wrap_model(self, model: nn.Module) -> nn.Module:
        return self.convert_model(model)  # the engine is started once there is an optimizer

    def build_optim_wrapper(self, optim_wrapper: dict, model: nn.Module) -> BaseOptimWrapper:
        kind = lookup(OPTIM_WRAPPERS, optim_wrapper.get('type', 'OptimWrapper'))
        if 'optimizer' not in optim_wrapper or kind not in (OptimWrapper, DeepSpeedOptimWrapper):
            raise ConfigError(
                'DeepSpeed takes one optimizer, in an OptimWrapper or a DeepSpeedOptimWrapper. '
                'For mixed precision, give the strategy bf16=dict(enabled=True).'
            )
        cfg = {**optim_wrapper, 'type': DeepSpeedEngineOptimWrapper}
        given: dict[str, Any] = {}  # the strategy's settings, under the wrapper's names
        if limit := self.config.get('gradient_clipping'):
            given['clip_grad'] = dict(max_norm=limit)
        if (steps := self.config.get('gradient_accumulation_steps') or 1) != 1:
            given['accumulative_counts'] = steps
        for key, value in given.items():
            if cfg.setdefault(key, value) != value:
                raise ConfigError(
                    f'optim_wrapper.{key} is {cfg[key]}, and the strategy has {value}.'
                )
        if cfg.get('skip_bad_updates') is not False and not cfg.get('clip_grad'):
            cfg['clip_grad'] = dict(max_norm=math.inf)  # this takes the norm, and clips nothing
        wrapper = super().build_optim_wrapper(cfg, model)
        require_elementwise(wrapper.optimizer, cfg['optimizer'], 'DeepSpeed')
        self._add_clipping(wrapper, model).clip_across_ranks(wrapper.gradient_norm)
        self._step = EngineStep(OptimizerSpec(cfg['optimizer']))
        Controller.of(wrapper).add(self._step)
        return wrapper

    def _start_engine(self) -> None:
        import deepspeed

        config = {**self.config, 'zero_allow_untested_optimizer': True}
        config.pop('train_batch_size', None)
        batch = self.dispatch_kwargs.get('train_micro_batch_size_per_gpu', 1)
        config['train_micro_batch_size_per_gpu'] = batch
        if self._step is not None:
            config |= self.optim_wrapper.engine_config()
        elif config['zero_optimization']['stage'] < 3:  # a test has nothing for these to shard
            del config['zero_optimization']
        optimizer = None if self._step is None else self._step.flat_optimizer
        engine, *_ = deepspeed.initialize(model=self.model, optimizer=optimizer, config=config)
        self.model = MMDeepSpeedEngineWrapper(model=engine, inputs_to_half=self._inputs_to_half)
        if self._step is not None:
            self._step.connect(engine)

    @contextlib.contextmanager
    def _whole_weights(self, keep: bool) -> Iterator[dict[Tensor, Tensor]]:
        """Gather the weights, in float32 if trained. With `keep`, swap CPU copies of them in."""
        from deepspeed.runtime.zero import GatheredParameters

        self.model.empty_partition_cache()
        tensors = list_tensors(self.model.module)
        wholes: dict[Tensor, Tensor] = {}
        for param in (tensor.param for tensor in tensors):
            if self._step is not None and param in self._step.pieces:
                master = self._step.master(param)
                whole = self._step.pieces[param].gather(master, master.dtype)
            else:
                with GatheredParameters(param):
                    whole = param.detach().clone()
            wholes[param] = nn.Parameter(whole.cpu(), param.requires_grad) if keep else param
        places = [
            (owner[-1], leaf_of(name), tensor.param)
            for tensor in tensors
            for name, owner in zip(tensor.names, tensor.owners)
        ]
        try:
            for module, name, param in places:
                setattr(module, name, wholes[param])
            yield wholes
        finally:
            for module, name, param in places:
                setattr(module, name, param)

    def model_state_dict(self) -> dict:
        with self._whole_weights(keep=is_main_process()):
            weights = self.model.module.state_dict()
            for name, param in self.model.module.named_parameters(remove_duplicate=False):
                if self.exclude_frozen_parameters and not param.requires_grad:
                    weights.pop(name, None)
            return weights

    @torch.no_grad()
    def load_model_state_dict(self, state_dict: dict, **kwargs: Any) -> None:
        from deepspeed.runtime.zero import GatheredParameters

        with self._whole_weights(keep=True) as wholes:
            writes = {param: count_writes(whole) for param, whole in wholes.items()}
            load_into_model(self.model.module, state_dict, **kwargs)
        for param, whole in wholes.items():
            if count_writes(whole) == writes[param]:
                continue  # the file lacks it, which a resume must be able to see
            with GatheredParameters(param, modifier_rank=0):
                param.copy_(whole)
            if self._step is not None and param in self._step.pieces:
                self._step.master(param).copy_(whole.flatten()[self._step.pieces[param].span])

    def load_checkpoint(self, filename: str, **kwargs: Any) -> dict:
        if os.path.isdir(filename):
            return DeepSpeedStrategy.load_checkpoint(self, filename, **kwargs)
        return super().load_checkpoint(filename, **kwargs)

    def resume(self, filename: str, *, callback: Any = None, **kwargs: Any) -> dict:
        """Also read the folders of `DeepSpeedStrategy`, given the same groups and ranks."""
        if self._step is None or not os.path.isdir(filename):
            return super().resume(filename, callback=callback, **kwargs)
        _, checkpoint = self.model.load_checkpoint(
            *os.path.split(os.path.normpath(filename)),
            load_module_strict=not self.exclude_frozen_parameters,
        )
        groups = self._step.saved_groups()
        checkpoint['optimizer'] = checkpoint['optim_wrapper'] | dict(state={}, param_groups=groups)
        if callback is not None:
            with self._whole_weights(keep=True):  # hooks expect the weights in a checkpoint
                checkpoint['state_dict'] = self.model.module.state_dict()
            callback(checkpoint)
            del checkpoint['state_dict']
        self.load_optim_state_dict(checkpoint.pop('optimizer'))
        if hasattr(self, 'param_schedulers'):
            self.load_scheduler_state_dict(checkpoint['param_schedulers'])
        iterations = checkpoint['meta']['iter'], self.dispatch_kwargs['max_iters']
        self.optim_wrapper.initialize_count_status(self.model.module, *iterations)
        return checkpoint
