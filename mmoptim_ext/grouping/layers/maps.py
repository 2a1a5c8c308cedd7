"""Layer maps: each says how many layers lie between a tensor and the top of the model."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import nn

from ...checks import ConfigError, count
from ...registry import LAYER_MAPS
from .structure import Place, Structure, read_structure


@dataclass(frozen=True)
class Tower:
    """The module that layer decay covers. Names are relative to it, and include frozen tensors."""

    module: nn.Module
    shapes: Mapping[str, tuple[int, ...]]  # a tied tensor is here under each of its names
    idle: frozenset[str]  # frozen, or given to another tower's rule
    warn: Callable[[str], None]

    @property
    def names(self) -> list[str]:
        return list(self.shapes)

    def structure(self, num_layers: int = 0) -> Structure:
        structure = read_structure(self.module, self.shapes, self.idle, num_layers)
        for doubt in structure.doubts:
            self.warn(f'Layer decay had to guess: {doubt}. If that is wrong, write a LayerMap.')
        return structure


class LayerMap:
    """Gives each tensor an exponent; its lr factor is `rate ** exponent`.

    Args:
        None. A subclass's are the other keys of `layer_map=dict(type=...)`.
    """

    def exponents(self, tower: Tower) -> Mapping[str, float]:
        """Return exponents by name: 0 at the top, and also for a name that is left out."""
        raise NotImplementedError(f'{type(self).__name__} must define exponents().')

    def factors(self, tower: Tower, rate: float) -> Mapping[str, float]:
        return {name: rate**exponent for name, exponent in self.exponents(tower).items()}

    def __call__(self, tower: Tower, rate: float) -> Mapping[str, float]:
        return self.factors(tower, rate)


def _from_ids(
    structure: Structure, layers: int, layer_id: Callable[[Place], int]
) -> dict[str, int]:
    """The stem is layer 0, the blocks are layers 1 to `layers`, and the top follows them."""
    ends = {'stem': 0, 'top': layers + 1}
    return {
        name: layers + 1 - (ends[place.kind] if place.kind in ends else layer_id(place))
        for name, place in structure.places.items()
    }


def _four_stages(tower: Tower) -> Structure:
    structure = tower.structure()
    if len(structure.depths) != 4:
        raise ConfigError(f'this map needs 4 stages, and it has {len(structure.depths)}')
    return structure


class _CountedMap(LayerMap):
    def __init__(self, num_layers: int | None = None) -> None:
        self.num_layers = 0 if num_layers is None else count('num_layers', num_layers, at_least=1)


@LAYER_MAPS.register_module('blocks')
class BlocksMap(_CountedMap):
    """One layer for each block: the formula of BEiT, MAE and DINOv2."""

    def exponents(self, tower: Tower) -> dict[str, int]:
        structure = tower.structure(self.num_layers)
        depths = structure.depths
        if self.num_layers not in (0, sum(depths)):
            tower.warn(f'num_layers is {self.num_layers}, but the model has {sum(depths)} blocks.')
        return _from_ids(
            structure,
            self.num_layers or sum(depths),
            lambda place: 1 + sum(depths[: place.stage]) + place.block,
        )


@LAYER_MAPS.register_module('convnext')
class ConvNeXtMap(_CountedMap):
    """One layer for each stage, but one for every three blocks in the third."""

    def exponents(self, tower: Tower) -> dict[str, int]:
        structure = _four_stages(tower)
        layers = self.num_layers or (12 if structure.depths[2] > 9 else 6)
        if 3 + (structure.depths[2] - 1) // 3 > layers:
            tower.warn(
                f"The 'convnext' map has {layers} layers, too few for a third stage of "
                f'{structure.depths[2]} blocks: its last blocks get more lr than the fourth stage. '
                'Raise num_layers.'
            )
        return _from_ids(structure, layers, lambda p: (1, 2, 3 + p.block // 3, layers)[p.stage])


@LAYER_MAPS.register_module('stages')
class StagesMap(_CountedMap):
    """mmdet's `stage_wise`: one layer for each stage, and all downsampling goes with the stem."""

    def exponents(self, tower: Tower) -> dict[str, int]:
        structure = tower.structure()
        layers = self.num_layers or len(structure.depths)
        if len(structure.depths) == 1 or layers < len(structure.depths):
            raise ConfigError(
                f'this map needs 2 stages or more, and num_layers no less than their number; it '
                f'has {len(structure.depths)}'
            )
        return _from_ids(structure, layers, lambda p: p.stage + 1 if p.kind == 'block' else 0)


@LAYER_MAPS.register_module('resnet')
class ResNetMap(LayerMap):
    """SparK's map: the blocks of the two middle stages go in buckets."""

    BUCKETS = {(8, 36): (4, 4), (24, 36): (4, 4), (30, 48): (5, 6)}

    def exponents(self, tower: Tower) -> dict[str, int]:
        structure = _four_stages(tower)
        _, second, third, _ = structure.depths
        k2, k3 = self.BUCKETS.get((second, third), (2, 3))
        n2 = math.ceil(second / k2)
        layers = 2 + n2 + math.ceil(third / k3)
        return _from_ids(
            structure,
            layers,
            lambda p: (1, 2 + p.block // k2, 2 + n2 + p.block // k3, layers)[p.stage],
        )


class OpenMMLabMap(LayerMap):
    """mmdet's and mmseg's `layer_wise`, which picks its formula by the kind of backbone."""

    def __init__(self, num_layers: int) -> None:
        self.convnext, self.blocks = ConvNeXtMap(num_layers), BlocksMap(num_layers)

    def exponents(self, tower: Tower) -> dict[str, int]:
        is_convnext = 'ConvNeXt' in type(tower.module).__name__ or any(
            name.startswith('downsample_layers.') for name in tower.names
        )
        return (self.convnext if is_convnext else self.blocks).exponents(tower)
