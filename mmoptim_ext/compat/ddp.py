"""DDP's reducer. Read in torch 2.1 and 2.13."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .runners import replaced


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


def bucket_order(model: nn.Module) -> list[int] | None:
    """Return the places in `parameters()` of the tensors in DDP's buckets, once it has sorted them.

    Every rank must call this.
    """
    if not isinstance(model, DistributedDataParallel) or model.static_graph:
        return None
    # The next forward pass would do the same.
    model._has_rebuilt_buckets |= model.reducer._rebuild_buckets()
    if not model._has_rebuilt_buckets:
        return None
    places = {param: index for index, param in enumerate(model.parameters())}
    buckets = model.reducer._get_zeros_like_grad_buckets()
    return [places[param] for bucket in buckets for param in bucket.parameters()]


def teach_bucket_order(model: nn.Module, order: list[int]) -> None:
    """Run a backward pass, without the model, in which gradients arrive in this order."""
    params = list(model.parameters())
    trained = [index for index, param in enumerate(params) if param.requires_grad]
    if not isinstance(model, DistributedDataParallel) or sorted(order) != trained:
        return
    # Autograd runs the newest operation first.
    with replaced(model.module, 'forward', lambda _: sum(params[i].sum() for i in order[::-1])):
        model(None).backward()
    model.zero_grad()
