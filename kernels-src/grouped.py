"""Grouped GEMMs, in which each expert has a run of the rows. `ends` says where each run ends.

The host does not know the runs, so it launches as many programs as could be needed. Rows past the
last run are neither read nor written, and nor are the weights of an expert without rows.

An operand that is *gathered* has a row for each token, and row i is that of token
order[i] // CHOICES. routing.py explains `order`. The Hopper kernels in grouped_hopper.py take the
same inputs as these, and share their epilogue.
"""

import triton
import triton.language as tl

from .rules import backward_and_forward, forward, options_in_use

BAND = tl.constexpr(16)  # Tiles go this far down before moving right, to share operands in L2.
RUN = tl.constexpr(64)  # The backward epilogue takes this many columns at once.

# The inputs of a grouped GEMM. Any LoRA operands follow, and then any inputs of the epilogue.
WEIGHT, X, ENDS, ORDER, NARROW, FACTOR = map(tl.constexpr, (0, 1, 2, 3, 5, 6))


@triton.jit
def add_dot(total: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    if total.dtype == tl.float64:
        left, right = left.to(tl.float64), right.to(tl.float64)
    return tl.dot(left, right, total, input_precision="ieee", out_dtype=total.dtype)


@triton.jit
def tile_place(tile: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tuple:
    """How far down and across a tile is, among the `down` × `across` tiles of its expert."""
    first, within = tile // (BAND * across) * BAND, tile % (BAND * across)
    height = tl.minimum(down - first, BAND)
    return first + within % height, within // height


@triton.jit
def sources_of(rows: tl.tensor, order: tl.tensor, CHOICES: tl.constexpr) -> tl.tensor:
    """Where an operand has these rows. A CHOICES of 0 means that it is not gathered."""
    if CHOICES:
        rows = tl.load(order + rows) // CHOICES
    return rows.to(tl.int64)


@triton.jit
def routing_weights(
    inputs: tl.tuple, rows: tl.tensor, stop: tl.tensor, IS_BACKWARD: tl.constexpr
) -> tl.tensor:
    slots = tl.load(inputs[ORDER] + tl.minimum(rows, stop - 1))
    return tl.load(inputs[len(inputs) - 1 - IS_BACKWARD] + slots).to(tl.float32)


@triton.jit
def halves(tile: tl.tensor) -> tl.tuple:
    """Its left and right columns."""
    return tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))


@triton.jit
def runs_of(tile: tl.tensor) -> tl.tuple:
    """Its columns, RUN at a time. It has at most four such runs."""
    runs = (tile,)  # type: tl.tuple
    if tile.shape[1] > RUN:
        runs = halves(tile)
    if tile.shape[1] > 2 * RUN:
        runs = halves(runs[0]) + halves(runs[1])
    return runs


@triton.jit
def place_in_projection(
    rows: tl.tensor, columns: tl.tensor, width: tl.tensor, HALVES: tl.constexpr, PART: tl.constexpr
) -> tl.tensor:
    """HALVES says which half of a row has gate, and which has up. It is (0,) if there is no up."""
    return rows.to(tl.int64) * (len(HALVES) * width) + columns + HALVES[PART] * width


@triton.jit
def activate(
    projections: tl.tuple,
    weights: tl.tensor,
    tile: tl.tuple,
    width: tl.tensor,
    outputs: tl.tuple,
    options: tl.tuple,
    FORMULA: tl.constexpr,
    HALVES: tl.constexpr,
) -> None:
    """The forward epilogue. Its outputs are the weighted activation, and optionally the projection.

    A `tile` is the rows, the columns, and a mask of the elements that exist.
    """
    rows, columns, exists = tile
    operands = ()  # type: tl.tuple
    for i in tl.static_range(len(HALVES)):
        if len(outputs) == 2:
            places = place_in_projection(rows, columns, width, HALVES, i)
            tl.store(outputs[1] + places, projections[i], exists)
        operands += (projections[i].to(tl.float32),)
    hidden = forward(operands, options, FORMULA, False)[0] * weights
    tl.store(outputs[0] + rows.to(tl.int64) * width + columns, hidden, exists)


@triton.jit
def load_projections(
    inputs: tl.tuple, tile: tl.tuple, width: tl.tensor, HALVES: tl.constexpr
) -> tl.tuple:
    rows, columns, exists = tile
    projections = ()  # type: tl.tuple
    for i in tl.static_range(len(HALVES)):
        places = place_in_projection(rows, columns, width, HALVES, i)
        projections += (tl.load(inputs[len(inputs) - 1] + places, exists, 0.0),)
    return projections


@triton.jit
def differentiate(
    grad: tl.tensor,
    projections: tl.tuple,
    weights: tl.tensor,
    tile: tl.tuple,
    run: tl.tensor,
    stop: tl.tensor,
    width: tl.tensor,
    outputs: tl.tuple,
    options: tl.tuple,
    FORMULA: tl.constexpr,
    UP_CLAMPED: tl.constexpr,
    HALVES: tl.constexpr,
) -> None:
    """The backward epilogue, for a tile that is the given `run` of columns.

    Its outputs are each run's share of the gradient of its row's routing weight, optionally the
    weighted activation once more, and the projection's gradient.
    """
    rows, columns, exists = tile
    grad = grad.to(tl.float32)
    operands = ()  # type: tl.tuple
    for i in tl.static_range(len(HALVES)):
        operands += (projections[i].to(tl.float32),)
    results = backward_and_forward(operands + (grad * weights,), options, FORMULA, UP_CLAMPED)
    for i in tl.static_range(len(HALVES)):
        places = place_in_projection(rows, columns, width, HALVES, i)
        tl.store(outputs[len(outputs) - 1] + places, results[i], exists)
    if len(outputs) == 3:
        tl.store(outputs[1] + rows.to(tl.int64) * width + columns, results[2] * weights, exists)
    share = tl.sum(tl.where(exists, results[2] * grad, 0.0), 1)
    # As a column, each row's share would be stored once for each element that a thread has.
    rows, runs = tl.max(rows, 1), (width + RUN - 1) // RUN
    tl.store(
        outputs[0] + rows.to(tl.int64) * runs + run, share, rows < tl.where(run < runs, stop, 0)
    )


@triton.jit
def add_gemm(
    total: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    expert: tl.tensor,
    columns: tl.tensor,
    exists: tl.tensor,
    STRIDES: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """`left` points to the start of each row, and `right` to a stack of [columns, DEPTH]."""
    k = tl.arange(0, BLOCK)
    left += k[None, :]
    right += expert.to(tl.int64) * STRIDES[0] + columns.to(tl.int64) * STRIDES[1]
    right += k.to(tl.int64)[:, None] * STRIDES[2]
    for start in range(0, DEPTH, BLOCK):
        inside = k < DEPTH - start if DEPTH % BLOCK else tl.full((BLOCK,), 1, tl.int1)
        part = tl.load(left, inside[None, :], 0.0)
        total = add_dot(total, part, tl.load(right, inside[:, None] & exists, 0.0))
        left += BLOCK
        right += BLOCK * STRIDES[2]
    return total


@triton.jit
def grouped_gemm(
    inputs: tl.tuple,
    outputs: tl.tuple,
    given_options: tl.tuple,
    OPTIONS_USED: tl.constexpr,
    FORMULA: tl.constexpr,
    UP_CLAMPED: tl.constexpr,
    HALVES: tl.constexpr,
    IS_BACKWARD: tl.constexpr,
    CHOICES: tl.constexpr,
    RANK: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    STRIDES: tl.constexpr,
    FACTOR_STRIDES: tl.constexpr,
    COMPUTE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """x @ weight[e].T + narrow @ factor[e].T for the rows of each expert e.

    The second term is LoRA's, and is left out if RANK is 0. Without a FORMULA the result is stored.
    With one, the rounded result goes to `activate`, and the last input is the routing weights. Or
    it goes to `differentiate`, and the projection follows those.
    """
    # A forward tile has the same columns of gate and of up.
    PARTS: tl.constexpr = 1 if FORMULA is None or IS_BACKWARD else len(HALVES)
    SPAN: tl.constexpr = COLUMNS // PARTS
    ACROSS: tl.constexpr = (WIDTH + SPAN - 1) // SPAN
    experts = tl.arange(0, PADDED_EXPERTS)
    stops = tl.load(inputs[ENDS] + experts, experts < EXPERTS, 0)
    starts = tl.load(inputs[ENDS] + experts - 1, (experts > 0) & (experts < EXPERTS), 0)
    counts = tl.cdiv(stops - starts, ROWS) * ACROSS
    within = tl.program_id(0) - tl.cumsum(counts, 0) + counts  # Its number among each expert's.
    mine = (within >= 0) & (within < counts)
    tile, start = tl.sum(tl.where(mine, within, 0)), tl.sum(tl.where(mine, starts, 0))
    stop, expert = tl.sum(tl.where(mine, stops, 0)), tl.sum(tl.where(mine, experts, 0))
    if stop > 0:
        down, across = tile_place(tile, tl.cdiv(stop - start, ROWS), ACROSS)
        rows = (start + down * ROWS + tl.arange(0, ROWS))[:, None]
        read = tl.minimum(rows, stop - 1)  # Repeating the last row saves a mask.
        n = tl.arange(0, COLUMNS)[None, :]
        columns = across * SPAN + n % SPAN
        exists = columns < WIDTH if WIDTH % SPAN else tl.full((1, COLUMNS), 1, tl.int1)
        if PARTS == 2:
            columns += (HALVES[0] + n // SPAN * (HALVES[1] - HALVES[0])) * WIDTH

        total = tl.full((ROWS, COLUMNS), 0, COMPUTE)
        if RANK:
            narrow = inputs[NARROW] + read.to(tl.int64) * RANK
            total = add_gemm(
                total, narrow, inputs[FACTOR], expert, columns, exists, FACTOR_STRIDES, RANK, 16
            )
        x = inputs[X] + sources_of(read, inputs[ORDER], CHOICES) * DEPTH
        total = add_gemm(total, x, inputs[WEIGHT], expert, columns, exists, STRIDES, DEPTH, BLOCK)
        result = total.to(inputs[X].dtype.element_ty)

        if FORMULA is None:
            target = outputs[0] + rows.to(tl.int64) * WIDTH + columns
            tl.store(target, result, (rows < stop) & exists)
        else:
            options = options_in_use(given_options, OPTIONS_USED, tl.float32)
            weights = routing_weights(inputs, rows, stop, IS_BACKWARD)
            if IS_BACKWARD:
                runs = runs_of(result)
                for i in tl.static_range(len(runs)):
                    run = across * len(runs) + i
                    own = run * RUN + tl.arange(0, RUN)[None, :]
                    piece = (rows, own, (rows < stop) & (own < WIDTH))
                    saved = load_projections(inputs, piece, WIDTH, HALVES)
                    tl.debug_barrier()  # An element may be stored by another thread than loads it.
                    differentiate(
                        runs[i], saved, weights, piece, run, stop, WIDTH, outputs, options,
                        FORMULA, UP_CLAMPED, HALVES,
                    )  # fmt: skip
            else:
                own = across * SPAN + tl.arange(0, SPAN)[None, :]
                piece = (rows, own, (rows < stop) & (own < WIDTH))
                parts = halves(result) if PARTS == 2 else (result,)
                activate(parts, weights, piece, WIDTH, outputs, options, FORMULA, HALVES)


@triton.jit(do_not_specialize=["slots"])
def add_shares(
    inputs: tl.tuple,
    outputs: tl.tuple,
    slots: tl.tensor,
    RUNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """From the rows' shares and `position` to the gradient of each slot's routing weight."""
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(inputs[1] + slot, slot < slots, -1).to(tl.int64)
    total = tl.full((BLOCK,), 0, tl.float32)
    for run in tl.range(0, RUNS, loop_unroll_factor=4):
        total += tl.load(inputs[0] + row * RUNS + run, row >= 0, 0.0)
    tl.store(outputs[0] + slot, total, slot < slots)


@triton.jit
def grouped_weight_grad(
    inputs: tl.tuple,
    outputs: tl.tuple,
    CHOICES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    COMPUTE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store left.T @ right over the rows of each expert, as [experts, HEIGHT, WIDTH].

    Those two are the first inputs, and the routing follows. CHOICES has a number for each.
    """
    left, right, ends, order = inputs[0], inputs[1], inputs[ENDS], inputs[ORDER]
    DOWN: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    expert = tl.program_id(0) // (DOWN * ACROSS)
    down, across = tile_place(tl.program_id(0) % (DOWN * ACROSS), DOWN, ACROSS)
    rows = (down * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    first, stop = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    total = tl.full((ROWS, COLUMNS), 0, COMPUTE)
    for start in range(first, stop, BLOCK):
        k = start + tl.arange(0, BLOCK)
        inside, k = k < stop, tl.minimum(k, stop - 1)
        a = left + sources_of(k, order, CHOICES[0])[None, :] * HEIGHT + rows
        b = right + sources_of(k, order, CHOICES[1])[:, None] * WIDTH + columns
        a = tl.load(a, inside[None, :] & (rows < HEIGHT), 0.0)
        total = add_dot(total, a, tl.load(b, inside[:, None] & (columns < WIDTH), 0.0))
    target = outputs[0] + (expert.to(tl.int64) * HEIGHT + rows) * WIDTH + columns
    tl.store(target, total, (rows < HEIGHT) & (columns < WIDTH))
