"""The published ways of choosing the tensors that get no weight decay."""

import functools
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from ...checks import nearest, some
from ...compat.modules import NO_DECAY_FLAG
from ..effects import Context, Effect, Rule, Source
from ..tensors import TensorInfo, join, modules_by_path, relative
from .selectors import spelling_hint

# A module's methods that list tensors, and how each one's patterns are tested against a name.
_DECLARATIONS = dict(no_weight_decay=fnmatchcase, no_weight_decay_keywords=str.__contains__)


@functools.lru_cache(maxsize=256)
def _no_decay(reason: str, key: str | None = None) -> Effect:
    return Effect(reason=reason, source=Source(key=key), decay_mult=0)


class FlatOrBias(Rule):
    def effect(self, tensor: TensorInfo) -> Effect | None:
        if tensor.name.endswith('.bias'):
            return _no_decay('a bias')
        return _no_decay('a flat tensor (ndim <= 1)') if tensor.ndim <= 1 else None


class NameContains(Rule):
    def __init__(self, *keywords: str) -> None:
        self.keywords = keywords

    def effect(self, tensor: TensorInfo) -> Effect | None:
        found = next((word for word in self.keywords if word in tensor.name), None)
        return _no_decay(f'the name contains {found!r}') if found else None


class GainOrBias(NameContains):
    """CLIP's substring test, which also catches `subnet` and `adaln` and warns of those."""

    stage = 1  # after the user's rules, which may have frozen such a tensor or given it a decay

    def __init__(self) -> None:
        super().__init__('bias', 'logit_scale', 'bn', 'ln')

    def effects(self, context: Context) -> Iterable[tuple[TensorInfo, Effect]]:
        caught = [
            tensor.name
            for tensor in context.tensors
            if tensor.ndim > 1
            and not context.is_frozen(tensor)
            and all(effect.weight_decay is None for effect in context.effects[tensor])
            and re.search('bn|ln', tensor.name)
            and not re.search('bias|logit_scale', tensor.name)
            and 'Norm' not in type(tensor.module).__name__
        ]
        if caught:
            context.warn(
                f"CLIP's test for 'bn' or 'ln' in a name also takes the decay off {some(caught)}. "
                'If that is an accident, give them a rule with weight_decay=...'
            )
        return super().effects(context)


class ModelDeclared(Rule):
    """Follows every module's `no_weight_decay()` and `..._keywords()`, and a tensor's own mark."""

    def effects(self, context: Context) -> Iterable[tuple[TensorInfo, Effect]]:
        reasons = {
            tensor: f'marked with {NO_DECAY_FLAG}'
            for tensor in context.tensors
            if getattr(tensor.param, NO_DECAY_FLAG, False)
        }
        for path, module in modules_by_path(context.model).items():
            for method, fits in _DECLARATIONS.items():
                if callable(getattr(type(module), method, None) or vars(module).get(method)):
                    patterns = getattr(module, method)() or ()
                    patterns = [patterns] if isinstance(patterns, str) else list(patterns)
                    for tensor in context.tensors:
                        name = relative(tensor.name, path)
                        if name and any(fits(name, pattern) for pattern in patterns):
                            reasons.setdefault(tensor, f'listed by {join(path, method)}()')
        return [(tensor, _no_decay(reason)) for tensor, reason in reasons.items()]


class UserListed(Rule):
    """`no_decay_keywords` and `no_decay_names`."""

    def __init__(self, keywords: Sequence[str], names: Sequence[str]) -> None:
        self.keywords = keywords
        self.names = names

    def effects(self, context: Context) -> Iterable[tuple[TensorInfo, Effect]]:
        by_name = context.by_name
        for word in self.keywords:
            found = dict.fromkeys(tensor for name, tensor in by_name.items() if word in name)
            effect = _no_decay(f'no_decay_keywords {word!r}', 'no_decay_keywords')
            yield from ((tensor, effect) for tensor in found)
            if not found:
                hint = spelling_hint(word, context, self.keywords)
                context.warn(f'no_decay_keywords: {word!r} matches no tensor.{hint}')
        for name in self.names:
            if name in by_name:
                yield by_name[name], _no_decay('no_decay_names', 'no_decay_names')
            else:
                longer = [full for full in by_name if full.endswith(f'.{name}')]
                meant = longer[0] if longer else nearest(name, by_name)
                hint = f' Did you mean {meant!r}?' if meant and meant not in self.names else ''
                context.warn(f'no_decay_names: no tensor is named {name!r}.{hint}')
