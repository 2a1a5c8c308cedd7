"""MMEngine's own `EMAHook`: where it cannot work, and what a resume must do for it."""

from collections.abc import Iterator

import torch
from mmengine.hooks import EMAHook
from mmengine.runner import FlexibleRunner, Runner
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..checks import ConfigError, some
from ..compat.averaging import around_swaps
from ..compat.deepspeed import is_zero3_shard
from ..compat.fsdp import is_sharded
from ..grouping.tensors import unwrap
from .average import training_mode

_CHANGE = "Change 'EMAHook' to 'FastEMAHook'."
# Below these momenta, a move to a weight that is 5% off the average is rounded away.
_LEAST_MOMENTUM = {torch.bfloat16: 0.04, torch.float16: 0.005}


def ema_hooks(runner: Runner) -> list[EMAHook]:
    return [hook for hook in runner.hooks if isinstance(hook, EMAHook)]


def _is_stock(hook: EMAHook) -> bool:
    """A subclass that saves in its own way may have mended the faults."""
    return type(hook).before_save_checkpoint is EMAHook.before_save_checkpoint


def faults(hook: EMAHook, model: nn.Module, *, sharded: bool, flexible_ddp: bool) -> Iterator[str]:
    if not _is_stock(hook):
        return
    for dtype in {param.dtype for param in model.parameters() if param.requires_grad}:
        if hook.ema_cfg.get('momentum', 2e-4) < _LEAST_MOMENTUM.get(dtype, 0):
            yield f"EMAHook's average of {dtype} weights stands still, from rounding. {_CHANGE}"
    if sharded:
        yield f'EMAHook cannot copy or save a model whose weights are sharded. {_CHANGE}'
        return
    if flexible_ddp:
        yield f'EMAHook crashes at the first save of FlexibleRunner under DDP. {_CHANGE}'
    # The hook asks the model's `state_dict` for each key that its copy has as a child module.
    model = unwrap(model)
    as_child, saved = nn.Sequential(model).state_dict(), model.state_dict()
    if missing := some(key[2:] for key in as_child if key[2:] not in saved):
        yield f'EMAHook crashes at the first save, as state_dict leaves out {missing}. {_CHANGE}'
    if hook.ema_cfg.get('update_buffers'):
        buffers = ((key, b) for key, b in model.named_buffers() if key in saved and not b.is_meta)
        if masks := some(key for key, buffer in buffers if buffer.eq(-torch.inf).any()):
            yield f'EMAHook with update_buffers=True turns the -inf in {masks} into NaN. {_CHANGE}'


def refuse_several(hooks: list[EMAHook]) -> None:
    if len(hooks) > 1:
        raise ConfigError(
            'The config has more than one EMA hook, and a checkpoint holds one EMA. Keep one; '
            '`mmoptim export` can average several checkpoints afterwards.'
        )


def refuse_faults(runner: Runner) -> None:
    """Call this before the hook copies the model."""
    model, hooks = runner.model, list(filter(_is_stock, ema_hooks(runner)))
    refuse_several(hooks)
    for hook in hooks:
        sharded = any(is_sharded(p) or is_zero3_shard(p) for p in model.parameters())
        ddp = isinstance(runner, FlexibleRunner) and isinstance(model, DistributedDataParallel)
        for fault in faults(hook, model, sharded=sharded, flexible_ddp=ddp):
            raise ConfigError(fault)


def prepare_load(runner: Runner) -> None:
    """FlexibleRunner loads before `before_run`, in which the hook builds the copy to load into."""
    for hook in ema_hooks(runner):
        if not hasattr(hook, 'ema_model'):
            hook.before_run(runner)
            hook.before_run = lambda runner, hook=hook: delattr(hook, 'before_run')  # skip it once


def prepare_training(runner: Runner) -> None:
    for hook in ema_hooks(runner):
        keep_begun(hook)
        # A swap in eval mode would leave an adapter such as loralib's merged into the wrong set.
        around_swaps(hook, training_mode(runner.model))


def keep_begun(hook: EMAHook) -> None:
    """A resume with a larger batch renumbers the iterations, maybe to before `begin_iter`."""
    if getattr(getattr(hook, 'ema_model', None), 'steps', 0):
        hook.begin_iter = 0
