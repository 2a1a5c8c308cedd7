"""Chooses the dtype of Muon's Newton-Schulz steps. Nothing is timed, so a run can be repeated."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

# On a CPU, bfloat16 products have a higher fixed cost. They pay from about this value of
# (number of matrices) x (shorter side)^3: 16 matrices of side 64, or 2 of side 128.
_LEAST_BFLOAT16_WORK = 2**22


def preferred_dtype(device: torch.device) -> str:
    """Return 'bfloat16' where it is known to be faster, and else 'float32'.

    With AVX-512 BF16, AMD's CPUs multiply 3 to 4 times as fast as in float32, but Intel's slower.
    """
    is_fast = device.type == 'cuda' or _cpu_features().get('cpu_name', '').startswith('AMD')
    return 'bfloat16' if is_fast and _has_bfloat16(device) else 'float32'


def batch_dtype(matrices: Tensor, preferred: str) -> torch.dtype:
    """Return bfloat16 if it is preferred and suits this batch, and else the batch's own dtype."""
    if preferred != 'bfloat16' or matrices.dtype is torch.float64:
        return matrices.dtype
    if matrices.is_cpu and len(matrices) * min(matrices.shape[1:]) ** 3 < _LEAST_BFLOAT16_WORK:
        return matrices.dtype
    return torch.bfloat16 if _has_bfloat16(matrices.device) else matrices.dtype


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == 'cuda':
        return torch.cuda.get_device_capability(device) >= (8, 0)
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(device.type == 'cpu' and has_onednn and _cpu_features().get('avx512_bf16'))


def _cpu_features() -> Mapping[str, Any]:
    """Older versions of torch cannot say."""
    return torch.cpu.get_capabilities() if hasattr(torch.cpu, 'get_capabilities') else {}
