"""What an optimizer class takes, read from its signature."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
from mmengine.optim import BaseOptimWrapper
from mmengine.registry import OPTIMIZERS

from ..checks import ConfigError, number, refuse_unknown, unknown
from ..grouping.effects import Rule
from ..grouping.groups import KERNEL_KEYS, params_of
from ..registry import lookup


def signature_defaults(cls: Any) -> tuple[dict[str, Any], bool]:
    """Return the defaults of the arguments after `params`, and whether `**kwargs` takes more."""
    found: dict[str, Any] = {}
    classes = [c for c in cls.__mro__ if '__init__' in vars(c)] if inspect.isclass(cls) else [cls]
    for owner in classes:
        if owner in (torch.optim.Optimizer, object):
            break
        _, *parameters = inspect.signature(owner).parameters.values()
        for p in parameters:
            if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL):
                has_plain_default = isinstance(p.default, int | float | tuple)
                found.setdefault(p.name, p.default if has_plain_default else None)
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            return found, False
    return found, True


class OptimizerSpec:
    """An optimizer config, with its class found and its arguments checked."""

    def __init__(self, cfg: Mapping[str, Any]) -> None:
        if 'type' not in cfg:
            raise ConfigError("optim_wrapper.optimizer needs a 'type', such as 'AdamW'.")
        with OPTIMIZERS.switch_scope_and_registry(cfg.get('_scope_')):
            self.cls = lookup(OPTIMIZERS, cfg['type'])
            # ZeRO optimizers pass their arguments on to the one that they shard.
            inner = lookup(OPTIMIZERS, cfg.get('optimizer_type'))
        self.arguments = {key: v for key, v in cfg.items() if key not in ('type', '_scope_')}
        self.defaults, is_open = signature_defaults(self.cls)
        if inner is not None:
            inner_defaults, is_open = signature_defaults(inner)
            self.defaults |= inner_defaults
        #: The options that a group may set. None if `**kwargs` hides some of them.
        self.option_names = None if is_open else frozenset(self.defaults)
        self.stepper = inner or self.cls  # the class that makes the updates
        if not is_open and (stray := self.arguments.keys() - self.defaults.keys()):
            key = stray.pop()
            hint = (
                "If it is left over from a base config's optimizer, add _delete_=True to this one."
            )
            if key == 'batch_size_per_gpu':
                hint = "It needs constructor='YOLOOptimWrapperConstructor'."
            error = unknown(f'{self.stepper.__name__} argument', key, self.defaults)
            raise ConfigError(f'{error} {hint}')

    def check_options(self, options: Mapping[str, Any], owner: str) -> None:
        """Check a group's `options` by passing them as arguments, which an optimizer does check."""
        known = self.defaults.keys() - KERNEL_KEYS - {'split', 'stacked'}  # these need real shapes
        options = {key: value for key, value in options.items() if key in known}
        if not options:
            return
        takes = signature_defaults(self.stepper)[0].keys() - KERNEL_KEYS
        configured = {key: value for key, value in self.arguments.items() if key in takes}
        # It is enough that one trial passes. `nesterov=True` needs the config's momentum, while
        # `momentum=0` in one group is valid even if the config has `nesterov=True`.
        alone = {key: configured[key] for key in configured.keys() & {'lr'}} | options
        error = self._refusal(configured | options) if self._refusal(alone) else None
        if error and not self._refusal(configured):  # else the config or our matrix is at fault
            raise ConfigError(f'{self.stepper.__name__} refuses the options of {owner}: {error}')

    def _refusal(self, arguments: dict[str, Any], in_group: bool = False) -> str | None:
        """Build the class on one small matrix, and return its error if it raises one."""
        params = [torch.nn.Parameter(torch.zeros(2, 2))]
        if isinstance(betas := arguments.get('betas'), list | tuple):  # a group may hold (0, 0.9)
            arguments = arguments | {'betas': tuple(float(b) if b == 0 else b for b in betas)}
        try:
            self.stepper([{'params': params}] if in_group else params, **arguments)
        except Exception as error:  # optimizers raise all kinds
            return f'{type(error).__name__}: {error}'
        return None

    def default_rules(self) -> list[Rule]:
        """Return the rules that the class brings in a static `default_rules(arguments)`."""
        return getattr(self.stepper, 'default_rules', lambda _: [])(self.arguments)

    def build(self, groups: list[dict[str, Any]], **overrides: Any) -> Any:
        is_torchs_muon = self.stepper is getattr(torch.optim, 'Muon', None)
        if is_torchs_muon and any(param.ndim != 2 for param in params_of(groups)):
            raise ConfigError(
                "torch's Muon takes only matrices, and this model has other tensors too. "
                "type='FastMuon' gives Muon to the hidden matrices and AdamW to the rest."
            )
        first_argument = next(iter(inspect.signature(self.cls).parameters))
        arguments = self.arguments | overrides
        try:
            return OPTIMIZERS.build({'type': self.cls, **arguments, first_argument: groups})
        except Exception as error:
            if self._refusal(arguments, in_group=True) and not self._refusal(arguments):
                raise ConfigError(
                    f'{self.cls.__name__} takes tensors but not groups, so no rule can reach it. '
                    "Use constructor='DefaultOptimWrapperConstructor' with no paramwise_cfg, or "
                    'let the class accept a list of groups.'
                ) from error
            raise


def check_clipping(wrapper: BaseOptimWrapper) -> None:
    """Check `clip_grad` now. MMEngine would find a mistake at the first update, or never."""
    if getattr(wrapper, 'clip_grad_kwargs', None) and hasattr(wrapper, 'clip_func'):
        names, is_open = signature_defaults(wrapper.clip_func)
        if not is_open:
            refuse_unknown('clip_grad key', wrapper.clip_grad_kwargs, names)
        for key in ('max_norm', 'clip_value'):
            if (limit := wrapper.clip_grad_kwargs.get(key, math.inf)) != math.inf:
                wrapper.clip_grad_kwargs[key] = number(f'clip_grad.{key}', limit, positive=True)
