"""The state of this process's random generators."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from mmengine.device import get_device


def capture(device: bool = True) -> dict[str, Any]:
    """Return the state as plain data."""
    name, keys, *rest = np.random.get_state()
    state = dict(
        python=random.getstate(),
        numpy=(name, np.asarray(keys).tolist(), *rest),
        torch=torch.get_rng_state().numpy().tobytes(),
    )
    if device and hasattr(module := getattr(torch, get_device(), None), 'get_rng_state'):
        state[get_device()] = module.get_rng_state()  # type: ignore[union-attr]
    return state


def restore(state: dict[str, Any]) -> None:
    random.setstate(state['python'])
    np.random.set_state(state['numpy'])
    saved = state['torch']  # a tensor in format 1
    is_bytes = isinstance(saved, bytes)
    torch.set_rng_state(
        torch.frombuffer(bytearray(saved), dtype=torch.uint8) if is_bytes else saved.cpu()
    )
    if get_device() in state:
        getattr(torch, get_device()).set_rng_state(state[get_device()].cpu())


def reseed(offset: int) -> None:
    """Start new sequences that depend on the present state and on `offset`."""
    random.seed(random.getrandbits(31) + offset)
    np.random.seed(np.random.randint(2**31) + offset)
    torch.manual_seed(int(torch.randint(2**31, (), device='cpu')) + offset)


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    state = capture()
    try:
        yield
    finally:
        restore(state)
