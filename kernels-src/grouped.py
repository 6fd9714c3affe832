"""Grouped GEMMs, in which each expert has a run of the rows. `ends` says where each run ends.

The host does not know the runs, so it launches as many programs as could be needed. Rows past the
last run are neither read nor written, and nor are the weights of an expert without rows.
"""

import triton
import triton.language as tl


@triton.jit
def add_dot(total: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    if total.dtype == tl.float64:
        left, right = left.to(tl.float64), right.to(tl.float64)
    return tl.dot(left, right, total, input_precision="ieee", out_dtype=total.dtype)


@triton.jit
def grouped_gemm(
    inputs: tl.tuple,
    outputs: tl.tuple,
    CHOICES: tl.constexpr,
    STRIDES: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    COMPUTE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store x @ weight[e].T for the rows of each expert e. The weight is [EXPERTS, WIDTH, DEPTH].

    The inputs are x, the weight and `ends`. If `order` follows, x has a row for each token instead,
    and row i is that of token order[i] // CHOICES.
    """
    x, weight, ends = inputs[0], inputs[1], inputs[2]
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile, experts = tl.program_id(0) // ACROSS, tl.arange(0, PADDED_EXPERTS)
    stops = tl.load(ends + experts, experts < EXPERTS, 0)
    starts = tl.load(ends + experts - 1, (experts > 0) & (experts < EXPERTS), 0)
    counts = tl.cdiv(stops - starts, ROWS)
    within = tile - tl.cumsum(counts, 0) + counts  # This tile's number among each expert's.
    mine = (within >= 0) & (within < counts)
    first = tl.sum(tl.where(mine, starts + within * ROWS, 0))
    stop, expert = tl.sum(tl.where(mine, stops, 0)), tl.sum(tl.where(mine, experts, 0))
    if stop > 0:
        rows = first + tl.arange(0, ROWS)
        sources = tl.minimum(rows, stop - 1)  # Repeating the last row saves a mask.
        if len(inputs) > 3:
            sources = tl.load(inputs[3] + sources) // CHOICES
        columns = (tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        k = tl.arange(0, BLOCK)
        left = x + sources.to(tl.int64)[:, None] * DEPTH + k[None, :]
        right = weight + expert.to(tl.int64) * STRIDES[0] + columns.to(tl.int64) * STRIDES[1]
        right += k.to(tl.int64)[:, None] * STRIDES[2]
        exists = columns < WIDTH if WIDTH % COLUMNS else tl.full((1, COLUMNS), 1, tl.int1)
        total = tl.full((ROWS, COLUMNS), 0, COMPUTE)
        for start in range(0, DEPTH, BLOCK):
            inside = k < DEPTH - start if DEPTH % BLOCK else tl.full((BLOCK,), 1, tl.int1)
            part = tl.load(left, inside[None, :], 0.0)
            total = add_dot(total, part, tl.load(right, inside[:, None] & exists, 0.0))
            left += BLOCK
            right += BLOCK * STRIDES[2]
        target = outputs[0] + rows.to(tl.int64)[:, None] * WIDTH + columns
        tl.store(target, total, (rows[:, None] < stop) & exists)


@triton.jit
def grouped_weight_grad(
    inputs: tl.tuple,
    outputs: tl.tuple,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    COMPUTE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store left.T @ right over the rows of each expert, as [experts, HEIGHT, WIDTH]."""
    left, right, ends = inputs
    DOWN: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    program = tl.program_id(0)
    expert = program // (DOWN * ACROSS)
    rows = (program // ACROSS % DOWN * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (program % ACROSS * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    first, stop = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    total = tl.full((ROWS, COLUMNS), 0, COMPUTE)
    for start in range(first, stop, BLOCK):
        k = start + tl.arange(0, BLOCK)
        inside, k = k < stop, k.to(tl.int64)
        a = tl.load(left + k[None, :] * HEIGHT + rows, inside[None, :] & (rows < HEIGHT), 0.0)
        b = tl.load(right + k[:, None] * WIDTH + columns, inside[:, None] & (columns < WIDTH), 0.0)
        total = add_dot(total, a, b)
    target = outputs[0] + (expert.to(tl.int64) * HEIGHT + rows) * WIDTH + columns
    tl.store(target, total, (rows < HEIGHT) & (columns < WIDTH))
