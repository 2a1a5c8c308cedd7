"""A vision transformer for the digits, and a way to pre-train it without labels."""

from typing import Any

import torch
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from torch import Tensor, nn

from .data import per_sample
from .transformer import PATCH, PIXELS, TOKENS, blocks, layer_norm, learned, to_patches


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
