"""Hands users' tensors in a checkpoint back on the kind of device that they were saved from.

A resume loads the file on the CPU, since it holds the state of all ranks.
"""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from mmengine.device import get_device
from mmengine.runner import weights_to_cpu
from torch import nn

from ..checkpoints.declared import devices_of, on_devices
from ..compat.modules import TRANSPARENT
from ..compat.runners import replaced_function
from .part import RunPart

_WEIGHTS = ('state_dict', 'ema_state_dict')


class Devices(RunPart):
    def attach(self, stack: ExitStack) -> None:
        stack.enter_context(replaced_function('weights_to_cpu', _any_weights_to_cpu))

    def before_save(self, checkpoint: dict[str, Any], record: dict[str, Any]) -> None:
        # MMEngine has already copied these to the CPU.
        originals = {f'info:{k}': v for k, v in self.runner.message_hub.runtime_info.items()}
        for name, module in self.runner.model.named_modules(remove_duplicate=False):
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                originals[_label(f'{name}._extra_state')] = module.get_extra_state()
        record['devices'] = {
            label: devices_of(originals.get(label, holder[key]))
            for label, holder, key in _users_entries(checkpoint)
        }


def restore_devices(checkpoint: dict[str, Any], record: dict[str, Any]) -> None:
    """In a checkpoint of stock MMEngine, all tensors go to the device, as they do there."""
    default = 'cpu' if 'version' in record else get_device()
    for label, holder, key in _users_entries(checkpoint):
        holder[key] = on_devices(holder[key], record.get('devices', {}).get(label, []), default)


def _users_entries(checkpoint: dict[str, Any]) -> Iterator[tuple[str, dict, str]]:
    """Yield what hooks may have added, and extra state: a label, the dict, and the key in it."""
    for key in checkpoint.keys() - {*_WEIGHTS, 'optimizer', 'message_hub'}:
        yield key, checkpoint, key
    infos = checkpoint.get('message_hub', {}).get('runtime_info', {})
    yield from ((f'info:{key}', infos, key) for key in infos)
    for weights in (checkpoint.get(key, {}) for key in _WEIGHTS):
        yield from ((_label(key), weights, key) for key in weights if key.endswith('_extra_state'))


def _label(key: str) -> str:
    return '.'.join(part for part in key.split('.') if part not in ('', 'module', *TRANSPARENT))


def _any_weights_to_cpu(weights: dict) -> dict:
    """MMEngine's function fails on a plain dict, which a model's own `state_dict` may return."""
    return weights_to_cpu(OrderedDict(weights) if type(weights) is dict else weights)
