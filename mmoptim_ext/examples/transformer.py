"""The parts that the transformer examples share."""

import torch
import torch.nn.functional as F
from mmcv.cnn import build_activation_layer, build_norm_layer
from torch import Tensor, nn

PATCH = 2
PIXELS = PATCH**2  # in one patch
TOKENS = (8 // PATCH) ** 2  # in one digit


def to_patches(images: Tensor, patch: int = PATCH) -> Tensor:
    """(batch, 1, 8, 8) in [0, 1] -> (batch, TOKENS, PIXELS) in [-1, 1]."""
    return F.pixel_unshuffle(2 * images - 1, patch).flatten(2).transpose(1, 2)


def to_images(patches: Tensor) -> Tensor:
    return (F.pixel_shuffle(patches.transpose(1, 2).unflatten(2, (8 // PATCH, -1)), PATCH) + 1) / 2


def learned(*shape: int, std: float = 0.2) -> nn.Parameter:
    return nn.Parameter(std * torch.randn(*shape))


def layer_norm(width: int) -> nn.Module:
    return build_norm_layer(dict(type='LN'), width)[1]


def mlp(width: int) -> nn.Module:
    activation = build_activation_layer(dict(type='GELU'))
    return nn.Sequential(nn.Linear(width, 2 * width), activation, nn.Linear(2 * width, width))


class Block(nn.Module):
    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = layer_norm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.norm2 = layer_norm(width)
        self.mlp = mlp(width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


def blocks(width: int, depth: int) -> nn.Module:
    return nn.Sequential(*(Block(width) for _ in range(depth)))
