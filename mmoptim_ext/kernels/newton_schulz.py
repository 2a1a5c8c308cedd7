"""Muon's orthogonalization of a batch of matrices, in few multiplications.

A Newton-Schulz step is X = XZ, where Z = aI + bR + cR^2 and R = X^T X. The next R is ZRZ, so a run
of steps can stay on the small square matrices, and multiply X once by the product of their Z: the
Gram form. All of those matrices are symmetric, so the blocks above the diagonal are not computed.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .routes import passes, triton_for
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
    x = _normalize(matrices)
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


def _normalize(matrices: Tensor) -> Tensor:
    # The norm is taken row by row, as one long float32 sum is both slower and less exact.
    norms = matrices.norm(dim=2, keepdim=True).norm(dim=1, keepdim=True)
    return matrices.div_(norms.clamp_(min=1e-7))


def orthogonalize_half(matrices: Tensor, steps: int) -> Tensor:
    """Take the steps in float16, for a GPU. A float16 batch is already divided by its norms.

    Here aI is kept out of Z, which would round away the rest of its diagonal. The Gram form takes a
    run of two steps and then runs of three, as in Dao-AILab's gram-newton-schulz.
    """
    if matrices.dtype is not torch.float16:
        return matrices.copy_(orthogonalize_half(_normalize(matrices).half(), steps))
    x, (short, long) = matrices, sorted(matrices.shape[1:])
    is_wide, is_oblong, done = x.shape[1] <= x.shape[2], 2 * long > 3 * short, 0
    while done < steps:
        run = min(3 if done else 2, steps - done) if is_oblong else 1
        r = _symmetric(x, x.mT) if is_wide else _symmetric(x.mT, x)
        q = z = _symmetric(r, r, r, _B, _C)
        if run > 1:
            q = z.clone()
            q.diagonal(dim1=1, dim2=2).add_(_A)
        for _ in range(1, run):
            y = _symmetric(r, z, r, _A)
            r = _symmetric(z, y, y, _A)
            z = _symmetric(r, r, r, _B, _C)
            q = _symmetric(q, z, q, _A)
        pair = (q, x) if is_wide else (x, q.mT)
        x = torch.bmm(*pair) if run > 1 else torch.baddbmm(x, *pair, beta=_A)
        done += run
    return x


def _symmetric(
    left: Tensor, right: Tensor, added: Tensor | None = None, beta: float = 0, alpha: float = 1
) -> Tensor:
    """Return beta * added + alpha * left @ right, which is known to be symmetric."""
    triton: Any = triton_for(left.device)
    if triton and triton.takes_product(left) and _has_products(left.device):
        return triton.symmetric_product(left, right, added, beta, alpha)
    if added is None:
        return torch.bmm(left, right)
    return torch.baddbmm(added, left, right, beta=beta, alpha=alpha)


def _has_products(device: torch.device) -> bool:
    def trial(route: str) -> list[Tensor]:
        generator, triton = torch.Generator().manual_seed(0), triton_for(device)
        x = (
            torch.randn(2, 256, 256, generator=generator, device='cpu').to(device, torch.float16)
            / 16
        )
        square = x + x.mT
        cases = (x, x.mT, None), (x.mT, x, None), (square, square, square)
        if route == 'triton' and triton:
            return [triton.symmetric_product(*case, 2, 0.5).float() for case in cases]
        return [a.float() @ b.float() / 2 + (0 if c is None else 2 * c) for a, b, c in cases]

    return passes(('symmetric', device), 'triton', trial, 2e-3)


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
