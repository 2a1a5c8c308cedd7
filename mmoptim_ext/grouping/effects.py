"""What a rule is, and what it can do to a tensor."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from torch import nn

from ..checks import ConfigError, as_list, count, flag, number, read_numbers
from .groups import NAME_KEYS
from .tensors import TensorInfo, class_names, list_tensors, unwrap


@dataclass(frozen=True)
class Source:
    """The rule that made an effect."""

    label: str = ''  # its name in messages
    key: str | None = None  # the `paramwise_cfg` key behind it


@dataclass(kw_only=True)
class Effect:
    """What one rule does to one tensor, and why.

    Args:
        reason: The text that `explain` shows.
        lr_mult: A factor on the lr. The factors of all rules multiply.
        decay_mult: The same for the weight decay.
        lr: An absolute lr, which overrides all factors. The last rule that gives one wins.
        weight_decay: The same for the weight decay.
        options: Other options of the tensor's group, such as `betas`. The last rule wins.
        group: A name for the group, by which a scheduler can pick it. The last rule wins.
        freeze: Never train the tensor.
        freeze_until: Train it only after this many updates.
        freeze_stats: While the tensor is frozen, hold its BatchNorm's running statistics too.
        source: The rule that made the effect. Leave it out: it is filled in for you.
    """

    reason: str
    lr_mult: float = 1.0
    decay_mult: float = 1.0
    lr: float | None = None
    weight_decay: float | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    group: str | None = None
    freeze: bool = False
    freeze_until: int = 0
    freeze_stats: bool = False
    source: Source = Source()

    def __post_init__(self) -> None:
        self.source = replace(self.source, label=self.source.label or self.reason)
        where = f'{self.reason}:'
        self.lr_mult = number(f'{where} lr_mult', self.lr_mult)
        self.decay_mult = number(f'{where} decay_mult', self.decay_mult)
        if self.lr is not None:
            self.lr = number(f'{where} lr', self.lr)
        if self.weight_decay is not None:
            self.weight_decay = number(f'{where} weight_decay', self.weight_decay)
        if not isinstance(self.options, Mapping):
            raise ConfigError(f'{where} options must be a dict, not {self.options!r}.')
        self.options = read_numbers(self.options)
        for key, value in self.options.items():
            if key in NAME_KEYS or key in ('lr', 'weight_decay'):
                raise ConfigError(f'{where} {key!r} cannot be an option. Move it out of `options`.')
            if any(isinstance(item, float) and math.isnan(item) for item in as_list(value)):
                raise ConfigError(f'{where} the option {key} must be a number, not {value!r}.')
        if self.group is not None and not (isinstance(self.group, str) and self.group):
            raise ConfigError(f'{where} group must be a name, not {self.group!r}.')
        self.freeze = flag(f'{where} freeze', self.freeze)
        self.freeze_until = count(f'{where} freeze_until', self.freeze_until)
        self.freeze_stats = flag(f'{where} freeze_stats', self.freeze_stats)
        if self.freeze_stats and not (self.freeze or self.freeze_until):
            raise ConfigError(f'{where} freeze_stats goes with freeze or freeze_until.')

    def __str__(self) -> str:
        """Say what the effect does.

        >>> str(Effect(reason='head', lr_mult=10, decay_mult=0))
        'head: lr x 10, no decay'
        """
        changes = [
            self.lr_mult != 1 and f'lr x {self.lr_mult:.4g}',
            self.lr is not None and f'lr = {self.lr:.4g}',
            self.decay_mult == 0 and 'no decay',
            self.decay_mult not in (0, 1) and f'decay x {self.decay_mult:.4g}',
            self.weight_decay is not None and f'decay = {self.weight_decay:.4g}',
            *(f'{key} = {value!r}' for key, value in self.options.items()),
            self.group and f'group {self.group!r}',
            self.freeze and 'frozen',
            self.freeze_until and f'frozen for {self.freeze_until} updates',
            self.freeze_stats and 'statistics held',
        ]
        return f'{self.reason}: {", ".join(str(c) for c in changes if c) or "x 1"}'


#: The keys by which a dict in `rules` gives an effect.
EFFECT_KEYS = tuple(f.name for f in fields(Effect) if f.name not in ('reason', 'source'))


class Context:
    """The model as rules see it, and what the rules before have decided."""

    def __init__(self, model: nn.Module) -> None:
        self.model = unwrap(model)
        self.tensors = list_tensors(model)
        self.by_name = {name: tensor for tensor in self.tensors for name in tensor.names}
        self.effects: dict[TensorInfo, list[Effect]] = {tensor: [] for tensor in self.tensors}
        self.layered: set[TensorInfo] = set()  # tensors that already have layer decay
        self.layer_sources: list[str] = []
        self.warnings: list[str] = []
        self.mistakes: list[str] = []  # errors under our constructors, warnings under others
        self.last_checks: list[Callable[[], None]] = []  # run after all the rules

    @cached_property
    def classes(self) -> dict[str, frozenset[str]]:
        """For each tensor name, the classes (and their bases) of all the modules around it."""
        return {
            name: frozenset().union(*(class_names(type(module)) for module in chain))
            for tensor in self.tensors
            for name, chain in zip(tensor.names, tensor.owners)
        }

    def is_frozen(self, tensor: TensorInfo) -> bool:
        return not tensor.param.requires_grad or any(e.freeze for e in self.effects[tensor])

    def has_no_decay(self, tensor: TensorInfo) -> bool:
        return any(effect.decay_mult == 0 for effect in self.effects[tensor])

    def warn(self, message: str) -> None:
        self.warnings.append(message)


class Rule:
    """The base class of rules. Override `effect`, or `effects` to look at the whole model.

    Register a subclass in `PARAM_RULES`, and name it in `paramwise_cfg.rules` as `dict(type=...)`.
    The other keys of that dict are its arguments.
    """

    #: Rules run in order of stage, so a later stage sees what the earlier ones froze or scaled.
    stage = 0

    def effect(self, tensor: TensorInfo) -> Effect | None:
        """Return what this rule does to one tensor, or None to leave it alone."""
        raise NotImplementedError(f'{type(self).__name__} must define effect() or effects().')

    def effects(self, context: Context) -> Iterable[tuple[TensorInfo, Effect]]:
        """Yield tensors of `context.tensors`, each with an effect. By default, ask `effect`."""
        for tensor in context.tensors:
            if (effect := self.effect(tensor)) is not None:
                yield tensor, effect
