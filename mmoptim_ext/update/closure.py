"""The closure that an optimizer's `step` may be given."""

from collections.abc import Callable
from typing import Any

import torch


def run_closure(closure: Callable[[], Any] | None) -> Any:
    """Return its loss, or None. It makes the gradients, so it comes before the rest of a step."""
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()
