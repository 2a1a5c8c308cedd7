"""Finds the part of a model that layer decay covers, and the modules that know their layers."""

from collections.abc import Callable, Collection

from torch import nn

from ..effects import Context
from ..tensors import TensorInfo, children, join, modules_by_path, relative
from .maps import Tower
from .protocols import offered_by
from .stacks import STEM_WORDS, SeveralTowers, find_trunks
from .tree import Node, words

_TEACHER_WORDS = {'teacher', 'ema', 'momentum', 'target'}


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

    def backbone(self, root: str) -> str | None:
        """Return the module below `root` that is named `*backbone`, and is no frozen teacher."""
        named = self._outermost(root, lambda name, _: name.endswith('backbone'))
        teachers = [path for path in named if words(path.removeprefix(root)) & _TEACHER_WORDS]
        students = [path for path in named if path not in teachers or self._is_active(path)]
        return self._only(students, 'backbones')

    def self_describing(self, root: str) -> str | None:
        """Return the module below `root` that can say what its layers are."""
        offering = self._outermost(root, lambda _, module: bool(offered_by(module)))
        path = self._only(offering, 'towers that each know their layers')
        # A frozen teacher must not answer for a student that offers nothing.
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
