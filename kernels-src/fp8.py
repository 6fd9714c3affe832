"""A gated activation or a tensor itself, scaled and rounded to FP8 E4M3; and the way back.

The elements are numbered as in tiling.py, and each GROUP consecutive ones share a scale. A program
takes GROUPS groups, in chunks of BLOCK columns. The first HELD chunks stay in registers until the
scale is known. Any others are computed twice.
"""

import triton
import triton.language as tl

from .rules import forward, options_in_use
from .tiling import flat_tile, offsets

LARGEST = tl.constexpr(448.0)


@triton.jit
def e4m3(x: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """The bits of the nearest value, with ties to even. It saturates, and keeps a NaN."""
    if NATIVE:
        bits = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(x), LARGEST)
        wide = size.to(tl.int32, bitcast=True)
        # Drop 20 mantissa bits, and change the exponent's bias from 127 to 7.
        normal = ((wide + 0x7FFFF + ((wide >> 20) & 1)) >> 20) - (120 << 3)
        # Subnormals are multiples of 2⁻⁹, which is the last place of 2¹⁴ in float32.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(x != x, 0x7F, tl.where(size < 0.015625, subnormal, normal))
        bits = (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
    return bits


@triton.jit
def chunk(
    call: tl.tuple,
    column: tl.tensor,
    FORMULA: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The products from that column on, their numbers, and which of them exist."""
    inputs, sizes, strides, options, first, present = call
    columns = column + tl.arange(0, BLOCK)[None, :]
    index, mask = first + columns, present
    if GROUP % BLOCK:
        mask = present & (columns < GROUP)
    tiles = ()  # type: tl.tuple
    for i in tl.static_range(len(strides)):
        loaded = tl.load(inputs[i] + offsets(index, sizes, strides[i], 1), mask)
        tiles += (loaded.to(options[0].dtype),)
    if len(tiles) == 2:
        tiles = forward(tiles, options, FORMULA, False)
    product = tiles[0].to(tl.float32)
    if GROUP % BLOCK:
        product = tl.where(columns < GROUP, product, 0.0)
    return product, index, mask


@triton.jit(do_not_specialize=["groups", "rows"])
def to_fp8(
    inputs: tl.tuple,
    outputs: tl.tuple,
    sizes: tl.tuple,
    strides: tl.tuple,
    groups: tl.tensor,
    rows: tl.tensor,
    given: tl.tuple,
    limits: tl.tuple,
    USED: tl.constexpr,
    FORMULA: tl.constexpr,
    COMPUTE: tl.constexpr,
    STATIC: tl.constexpr,
    NATIVE: tl.constexpr,
    WIDE: tl.constexpr,
    PER_ROW: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    HELD: tl.constexpr,
) -> None:
    """`limits` are what a scale takes its group's peak to, and its own bounds. A NaN is no peak.

    A STATIC scale is the third input, or else the lower bound. Unless it is an input, the scales go
    to the second output, as a matrix of PER_ROW by `rows`.
    """
    program = tl.program_id(0)
    if WIDE:
        program = program.to(tl.int64)
    group = program * GROUPS + tl.arange(0, GROUPS)[:, None]
    options = options_in_use(given, USED, COMPUTE)
    call = (inputs, sizes, strides, options, group * GROUP, group < groups)

    held = ()  # type: tl.tuple
    peak = tl.full((GROUPS, BLOCK), 0, tl.float32)
    for i in tl.static_range(HELD):
        held += chunk(call, i * BLOCK, FORMULA, GROUP, BLOCK)
        peak = tl.maximum(peak, tl.abs(held[3 * i]))
    if HELD * BLOCK < GROUP:
        for column in range(HELD * BLOCK, GROUP, BLOCK):
            peak = tl.maximum(peak, tl.abs(chunk(call, column, FORMULA, GROUP, BLOCK)[0]))

    if len(inputs) == 3:
        scale = tl.load(inputs[2])
    elif STATIC:
        scale = tl.full((), limits[1], tl.float32)
        tl.store(outputs[1], scale, program == 0)
    else:
        scale = tl.max(peak, 1, keep_dims=True) / limits[0]
        scale = tl.minimum(tl.maximum(scale, limits[1]), limits[2])
        scale = scale.to(outputs[1].dtype.element_ty).to(tl.float32)
        tl.store(outputs[1] + group % PER_ROW * rows + group // PER_ROW, scale, group < groups)

    inverse = 1.0 / scale
    for i in tl.static_range(HELD):
        tl.store(outputs[0] + held[3 * i + 1], e4m3(held[3 * i] * inverse, NATIVE), held[3 * i + 2])
    if HELD * BLOCK < GROUP:
        for column in range(HELD * BLOCK, GROUP, BLOCK):
            product, index, mask = chunk(call, column, FORMULA, GROUP, BLOCK)
            tl.store(outputs[0] + index, e4m3(product * inverse, NATIVE), mask)


@triton.jit
def from_fp8(
    inputs: tl.tuple, outputs: tl.tuple, count: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Dense rows, times a scale for each. torch_fp8.py explains the way through float16."""
    index, mask = flat_tile(count, BLOCK)
    bits = tl.load(inputs[0] + index, mask).to(tl.uint16)
    half = (((bits & 0x7F) << 7) | ((bits & 0x80) << 8)).to(tl.float16, bitcast=True)
    value = tl.where((bits & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * 256.0)
    scale = tl.load(inputs[1] + index // WIDTH, mask).to(tl.float32)
    tl.store(outputs[0] + index, value * scale, mask)
