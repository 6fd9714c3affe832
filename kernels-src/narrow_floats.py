"""Rounds float32 to the floats of 8 and 4 bits, and reads them back.

A format is (its mantissa bits, its lowest exponent, its largest value, its sign bit, the code of
its NaN or else 0). In the package, _quantized/formats.py lists them.
"""

import triton
import triton.language as tl

MANTISSA, LOWEST, LARGEST, SIGN, NAN = map(tl.constexpr, range(5))
E4M3 = tl.constexpr((3, -6, 448.0, 7, 0x7F))


@triton.jit
def bits_of(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def encode(x: tl.tensor, FORMAT: tl.constexpr, NATIVE_E4M3: tl.constexpr) -> tl.tensor:
    """The code of the nearest value, with ties to even, in the lowest byte. It saturates."""
    if NATIVE_E4M3 and FORMAT[NAN] == E4M3[NAN]:
        code = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        DROPPED: tl.constexpr = 23 - FORMAT[MANTISSA]
        size = tl.minimum(tl.abs(x), FORMAT[LARGEST])
        binade = bits_of(tl.maximum(size, 2.0 ** FORMAT[LOWEST])) & 0x7F800000
        # The last place of this sum is a step of the format. So the addition rounds, and leaves the
        # number of steps in the lowest bits.
        steps = bits_of(tl.fma(float_of(binade), 2.0**DROPPED, size))
        code = steps + (binade >> DROPPED) - ((127 + FORMAT[LOWEST]) << FORMAT[MANTISSA])
        sign = (bits_of(x) >> (31 - FORMAT[SIGN])) & (1 << FORMAT[SIGN])
        if FORMAT[NAN] == 1 << FORMAT[SIGN]:  # NaN has the code of -0.
            sign &= code + (FORMAT[NAN] - 1)
        code |= sign
        if FORMAT[NAN]:
            code = tl.where(x != x, FORMAT[NAN], code)
    return code


@triton.jit
def decode_e4m3(code: tl.tensor) -> tl.tensor:
    """Shifted into a float16, the bits of an E4M3 number give that number divided by 256."""
    bits = code.to(tl.uint16)
    half = (((bits & 0x7F) << 7) | ((bits & 0x80) << 8)).to(tl.float16, bitcast=True)
    return tl.where((bits & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * 256.0)
