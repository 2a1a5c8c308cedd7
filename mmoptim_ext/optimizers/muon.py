"""Muon (Jordan et al. 2024, scaled as in Liu et al. 2025) for hidden matrices, else AdamW."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from mmengine.registry import OPTIMIZERS
from torch import Tensor

from ..checks import ConfigError, count, flag, number, unknown
from ..compat.wrappers import never_compiled
from ..grouping.effects import Rule
from ..grouping.rules.hidden import HiddenMatrices, is_matrix
from ..kernels.fused_step import FusedStep, Group, unpool_counters
from ..logs import warn
from ..registry import register
from ..runtime.closure import run_closure
from . import shards
from .base import Float32StateOptimizer, checked_adam_options
from .newton_schulz import fastest_dtype, orthogonalize
from .scratch import Scratch

_SCALES: dict[str, Callable[[int, int], float]] = {
    'adamw': lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    'original': lambda rows, columns: math.sqrt(max(1, rows / columns)),
    'spectral': lambda rows, columns: math.sqrt(rows / columns),
}
_DTYPES = {'float32': torch.float32, 'bfloat16': torch.bfloat16}
_BATCH = 2**22  # elements that a process orthogonalizes at once
_FLAT_PIECES = (
    'Muon needs whole matrices, but FSDP1 and DeepSpeed hand the optimizer flat pieces of them. '
    'Use ZeroShardedOptimizer or FSDP2 (fully_shard) instead.'
)


@register(OPTIMIZERS)
class FastMuon(Float32StateOptimizer):
    """Muon for the groups with `use_muon`, and AdamW for the others.

        m = lerp(m, g, 1 - momentum);  u = lerp(g, m, momentum) if nesterov else m
        w = (1 - lr * weight_decay) * w - lr * scale * orthogonalize(u)

    Our constructors set `use_muon` from the structure of the model. The momentum is float32 beside
    half-precision weights.

    Args:
        params: Tensors or groups.
        lr, weight_decay: For both Muon and AdamW.
        betas, eps: For AdamW.
        momentum, nesterov: For Muon.
        ns_steps: The number of Newton-Schulz steps.
        scale: 'adamw' is 0.2 sqrt(max(rows, columns)), which lets AdamW's lr and decay carry over.
            'original' is sqrt(max(1, rows / columns)), and 'spectral' is sqrt(rows / columns).
        use_muon: None gives Muon to every matrix, embeddings and heads too.
        transposed: The weights are stored (in, out, ...), as in a transposed convolution.
        ns_dtype: 'float32' or 'bfloat16', for the Newton-Schulz steps. None is bfloat16 on a
            device that is faster in it, and elsewhere the dtype of the momentum.

    >>> weight = torch.nn.Parameter(torch.zeros(2, 2))
    >>> weight.grad = torch.diag(torch.tensor([30.0, 1.0]))
    >>> FastMuon([weight], lr=1, scale='original').step()
    >>> weight.data.diag()
    tensor([-0.6970, -1.1288])
    """

    float32_state = ('momentum_buffer',)

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[Group],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        scale: str = 'adamw',
        *,
        use_muon: bool | None = None,
        transposed: bool = False,
        ns_dtype: str | None = None,
    ) -> None:
        adamw = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        muon = dict(momentum=momentum, nesterov=nesterov, ns_steps=ns_steps, scale=scale)
        further = dict(use_muon=use_muon, transposed=transposed, ns_dtype=ns_dtype)
        self._adamw = _AdamW()
        self._scratch: dict[str, Scratch] = defaultdict(Scratch)
        self._has_matrices = False
        super().__init__(params, _checked(adamw | muon | further))
        undecided = (p for g in self.param_groups if g['use_muon'] is None for p in g['params'])
        if len({is_matrix(param.shape) for param in undecided}) > 1:  # a whole model, it seems
            warn(
                'FastMuon gives Muon to every matrix, embeddings and heads too, as its groups do '
                "not set use_muon. Add constructor='GroupedOptimWrapperConstructor' to "
                "optim_wrapper, or make the groups with param_groups(..., optimizer='FastMuon')."
            )

    @staticmethod
    def default_rules(arguments: dict[str, Any]) -> list[Rule]:
        """Return the rules that a constructor applies before all others."""
        return [HiddenMatrices()] if arguments.get('use_muon') is None else []

    def add_param_group(self, param_group: Group) -> None:
        param_group.update(_checked(self.defaults | param_group))
        super().add_param_group(param_group)
        if param_group['use_muon'] is not False:
            if any(map(shards.is_flat_piece, param_group['params'])):
                raise ConfigError(_FLAT_PIECES)
            self._has_matrices |= any(_takes_muon(param_group))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {'_has_matrices': self._has_matrices}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._adamw, self._scratch = _AdamW(), defaultdict(Scratch)
        for group in self.param_groups:
            group.update(self.defaults | group)

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        unpool_counters(saved['state'])
        return saved

    @never_compiled
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = run_closure(closure)

        # DeepSpeed swaps the tensors after the optimizer is built, and may show one group a step.
        params = (param for group in self.param_groups for param in group['params'])
        if self._has_matrices and all(param.ndim < 2 for param in params):
            raise ConfigError(_FLAT_PIECES)
        adamw_groups: list[Group] = []
        # The lr and the decay are no part of the key, so layer decay does not break up batches.
        alike: dict[tuple, list[tuple[Tensor, Tensor, Group]]] = defaultdict(list)
        for group in self.param_groups:
            adamw_groups.append(group | {'params': []})
            options = group['ns_steps'], group['ns_dtype'], group['transposed']
            for param, takes_muon in zip(group['params'], _takes_muon(group)):
                state = self.state.get(param)
                if state and ('momentum_buffer' in state) != takes_muon:  # use_muon has changed
                    state.clear()
                if not takes_muon:
                    adamw_groups[-1]['params'].append(param)
                elif param.grad is not None:
                    momentum = self._ready_state(param)['momentum_buffer']
                    kind = param.shape, param.dtype, param.device, shards.layout(param)
                    alike[options, kind].append((param, momentum, group))

        self._adamw.step(adamw_groups, self.state)
        for members in alike.values():
            first = members[0][0]
            size = max(1, _BATCH // first.numel()) * shards.ranks(first)
            for start in range(0, len(members), size):
                self._step_batch(members[start : start + size])
            if not first.is_cpu or first.numel() > _BATCH:  # a GPU's allocator keeps memory itself
                self._scratch.clear()
        return loss

    def _step_batch(self, members: list[tuple[Tensor, Tensor, Group]]) -> None:
        """Update tensors that are alike. Each comes with its momentum and its group."""
        first, _, options = members[0]
        slots: list[tuple] = [(param, param.grad, momentum) for param, momentum, _ in members]
        if shards.layout(first):
            slots = [tuple(shards.local(tensor, first) for tensor in slot) for slot in slots]
        groups, like = [group for *_, group in members], slots[0][2]
        shape = len(slots), *like.shape
        batch, updates = self._scratch['updates'].take(shape, like.dtype, like.device)
        for (_, grad, momentum), group, update in zip(slots, groups, updates):
            if grad.dtype is not like.dtype:
                grad = update.copy_(grad)
            momentum.lerp_(grad, 1 - group['momentum'])
            torch.lerp(grad, momentum, group['momentum'] if group['nesterov'] else 1, out=update)

        done = shards.map_whole(lambda whole: self._orthogonalized(whole, options), batch, first)

        rows = first.shape[1 if options['transposed'] else 0]
        columns = first.numel() // rows
        rates = [-float(group['lr']) * _SCALES[group['scale']](rows, columns) for group in groups]
        torch.mul(done, batch.new_tensor(rates).view(-1, *[1] * first.ndim), out=batch)
        for (weight, *_), group, update in zip(slots, groups, updates):
            # In one operation, so that a half-precision weight is rounded once.
            kept = 1 - float(group['lr']) * group['weight_decay']
            torch.add(update, weight, alpha=kept, out=weight)

    def _orthogonalized(self, batch: Tensor, group: Group) -> Tensor:
        """Orthogonalize each tensor of a batch as a matrix (out, everything else)."""
        # For a plain matrix, transposing before and after would change nothing.
        out = 2 if group['transposed'] and batch.ndim > 3 else 1
        batch = batch.transpose(1, out)
        matrices = batch.flatten(2).contiguous()
        dtype = _DTYPES.get(group['ns_dtype']) or fastest_dtype(matrices)
        matrices = orthogonalize(matrices, group['ns_steps'], dtype, self._scratch)
        return matrices.view(batch.shape).transpose(1, out)


class _AdamW:
    """Takes our fused AdamW step on the groups and the state of another optimizer."""

    def __init__(self) -> None:
        self._optimizer = torch.optim.AdamW([{'params': []}])
        self._fused_step = FusedStep()

    def step(self, groups: list[Group], state: dict) -> None:
        defaults = self._optimizer.defaults | {'fused': True}
        self._optimizer.param_groups = [defaults | group for group in groups if group['params']]
        self._optimizer.state = state  # type: ignore[assignment]
        self._fused_step(self._optimizer)


def _takes_muon(group: Group) -> list[bool]:
    """Say for each tensor of a group whether it takes Muon."""
    params, use_muon = group['params'], group['use_muon']
    if use_muon is None:
        return [is_matrix(param.shape) for param in params]
    for index, param in enumerate(params):
        if use_muon and (param.ndim < 2 or not param.numel()):
            name = group['param_names'][index] if 'param_names' in group else 'a tensor'
            raise ConfigError(
                f'use_muon=True is for matrices, but {name} has shape {tuple(param.shape)}. '
                'If a rule sets it, add min_ndim=2 to the rule.'
            )
    return [use_muon] * len(params)


def _checked(options: Group) -> Group:
    """Return FastMuon's own options from `options`, or say which is wrong."""
    if options['scale'] not in list(_SCALES):
        raise unknown('scale', options['scale'], _SCALES)
    if options['ns_dtype'] not in (None, *_DTYPES):
        raise unknown('ns_dtype', options['ns_dtype'], _DTYPES)
    if (momentum := number('momentum', options['momentum'], at_most=1)) == 1:
        raise ConfigError('momentum must be below 1, or no gradient ever counts.')
    use_muon = options['use_muon']
    return {
        **checked_adam_options(options),
        **{key: options[key] for key in ('scale', 'ns_dtype')},
        **{key: flag(key, options[key]) for key in ('nesterov', 'transposed')},
        'momentum': momentum,
        'ns_steps': count('ns_steps', options['ns_steps'], at_least=1),
        'use_muon': None if use_muon is None else flag('use_muon', use_muon),
    }
