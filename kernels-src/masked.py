"""The narrow GEMMs of a LoRA adapter with dropout, which apply its mask on the way.

Their time is all in passing once over a long tensor. Masking it beforehand would treble that.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["tokens"])
def masked_gemm(
    inputs: tl.tuple,
    outputs: tl.tuple,
    tokens: tl.tensor,
    OVER_TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store parts that add up to (x · mask) @ factor.T, or with OVER_TOKENS to the gradient's form.

    x and the mask are [tokens, WIDTH]. The factor is [RANK, WIDTH], and the parts are
    [parts, tokens, RANK]. With OVER_TOKENS the factor is [tokens, RANK], and the parts are
    [parts, WIDTH, RANK] and add up to (x · mask).T @ factor. All are dense.
    """
    x, mask, factor = inputs
    length, depth = (WIDTH, tokens) if OVER_TOKENS else (tokens, WIDTH)
    row_blocks, rank_blocks = tl.cdiv(length, ROWS), tl.cdiv(RANK, RANKS)
    program, parts = tl.program_id(0), tl.num_programs(0) // (row_blocks * rank_blocks)
    ranks = program % rank_blocks * RANKS + tl.arange(0, RANKS)[None, :]
    rows = (program // rank_blocks % row_blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    part = program // (rank_blocks * row_blocks)

    total = tl.full((ROWS, RANKS), 0, tl.float32)
    for step in range(part, tl.cdiv(depth, BLOCK), parts):
        k = step * BLOCK + tl.arange(0, BLOCK).to(tl.int64)
        if OVER_TOKENS:
            offsets, factor_offsets = k[None, :] * WIDTH + rows, k[:, None] * RANK + ranks
        else:
            offsets, factor_offsets = rows * WIDTH + k[None, :], ranks * WIDTH + k[:, None]
        inside = (rows < length) & (k[None, :] < depth)
        kept = tl.load(x + offsets, inside, 0.0) * tl.load(mask + offsets, inside, 0).to(
            x.dtype.element_ty
        )
        right = tl.load(factor + factor_offsets, (k[:, None] < depth) & (ranks < RANK), 0.0)
        total = tl.dot(kept, right, total)
    target = outputs[0] + (part.to(tl.int64) * length + rows) * RANK + ranks
    tl.store(target, total, (rows < length) & (ranks < RANK))


@triton.jit(do_not_specialize=["parts", "count"])
def add_parts(
    inputs: tl.tuple, outputs: tl.tuple, parts: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Add up, in a fixed order, the parts of `count` elements that `masked_gemm` has stored."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    first, total = tl.full((), 0, tl.int32), tl.full((BLOCK,), 0, tl.float32)
    while first < parts:
        part = first + tl.arange(0, 16).to(tl.int64)[:, None]
        exists = (part < parts) & (index[None, :] < count)
        total += tl.sum(tl.load(inputs[0] + part * count + index[None, :], exists, 0.0), 0)
        first += 16
    tl.store(outputs[0] + index, total, index < count)


@triton.jit(do_not_specialize=["tokens"])
def masked_input_grad(
    inputs: tl.tuple,
    outputs: tl.tuple,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Store (narrow @ factor) · mask, plus a fourth input if there is one.

    `narrow` is [tokens, RANK], the factor [RANK, WIDTH], and the rest [tokens, WIDTH], all dense.
    """
    narrow, factor, mask = inputs[0], inputs[1], inputs[2]
    program, across = tl.program_id(0), tl.cdiv(WIDTH, COLUMNS)
    rows = (program // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = program % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for start in range(0, RANK, 16):
        k = start + tl.arange(0, 16)
        left = tl.load(
            narrow + rows * RANK + k[None, :], (rows < tokens) & (k[None, :] < RANK), 0.0
        )
        exists = (k[:, None] < RANK) & (columns < WIDTH)
        total = tl.dot(left, tl.load(factor + k[:, None] * WIDTH + columns, exists, 0.0), total)
    offsets, inside = rows * WIDTH + columns, (rows < tokens) & (columns < WIDTH)
    result = total.to(narrow.dtype.element_ty) * tl.load(mask + offsets, inside).to(
        narrow.dtype.element_ty
    )
    if len(inputs) == 4:
        result += tl.load(inputs[3] + offsets, inside)
    tl.store(outputs[0] + offsets, result, inside)
