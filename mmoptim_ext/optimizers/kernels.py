"""Choose the fastest valid kernel for torch's own optimizers."""

from torch.optim import Optimizer

__all__ = ['speed_up']


def speed_up(optimizer: Optimizer) -> None:
    """Leave the choice of kernel to torch."""
