"""Scales and rounds a gated activation, or a tensor itself, to FP8 or FP4, and converts FP8 back.

The elements are numbered as in tiling.py, and each run of GROUP_SIZE consecutive ones shares a
scale. A program takes GROUPS such groups, and works through them in chunks of BLOCK columns. It
needs the largest value before it can round any. So the first HELD_CHUNKS wait in registers, and any
further chunks are computed a second time.
"""

import triton
import triton.language as tl

from .narrow_floats import E4M3, SIGN, bits_of, decode_e4m3, encode, float_of
from .rules import forward, options_in_use
from .tiling import flat_tile, offsets

PADDING_BLOCK = tl.constexpr(2048)  # A program that pads swizzled scales goes through this many.


@triton.jit
def chunk(
    call: tl.tuple,
    column: tl.tensor,
    FORMULA: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The values of the chunk from `column` on, and a mask of those that exist."""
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
    return product, mask


@triton.jit
def finite_or_nan(x: tl.tensor) -> tl.tensor:
    """FP8 has no infinity, and one that saturated would go unnoticed."""
    return tl.fma(x, 0.0, x)


@triton.jit
def raise_peak(peak: tl.tensor, x: tl.tensor) -> tl.tensor:
    """A peak in floats passes over what is not finite. One in bits takes NaN as the largest."""
    if peak.dtype == tl.int32:
        peak = tl.maximum(peak, bits_of(x) & 0x7FFFFFFF)
    else:
        peak = tl.maximum(peak, tl.abs(finite_or_nan(x)))
    return peak


@triton.jit
def find_scale(
    peak: tl.tensor,
    limits: tl.tuple,
    given: tl.tensor,
    dtype: tl.constexpr,
    SCALES: tl.constexpr,
    PEAK_BITS: tl.constexpr,
    NATIVE_E4M3: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """What to store as the scale, and what to multiply the elements by."""
    target_peak, lowest, highest = limits
    if SCALES == "any":
        scale = tl.minimum(tl.maximum(peak / target_peak, lowest), highest).to(dtype)
        factor = 1.0 / scale.to(tl.float32)
    elif SCALES == "e4m3":  # These divisions are exact, because ties are common.
        ratio = tl.div_rn(tl.div_rn(float_of(peak), target_peak), given)
        ratio = tl.where(ratio < lowest, lowest, ratio)
        scale = encode(ratio, E4M3, NATIVE_E4M3).to(tl.uint8)
        factor = tl.div_rn(tl.div_rn(1.0, given), decode_e4m3(scale))
    else:
        # Subtracting the bits of two floats divides them, exactly so where the ratio is a power of
        # two. Any remainder carries into the exponent.
        exponent = ((bits_of(peak) - PEAK_BITS + 0x7FFFFF) >> 23) + 127
        exponent = tl.maximum(exponent, 0 if SCALES == "e8m0" else 1)
        inverse = (254 - exponent) << 23
        if SCALES == "e8m0":  # An infinity gets the largest scale, 2¹²⁷.
            is_finite, is_nan = peak < 0x7F800000, peak > 0x7F800000
            scale = tl.where(is_finite, exponent, tl.where(is_nan, 255, 254))
            inverse = tl.where(is_finite, inverse, tl.where(is_nan, peak, 1 << 22))
        else:
            scale = float_of(exponent << 23)
        factor = float_of(inverse)
    return scale, factor


@triton.jit
def place_of_scale(
    group: tl.tensor, rows: tl.tensor, GROUPS_PER_ROW: tl.constexpr, ORDER: tl.constexpr
) -> tl.tensor:
    row, column = group // GROUPS_PER_ROW, group % GROUPS_PER_ROW
    if ORDER == "by rows":
        place = group
    elif ORDER == "by columns":
        place = column * rows + row
    else:  # Each tile has 128 rows of 4. Within it, rows that are 32 apart lie side by side.
        tile = row // 128 * ((GROUPS_PER_ROW + 3) // 4) + column // 4
        place = tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4
    return place


@triton.jit
def pad_scales(
    scales: tl.tensor, program: tl.tensor, rows: tl.tensor, GROUPS_PER_ROW: tl.constexpr
) -> None:
    """Zero the places in swizzled tiles that no group has. The programs count from the end."""
    ACROSS: tl.constexpr = (GROUPS_PER_ROW + 3) // 4
    total = (rows.to(program.dtype) + 127) // 128 * (ACROSS * 512)
    place = total - (program + 1) * PADDING_BLOCK + tl.arange(0, PADDING_BLOCK)
    row = place // (ACROSS * 512) * 128 + place % 16 // 4 * 32 + place % 512 // 16
    column = place // 512 % ACROSS * 4 + place % 4
    tl.store(scales + place, 0, (place >= 0) & ((row >= rows) | (column >= GROUPS_PER_ROW)))


@triton.jit
def store_elements(
    out: tl.tensor,
    values: tl.tensor,
    group: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    FORMAT: tl.constexpr,
    NATIVE_E4M3: tl.constexpr,
) -> None:
    codes = encode(values, FORMAT, NATIVE_E4M3)
    PER_BYTE: tl.constexpr = 8 // (FORMAT[SIGN] + 1)
    BYTES: tl.constexpr = values.shape[1] // PER_BYTE
    if PER_BYTE == 2:
        even, odd = tl.split(tl.reshape(codes, (values.shape[0], BYTES, 2)))
        codes = even + odd * 16
    place = group * (GROUP_SIZE // PER_BYTE) + (column // PER_BYTE + tl.arange(0, BYTES)[None, :])
    tl.store(out + place, codes.to(tl.uint8), mask)


@triton.jit(do_not_specialize=["groups", "rows"])
def quantize(
    inputs: tl.tuple,
    outputs: tl.tuple,
    sizes: tl.tuple,
    strides: tl.tuple,
    groups: tl.tensor,
    rows: tl.tensor,
    given_options: tl.tuple,
    limits: tl.tuple,
    number: tl.tensor,
    OPTIONS_USED: tl.constexpr,
    FORMULA: tl.constexpr,
    COMPUTE: tl.constexpr,
    FORMAT: tl.constexpr,
    SCALES: tl.constexpr,
    ORDER: tl.constexpr,
    PEAK_BITS: tl.constexpr,
    NATIVE_E4M3: tl.constexpr,
    INT64: tl.constexpr,
    GROUPS_PER_ROW: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    HELD_CHUNKS: tl.constexpr,
) -> None:
    """Store the elements in the first output, and any scales in the second.

    A group's scale maps its largest magnitude to the first of `limits`, whose bits are PEAK_BITS,
    and is kept within the other two. In the package, _quantized/formats.py explains SCALES and
    ORDER. The caller's own scale is the third input if there is one, and otherwise `number`.
    """
    program = tl.program_id(0)
    if INT64:
        program = program.to(tl.int64)
    if ORDER == "swizzled":  # noqa: SIM102  (This test is made when compiling, the next is not.)
        if program >= tl.cdiv(groups, GROUPS):
            pad_scales(outputs[1], program - tl.cdiv(groups, GROUPS), rows, GROUPS_PER_ROW)
            return
    group = program * GROUPS + tl.arange(0, GROUPS)[:, None]
    options = options_in_use(given_options, OPTIONS_USED, COMPUTE)
    call = (inputs, sizes, strides, options, group * GROUP_SIZE, group < groups)

    # A scale of one byte records an infinity or a NaN in its group. Otherwise the element does.
    IN_SCALE: tl.constexpr = SCALES == "e8m0" or SCALES == "e4m3"
    held = ()  # type: tl.tuple  # Each chunk adds two items: its values and its mask.
    peak = tl.full((GROUPS, BLOCK), 0, tl.int32 if IN_SCALE else tl.float32)
    for i in tl.static_range(HELD_CHUNKS):
        held += chunk(call, i * BLOCK, FORMULA, GROUP_SIZE, BLOCK)
        peak = raise_peak(peak, held[2 * i])
    if HELD_CHUNKS * BLOCK < GROUP_SIZE:
        for column in range(HELD_CHUNKS * BLOCK, GROUP_SIZE, BLOCK):
            peak = raise_peak(peak, chunk(call, column, FORMULA, GROUP_SIZE, BLOCK)[0])

    if len(inputs) == 3:
        given = tl.load(inputs[2])
    else:
        given = tl.full((), number, tl.float32)
    if SCALES == "given":
        factor = 1.0 / given
        if len(outputs) == 2:
            tl.store(outputs[1], given, program == 0)
    else:
        scale, factor = find_scale(
            tl.max(peak, 1, keep_dims=True), limits, given,
            outputs[1].dtype.element_ty, SCALES, PEAK_BITS, NATIVE_E4M3,
        )  # fmt: skip
        place = place_of_scale(group, rows, GROUPS_PER_ROW, ORDER)
        tl.store(outputs[1] + place, scale, group < groups)

    for i in tl.static_range(HELD_CHUNKS):
        values = (held[2 * i] if IN_SCALE else finite_or_nan(held[2 * i])) * factor
        mask = held[2 * i + 1]
        store_elements(outputs[0], values, group, i * BLOCK, mask, GROUP_SIZE, FORMAT, NATIVE_E4M3)
    if HELD_CHUNKS * BLOCK < GROUP_SIZE:
        for column in range(HELD_CHUNKS * BLOCK, GROUP_SIZE, BLOCK):
            product, live = chunk(call, column, FORMULA, GROUP_SIZE, BLOCK)
            values = finite_or_nan(product) * factor
            store_elements(outputs[0], values, group, column, live, GROUP_SIZE, FORMAT, NATIVE_E4M3)


@triton.jit
def from_fp8(
    inputs: tl.tuple, outputs: tl.tuple, count: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Decode dense rows of E4M3, and multiply each row by its scale."""
    index, mask = flat_tile(count, BLOCK)
    value = decode_e4m3(tl.load(inputs[0] + index, mask))
    scale = tl.load(inputs[1] + index // WIDTH, mask).to(tl.float32)
    tl.store(outputs[0] + index, value * scale, mask)
