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
        return _advise_towers(error.lists, rate)
    with contextlib.suppress(ConfigError):
        tower = search.tower(search.backbone(root) or root)
        positions = Structure(tower.module, tower.shapes, tower.idle).positions
        if any(p.kind != 'top' for name, p in positions.items() if name not in tower.idle):
            return "Use layer_map='blocks' instead, which reads them from the structure."
    return 'Give each layer a rule with an lr_mult, or write a LayerMap.'


def _advise_towers(lists: Sequence[str], rate: float) -> str:
    """Write out the rules only if each list of blocks has a module to itself.

    Lists that share a module may run in a row, side by side, or as a trunk and its head.
    """
    homes = []
    for own in lists:
        others = [name for other in lists if other != own for name in ancestors(other)]
        homes += [path for path in ancestors(parent_of(own)) if path and path not in others][:1]
    if len(homes) < len(lists):
        return (
            'Say which is meant: select one list with the `match` or `exclude` of a rule that has '
            'the rate, or write a LayerMap if they run in a row.'
        )
    rules = ', '.join(f'dict(match={home!r}, layer_decay_rate={rate:g})' for home in homes)
    return f'Say which is meant: write rules=[{rules}] in its place, less any that is a new head.'


def stem_of(search: Search, root: str) -> list[TensorInfo]:
    """Return the embeddings that feed the blocks at `root`, from there or from its parent."""
    for path in (root, parent_of(root)):
        tower = search.tower(path)
        with contextlib.suppress(ConfigError):
            positions = Structure(tower.module, tower.shapes, tower.idle).positions
            if stem := [name for name, position in positions.items() if position.kind == 'stem']:
                is_named = any(words(name) & STEM_WORDS for name in stem)
                return [search.context.by_name[join(path, name)] for name in stem if is_named]
    return []
