"""Builds transformers' pretrained models from their config alone (read in 5.27)."""

import contextlib
import inspect
import sys
from typing import Any

from torch import nn

from .runners import replaced

MODULE = 'transformers.modeling_utils'


def _from_config(cls: Any, name: str, *args: Any, config: Any = None, **kwargs: Any) -> nn.Module:
    kwargs.pop('attn_implementation', None)  # it may need a GPU, and has no weights
    if not hasattr(config, 'model_type'):
        read = cls.config_class.from_pretrained
        config, kwargs = read(config or name, return_unused_kwargs=True, **kwargs)
    own = inspect.signature(cls.__init__).parameters
    return cls(config, *args, **{key: kwargs[key] for key in kwargs if key in own}).eval()


def no_pretrained_weights() -> contextlib.AbstractContextManager:
    """Have `from_pretrained` open no weights, if transformers' models have been imported."""
    if MODULE not in sys.modules:
        return contextlib.nullcontext()
    base = sys.modules[MODULE].PreTrainedModel
    return replaced(base, 'from_pretrained', classmethod(_from_config))
