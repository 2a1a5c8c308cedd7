"""The published recipes. Each is the base class with a few default rules."""

import dataclasses

from mmengine.dist import get_world_size
from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS
from torch import nn

from ..checks import ConfigError, count
from ..grouping.effects import Rule
from ..grouping.plan import Plan
from ..grouping.rules.no_decay import FlatOrBias, GainOrBias, ModelDeclared, NameContains
from ..grouping.rules.yolo import WeightsOnly, biases_third
from ..registry import register
from .base import GroupedOptimWrapperConstructor


@register(OPTIM_WRAPPER_CONSTRUCTORS)
class MAROptimWrapperConstructor(GroupedOptimWrapperConstructor):
    """The recipe of MAR and Harmon: no decay for flat tensors, biases and `diffloss`.

    An optimizer config without `weight_decay` gets none.

    Args:
        optim_wrapper_cfg, paramwise_cfg: As for `GroupedOptimWrapperConstructor`.
    """

    default_weight_decay = 0.0

    def default_rules(self) -> list[Rule]:
        return [FlatOrBias(), NameContains('diffloss')]


@register(OPTIM_WRAPPER_CONSTRUCTORS)
class LayerDecayOptimWrapperConstructor(GroupedOptimWrapperConstructor):
    """Layer-wise lr decay: each layer has `layer_decay_rate` times the lr of the one above.

    Flat tensors, biases and what the model lists in `no_weight_decay()` get no weight decay.

    Args:
        optim_wrapper_cfg, paramwise_cfg: As for `GroupedOptimWrapperConstructor`.
    """

    def default_rules(self) -> list[Rule]:
        return [FlatOrBias(), ModelDeclared()]

    def _validate_cfg(self) -> None:
        super()._validate_cfg()
        if not self._has_layer_decay:
            raise ConfigError(
                f'{type(self).__name__} needs a rate, as in '
                'paramwise_cfg=dict(layer_decay_rate=0.75).'
            )


@register(OPTIM_WRAPPER_CONSTRUCTORS)
class DCNOptimWrapperConstructor(GroupedOptimWrapperConstructor):
    """The recipe of InternImage: deformable offsets get a tenth of the lr (`dcn_lr_mult`).

    Flat tensors, biases and what the model lists in `no_weight_decay()` get no weight decay.

    Args:
        optim_wrapper_cfg, paramwise_cfg: As for `GroupedOptimWrapperConstructor`.
    """

    paramwise_defaults = {'dcn_lr_mult': 0.1}

    def default_rules(self) -> list[Rule]:
        return [FlatOrBias(), ModelDeclared()]


@register(OPTIM_WRAPPER_CONSTRUCTORS)
class CLIPOptimWrapperConstructor(GroupedOptimWrapperConstructor):
    """The recipe of CLIP: no decay for flat tensors, norms, biases and `logit_scale`.

    Args:
        optim_wrapper_cfg, paramwise_cfg: As for `GroupedOptimWrapperConstructor`.
    """

    def default_rules(self) -> list[Rule]:
        return [FlatOrBias(), GainOrBias()]


@register(OPTIM_WRAPPER_CONSTRUCTORS)
class YOLOOptimWrapperConstructor(GroupedOptimWrapperConstructor):
    """The recipe of YOLOv5 and v7: only weights decay, and group 2 holds the biases to warm up.

    Args:
        optim_wrapper_cfg: `batch_size_per_gpu` in its `optimizer` scales the decay to the batch.
        paramwise_cfg: Also takes `base_total_batch_size` (64), the batch that the decay is for.
    """

    default_weight_decay = 0.0

    def _validate_cfg(self) -> None:
        self.paramwise_cfg = dict(self.paramwise_cfg)
        base = self.paramwise_cfg.pop('base_total_batch_size', None)
        base = count('base_total_batch_size', 64 if base is None else base, at_least=1)
        per_gpu = None
        if isinstance(self.optimizer_cfg, dict):  # the base class refuses anything else
            per_gpu = self.optimizer_cfg.pop('batch_size_per_gpu', None)
        super()._validate_cfg()
        if per_gpu is not None and self.base_wd:
            batch = count('batch_size_per_gpu', per_gpu, at_least=1) * get_world_size()
            batches_in_base = max(1, round(base / batch))
            self.base_wd *= batch * batches_in_base / base

    def default_rules(self) -> list[Rule]:
        return [WeightsOnly()]

    def plan(self, model: nn.Module) -> Plan:
        return dataclasses.replace(super().plan(model), arrange=biases_third)
