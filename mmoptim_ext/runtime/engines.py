"""What cannot work where an engine hands the optimizer pieces of the tensors."""

import re
from collections.abc import Collection

from mmengine.optim import BaseOptimWrapper
from torch.optim import Optimizer

from ..checks import ConfigError
from .part import Part

# These use a tensor's shape or norm, or one statistic of all tensors.
_NOT_ELEMENTWISE = re.compile(
    'lamb|lars|muon|adafactor|shampoo|soap|kron|novograd|adamp$|sgdp$|prodigy|dadapt|lbfgs'
    '|zerosharded|zeroredundancy',
    re.IGNORECASE,
)


def engine_of(wrapper: BaseOptimWrapper | None) -> str | None:
    """Name the engine that runs the backward pass and the step for this wrapper, if one does."""
    return next((e for e in ('DeepSpeed', 'ColossalAI') if e in type(wrapper).__name__), None)


def require_elementwise(optimizer: Optimizer, engine: str, but: Collection[str] = ()) -> None:
    name = type(optimizer).__name__
    if name not in but and _NOT_ELEMENTWISE.search(name):
        raise ConfigError(
            f'{name} needs whole tensors, but {engine} hands the optimizer pieces of them. Use '
            'DDP, or an optimizer such as AdamW. FastLamb and FastMuon work under FSDP2Strategy.'
        )


class StockEngine(Part):
    """For MMEngine's own DeepSpeed and ColossalAI wrappers, whose engines replace the tensors."""

    WRAPPERS = ('DeepSpeedOptimWrapper', 'ColossalAIOptimWrapper')

    def on_attach(self) -> None:
        for group in self.controller.optimizer.param_groups:
            group.pop('param_names', None)  # partial offload adds these groups to nameless ones
        self.had_matrices = any(param.ndim > 1 for param in self.controller.params())

    def on_start(self) -> None:
        if self.had_matrices and all(param.ndim < 2 for param in self.controller.params()):
            require_elementwise(self.controller.optimizer, str(engine_of(self.controller.wrapper)))
