"""The models whose optimizers are timed. Each returns a loss on a fixed batch of its own."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn


class Stack(nn.Module):
    """Transformer blocks, of 12 tensors each, on 4 sequences of 64 tokens."""

    layer_map = 'blocks'

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        options = dict(dropout=0.0, batch_first=True, norm_first=True)
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 4, 4 * width, **options) for _ in range(depth))
        )
        self.batch = torch.randn(4, 64, width)

    def forward(self) -> Tensor:
        return self.blocks(self.batch).square().mean()


def _conv_norm(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *_conv_norm(inputs, width, 1),
            nn.ReLU(),
            *_conv_norm(width, width, 3, stride),
            nn.ReLU(),
            *_conv_norm(width, 4 * width, 1),
        )
        projection = _conv_norm(inputs, 4 * width, 1, stride) if inputs != 4 * width else []
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu()


class ResNet50(nn.Module):
    """ResNet-50 on 2 images of 224 x 224, written out so that torchvision is not needed."""

    layer_map = 'resnet'

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv_norm(3, 64, 7, 2)
        inputs = 64
        for stage, depth in enumerate((3, 4, 6, 3)):
            width = 64 << stage
            first = Bottleneck(inputs, width, 2 if stage else 1)
            inputs = 4 * width
            rest = [Bottleneck(inputs, width, 1) for _ in range(depth - 1)]
            self.add_module(f'layer{stage + 1}', nn.Sequential(first, *rest))
        self.fc = nn.Linear(inputs, 1000)
        self.batch = torch.randn(2, 3, 224, 224)

    def forward(self) -> Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(self.batch)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((2, 3))).logsumexp(1).mean()


MODELS: dict[str, Callable[[], nn.Module]] = {
    'large': partial(Stack, 768, 12),
    'small': partial(Stack, 192, 12),
    'deep': partial(Stack, 64, 96),
    'resnet50': ResNet50,
}
