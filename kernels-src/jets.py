"""Evaluates an elementwise expression φ of jets, or computes the backward pass of that, or both.

A jet holds values z, their slopes J by each of D coordinates, and second derivatives S. In memory
those are contiguous planes of [rows, width], in that order. With a and b running over the leaves of
φ that have derivatives, the chain rule makes the result

    φ,    Σ φ_a·J_a,    Σ φ_a·S_a + Σ φ_ab·J_a[d]·J_b[e]

SECOND says over which d and e the last term is summed, and with what weights. Each program takes
the same tile of every plane. In the package, _jets/spec.py describes the inputs and outputs, and
_jets/tape.py the instructions that compute φ and its derivatives. An index of -1 stands for none.
"""

import triton
import triton.language as tl

# Triton 3.6 can hold no string in a tuple, and cannot index tuples nested more than two deep.
INSTRUCTIONS = ("add", "mul", "series", "field", "row", "given", "number", "one")
ADD, MUL, SERIES, FIELD, ROW, GIVEN, NUMBER, ONE = map(tl.constexpr, range(len(INSTRUCTIONS)))

# The entries of each leaf: the input that holds its slopes, whether they are affine, the output
# for their gradient, the register of φ_a, and then that of each φ_ab.
SOURCE, IS_AFFINE, TARGET, FIRST, SECONDS = map(tl.constexpr, range(5))


@triton.jit
def run(
    registers: tl.tuple,
    given: tl.tuple,
    inputs: tl.tuple,
    numbers: tl.tuple,
    formulas: tl.tuple,
    tile: tl.tuple,
    TAPE: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> tl.tuple:
    """The registers, with the results of these instructions appended."""
    for n in tl.static_range(len(TAPE)):
        if TAPE[n][0] == ADD:
            registers += (registers[TAPE[n][1]] + registers[TAPE[n][2]],)
        elif TAPE[n][0] == MUL:
            registers += (registers[TAPE[n][1]] * registers[TAPE[n][2]],)
        elif TAPE[n][0] == SERIES:
            parameter = number(numbers, TAPE[n][4], COMPUTE)
            registers += series(registers[TAPE[n][1]], parameter, formulas[TAPE[n][2]], TAPE[n][3])
        elif TAPE[n][0] == FIELD:
            registers += (load_plane(inputs[TAPE[n][1]], 0, tile, COMPUTE),)
        elif TAPE[n][0] == ROW:
            registers += (load_row(inputs[TAPE[n][1]], 0, tile, COMPUTE),)
        elif TAPE[n][0] == GIVEN:
            registers += (given[TAPE[n][1]],)
        elif TAPE[n][0] == NUMBER:
            registers += (number(numbers, TAPE[n][1], COMPUTE),)
        else:
            registers += (tl.full((), 1, COMPUTE),)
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


# A tile is (its offsets in a plane, their mask, a plane's size, its columns, the width, its index
# among the tiles of rows, their number, its rows, the number of all rows).


@triton.jit
def load_plane(x: tl.tensor, plane: tl.tensor, tile: tl.tuple, COMPUTE: tl.constexpr) -> tl.tensor:
    return tl.load(x + plane * tile[2] + tile[0], tile[1]).to(COMPUTE)


@triton.jit
def store_plane(x: tl.tensor, plane: tl.tensor, tile: tl.tuple, values: tl.tensor) -> None:
    tl.store(x + plane * tile[2] + tile[0], values, tile[1])


@triton.jit
def load_row(x: tl.tensor, row: tl.tensor, tile: tl.tuple, COMPUTE: tl.constexpr) -> tl.tensor:
    """As a whole tile, since Triton would pass a single row through shared memory to spread it."""
    columns = tl.broadcast_to(tile[3], tile[0].shape)
    return tl.load(x + row * tile[4] + columns, tile[1]).to(COMPUTE)


@triton.jit
def store_sum(sums: tl.tensor, row: tl.tensor, tile: tl.tuple, values: tl.tensor) -> None:
    """Stores the sum of the tile's rows. `sums` is [rows, width, tiles of rows]."""
    total = tl.sum(tl.where(tile[1], values, 0.0), 0, keep_dims=True)
    tl.store(sums + (row * tile[4] + tile[3]) * tile[6] + tile[5], total, tile[3] < tile[4])


@triton.jit
def store_result(
    out: tl.tensor, plane: tl.tensor, tile: tl.tuple, values: tl.tensor, IS_REDUCED: tl.constexpr
) -> None:
    """If it is reduced, `out` is [planes, rows, tiles of columns], and gets each row's sum."""
    if IS_REDUCED:
        across = tl.cdiv(tile[4], values.shape[1])
        offsets = (plane * tile[8] + tile[7]) * across + tl.program_id(0) % across
        total = tl.sum(tl.where(tile[1], values, 0.0), 1, keep_dims=True)
        tl.store(out + offsets, total, tile[7] < tile[8])
    else:
        store_plane(out, plane, tile, values)


@triton.jit
def load_grad(
    x: tl.tensor, plane: tl.tensor, tile: tl.tuple, COMPUTE: tl.constexpr, IS_REDUCED: tl.constexpr
) -> tl.tensor:
    if IS_REDUCED:
        column = tl.load(x + plane * tile[8] + tile[7], tile[7] < tile[8]).to(COMPUTE)
        grad = tl.broadcast_to(column, tile[0].shape)
    else:
        grad = load_plane(x, plane, tile, COMPUTE)
    return grad


@triton.jit
def load_slopes(
    inputs: tl.tuple, d: tl.tensor, tile: tl.tuple, LEAVES: tl.constexpr, COMPUTE: tl.constexpr
) -> tl.tuple:
    slopes = ()  # type: tl.tuple
    for a in tl.static_range(len(LEAVES)):
        if LEAVES[a][IS_AFFINE]:
            slopes += (load_row(inputs[LEAVES[a][SOURCE]], d, tile, COMPUTE),)
        else:
            slopes += (load_plane(inputs[LEAVES[a][SOURCE]], 1 + d, tile, COMPUTE),)
    return slopes


@triton.jit
def plus_seconds(
    total: tl.tensor,
    inputs: tl.tuple,
    registers: tl.tuple,
    plane: tl.tensor,
    tile: tl.tuple,
    LEAVES: tl.constexpr,
) -> tl.tensor:
    """total + Σ φ_a·S_a. An affine leaf has no S."""
    for a in tl.static_range(len(LEAVES)):
        if not LEAVES[a][IS_AFFINE]:
            second = load_plane(inputs[LEAVES[a][SOURCE]], plane, tile, total.dtype)
            total = tl.fma(registers[LEAVES[a][FIRST]], second, total)
    return total


@triton.jit
def plus_products(
    total: tl.tensor,
    registers: tl.tuple,
    factors: tl.tuple,
    LEAVES: tl.constexpr,
    ENTRY: tl.constexpr,
) -> tl.tensor:
    """total + Σ φ_a·factors[a] if ENTRY is FIRST, or total + Σ φ_ab·factors[a] if SECONDS + b."""
    for a in tl.static_range(len(LEAVES)):
        if LEAVES[a][ENTRY] >= 0:
            total = tl.fma(registers[LEAVES[a][ENTRY]], factors[a], total)
    return total


@triton.jit
def curvature(
    zero: tl.tensor, registers: tl.tuple, left: tl.tuple, right: tl.tuple, LEAVES: tl.constexpr
) -> tl.tensor:
    """Σ φ_ab·left[a]·right[b]."""
    total = zero
    for b in tl.static_range(len(LEAVES)):
        total = tl.fma(plus_products(zero, registers, left, LEAVES, SECONDS + b), right[b], total)
    return total


@triton.jit
def each_plus(totals: tl.tuple, factor: tl.tensor, terms: tl.tuple) -> tl.tuple:
    result = ()  # type: tl.tuple
    for a in tl.static_range(len(totals)):
        result += (tl.fma(factor, terms[a], totals[a]),)
    return result


@triton.jit
def pairs_plus(totals: tl.tuple, left: tl.tuple, right: tl.tuple) -> tl.tuple:
    """Adds left[a]·right[b] to the total of each a ≤ b. It counts half where a is b."""
    result = ()  # type: tl.tuple
    for a in tl.static_range(len(left)):
        result += (tl.fma(left[a] * 0.5, right[a], totals[len(result)]),)
        for b in tl.static_range(a + 1, len(left)):
            result += (tl.fma(left[a], right[b], totals[len(result)]),)
    return result


@triton.jit
def repeated(x: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    result = ()  # type: tl.tuple
    for _ in tl.static_range(COUNT):
        result += (x,)
    return result


@triton.jit(do_not_specialize=["rows"])
def jet_expression(
    inputs: tl.tuple,
    outputs: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    numbers: tl.tuple,
    formulas: tl.tuple,
    BEFORE: tl.constexpr,
    AFTER: tl.constexpr,
    VALUE: tl.constexpr,
    LEAVES: tl.constexpr,
    GRADIENTS: tl.constexpr,
    WEIGHTS: tl.constexpr,
    WEIGHTS_TARGET: tl.constexpr,
    IS_BACKWARD: tl.constexpr,
    IS_REDUCED: tl.constexpr,
    D: tl.constexpr,
    SECOND: tl.constexpr,
    SUMMED: tl.constexpr,
    COMPUTE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """In a backward pass the last input is the incoming gradient, which is laid out as a jet.

    Args:
        BEFORE: The instructions that run before the planes are read. AFTER holds the others.
        VALUE: The register of φ, if the first output is to be its jet.
        GRADIENTS: (register, output, whether it is summed) for each gradient of a leaf's values.
        WEIGHTS: The input that holds them. WEIGHTS_TARGET is the output for their gradient.
        IS_REDUCED: Whether the result is summed over the width.
    """
    WITH_VALUE: tl.constexpr = VALUE >= 0
    COUNT: tl.constexpr = len(LEAVES)
    IS_HESSIAN: tl.constexpr = SECOND == "hessian"
    IS_DIAGONAL: tl.constexpr = SECOND == "sum" or SECOND == "diagonal"

    across = tl.cdiv(width, COLUMNS)
    row_tile = (tl.program_id(0) // across).to(tl.int64)
    row = row_tile * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (row < rows) & (column < width)
    rows, width = tl.cast(rows, tl.int64), tl.cast(width, tl.int64)
    down = tl.cdiv(rows, ROWS)
    tile = (row * width + column, mask, rows * width, column, width, row_tile, down, row, rows)
    grad, out = inputs[len(inputs) - 1], outputs[0]
    zero = tl.full((ROWS, COLUMNS), 0, COMPUTE)

    registers = run((), (), inputs, numbers, formulas, tile, BEFORE, COMPUTE)
    second, second_grad = zero, zero
    if WITH_VALUE and not IS_HESSIAN:
        second = plus_seconds(zero, inputs, registers, D + 1, tile, LEAVES)
    if IS_BACKWARD:
        value_grad = load_grad(grad, 0, tile, COMPUTE, IS_REDUCED)
        if not IS_HESSIAN:
            second_grad = load_grad(grad, D + 1, tile, COMPUTE, IS_REDUCED)
    if WITH_VALUE:
        store_result(out, 0, tile, registers[VALUE], IS_REDUCED)

    # What each φ_a and each φ_ab is multiplied by in the loss.
    first_factors = repeated(zero, COUNT)
    second_factors = repeated(zero, COUNT * (COUNT + 1) // 2)
    for d in range(D):
        slopes = load_slopes(inputs, d, tile, LEAVES, COMPUTE)
        if IS_BACKWARD:
            slope_grad = load_grad(grad, 1 + d, tile, COMPUTE, IS_REDUCED)
        if WITH_VALUE:
            slope = plus_products(zero, registers, slopes, LEAVES, FIRST)
            store_result(out, 1 + d, tile, slope, IS_REDUCED)

        # Through the second planes, the loss gains Σ φ_ab·pulls[b] for each unit of slopes[a].
        pulls = repeated(zero, COUNT)
        for e in range(d if IS_DIAGONAL else 0, tl.minimum(d + 1, SUMMED) if IS_DIAGONAL else D):
            if IS_DIAGONAL:
                others = slopes
            else:
                others = load_slopes(inputs, e, tile, LEAVES, COMPUTE)
            term = curvature(zero, registers, slopes, others, LEAVES)
            if IS_HESSIAN:
                low, high = tl.minimum(d, e), tl.maximum(d, e)
                plane = 1 + D + low * (2 * D - 1 - low) // 2 + high
                if WITH_VALUE:  # noqa: SIM102  (This test is made when compiling, the next is not.)
                    if e >= d:
                        total = plus_seconds(term, inputs, registers, plane, tile, LEAVES)
                        store_result(out, plane, tile, total, IS_REDUCED)
                if IS_BACKWARD:
                    pull = load_grad(grad, plane, tile, COMPUTE, IS_REDUCED)
                    pulls = each_plus(pulls, tl.where(d == e, pull + pull, pull), others)
            elif SECOND == "sum":
                second += term
                pulls = each_plus(pulls, 2.0 * second_grad, others)
            else:
                entry = d if IS_DIAGONAL else d * D + e
                weight = tl.load(inputs[WEIGHTS] + entry).to(COMPUTE)
                second = tl.fma(weight, term, second)
                pulls = each_plus(pulls, 2.0 * weight * second_grad, others)
                if WEIGHTS_TARGET >= 0:
                    store_sum(outputs[WEIGHTS_TARGET], entry, tile, term * second_grad)

        if IS_BACKWARD:
            first_factors = each_plus(first_factors, slope_grad, slopes)
            second_factors = pairs_plus(second_factors, slopes, pulls)
            for a in tl.static_range(COUNT):
                if LEAVES[a][TARGET] >= 0:
                    own = registers[LEAVES[a][FIRST]] * slope_grad
                    own = plus_products(own, registers, pulls, LEAVES, SECONDS + a)
                    if LEAVES[a][IS_AFFINE]:
                        store_sum(outputs[LEAVES[a][TARGET]], d, tile, own)
                    else:
                        store_plane(outputs[LEAVES[a][TARGET]], 1 + d, tile, own)
    if WITH_VALUE and not IS_HESSIAN:
        store_result(out, D + 1, tile, second, IS_REDUCED)

    if IS_BACKWARD:
        for plane in range(D + 1, D + 1 + (D * (D + 1) // 2 if IS_HESSIAN else 1)):
            if IS_HESSIAN:
                second_grad = load_grad(grad, plane, tile, COMPUTE, IS_REDUCED)
            updated = ()  # type: tl.tuple
            for a in tl.static_range(COUNT):
                if LEAVES[a][IS_AFFINE]:
                    updated += (first_factors[a],)
                else:
                    second = load_plane(inputs[LEAVES[a][SOURCE]], plane, tile, COMPUTE)
                    updated += (tl.fma(second, second_grad, first_factors[a]),)
                    if LEAVES[a][TARGET] >= 0:
                        own = registers[LEAVES[a][FIRST]] * second_grad
                        store_plane(outputs[LEAVES[a][TARGET]], plane, tile, own)
            first_factors = updated

        given = (value_grad,) + first_factors + second_factors
        registers = run(registers, given, inputs, numbers, formulas, tile, AFTER, COMPUTE)
        for i in tl.static_range(len(GRADIENTS)):
            if GRADIENTS[i][2]:
                store_sum(outputs[GRADIENTS[i][1]], 0, tile, registers[GRADIENTS[i][0]])
            else:
                store_plane(outputs[GRADIENTS[i][1]], 0, tile, registers[GRADIENTS[i][0]])
