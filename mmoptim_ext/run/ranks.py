"""Collectives over a gloo group of our own, which needs no training device."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from mmengine.dist import all_gather_object, get_rank, get_world_size, is_main_process

from ..checks import ConfigError
from ..compat.ddp import group_timeout

_Result = TypeVar('_Result')
_groups: weakref.WeakValueDictionary = weakref.WeakValueDictionary()  # torch keeps them alive


def _group() -> Any:
    key = id(dist.group.WORLD)
    if key not in _groups:
        try:
            _groups[key] = dist.new_group(backend='gloo', timeout=group_timeout())
        except RuntimeError as error:
            raise ConfigError(
                'SafeResumeHook cannot connect the ranks over gloo. Set GLOO_SOCKET_IFNAME to the '
                f'network interface that joins the nodes. torch says: {error}'
            ) from None
    return _groups[key]


def start_greatest(*values: int) -> Callable[[], list[int]]:
    """Start to find the greatest of each value over all ranks. The result waits for the answer."""
    if get_world_size() == 1:
        return lambda: list(values)
    tensor = torch.tensor(values, dtype=torch.int64, device='cpu')
    work = dist.all_reduce(tensor, dist.ReduceOp.MAX, _group(), async_op=True)

    def wait() -> list[int]:
        work.wait()
        return tensor.tolist()

    return wait


def greatest(value: int) -> int:
    return start_greatest(value)()[0]


def barrier() -> None:
    greatest(0)


def from_all(value: Any) -> list[Any]:
    """Return each rank's value, on every rank."""
    return [value] if get_world_size() == 1 else all_gather_object(value, _group())


def from_main(value: _Result) -> _Result:
    box = [value]
    if get_world_size() > 1:
        dist.broadcast_object_list(box, 0, _group())
    return box[0]


def to_main(value: Any) -> list[Any]:
    """Return each rank's value on rank 0, and nothing on the others."""
    if not is_main_process():
        dist.gather_object(value, None, 0, _group())
        return []
    values = [None] * get_world_size()
    if len(values) > 1:
        dist.gather_object(None, values, 0, _group())  # rank 0's own value need not be pickled
    return [value, *values[1:]]


def mean_to_main(tensor: torch.Tensor) -> torch.Tensor:
    """Return the mean over ranks, on the CPU. It is right on rank 0 only."""
    total = tensor.to('cpu', torch.promote_types(tensor.dtype, torch.float32), copy=True)
    dist.reduce(total := total.contiguous(), 0, group=_group())
    return total.div_(get_world_size())


@contextlib.contextmanager
def stopping_together() -> Iterator[None]:
    """If the block fails on any rank, all ranks stop with the reason, and none is left waiting."""
    reason = None
    try:
        yield
    except ConfigError as error:
        reason = str(error)
    except OSError as error:
        reason = f'Cannot read or write the files of this run: {error}. Nothing is lost; try again.'
    if reason and get_rank():
        reason = f'On rank {get_rank()}: {reason}'
    if reason := next(filter(None, from_all(reason)), None):
        raise ConfigError(reason)
