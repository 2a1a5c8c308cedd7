"""Muon (Jordan et al. 2024, scaled as in Liu et al. 2025) for hidden matrices, else AdamW."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from mmengine.registry import OPTIMIZERS
from torch import Tensor

from ..checks import ConfigError, count, flag, number, unknown
from ..grouping.effects import Rule
from ..grouping.groups import params_of
from ..grouping.rules.muon import HiddenMatrices, MatrixPieces, is_matrix
from ..kernels import shards
from ..kernels.master import REMAINDER
from ..kernels.muon import SCALES, MuonStep
from ..kernels.ns_dtype import DTYPES, preferred_dtype
from ..kernels.steps import TorchStep
from ..kernels.table import Group
from ..logs import warn
from ..registry import register
from .base import TableOptimizer, checked_adam_options

_FLAT_PIECES = (
    'Muon needs whole matrices, but FSDP1 and DeepSpeed hand the optimizer flat pieces of them. '
    'Use ZeroShardedOptimizer or FSDP2 (fully_shard) instead.'
)


@register(OPTIMIZERS)
class FastMuon(TableOptimizer):
    """Muon for the groups with `use_muon`, and AdamW for the others.

        m = lerp(m, g, 1 - momentum);  u = lerp(g, m, momentum) if nesterov else m
        w = (1 - lr * weight_decay) * w - lr * scale * orthogonalize(u)

    Our constructors set `use_muon` from the structure of the model. Half-precision weights get
    float32 moments and master weights.

    Args:
        params: Tensors or groups.
        lr, weight_decay: For both Muon and AdamW.
        betas, eps: For AdamW.
        momentum, nesterov: For Muon.
        ns_steps: The number of Newton-Schulz steps.
        scale: 'adamw' is 0.2 sqrt(max(rows, columns)), which lets AdamW's lr and decay carry over.
            'original' is sqrt(max(1, rows / columns)), and 'spectral' is sqrt(rows / columns).
        use_muon: None gives Muon to matrices and AdamW to all else, and refuses a mix of both.
        transposed: The weights are stored (in, out, ...), as in a transposed convolution.
        split: The output dimension is this many equal matrices, or a list gives their sizes.
        stacked: The first dimension counts matrices, such as the experts of a mixture.
        split_fused: Have the constructor set `split` for fused queries, keys and values.
        ns_dtype: 'float32', 'bfloat16' or 'float16', for the Newton-Schulz steps. None is float16
            on CUDA, bfloat16 on a CPU where that is known to be faster, and else float32.

    >>> weight = torch.nn.Parameter(torch.zeros(2, 2))
    >>> weight.grad = torch.diag(torch.tensor([30.0, 1.0]))
    >>> FastMuon([weight], lr=1, scale='original', ns_dtype='float32').step()
    >>> weight.data.diag()
    tensor([-0.6970, -1.1288])
    """

    leaves_gradients_alone = True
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
        self.stepper, self._adamw = MuonStep(), TorchStep(torch.optim.AdamW)
        super().__init__(params, _checked(adamw | muon | layout | {'ns_dtype': ns_dtype}))
        if flag('split_fused', split_fused) and all(g['split'] == 1 for g in self.param_groups):
            warn(
                'split_fused=True has split nothing. It needs one of our constructors, and a fused '
                'attention layer that it knows. A rule can set it: options=dict(split=3).'
            )
        undecided = [group for group in self.param_groups if group['use_muon'] is None]
        if len({takes for g in undecided for takes in _takes_muon(g)}) > 1:  # a whole model
            raise ConfigError(
                'FastMuon got a whole model, but Muon is only for its hidden matrices. Add '
                "constructor='GroupedOptimWrapperConstructor' to optim_wrapper, or make the groups "
                "with param_groups(..., optimizer='FastMuon'), or set use_muon in each group."
            )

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
        return super().__getstate__() | {'_has_matrices': self._has_matrices, '_adamw': self._adamw}

    def _step(self) -> None:
        # DeepSpeed swaps the tensors after the optimizer is built, and may show one group a step.
        params = params_of(self.param_groups)
        if self._has_matrices and all(param.ndim < 2 for param in params):
            raise ConfigError(_FLAT_PIECES)
        matrices, others = [], []
        for group in self.param_groups:
            if params and 'default_ns_dtype' not in group:  # saved, so that a resume keeps it
                group['default_ns_dtype'] = preferred_dtype(params[0].device)
            members: dict[bool, list[Tensor]] = {True: [], False: []}
            for param, takes_muon in zip(group['params'], _takes_muon(group)):
                members[takes_muon].append(param)
                state = self.state.get(param)
                if state and ('momentum_buffer' in state) != takes_muon:  # use_muon has changed
                    for key in state.keys() - {REMAINDER}:
                        del state[key]
            scheduled = group | _both_momenta(group)
            matrices += [scheduled | {'params': members[True]}] if members[True] else []
            others += [scheduled | {'params': members[False]}] if members[False] else []
        self._adamw.gate, self._adamw.master_weights = (
            self.stepper.gate,
            self.stepper.master_weights,
        )
        self.stepper(matrices, self.state)
        self._adamw(others, self.state)


def _both_momenta(group: Group) -> Group:
    """A momentum schedule sets one of `momentum` and `betas[0]`. Have the other one follow."""
    momentum, (beta1, beta2) = group['momentum'], group['betas']
    if 'max_momentum' in group:  # torch's schedules set `betas[0]`, to values of their own
        return {'momentum': beta1}
    if start := group.get('initial_momentum'):  # MMEngine's move `momentum` away from its start
        return {'betas': (min(beta1 * momentum / start, max(beta1, momentum)), beta2)}
    return {}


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
    if options['scale'] not in list(SCALES):
        raise unknown('scale', options['scale'], SCALES)
    if options['ns_dtype'] not in (None, *DTYPES):
        raise unknown('ns_dtype', options['ns_dtype'], DTYPES)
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
