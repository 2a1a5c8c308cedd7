"""Chooses the dtype of Muon's Newton-Schulz steps. Nothing is timed, so a run can be repeated."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

DTYPES = {name: getattr(torch, name) for name in ('float32', 'bfloat16', 'float16')}
# On a CPU, bfloat16 products have a higher fixed cost. They pay from about this value of
# (number of matrices) x (shorter side)^3: 16 matrices of side 64, or 2 of side 128.
_LEAST_BFLOAT16_WORK = 2**22


def preferred_dtype(device: torch.device) -> str:
    """Return the fastest that is known. On CUDA, float16 is as fast as bfloat16, and more exact.

    With AVX-512 BF16, AMD's CPUs multiply 3 to 4 times as fast as in float32, but Intel's slower.
    """
    if _has(device, 'float16'):
        return 'float16'
    is_amd = _cpu_features().get('cpu_name', '').startswith('AMD')
    return 'bfloat16' if is_amd and _has(device, 'bfloat16') else 'float32'


def choose_dtype(group: Mapping[str, Any], like: Tensor, is_batch: bool = False) -> torch.dtype:
    """Return the group's `ns_dtype`, or else its default if that suits matrices `like` these."""
    if group['ns_dtype']:
        return DTYPES[group['ns_dtype']]
    own, preferred = torch.promote_types(like.dtype, torch.float32), group['default_ns_dtype']
    if is_batch and like.is_cpu and len(like) * min(like.shape[1:]) ** 3 < _LEAST_BFLOAT16_WORK:
        return own
    return DTYPES[preferred] if own is torch.float32 and _has(like.device, preferred) else own


def _has(device: torch.device, dtype: str) -> bool:
    """Can the device multiply quickly in this half-precision dtype?"""
    if device.type == 'cuda':
        return torch.cuda.get_device_capability(device)[0] >= (7 if dtype == 'float16' else 8)
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    is_cpu_bfloat16 = device.type == 'cpu' and dtype == 'bfloat16'
    return bool(is_cpu_bfloat16 and has_onednn and _cpu_features().get('avx512_bf16'))


def _cpu_features() -> Mapping[str, Any]:
    """Older versions of torch cannot say."""
    return torch.cpu.get_capabilities() if hasattr(torch.cpu, 'get_capabilities') else {}
