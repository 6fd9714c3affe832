"""The pointwise kernel, which applies a rule to tensors of any rank and strides.

The elements of a launch are numbered from 0 to `count`, and each program takes BLOCK consecutive
numbers. `sizes` holds the size of each dimension, innermost first. The outermost is not needed and
is given as 1, so that the number of tokens never causes a recompilation. `strides`, LANES and RUNS
have an entry for each tensor, inputs first. No tuple may hold None, because Triton 3.4 and 3.6
cannot pass such a tuple on to a function.

A tensor with two lanes holds two operands, interleaved. It is loaded or stored whole, as if its
innermost size were doubled, and the lanes are separated or joined in registers.

A tensor with a run of n has one number for each n consecutive elements, such as their row's scale.
As an input it is loaded once for them all. As an output it gets their sum, and its strides are
those that it would have with a run of 1.

Triton compiles a separate version for integers that are 1 or multiples of 16. Thanks to that, dense
tensors need no index arithmetic, and rows whose width is a multiple of 16 need only one division
for each vector of elements.
"""

import triton
import triton.language as tl

from .rules import options_in_use


@triton.jit
def probe(out: tl.tensor) -> None:
    """The least that a kernel can do. Compiling it shows whether Triton supports a GPU."""
    tl.store(out, 0.0)


@triton.jit
def flat_tile(count: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The numbers of this program's elements, and a mask of those that exist."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return index, index < count


@triton.jit
def offsets(index: tl.tensor, sizes: tl.tuple, strides: tl.tuple, LANES: tl.constexpr) -> tl.tensor:
    """The offsets in a tensor of the elements with these numbers."""
    offset = tl.full(index.shape, 0, index.dtype)
    for dim in tl.static_range(len(sizes)):
        coordinate = index
        if dim < len(sizes) - 1:
            size = sizes[dim] * tl.full((), LANES if dim == 0 else 1, index.dtype)
            coordinate = index % size
            index = index // size
        offset += coordinate * strides[dim]
    return offset


@triton.jit
def apply_rule(
    inputs: tl.tuple,
    outputs: tl.tuple,
    sizes: tl.tuple,
    strides: tl.tuple,
    start: tl.tensor,
    length: tl.tensor,
    options: tl.tuple,
    RULE: tl.constexpr,
    RULE_ARGUMENT: tl.constexpr,
    STORED: tl.constexpr,
    FORMULA: tl.constexpr,
    COMPUTE: tl.constexpr,
    LANES: tl.constexpr,
    RUNS: tl.constexpr,
    OVERWRITES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Load and widen `length` elements, apply the rule, and round and store its results."""
    tiles = ()  # type: tl.tuple
    for i in tl.static_range(len(inputs)):
        place = tl.arange(0, BLOCK * LANES[i] // RUNS[i]) * RUNS[i]
        source = inputs[i] + offsets(start * LANES[i] + place, sizes, strides[i], LANES[i])
        tile = tl.load(source, place < length * LANES[i])
        if LANES[i] == 2:
            even, odd = tl.split(tl.reshape(tile, (BLOCK, 2)))
            tiles += (even.to(COMPUTE), odd.to(COMPUTE))
        elif RUNS[i] > 1:
            runs = tl.broadcast_to(tile.to(COMPUTE)[:, None], (BLOCK // RUNS[i], RUNS[i]))
            tiles += (tl.reshape(runs, (BLOCK,)),)
        else:
            tiles += (tile.to(COMPUTE),)

    results = RULE(tiles, options, FORMULA, RULE_ARGUMENT)
    if OVERWRITES:  # The thread that stores an element need not be the one that loads it.
        tl.debug_barrier()

    for i in tl.static_range(len(inputs), len(strides)):
        output, result = outputs[i - len(inputs)], results[STORED[i - len(inputs)]]
        if LANES[i] == 2:
            result = tl.interleave(result, results[STORED[i - len(inputs)] + 1])
        if RUNS[i] > 1:
            result = tl.sum(tl.reshape(result, (BLOCK // RUNS[i], RUNS[i])), 1)
        if output.dtype.element_ty.primitive_bitwidth < 32:
            result = result.to(tl.float32)  # Not every target narrows float64 in one step.
        place = tl.arange(0, BLOCK * LANES[i] // RUNS[i]) * RUNS[i]
        offset = offsets(start * LANES[i] + place, sizes, strides[i], LANES[i])
        if RUNS[i] > 1:
            offset //= RUNS[i]
        tl.store(output + offset, result, place < length * LANES[i])


@triton.jit(do_not_specialize=["count"])
def fused_activation(
    inputs: tl.tuple,
    outputs: tl.tuple,
    sizes: tl.tuple,
    strides: tl.tuple,
    count: tl.tensor,
    gate_low: tl.float64,
    gate_high: tl.float64,
    up_low: tl.float64,
    up_high: tl.float64,
    up_offset: tl.float64,
    gate_scale: tl.float64,
    scale: tl.float64,
    parameter: tl.float64,
    value_low: tl.float64,
    value_high: tl.float64,
    up_softcap: tl.float64,
    OPTIONS_USED: tl.constexpr,
    RULE: tl.constexpr,
    RULE_ARGUMENT: tl.constexpr,
    STORED: tl.constexpr,
    FORMULA: tl.constexpr,
    COMPUTE: tl.constexpr,
    LANES: tl.constexpr,
    RUNS: tl.constexpr,
    INT64: tl.constexpr,
    OVERWRITES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Apply RULE, with the activation's FORMULA, to every element.

    - The options arrive as float64, so that float64 tensors get all their digits. Option i counts
      only if OPTIONS_USED[i] is set.
    - RULE_ARGUMENT is passed on as the rule's last argument.
    - Output i gets the rule's result STORED[i]. The compiler removes the work for the others.
    - COMPUTE is the type of the arithmetic, and INT64 selects 64-bit indices.
    - OVERWRITES says that an output is also an input.
    """
    given = (gate_low, gate_high, up_low, up_high, up_offset, gate_scale, scale)
    later = (parameter, value_low, value_high, up_softcap)
    options = options_in_use(given + later, OPTIONS_USED, COMPUTE)

    program = tl.program_id(0)
    if INT64:
        program = program.to(tl.int64)
    start = program * BLOCK

    # A mask of unknown length would split up every vector access, so only the last tile has one.
    if count - start >= BLOCK:
        apply_rule(
            inputs, outputs, sizes, strides, start, BLOCK,
            options, RULE, RULE_ARGUMENT, STORED, FORMULA, COMPUTE, LANES, RUNS, OVERWRITES, BLOCK,
        )  # fmt: skip
    else:
        apply_rule(
            inputs, outputs, sizes, strides, start, count - start,
            options, RULE, RULE_ARGUMENT, STORED, FORMULA, COMPUTE, LANES, RUNS, OVERWRITES, BLOCK,
        )  # fmt: skip
