"""LoRA's narrow GEMMs, whose time is all in passing once over a tensor of [tokens, width].

They apply dropout's mask and convert the adapter's matrices on the way. All tensors are dense.
RANKS is the rank, rounded up to a size that `tl.dot` takes.
"""

import triton
import triton.language as tl


@triton.jit
def _factor(
    matrix: tl.tensor,
    ranks: tl.tensor,
    columns: tl.tensor,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_B: tl.constexpr,
) -> tl.tensor:
    """A tile of a lora_A, which is [RANK, WIDTH], or of a lora_B, which is [WIDTH, RANK]."""
    offsets = columns * RANK + ranks if IS_B else ranks * WIDTH + columns
    return tl.load(matrix + offsets, (ranks < RANK) & (columns < WIDTH), 0.0)


@triton.jit(do_not_specialize=["tokens", "splits"])
def shrink_and_expand(
    inputs: tl.tuple,
    outputs: tl.tuple,
    tokens: tl.tensor,
    splits: tl.tensor,
    scaling: tl.tensor,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    IS_BACKWARD: tl.constexpr,
    MASKED: tl.constexpr,
    ADDEND_DIMS: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Shrink ROWS tokens from DEPTH to RANK, and expand them to WIDTH. Store both results.

    _mlp/low_rank.py has the formulas. A DEPTH or a WIDTH of 0 leaves that half out. Without the
    first half, the columns of the same tokens are shared by `splits` programs.
    """
    x, shrinker, expander, mask, addend = inputs
    DTYPE: tl.constexpr = x.dtype.element_ty
    split = tl.program_id(0) % splits
    rows = (tl.program_id(0) // splits).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    ranks = tl.arange(0, RANKS)
    in_narrow = (rows < tokens) & (ranks[None, :] < RANK)

    if DEPTH:
        total = tl.full((ROWS, RANKS), 0, tl.float32)
        for start in range(0, DEPTH, BLOCK):
            k = start + tl.arange(0, BLOCK)
            offsets, inside = rows * DEPTH + k[None, :], (rows < tokens) & (k[None, :] < DEPTH)
            tile = tl.load(x + offsets, inside, 0.0)
            if MASKED and not IS_BACKWARD:
                tile *= tl.load(mask + offsets, inside, 0).to(DTYPE)
            factor = _factor(shrinker, ranks[None, :], k[:, None], RANK, DEPTH, IS_BACKWARD)
            total = tl.dot(tile, factor.to(DTYPE), total)
        narrow = (total * scaling if IS_BACKWARD else total).to(DTYPE)
        tl.store(outputs[0] + rows * RANK + ranks[None, :], narrow, in_narrow)
    else:
        narrow = tl.load(x + rows * RANK + ranks[None, :], in_narrow, 0.0)

    if WIDTH:
        for start in range(split * BLOCK, WIDTH, splits * BLOCK):
            columns = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)[None, :]
            places, exists = rows * WIDTH + columns, (rows < tokens) & (columns < WIDTH)
            right = _factor(expander, ranks[:, None], columns, RANK, WIDTH, not IS_BACKWARD)
            term = tl.dot(narrow, right.to(DTYPE))
            if not IS_BACKWARD:
                term *= scaling
            elif MASKED:
                term *= tl.load(mask + places, exists, 0).to(tl.float32)
            if ADDEND_DIMS == 1:
                term += tl.load(addend + columns, columns < WIDTH, 0.0)
            elif ADDEND_DIMS == 2:
                term += tl.load(addend + places, exists, 0.0)
            tl.store(outputs[len(outputs) - 1] + places, term, exists)


@triton.jit
def _sum_over_tokens(
    wide: tl.tensor,
    narrow: tl.tensor,
    mask: tl.tensor,
    grad: tl.tensor,
    first: tl.tensor,
    tokens: tl.tensor,
    scaling: tl.tensor,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    NARROW_STRIDE: tl.constexpr,
    IS_B: tl.constexpr,
    MASKED: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns, ranks = first + tl.arange(0, COLUMNS)[:, None], tl.arange(0, RANKS)[None, :]
    total = tl.full((COLUMNS, RANKS), 0, tl.float32)
    for start in range(0, tokens, BLOCK):
        t = start + tl.arange(0, BLOCK).to(tl.int64)
        offsets, inside = t[None, :] * WIDTH + columns, (t[None, :] < tokens) & (columns < WIDTH)
        tile = tl.load(wide + offsets, inside, 0.0)
        if MASKED:
            tile *= tl.load(mask + offsets, inside, 0).to(tile.dtype)
        exists = (t[:, None] < tokens) & (ranks < RANK)
        right = tl.load(narrow + t[:, None] * NARROW_STRIDE + ranks, exists, 0.0)
        total = tl.dot(tile, right, total)
    places = columns * RANK + ranks if IS_B else ranks * WIDTH + columns
    tl.store(grad + places, total * scaling, (columns < WIDTH) & (ranks < RANK))


@triton.jit(do_not_specialize=["tokens"])
def adapter_grads(
    inputs: tl.tuple,
    outputs: tl.tuple,
    tokens: tl.tensor,
    scalings: tl.tuple,
    TABLE: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store `scaling · (wide · mask).T @ narrow` for each lora_B, and its transpose for a lora_A.

    The inputs are those three for one gradient after another. A row of TABLE has the gradient's
    first program and the one after its last, and then the constants of `_sum_over_tokens`. One
    program adds up all the tokens for its columns, so the result is deterministic.
    """
    program = tl.program_id(0)
    for i in tl.static_range(len(TABLE)):
        if (program >= TABLE[i][0]) & (program < TABLE[i][1]):
            _sum_over_tokens(
                inputs[3 * i],
                inputs[3 * i + 1],
                inputs[3 * i + 2],
                outputs[i],
                (program - TABLE[i][0]) * COLUMNS,
                tokens,
                scalings[i],
                TABLE[i][2],
                TABLE[i][3],
                TABLE[i][4],
                TABLE[i][5],
                TABLE[i][6],
                TABLE[i][7],
                COLUMNS,
                BLOCK,
            )
