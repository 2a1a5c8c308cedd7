"""A pretrained vision transformer from the `transformers` package, as a backbone."""

from mmengine.registry import MODELS
from torch import Tensor, nn

from ..checks import ConfigError

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


@MODELS.register_module()
class ExampleHubBackbone(nn.Module):
    """`name` is a model on the Hugging Face Hub, or a folder; `overrides` change its config."""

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
