"""Decodes a weight that bitsandbytes has stored in 4 bits."""

import triton
import triton.language as tl


@triton.jit
def dequantize_4bit(
    inputs: tl.tuple,
    outputs: tl.tuple,
    COUNT: tl.constexpr,
    BLOCKSIZE: tl.constexpr,
    NESTED_BLOCKSIZE: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Store COUNT elements, BLOCKS blocks to a program. _quantized/four_bits.py has the format.

    A nested scale's product and sum round separately, so the launch must not fuse them.
    """
    packed, code, absmax = inputs[0], inputs[1], inputs[2]
    first = tl.program_id(0).to(tl.int64) * BLOCKS
    rows = tl.arange(0, BLOCKS)[:, None]
    # The elements from this program's first to the end, or at most its own. It fits 32 bits.
    left = tl.minimum(COUNT - first * BLOCKSIZE, BLOCKS * BLOCKSIZE).to(tl.int32)
    IS_WHOLE: tl.constexpr = COUNT % (BLOCKS * BLOCKSIZE) == 0

    exists = IS_WHOLE | (rows * BLOCKSIZE < left)
    scale = tl.load(absmax + first + rows, exists, 0)
    if NESTED_BLOCKSIZE:
        factor = tl.load(inputs[4] + (first + rows) // NESTED_BLOCKSIZE, exists, 0.0)
        scale = tl.load(inputs[3] + scale.to(tl.int32)) * factor + tl.load(inputs[5])

    places = rows * (BLOCKSIZE // 2) + tl.arange(0, BLOCKSIZE // 2)[None, :]
    pairs = tl.load(packed + first * (BLOCKSIZE // 2) + places, IS_WHOLE | (2 * places < left), 0)
    even = tl.load(code + (pairs >> 4).to(tl.int32)) * scale
    odd = tl.load(code + (pairs & 15).to(tl.int32)) * scale

    places = rows * BLOCKSIZE + tl.arange(0, BLOCKSIZE)[None, :]
    DTYPE: tl.constexpr = outputs[0].dtype.element_ty
    values = tl.reshape(tl.join(even.to(DTYPE), odd.to(DTYPE)), (BLOCKS, BLOCKSIZE))
    tl.store(outputs[0] + first * BLOCKSIZE + places, values, IS_WHOLE | (places < left))
