"""Layer maps: each says how many layers lie between a tensor and the top of the model."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import nn

from ...checks import ConfigError, count
from ...registry import LAYER_MAPS
from .structure import Position, Structure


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
        structure = Structure(self.module, self.shapes, self.idle, num_layers)
        for doubt in structure.doubts:
            self.warn(f'Layer decay had to guess: {doubt}. If that is wrong, write a LayerMap.')
        return structure


class LayerMap:
    """The base class of layer maps. A tensor's lr factor is `rate ** exponent`.

    Override `exponents`, register the subclass in `LAYER_MAPS`, and name it as `layer_map`. With
    `layer_map=dict(type=...)`, the other keys of that dict are its arguments.
    """

    def exponents(self, tower: Tower) -> Mapping[str, float]:
        """Return an exponent for names in `tower.names`. The top, and a name left out, has 0."""
        raise NotImplementedError(f'{type(self).__name__} must define exponents().')


def _from_ids(
    structure: Structure, layers: int, layer_id: Callable[[Position], int]
) -> dict[str, int]:
    """Return exponents, where the stem is layer 0, and `layer_id` numbers the blocks from 1."""
    ends = {'stem': 0, 'top': layers + 1}
    return {
        name: layers + 1 - (ends[position.kind] if position.kind in ends else layer_id(position))
        for name, position in structure.positions.items()
    }


def _four_stages(tower: Tower) -> Structure:
    structure = tower.structure()
    if len(structure.depths) != 4:
        raise ConfigError(f'this map needs 4 stages, and it has {len(structure.depths)}')
    return structure


class _CountedMap(LayerMap):
    def __init__(self, num_layers: int | None = None) -> None:
        # 0 stands for as many layers as the model has.
        self.num_layers = 0 if num_layers is None else count('num_layers', num_layers, at_least=1)


@LAYER_MAPS.register_module('blocks')
class BlocksMap(_CountedMap):
    """One layer for each block: the formula of BEiT, MAE and DINOv2."""

    def exponents(self, tower: Tower) -> dict[str, int]:
        structure = tower.structure(self.num_layers)
        depths = structure.depths
        if self.num_layers not in (0, sum(depths)):
            tower.warn(f'num_layers is {self.num_layers}, but the model has {sum(depths)} blocks.')
        layers = self.num_layers or sum(depths)
        return _from_ids(structure, layers, lambda p: 1 + sum(depths[: p.stage]) + p.block)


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

    #: Blocks in a bucket of the second and of the third stage, by the depths of those stages.
    BUCKETS = {(8, 36): (4, 4), (24, 36): (4, 4), (30, 48): (5, 6)}

    def exponents(self, tower: Tower) -> dict[str, int]:
        structure = _four_stages(tower)
        _, second, third, _ = structure.depths
        size2, size3 = self.BUCKETS.get((second, third), (2, 3))
        start3 = 2 + math.ceil(second / size2)  # the first layer of the third stage
        layers = start3 + math.ceil(third / size3)

        def layer_id(p: Position) -> int:
            return (1, 2 + p.block // size2, start3 + p.block // size3, layers)[p.stage]

        return _from_ids(structure, layers, layer_id)


class OpenMMLabMap(_CountedMap):
    """mmdet's and mmseg's `layer_wise`, which picks its formula by the kind of backbone."""

    def exponents(self, tower: Tower) -> dict[str, int]:
        is_convnext = 'ConvNeXt' in type(tower.module).__name__ or any(
            name.startswith('downsample_layers.') for name in tower.names
        )
        cls = ConvNeXtMap if is_convnext else BlocksMap
        return cls(self.num_layers).exponents(tower)
