"""Two towers that learn to match a digit with its caption, as in CLIP."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from mmcv.cnn import ConvModule
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from torch import Tensor, nn

from .classifier import class_scores
from .transformer import blocks, layer_norm, learned

_WORDS = ('zero', 'one', 'two', 'three', 'four', 'five', 'six', 'seven', 'eight', 'nine')
_CAPTIONS = [list(f'the digit {word:5}'.encode()) for word in _WORDS]


class ImageTower(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        conv = partial(ConvModule, kernel_size=3, padding=1, norm_cfg=dict(type='BN'))
        self.layers = nn.Sequential(
            conv(1, width // 2), conv(width // 2, width, stride=2), conv(width, width, stride=2)
        )
        self.proj = nn.Linear(4 * width, width, bias=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.proj(self.layers(images).flatten(1))


class TextTower(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(128, width)
        self.positional_embedding = learned(len(_CAPTIONS[0]), width)
        self.blocks = blocks(width, depth=2)
        self.ln_final = layer_norm(width)
        self.proj = nn.Linear(width, width, bias=False)

    def forward(self, characters: Tensor) -> Tensor:
        tokens = self.token_embedding(characters) + self.positional_embedding
        return self.proj(self.ln_final(self.blocks(tokens)).mean(1))


@MODELS.register_module()
class ExampleCLIP(BaseModel):
    """A prediction is the caption nearest to the image."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.visual = ImageTower(width)
        self.text = TextTower(width)
        self.logit_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))

    def forward(self, img: Tensor, label: Tensor, mode: str = 'loss') -> Any:
        images = F.normalize(self.visual(img))
        texts = F.normalize(self.text(label.new_tensor(_CAPTIONS)))
        logits = self.logit_scale.exp().clamp(max=100) * images @ texts.T
        if mode != 'loss':
            return class_scores(logits, label)
        # A caption fits every image of its digit, so in that direction they share the target.
        fits = (label[:, None] == label).float()
        to_image = F.cross_entropy(logits.T[label], fits / fits.sum(1, keepdim=True))
        return {'loss': (F.cross_entropy(logits, label) + to_image) / 2}
