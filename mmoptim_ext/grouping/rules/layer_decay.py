"""Layer-wise lr decay: asks the model or a map for the layers, and turns them into effects."""

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from ...checks import ConfigError, count, number, refuse_unknown, some
from ...registry import LAYER_MAPS, build
from ..effects import Context, Effect, Rule, Source
from ..layers.advice import advise, stem_of
from ..layers.maps import BlocksMap, LayerMap
from ..layers.protocols import PROTOCOLS, offered_by
from ..layers.search import Search
from ..layers.stacks import SeveralTowers
from ..tensors import TensorInfo, common_parent, join, parent_of, relative
from .patterns import with_segments
from .selectors import Selector


def _layer_map(cfg: Any) -> LayerMap | None:
    if cfg is None or cfg == 'auto':
        return None
    if isinstance(cfg, str):
        refuse_unknown('layer_map', [cfg], ['auto', *LAYER_MAPS.module_dict])
    built = cfg if isinstance(cfg, LayerMap) else build(LAYER_MAPS, cfg)
    if not isinstance(built, LayerMap):
        raise ConfigError(f'layer_map: {cfg!r} must be a subclass of mmoptim_ext.LayerMap.')
    return built


@dataclass(frozen=True)
class _Answer:
    """The lr factors of one tower, as the model or a map gives them."""

    source: str  # who gave it
    path: str  # the module that it covers
    factors: Mapping[str, float]  # by name within that module

    def factor(self, tensor: TensorInfo) -> float:
        names = (relative(name, self.path) for name in tensor.names)
        return next((self.factors[n] for n in names if n is not None and n in self.factors), 1.0)


class LayerDecayRule(Rule):
    """Layer decay for the whole model, or for the tower that `selector` picks."""

    def __init__(
        self,
        rate: float,
        layer_map: Any,
        min_lr_scale: float,
        key: str,
        selector: Selector | None = None,
        depths: Sequence[int] | None = None,
    ) -> None:
        self.label = f'{selector.label}: layer_decay_rate' if selector else 'layer_decay_rate'
        self.rate = number(self.label, rate, at_most=1, positive=True)
        self.layer_map = _layer_map(layer_map)
        self.min_lr_scale = number('min_lr_scale', min_lr_scale, at_most=1)
        self.selector, self.key = selector, key
        if not isinstance(depths, list | tuple | None):
            raise ConfigError(f'depths must list the blocks in each stage, not be {depths!r}.')
        self.depths = [count('depths', depth, at_least=1) for depth in depths or ()]
        # Layer decay must know what is frozen. A tower's own rule runs before the whole model's.
        self.stage = 2 if selector else 3

    def effects(self, context: Context) -> Iterable[tuple[TensorInfo, Effect]]:
        selected = self.selector.select(context) if self.selector else context.by_name
        covered = list(dict.fromkeys(selected.values()))
        if self.rate == 1:  # the user has asked for a flat lr
            context.layered.update(covered)
            return
        if context.layered.issuperset(covered):
            context.warn(f'{self.label} does nothing: earlier rules cover all of its tensors.')
            return
        search = Search(context, covered)
        for root, answer in self._answers(search, list(selected), covered).items():
            if self.selector and self.selector.match and not self.selector.exclude:
                context.last_checks.append(partial(self._check_stem, search, root))
            context.layer_sources.append(f'rate {self.rate:g}, from {answer.source}')
            effect_of = cache(partial(self._effect, source=answer.source))
            for tensor in _below(root, covered):
                if tensor not in context.layered:
                    context.layered.add(tensor)
                    yield tensor, effect_of(answer.factor(tensor))

    def _effect(self, factor: float, source: str) -> Effect:
        # Adding 0 turns -0.0 into 0.
        power = f' ** {round(math.log(factor, self.rate), 3) + 0:g}' if factor > 0 else ''
        floor = ', raised to min_lr_scale' if factor < self.min_lr_scale else ''
        return Effect(
            reason=f'layer decay {self.rate:g}{power} from {source}{floor}',
            source=Source(f'layer decay {self.rate:g} from {source}{floor}', self.key),
            lr_mult=max(factor, self.min_lr_scale),
        )

    def _answers(
        self, search: Search, names: list[str], covered: list[TensorInfo]
    ) -> dict[str, _Answer]:
        """Return an answer by root. Each `match` pattern is a tower, or else all are one tower."""
        if self.selector is None:
            return {'': self._answer(search, '', covered)}
        matched = [with_segments(pattern, names) for pattern in self.selector.match]
        roots = [_root_of(search, group) for group in matched if group]
        if len(roots) > 1:
            with contextlib.suppress(ConfigError):
                return {root: self._answer(search, root, covered) for root in roots}
        root = _root_of(search, names)
        return {root: self._answer(search, root, covered)}

    def _answer(self, search: Search, root: str, covered: list[TensorInfo]) -> _Answer:
        where = repr(root) if root else 'the model'
        try:
            asked = None if self.layer_map else self._ask_model(search, root)
            answer = asked or self._ask_map(search, root)
        except ConfigError as error:
            advice = advise(search, root, self.rate, error)
            raise ConfigError(
                f'{self.label} cannot find the layers of {where}: {error}. {advice}'
            ) from None
        if all(answer.factor(tensor) == 1 for tensor in _below(root, covered)):
            raise ConfigError(
                f'{self.label} found no layers in {where}: {answer.source} leaves every lr factor '
                f'at 1. {advise(search, root, self.rate)}'
            )
        if self.depths and (found := search.tower(answer.path).structure().depths) != self.depths:
            raise ConfigError(f'depths is {self.depths}, but the model has depths={found}.')
        # Beside a module that is named `backbone`, other blocks are a head and keep the full lr.
        is_named = any(part.endswith('backbone') for part in answer.path.split('.'))
        if not is_named and (others := search.towers_outside(root, answer.path)):
            search.context.warn(
                f'{self.label} covers only {answer.path}, so the blocks in {some(others)} keep the '
                'full lr. Give each tower a rule with its own `match` and layer_decay_rate.'
            )
        return answer

    def _check_stem(self, search: Search, root: str) -> None:
        """Warn if `match` picks the blocks, and no rule at all covers the layers before them."""
        context = search.context
        stem = [tensor for tensor in stem_of(search, root) if not context.is_frozen(tensor)]
        effects = [effect for tensor in stem for effect in context.effects[tensor]]
        has_own_lr = any(effect.lr_mult != 1 or effect.lr is not None for effect in effects)
        if stem and not has_own_lr and context.layered.isdisjoint(stem):
            context.warn(
                f'{self.label} leaves out the stem, so {some(t.name for t in stem)} keep the full '
                'lr. Add them to its `match`.'
            )

    def _ask_model(self, search: Search, root: str) -> _Answer | None:
        """Ask the module at `root` for its layers, then its backbone, and so on inwards."""
        path: str | None = root
        while path is not None:
            module = search.modules[path]
            # These methods expect named_parameters(), which lists a tied tensor once.
            first_names: dict[TensorInfo, str] = {}
            for name, tensor in search.tensors_in(path).items():
                first_names.setdefault(tensor, name)
            for method in offered_by(module):
                with contextlib.suppress(NotImplementedError):  # then the next method is asked
                    read, names = PROTOCOLS[method], list(first_names.values())
                    factors = read(getattr(module, method), names, self.rate)
                    return _Answer(f'{join(path, method)}()', path, factors)
            path = search.backbone(path) or search.self_describing(path)
        return None

    def _ask_map(self, search: Search, root: str) -> _Answer:
        path = search.backbone(root) or root
        layer_map = self.layer_map or BlocksMap()
        name = next((k for k, v in LAYER_MAPS.module_dict.items() if v is type(layer_map)), None)
        source = f'the {name!r} map' if name else type(layer_map).__name__
        tower = search.tower(path)
        try:
            factors = {name: self.rate**power for name, power in layer_map.exponents(tower).items()}
        except SeveralTowers as error:
            error.lists = [join(path, pattern) for pattern in error.lists]
            raise
        if strays := sorted(factors.keys() - tower.shapes.keys()):
            raise ConfigError(f'{source} returns names that are not in tower.names: {some(strays)}')
        return _Answer(f'{source} of {path or "the model"}', path, factors)


def _below(root: str, tensors: list[TensorInfo]) -> list[TensorInfo]:
    return [tensor for tensor in tensors if any(relative(name, root) for name in tensor.names)]


def _root_of(search: Search, names: list[str]) -> str:
    """Return the innermost module with all the names, or a parent that has no other tensors."""
    root = common_parent(names)
    size = len(search.tensors_in(root))
    while root and len(search.tensors_in(parent_of(root))) == size:
        root = parent_of(root)
    return root
