"""Finds the part of a model that layer decay covers, and asks it or a map for the layers."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from torch import nn

from ...checks import ConfigError, some
from ...registry import LAYER_MAPS
from ..effects import Context
from ..tensors import TensorInfo, ancestors, children, join, modules_by_path, parent_of, relative
from .maps import LayerMap, Tower
from .protocols import PROTOCOLS, offered_by
from .stacks import STEM_WORDS, SeveralTowers, find_trunks
from .structure import Position, Structure
from .tree import Node, words

_TEACHER_WORDS = {'teacher', 'ema', 'momentum', 'target'}


class Layers(NamedTuple):
    """The lr factors of one tower. A tensor that is left out has the factor 1."""

    source: str  # the method or the map that gave them
    path: str  # the module that they cover
    factors: Mapping[TensorInfo, float]


class Search:
    """Searches a model by module path, for a rule that may scale only the `covered` tensors."""

    def __init__(self, context: Context, covered: Collection[TensorInfo]) -> None:
        self.context = context
        self.modules = modules_by_path(context.model)
        # The tensors that this rule will scale.
        self.active = {t for t in covered if not context.is_frozen(t) and t not in context.layered}

    def tensors_in(self, path: str) -> dict[str, TensorInfo]:
        local = ((relative(name, path), tensor) for name, tensor in self.context.by_name.items())
        return {name: tensor for name, tensor in local if name is not None}

    def tower(self, path: str) -> Tower:
        inside = self.tensors_in(path)
        return Tower(
            module=self.modules[path],
            shapes={name: tensor.shape for name, tensor in inside.items()},
            idle=frozenset(name for name, tensor in inside.items() if tensor not in self.active),
            warn=self.context.warn,
        )

    def ask_model(self, root: str, rate: float) -> Layers | None:
        """Ask the module at `root` for its layers, then its backbone, and so on inwards."""
        path: str | None = root
        while path is not None:
            module = self.modules[path]
            # These methods expect named_parameters(), which lists a tied tensor once.
            names: dict[TensorInfo, str] = {}
            for name, tensor in self.tensors_in(path).items():
                names.setdefault(tensor, name)
            for method in offered_by(module):
                with contextlib.suppress(NotImplementedError):  # then the next method is asked
                    factors = PROTOCOLS[method](getattr(module, method), [*names.values()], rate)
                    return Layers(f'{join(path, method)}()', path, dict(zip(names, factors)))
            path = self._backbone(path) or self._self_describing(path)
        return None

    def ask_map(self, root: str, rate: float, layer_map: LayerMap) -> Layers:
        path = self._backbone(root) or root
        name = next((k for k, v in LAYER_MAPS.module_dict.items() if v is type(layer_map)), None)
        source = f'the {name!r} map' if name else type(layer_map).__name__
        try:
            exponents = layer_map.exponents(self.tower(path))
        except SeveralTowers as error:
            error.lists = [join(path, pattern) for pattern in error.lists]
            raise
        inside = self.tensors_in(path)
        if strays := sorted(exponents.keys() - inside.keys()):
            raise ConfigError(f'{source} returns names that are not in tower.names: {some(strays)}')
        # Reversed, so that the first name of a tied tensor wins.
        factors = {inside[n]: rate ** exponents[n] for n in reversed(inside) if n in exponents}
        return Layers(f'{source} of {path or "the model"}', path, factors)

    def advice(self, root: str, rate: float, error: ConfigError | None = None) -> str:
        """Return a sentence that says what will work for the module at `root`."""
        if isinstance(error, SeveralTowers):
            return _advise_towers(error.lists, rate)
        with contextlib.suppress(ConfigError):
            tower = self.tower(self._backbone(root) or root)
            if any(p.kind != 'top' for n, p in _positions(tower).items() if n not in tower.idle):
                return "Use layer_map='blocks' instead, which reads them from the structure."
        return 'Give each layer a rule with an lr_mult, or write a LayerMap.'

    def stem_of(self, root: str) -> list[TensorInfo]:
        """Return the embeddings that feed the blocks at `root`, from there or from its parent."""
        for path in (root, parent_of(root)):
            with contextlib.suppress(ConfigError):
                if stem := [n for n, p in _positions(self.tower(path)).items() if p.kind == 'stem']:
                    is_named = any(words(name) & STEM_WORDS for name in stem)
                    return [self.context.by_name[join(path, name)] for name in stem if is_named]
        return []

    def _backbone(self, root: str) -> str | None:
        """Return the module below `root` that is named `*backbone`, and is no frozen teacher."""
        named = self._outermost(root, lambda name, _: name.endswith('backbone'))
        teachers = [path for path in named if words(path.removeprefix(root)) & _TEACHER_WORDS]
        students = [path for path in named if path not in teachers or self._is_active(path)]
        return self._only(students, 'backbones')

    def _self_describing(self, root: str) -> str | None:
        """Return the module below `root` that has one of the methods in PROTOCOLS."""
        offering = self._outermost(root, lambda _, module: bool(offered_by(module)))
        path = self._only(offering, 'towers that each know their layers')
        # Do not use a frozen teacher's method for a student that has none.
        if path and not self._is_active(path) and self.towers_outside(root, path):
            return None
        return path

    def towers_outside(self, root: str, path: str) -> list[str]:
        """Return the lists of blocks that have something to train, in `root` but not in `path`."""
        tower = self.tower(root)
        rest = {n: s for n, s in tower.shapes.items() if relative(join(root, n), path) is None}
        return [
            join(root, stack.label)
            for stack in find_trunks(Node(tower.module, rest))
            if stack.has_real_blocks and not stack.is_aside and not tower.idle >= {*stack.names}
        ]

    def _is_active(self, path: str) -> bool:
        return not self.active.isdisjoint(self.tensors_in(path).values())

    def _outermost(self, root: str, test: Callable[[str, nn.Module], bool]) -> list[str]:
        """Return the outermost modules below `root` whose name and module pass the test."""
        found = []
        for name, child in children(self.modules[root]):
            path = join(root, name)
            if path not in self.modules:  # a reference back to an ancestor
                continue
            inner = [path] if test(name, child) else self._outermost(path, test)
            # The CNN in a hybrid's stem is not the backbone, though it is often called that.
            is_stem = words(name) & STEM_WORDS and not name.endswith('backbone')
            if inner and not (is_stem and self.towers_outside(root, path)):
                found += inner
        return found

    def _only(self, paths: list[str], what: str) -> str | None:
        """Return the one path, or raise if there are more. Frozen copies and aliases drop out."""
        distinct: dict[int, str] = {}
        for path in filter(self.tensors_in, paths):
            distinct.setdefault(id(self.modules[path]), path)
        paths = [*distinct.values()]
        paths = [*filter(self._is_active, paths)] or paths[:1]
        if len(paths) > 1:
            raise SeveralTowers(
                f'it has {len(paths)} {what}: {", ".join(paths)}',
                [join(path, '*') for path in paths],
            )
        return paths[0] if paths else None


def _positions(tower: Tower) -> dict[str, Position]:
    """Unlike `tower.structure()`, this warns of no guesses."""
    return Structure(tower.module, tower.shapes, tower.idle).positions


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
