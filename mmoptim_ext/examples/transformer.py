"""A vision transformer for the digits, its parts, and a way to pre-train it without labels."""

from typing import Any

import torch
import torch.nn.functional as F
from mmcv.cnn import build_activation_layer, build_norm_layer
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from torch import Tensor, nn

from .data import per_sample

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


@MODELS.register_module()
class ExampleViT(nn.Module):
    """Says nothing about its layers, so layer decay has to read them from the structure."""

    def __init__(self, width: int = 64, depth: int = 4, patch: int = PATCH) -> None:
        super().__init__()
        self.width, self.patch = width, patch  # an image is 4 x 4 patches
        self.patch_embed = nn.Linear(patch**2, width)
        self.pos_embed = learned(1, TOKENS, width, std=0.5)
        self.blocks = blocks(width, depth)
        self.norm = layer_norm(width)

    def encode(self, tokens: Tensor) -> Tensor:
        return self.norm(self.blocks(tokens + self.pos_embed))

    def forward(self, images: Tensor) -> Tensor:
        return self.encode(self.patch_embed(to_patches(images, self.patch))).mean(1)


@MODELS.register_module()
class ExampleMaskedPretraining(BaseModel):
    """Hides patches of an image and predicts their pixels."""

    def __init__(self, backbone: dict, mask_ratio: float = 0.4) -> None:
        super().__init__()
        self.hidden = round(mask_ratio * TOKENS)
        self.backbone = MODELS.build(backbone)
        self.mask_token = learned(1, 1, self.backbone.width)
        self.head = nn.Linear(self.backbone.width, PIXELS)

    def forward(self, img: Tensor, label: Tensor, mode: str = 'loss') -> Any:
        # Held-out losses compare only if every evaluation hides the same patches.
        generator = None if mode == 'loss' else torch.Generator(img.device).manual_seed(0)
        order = torch.rand(len(img), TOKENS, 1, generator=generator, device=img.device).argsort(1)
        mask = order < self.hidden
        patches = to_patches(img)
        tokens = torch.where(mask, self.mask_token, self.backbone.patch_embed(patches))
        error = (self.head(self.backbone.encode(tokens)) - patches).square() * mask
        loss = error.mean(2).sum(1) / self.hidden
        return {'loss': loss.mean()} if mode == 'loss' else per_sample(loss=loss)
