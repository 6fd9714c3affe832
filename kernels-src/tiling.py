"""The kernel: a rule applied in flat tiles to tensors of any rank and strides.

The elements of a launch are numbered from 0 to `count`, and each program takes BLOCK consecutive
numbers. `sizes` holds the extents, innermost first, with 1 in place of the outermost, which is
not needed. `strides` holds a tuple for each tensor, inputs first. No tuple may hold None: Triton
3.4 and 3.6 cannot pass such a tuple on to a function.

Triton specialises on integers that are 1 or multiples of 16. So dense tensors need no index
arithmetic, and rows whose width is a multiple of 16 need one division per vector.
"""

import triton
import triton.language as tl


@triton.jit
def offsets(index: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """Where each numbered element lies in a tensor."""
    offset = tl.full(index.shape, 0, index.dtype)
    for dim in tl.static_range(len(sizes)):
        coordinate = index
        if dim < len(sizes) - 1:
            coordinate = index % sizes[dim]
            index = index // sizes[dim]
        offset += coordinate * strides[dim]
    return offset


@triton.jit
def apply_rule(
    inputs: tl.tuple,
    outputs: tl.tuple,
    sizes: tl.tuple,
    strides: tl.tuple,
    index: tl.tensor,
    mask: tl.tensor,
    scales: tl.tuple,
    RULE: tl.constexpr,
    WANTED: tl.constexpr,
    FORMULA: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> None:
    """Load and widen the inputs, apply the rule, then round and store each wanted output."""
    tiles = ()  # type: tl.tuple
    for i in tl.static_range(len(inputs)):
        tile = tl.load(inputs[i] + offsets(index, sizes, strides[i]), mask=mask)
        tiles += (tile.to(COMPUTE),)
    results = RULE(tiles, scales, FORMULA)
    for i in tl.static_range(len(outputs)):
        result = results[WANTED[i]]
        if outputs[i].dtype.element_ty.primitive_bitwidth < 32:
            result = result.to(tl.float32)  # Not every target narrows float64 in one step.
        tl.store(outputs[i] + offsets(index, sizes, strides[len(inputs) + i]), result, mask)


@triton.jit(do_not_specialize=["count"])
def fused_activation(
    inputs: tl.tuple,
    outputs: tl.tuple,
    sizes: tl.tuple,
    strides: tl.tuple,
    count: tl.tensor,
    gate_scale: tl.float64,
    scale: tl.float64,
    RULE: tl.constexpr,
    WANTED: tl.constexpr,
    FORMULA: tl.constexpr,
    SCALED: tl.constexpr,
    COMPUTE: tl.constexpr,
    WIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Output i gets the rule's result WANTED[i]. The compiler drops what only the others need.

    The scales count only if SCALED is set, and arrive as float64 so that float64 tensors get all
    their digits. COMPUTE is the type of the arithmetic. WIDE selects 64-bit indices.
    """
    scales = (1.0, 1.0)
    if SCALED:
        scales = (tl.full((), gate_scale, COMPUTE), tl.full((), scale, COMPUTE))

    program = tl.program_id(0)
    if WIDE:
        program = program.to(tl.int64)
    start = program * BLOCK
    index = start + tl.arange(0, BLOCK)

    # Only the last tile is masked: a mask of unknown length would split up every vector access.
    if count - start >= BLOCK:
        apply_rule(
            inputs, outputs, sizes, strides, index, None, scales, RULE, WANTED, FORMULA, COMPUTE
        )
    else:
        apply_rule(
            inputs,
            outputs,
            sizes,
            strides,
            index,
            index < count,
            scales,
            RULE,
            WANTED,
            FORMULA,
            COMPUTE,
        )
