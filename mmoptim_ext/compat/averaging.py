"""What the EMA needs of private names. Read in torch 2.1 and 2.13, and mmengine 0.10.7."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm


def around_swaps(hook: Any, decorate: Callable) -> None:
    """Decorate the method in which an `EMAHook` exchanges the model's weights with its own."""
    hook._swap_ema_parameters = decorate(functools.partial(type(hook)._swap_ema_parameters, hook))


def spectral_norms(module: nn.Module) -> Iterator[tuple[Any, int, nn.Module, str]]:
    """Yield the weight and `dim` of each, with the module and the name of its `u` and `v`.

    The name lacks that last letter. torch has an older and a newer implementation.
    """
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, SpectralNorm):
            yield getattr(module, f'{hook.name}_orig'), hook.dim, module, f'{hook.name}_'
    first = module[0] if isinstance(module, ParametrizationList) else None
    if isinstance(first, _SpectralNorm) and hasattr(first, '_u'):  # a vector needs no `u`
        yield module.original, first.dim, first, '_'


def own_buffers(modules: list[nn.Module]) -> list[Any]:
    """List the buffers of each module, unset ones too. `buffers()` takes many times as long."""
    return [buffer for module in modules for buffer in module._buffers.values()]


def saved_buffers(module: nn.Module) -> list[str]:
    """Return the names of a module's own buffers that go into its `state_dict`."""
    own = (name for name, buffer in module._buffers.items() if buffer is not None)
    return [name for name in own if name not in module._non_persistent_buffers_set]


def reshard(model: nn.Module) -> None:
    """Make FSDP drop the whole weights that it keeps after a forward pass and would use again."""
    fsdp = sys.modules.get('torch.distributed.fsdp')
    if fsdp is None:
        return
    for module in model.modules():
        if isinstance(module, getattr(fsdp, 'FSDPModule', ())):
            module.reshard()  # type: ignore[operator]
        elif isinstance(module, fsdp.FullyShardedDataParallel) and module._is_root is not None:
            handle = module._handle
            if handle and handle.uses_sharded_strategy and not handle.needs_unshard():
                handle.reshard(free_unsharded_flat_param=True)
