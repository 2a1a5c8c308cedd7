"""Says where MMEngine's own `EMAHook` would stand still or crash."""

from collections.abc import Iterator

import torch
from mmengine.hooks import EMAHook
from mmengine.runner import FlexibleRunner, Runner
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..checks import some
from ..compat.deepspeed import is_zero3_shard
from ..compat.fsdp import is_sharded
from ..grouping.tensors import unwrap
from ..logs import warn

_CHANGE = "Change 'EMAHook' to 'FastEMAHook'."
# Below these momenta, a move to a weight that is 5% off the average is rounded away.
_LEAST_MOMENTUM = {torch.bfloat16: 0.04, torch.float16: 0.005}


def faults(hook: EMAHook, model: nn.Module, *, sharded: bool, flexible_ddp: bool) -> Iterator[str]:
    """Yield nothing for a subclass that saves in its own way, since it may have mended them."""
    if type(hook).before_save_checkpoint is not EMAHook.before_save_checkpoint:
        return
    for dtype in {param.dtype for param in model.parameters() if param.requires_grad}:
        if hook.ema_cfg.get('momentum', 2e-4) < _LEAST_MOMENTUM.get(dtype, 0):
            yield f"EMAHook's average of {dtype} weights stands still, from rounding. {_CHANGE}"
    if sharded:
        yield f'EMAHook cannot copy or save a model whose weights are sharded. {_CHANGE}'
    elif flexible_ddp:
        yield f'EMAHook crashes at the first save of FlexibleRunner under DDP. {_CHANGE}'
    elif missing := _unsaved(unwrap(model)):
        yield f'EMAHook crashes at the first save, as state_dict leaves out {missing}. {_CHANGE}'


def _unsaved(model: nn.Module) -> str:
    """The hook asks the model's `state_dict` for each key that its copy has as a child module."""
    as_child, saved = nn.Sequential(model).state_dict(), model.state_dict()
    keys = (key.removeprefix('0.') for key in as_child)
    return some([key for key in keys if key not in saved])


def warn_of_faults(runner: Runner | None, model: nn.Module) -> None:
    """Our constructors and SafeResumeHook both call this, since a config may have only one."""
    for hook in getattr(runner, 'hooks', ()):
        if isinstance(hook, EMAHook):
            sharded = any(is_sharded(p) or is_zero3_shard(p) for p in model.parameters())
            ddp = isinstance(runner, FlexibleRunner) and isinstance(model, DistributedDataParallel)
            said = vars(hook).setdefault('mmoptim_warnings', set())
            for message in {*faults(hook, model, sharded=sharded, flexible_ddp=ddp)} - said:
                said.add(message)
                warn(message)
