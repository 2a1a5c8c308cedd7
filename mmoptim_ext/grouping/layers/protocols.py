"""The four ways in which models describe their own layers. Each gives an lr factor per name."""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

_JOIN_PREVIOUS = 99999  # timm's mark for "part of the layer before"


def _spark(method: Callable, names: list[str], rate: float) -> list[float]:
    return [rate ** method(name)[1] for name in names]


def _internimage(method: Callable, names: list[str], rate: float) -> list[float]:
    table = method(rate)
    return [next((v for key, v in table.items() if key in name), 1.0) for name in names]


def _mmpretrain(method: Callable, names: list[str], rate: float) -> list[float]:
    # mmpretrain's backbones take a prefix, and its ResNet works only with 'backbone.'.
    prefixed = 'prefix' in inspect.signature(method).parameters
    depths = (method(f'backbone.{n}', prefix='backbone.') if prefixed else method(n) for n in names)
    return [rate ** (total - layer - 1) for layer, total in depths]


def _timm_ordering(matcher: Any) -> Callable[[str], tuple]:
    """Turn a `group_matcher()` into a key that sorts names from the stem to the top."""
    if callable(matcher):
        return lambda name: tuple(key) if isinstance(key := matcher(name), Iterable) else (key,)
    patterns = []
    for rank, spec in enumerate(matcher.values()):
        for regex, suffix in [(spec, None)] if isinstance(spec, str) else spec or ():
            patterns.append((rank, re.compile(regex), suffix or ()))

    def key(name: str) -> tuple:
        for rank, pattern, suffix in patterns:
            if found := pattern.match(name):
                return tuple(float(part) for part in (rank, *found.groups(), *suffix))
        return (math.inf,)

    return key


def _timm(method: Callable, names: list[str], rate: float) -> list[float]:
    takes_coarse = 'coarse' in inspect.signature(method).parameters
    ordering = _timm_ordering(method(coarse=False) if takes_coarse else method())
    keys = [ordering(name) for name in names]
    layer_ids, top = {}, -1
    for key in sorted(set(keys)):
        if top < 0 or key[-1] != _JOIN_PREVIOUS:
            top += 1
        layer_ids[key] = top
    return [rate ** (top - layer_ids[key]) for key in keys]


#: By method name, in the order in which a model is asked.
PROTOCOLS: Mapping[str, Callable[[Callable, list[str], float], list[float]]] = {
    'get_layer_id_and_scale_exp': _spark,
    'lr_decay_keywords': _internimage,
    'get_layer_depth': _mmpretrain,
    'group_matcher': _timm,
}


def offered_by(module: object) -> list[str]:
    return [method for method in PROTOCOLS if callable(getattr(module, method, None))]
