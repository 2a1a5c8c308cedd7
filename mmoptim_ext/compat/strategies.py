"""MMEngine's strategies, which lie in a private package. Read in 0.10.6 to 0.11.

Subclasses override `_wrap_model`, which `prepare` calls between building the model and building
its optimizer.
"""
# ruff: noqa: F401

from mmengine import _strategy
from mmengine._strategy import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from mmengine._strategy.colossalai import ColossalAIOptimWrapper
from mmengine._strategy.deepspeed import DeepSpeedOptimWrapper, MMDeepSpeedEngineWrapper
from mmengine.runner.checkpoint import _load_checkpoint_to_model as load_into_model

#: MMEngine leaves it out where torch is built without `torch.distributed`.
FSDPStrategy = getattr(_strategy, 'FSDPStrategy', DDPStrategy)
