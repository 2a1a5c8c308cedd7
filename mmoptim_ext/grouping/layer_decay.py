"""Layer-wise lr decay: finds the tower, and who can say what its layers are."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from ..checks import ConfigError, number, unknown
from ..registry import LAYER_MAPS, build
from .layer_maps import BlocksMap, LayerMap, Tower
from .protocols import PROTOCOLS
from .rules import Context, Effect, Rule
from .selectors import Selector
from .tensors import TensorInfo, children, join, relative, walk

_NAME_A_TOWER = (
    'Name each tower in a rule, as in rules=[dict(match=NAME, layer_decay_rate=0.75)], or set '
    'layer_map.'
)


def _layer_map(cfg: Any) -> LayerMap | None:
    if cfg is None or cfg == 'auto':
        return None
    if isinstance(cfg, str) and cfg not in LAYER_MAPS.module_dict:
        raise unknown('layer_map', cfg, ['auto', *LAYER_MAPS.module_dict])
    built = build(LAYER_MAPS, cfg)
    if not isinstance(built, LayerMap):
        raise ConfigError(f'layer_map: {cfg!r} must be a subclass of mmoptim_ext.LayerMap.')
    return built


class _Search:
    """Finds modules below a root, preferring those with something left to train."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.modules = {path: chain[-1] for path, chain in walk(context.model)}
        self.tensors = {name: tensor for tensor in context.tensors for name in tensor.names}

    def tower(self, path: str) -> Tower:
        context = self.context
        local = {relative(name, path): tensor for name, tensor in self.tensors.items()}
        inside = {name: tensor for name, tensor in local.items() if name is not None}
        idle = (n for n, t in inside.items() if context.is_frozen(t) or t in context.layered)
        return Tower(self.modules[path], list(inside), frozenset(idle), context.warn)

    def is_active(self, path: str) -> bool:
        tower = self.tower(path)
        return len(tower.idle) < len(tower.names)

    def outermost(self, root: str, test: Callable[[str, nn.Module], bool]) -> list[str]:
        found = []
        for name, child in children(self.modules[root]):
            path = join(root, name)
            if path in self.modules:
                found += [path] if test(name, child) else self.outermost(path, test)
        return found

    def only(self, paths: list[str], what: str) -> str | None:
        """Return the one tower among `paths`; a frozen teacher does not count as a second."""
        paths = [path for path in paths if self.tower(path).names]
        paths = [path for path in paths if self.is_active(path)] or paths[:1]
        if len(paths) > 1:
            raise ConfigError(f'it has {len(paths)} {what}: {", ".join(paths)}')
        return paths[0] if paths else None

    def backbone(self, root: str) -> str:
        named = self.outermost(root, lambda name, _: name.endswith('backbone'))
        return self.only(named, 'backbones') or root


def _offers(module: nn.Module) -> list[str]:
    return [method for method in PROTOCOLS if callable(getattr(module, method, None))]


class LayerDecayRule(Rule):
    """Layer decay for the whole model, or for the tower that `selector` picks."""

    def __init__(
        self,
        rate: float,
        layer_map: Any = 'auto',
        min_lr_scale: float = 0.0,
        selector: Selector | None = None,
    ) -> None:
        self.label = f'{selector.label}: layer_decay_rate' if selector else 'layer_decay_rate'
        self.rate = number(self.label, rate, at_most=1, positive=True)
        self.layer_map = _layer_map(layer_map)
        self.min_lr_scale = number('min_lr_scale', min_lr_scale, at_most=1)
        self.selector = selector
        # After all freezing is known; and a tower's own rule before the model's.
        self.stage = 2 if selector else 3

    def effects(self, context: Context) -> Iterable[tuple[TensorInfo, Effect]]:
        search = _Search(context)
        covered = self.selector.select(context) if self.selector else context.tensors
        for root in self._roots(search, covered):
            inside = [t for t in covered if any(relative(n, root) for n in t.names)]
            if self.rate < 1:  # at 1 the user has asked for a flat lr
                yield from self._decay(search, root, inside)
            context.layered.update(inside)

    def _roots(self, search: _Search, selected: list[TensorInfo]) -> list[str]:
        """Return, for each pattern, the outermost module that holds just what it matches."""
        if self.selector is None:
            return ['']
        names = [name for tensor in selected for name in self.selector.names_in(tensor)]
        matched = [[n for n in names if p.search(n)] for p in self.selector.match.values()]
        roots = []
        for group in filter(None, matched or [names]):
            root = '.'.join(os.path.commonprefix([name.split('.')[:-1] for name in group]))
            size = len(search.tower(root).names)
            while root and len(search.tower(parent := root.rpartition('.')[0]).names) == size:
                root = parent
            roots.append(root)
        return roots

    def _decay(
        self, search: _Search, root: str, tensors: list[TensorInfo]
    ) -> Iterable[tuple[TensorInfo, Effect]]:
        where = repr(root) if root else 'the model'
        try:
            source, factors = self._ask(search, root)
        except ConfigError as error:
            raise ConfigError(
                f'{self.label} cannot find the layers of {where}: {error}. {_NAME_A_TOWER}'
            ) from None
        if all(factor == 1 for factor in factors.values()):
            raise ConfigError(
                f'{self.label} found no layers in {where}: {source} leaves every lr factor at 1. '
                + _NAME_A_TOWER
            )
        search.context.layer_sources.append(f'rate {self.rate:g}, from {source}')
        effects: dict[float, Effect] = {}
        for tensor in tensors:
            if tensor not in search.context.layered:
                factor = next((factors[name] for name in tensor.names if name in factors), 1.0)
                if factor not in effects:
                    effects[factor] = self._effect(factor, source)
                yield tensor, effects[factor]

    def _effect(self, factor: float, source: str) -> Effect:
        power = f' ** {round(math.log(factor, self.rate), 3) + 0:g}' if factor > 0 else ''
        floor = ', raised to min_lr_scale' if factor < self.min_lr_scale else ''
        return Effect(
            reason=f'layer decay {self.rate:g}{power} from {source}{floor}',
            lr_mult=max(factor, self.min_lr_scale),
        )

    def _ask(self, search: _Search, root: str) -> tuple[str, dict[str, float]]:
        """Return who answered, and the factors by full name."""
        if self.layer_map is None:
            answer = self._ask_model(search, root)
            if answer is not None:
                return answer
        path = search.backbone(root)
        layer_map = self.layer_map or BlocksMap()
        name = next((k for k, v in LAYER_MAPS.module_dict.items() if v is type(layer_map)), None)
        source = f'the {name!r} map' if name else type(layer_map).__name__
        factors = layer_map.factors(search.tower(path), self.rate)
        return f'{source} of {path or "the model"}', _with_prefix(path, factors)

    def _ask_model(self, search: _Search, root: str) -> tuple[str, dict[str, float]] | None:
        path: str | None = root
        while path is not None:
            tower = search.tower(path)
            for method in _offers(tower.module):
                try:
                    factors = PROTOCOLS[method](
                        getattr(tower.module, method), tower.names, self.rate
                    )
                except NotImplementedError:
                    continue
                return f'{join(path, method)}()', _with_prefix(path, factors)
            inner: str | None = search.backbone(path)
            if inner == path:
                offering = search.outermost(path, lambda _, module: bool(_offers(module)))
                # A frozen teacher must not answer for a student that offers nothing.
                offering = [p for p in offering if search.is_active(p)]
                inner = search.only(offering, 'towers that each know their layers')
            path = inner
        return None


def _with_prefix(path: str, factors: Mapping[str, float]) -> dict[str, float]:
    return {join(path, name): factor for name, factor in factors.items()}
