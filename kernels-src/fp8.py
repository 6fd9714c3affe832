"""Scales and rounds a gated activation, or a tensor itself, to FP8 E4M3, and converts back.

The elements are numbered as in tiling.py, and each run of GROUP_SIZE consecutive ones shares a
scale. A program takes GROUPS such groups, and works through them in chunks of BLOCK columns. It
needs the largest value before it can round any. So the first HELD_CHUNKS wait in registers, and any
further chunks are computed a second time.
"""

import triton
import triton.language as tl

from .rules import forward, options_in_use
from .tiling import flat_tile, offsets

E4M3_MAX = tl.constexpr(448.0)


@triton.jit
def round_to_e4m3(x: tl.tensor, NATIVE_FP8: tl.constexpr) -> tl.tensor:
    """The bits of the nearest FP8 value, with ties to even. It saturates, and keeps a NaN."""
    if NATIVE_FP8:
        bits = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(x), E4M3_MAX)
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
    GROUP_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The values of the chunk from `column` on, their numbers, and a mask of those that exist."""
    inputs, sizes, strides, options, first, present = call
    columns = column + tl.arange(0, BLOCK)[None, :]
    index, mask = first + columns, present
    if GROUP_SIZE % BLOCK:
        mask = present & (columns < GROUP_SIZE)
    tiles = ()  # type: tl.tuple
    for i in tl.static_range(len(strides)):
        loaded = tl.load(inputs[i] + offsets(index, sizes, strides[i], 1), mask)
        tiles += (loaded.to(options[0].dtype),)
    IS_GATED: tl.constexpr = len(strides) == 2
    if IS_GATED:
        tiles = forward(tiles, options, FORMULA, False)
    product = tiles[0].to(tl.float32)
    if GROUP_SIZE % BLOCK:
        product = tl.where(columns < GROUP_SIZE, product, 0.0)
    return product, index, mask


@triton.jit(do_not_specialize=["groups", "rows"])
def to_fp8(
    inputs: tl.tuple,
    outputs: tl.tuple,
    sizes: tl.tuple,
    strides: tl.tuple,
    groups: tl.tensor,
    rows: tl.tensor,
    given_options: tl.tuple,
    limits: tl.tuple,
    OPTIONS_USED: tl.constexpr,
    FORMULA: tl.constexpr,
    COMPUTE: tl.constexpr,
    STATIC_SCALE: tl.constexpr,
    SCALE_IS_INPUT: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    INT64: tl.constexpr,
    GROUPS_PER_ROW: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    HELD_CHUNKS: tl.constexpr,
) -> None:
    """Store the FP8 values in the first output, and any scales in the second.

    A group's scale maps its largest magnitude, ignoring NaN, to `target_peak`, and is then kept
    within its two bounds. The scales form a matrix of GROUPS_PER_ROW by `rows`.

    With STATIC_SCALE there is only one scale. It is the last input if SCALE_IS_INPUT, and otherwise
    the number given as both bounds.
    """
    target_peak, lowest_scale, highest_scale = limits
    program = tl.program_id(0)
    if INT64:
        program = program.to(tl.int64)
    group = program * GROUPS + tl.arange(0, GROUPS)[:, None]
    options = options_in_use(given_options, OPTIONS_USED, COMPUTE)
    call = (inputs, sizes, strides, options, group * GROUP_SIZE, group < groups)

    held = ()  # type: tl.tuple  # Each chunk adds three items: its values, numbers and mask.
    peak = tl.full((GROUPS, BLOCK), 0, tl.float32)
    for i in tl.static_range(HELD_CHUNKS):
        held += chunk(call, i * BLOCK, FORMULA, GROUP_SIZE, BLOCK)
        peak = tl.maximum(peak, tl.abs(held[3 * i]))
    if HELD_CHUNKS * BLOCK < GROUP_SIZE:
        for column in range(HELD_CHUNKS * BLOCK, GROUP_SIZE, BLOCK):
            peak = tl.maximum(peak, tl.abs(chunk(call, column, FORMULA, GROUP_SIZE, BLOCK)[0]))

    if SCALE_IS_INPUT:
        scale = tl.load(inputs[2])
    elif STATIC_SCALE:
        scale = tl.full((), lowest_scale, tl.float32)
        tl.store(outputs[1], scale, program == 0)
    else:
        scale = tl.max(peak, 1, keep_dims=True) / target_peak
        scale = tl.minimum(tl.maximum(scale, lowest_scale), highest_scale)
        scale = scale.to(outputs[1].dtype.element_ty).to(tl.float32)
        tl.store(
            outputs[1] + group % GROUPS_PER_ROW * rows + group // GROUPS_PER_ROW,
            scale,
            group < groups,
        )

    inverse = 1.0 / scale
    for i in tl.static_range(HELD_CHUNKS):
        tl.store(
            outputs[0] + held[3 * i + 1],
            round_to_e4m3(held[3 * i] * inverse, NATIVE_FP8),
            held[3 * i + 2],
        )
    if HELD_CHUNKS * BLOCK < GROUP_SIZE:
        for column in range(HELD_CHUNKS * BLOCK, GROUP_SIZE, BLOCK):
            product, index, mask = chunk(call, column, FORMULA, GROUP_SIZE, BLOCK)
            tl.store(outputs[0] + index, round_to_e4m3(product * inverse, NATIVE_FP8), mask)


@triton.jit
def from_fp8(
    inputs: tl.tuple, outputs: tl.tuple, count: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Decode dense rows of FP8, and multiply each row by its scale.

    Shifted into a float16, the bits of an E4M3 number give that number divided by 256.
    """
    index, mask = flat_tile(count, BLOCK)
    bits = tl.load(inputs[0] + index, mask).to(tl.uint16)
    half = (((bits & 0x7F) << 7) | ((bits & 0x80) << 8)).to(tl.float16, bitcast=True)
    value = tl.where((bits & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * 256.0)
    scale = tl.load(inputs[1] + index // WIDTH, mask).to(tl.float32)
    tl.store(outputs[0] + index, value * scale, mask)
