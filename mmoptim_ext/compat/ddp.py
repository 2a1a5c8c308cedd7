"""DDP's reducer. Read in torch 2.1 and 2.13."""

from torch.nn.parallel import DistributedDataParallel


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
