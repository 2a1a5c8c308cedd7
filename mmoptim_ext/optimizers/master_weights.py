"""`master_weights`: half-precision weights follow a float32 run, or the optimizer is refused."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..checks import ConfigError
from ..kernels.master import HALVES
from ..update.engines import engine_of
from ..update.kernel import replace_step, stepper_of
from ..update.modes import has_modes
from ..update.part import Part
from .arguments import OptimizerSpec
from .zero import ZeroShardedOptimizer

_STEPS = 48


class MasterWeights(Part):
    """Checks again at each start and load, as a model may be cast after the optimizer is built."""

    name = 'master_weights'

    def __init__(self, optimizer_cfg: Mapping[str, Any], is_wanted: bool) -> None:
        self.optimizer_cfg, self.is_wanted = optimizer_cfg, is_wanted
        self._compensated: set[torch.dtype] = set()

    def _halves(self, group: dict[str, Any]) -> list[Tensor]:
        return [p for p in group['params'] if p.dtype in HALVES and p.requires_grad]

    def on_start(self) -> None:
        optimizer = self.controller.optimizer
        self.is_wanted &= not engine_of(self.controller.wrapper)  # it has float32 weights itself
        halves = {p.dtype: p for group in optimizer.param_groups for p in self._halves(group)}
        if self.is_wanted and halves and not stepper_of(optimizer):  # it has `fused` or `foreach`
            is_zero = isinstance(optimizer, ZeroShardedOptimizer)
            replace_step(optimizer.local if is_zero else optimizer)  # type: ignore[attr-defined]
        if stepper := stepper_of(optimizer):
            stepper.master_weights = self.is_wanted
        elif self.is_wanted:
            for dtype in halves.keys() - self._compensated:
                _require_compensation(
                    OptimizerSpec(self.optimizer_cfg), dtype, halves[dtype].device
                )
                self._compensated.add(dtype)

    on_attach = on_start

    def before_load(self, saved: dict[str, Any]) -> None:
        self.on_start()

    def cost(self) -> str | None:
        """Say how much memory `master_weights=False` would save over all ranks."""
        stepper, size = stepper_of(self.controller.optimizer), 0
        groups = self.controller.optimizer.param_groups
        if not (stepper and self.is_wanted and any(map(self._halves, groups))):
            return None
        for group in groups:
            moments = 0 if stepper.is_layerwise else len(stepper.moments(group))
            moments += 2 * (group.get('use_muon') is False)  # FastMuon's AdamW
            size += sum(
                p.numel() * (HALVES[p.dtype].itemsize + 2 * moments) for p in self._halves(group)
            )
        amount = f'{size / 1e9:.2f} GB' if size >= 1e9 else f'{size / 1e6:.3g} MB'
        return (
            f'Half-precision weights get float32 master weights and moments, which cost {amount}. '
            'With optim_wrapper.master_weights=False, small updates are rounded away instead.'
        )


def _require_compensation(spec: OptimizerSpec, dtype: torch.dtype, device: torch.device) -> None:
    """Try whether steps that rounding would lose add up, as under Kahan summation."""
    device = torch.device('cpu') if device.type == 'meta' else device
    # Whatever the size of a step, it is too small for some of these weights.
    start = torch.logspace(-13, 13, 64 * 64, base=2, device=device).to(dtype).view(64, 64)
    try:
        exact, rounded = (_trajectory(spec, start.to(d)) for d in (torch.float32, dtype))
        spacing = start.float() * torch.finfo(dtype).eps
        is_small = exact.diff(dim=0).abs().amax(0) < spacing / 8
        at_risk = is_small & (exact[-1].to(dtype) != start)
        if (rounded[-1] != start)[at_risk].float().mean() > 0.5:
            return
    except Exception:  # optimizers raise all kinds, and then nothing shows that it is right
        pass
    raise ConfigError(
        f'{spec.stepper.__name__} has no master weights, so its small updates to '
        f'{str(dtype).removeprefix("torch.")} weights would be rounded away. Use AdamW, Adam, SGD, '
        "FastLamb or FastMuon; or keep the weights in float32, with type='AutocastOptimWrapper' in "
        'optim_wrapper. To train as it is, set optim_wrapper.master_weights=False.'
    )


def _trajectory(spec: OptimizerSpec, start: Tensor) -> Tensor:
    weight, path = start.clone().requires_grad_(), [start]
    arguments = {key: value for key, value in spec.arguments.items() if key != 'optimizer_type'}
    with torch.random.fork_rng([start.device] if start.is_cuda else []):
        optimizer = spec.stepper([{'params': [weight]}], **arguments)
        optimizer.param_groups[0].update(lr=1e-2, weight_decay=0.0)
        if has_modes(optimizer):
            optimizer.train()
        for _ in range(_STEPS):
            weight.grad = torch.ones_like(weight)
            optimizer.step()
            path.append(weight.detach().clone())
    return torch.stack(path)
