"""Muon's orthogonalization of a batch of matrices, in few multiplications.

A Newton-Schulz step is X = XZ, where Z = aI + bR + cR^2 and R = X^T X. The next R is ZRZ, so a run
of steps can stay on the small square matrices, and multiply X once by the product of their Z: the
Gram form. All of those matrices are symmetric, so the blocks above the diagonal are not computed.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from .scratch import Scratch

_A, _B, _C = 3.4445, -4.7750, 2.0315


def orthogonalize(
    matrices: Tensor, steps: int, dtype: torch.dtype, scratch: Mapping[str, Scratch]
) -> Tensor:
    """Take `steps` steps in `dtype` on a contiguous batch of matrices, which is overwritten.

    The result is in the memory of that batch or of `scratch`, which must be a defaultdict.

    >>> from collections import defaultdict
    >>> batch = torch.diag(torch.tensor([30.0, 1.0]))[None]
    >>> orthogonalize(batch, 5, torch.float32, defaultdict(Scratch))
    tensor([[[0.6970, 0.0000],
             [0.0000, 1.1288]]])
    """
    _, rows, columns = matrices.shape
    like = matrices.shape, dtype, matrices.device
    # The norm is taken row by row, as one long float32 sum is both slower and less exact.
    norms = matrices.norm(dim=2, keepdim=True).norm(dim=1, keepdim=True)
    x = matrices.div_(norms.clamp_(min=1e-7))
    if x.dtype is not dtype:
        x = scratch['x'].take(*like)[0].copy_(x)
    spare, is_wide = scratch['spare'].take(*like)[0], rows < columns
    gram, z, product, work = (_Symmetric(x, scratch[name]) for name in ('r', 'z', 'q', 'work'))
    for run in _runs(steps, x):
        gram.set_gram(x.mT if is_wide else x)
        z.set_polynomial(gram)
        for step in range(1, run):
            work.set_product(z, gram)
            gram.set_product(work, z)
            if step == 1:
                product, z = z, product
            else:
                work.set_product(product, z)
                product, work = work, product
            z.set_polynomial(gram)
        q = z.whole(scratch['right'])
        if run > 1:  # using this product's symmetry would cost a digit where the rank is low
            out, _ = scratch['last'].take(q.shape, dtype, q.device)
            q = torch.bmm(product.whole(scratch['left']), q, out=out)
        left, right = (q.mT, x) if is_wide else (x, q)
        x, spare = torch.bmm(left, right, out=spare), x
    return x if x.dtype is matrices.dtype else matrices.copy_(x)


def _runs(steps: int, x: Tensor) -> list[int]:
    """Split the steps into runs, each of which forms R from X afresh.

    Rounding makes some eigenvalues of R negative, and each step multiplies those by 12. So the
    fewer digits the products have, the sooner a run must end. In bfloat16 a run of three
    can diverge where one direction dominates.
    """
    short, long = sorted(x.shape[1:])
    longest = 5 if _has_exact_products(x) else 2
    if 2 * long < 3 * short:  # the Gram form would be more work
        longest = 1
    return [min(longest, steps - done) for done in range(0, steps, longest)]


def _has_exact_products(x: Tensor) -> bool:
    try:
        return x.element_size() >= 4 and torch.get_float32_matmul_precision() == 'highest'
    except RuntimeError:  # the precision has been set for one back end
        return False


def _blocks_per_side(like: Tensor, side: int) -> int:
    """More blocks save more work, but small ones multiply slowly. A GPU wants few launches.

    In bfloat16 each block would be rounded again, and torch would copy the blocks of X.
    """
    most = min(8, side // 96) if like.is_cpu and like.element_size() >= 4 else 1
    return max(n for n in range(1, max(1, most) + 1) if side % n == 0)


class _Symmetric:
    """A batch of symmetric matrices, kept as their blocks on and below the diagonal."""

    def __init__(self, x: Tensor, scratch: Scratch) -> None:
        side = min(x.shape[1:])
        self.n = n = _blocks_per_side(x, side)
        places = [(i, j) for i in range(n) for j in range(i + 1)]
        # Each block is contiguous over the batch, or bmm would take the matrices one by one.
        shape = len(places), len(x), side // n, side // n
        self.memory, blocks = scratch.take(shape, x.dtype, x.device)
        self.lower = dict(zip(places, blocks))
        self.blocks = {(j, i): b.mT for (i, j), b in self.lower.items() if i > j} | self.lower

    def set_gram(self, x: Tensor) -> None:
        """Become X^T X."""
        columns = x.chunk(self.n, dim=2)
        for (i, j), block in self.lower.items():
            torch.bmm(columns[i].mT, columns[j], out=block)

    def set_product(
        self, left: '_Symmetric', right: '_Symmetric', keep: float = 0, factor: float = 1
    ) -> None:
        """Become keep * self + factor * left @ right, which is symmetric as the two commute."""
        for (i, j), block in self.lower.items():
            for k in range(self.n):
                pair = left.blocks[i, k], right.blocks[k, j]
                block.baddbmm_(*pair, beta=1 if k else keep, alpha=factor)

    def set_polynomial(self, gram: '_Symmetric') -> None:
        """Become aI + bR + cR^2."""
        self.memory.copy_(gram.memory)
        self.set_product(gram, gram, keep=_B, factor=_C)
        # A Python number would first be rounded to bfloat16, which doubles the final error.
        dtype = torch.promote_types(self.memory.dtype, torch.float32)
        a = self.memory.new_full((1,), _A, dtype=dtype)
        for i in range(self.n):
            self.lower[i, i].diagonal(dim1=1, dim2=2).add_(a)

    def whole(self, scratch: Scratch) -> Tensor:
        if self.n == 1:
            return self.lower[0, 0]
        _, count, size, _ = self.memory.shape
        shape = count, self.n, size, self.n, size
        whole, _ = scratch.take(shape, self.memory.dtype, self.memory.device)
        for (i, j), block in self.blocks.items():
            whole[:, i, :, j] = block
        return whole.view(count, self.n * size, self.n * size)
