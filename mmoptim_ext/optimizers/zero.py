"""ZeRO stage 1: each rank keeps the optimizer state of its own share of the tensors."""

import contextlib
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
from ..compat.wrappers import never_compiled
from ..grouping.groups import params_of, settings_of
from ..kernels.steps import Stepper
from ..kernels.table import unpool_counts
from ..registry import register
from ..update.clipping import leaves_gradients_alone
from ..update.closure import run_closure
from ..update.controller import Controller
from ..update.kernel import offer_step, stepper_of
from ..update.modes import Modes, has_modes
from .arguments import OptimizerSpec
from .gathering import gather_on_first
from .traits import couples_tensors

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
        self._gathered: dict | None = None
        self.local: Any = None
        super().__init__(params, {})
        spec = OptimizerSpec({'type': optimizer_type, **kwargs})
        if self.world_size > 1 and couples_tensors(spec, params_of(self.param_groups)[0].device):
            raise ConfigError(
                f'{spec.cls.__name__} computes a statistic over all tensors, and under ZeRO each '
                'rank would compute it over its own share. Use it without ZeroShardedOptimizer, or '
                "turn that part off: clip_grad can take the place of an optimizer's own clipping."
            )
        self.local = spec.build(self._share(self.param_groups))
        # A rank with no tensor needs the same step, or it would leave a skipped update's broadcast.
        offer_step(self.local, params_of(self.param_groups))
        self.defaults, self.state = self.local.defaults, self.local.state
        if has_modes(self.local):
            Controller.of(self).add(Modes(self.local, self._changing_share))
        self._pull_settings()

    @property
    def stepper(self) -> Stepper | None:
        return stepper_of(self.local)

    @property
    def leaves_gradients_alone(self) -> bool:
        return leaves_gradients_alone(self.local)

    def __getstate__(self) -> dict[str, Any]:
        own = ('rank', 'world_size', 'local', '_loads', '_owner', '_gathered')
        inner = {'_inner': Controller.find(self.local)}  # a copy of it attaches itself again
        return super().__getstate__() | {key: vars(self)[key] for key in own} | inner

    def _share(self, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Give each tensor, largest first, to the least loaded rank. Return this rank's groups."""
        params = params_of(groups)
        if any(map(is_sharded, params)):
            raise ConfigError('FSDP already shards the state: use the plain optimizer with it.')
        for param in sorted(params, key=lambda p: -p.numel()):
            load, rank = self._loads[0]
            heapq.heapreplace(self._loads, (load + param.numel(), rank))
            self._owner[param] = rank
        return [
            {**settings_of(g), 'params': [p for p in g['params'] if self._owner[p] == self.rank]}
            for g in groups
        ]

    def _pull_settings(self) -> None:
        for group, local in zip(self.param_groups, self.local.param_groups):
            group.update(settings_of(local))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self.local is not None:
            self.local.add_param_group(self._share([param_group])[0])

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = run_closure(closure)
        with self._changing_share():
            self.local.step()
        return loss

    @contextlib.contextmanager
    def _changing_share(self) -> Iterator[None]:
        """Pass the present settings to the inner optimizer, and afterwards broadcast its work."""
        for group, local in zip(self.param_groups, self.local.param_groups):
            local.update(settings_of(group))
        yield
        self._pull_settings()  # some optimizers count their steps in the group
        self._gathered = None
        if self.world_size > 1:
            self._broadcast()

    @torch.no_grad()
    def _broadcast(self) -> None:
        params = params_of(self.param_groups)
        for rank in range(self.world_size):
            for bucket in _buckets([p for p in params if self._owner[p] == rank]):
                if len(bucket) == 1 and bucket[0].is_contiguous():
                    dist.broadcast(bucket[0].detach().view(-1).view(torch.uint8), rank)
                    continue
                flat = torch.cat([param.reshape(-1) for param in bucket])
                dist.broadcast(flat.view(torch.uint8), rank)  # older gloo has no bfloat16
                if rank != self.rank:
                    for param, part in zip(bucket, flat.split([p.numel() for p in bucket])):
                        param.copy_(part.view(param.shape))

    def _local_state(self) -> dict:
        """Return this rank's state, with each tensor under its place in the whole optimizer."""
        index_of = {param: i for i, param in enumerate(params_of(self.param_groups))}
        return {index_of.get(key, key): value for key, value in self.state.items()}

    def consolidate_state_dict(self) -> None:
        """Gather all state in rank 0's main memory. Every rank must call this."""
        if self.world_size > 1 and self._gathered is None:
            shares = gather_on_first(self._local_state())
            self._gathered = {key: value for share in shares for key, value in share.items()}

    def state_dict(self) -> dict[str, Any]:
        """Return the whole state on rank 0, and the groups alone on the other ranks."""
        state = self._local_state() if self.world_size == 1 else self._gathered
        if state is None:
            raise ConfigError(
                "ZeroShardedOptimizer's state is spread over the ranks and has not been gathered "
                "since the last step. Add dict(type='ZeroCheckpointHook') to custom_hooks, or "
                'call consolidate_state_dict() on every rank before saving.'
            )
        saved = {**super().state_dict(), 'state': dict(state)}
        unpool_counts(saved['state'])
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take this rank's share of a whole state, saved at any number of ranks."""
        # Our hook is registered last, so it sees the state after that has been matched by name.
        with self.register_load_state_dict_pre_hook(lambda _, whole: self._load_share(whole)):
            super().load_state_dict(state_dict)
        self.state, self._gathered = self.local.state, None
        self._pull_settings()

    def _load_share(self, whole: dict[str, Any]) -> dict[str, Any]:
        saved_sizes = [len(group['params']) for group in whole['param_groups']]
        if saved_sizes != [len(group['params']) for group in self.param_groups]:
            raise ConfigError("The saved groups differ in number or size from this optimizer's.")
        pairs = zip(params_of(whole['param_groups']), params_of(self.param_groups))
        others = {key for key, param in pairs if self._owner[param] != self.rank}
        groups = [
            {**settings_of(group), 'params': [key for key in group['params'] if key not in others]}
            for group in whole['param_groups']
        ]
        own = {key: value for key, value in whole['state'].items() if key not in others}
        # Copy the tensors, as they may be mapped from a file that is soon removed.
        own = apply_to(own, torch.is_tensor, Tensor.clone)
        self.local.load_state_dict({'state': own, 'param_groups': groups})
        return {**whole, 'state': {}}
