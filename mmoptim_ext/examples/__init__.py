"""Small models and data sets for configs/. `import mmoptim_ext` never imports them.

They need the `examples` extra. Every registered name starts with `Example`, so none can shadow,
or be shadowed by, a name in another project.
"""

from .classifier import ExampleClassifier
from .clip import ExampleCLIP
from .data import ExampleAverages, ExampleDigits, ExampleFashionMNIST, ExampleJitter
from .dcn import ExampleDeformableNet
from .hub import ExampleHubBackbone
from .mar import ExampleMAR, ExampleSampleHook
from .vit import ExampleMaskedPretraining, ExampleViT

__all__ = [
    'ExampleAverages',
    'ExampleCLIP',
    'ExampleClassifier',
    'ExampleDeformableNet',
    'ExampleDigits',
    'ExampleFashionMNIST',
    'ExampleHubBackbone',
    'ExampleJitter',
    'ExampleMAR',
    'ExampleMaskedPretraining',
    'ExampleSampleHook',
    'ExampleViT',
]
