"""torch's reentrant activation checkpointing. Read in torch 2.1 and 2.13."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction, checkpoint


def _apply(cls: Any, function: Callable, preserve_rng_state: bool, *args: Any) -> Any:
    needs_grad = any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args)
    if needs_grad or not torch.is_grad_enabled() or cls is not CheckpointFunction:
        return super(CheckpointFunction, cls).apply(function, preserve_rng_state, *args)
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)


def train_behind_frozen_layers() -> None:
    """Use the non-reentrant form wherever the reentrant one would silently drop all gradients.

    That happens when no input requires a gradient. The change lasts for the process, since a plain
    loop does not tell us when its forward pass runs. A hook that makes a frozen module's output
    require a gradient would be local, but an in-place ReLU after that module would raise.
    """
    CheckpointFunction.apply = classmethod(_apply)  # type: ignore[method-assign, assignment]
