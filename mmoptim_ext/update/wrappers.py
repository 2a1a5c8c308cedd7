"""Views that MMEngine's wrappers and runners lack."""

from mmengine.optim import BaseOptimWrapper, OptimWrapperDict
from mmengine.runner import IterBasedTrainLoop, Runner
from torch.optim import Optimizer


def named_wrappers(wrapper: BaseOptimWrapper) -> dict[str, BaseOptimWrapper]:
    """Return the members of an OptimWrapperDict, or a lone wrapper under the name ''."""
    return dict(wrapper.items()) if isinstance(wrapper, OptimWrapperDict) else {'': wrapper}


def real_groups(optimizer: Optimizer | BaseOptimWrapper) -> list[dict]:
    """Return the groups of an optimizer or a wrapper, less the wrapper's base-lr group."""
    if isinstance(optimizer, BaseOptimWrapper):
        optimizer = optimizer.optimizer
    return optimizer.param_groups


def has_epochs(runner: Runner) -> bool:
    """Does the runner train by epochs? The iteration loop counts its whole run as one epoch."""
    return not isinstance(runner.train_loop, IterBasedTrainLoop)
