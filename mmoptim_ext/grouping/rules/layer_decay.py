"""Layer-wise lr decay: reads its keys, and turns each tower's layers into effects."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import Any

from ...checks import ConfigError, count, number, refuse_unknown, some
from ...registry import LAYER_MAPS, build
from ..effects import Context, Effect, Rule, Source
from ..layers.maps import BlocksMap, LayerMap, OpenMMLabMap, StagesMap
from ..layers.search import Layers, Search
from ..tensors import TensorInfo, common_parent, parent_of, relative
from .selectors import Selector, with_segments

LAYER_KEYS = ('layer_decay_rate', 'layer_map', 'min_lr_scale')
OPENMMLAB_KEYS = ('decay_rate', 'num_layers', 'decay_type', 'depths')
RATE_KEYS = ('layer_decay_rate', 'decay_rate')


def _layer_map(cfg: Mapping[str, Any]) -> LayerMap | None:
    """Return the map that the keys ask for, or None if the model is to be asked first."""
    named, num_layers = cfg.get('layer_map', 'auto'), cfg.get('num_layers')
    decay_type = cfg.get('decay_type', 'layer_wise')
    refuse_unknown('decay_type', [decay_type], ('layer_wise', 'layer_wise_vit', 'stage_wise'))
    if decay_type == 'stage_wise':
        if named not in ('auto', 'convnext', 'stages'):
            raise ConfigError(f"decay_type='stage_wise' contradicts layer_map={named!r}.")
        return StagesMap(num_layers)
    if named == 'auto':
        return None if num_layers is None else OpenMMLabMap(num_layers)
    if isinstance(named, str):
        refuse_unknown('layer_map', [named], ['auto', *LAYER_MAPS.module_dict])
    if num_layers is not None:
        named = dict(named) if isinstance(named, Mapping) else {'type': named}
        named['num_layers'] = num_layers
    built = named if isinstance(named, LayerMap) else build(LAYER_MAPS, named)
    if not isinstance(built, LayerMap):
        raise ConfigError(f'layer_map: {named!r} must be a subclass of mmoptim_ext.LayerMap.')
    return built


class LayerDecayRule(Rule):
    """Layer decay for the whole model, or for the tower that `selector` picks."""

    def __init__(self, cfg: Mapping[str, Any], selector: Selector | None = None) -> None:
        prefix = f'{selector.label}: ' if selector else ''
        keys = [key for key in RATE_KEYS if key in cfg]
        self.rate, *others = {number(prefix + k, cfg[k], at_most=1, positive=True) for k in keys}
        if others:
            raise ConfigError('layer_decay_rate and decay_rate mean the same, but differ here.')
        self.label, self.selector = f'{prefix}layer_decay_rate', selector
        self.key = 'rules' if selector else keys[-1]
        self.layer_map = _layer_map(cfg)
        self.min_lr_scale = number('min_lr_scale', cfg.get('min_lr_scale', 0), at_most=1)
        if not isinstance(depths := cfg.get('depths', ()), list | tuple):
            raise ConfigError(f'depths must list the blocks in each stage, not be {depths!r}.')
        self.depths = [count('depths', depth, at_least=1) for depth in depths]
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
        for root, layers in self._towers(search, list(selected), covered).items():
            if self.selector and self.selector.match and not self.selector.exclude:
                context.last_checks.append(partial(self._check_stem, search, root))
            context.layer_sources.append(f'rate {self.rate:g}, from {layers.source}')
            effect_of = cache(partial(self._effect, source=layers.source))
            for tensor in _below(root, covered):
                if tensor not in context.layered:
                    context.layered.add(tensor)
                    yield tensor, effect_of(layers.factors.get(tensor, 1.0))

    def _effect(self, factor: float, source: str) -> Effect:
        # Adding 0 turns -0.0 into 0.
        power = f' ** {round(math.log(factor, self.rate), 3) + 0:g}' if factor > 0 else ''
        floor = ', raised to min_lr_scale' if factor < self.min_lr_scale else ''
        return Effect(
            reason=f'layer decay {self.rate:g}{power} from {source}{floor}',
            source=Source(f'layer decay {self.rate:g} from {source}{floor}', self.key),
            lr_mult=max(factor, self.min_lr_scale),
        )

    def _towers(
        self, search: Search, names: list[str], covered: list[TensorInfo]
    ) -> dict[str, Layers]:
        """Return the layers by module. Each `match` pattern is a tower, or else all are one."""
        if self.selector is None:
            return {'': self._layers(search, '', covered)}
        matched = [with_segments(pattern, names) for pattern in self.selector.match]
        roots = [_root_of(search, group) for group in matched if group]
        if len(roots) > 1:
            with contextlib.suppress(ConfigError):
                return {root: self._layers(search, root, covered) for root in roots}
        root = _root_of(search, names)
        return {root: self._layers(search, root, covered)}

    def _layers(self, search: Search, root: str, covered: list[TensorInfo]) -> Layers:
        where = repr(root) if root else 'the model'
        try:
            asked = None if self.layer_map else search.ask_model(root, self.rate)
            layers = asked or search.ask_map(root, self.rate, self.layer_map or BlocksMap())
        except ConfigError as error:
            advice = search.advice(root, self.rate, error)
            raise ConfigError(
                f'{self.label} cannot find the layers of {where}: {error}. {advice}'
            ) from None
        if all(layers.factors.get(tensor, 1) == 1 for tensor in _below(root, covered)):
            raise ConfigError(
                f'{self.label} found no layers in {where}: {layers.source} leaves every lr factor '
                f'at 1. {search.advice(root, self.rate)}'
            )
        if self.depths and (found := search.tower(layers.path).structure().depths) != self.depths:
            raise ConfigError(f'depths is {self.depths}, but the model has depths={found}.')
        # Beside a module that is named `backbone`, other blocks are a head and keep the full lr.
        is_named = any(part.endswith('backbone') for part in layers.path.split('.'))
        if not is_named and (others := search.towers_outside(root, layers.path)):
            search.context.warn(
                f'{self.label} covers only {layers.path}, so the blocks in {some(others)} keep the '
                'full lr. Give each tower a rule with its own `match` and layer_decay_rate.'
            )
        return layers

    def _check_stem(self, search: Search, root: str) -> None:
        """Warn if `match` picks the blocks, and no rule at all covers the layers before them."""
        context = search.context
        stem = [tensor for tensor in search.stem_of(root) if not context.is_frozen(tensor)]
        effects = [effect for tensor in stem for effect in context.effects[tensor]]
        has_own_lr = any(effect.lr_mult != 1 or effect.lr is not None for effect in effects)
        if stem and not has_own_lr and context.layered.isdisjoint(stem):
            context.warn(
                f'{self.label} leaves out the stem, so {some(t.name for t in stem)} keep the full '
                'lr. Add them to its `match`.'
            )


def _below(root: str, tensors: list[TensorInfo]) -> list[TensorInfo]:
    return [tensor for tensor in tensors if any(relative(name, root) for name in tensor.names)]


def _root_of(search: Search, names: list[str]) -> str:
    """Return the innermost module with all the names, or a parent that has no other tensors."""
    root = common_parent(names)
    size = len(search.tensors_in(root))
    while root and len(search.tensors_in(parent_of(root))) == size:
        root = parent_of(root)
    return root
