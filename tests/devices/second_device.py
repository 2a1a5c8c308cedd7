"""A second device for machines with no GPU.

Its tensors are on `meta`, and each of their storages has a twin on the CPU that holds the values.
Every operation runs on the twins. Like CUDA, it refuses to mix devices, and it notes each place
where the host would wait for the device. Its tensors can be saved. It has no autocast, collectives
or streams.
"""

import contextlib
import traceback
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map

from mmoptim_ext.kernels import routes

DEVICE = torch.device('meta')
COPIES = ('_to_copy', 'copy_')
# These hand the host a value, or a shape that depends on values.
READS = ('_local_scalar_dense', 'allclose', 'equal', 'masked_select', 'nonzero', '_unique2')


def caller():
    """Name the innermost line that is neither torch's nor this file's."""
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get('__name__', '')
        if module.partition('.')[0] not in ('torch', __name__):
            break
    return f'{module}:{frame.f_lineno}'


def is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device == DEVICE


def geometry(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits = []
        self._partners = {}  # of each storage, in both directions; none is ever freed

    def across(self, tensor):
        """Return the twin of a tensor on the device, or the other way round."""
        storage = tensor.untyped_storage()
        device = 'cpu' if is_on_device(tensor) else DEVICE
        if storage._cdata not in self._partners:
            assert device == DEVICE, 'This meta tensor has no values.'
            partner = torch.empty(storage.nbytes(), dtype=torch.uint8, device=device)
            self._partners[storage._cdata] = partner.untyped_storage()
            self._partners[partner.untyped_storage()._cdata] = storage
        empty = torch.empty(0, dtype=tensor.dtype, device=device)
        return empty.set_(self._partners[storage._cdata], *geometry(tensor))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.overloadpacket.__name__
        tensors = [v for v in tree_flatten((args, kwargs))[0] if isinstance(v, torch.Tensor)]
        reads_device = any(map(is_on_device, tensors))
        writes_device = kwargs['device'] == DEVICE if kwargs.get('device') else reads_device
        if not (reads_device or writes_device):
            return func(*args, **kwargs)

        if name in COPIES:
            ends = {*map(is_on_device, tensors)} | {writes_device}
            if len(ends) == 2 and not (kwargs.get('non_blocking') or any(args[2:])):
                self.waits.append(caller())
        elif reads_device:
            self._check_devices(func, args, tensors)
            has_mask = name == 'index' and any(t.dtype is torch.bool for t in tensors[1:])
            if name in READS or has_mask:
                self.waits.append(caller())

        if kwargs.get('device'):
            kwargs['device'] = torch.device('cpu')
        twins = {id(t): self.across(t) if is_on_device(t) else t for t in tensors}
        args, kwargs = tree_map(lambda value: twins.get(id(value), value), (args, kwargs))
        result = func(*args, **kwargs)
        originals = {id(twins[id(t)]): t for t in tensors}

        def hand_back(value):
            if id(value) in originals and name != '_to_copy':
                original = originals[id(value)]
                if geometry(original) != geometry(value):  # as after `squeeze_`
                    original.as_strided_(value.shape, value.stride(), value.storage_offset())
                return original
            is_new = isinstance(value, torch.Tensor) and writes_device
            return self.across(value) if is_new else value

        return tree_map(hand_back, result)

    def _check_devices(self, func, args, tensors):
        """CUDA takes a tensor with no dimensions from the CPU, if it only reads it."""
        is_in_place = func.overloadpacket.__name__.endswith('_')
        written = tree_flatten(args[0])[0] if is_in_place else []
        must_be_on_device = [*written, *(tensor for tensor in tensors if tensor.ndim)]
        if not all(map(is_on_device, must_be_on_device)):
            raise AssertionError(f'{func} mixes devices, at {caller()}.')


class Functions(TorchFunctionMode):
    """For what torch does to meta tensors without an operation."""

    def __init__(self, operations):
        super().__init__()
        self.operations = operations

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func == torch.Tensor.is_meta.__get__:
            return False
        if func is torch.Tensor.data_ptr and is_on_device(args[0]):
            return args[0].untyped_storage()._cdata + args[0].storage_offset()
        if func in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor):
            own = args[0].device if func is torch.Tensor.new_tensor else 'cpu'
            is_from_host = not isinstance(args[-1], torch.Tensor)
            if is_from_host and torch.device(kwargs.get('device') or own) == DEVICE:
                dtype = {'dtype': args[0].dtype} if func is torch.Tensor.new_tensor else {}
                return torch.tensor(args[-1], **dtype | kwargs | {'device': 'cpu'}).to(DEVICE)
        return func(*args, **kwargs)


def pickled_with_values(tensor, protocol, stock=torch.Tensor.__reduce_ex__):
    return stock(tensor.cpu() if is_on_device(tensor) else tensor, protocol)


@contextlib.contextmanager
def second_device():
    """Make it MMEngine's device. Yield a list, which gets the source line of each wait."""
    operations = Operations()
    with (
        mock.patch('mmengine.device.utils.DEVICE', DEVICE.type),
        mock.patch.object(routes, 'FUSED_DEVICES', ('cpu', DEVICE.type)),
        mock.patch.dict(routes._verdicts),  # what is found out about this device holds only in here
        mock.patch.object(torch.Tensor, '__reduce_ex__', pickled_with_values),
        Functions(operations),
        operations,
    ):
        yield operations.waits
