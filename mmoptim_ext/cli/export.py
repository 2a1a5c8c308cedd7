"""`mmoptim export`: weights that load without MMEngine and without this package."""

import argparse
import functools
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from ..checkpoints.files import write_atomically
from ..checkpoints.unpickling import load_checkpoint, peek
from ..checks import ConfigError, printable, some, unknown
from ..ema.checkpoint import live_weights
from ..update.modes import holds_average
from .output import writing

# A mapped file counts as memory until it is closed, so we open the inputs again for each slice.
_SLICES = 16
_CHUNK = 2**16  # elements that are summed in float64 at a time


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('checkpoints', nargs='+', type=Path, metavar='CHECKPOINT', help='several are averaged')
    add('-o', '--out', type=Path, required=True, metavar='FILE', help='a .safetensors or a .pth')
    add('--weights', choices=['ema', 'live'], help="by default, the checkpoint's state_dict")
    add('--prefix', metavar='MODULE', help='keep only this module, and strip its name')
    add('--dtype', choices=['float32', 'float16', 'bfloat16', 'float64'], help='for float tensors')
    add('--trust-checkpoint', action='store_true', help='let a checkpoint run code as it loads')


def _read(path: Path, args: argparse.Namespace) -> dict[str, Any]:
    """Return the entries that the flags choose. Their tensors stay on the disk until used."""
    mmap = zipfile.is_zipfile(path)  # torch cannot map its format from before 1.6
    checkpoint = load_checkpoint(str(path), trust=args.trust_checkpoint, mmap=mmap)
    weights = checkpoint.get('state_dict', checkpoint) if isinstance(checkpoint, dict) else {}
    if not any(map(torch.is_tensor, weights.values())):
        raise ConfigError(f'{path} has no weights: it is no state_dict, and has no such key.')
    has_ema = 'ema_state_dict' in checkpoint
    stored = 'ema' if has_ema or holds_average(checkpoint.get('optimizer')) else 'live'
    if has_ema and args.weights == 'live':
        weights = {**weights, **live_weights(checkpoint)}
    elif args.weights not in (None, stored):
        raise ConfigError(f'{path} has no {args.weights} weights. Leave --weights out.')
    if all(key.startswith('module.') for key in weights):  # FlexibleRunner keeps DDP's prefix
        weights = _of_module(weights, 'module')
    return _of_module(weights, args.prefix.rstrip('.')) if args.prefix else weights


def _of_module(weights: Mapping[str, Any], module: str) -> dict[str, Any]:
    prefix = f'{module}.'
    kept = {key.removeprefix(prefix): weights[key] for key in weights if key.startswith(prefix)}
    if not kept:
        names = {'.'.join(key.split('.')[: prefix.count('.')]) for key in weights}
        raise unknown('module', module, names - weights.keys() or ['(there is none)'])
    return kept


def _plan(args: argparse.Namespace) -> dict[str, str]:
    """Check that the checkpoints match. Map each tensor's name to the first that it is tied to."""
    sources = [_read(path, args) for path in args.checkpoints]
    layouts = [
        {key: f'{tuple(t.shape)} {t.dtype}' for key, t in weights.items() if torch.is_tensor(t)}
        for weights in sources
    ]
    first = layouts[0]
    for path, layout in zip(args.checkpoints, layouts):
        differences = [
            f'{key} is {first.get(key, "missing")} and {layout.get(key, "missing")}'
            for key in first | layout
            if first.get(key) != layout.get(key)
        ]
        if differences:
            raise ConfigError(f'{args.checkpoints[0]} and {path} differ: {some(differences)}.')
    if others := [key for key in sources[0] if key not in first]:
        print(printable(f'Left out, as they are not tensors: {some(others, 20)}.'))
    by_memory: dict[tuple, str] = {}
    tied_to = {}
    for key in first:
        tensors = [weights[key] for weights in sources]
        if any(t.layout != torch.strided or t.is_quantized for t in tensors):
            raise ConfigError(f'{key} is a sparse or quantized tensor, which cannot be exported.')
        memory = tuple((t.data_ptr(), t.shape, t.stride(), t.dtype) for t in tensors)
        tied_to[key] = by_memory.setdefault(memory, key) if tensors[0].numel() else key
    return tied_to


def _mean(key: str, tensors: Sequence[Tensor], dtype_name: str | None) -> Tensor:
    """Return a new tensor. Integers and booleans have no mean, so they come from the last file."""
    last = tensors[-1].detach()
    if not (last.is_floating_point() or last.is_complex()):
        return last.clone(memory_format=torch.contiguous_format)
    dtype = getattr(torch, dtype_name) if dtype_name and last.is_floating_point() else last.dtype
    wide = torch.complex128 if last.is_complex() else torch.float64
    mean = torch.empty(last.shape, dtype=dtype)
    for out, *chunks in zip(*(t.detach().flatten().split(_CHUNK) for t in (mean, *tensors))):
        exact = functools.reduce(torch.add, (chunk.to(wide) for chunk in chunks)) / len(chunks)
        out.copy_(exact)
        if dtype != last.dtype and (out.isinf() & exact.isfinite()).any():
            raise ConfigError(f'{key} has values too large for {dtype_name}. Use a wider dtype.')
    return mean


def _means(keys: Sequence[str], args: argparse.Namespace) -> tuple[dict[str, Tensor], list[str]]:
    """Return the means, and the names of the integer tensors that differ between the files."""
    means, uneven = {}, []
    size = len(keys) // _SLICES + 1
    for start in range(0, len(keys), size):
        sources = [_read(path, args) for path in args.checkpoints]
        for key in keys[start : start + size]:
            tensors = [weights[key] for weights in sources]
            means[key] = mean = _mean(key, tensors, args.dtype)
            is_integer = not (mean.is_floating_point() or mean.is_complex())
            if is_integer and not all(map(mean.equal, tensors)):
                uneven.append(key)
    return means, uneven


def _save_safetensors(weights: dict[str, Tensor], file: BinaryIO) -> None:
    import safetensors.torch  # not at the top: the other commands work without it

    try:
        safetensors.torch.save_file(weights, file.name, metadata=dict(format='pt'))
    except (safetensors.SafetensorError, KeyError) as error:  # KeyError: a dtype that it lacks
        raise ConfigError(f'safetensors cannot write these weights: {error}') from None
    # The library puts a new file in the place of ours, which only its owner could read.
    os.chmod(file.name, os.fstat(file.fileno()).st_mode)


def run(args: argparse.Namespace) -> int:
    out: Path = args.out
    if out.suffix not in ('.safetensors', '.pth'):
        raise ConfigError(f'{out} must end in .safetensors or .pth.')
    for path in args.checkpoints:
        if not path.is_file():
            raise ConfigError(f'{path} is not a checkpoint file.')
        if out.exists() and out.samefile(path):
            raise ConfigError(f'{out} is also an input. Choose another name.')
    if 'meta' in (peek(str(out)) or {}):
        raise ConfigError(f'{out} is a checkpoint of a run. Choose another name.')

    tied_to = _plan(args)
    means, uneven = _means(list(dict.fromkeys(tied_to.values())), args)
    weights = {key: means[first] for key, first in tied_to.items()}
    tied = [key for key, first in tied_to.items() if key != first]
    with writing(out):
        if out.suffix == '.pth':
            write_atomically(out, lambda file: torch.save(dict(state_dict=weights), file))
        else:
            # safetensors has no ties. With a copy under each name, a strict load still works.
            weights |= {key: weights[key].clone() for key in tied}
            write_atomically(out, lambda file: _save_safetensors(weights, file))

    if tied:
        print(printable(f'Tied, and written under each name: {some(tied)}.'))
    if uneven:
        print(printable(f'Integers, taken from {args.checkpoints[-1]}: {some(sorted(uneven))}.'))
    print(printable(f'Wrote {len(weights)} tensors to {out} ({out.stat().st_size / 1e6:.1f} MB).'))
    return 0
