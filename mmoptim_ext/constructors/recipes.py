"""The published recipes. Each is the base class with a few default rules."""

from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS

from ..checks import ConfigError
from ..grouping.effects import Rule
from ..grouping.paramwise import Paramwise
from ..grouping.rules.layer_decay import LayerDecayRule
from ..grouping.rules.no_decay import FlatOrBias, GainOrBias, ModelDeclared, NameContains
from ..registry import register
from .base import GroupedOptimWrapperConstructor


@register(OPTIM_WRAPPER_CONSTRUCTORS)
class MAROptimWrapperConstructor(GroupedOptimWrapperConstructor):
    """MAR and Harmon: no decay for flat tensors, biases and the diffusion head.

    Args:
        optim_wrapper_cfg, paramwise_cfg: As for `GroupedOptimWrapperConstructor`.
    """

    default_weight_decay = 0.0

    def default_rules(self) -> list[Rule]:
        return [FlatOrBias(), NameContains('diffloss')]


@register(OPTIM_WRAPPER_CONSTRUCTORS)
class LayerDecayOptimWrapperConstructor(GroupedOptimWrapperConstructor):
    """Layer-wise lr decay, with the standard no-decay split. It needs a rate.

    Args:
        optim_wrapper_cfg, paramwise_cfg: As for `GroupedOptimWrapperConstructor`.
    """

    def default_rules(self) -> list[Rule]:
        return [FlatOrBias(), ModelDeclared()]

    def _check_paramwise(self, paramwise: Paramwise) -> None:
        if not any(isinstance(rule, LayerDecayRule) for rule in paramwise.rules):
            raise ConfigError(
                f'{type(self).__name__} needs a rate, as in '
                'paramwise_cfg=dict(layer_decay_rate=0.75).'
            )


@register(OPTIM_WRAPPER_CONSTRUCTORS)
class DCNOptimWrapperConstructor(GroupedOptimWrapperConstructor):
    """InternImage: a tenth of the lr for deformable offsets, and the standard no-decay split.

    Args:
        optim_wrapper_cfg, paramwise_cfg: As for `GroupedOptimWrapperConstructor`.
    """

    paramwise_defaults = {'dcn_lr_mult': 0.1}

    def default_rules(self) -> list[Rule]:
        return [FlatOrBias(), ModelDeclared()]


@register(OPTIM_WRAPPER_CONSTRUCTORS)
class CLIPOptimWrapperConstructor(GroupedOptimWrapperConstructor):
    """CLIP: no decay for gains, biases and `logit_scale`.

    Args:
        optim_wrapper_cfg, paramwise_cfg: As for `GroupedOptimWrapperConstructor`.
    """

    def default_rules(self) -> list[Rule]:
        return [FlatOrBias(), GainOrBias()]
