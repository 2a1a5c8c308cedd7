"""The tensors of a model, under the names and shapes that its author gave them."""

import itertools
import math
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from mmengine.model import is_model_wrapper
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from ..compat.fsdp import is_flat_parameter, is_flat_view
from ..compat.modules import TRANSPARENT, registered_children

# A second number is a block within a stage, unless it is one layer of a Sequential.
_NUMBERED = re.compile(r'(?P<stage>.*?(^|\.)\d+)((\.[a-z_]+)??\.\d+(?!\.(weight|bias)$))?(?=\.)')
# Shapes are remembered, as a child of an FSDP1 model cannot reach the wrapper that knows them.
_UNSHARDED_SHAPES = WeakTensorKeyDictionary()


@dataclass(eq=False)
class TensorInfo:
    """One parameter, as rules see it.

    A tied tensor has several names. `name` is the first, and `module` is its owner.
    """

    param: nn.Parameter
    shape: tuple[int, ...]  # the whole tensor's, also where `param` is only a shard
    names: list[str]
    owners: list[tuple[nn.Module, ...]]  # for each name, the modules from the model down to it

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def module(self) -> nn.Module:
        return self.owners[0][-1]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


def join(prefix: str, name: str) -> str:
    return f'{prefix}.{name}' if prefix and name else prefix or name


def parent_of(name: str) -> str:
    """Return `'a.b'` for `'a.b.c'`."""
    return name.rpartition('.')[0]


def leaf_of(name: str) -> str:
    """Return `'c'` for `'a.b.c'`."""
    return name.rpartition('.')[2]


def relative(name: str, prefix: str) -> str | None:
    """Return `name` relative to the module at `prefix`, or None if it lies outside."""
    if not prefix:
        return name
    return name[len(prefix) + 1 :] if name.startswith(prefix + '.') else None


def ancestors(name: str) -> list[str]:
    """Return `['a', 'a.b', 'a.b.c']` for `'a.b.c'`."""
    return list(itertools.accumulate(name.split('.'), join))


def common_parent(names: Iterable[str]) -> str:
    """Return the path of the innermost module that holds all the names.

    >>> common_parent(['a.b1.w', 'a.b2.w'])
    'a'
    """
    columns = zip(*(name.split('.')[:-1] for name in names))
    shared = itertools.takewhile(lambda column: len(set(column)) == 1, columns)
    return '.'.join(column[0] for column in shared)


def layer_of(name: str, whole_stages: bool = False) -> str:
    """Return a tensor's numbered block (or the stage that holds it), or else its module.

    >>> [layer_of(n) for n in ('blocks.3.mlp.0.bias', 'stages.1.blocks.0.gamma', 'head.bias')]
    ['blocks.3', 'stages.1.blocks.0', 'head']
    """
    found = _NUMBERED.match(name)
    if not found:
        return parent_of(name) or name
    return found['stage'] if whole_stages else found[0]


def unwrap(module: Any) -> nn.Module:
    """Look through DDP, FSDP and torch.compile. A child that is merely named `module` stays."""
    for name, child in module.named_children():
        if name in TRANSPARENT:
            return unwrap(child)
    if hasattr(module, 'module') and is_model_wrapper(module):
        return unwrap(module.module)
    return module


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return the unwrapped children; one that is registered twice appears under both names."""
    registered = registered_children(module)
    return [(name, unwrap(child)) for name, child in registered.items() if child is not None]


def walk(
    module: nn.Module, path: str = '', above: tuple[nn.Module, ...] = ()
) -> Iterator[tuple[str, tuple[nn.Module, ...]]]:
    """Yield the path of every module, with the chain of modules that ends in it."""
    chain = (*above, module)
    yield path, chain
    for name, child in children(module):
        if not any(child is ancestor for ancestor in chain):
            yield from walk(child, join(path, name), chain)


def modules_by_path(model: nn.Module) -> dict[str, nn.Module]:
    return {path: chain[-1] for path, chain in walk(unwrap(model))}


def fsdp_units(model: nn.Module) -> list[Any]:
    """Return the FSDP1 wrappers in a model, outermost first."""
    fsdp = sys.modules.get('torch.distributed.fsdp')
    if fsdp is None or not (dist.is_available() and dist.is_initialized()):
        return []
    return fsdp.FullyShardedDataParallel.fsdp_modules(model)


def shard_groups(model: nn.Module) -> dict[Tensor, Any]:
    """Return the process group over which FSDP1 has split each tensor."""
    units = {param: unit for unit in fsdp_units(model) for param in unit.parameters()}
    return {
        param: unit.process_group
        for param, unit in units.items()
        if unit.sharding_strategy.name != 'NO_SHARD'
    }


def _read_unsharded_shapes(model: nn.Module) -> None:
    """FSDP1 makes every tensor flat. Gather one unit at a time to see the true shapes."""
    units = fsdp_units(model)
    if not units or all(p in _UNSHARDED_SHAPES for p in model.parameters()):
        return
    for unit in units:  # an inner unit corrects what the outer one saw of it
        with unit.summon_full_params(unit, recurse=False, writeback=False):
            _UNSHARDED_SHAPES.update({p: tuple(p.shape) for p in unit.parameters()})


def list_tensors(model: nn.Module) -> list[TensorInfo]:
    """List each parameter once, frozen ones too, in the order of `named_parameters()`."""
    _read_unsharded_shapes(model)
    found: dict[int, TensorInfo] = {}
    for path, chain in walk(unwrap(model)):
        # Models that override this method seldom take these arguments, so call the base class's.
        own = nn.Module.named_parameters(chain[-1], recurse=False, remove_duplicate=False)
        for name, param in own:
            if id(param) not in found:
                found[id(param)] = TensorInfo(param, _shape(param), [], [])
            found[id(param)].names.append(join(path, name))
            found[id(param)].owners.append(chain)
    return list(found.values())


def _shape(param: nn.Parameter) -> tuple[int, ...]:
    if isinstance(param, nn.UninitializedParameter):
        return ()
    if param in _UNSHARDED_SHAPES:
        return _UNSHARDED_SHAPES[param]
    # DeepSpeed's ZeRO-3 empties the tensor and keeps the shape beside it.
    return tuple(getattr(param, 'ds_shape', param.shape))


def hidden_shape(tensor: TensorInfo) -> str | None:
    """Return why a tensor's true shape is unknown, or None if it is known."""
    if is_flat_parameter(tensor.param, tensor.name):
        return 'FSDP has merged several tensors into it; wrap the model with use_orig_params=True'
    if is_flat_view(tensor.param) and tensor.param not in _UNSHARDED_SHAPES:
        return 'FSDP has flattened it; give the constructor the whole wrapped model'
    if isinstance(tensor.param, nn.UninitializedParameter):
        return 'its lazy module has not run yet; call the model once before building the optimizer'
    return None


def class_names(cls: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in cls.__mro__)
