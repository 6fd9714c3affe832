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
        if TAPE[n][0] == "add":
            registers += (registers[TAPE[n][1]] + registers[TAPE[n][2]],)
        elif TAPE[n][0] == "mul":
            registers += (registers[TAPE[n][1]] * registers[TAPE[n][2]],)
        elif TAPE[n][0] == "series":
            registers += series(registers[TAPE[n][1]], formulas[TAPE[n][2]], TAPE[n][3])
        elif TAPE[n][0] == "field":
            registers += (load_plane(inputs[TAPE[n][1]], 0, tile, COMPUTE),)
        elif TAPE[n][0] == "row":
            registers += (load_row(inputs[TAPE[n][1]], 0, tile, COMPUTE),)
        elif TAPE[n][0] == "given":
            registers += (given[TAPE[n][1]],)
        elif TAPE[n][0] == "number":  # It comes as its bits, or Triton would round it to float32.
            bits = tl.cast(numbers[TAPE[n][1]], tl.int64)
            registers += (bits.to(tl.float64, bitcast=True).to(COMPUTE),)
        else:
            registers += (tl.full((), 1, COMPUTE),)
    return registers


@triton.jit
def series(x: tl.tensor, FORMULA: tl.constexpr, MAX_ORDER: tl.constexpr) -> tl.tuple:
    """A formula's results, with any growth multiplied back in."""
    raw, result = FORMULA(x, MAX_ORDER), ()  # type: tl.tuple, tl.tuple
    HAS_GROWTH: tl.constexpr = len(raw) > MAX_ORDER + 1
    for n in tl.static_range(MAX_ORDER + 1):
        if HAS_GROWTH and n < 2:
            result += (raw[n] * raw[MAX_ORDER + 1],)
        else:
            result += (raw[n],)
    return result


# A tile is (its offsets in a plane, their mask, a plane's size, its columns, the width).


@triton.jit
def load_plane(x: tl.tensor, plane: tl.tensor, tile: tl.tuple, COMPUTE: tl.constexpr) -> tl.tensor:
    return tl.load(x + plane * tile[2] + tile[0], tile[1]).to(COMPUTE)


@triton.jit
def store_plane(x: tl.tensor, plane: tl.tensor, tile: tl.tuple, values: tl.tensor) -> None:
    tl.store(x + plane * tile[2] + tile[0], values, tile[1])


@triton.jit
def load_row(x: tl.tensor, row: tl.tensor, tile: tl.tuple, COMPUTE: tl.constexpr) -> tl.tensor:
    return tl.load(x + row * tile[4] + tile[3], tile[3] < tile[4]).to(COMPUTE)


@triton.jit
def store_sum(sums: tl.tensor, row: tl.tensor, tile: tl.tuple, values: tl.tensor) -> None:
    total = tl.sum(tl.where(tile[1], values, 0.0), 0, keep_dims=True)
    tl.store(sums + row * tile[4] + tile[3], total, tile[3] < tile[4])


@triton.jit
def load_slopes(
    inputs: tl.tuple,
    d: tl.tensor,
    tile: tl.tuple,
    CARRIED: tl.constexpr,
    ROLES: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> tl.tuple:
    slopes = ()  # type: tl.tuple
    for a in tl.static_range(len(CARRIED)):
        if ROLES[CARRIED[a]] == "planes":
            slopes += (load_plane(inputs[CARRIED[a]], 1 + d, tile, COMPUTE),)
        else:
            slopes += (load_row(inputs[CARRIED[a] + 1], d, tile, COMPUTE),)
    return slopes


@triton.jit
def plus_seconds(
    total: tl.tensor,
    inputs: tl.tuple,
    registers: tl.tuple,
    plane: tl.tensor,
    tile: tl.tuple,
    CHAIN: tl.constexpr,
    ROLES: tl.constexpr,
) -> tl.tensor:
    """total + Σ φ_a·S_a. An affine leaf has no S."""
    for a in tl.static_range(len(CHAIN[0])):
        if ROLES[CHAIN[0][a]] == "planes":
            second = load_plane(inputs[CHAIN[0][a]], plane, tile, total.dtype)
            total = tl.fma(registers[CHAIN[2][a]], second, total)
    return total


@triton.jit
def plus_products(
    total: tl.tensor, registers: tl.tuple, WHICH: tl.constexpr, factors: tl.tuple
) -> tl.tensor:
    for a in tl.static_range(len(WHICH)):
        if WHICH[a] >= 0:
            total = tl.fma(registers[WHICH[a]], factors[a], total)
    return total


@triton.jit
def curvature(
    zero: tl.tensor, registers: tl.tuple, SECONDS: tl.constexpr, left: tl.tuple, right: tl.tuple
) -> tl.tensor:
    """Σ φ_ab·left[a]·right[b]."""
    total = zero
    for a in tl.static_range(len(SECONDS)):
        total = tl.fma(plus_products(zero, registers, SECONDS[a], right), left[a], total)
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


@triton.jit
def jet_expression(
    inputs: tl.tuple,
    outputs: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    numbers: tl.tuple,
    formulas: tl.tuple,
    TENSORS: tl.constexpr,
    TAPE: tl.constexpr,
    CHAIN: tl.constexpr,
    D: tl.constexpr,
    SECOND: tl.constexpr,
    SUMMED: tl.constexpr,
    WITH_VALUE: tl.constexpr,
    SUMS: tl.constexpr,
    COMPUTE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """An input beyond those that have a role is the incoming gradient, laid out as a jet.

    Args:
        TENSORS: Each input's role; and the output, or else the first row of sums, for its gradient.
        TAPE: The instructions before and after the planes, and each input's gradient's register.
        CHAIN: The inputs that begin the leaves a, and the registers of φ, the φ_a and the φ_ab.
        SUMS: How many rows of sums each tile of rows has in the last output.
    """
    ROLES: tl.constexpr = TENSORS[0]
    TARGETS: tl.constexpr = TENSORS[1]
    CARRIED: tl.constexpr = CHAIN[0]
    LEAVES: tl.constexpr = len(CARRIED)
    LAST: tl.constexpr = len(ROLES) - 1  # The weights, if there are any.
    IS_BACKWARD: tl.constexpr = len(inputs) > len(ROLES)
    IS_HESSIAN: tl.constexpr = SECOND == "hessian"
    IS_DIAGONAL: tl.constexpr = SECOND == "sum" or SECOND == "diagonal"

    across = tl.cdiv(width, COLUMNS)
    row_tile = (tl.program_id(0) // across).to(tl.int64)
    row = row_tile * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (row < rows) & (column < width)
    width = tl.cast(width, tl.int64)
    tile = (row * width + column, mask, rows * width, column, width)
    grad, out = inputs[len(inputs) - 1], outputs[0]
    sums = outputs[len(outputs) - 1] + row_tile * SUMS * width
    zero = tl.full((ROWS, COLUMNS), 0, COMPUTE)

    registers = run((), (), inputs, numbers, formulas, tile, TAPE[0], COMPUTE)
    second, second_grad = zero, zero
    if WITH_VALUE and not IS_HESSIAN:
        second = plus_seconds(zero, inputs, registers, D + 1, tile, CHAIN, ROLES)
    if IS_BACKWARD:
        value_grad = load_plane(grad, 0, tile, COMPUTE)
        if not IS_HESSIAN:
            second_grad = load_plane(grad, D + 1, tile, COMPUTE)
    if WITH_VALUE:
        store_plane(out, 0, tile, registers[CHAIN[1]])

    # What each φ_a and each φ_ab is multiplied by in the loss.
    first_factors = repeated(zero, LEAVES)
    second_factors = repeated(zero, LEAVES * (LEAVES + 1) // 2)
    for d in range(D):
        slopes = load_slopes(inputs, d, tile, CARRIED, ROLES, COMPUTE)
        if IS_BACKWARD:
            slope_grad = load_plane(grad, 1 + d, tile, COMPUTE)
        if WITH_VALUE:
            store_plane(out, 1 + d, tile, plus_products(zero, registers, CHAIN[2], slopes))

        # Through the second planes, the loss gains Σ φ_ab·pulls[b] for each unit of slopes[a].
        pulls = repeated(zero, LEAVES)
        for e in range(d if IS_DIAGONAL else 0, tl.minimum(d + 1, SUMMED) if IS_DIAGONAL else D):
            if IS_DIAGONAL:
                others = slopes
            else:
                others = load_slopes(inputs, e, tile, CARRIED, ROLES, COMPUTE)
            term = curvature(zero, registers, CHAIN[3], slopes, others)
            if IS_HESSIAN:
                low, high = tl.minimum(d, e), tl.maximum(d, e)
                plane = 1 + D + low * (2 * D - 1 - low) // 2 + high
                if WITH_VALUE:  # noqa: SIM102  (This test is made when compiling, the next is not.)
                    if e >= d:
                        total = plus_seconds(term, inputs, registers, plane, tile, CHAIN, ROLES)
                        store_plane(out, plane, tile, total)
                if IS_BACKWARD:
                    pull = load_plane(grad, plane, tile, COMPUTE)
                    pulls = each_plus(pulls, tl.where(d == e, pull + pull, pull), others)
            elif SECOND == "sum":
                second += term
                pulls = each_plus(pulls, 2.0 * second_grad, others)
            else:
                entry = d if IS_DIAGONAL else d * D + e
                weight = tl.load(inputs[LAST] + entry).to(COMPUTE)
                second = tl.fma(weight, term, second)
                pulls = each_plus(pulls, 2.0 * weight * second_grad, others)
                if TARGETS[LAST] >= 0:
                    store_sum(sums, TARGETS[LAST] + entry, tile, term * second_grad)

        if IS_BACKWARD:
            first_factors = each_plus(first_factors, slope_grad, slopes)
            second_factors = pairs_plus(second_factors, slopes, pulls)
            for a in tl.static_range(LEAVES):
                own = registers[CHAIN[2][a]] * slope_grad
                own = plus_products(own, registers, CHAIN[3][a], pulls)
                if ROLES[CARRIED[a]] == "planes":
                    if TARGETS[CARRIED[a]] >= 0:
                        store_plane(outputs[TARGETS[CARRIED[a]]], 1 + d, tile, own)
                elif TARGETS[CARRIED[a] + 1] >= 0:
                    store_sum(sums, TARGETS[CARRIED[a] + 1] + d, tile, own)
    if WITH_VALUE and not IS_HESSIAN:
        store_plane(out, D + 1, tile, second)

    if IS_BACKWARD:
        for plane in range(D + 1, D + 1 + (D * (D + 1) // 2 if IS_HESSIAN else 1)):
            if IS_HESSIAN:
                second_grad = load_plane(grad, plane, tile, COMPUTE)
            updated = ()  # type: tl.tuple
            for a in tl.static_range(LEAVES):
                if ROLES[CARRIED[a]] == "planes":
                    second = load_plane(inputs[CARRIED[a]], plane, tile, COMPUTE)
                    updated += (tl.fma(second, second_grad, first_factors[a]),)
                    if TARGETS[CARRIED[a]] >= 0:
                        own = registers[CHAIN[2][a]] * second_grad
                        store_plane(outputs[TARGETS[CARRIED[a]]], plane, tile, own)
                else:
                    updated += (first_factors[a],)
            first_factors = updated

        given = (value_grad,) + first_factors + second_factors
        registers = run(registers, given, inputs, numbers, formulas, tile, TAPE[1], COMPUTE)
        for i in tl.static_range(len(ROLES)):
            if TAPE[2][i] >= 0:
                if ROLES[i] == "row":
                    store_sum(sums, TARGETS[i], tile, registers[TAPE[2][i]])
                else:
                    store_plane(outputs[TARGETS[i]], 0, tile, registers[TAPE[2][i]])
