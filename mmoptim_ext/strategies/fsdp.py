"""torch's two kinds of fully sharded data parallelism."""

import dataclasses
import functools
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from mmengine.device import get_device
from mmengine.dist import all_gather_object
from mmengine.optim import BaseOptimWrapper
from mmengine.registry import STRATEGIES
from torch import Tensor, nn

from ..checks import ConfigError, flag, refuse_unknown, some
from ..compat.fsdp import is_sharded
from ..compat.modules import NO_DECAY_FLAG
from ..compat.runners import replaced
from ..compat.strategies import FSDPStrategy
from ..grouping.tensors import list_tensors, shard_groups
from ..logs import warn
from ..optimizers.autocast import read_dtype
from ..optimizers.traits import require_elementwise
from ..registry import register
from ..update.controller import Controller
from ..update.wrappers import named_wrappers
from .base import ShardingStrategy
from .whole_state import FlatPiece, MeshPiece, WholeState


class _FullySharded(ShardingStrategy):
    alternative = "'mmengine.FSDPStrategy', which takes no `units` and does not resume exactly"

    def __init__(self, *, units: str | Sequence[str] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = [units] if isinstance(units, str) else units

    def _find_units(self, model: nn.Module) -> list[nn.Module]:
        """Return the modules to gather one at a time, inner ones first."""
        _, *modules = model.modules()
        classes = {type(module).__name__ for module in modules}
        refuse_unknown('class in strategy.units:', self.units, classes)
        return [module for module in reversed(modules) if type(module).__name__ in self.units]

    def _load_weights(self, weights: dict, strict: bool) -> Any:
        raise NotImplementedError

    def load_model_state_dict(
        self, state_dict: dict, *, strict: bool = False, revise_keys: Sequence = ()
    ) -> None:
        """Skip weights of the wrong shape with a warning, as MMEngine does."""
        for pattern, new in revise_keys:
            state_dict = {re.sub(pattern, new, key): value for key, value in state_dict.items()}
        shapes = {name: t.shape for t in list_tensors(self.model) for name in t.names}
        fitting = {
            key: value
            for key, value in state_dict.items()
            if strict or key not in shapes or value.shape == shapes[key]
        }
        if missing := sorted(shapes.keys() - fitting.keys()):
            warn(f'The checkpoint has no weights of the right shape for {some(missing, 20)}.')
        if unexpected := self._load_weights(fitting, strict).unexpected_keys:
            warn(f'The model has no tensors named {some(unexpected, 20)}.')


@register(STRATEGIES)
class SafeFSDPStrategy(_FullySharded, FSDPStrategy):
    """MMEngine's `FSDPStrategy`, with checkpoints that resume. Our commands use it in its place.

    Args:
        units: Class names of the modules that are gathered one at a time.
        **kwargs: As for `FSDPStrategy`, except that `state_dict_cfg` is only for reading folders.
    """

    model_wrapper: dict | None

    def _obstacle(self, model: nn.Module, optim_wrapper: Mapping[str, Any]) -> str | None:
        if (self.model_wrapper or {}).get('use_orig_params') is False:
            return 'use_orig_params=False hides the tensors'
        return super()._obstacle(model, optim_wrapper)

    def _wrap_model(self, model: nn.Module) -> nn.Module:
        from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy

        model = self.convert_model(model)
        wrapper = dict(self.model_wrapper or {})
        if units := self._find_units(model):
            policy = functools.partial(lambda_auto_wrap_policy, lambda_fn=units.__contains__)
            wrapper['auto_wrap_policy'] = policy
        if get_device() == 'cpu':
            wrapper['device_id'] = torch.device('cpu')
        self.model_wrapper = wrapper
        return super()._wrap_model(model)

    def build_optim_wrapper(self, optim_wrapper: dict, model: Any) -> BaseOptimWrapper:
        if 'optimizer' not in optim_wrapper:
            raise ConfigError("MMEngine's FSDP wrapper steps one optimizer. Use FSDP2Strategy.")
        # MMEngine's default constructor would take each flattened weight for a vector.
        optim_wrapper = {'constructor': 'GroupedOptimWrapperConstructor', **optim_wrapper}
        wrapper = super().build_optim_wrapper(optim_wrapper, model)
        if groups := shard_groups(model):
            require_elementwise(wrapper.optimizer, optim_wrapper['optimizer'], 'FSDP1')
        pieces: dict[Tensor, FlatPiece] = {}
        for group in dict.fromkeys(groups.values()):  # each process group, once
            tensors = [t for t in list_tensors(model) if groups.get(t.param) is group]
            sizes = all_gather_object([tensor.param.numel() for tensor in tensors], group)
            for tensor, by_rank in zip(tensors, zip(*sizes)):
                start = sum(by_rank[: dist.get_rank(group)])
                span = slice(start, start + tensor.param.numel())
                pieces[tensor.param] = FlatPiece(tensor.shape, span, group)
        self._add_clipping(wrapper, model)
        # Under `no_sync` each rank holds whole gradients, which a resume could not put back.
        if has_gradients := not model.cpu_offload.offload_params:  # offloading needs `no_sync`
            model.no_sync = nullcontext
        Controller.of(wrapper).add(WholeState(pieces, has_gradients))
        return wrapper

    def _whole_weights(self, saving: bool) -> AbstractContextManager:
        from torch.distributed.fsdp import FullStateDictConfig, StateDictType

        offload = saving and get_device() != 'cpu'  # offloading from a CPU frees the weights
        config = FullStateDictConfig(offload_to_cpu=offload, rank0_only=saving)
        return self.model.state_dict_type(self.model, StateDictType.FULL_STATE_DICT, config)

    def model_state_dict(self) -> dict:
        with self._whole_weights(saving=True):
            return self.model.state_dict()

    def _load_weights(self, weights: dict, strict: bool) -> Any:
        with self._whole_weights(saving=False):
            return self.model.load_state_dict(weights, strict)

    def load_checkpoint(self, filename: str, **kwargs: Any) -> dict:
        """Also read the folders that `FSDPStrategy` writes, given the same wrapping and ranks."""
        if not os.path.isdir(filename):
            return super().load_checkpoint(filename, **kwargs)
        load_shards = functools.partial(FSDPStrategy.load_model_state_dict, self)
        with replaced(self, 'load_model_state_dict', load_shards):
            checkpoint = FSDPStrategy.load_checkpoint(self, filename, **kwargs)
        if 'optimizer' in checkpoint and hasattr(self, 'optim_wrapper'):
            checkpoint['optimizer'] |= self.model.optim_state_dict_to_load(
                self.model, self.optim_wrapper.optimizer, checkpoint['optimizer']
            )
        return checkpoint


@register(STRATEGIES)
class FSDP2Strategy(_FullySharded):
    """Shards the model with torch's `fully_shard`. It needs torch 2.6.

    Args:
        units: Class names of the modules that are gathered one at a time.
        mixed_precision: Arguments of `MixedPrecisionPolicy`, such as `param_dtype='bfloat16'`.
        reshard_after_forward: False keeps the gathered weights until the backward pass.
        **kwargs: `sync_bn`, and the arguments of every strategy.
    """

    def __init__(
        self,
        *,
        units: str | Sequence[str] = (),
        mixed_precision: dict | None = None,
        reshard_after_forward: bool = True,
        **kwargs: Any,
    ) -> None:
        if torch.__version__ < '2.6':
            raise ConfigError('FSDP2Strategy needs torch 2.6 or later. Use FSDPStrategy.')
        super().__init__(units=units, **kwargs)
        if not isinstance(reshard_after_forward, int | None):  # torch also takes a count of ranks
            flag('strategy.reshard_after_forward', reshard_after_forward)
        self.reshard_after_forward = reshard_after_forward
        self.precision = _read_precision(mixed_precision or {})

    def _wrap_model(self, model: nn.Module) -> nn.Module:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        if scalars := [name for name, param in model.named_parameters() if param.ndim == 0]:
            raise ConfigError(f'FSDP2 cannot shard {some(scalars)}: give it the shape (1,).')
        model = self.convert_model(model)
        options: dict[str, Any] = dict(
            mesh=init_device_mesh(get_device(), (self.world_size,)),
            mp_policy=self.precision,
            reshard_after_forward=self.reshard_after_forward,
        )
        exempt = [name for name, p in model.named_parameters() if getattr(p, NO_DECAY_FLAG, False)]
        for module in (*self._find_units(model), model):
            fully_shard(module, **options)
        model.to(get_device())  # this tells the data preprocessor its device
        for name in exempt:  # FSDP2 has replaced the tensors, and dropped their attributes
            setattr(model.get_parameter(name), NO_DECAY_FLAG, True)
        return model

    def build_optim_wrapper(self, optim_wrapper: dict, model: nn.Module) -> BaseOptimWrapper:
        wrapper = super().build_optim_wrapper(optim_wrapper, model)
        for name, member in named_wrappers(wrapper).items():
            member_cfg = optim_wrapper.get(name, optim_wrapper)
            require_elementwise(member.optimizer, member_cfg.get('optimizer', {}), 'FSDP2')
            Controller.of(member).add(WholeState({p: MeshPiece(p) for p in model.parameters()}))
        return wrapper

    def model_state_dict(self) -> dict:
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        return get_model_state_dict(self.model, options=options)

    def _load_weights(self, weights: dict, strict: bool) -> Any:
        # torch's `set_model_state_dict` fails on a tensor with two names in one module.
        for name, own in self.model.state_dict().items():
            if name in weights and is_sharded(own):
                weights[name] = MeshPiece(own).distribute(weights[name])
        return self.model.load_state_dict(weights, strict)


def _read_precision(cfg: Any) -> Any:
    from torch.distributed.fsdp import MixedPrecisionPolicy

    if not isinstance(cfg, Mapping):
        raise ConfigError(f'strategy.mixed_precision must be a dict, not {cfg!r}.')
    known = [field.name for field in dataclasses.fields(MixedPrecisionPolicy)]
    refuse_unknown('strategy.mixed_precision key', cfg, known)
    arguments: dict[str, Any] = {}
    for key, value in cfg.items():
        read = read_dtype if key.endswith('dtype') else flag
        arguments[key] = read(f'strategy.mixed_precision.{key}', value)
    return MixedPrecisionPolicy(**arguments)
