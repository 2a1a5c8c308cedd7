"""ZeRO stage 1: each rank keeps the optimizer state of its own share of the tensors."""

import heapq
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from mmengine.dist import get_dist_info
from mmengine.registry import OPTIMIZERS
from mmengine.utils import apply_to
from torch import Tensor

from ..checks import ConfigError
from ..compat.fsdp import is_sharded
from ..grouping.groups import NAME_KEYS
from ..registry import register
from ..runtime.controller import Controller
from ..runtime.kernel import speed_up
from .arguments import OptimizerSpec

_BUCKET_BYTES = 32 << 20


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Split into lists of one dtype and device: many small tensors, or a single large one."""
    by_kind: dict[tuple, list[Tensor]] = {}
    for tensor in tensors:
        by_kind.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    for same in by_kind.values():
        bucket: list[Tensor] = []
        size = 0
        for tensor in same:
            if bucket and size + tensor.nbytes > _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
            bucket.append(tensor)
            size += tensor.nbytes
        yield bucket


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in NAME_KEYS}


@register(OPTIMIZERS)
class ZeroShardedOptimizer(torch.optim.Optimizer):
    """Shards the state of any registered optimizer over the ranks of a DDP run.

    `param_groups` are whole on every rank, so schedulers and clipping work as usual. A tensor is
    never split, so per-tensor norms stay exact. `state_dict()` has the layout of the unsharded
    optimizer's, and needs `consolidate_state_dict()` on all ranks first: `ZeroCheckpointHook`.

    Args:
        params: Tensors or groups, the same on every rank.
        optimizer_type: The optimizer to shard, as a class or a registered name.
        **kwargs: Its arguments.
    """

    def __init__(self, params: Any, optimizer_type: Any, **kwargs: Any) -> None:
        self.rank, self.world_size = get_dist_info()
        self._loads = [(0, rank) for rank in range(self.world_size)]
        self._owner: dict[Tensor, int] = {}
        self._gathered: dict[int, Any] | None = None
        self.local: Any = None
        super().__init__(params, {})
        spec = OptimizerSpec({'type': optimizer_type, **kwargs})
        self.local = spec.build(self._share(self.param_groups))
        speed_up(self.local)
        self._inner = Controller.of(self.local)
        self.defaults, self.state = self.local.defaults, self.local.state
        self._pull_settings()

    def __getstate__(self) -> dict[str, Any]:
        own = ('rank', 'world_size', 'local', '_inner', '_loads', '_owner', '_gathered')
        return super().__getstate__() | {key: vars(self)[key] for key in own}

    def _share(self, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Deal the tensors out, largest first, and return this rank's part of each group."""
        params = [param for group in groups for param in group['params']]
        if any(map(is_sharded, params)):
            raise ConfigError('FSDP already shards the state: use the plain optimizer with it.')
        for param in sorted(params, key=lambda p: -p.numel()):
            load, rank = self._loads[0]
            heapq.heapreplace(self._loads, (load + param.numel(), rank))
            self._owner[param] = rank
        return [
            {**_settings(g), 'params': [p for p in g['params'] if self._owner[p] == self.rank]}
            for g in groups
        ]

    def _pull_settings(self) -> None:
        for group, local in zip(self.param_groups, self.local.param_groups):
            group.update(_settings(local))

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group['params']]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self.local is not None:
            self.local.add_param_group(self._share([param_group])[0])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group, local in zip(self.param_groups, self.local.param_groups):
            local.update(_settings(group))
        self.local.step()
        self._pull_settings()  # some optimizers count their steps in the group
        self._gathered = None
        if self.world_size > 1:
            self._broadcast()
        return loss

    @torch.no_grad()
    def _broadcast(self) -> None:
        params = self._params()
        for rank in range(self.world_size):
            for bucket in _buckets([p for p in params if self._owner[p] == rank]):
                if len(bucket) == 1 and bucket[0].is_contiguous():
                    dist.broadcast(bucket[0].detach(), rank)
                    continue
                flat = torch.cat([param.reshape(-1) for param in bucket])
                dist.broadcast(flat, rank)
                if rank != self.rank:
                    for param, part in zip(bucket, flat.split([p.numel() for p in bucket])):
                        param.copy_(part.view(param.shape))

    def _local_state(self) -> dict[int, Any]:
        return {i: self.state[p] for i, p in enumerate(self._params()) if p in self.state}

    def consolidate_state_dict(self) -> None:
        """Gather all state in rank 0's main memory. Every rank must call this."""
        if self.world_size == 1 or self._gathered is not None:
            return
        own = apply_to(self._local_state(), torch.is_tensor, Tensor.cpu)
        gathered = own if self.rank == 0 else {}
        params = self._params()
        # A bucket at a time: objects travel through device memory under NCCL.
        index_of = {param: i for i, param in enumerate(params)}
        for bucket in _buckets([p for p in params if self._owner[p] != 0]):
            parts: list[Any] = [None] * self.world_size
            part = {index_of[p]: own[index_of[p]] for p in bucket if index_of[p] in own}
            dist.all_gather_object(parts, part if self.rank else {})
            if self.rank == 0:
                gathered.update(item for part in parts for item in part.items())
        self._gathered = gathered

    def state_dict(self) -> dict[str, Any]:
        """Return the whole state on rank 0, and the groups alone on the other ranks."""
        state = self._local_state() if self.world_size == 1 else self._gathered
        if state is None:
            raise ConfigError(
                "ZeroShardedOptimizer's state is spread over the ranks and has not been gathered "
                "since the last step. Add dict(type='ZeroCheckpointHook') to custom_hooks, or "
                'call consolidate_state_dict() on every rank before saving.'
            )
        saved = {**super().state_dict(), 'state': dict(sorted(state.items()))}
        for part in self._inner.parts.values():  # as if the inner optimizer had saved it
            part.before_save(saved)
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take this rank's share of a whole state, saved at any number of ranks."""
        # Registered last, so that it sees the state after it has been matched by name.
        handle = self.register_load_state_dict_pre_hook(lambda _, whole: self._load_share(whole))
        try:
            super().load_state_dict(state_dict)
        finally:
            handle.remove()
        self.state, self._gathered = self.local.state, None
        self._inner.start()  # it chooses its kernel again
        self._pull_settings()

    def _load_share(self, whole: dict[str, Any]) -> dict[str, Any]:
        if [len(g['params']) for g in whole['param_groups']] != [
            len(g['params']) for g in self.param_groups
        ]:
            raise ConfigError("The saved groups differ in number or size from this optimizer's.")
        groups = [
            {
                **_settings(saved),
                'params': [
                    key
                    for key, param in zip(saved['params'], group['params'])
                    if self._owner[param] == self.rank
                ],
            }
            for saved, group in zip(whole['param_groups'], self.param_groups)
        ]
        keys = [key for group in groups for key in group['params'] if key in whole['state']]
        self.local.load_state_dict(
            {'state': {key: whole['state'][key] for key in keys}, 'param_groups': groups}
        )
        return {**whole, 'state': {}}
