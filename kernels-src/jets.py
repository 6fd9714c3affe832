"""Evaluates an elementwise expression of jets, or computes the backward pass of that, or both.

A jet is a stack of contiguous planes [rows, width]: its values, and some of their derivatives. Each
program takes the same tile of every plane, and runs a tape of instructions on it, which is unrolled
when the kernel is compiled. In the package, _jets/tape.py writes the tape and explains it, and
_jets/spec.py describes the inputs and outputs.
"""

import triton
import triton.language as tl

# Triton 3.6 can hold no string in a tuple, and cannot index tuples nested more than two deep.
INSTRUCTIONS = ("total", "load", "store", "series", "number")
TOTAL, LOAD, STORE, SERIES, NUMBER = map(tl.constexpr, range(len(INSTRUCTIONS)))

# A tile is (its offsets in a plane, their mask, its rows, its columns, the number of all rows, the
# width, its index among the tiles of rows, its index among the tiles of columns).
OFFSETS, MASK, ROW, COLUMN, HEIGHT, WIDTH, DOWN, ACROSS = map(tl.constexpr, range(8))


@triton.jit
def run(
    registers: tl.tuple,
    inputs: tl.tuple,
    outputs: tl.tuple,
    numbers: tl.tuple,
    formulas: tl.tuple,
    tile: tl.tuple,
    moves: tl.tuple,
    TAPE: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> tl.tuple:
    """The registers, with the results of these instructions appended.

    `moves` has what the loops add to each kind of place. A load or a store has two more entries:
    whether its tensor has rows, and whether it has columns.
    """
    for n in tl.static_range(len(TAPE)):
        if TAPE[n][0] == TOTAL:
            total = tl.full((), 0, COMPUTE)
            for t in tl.static_range(1, len(TAPE[n]), 3):
                factor = registers[TAPE[n][t + 1]]
                if TAPE[n][t] != 1:
                    factor *= TAPE[n][t]
                if TAPE[n][t + 2] < 0:
                    total += factor
                else:
                    total = tl.fma(factor, registers[TAPE[n][t + 2]], total)
            registers += (total,)
        elif TAPE[n][0] == LOAD:
            plane = TAPE[n][2] + moves[TAPE[n][3]]
            registers += (
                load(inputs[TAPE[n][1]], plane, tile, TAPE[n][4], TAPE[n][5]).to(COMPUTE),
            )
        elif TAPE[n][0] == STORE:
            plane = TAPE[n][2] + moves[TAPE[n][3]]
            store(outputs[TAPE[n][1]], plane, tile, registers[TAPE[n][4]], TAPE[n][5], TAPE[n][6])
        elif TAPE[n][0] == SERIES:
            parameter = number(numbers, TAPE[n][4], COMPUTE)
            registers += series(registers[TAPE[n][1]], parameter, formulas[TAPE[n][2]], TAPE[n][3])
        else:
            registers += (number(numbers, TAPE[n][1], COMPUTE),)
    return registers


@triton.jit
def number(numbers: tl.tuple, INDEX: tl.constexpr, COMPUTE: tl.constexpr) -> tl.tensor:
    """A number comes as two halves of its bits, or Triton would round it to float32.

    Each half is padded with a set bit at either end. Triton compiles a version for integers that
    are small or multiples of 16, and these never are.
    """
    if INDEX >= 0:
        low, high = tl.cast(numbers[2 * INDEX], tl.int64), tl.cast(numbers[2 * INDEX + 1], tl.int64)
        bits = (high >> 1 << 32) | (low >> 1 & 0xFFFFFFFF)
    else:
        bits = tl.full((), 0, tl.int64)
    return bits.to(tl.float64, bitcast=True).to(COMPUTE)


@triton.jit
def series(
    x: tl.tensor, parameter: tl.tensor, FORMULA: tl.constexpr, MAX_ORDER: tl.constexpr
) -> tl.tuple:
    """A formula's results, with any growth multiplied back in."""
    raw, result = FORMULA(x, parameter, MAX_ORDER), ()  # type: tl.tuple, tl.tuple
    HAS_GROWTH: tl.constexpr = len(raw) > MAX_ORDER + 1
    for n in tl.static_range(MAX_ORDER + 1):
        if HAS_GROWTH and n < 2:
            result += (raw[n] * raw[MAX_ORDER + 1],)
        else:
            result += (raw[n],)
    return result


@triton.jit
def load(
    x: tl.tensor,
    plane: tl.tensor,
    tile: tl.tuple,
    HAS_ROWS: tl.constexpr,
    HAS_COLUMNS: tl.constexpr,
) -> tl.tensor:
    if HAS_ROWS and HAS_COLUMNS:
        values = tl.load(x + plane * tile[HEIGHT] * tile[WIDTH] + tile[OFFSETS], tile[MASK])
    elif HAS_COLUMNS:  # As a whole tile, since Triton would spread one row through shared memory.
        columns = tl.broadcast_to(tile[COLUMN], tile[OFFSETS].shape)
        values = tl.load(x + plane * tile[WIDTH] + columns, tile[MASK])
    elif HAS_ROWS:
        column = tl.load(x + plane * tile[HEIGHT] + tile[ROW], tile[ROW] < tile[HEIGHT])
        values = tl.broadcast_to(column, tile[OFFSETS].shape)
    else:
        values = tl.load(x + plane)
    return values


@triton.jit
def store(
    x: tl.tensor,
    plane: tl.tensor,
    tile: tl.tuple,
    values: tl.tensor,
    HAS_ROWS: tl.constexpr,
    HAS_COLUMNS: tl.constexpr,
) -> None:
    """Where the result lacks rows or columns, each tile stores its own sums over them.

    Without rows, x is [planes, tiles of rows, width], and else [planes, rows, tiles of columns].
    """
    if HAS_ROWS and HAS_COLUMNS:
        tl.store(x + plane * tile[HEIGHT] * tile[WIDTH] + tile[OFFSETS], values, tile[MASK])
    elif HAS_ROWS:
        tiles = tl.cdiv(tile[WIDTH], tile[OFFSETS].shape[1])
        offsets = (plane * tile[HEIGHT] + tile[ROW]) * tiles + tile[ACROSS]
        sums = tl.sum(tl.where(tile[MASK], values, 0.0), 1, keep_dims=True)
        tl.store(x + offsets, sums, tile[ROW] < tile[HEIGHT])
    else:
        tiles = tl.cdiv(tile[HEIGHT], tile[OFFSETS].shape[0])
        offsets = (plane * tiles + tile[DOWN]) * tile[WIDTH] + tile[COLUMN]
        sums = tl.sum(tl.where(tile[MASK], values, 0.0), 0, keep_dims=True)
        tl.store(x + offsets, sums, tile[COLUMN] < tile[WIDTH])


@triton.jit
def zeros(tile: tl.tuple, COUNT: tl.constexpr, COMPUTE: tl.constexpr) -> tl.tuple:
    result = ()  # type: tl.tuple
    for _ in tl.static_range(COUNT):
        result += (tl.zeros(tile[OFFSETS].shape, COMPUTE),)
    return result


@triton.jit
def plus_addends(sums: tl.tuple, registers: tl.tuple, ADDENDS: tl.constexpr) -> tl.tuple:
    result = ()  # type: tl.tuple
    for k in tl.static_range(len(ADDENDS)):
        result += (sums[k] + registers[ADDENDS[k]],)
    return result


@triton.jit
def inner_loop(
    registers: tl.tuple,
    inputs: tl.tuple,
    outputs: tl.tuple,
    tile: tl.tuple,
    outer: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    TAPE: tl.constexpr,
    ADDENDS: tl.constexpr,
    D: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> tl.tuple:
    """The registers, with the loop's sums appended."""
    if len(TAPE) > 0:
        sums = zeros(tile, len(ADDENDS), COMPUTE)
        for inner in tl.range(start, end, loop_unroll_factor=2):
            low, high = tl.minimum(outer, inner), tl.maximum(outer, inner)
            moves = (0, outer, inner, low * (2 * D - 1 - low) // 2 + high)
            own = run(registers, inputs, outputs, (), (), tile, moves, TAPE, COMPUTE)
            if len(ADDENDS) > 0:  # Triton 3.4 cannot carry an empty tuple through a loop.
                sums = plus_addends(sums, own, ADDENDS)
        registers += sums
    return registers


@triton.jit(do_not_specialize=["rows"])
def jet_expression(
    inputs: tl.tuple,
    outputs: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    numbers: tl.tuple,
    formulas: tl.tuple,
    BEFORE: tl.constexpr,
    OPENING: tl.constexpr,
    LATER: tl.constexpr,
    EARLIER: tl.constexpr,
    CLOSING: tl.constexpr,
    AFTER: tl.constexpr,
    LATER_ADDENDS: tl.constexpr,
    EARLIER_ADDENDS: tl.constexpr,
    OUTER_ADDENDS: tl.constexpr,
    D: tl.constexpr,
    COMPUTE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The six sections of a tape, with the addends of its three loops over D coordinates."""
    tiles_across = tl.cdiv(width, COLUMNS)
    down = (tl.program_id(0) // tiles_across).to(tl.int64)
    across = (tl.program_id(0) % tiles_across).to(tl.int64)
    row = down * ROWS + tl.arange(0, ROWS)[:, None]
    column = across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (row < rows) & (column < width)
    rows, width = tl.cast(rows, tl.int64), tl.cast(width, tl.int64)
    tile = (row * width + column, mask, row, column, rows, width, down, across)

    registers = run((), inputs, outputs, numbers, formulas, tile, (0,), BEFORE, COMPUTE)
    if len(OPENING) > 0:
        sums = zeros(tile, len(OUTER_ADDENDS), COMPUTE)
        for d in tl.range(D, num_stages=4):  # Later turns' loads are under way during this one.
            own = run(registers, inputs, outputs, (), (), tile, (0, d), OPENING, COMPUTE)
            own = inner_loop(own, inputs, outputs, tile, d, d, D, LATER, LATER_ADDENDS, D, COMPUTE)
            own = inner_loop(
                own, inputs, outputs, tile, d, 0, d + 1, EARLIER, EARLIER_ADDENDS, D, COMPUTE
            )
            own = run(own, inputs, outputs, (), (), tile, (0, d), CLOSING, COMPUTE)
            if len(OUTER_ADDENDS) > 0:
                sums = plus_addends(sums, own, OUTER_ADDENDS)
        run(registers + sums, inputs, outputs, (), (), tile, (0,), AFTER, COMPUTE)
