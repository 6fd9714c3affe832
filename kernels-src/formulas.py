"""Each activation's value and slope, in the float32 or float64 of its argument.

Everything is built on exp2, rsqrt and arithmetic, which every vendor and the interpreter have.
A kernel that uses only one of the pair does not pay for the other.

An activation that can overflow returns a third result, a factor of at least 1 that it has taken
out of both. The rules put it back after a small `up` has had its effect.

Where there is a cheaper `<name>_16`, it runs if all of a call's tensors have one 16-bit dtype.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)

# tanh GELU: (1 + tanh u) / 2 = σ(2u), and 2u = 2√(2/π)·(x + 0.044715x³).
GELU_LINEAR = tl.constexpr(1.5957691216057308)
GELU_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)

# Exact GELU: for a ≥ 0, Φ(-a) = exp(-a²/2)·P(s) / (a + 4) with s = (a - 4) / (a + 4), and P is
# smooth and of order 1. These are `mpmath.chebyfit(P, [-1, top], terms)`, lowest power first,
# where `top` is the s at which the exponential underflows: 0.56 and 0.82.
NORMAL_TAIL_32 = tl.constexpr((
    7.55285161e-01, -6.07897202e-01, 3.87134888e-01, -1.86509915e-01, 6.04341189e-02,
    -7.59386627e-03, -3.67177102e-03, 1.63039228e-03, 4.46981047e-04,
))  # fmt: skip
NORMAL_TAIL_64 = tl.constexpr((
    7.5528513041575107e-01, -6.0789664197188376e-01, 3.8713740074228392e-01,
    -1.8652185796104054e-01, 6.0396574889318225e-02, -7.5401889195979175e-03,
    -3.4796923492225042e-03, 1.6308178089011645e-03, 1.3334412175422078e-04,
    -2.3109035620608902e-04, -1.9066193983174948e-06, 3.5126243883360151e-05,
    7.0805344435307482e-07, -5.8760473411768163e-06, -6.0354798679350325e-07,
    9.5962236609090455e-07, 2.2626538283480701e-07, -1.0838567247934593e-07,
    -4.1937922472125461e-08,
))  # fmt: skip
# Enough for a 16-bit result, to an eighth of an ulp. It interpolates P at a = 0, 0.7518, 3.75, 8
# and 12. The second is where GELU's slope crosses zero, and any error would stand out.
NORMAL_TAIL_16 = tl.constexpr(
    (7.55295444e-01, -6.07586585e-01, 3.86741208e-01, -1.89506476e-01, 6.08702875e-02)
)
NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1 / √(2π)

# Taylor coefficients of tanh(x) / x in x², and of 2·artanh(s) / s in s².
TANH = tl.constexpr((1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835))
ARTANH = tl.constexpr(tuple(2 / (2 * k + 1) for k in range(14)))

# exp(-TAIL) is exactly 0 even in float64. A factor that multiplies a vanishing tail is held
# within ±TAIL: that changes no result, and inf·0 cannot arise.
TAIL = tl.constexpr(1000.0)


@triton.jit
def bounded(x: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, -TAIL), TAIL)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """1 / x for x ≥ 1. float32 takes two instructions in place of eight, and gives 0 past 2⁶⁴."""
    if x.dtype == tl.float64:
        result = 1.0 / x
    else:
        result = tl.rsqrt(x * x)
    return result


@triton.jit
def polynomial(s: tl.tensor, COEFFICIENTS: tl.constexpr, TERMS: tl.constexpr) -> tl.tensor:
    total = tl.full(s.shape, COEFFICIENTS[TERMS - 1], s.dtype)
    for i in tl.static_range(2, TERMS + 1):
        total = tl.fma(total, s, tl.full(s.shape, COEFFICIENTS[TERMS - i], s.dtype))
    return total


@triton.jit
def sigmoid(z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """σ(z) and σ'(z) = σ(z)·σ(-z). Working from exp(-|z|), nothing overflows or cancels."""
    decay = tl.exp2(tl.abs(z) * -LOG2_E)
    upper = reciprocal(1.0 + decay)
    lower = decay * upper
    return tl.where(z < 0, lower, upper), lower * upper


@triton.jit
def tanh(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """2σ(2x) - 1 and 4σ'(2x). Near 0, where that difference cancels, the series takes over."""
    sigma, sigma_slope = sigmoid(x + x)
    if x.dtype == tl.float64:
        near_zero = tl.abs(x) < 0.05
    else:
        near_zero = tl.abs(x) < 0.35
    series = x * polynomial(x * x, TANH, 5)
    return tl.where(near_zero, series, tl.fma(sigma, 2.0, -1.0)), 4.0 * sigma_slope


@triton.jit
def softplus(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """max(x, 0) + log(1 + d) for d = exp(-|x|), and σ(x).

    log(1 + d) = 2·artanh(d / (2 + d)), which keeps the digits of a small d.
    """
    decay = tl.exp2(tl.abs(x) * -LOG2_E)
    s = decay * reciprocal(2.0 + decay)
    if x.dtype == tl.float64:
        series = polynomial(s * s, ARTANH, 14)
    else:
        series = polynomial(s * s, ARTANH, 7)
    return tl.fma(s, series, tl.maximum(x, 0.0)), sigmoid(x)[0]


@triton.jit
def relu(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A NaN fails both comparisons, and so reaches both results."""
    value = tl.where(x <= 0, 0.0, x)
    return value, tl.where(x > 0, 1.0, value)


@triton.jit
def squared_relu(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """r² and 2r for r = relu(x), with max(r, 1) taken out."""
    r, _ = relu(x)
    rest = tl.where(r > 1, 1.0, r)
    return r * rest, 2.0 * rest, tl.maximum(r, 1.0)


@triton.jit
def self_gated(x: tl.tensor, z: tl.tensor, z_slope: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """x·σ(z) and its slope σ(z) + x·z'·σ'(z), for z' > 0. A NaN passes through σ."""
    sigma, sigma_slope = sigmoid(z)
    # Where x·z' is beyond TAIL, |z| is beyond TAIL / 3 and the term is under 1e-140.
    return tl.maximum(x, -TAIL) * sigma, tl.fma(bounded(x * z_slope), sigma_slope, sigma)


@triton.jit
def silu(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return self_gated(x, x, 1.0)


@triton.jit
def quick_gelu(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return self_gated(x, x * 1.702, tl.full((), 1.702, x.dtype))


@triton.jit
def gelu_tanh(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    square = x * x
    z = x * polynomial(square, (GELU_LINEAR, GELU_CUBIC), 2)
    return self_gated(x, z, polynomial(square, (GELU_LINEAR, 3 * GELU_CUBIC), 2))


@triton.jit
def fitted_gelu(x: tl.tensor, FIT: tl.constexpr, TERMS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """x·Φ(x) and Φ(x) + x·φ(x). Φ comes from its tail, where 1 + erf would cancel."""
    decay = tl.exp2(x * x * (-0.5 * LOG2_E))
    inverse = reciprocal(tl.abs(x) + 4.0)
    s = tl.fma(inverse, -8.0, 1.0)
    tail = polynomial(s, FIT, TERMS) * inverse * decay
    cdf = tl.where(x < 0, tail, 1.0 - tail)
    return tl.maximum(x, -TAIL) * cdf, tl.fma(bounded(x) * NORMAL_PEAK, decay, cdf)


@triton.jit
def gelu(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if x.dtype == tl.float64:
        results = fitted_gelu(x, NORMAL_TAIL_64, 19)
    else:
        results = fitted_gelu(x, NORMAL_TAIL_32, 9)
    return results


@triton.jit
def gelu_16(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return fitted_gelu(x, NORMAL_TAIL_16, 5)
