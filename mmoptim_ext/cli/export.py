"""`mmoptim export`: weights that load without MMEngine and without this package."""

import argparse
import ast
import contextlib
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checkpoints import safetensors
from ..checkpoints.files import DiskFull, in_units, write_atomically
from ..checkpoints.version import read_run
from ..checkpoints.weights import left_out_of, of_module, read_checkpoint, renamed, weights_of
from ..checks import ConfigError, printable, some, unknown
from ..compat.modules import versions_of, with_versions
from ..ema.checkpoint import choose_weights
from ..grouping.tensors import ancestors, leaf_of, parent_of, relative
from ..run.model_state import checksum
from .inspect import open_folder
from .output import writing

_CHUNK = 2**16  # elements that are summed in float64 at a time
_STATISTICS = 'running_mean', 'running_var'  # torch's names, for files that list no buffers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('checkpoints', nargs='+', metavar='CHECKPOINT', help='or a work dir; several are averaged')
    add('-o', '--out', type=Path, required=True, metavar='FILE', help='a .safetensors or a .pth')
    add('--weights', choices=['ema', 'live'], help="by default, the checkpoint's state_dict")
    add('--prefix', metavar='MODULE', help='keep only this module, and strip its name')
    add('--trained-only', action='store_true', help='leave out the weights that never trained')
    add('--dtype', choices=['float32', 'float16', 'bfloat16', 'float64'], help='for the weights')
    add('--trust-checkpoint', action='store_true', help='let a checkpoint run code as it loads')


class _Source:
    """What the flags choose from one file. Its tensors stay on the disk until they are used.

    Attributes:
        buffers: Their names, or None if the file does not list them.
        meta: What the packages' `init_model` and `mmoptim test` read.
    """

    def __init__(self, path: str, args: argparse.Namespace) -> None:
        checkpoint = read_checkpoint(path, trust=args.trust_checkpoint, mmap=True)
        weights_of(checkpoint, path)  # refuses a foreign layout
        choose_weights(checkpoint, args.weights, path)
        self.path, self.weights = path, weights_of(checkpoint, path)
        kinds, left_out = read_run(checkpoint).get('tensors'), left_out_of(checkpoint)
        if args.trained_only:
            if kinds is None:
                raise ConfigError(
                    f'{path} does not say which weights have trained. SafeResumeHook records '
                    'that in the runs that it starts, since release 0.4.'
                )
            frozen = set(kinds['frozen'])
            left_out |= {key: checksum(self.weights[key]) for key in frozen & self.weights.keys()}
            # bitsandbytes saves a weight's scales under its name.
            self.weights = renamed(
                self.weights, lambda key: key if frozen.isdisjoint(ancestors(key)) else None
            )
        if module := (args.prefix or '').rstrip('.'):
            names = {'.'.join(key.split('.')[: module.count('.') + 1]) for key in self.weights}
            modules = names - self.weights.keys()
            if module not in modules:
                raise unknown('module', module, modules or ['(there is none)'])
            self.weights = of_module(self.weights, module)
        self.buffers = kinds and {relative(name, module) for name in kinds['buffers']}
        self.meta = dict(left_out=dict(of_module(left_out, module) if module else left_out))
        for key in ('dataset_meta', 'CLASSES', 'PALETTE'):
            # Only plain data can go along. mmpose's has arrays, and is then read from the config.
            with contextlib.suppress(KeyError, TypeError, ValueError, SyntaxError):
                self.meta[key] = ast.literal_eval(repr(checkpoint['meta'][key]))

    def layout(self) -> dict[str, str]:
        tensors = {key: t for key, t in self.weights.items() if torch.is_tensor(t)}
        for key, tensor in tensors.items():
            if tensor.layout != torch.strided or tensor.is_quantized:
                raise ConfigError(f'{key} is sparse or quantized, and cannot be exported.')
        return {key: f'{tuple(t.shape)} {t.dtype}' for key, t in tensors.items()}

    def refuse_nonfinite(self, key: str, values: Tensor) -> None:
        """A buffer may hold a mask of -inf."""
        may_be_infinite = values.eq(-torch.inf) if self.buffers is None else key in self.buffers
        if not (values.isfinite() | (values.isinf() & may_be_infinite)).all():
            raise ConfigError(f'{key} is not finite in {self.path}. Export an earlier checkpoint.')


def _matching_keys(sources: Sequence[_Source]) -> list[str]:
    first = sources[0].layout()
    for source in sources[1:]:
        layout = source.layout()
        differences = [
            f'{key} is {first.get(key, "missing")} and {layout.get(key, "missing")}'
            for key in first | layout
            if first.get(key) != layout.get(key)
        ]
        if differences:
            raise ConfigError(f'{sources[0].path} and {source.path} differ: {some(differences)}.')
    return list(first)


def _mean(key: str, sources: Sequence[_Source], dtype_name: str | None) -> Tensor:
    """Return a new tensor. Integers and booleans have no mean, so they come from the last file."""
    tensors = [source.weights[key].detach() for source in sources]
    last = tensors[-1]
    if not (last.is_floating_point() or last.is_complex()):
        return last.clone(memory_format=torch.contiguous_format)
    is_buffer = key in (sources[-1].buffers or ()) or leaf_of(key) in _STATISTICS
    keeps_dtype = is_buffer or last.is_complex() or not dtype_name
    dtype = last.dtype if keeps_dtype else getattr(torch, str(dtype_name))
    wide = torch.complex128 if last.is_complex() else torch.float64
    mean = torch.empty(last.shape, dtype=dtype)
    for out, *chunks in zip(*(t.flatten().split(_CHUNK) for t in (mean, *tensors))):
        exact = functools.reduce(torch.add, (chunk.to(wide) for chunk in chunks)) / len(chunks)
        if not out.copy_(exact).to(wide).isfinite().all():
            for source, chunk in zip(sources, chunks):
                source.refuse_nonfinite(key, chunk.to(wide))
            if (out.isinf() & exact.isfinite()).any():
                raise ConfigError(f'{key} has values too large for {dtype_name}. Use a wider one.')
    return mean


def _refuse_to_replace(out: Path, paths: Sequence[str]) -> None:
    """Only a file of weights may be replaced, such as an earlier export."""
    if any(Path(path).exists() and out.samefile(path) for path in paths):
        raise ConfigError(f'{out} is also an input. Choose another name.')
    try:
        checkpoint = read_checkpoint(out, mmap=True)
        weights_of(checkpoint, out)
    except Exception as error:
        raise ConfigError(f'{out} is not replaced, as it cannot be read. {error}') from None
    if 'state_dict' in checkpoint:
        meta = checkpoint.get('meta') or {}
        if checkpoint.keys() - {'state_dict', 'meta'} or 'iter' in meta or 'epoch' in meta:
            raise ConfigError(f'{out} is a checkpoint of a run. Choose another name.')


def _file(path: str) -> str:
    if Path(path).is_dir():
        if not (newest := open_folder(Path(path)).newest()):
            raise ConfigError(f'There is no checkpoint in {path}.')
        print(printable(f'Taking {newest}, as --resume would.'))
        path = newest
    if '://' not in path and not Path(path).is_file():
        raise ConfigError(f'{path} is not a checkpoint file.')
    return path


def _say_what_is_lost(weights: Mapping[str, Any]) -> None:
    if others := [key for key, value in weights.items() if not torch.is_tensor(value)]:
        print(printable(f'Left out, as they are not tensors: {some(others, 20)}. A .pth has them.'))
    # torch's own norm layers are at version 2, and load the same without that.
    newer = {path for path, saved in versions_of(weights).items() if saved.get('version', 1) > 1}
    if newer := newer - {parent_of(key) for key in weights if leaf_of(key) in _STATISTICS}:
        names = some(sorted(path or 'the model' for path in newer))
        print(printable(f'Other programs will not see the `_version` of {names}. A .pth has it.'))


def run(args: argparse.Namespace) -> int:
    out: Path = args.out
    if out.suffix not in (safetensors.SUFFIX, '.pth'):
        raise ConfigError(f'{out} must end in .safetensors or .pth.')
    paths = list(map(_file, args.checkpoints))
    if out.exists():
        _refuse_to_replace(out, paths)
    sources = [_Source(path, args) for path in paths]
    last, weights, by_memory = sources[-1], {}, dict[tuple, Tensor]()
    is_pth = out.suffix == '.pth'
    for key in _matching_keys(sources):
        tensors = (source.weights[key] for source in sources)
        memory = tuple((t.data_ptr(), t.shape, t.stride(), t.dtype) for t in tensors)
        if memory in by_memory:  # safetensors has no ties, and a strict load needs each name
            weights[key] = by_memory[memory] if is_pth else by_memory[memory].clone()
        else:
            weights[key] = by_memory[memory] = _mean(key, sources, args.dtype)
    count = len(weights)
    if is_pth:
        weights = last.weights | weights
    else:
        _say_what_is_lost(last.weights)
    export = dict(state_dict=with_versions(weights, versions_of(last.weights)), meta=last.meta)
    with writing(out):
        try:
            write_atomically(
                out, functools.partial(torch.save if is_pth else safetensors.save, export)
            )
        except DiskFull:
            raise ConfigError(f'No space is left for {out}.') from None
    print(printable(f'Wrote {count} tensors to {out} ({in_units(out.stat().st_size)}).'))
    return 0
