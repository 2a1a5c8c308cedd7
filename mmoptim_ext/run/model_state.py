"""The tensors of a model that rank 0's `state_dict` does not hold."""

import zlib
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..checkpoints.fitting import keys_by_tensor
from ..checkpoints.weights import plain_name
from ..checks import some
from ..compat.averaging import saved_buffers
from ..compat.fsdp import is_sharded
from ..ema.stock import ema_hooks
from ..grouping.tensors import join, list_tensors, modules_by_path, unwrap
from ..kernels.master import HALVES
from . import ranks
from .part import RunPart


def _is_whole(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized
    return is_dense and not (is_lazy(tensor) or tensor.is_meta or is_sharded(tensor))


def checksum(tensor: Tensor) -> int | None:
    if not _is_whole(tensor):
        return None
    return zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def _sample(tensor: Tensor) -> Tensor:
    """Copy a few values of a weight, or none if it is sharded or quantized."""
    is_plain = type(tensor) is nn.Parameter and tensor.dtype in (torch.float32, *HALVES)
    flat = tensor.detach().flatten() if is_plain and _is_whole(tensor) else torch.empty(0)
    return flat[:: len(flat) // 64 + 1].to('cpu', torch.float32, copy=True)


def left_out(model: nn.Module, keys: Iterable[str]) -> dict[str, Tensor]:
    """Return the frozen weights that a `state_dict` with these keys lacks, as LoRA's does."""
    absent = (tensor for tensor, key in keys_by_tensor(model, keys).items() if key is None)
    return {tensor.name: tensor.param for tensor in absent if not tensor.param.requires_grad}


def comparable_checksums(model: nn.Module, saved: Mapping[str, Any]) -> dict[str, int | None]:
    """Return the model's checksums of the weights for which there is a saved one."""
    tensors = (t for t in list_tensors(model) if saved.get(t.name) is not None)
    return {tensor.name: checksum(tensor.param) for tensor in tensors if _is_whole(tensor.param)}


class TensorKinds(RunPart):
    """Records what a `state_dict` does not tell, such as which weights have never trained."""

    def attach(self, stack: ExitStack) -> None:
        tensors = list_tensors(self.runner.model)
        if self.run.resume:
            saved = set(self.run.resume.record.get('tensors', {}).get('frozen', ()))
            tensors = [tensor for tensor in tensors if tensor.name in saved]
        self._frozen = {t: _sample(t.param) for t in tensors if not t.param.requires_grad}

    def before_train_iter(self) -> None:
        self._frozen = {t: first for t, first in self._frozen.items() if not t.param.requires_grad}

    def before_save(self, checkpoint: dict[str, Any], record: dict[str, Any]) -> None:
        self.before_train_iter()
        # A momentum teacher moves without gradients. Merging and unmerging an adapter only rounds.
        samples = ((t, first, _sample(t.param)) for t, first in self._frozen.items())
        frozen = [t for t, a, b in samples if a.shape == b.shape and a.allclose(b, atol=1e-6)]
        model = unwrap(self.runner.model)
        modules = modules_by_path(model).items()
        keys = keys_by_tensor(self.runner.model, checkpoint.get('state_dict', ()))
        record['tensors'] = dict(
            unsaved=[tensor.name for tensor, key in keys.items() if key is None],
            frozen=[name for tensor in frozen for name in tensor.names],
            buffers=[join(path, name) for path, m in modules for name in saved_buffers(m)],
            wrapped=[
                plain_name(path)
                for path, module in model.named_modules()
                if isinstance(module, nn.parallel.DistributedDataParallel)
            ],
        )


class LeftOutWeights(RunPart):
    """Checks that frozen weights which a checkpoint leaves out are the same at the resume."""

    def __init__(self) -> None:
        self._checksums: dict[str, int | None] = {}  # worked out once, since the weights are frozen

    def before_save(self, checkpoint: dict[str, Any], record: dict[str, Any]) -> None:
        if not checkpoint.get('state_dict'):
            return
        weights = left_out(self.runner.model, checkpoint['state_dict'])
        for name, param in weights.items():
            if name not in self._checksums:
                self._checksums[name] = checksum(param)
        record['left_out'] = {name: self._checksums[name] for name in weights}

    def before_train(self) -> None:
        saved = self.run.resume.record.get('left_out') if self.run.resume else None
        if not saved or self.runner.rank:
            return
        self._checksums = comparable_checksums(self.runner.model, saved)
        if others := [name for name, now in self._checksums.items() if now != saved[name]]:
            self.run.report.inexact(
                f'the checkpoint leaves out frozen weights ({some(others)}), and they differ from '
                "the saved run's. Point load_from or init_cfg to the file that it started from"
            )
        elif len(self._checksums) == len(saved):
            self.run.report.facts.append('the frozen weights that it leaves out are unchanged')


class Buffers(RunPart):
    """Saves a buffer, such as BatchNorm's statistics, wherever the weights would not restore it.

    Rank 0 keeps those that have changed and are not in the `state_dict`. Any other rank keeps
    those that differ from rank 0's.
    """

    name = 'buffers'

    def _buffers(self) -> dict[str, Tensor]:
        """Names start with '0.' in the model, and with '1.' and so on in EMAHook's copies."""
        averages = [hook.ema_model for hook in ema_hooks(self.runner)]
        models = [unwrap(self.runner.model), *(m for m in averages if isinstance(m, nn.Module))]
        named = (item for i, model in enumerate(models) for item in model.named_buffers(str(i)))
        return {name: buffer for name, buffer in named if _is_whole(buffer)}

    def _checksums(self) -> dict[str, int | None]:
        return {name: checksum(buffer) for name, buffer in self._buffers().items()}

    def attach(self, stack: ExitStack) -> None:
        self._known = self._checksums()  # a resume gives a buffer this value by itself

    def prepare_save(self) -> None:
        if self.runner.world_size > 1:
            of_rank_0 = ranks.from_main(self._checksums() if self.runner.rank == 0 else {})
            if self.runner.rank:
                self._known = of_rank_0

    def state_dict(self) -> dict[str, Any]:
        buffers = self._buffers().items()
        return {n: b.detach().cpu() for n, b in buffers if checksum(b) != self._known.get(n)}

    def before_save(self, checkpoint: dict[str, Any], record: dict[str, Any]) -> None:
        own = record['ranks'][0].get(self.name, {}) if record.get('ranks') else {}
        saved = {key.removeprefix('module.') for key in checkpoint.get('state_dict', ())}  # DDP's
        for name in list(own):
            if not name.startswith('0.') or name[2:].removeprefix('module.') in saved:
                del own[name]

    def before_train(self) -> None:
        if self.run.resume is None:
            return
        saved, buffers = self.run.resume.of_rank_0(self.name) | self.saved, self._buffers()
        fitting = [n for n in saved if n in buffers and saved[n].shape == buffers[n].shape]
        for name in fitting:
            buffers[name].detach().copy_(saved[name])
        if others := [name.partition('.')[2] for name in saved if name not in fitting]:
            self.run.report.inexact(f'some buffers had another shape ({some(others)})')
