"""Whether an optimizer still works when it sees only a share of the model.

A class may declare that. Any other is tried on small tensors.
"""

import contextlib
import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from mmengine.device import get_device
from torch import Tensor
from torch.optim import Optimizer

from ..checks import ConfigError
from ..grouping.groups import params_of
from ..update.engines import engine_of
from ..update.modes import has_modes
from ..update.part import Part
from .arguments import OptimizerSpec

_SIDE = 256  # Adafactor and its kin treat smaller matrices element by element
_PIECE = 8192
_ALL_ENGINES = ('FSDP1', 'FSDP2', 'DeepSpeed', 'ColossalAI')
#: The engines under which a class and its subclasses work, where a trial cannot tell. A user's
#: class declares the same in an attribute `works_under`.
_WORKS_UNDER = {
    'mmoptim_ext.FastLamb': ('FSDP1', 'FSDP2'),
    'mmoptim_ext.FastMuon': ('FSDP2',),
    'mmoptim_ext.ZeroShardedOptimizer': (),
    'torch.ZeroRedundancyOptimizer': (),
    'torch.LBFGS': (),
    'deepspeed.DeepSpeedCPUAdam': _ALL_ENGINES,
    'deepspeed.FusedAdam': _ALL_ENGINES,
    'deepspeed.FusedLamb': (),
    'deepspeed.OnebitLamb': (),
}


def require_elementwise(optimizer: Optimizer, cfg: Mapping[str, Any], engine: str) -> None:
    """Refuse an optimizer, built from `cfg`, whose step on pieces of tensors would be wrong."""
    name = type(optimizer).__name__
    if (engines := _declared_engines(type(optimizer))) is not None:
        works = engine in engines
    else:
        params = params_of(optimizer.param_groups)  # ZeRO-3 empties the groups between steps
        device = params[0].device if params else torch.device(get_device())
        with _trial(name, engine, f'works_under = ({engine!r},)'):
            works = _is_elementwise(OptimizerSpec(cfg), device)
    if not works:
        raise ConfigError(
            f'{name} needs whole tensors, but {engine} hands the optimizer pieces of them. Use '
            'DDP, or an optimizer such as AdamW. FastLamb and FastMuon work under FSDP2Strategy.'
        )


def couples_tensors(spec: OptimizerSpec, device: torch.device) -> bool:
    """Say whether it keeps a statistic over all tensors, as Prodigy does for its step size."""
    if 'couples_tensors' in vars(spec.cls):  # not inherited, since a subclass may add clipping
        return spec.cls.couples_tensors
    if spec.cls is torch.optim.SparseAdam:  # it refuses the trial's dense gradients
        return False
    with _trial(spec.cls.__name__, 'ZeRO', 'couples_tensors = False'):
        return not torch.equal(_reference(spec, device), _movement(spec, device, pull=1000.0))


def _declared_engines(cls: type) -> Collection[str] | None:
    for base in cls.__mro__:
        package = base.__module__.partition('.')[0]
        engines = vars(base).get('works_under', _WORKS_UNDER.get(f'{package}.{base.__name__}'))
        if engines is not None:
            return engines
    return None


@contextlib.contextmanager
def _trial(name: str, engine: str, declaration: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # optimizers raise all kinds
        raise ConfigError(
            f'Cannot check that {name} works under {engine}, as a trial step failed: {error}\n'
            f'Use DDP. If you know that it works, set `{declaration}` in its class.'
        ) from error


def _is_elementwise(spec: OptimizerSpec, device: torch.device) -> bool:
    """Check that a flat piece of a matrix moves as it does inside the matrix."""
    expected = _reference(spec, device)[:_PIECE]
    try:
        piece = _movement(spec, device, pull=1000.0, as_piece=True)
    except Exception:  # it took the matrix, so it refuses flat tensors
        return False
    return bool((piece - expected).norm() <= 1e-5 * expected.norm())


def _reference(spec: OptimizerSpec, device: torch.device) -> Tensor:
    first, again = _movement(spec, device), _movement(spec, device)
    if not first.any() or not torch.equal(first, again):
        raise RuntimeError('its steps are zero or random.')
    return first


def _movement(
    spec: OptimizerSpec, device: torch.device, pull: float = 0.1, as_piece: bool = False
) -> Tensor:
    """Return how far a few steps move a matrix, or a flat piece of it.

    A second matrix trains beside it, with a loss that is weighted by `pull`.
    """
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(2, _SIDE, _SIDE, generator=generator, dtype=torch.float32, device='cpu')
    start, target = 0.01 * noise[0].to(device), 10 * noise[1].to(device)
    # Each row's gradient is orthogonal to it, as before a norm layer. Only then does AdamP act.
    target -= start * (target * start).sum(1, keepdim=True) / start.square().sum(1, keepdim=True)
    other = start[:4].clone().requires_grad_()
    if as_piece:
        start, target = start.flatten()[:_PIECE], target.flatten()[:_PIECE]
    watched = start.clone().requires_grad_()

    @torch.enable_grad()
    def closure() -> Tensor:
        watched.grad = other.grad = None
        loss = (watched - target).square().sum() / _SIDE**2 + pull * (other - pull).square().mean()
        loss.backward()
        return loss

    # Rounding would hide the differences at a small lr. With no decay, LARS is plain SGD.
    overrides = {'weight_decay': 0.1} if 'weight_decay' in spec.defaults else {}
    if isinstance(spec.arguments.get('lr'), int | float):
        overrides['lr'] = 1.0
    with torch.random.fork_rng([device] if device.type == 'cuda' else []):
        optimizer = spec.build([{'params': [watched, other]}], **overrides)
        if has_modes(optimizer):
            optimizer.train()
        step_arguments = [closure] if inspect.signature(optimizer.step).parameters else []
        for _ in range(8):
            closure()  # some optimizers ignore theirs
            optimizer.step(*step_arguments)
    return (watched.detach() - start).flatten()


class StockEngine(Part):
    """For MMEngine's own DeepSpeed and ColossalAI wrappers, whose engines replace the tensors."""

    def __init__(self, optimizer_cfg: Mapping[str, Any]) -> None:
        self.optimizer_cfg = optimizer_cfg

    def on_attach(self) -> None:
        for group in self.controller.optimizer.param_groups:
            group.pop('param_names', None)  # partial offload adds these groups to nameless ones
        self.had_matrices = any(param.ndim > 1 for param in self.controller.params())

    def on_start(self) -> None:
        if self.had_matrices and all(param.ndim < 2 for param in self.controller.params()):
            engine = str(engine_of(self.controller.wrapper))
            require_elementwise(self.controller.optimizer, self.optimizer_cfg, engine)
