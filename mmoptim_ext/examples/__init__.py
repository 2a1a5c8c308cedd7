"""Small models and data sets for configs/. `import mmoptim_ext` never imports them.

They need the `examples` extra. Every registered name starts with `Example`, so none can shadow,
or be shadowed by, a name in another project.
"""

# ruff: noqa: F401
from .classifier import ExampleClassifier, ExampleHubBackbone
from .clip import ExampleCLIP
from .data import ExampleAverages, ExampleDigits, ExampleFashionMNIST, ExampleJitter
from .dcn import ExampleDeformableNet
from .mar import ExampleMAR, ExampleSampleHook
from .transformer import ExampleMaskedPretraining, ExampleViT
