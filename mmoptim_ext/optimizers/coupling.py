"""Finds out by trial whether an optimizer's update of one tensor depends on the other tensors."""

import torch
from torch import Tensor

from .arguments import OptimizerSpec


def couples_tensors(spec: OptimizerSpec, device: torch.device) -> bool:
    """Say whether it keeps a statistic over all tensors, as Prodigy does for its step size."""
    try:
        first, again, other = (_train(spec, device, pull) for pull in (0.1, 0.1, 1000.0))
    except Exception:  # it needs other tensors than ours, so the trial says nothing
        return False
    return torch.equal(first, again) and not torch.equal(first, other)


def _train(spec: OptimizerSpec, device: torch.device, pull: float) -> Tensor:
    """Return one matrix after a few steps beside another, whose loss is weighted by `pull`."""
    ramp = torch.linspace(-0.01, 0.02, 12, dtype=torch.float32, device=device)
    watched, other = (ramp.view(rows, -1).clone().requires_grad_() for rows in (3, 4))

    @torch.enable_grad()
    def closure() -> Tensor:
        watched.grad = other.grad = None
        loss = (watched - 1).square().mean() + pull * (other - pull).square().mean()
        loss.backward()
        return loss

    with torch.random.fork_rng([device] if device.type == 'cuda' else []):
        optimizer = spec.build([{'params': [watched, other]}])
        getattr(optimizer, 'train', lambda: None)()
        for _ in range(8):
            closure()  # some optimizers ignore theirs
            optimizer.step(closure)
    return watched.detach()
