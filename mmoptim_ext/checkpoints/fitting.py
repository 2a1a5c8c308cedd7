"""Fits a file's weights to a model, and says what was not loaded."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from mmengine.model import BaseTTAModel, is_model_wrapper
from torch import nn

from ..checks import ConfigError, some
from ..compat.modules import COMPILED, TRANSPARENT, count_writes, registered_children
from ..grouping.tensors import TensorInfo, hidden_shape, list_tensors, unwrap
from .version import read_run
from .weights import left_out_of, renamed


def _loading_key(model: Any, key: str) -> str:
    """Return the key under which MMEngine loads a tensor into this model.

    It looks through DDP, but not through torch.compile. A runner strips a leading 'module' itself.
    """
    module, path = model, ['module'] if key.startswith('module.') else []
    for name in (name for name in key.split('.')[len(path) :] if name not in TRANSPARENT):
        while module is not None:
            children = registered_children(module)
            if inner := next((child for child in TRANSPARENT if child in children), None):
                module = children[inner]
                path += [inner] if inner == COMPILED else []
            elif is_model_wrapper(module) or isinstance(module, BaseTTAModel):
                module = module.module
            else:
                break
        if module is None or name != 'module' or name in children:
            module = None if module is None else children.get(name)
            path.append(name)
    return '.'.join(path)


def keys_by_tensor(model: nn.Module, keys: Iterable[str]) -> dict[TensorInfo, str | None]:
    """Return for each parameter one of `keys` that names it, or None."""
    found = {_loading_key(model, key.removeprefix('module.')): key for key in keys}
    tested = unwrap(model)
    return {
        tensor: next(filter(None, (found.get(_loading_key(model, n)) for n in tensor.names)), None)
        for tensor in list_tensors(tested.module if isinstance(tested, BaseTTAModel) else model)
    }


class Fit:
    """Renames the weights in `checkpoint` for `model`. Call `check` once they have been loaded.

    Attributes:
        absent: The parameters that the file lacks or has in another shape, with their write counts.
    """

    def __init__(self, model: nn.Module, checkpoint: dict[str, Any], name: Any) -> None:
        if 'state_dict' not in checkpoint and any(map(torch.is_tensor, checkpoint.values())):
            checkpoint['state_dict'] = renamed(checkpoint, str)
        for part in ('state_dict', 'ema_state_dict'):
            if isinstance(checkpoint.get(part), Mapping):
                checkpoint[part] = renamed(checkpoint[part], functools.partial(_loading_key, model))
        weights = checkpoint.get('state_dict', {})
        keys = {t: key for t, key in keys_by_tensor(model, weights).items() if not hidden_shape(t)}
        self.absent = {
            tensor: count_writes(tensor.param)
            for tensor, key in keys.items()
            if key is None or getattr(weights[key], 'shape', None) != tensor.shape
        }
        self.name, self.count, self.left_out = name, len(keys), left_out_of(checkpoint)
        self.kinds = read_run(checkpoint).get('tensors', {})
        self.contents = some(map(str, weights or checkpoint))

    def required(self, tensors: Iterable[TensorInfo]) -> list[str]:
        """Name those that must be loaded. A frozen one is excused, unless its run saved it."""
        return [
            tensor.name
            for tensor in tensors
            if tensor.name not in self.left_out
            if tensor.param.requires_grad
            or tensor.name not in self.kinds.get('unsaved', tensor.names)
        ]

    def check(self, *, complete: bool) -> None:
        """A model or a hook may rename or resize tensors as it loads, so go by what was written."""
        missing = [t for t, writes in self.absent.items() if count_writes(t.param) == writes]
        if missing and len(missing) == self.count:
            raise ConfigError(
                f'No tensor of {self.name} fits the model. The file has {self.contents}, and the '
                f'model has {some(tensor.name for tensor in missing)}.'
            )
        if complete and (required := self.required(missing)):
            raise ConfigError(
                f'{self.name} has no weights of the right shape for {some(required, 10)}. To train '
                "a changed model, give the file as load_from. A tensor that the model's state_dict "
                'leaves out must be frozen.'
            )
