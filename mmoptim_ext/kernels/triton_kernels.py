"""The Triton kernels. One launch walks a whole table, with a program for each block of a tensor.

bfloat16 is handled as bits, which Triton's interpreter gets right too.
"""

import triton
import triton.language as tl

# The columns of the table: five of addresses, then each tensor's size, first block and group.
WEIGHT, GRAD, REMAINDER, FIRST, SECOND, SIZE, START, GROUP = map(tl.constexpr, range(8))
# The fields of `Rates`, of which each group has one.
LR, DECAY, L2, SIGN, KEEP1, TAKE1, KEEP2, TAKE2, EPS, NESTEROV, CAP, LOG1, LOG2, RATES = map(
    tl.constexpr, range(14)
)


@triton.jit
def _address(row, tensors, COLUMN: tl.constexpr, dtype: tl.constexpr, WIDE: tl.constexpr):
    pointer = tl.load(row + COLUMN * tensors).to(tl.pointer_type(dtype))
    if WIDE:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _get(pointer, left, WIDE: tl.constexpr, BLOCK: tl.constexpr):
    """Only an aligned block with no mask gets 128-bit loads."""
    at = tl.arange(0, BLOCK)
    if WIDE:
        value = tl.load(pointer + at)
    else:
        value = tl.load(pointer + at, at < left, other=0)
    return value


@triton.jit
def _put(pointer, value, left, WIDE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    if WIDE:
        tl.store(pointer + at, value)
    else:
        tl.store(pointer + at, value, at < left)


@triton.jit
def _plus(value, factor, weight):
    """A factor of 0 adds nothing, even for an infinite weight."""
    return tl.where(factor == 0, value, value + factor * weight)


@triton.jit
def _block(
    row, tensors, start, left, rates, stats, packed, offset, clip, scale,
    STAGE: tl.constexpr, HALF: tl.constexpr, LOW: tl.constexpr, WIDE: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Do one stage on one block, and return the two vectors whose squares it may sum.

    `stats` are the tensor's two bias corrections and two squared norms. The compiler drops
    the loads whose values a stage does not use.
    """
    dtype: tl.constexpr = tl.int16 if HALF else tl.float32
    w_at = _address(row, tensors, WEIGHT, dtype, WIDE) + start
    g_at = _address(row, tensors, GRAD, dtype, WIDE) + start
    low_at = _address(row, tensors, REMAINDER, tl.int16, WIDE) + start
    m_at = _address(row, tensors, FIRST, tl.float32, WIDE) + start
    v_at = _address(row, tensors, SECOND, tl.float32, WIDE) + start
    if WIDE:  # this changes nothing, but shows the compiler that it is aligned
        offset = offset // 8 * 8
    packed_at = packed + offset + start
    w = tl.zeros([BLOCK], tl.float32)
    g = w
    if STAGE != 'average':
        g = _get(g_at, left, WIDE, BLOCK)
        if HALF:
            g = (g.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    if STAGE != 'norm':
        w = _get(w_at, left, WIDE, BLOCK)
        if HALF:
            bits = w.to(tl.int32) << 16
            if LOW:  # beside a weight that was set to zero, a negative one would give NaN's bits
                low = _get(low_at, left, WIDE, BLOCK).to(tl.int32)
                bits += tl.where((bits << 1) == 0, 0, low)
            w = bits.to(tl.float32, bitcast=True)

    u = g
    if STAGE == 'average':
        m = _get(m_at, left, WIDE, BLOCK)
        _put(m_at, m + scale * (w - m), left, WIDE, BLOCK)
    elif STAGE != 'norm':
        g *= clip
        if STAGE == 'adam' or (STAGE == 'sgd' or STAGE == 'sgd momentum'):
            g = _plus(g * tl.load(rates + SIGN), tl.load(rates + L2), w)
        u = g
        if STAGE == 'muon apply':
            u = _get(packed_at, left, WIDE, BLOCK).to(tl.float32) * scale
        elif STAGE != 'sgd':
            m = _get(m_at, left, WIDE, BLOCK)
            keep, take = tl.load(rates + KEEP1), tl.load(rates + TAKE1)
            is_nesterov = tl.load(rates + NESTEROV) != 0
            if STAGE == 'sgd momentum':
                m = keep * m + take * g
                _put(m_at, m, left, WIDE, BLOCK)
                u = tl.where(is_nesterov, g + keep * m, m)
            else:
                if STAGE != 'lamb apply' and STAGE != 'muon pack':
                    m += take * (g - m)
                    _put(m_at, m, left, WIDE, BLOCK)
                if STAGE == 'muon momentum' or STAGE == 'muon pack':
                    u = tl.where(is_nesterov, g + keep * (m - g), m)
                else:
                    v = _get(v_at, left, WIDE, BLOCK)
                    if STAGE != 'lamb apply':
                        v = tl.load(rates + KEEP2) * v + tl.load(rates + TAKE2) * g * g
                        _put(v_at, v, left, WIDE, BLOCK)
                    root = tl.sqrt(v / tl.load(stats + 1)) + tl.load(rates + EPS)
                    u = m / tl.load(stats) / root

        if STAGE == 'muon pack':
            if packed.dtype.element_ty == tl.float16:  # whose range needs a norm of 1
                u *= 1 / tl.maximum(tl.sqrt(tl.load(stats + 3)), 1e-7)
            _put(packed_at, u.to(packed.dtype.element_ty), left, WIDE, BLOCK)
        elif STAGE != 'muon momentum':
            u = _plus(u, tl.load(rates + DECAY), w)
            if STAGE != 'lamb moments':
                lr = tl.load(rates + LR)
                if STAGE == 'lamb apply':  # a cap of 0 leaves out the trust ratio
                    capped = tl.minimum(tl.sqrt(tl.load(stats + 2)), tl.load(rates + CAP))
                    u_norm = tl.sqrt(tl.load(stats + 3))
                    lr *= tl.where(tl.minimum(capped, u_norm) > 0, capped / u_norm, 1.0)
                w -= lr * u
                if HALF:  # CUDA's NaN has all its low bits set, and rounding them up would give -0
                    bits = tl.where(w == w, w.to(tl.int32, bitcast=True), 0x7FC00000)
                    high = (bits + 0x8000) >> 16
                    _put(w_at, high.to(tl.int16), left, WIDE, BLOCK)
                    if LOW:
                        _put(low_at, (bits - (high << 16)).to(tl.int16), left, WIDE, BLOCK)
                else:
                    _put(w_at, w, left, WIDE, BLOCK)
    return w, u


@triton.jit(do_not_specialize=['tensors', 'first_block', 'first_tensor'])
def walk(
    owners, table, tensors, first_block, first_tensor, rates, stats, sums, packed,
    norm, max_norm, limit, scale,
    STAGE: tl.constexpr, HALF: tl.constexpr, LOW: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Do one stage on each block, unless the norm is over `limit`. A negative limit is none."""
    block = tl.program_id(0) + first_block
    tensor = tl.load(owners + block)
    row = table + tensor
    size = tl.load(row + SIZE * tensors)
    start = (block - tl.load(row + START * tensors)) * BLOCK
    left = size - start
    # Views into DDP's buckets or FSDP's buffers need not be aligned. A wide load of them crashes
    # a GPU, but not the interpreter.
    addresses = tl.load(row)
    for column in tl.static_range(1, SIZE):
        addresses |= tl.load(row + column * tensors)
    offset = (tensor - first_tensor) * size  # in `packed`, which stacks tensors of one size
    if STAGE == 'muon pack' or STAGE == 'muon apply':
        addresses |= 2 * offset
    total = tl.load(norm)
    if (total <= limit) | (limit < 0):
        clip = tl.minimum(max_norm / (total + 1e-6), 1.0)
        own_rates = rates + tl.load(row + GROUP * tensors) * RATES
        own_stats = stats + 4 * tensor
        if (left >= BLOCK) & (addresses % 16 == 0):
            w, u = _block(
                row, tensors, start, left, own_rates, own_stats, packed, offset, clip, scale,
                STAGE, HALF, LOW, True, BLOCK,
            )  # fmt: skip
        else:
            w, u = _block(
                row, tensors, start, left, own_rates, own_stats, packed, offset, clip, scale,
                STAGE, HALF, LOW, False, BLOCK,
            )  # fmt: skip
        # Both branches share these sums, so their order does not depend on the alignment.
        if STAGE == 'norm':
            tl.store(sums + block, tl.sum(u * u))
        elif STAGE == 'lamb moments' or STAGE == 'muon momentum':
            if STAGE == 'lamb moments':
                tl.store(sums + 2 * block, tl.sum(w * w))
            tl.store(sums + 2 * block + 1, tl.sum(tl.where(tl.arange(0, BLOCK) < left, u * u, 0)))


@triton.jit(do_not_specialize=['tensors'])
def count(table, tensors, counts, rates, stats, norm, limit, BLOCK: tl.constexpr):
    """Count the step unless it is skipped, and work out the bias corrections in float64."""
    tensor = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = tensor < tensors
    is_taken = (tl.load(norm) <= limit) | (limit < 0)
    step = tl.load(counts + tensor, mask, other=1) + is_taken.to(tl.float32)
    tl.store(counts + tensor, step, mask)
    own_rates = rates + tl.load(table + GROUP * tensors + tensor, mask, other=0) * RATES
    for moment in tl.static_range(2):
        power = tl.exp(step.to(tl.float64) * tl.load(own_rates + LOG1 + moment).to(tl.float64))
        tl.store(stats + 4 * tensor + moment, (1 - power).to(tl.float32), mask)


@triton.jit(do_not_specialize=['tensors'])
def add_up(table, tensors, sums, stats, BLOCK: tl.constexpr):
    """Add up each tensor's blocks in a fixed order, so that a run repeats bit for bit."""
    tensor = tl.program_id(0)
    block = tl.load(table + START * tensors + tensor)
    end = block + tl.cdiv(tl.load(table + SIZE * tensors + tensor), BLOCK)
    w, u = tl.zeros([1024], tl.float32), tl.zeros([1024], tl.float32)
    while block < end:
        at = block + tl.arange(0, 1024)
        w += tl.load(sums + 2 * at, at < end, other=0)
        u += tl.load(sums + 2 * at + 1, at < end, other=0)
        block += 1024
    tl.store(stats + 4 * tensor + 2, tl.sum(w))
    tl.store(stats + 4 * tensor + 3, tl.sum(u))


@triton.jit
def symmetric(
    left, right, added, out, side, left_row, left_inner, right_inner, right_column, beta, alpha,
    INNER: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr, ADDS: tl.constexpr,
):  # fmt: skip
    """Compute a tile on or below the diagonal of beta * added + alpha * left @ right; mirror it."""
    tile, matrix = tl.program_id(0), tl.program_id(1).to(tl.int64)
    i = ((tl.sqrt(8.0 * tile + 1.5) - 1) / 2).to(tl.int32)
    j = tile - i * (i + 1) // 2
    rows, columns = i * TILE + tl.arange(0, TILE), j * TILE + tl.arange(0, TILE)
    inner, first = tl.arange(0, DEPTH), matrix * side * INNER
    a = left + first + rows[:, None] * left_row + inner[None, :] * left_inner
    b = right + first + inner[:, None] * right_inner + columns[None, :] * right_column
    total = tl.zeros((TILE, TILE), tl.float32)
    for _ in range(INNER // DEPTH):
        total = tl.dot(tl.load(a), tl.load(b), total)
        a += DEPTH * left_inner
        b += DEPTH * right_inner
    corner = matrix * side * side
    at = corner + rows[:, None] * side + columns[None, :]
    total *= alpha
    if ADDS:
        total += beta * tl.load(added + at).to(tl.float32)
    result = total.to(tl.float16)
    tl.store(out + at, result)
    if i != j:
        tl.store(out + corner + columns[:, None] * side + rows[None, :], tl.trans(result))
