"""DDP's reducer, and the time-out of the process group. Read in torch 2.1 and 2.13."""

from datetime import timedelta

import torch.distributed as dist
from mmengine.model import MMSeparateDistributedDataParallel
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .runners import replaced


def group_timeout() -> timedelta:
    """`init_process_group` gives its time-out to the store, whatever the back end."""
    return dist.distributed_c10d._get_default_store().timeout  # type: ignore[attr-defined]


def ddp_modules(model: nn.Module) -> dict[str, DistributedDataParallel]:
    """MMEngine's wrapper for separate modules inherits from DDP, but only holds other DDPs."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, DistributedDataParallel)
        and not isinstance(module, MMSeparateDistributedDataParallel)
    }


def rebuild_reducer(ddp: DistributedDataParallel) -> bool:
    """Make DDP forget the tensors that no longer need a gradient. Return whether it did.

    DDP lists its tensors once, when it wraps the model, and again when it is unpickled. The second
    would lose communication hooks, and works only on the default process group.
    """
    try:
        if ddp._get_ddp_logging_data().get('comm_hook'):
            return False
        ddp.__setstate__(ddp.__getstate__())
    except (AttributeError, RuntimeError):
        return False
    return True


def bucket_order(model: DistributedDataParallel) -> list[int]:
    """Return the indices in `parameters()` of the tensors in DDP's buckets, once they are sorted.

    Every rank must call this.
    """
    if model.static_graph:
        return []
    # The next forward pass would do the same.
    model._has_rebuilt_buckets |= model.reducer._rebuild_buckets()
    if not model._has_rebuilt_buckets:
        return []
    return _bucketed(model)


def _bucketed(model: DistributedDataParallel) -> list[int]:
    indices = {param: index for index, param in enumerate(model.parameters())}
    buckets = model.reducer._get_zeros_like_grad_buckets()
    return [indices[param] for bucket in buckets for param in bucket.parameters()]


def teach_bucket_order(model: DistributedDataParallel, order: list[int]) -> None:
    """Run a backward pass, without the model, in which gradients arrive in this order."""
    params = list(model.parameters())
    if sorted(order) != sorted(i for i in _bucketed(model) if params[i].requires_grad):
        return
    # Autograd runs the newest operation first.
    with replaced(model.module, 'forward', lambda _: sum(params[i].sum() for i in order[::-1])):
        model(None).backward()
    model.zero_grad()
