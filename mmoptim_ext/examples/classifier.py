"""A linear head on any backbone that has a `width` and returns one vector for each image."""

import os
from typing import Any

import torch.nn.functional as F
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from torch import Tensor, nn

from ..checkpoints.unpickling import load_checkpoint
from ..checks import ConfigError
from .data import per_sample

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


def class_scores(logits: Tensor, label: Tensor) -> list[dict[str, float]]:
    return per_sample(
        accuracy=100.0 * (logits.argmax(1) == label),
        loss=F.cross_entropy(logits, label, reduction='none'),
    )


@MODELS.register_module()
class ExampleClassifier(BaseModel):
    """`pretrained` is a checkpoint to take the backbone from; the head always starts afresh."""

    def __init__(self, backbone: dict, classes: int = 10, pretrained: str | None = None) -> None:
        super().__init__()
        self.pretrained = pretrained
        self.backbone = MODELS.build(backbone)
        self.head = nn.Linear(self.backbone.width, classes)
        nn.init.normal_(self.head.weight, std=0.001)
        nn.init.zeros_(self.head.bias)

    def init_weights(self) -> None:
        if self.pretrained is None:
            return
        if not os.path.isfile(self.pretrained):
            raise ConfigError(
                f'model.pretrained: {self.pretrained} does not exist. First train the config that '
                'its folder is named after, or pass --cfg-options model.pretrained=CHECKPOINT.'
            )
        state = load_checkpoint(self.pretrained).get('state_dict', {})
        prefix = 'backbone.'
        state = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
        shapes = {name: value.shape for name, value in self.backbone.state_dict().items()}
        if shapes != {name: value.shape for name, value in state.items()}:
            raise ConfigError(f'model.pretrained: {self.pretrained} holds a different backbone.')
        self.backbone.load_state_dict(state)

    def forward(self, img: Tensor, label: Tensor, mode: str = 'loss') -> Any:
        logits = self.head(self.backbone(img))
        if mode == 'loss':
            return {'loss': F.cross_entropy(logits, label, label_smoothing=0.1)}
        return class_scores(logits, label)


@MODELS.register_module()
class ExampleHubBackbone(nn.Module):
    """A pretrained ViT from the Hugging Face Hub or a folder; `overrides` change its config."""

    def __init__(self, name: str, **overrides: object) -> None:
        super().__init__()
        try:
            from transformers import AutoModel
        except ImportError:
            raise ConfigError(
                "This config needs transformers: pip install '.[transformers]'"
            ) from None
        try:
            self.model = AutoModel.from_pretrained(name, **overrides)
        except OSError as error:
            raise ConfigError(f'Cannot load the pretrained model {name!r}: {error}') from None
        self.width = self.model.config.hidden_size

    def forward(self, grey: Tensor) -> Tensor:
        mean, std = (grey.new_tensor(v).view(3, 1, 1) for v in (_IMAGENET_MEAN, _IMAGENET_STD))
        return self.model(pixel_values=(grey - mean) / std).pooler_output
