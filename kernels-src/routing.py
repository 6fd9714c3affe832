"""The passes that take tokens to their experts and back.

A slot is one choice of one token, numbered token · CHOICES + choice. Sorted by expert, the slots
become rows. `order` has each row's slot and `owners` its expert. `position` has each slot's row.
A slot whose expert does not exist comes last, and its owner and position are -1.
"""

import triton
import triton.language as tl

from .rules import backward_and_forward, forward, options_in_use


@triton.jit
def load_keys(
    index: tl.tensor, slot: tl.tensor, slots: tl.tensor, EXPERTS: tl.constexpr
) -> tl.tensor:
    """Each slot's expert, or EXPERTS if that does not exist. Past the end it is higher yet."""
    chosen = tl.load(index + slot, slot < slots, -1)
    key = tl.where((chosen >= 0) & (chosen < EXPERTS), chosen, EXPERTS).to(tl.int32)
    return tl.where(slot < slots, key, EXPERTS + 1)


@triton.jit(do_not_specialize=["slots"])
def sort_slots(
    inputs: tl.tuple,
    outputs: tl.tuple,
    slots: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A stable counting sort. Program e reads all the slots twice, and places those of expert e."""
    order, owners, position, ends = outputs
    expert, zero = tl.program_id(0), tl.full((), 0, tl.int32)
    first, earlier, exists = zero, tl.full((BLOCK,), 0, tl.int32), expert < EXPERTS
    while first < slots:
        earlier += load_keys(inputs[0], first + tl.arange(0, BLOCK), slots, EXPERTS) < expert
        first += BLOCK
    first, end = zero, tl.sum(earlier)
    while first < slots:
        slot = first + tl.arange(0, BLOCK)
        mine = load_keys(inputs[0], slot, slots, EXPERTS) == expert
        row = end + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(order + row, slot, mine)
        tl.store(owners + row, tl.where(exists, expert, -1), mine)
        tl.store(position + slot, tl.where(exists, row, -1), mine)
        first, end = first + BLOCK, end + tl.sum(mine.to(tl.int32))
    tl.store(ends + expert, end, exists)


@triton.jit
def row_and_columns(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    program = tl.program_id(0)
    return (program // BLOCKS).to(tl.int64), program % BLOCKS * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def gather_rows(
    inputs: tl.tuple,
    outputs: tl.tuple,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copy each token to its rows. Going by tokens and not by rows reads x only once."""
    x, position = inputs[0], inputs[2]
    token, columns = row_and_columns(WIDTH, BLOCK)
    values = tl.load(x + token * WIDTH + columns, columns < WIDTH)
    for choice in tl.range(0, CHOICES, loop_unroll_factor=8 if CHOICES > 8 else CHOICES):
        row = tl.load(position + token * CHOICES + choice).to(tl.int64)
        tl.store(outputs[0] + row * WIDTH + columns, values, columns < tl.where(row >= 0, WIDTH, 0))


@triton.jit
def combine_rows(
    inputs: tl.tuple,
    outputs: tl.tuple,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add up each token's rows, in the order of its choices.

    The inputs are the rows and `position`. With `owners`, the routing weights and a bias for each
    expert after those, each row also brings its expert's bias times its weight.
    """
    rows, position = inputs[0], inputs[1]
    token, columns = row_and_columns(WIDTH, BLOCK)
    total = tl.full((BLOCK,), 0, tl.float32)
    for choice in tl.range(0, CHOICES, loop_unroll_factor=8 if CHOICES > 8 else CHOICES):
        row = tl.load(position + token * CHOICES + choice).to(tl.int64)
        inside = columns < tl.where(row >= 0, WIDTH, 0)
        total += tl.load(rows + row * WIDTH + columns, inside, 0.0).to(tl.float32)
        if len(inputs) > 2:
            expert = tl.load(inputs[2] + row, row >= 0, 0).to(tl.int64)
            weight = tl.load(inputs[3] + token * CHOICES + choice, row >= 0, 0.0).to(tl.float32)
            total += weight * tl.load(inputs[4] + expert * WIDTH + columns, inside, 0.0).to(
                tl.float32
            )
    tl.store(outputs[0] + token * WIDTH + columns, total, columns < WIDTH)


@triton.jit
def load_operands(
    row: tl.tensor, start: tl.tensor, HALVES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """A block of gate and of any up. HALVES says which half has each, unless they alternate."""
    operands = ()  # type: tl.tuple
    if HALVES is None:
        both = 2 * start + tl.arange(0, 2 * BLOCK)
        gate, up = tl.split(tl.reshape(tl.load(row + both, both < 2 * WIDTH, 0.0), (BLOCK, 2)))
        operands = (gate.to(tl.float32), up.to(tl.float32))
    else:
        columns = start + tl.arange(0, BLOCK)
        for i in tl.static_range(len(HALVES)):
            operand = tl.load(row + HALVES[i] * WIDTH + columns, columns < WIDTH, 0.0)
            operands += (operand.to(tl.float32),)
    return operands


@triton.jit
def add_biases(operands: tl.tuple, biases: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    sums = ()  # type: tl.tuple
    for i in tl.static_range(len(operands)):
        sums += ((operands[i] + biases[i]).to(DTYPE).to(tl.float32),)
    return sums


@triton.jit
def activate_rows(
    inputs: tl.tuple,
    outputs: tl.tuple,
    given_options: tl.tuple,
    OPTIONS_USED: tl.constexpr,
    FORMULA: tl.constexpr,
    UP_CLAMPED: tl.constexpr,
    HALVES: tl.constexpr,
    BIASED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store each row's activation times its routing weight, as the last output.

    The inputs are the packed projection, the routing weights, `order`, `owners`, and the experts'
    biases if BIASED. In backward the gradient of the result comes last, and the first two outputs
    get the gradients of the routing weights and of the projection. The wide outputs may be inputs.
    Nothing has written the inputs' rows that have no expert, and their gradient is 0.
    """
    IS_BACKWARD: tl.constexpr = len(outputs) == 3
    PACKED: tl.constexpr = WIDTH * (2 if HALVES is None else len(HALVES))
    projection, row = inputs[0], tl.program_id(0).to(tl.int64)
    slot, owner = tl.load(inputs[2] + row), tl.load(inputs[3] + row).to(tl.int64)
    weight = tl.load(inputs[1] + slot).to(tl.float32)
    options = options_in_use(given_options, OPTIONS_USED, tl.float32)
    weight_grad = tl.full((BLOCK,), 0, tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        operands = load_operands(projection + row * PACKED, start, HALVES, WIDTH, BLOCK)
        if BIASED:
            biases = inputs[4] + tl.maximum(owner, 0) * PACKED
            biases = load_operands(biases, start, HALVES, WIDTH, BLOCK)
            operands = add_biases(operands, biases, projection.dtype.element_ty)
        if IS_BACKWARD:
            source = inputs[len(inputs) - 1] + row * WIDTH + columns
            grad = tl.load(source, columns < WIDTH, 0.0).to(tl.float32)
            gate_grad, up_grad, value = backward_and_forward(
                operands + (grad * weight,), options, FORMULA, UP_CLAMPED
            )
            weight_grad += value * grad
            grads = (tl.where(owner >= 0, gate_grad, 0.0), tl.where(owner >= 0, up_grad, 0.0))
            tl.debug_barrier()  # An element may be stored by another thread than loads it.
            target = outputs[1] + row * PACKED
            if HALVES is None:
                both = 2 * start + tl.arange(0, 2 * BLOCK)
                tl.store(target + both, tl.interleave(grads[0], grads[1]), both < PACKED)
            else:
                for i in tl.static_range(len(HALVES)):
                    tl.store(target + HALVES[i] * WIDTH + columns, grads[i], columns < WIDTH)
        else:
            value = forward(operands, options, FORMULA, False)[0]
        tl.store(outputs[len(outputs) - 1] + row * WIDTH + columns, value * weight, columns < WIDTH)
    if IS_BACKWARD:
        tl.store(outputs[0] + slot, tl.where(owner >= 0, tl.sum(weight_grad), 0.0))
