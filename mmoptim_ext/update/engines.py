"""Engines run the backward pass and the step themselves, on their own copies of the tensors."""

from mmengine.optim import BaseOptimWrapper

from ..compat.strategies import ColossalAIOptimWrapper, DeepSpeedOptimWrapper

#: MMEngine's wrappers for engines. Ours declares its engine in `engine_name`.
STOCK_WRAPPERS = {DeepSpeedOptimWrapper: 'DeepSpeed', ColossalAIOptimWrapper: 'ColossalAI'}


def engine_of(wrapper: BaseOptimWrapper | None) -> str | None:
    """Name the engine behind this wrapper, if there is one."""
    for cls, name in STOCK_WRAPPERS.items():
        if isinstance(wrapper, cls):
            return name
    return getattr(wrapper, 'engine_name', None)
