"""Muon (Jordan et al. 2024, scaled as in Liu et al. 2025) for hidden matrices, else AdamW."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from mmengine.registry import OPTIMIZERS
from torch import Tensor

from ..checks import ConfigError, count, flag, number, unknown
from ..compat.wrappers import never_compiled
from ..grouping.effects import Rule
from ..grouping.groups import params_of
from ..grouping.rules.hidden import HiddenMatrices, is_matrix
from ..grouping.rules.pieces import MatrixPieces
from ..kernels.fused_step import FusedStep, Group, unpool_counters
from ..logs import log, warn
from ..registry import register
from ..update.closure import run_closure
from . import shards
from .base import Float32StateOptimizer, checked_adam_options
from .newton_schulz import orthogonalize
from .precision import batch_dtype, preferred_dtype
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


class _Member(NamedTuple):
    """One member of a batch: a weight, or a view of one of the matrices in it."""

    weight: Tensor
    grad: Tensor
    momentum: Tensor
    group: Group

    def local(self) -> '_Member':
        """Return this process's part of a sharded member."""
        weight, grad, momentum = (shards.local(tensor, self.weight) for tensor in self[:3])
        return _Member(weight, grad, momentum, self.group)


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
        split: The output dimension is this many equal matrices, or a list gives their sizes.
        stacked: The first dimension counts matrices, such as the experts of a mixture.
        split_fused: Have the constructor set `split` for fused queries, keys and values.
        ns_dtype: 'float32' or 'bfloat16', for the Newton-Schulz steps. None is bfloat16 where that
            is known to be faster, and elsewhere the dtype of the momentum.

    >>> weight = torch.nn.Parameter(torch.zeros(2, 2))
    >>> weight.grad = torch.diag(torch.tensor([30.0, 1.0]))
    >>> FastMuon([weight], lr=1, scale='original', ns_dtype='float32').step()
    >>> weight.data.diag()
    tensor([-0.6970, -1.1288])
    """

    float32_state = ('momentum_buffer',)
    couples_tensors = False  # spares it ZeRO's trial steps, whose log lines would mislead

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
        split: int | Sequence[int] = 1,
        stacked: bool = False,
        split_fused: bool = False,
        ns_dtype: str | None = None,
    ) -> None:
        adamw = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        muon = dict(momentum=momentum, nesterov=nesterov, ns_steps=ns_steps, scale=scale)
        layout = dict(use_muon=use_muon, transposed=transposed, split=split, stacked=stacked)
        self._has_matrices = False
        self._reset_workspace()
        super().__init__(params, _checked(adamw | muon | layout | {'ns_dtype': ns_dtype}))
        if flag('split_fused', split_fused) and all(g['split'] == 1 for g in self.param_groups):
            warn(
                'split_fused=True has split nothing. It needs one of our constructors, and a fused '
                'attention layer that it knows. A rule can set it: options=dict(split=3).'
            )
        undecided = [group for group in self.param_groups if group['use_muon'] is None]
        if len({takes for g in undecided for takes in _takes_muon(g)}) > 1:  # a whole model
            warn(
                'FastMuon gives Muon to every matrix, embeddings and heads too, as its groups do '
                "not set use_muon. Add constructor='GroupedOptimWrapperConstructor' to "
                "optim_wrapper, or make the groups with param_groups(..., optimizer='FastMuon')."
            )

    def _reset_workspace(self) -> None:
        """Make what is neither copied nor saved."""
        self._adamw = _AdamW()
        self._scratch: dict[str, Scratch] = defaultdict(Scratch)
        self._chosen_dtypes: Counter[torch.dtype] = Counter()
        self._has_reported = False

    @staticmethod
    def default_rules(arguments: dict[str, Any]) -> list[Rule]:
        """Return the rules that a constructor adds to the config's."""
        if arguments.get('use_muon') is not None:
            return []
        return [HiddenMatrices(), MatrixPieces(arguments.get('split_fused', False))]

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
        self._reset_workspace()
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
        params = params_of(self.param_groups)
        if self._has_matrices and all(param.ndim < 2 for param in params):
            raise ConfigError(_FLAT_PIECES)
        adamw_groups: list[Group] = []
        alike: dict[tuple, list[_Member]] = defaultdict(list)
        for group in self.param_groups:
            if params and 'default_ns_dtype' not in group:  # saved, so that a resume keeps it
                group['default_ns_dtype'] = preferred_dtype(params[0].device)
            adamw_groups.append(group | {'params': []})
            for param, takes_muon in zip(group['params'], _takes_muon(group)):
                state = self.state.get(param)
                if state and ('momentum_buffer' in state) != takes_muon:  # use_muon has changed
                    state.clear()
                if not takes_muon:
                    adamw_groups[-1]['params'].append(param)
                elif param.grad is not None:
                    for member in self._members(param, group):
                        alike[_batch_key(member)].append(member)

        self._adamw.step(adamw_groups, self.state)
        for members in alike.values():
            first = members[0].weight
            size = max(1, _BATCH // first.numel()) * shards.ranks(first)
            for start in range(0, len(members), size):
                self._step_batch(members[start : start + size])
            if not first.is_cpu or first.numel() > _BATCH:  # a GPU's allocator keeps memory itself
                self._scratch.clear()
        if alike and not self._has_reported:
            self._report(adamw_groups)
        return loss

    def _members(self, param: Tensor, group: Group) -> list[_Member]:
        """Return a member for each matrix in `param`, or one for all if they must be gathered."""
        grad: Any = param.grad
        whole = _Member(param, grad, self._ready_state(param)['momentum_buffer'], group)
        if not group['stacked'] and group['split'] == 1:
            return [whole]
        if layout := shards.layout(param):
            is_by_rows = all(place.is_replicate() or place.is_shard(0) for place in layout[1])
            if not (group['stacked'] and is_by_rows):
                return [whole]
            whole = whole.local()  # each rank holds whole experts, so nothing is exchanged
        pieces = zip(*(_pieces(tensor, group) for tensor in whole[:3]))
        return [_Member(weight, grad, momentum, group) for weight, grad, momentum in pieces]

    def _step_batch(self, members: list[_Member]) -> None:
        """Update members that have the same `_batch_key`."""
        first, options = members[0].weight, members[0].group
        needs_cutting = shards.layout(first) and (options['stacked'] or options['split'] != 1)
        if shards.layout(first):
            members = [member.local() for member in members]
        like = members[0].momentum
        shape = len(members), *like.shape
        batch, updates = self._scratch['updates'].take(shape, like.dtype, like.device)
        for (_, grad, momentum, group), update in zip(members, updates):
            if grad.dtype is not like.dtype:
                grad = update.copy_(grad)
            momentum.lerp_(grad, 1 - group['momentum'])
            torch.lerp(grad, momentum, group['momentum'] if group['nesterov'] else 1, out=update)

        transform = self._orthogonalize_pieces if needs_cutting else self._orthogonalize
        directions = shards.map_whole(lambda whole: transform(whole, options), batch, first)

        # A tensor of rates would be a blocking copy to a GPU, so each group is scaled by a number.
        start = 0
        for _, same_group in itertools.groupby(members, lambda member: id(member.group)):
            group, end = members[start].group, start + len(list(same_group))
            rate = -float(group['lr']) * (1 if needs_cutting else _scale(first, group))
            torch.mul(directions[start:end], rate, out=batch[start:end])
            start = end
        for (weight, _, _, group), update in zip(members, updates):
            # Decay and update are one operation, so that a half-precision weight is rounded once.
            kept = 1 - float(group['lr']) * group['weight_decay']
            torch.add(update, weight, alpha=kept, out=weight)

    def _orthogonalize(self, batch: Tensor, group: Group) -> Tensor:
        """Orthogonalize each tensor of a batch as a matrix (out, everything else)."""
        # For a plain matrix, transposing before and after would change nothing.
        out = 2 if group['transposed'] and batch.ndim > 3 else 1
        batch = batch.transpose(1, out)
        matrices = batch.flatten(2).contiguous()
        if (dtype := _DTYPES.get(group['ns_dtype'])) is None:
            dtype = batch_dtype(matrices, group['default_ns_dtype'])
            self._chosen_dtypes[dtype] += len(matrices)
        matrices = orthogonalize(matrices, group['ns_steps'], dtype, self._scratch)
        return matrices.view(batch.shape).transpose(1, out)

    def _orthogonalize_pieces(self, batch: Tensor, group: Group) -> Tensor:
        """Orthogonalize and scale each matrix in each tensor of a batch, in place."""
        by_shape = defaultdict(list)
        for piece in (piece for tensor in batch for piece in _pieces(tensor, group)):
            by_shape[piece.shape].append(piece)
        for pieces in by_shape.values():
            for piece, direction in zip(pieces, self._orthogonalize(torch.stack(pieces), group)):
                torch.mul(direction, _scale(piece, group), out=piece)
        return batch

    def _report(self, adamw_groups: list[Group]) -> None:
        """Log the dtypes of the first step, and warn of a schedule that does half of its job."""
        self._has_reported = True
        if counts := [f'{n} in {dtype}' for dtype, n in self._chosen_dtypes.items()]:
            log(f'FastMuon orthogonalizes matrices: {", ".join(counts)}. ns_dtype overrides this.')
        if any(
            g['params'] and g.keys() & {'initial_momentum', 'max_momentum'} for g in adamw_groups
        ):
            warn(
                "A momentum schedule moves only one of FastMuon's two momenta. MMEngine's set "
                "Muon's `momentum`, and AdamW's `betas[0]` stays constant. torch's do the reverse."
            )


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


def _batch_key(member: _Member) -> tuple:
    """The lr and the decay are no part of the key, so layer decay does not break up batches."""
    weight, group = member.weight, member.group
    layout = shards.layout(weight)
    key: tuple = weight.shape, weight.dtype, weight.device, layout
    key += group['ns_steps'], group['ns_dtype'], group['transposed']
    if layout:  # it is cut into pieces only once it is gathered
        key += group['stacked'], group['split'], group['scale']
    return key


def _pieces(tensor: Tensor, group: Group) -> Sequence[Tensor]:
    """Return views of the matrices in a weight, or in a tensor of its shape."""
    matrices = tensor.unbind() if group['stacked'] else [tensor]
    split, out = group['split'], 1 if group['transposed'] else 0
    if split == 1:
        return matrices
    cut: Callable = torch.chunk if isinstance(split, int) else torch.split
    return [piece for matrix in matrices for piece in cut(matrix, split, out)]


def _scale(matrix: Tensor, group: Group) -> float:
    rows = matrix.shape[1 if group['transposed'] else 0]
    return _SCALES[group['scale']](rows, matrix.numel() // rows)


def _takes_muon(group: Group) -> list[bool]:
    """Say for each tensor of a group whether it takes Muon, or raise if its shape does not fit."""
    params, use_muon = group['params'], group['use_muon']
    if use_muon is None:
        takes_muon = [is_matrix(p.shape) or (group['stacked'] and p.ndim > 2) for p in params]
    else:
        takes_muon = [use_muon] * len(params)
    for index, param in enumerate(params):
        if takes_muon[index] and (problem := _shape_problem(param.shape, group)):
            name = group['param_names'][index] if 'param_names' in group else 'a tensor'
            raise ConfigError(f'{name} has shape {tuple(param.shape)}, but {problem}.')
    return takes_muon


def _shape_problem(shape: torch.Size, group: Group) -> str | None:
    if len(shape) < 2 or 0 in shape:
        return 'use_muon=True is for matrices. If a rule sets it, add min_ndim=2 to the rule'
    if group['stacked'] and len(shape) < 3:
        return 'stacked=True is for a stack of matrices'
    matrix = shape[1:] if group['stacked'] else shape
    split, outputs = group['split'], matrix[1 if group['transposed'] else 0]
    fits = outputs % split == 0 if isinstance(split, int) else sum(split) == outputs
    return None if fits else f'split={split} does not fit its {outputs} outputs'


def _checked(options: Group) -> Group:
    """Return FastMuon's own options from `options`, or say which is wrong."""
    if options['scale'] not in list(_SCALES):
        raise unknown('scale', options['scale'], _SCALES)
    if options['ns_dtype'] not in (None, *_DTYPES):
        raise unknown('ns_dtype', options['ns_dtype'], _DTYPES)
    if (momentum := number('momentum', options['momentum'], at_most=1)) == 1:
        raise ConfigError('momentum must be below 1, or no gradient ever counts.')
    if 'split_fused' in options:
        raise ConfigError("split_fused is the optimizer's argument. For one group, set split.")
    use_muon, split = options['use_muon'], options['split']
    if isinstance(split, list | tuple):
        split = tuple(count('split', size, at_least=1) for size in split)
    else:
        split = count('split', split, at_least=1)
    return {
        **checked_adam_options(options),
        **{key: options[key] for key in ('scale', 'ns_dtype')},
        **{key: flag(key, options[key]) for key in ('nesterov', 'transposed', 'stacked')},
        'split': split,
        'momentum': momentum,
        'ns_steps': count('ns_steps', options['ns_steps'], at_least=1),
        'use_muon': None if use_muon is None else flag('use_muon', use_muon),
    }
