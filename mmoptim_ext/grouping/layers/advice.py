"""What to tell a user whose layers were not found, or found only in part."""

import contextlib
from collections.abc import Sequence

from ...checks import ConfigError
from ..tensors import TensorInfo, ancestors, join, parent_of
from .search import Search
from .stacks import STEM_WORDS, SeveralTowers
from .structure import Structure
from .tree import words


def advise(search: Search, root: str, rate: float, error: ConfigError | None = None) -> str:
    """Return a sentence that says what will work for the module at `root`."""
    if isinstance(error, SeveralTowers):
        selectors = _selectors(error.lists, root)
        rules = [f'dict({keys}, layer_decay_rate={rate:g})' for keys in selectors]
        return f'Say which is meant: in its place, write rules=[{", ".join(rules)}].'
    with contextlib.suppress(ConfigError):
        tower = search.tower(search.backbone(root) or root)
        places = Structure(tower.module, tower.shapes, tower.idle).places
        if any(place.kind != 'top' for name, place in places.items() if name not in tower.idle):
            return "Use layer_map='blocks' instead, which reads them from the structure."
    return 'Give each layer a rule with an lr_mult, or write a LayerMap.'


def _selectors(lists: Sequence[str], root: str) -> list[str]:
    """Return the keys of a rule for each tower, given each tower's list of blocks.

    Blocks in `visual.blocks` give `match='visual'`. Blocks in the model's own `blocks` have no
    module to themselves, so they give `exclude=['visual']`.
    """
    homes = {}  # for each list, the outermost module that holds no other
    for own in lists:
        others = [f'.{other}.' for other in lists if other != own]
        alone = [path for path in ancestors(own) if not any(f'.{path}.' in o for o in others)]
        homes[own] = alone[0] if alone else own
    selectors = [f'match={home!r}' for own, home in homes.items() if home != own]
    if trunk := next((own for own, home in homes.items() if home == own), None):
        rivals = [home for own, home in homes.items() if own != trunk]
        selectors.append(f'match={root!r}, exclude={rivals}' if root else f'exclude={rivals}')
    return selectors


def stem_of(search: Search, root: str) -> list[TensorInfo]:
    """Return the embeddings that feed the blocks at `root`, from there or from its parent."""
    for path in (root, parent_of(root)):
        tower = search.tower(path)
        with contextlib.suppress(ConfigError):
            places = Structure(tower.module, tower.shapes, tower.idle).places
            if stem := [name for name, place in places.items() if place.kind == 'stem']:
                is_named = any(words(name) & STEM_WORDS for name in stem)
                return [search.context.by_name[join(path, name)] for name in stem if is_named]
    return []
