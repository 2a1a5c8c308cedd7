"""A small network in the style of InternImage, with its deformable sampling in plain PyTorch."""

import torch
import torch.nn.functional as F
from mmcv.cnn import ConvModule
from mmengine.registry import MODELS
from torch import Tensor, nn

from .transformer import layer_norm, mlp

_POINTS = 9  # they start as a 3 x 3 window


class DeformableMixer(nn.Module):
    """Each pixel chooses where to look (`offset`) and how much each point counts (`mask`)."""

    def __init__(self, width: int, groups: int = 2) -> None:
        super().__init__()
        self.groups = groups
        self.dw_conv = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.offset = nn.Linear(width, groups * _POINTS * 2)
        self.mask = nn.Linear(width, groups * _POINTS)
        self.input_proj = nn.Linear(width, width)
        self.output_proj = nn.Linear(width, width)
        nn.init.zeros_(self.offset.weight)
        nn.init.zeros_(self.offset.bias)

    def forward(self, x: Tensor) -> Tensor:
        batch, side, _, width = x.shape

        def by_group(t: Tensor) -> Tensor:  # -> (batch x groups, pixels, channels)
            return t.reshape(batch, side * side, self.groups, -1).transpose(1, 2).flatten(0, 1)

        def lattice(size: int) -> Tensor:  # (x, y) of each pixel, from the centre
            line = torch.arange(size, device=x.device) - (size - 1) / 2
            return torch.cartesian_prod(line, line).flip(1)

        local = F.gelu(self.dw_conv(x.permute(0, 3, 1, 2))).permute(0, 2, 3, 1)
        offsets = by_group(self.offset(local)).unflatten(2, (_POINTS, 2))
        points = lattice(side)[:, None] + lattice(3) + offsets
        values = by_group(self.input_proj(x)).transpose(1, 2).unflatten(2, (side, side))
        seen = F.grid_sample(values.float(), 2 * points / side, align_corners=False)
        mixed = (seen * by_group(self.mask(local)).softmax(-1)[:, None]).sum(-1)
        return self.output_proj(mixed.reshape(batch, width, side, side).permute(0, 2, 3, 1))


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = layer_norm(width)
        self.dcn = DeformableMixer(width)
        self.norm2 = layer_norm(width)
        self.mlp = mlp(width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dcn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Level(nn.Module):
    """Halves the side of the image, then mixes."""

    def __init__(self, width_in: int, width: int, depth: int) -> None:
        super().__init__()
        self.downsample = nn.Conv2d(width_in, width, 3, stride=2, padding=1)
        self.blocks = nn.Sequential(*(Layer(width) for _ in range(depth)))

    def forward(self, x: Tensor) -> Tensor:
        return self.blocks(self.downsample(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


@MODELS.register_module()
class ExampleDeformableNet(nn.Module):
    def __init__(self, width: int = 64, depth: int = 2) -> None:
        super().__init__()
        self.width, self.depth = width, depth
        self.patch_embed = ConvModule(
            1, width // 4, 3, padding=1, norm_cfg=dict(type='GN', num_groups=1)
        )
        self.levels = nn.Sequential(
            Level(width // 4, width // 2, depth), Level(width // 2, width, depth)
        )
        self.norm = layer_norm(width)

    def lr_decay_keywords(self, rate: float) -> dict[str, float]:
        """Describe the layers as InternImage does: a part of a name, and its lr factor."""
        names = [f'levels.{i}.blocks.{j}.' for i in range(2) for j in range(self.depth)]
        factors = {name: rate**above for above, name in enumerate(reversed(names))}
        for i in range(2):
            factors[f'levels.{i}.downsample'] = factors[f'levels.{i}.blocks.0.']
        return {**factors, 'patch_embed': factors[names[0]]}

    def forward(self, images: Tensor) -> Tensor:
        return self.norm(self.levels(self.patch_embed(images)).mean((2, 3)))
