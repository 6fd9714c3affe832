"""The formula of each activation, which returns its derivatives from order 0 to MAX_ORDER.

A formula takes x, the activation's parameter as a scalar of x's dtype, and MAX_ORDER, which is at
least 1. It computes in that float32 or float64, and uses only exp2, rsqrt, sin, cos and arithmetic,
which every vendor and the interpreter have. The compiler removes the orders that are not used.

An activation that can overflow returns one more result, its growth. That is a factor of at least 1
which it has taken out of its value and its slope. The rules multiply it back in last, so that a
small `up` can first bring the product into range.

A formula may have a cheaper version called `<name>_16`, which is accurate enough for 16 bits. That
one runs if all of a call's tensors have the same 16-bit dtype.
"""

import triton
import triton.language as tl

from .recurrences import logistic_series, normal_series, product_series, stretched, times_x

LOG2_E = tl.constexpr(1.4426950408889634)

# The tanh GELU uses (1 + tanh u) / 2 = σ(2u), where 2u = 2√(2/π)·(x + 0.044715x³).
GELU_LINEAR = tl.constexpr(1.5957691216057308)
GELU_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)

# The exact GELU uses Φ(-a) = exp(-a²/2)·P(s) / (a + 4) for a ≥ 0, where s = (a - 4) / (a + 4).
# P is smooth and about 1 in size, so a polynomial fits it well. These coefficients, lowest power
# first, are `mpmath.chebyfit(P, [-1, end], terms)`. `end` is the s at which the exponential
# underflows, which is 0.56 in float32 and 0.82 in float64.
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
# This fit is good to an eighth of an ulp of a 16-bit result. It interpolates P at a = 0, 0.7518,
# 3.75, 8 and 12. The second point is where GELU's slope crosses zero, and any error would show.
NORMAL_TAIL_16 = tl.constexpr(
    (7.55295444e-01, -6.07586585e-01, 3.86741208e-01, -1.89506476e-01, 6.08702875e-02)
)
NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1 / √(2π)

# These are the Taylor coefficients of tanh(x) / x in x², and of 2·artanh(s) / s in s².
TANH = tl.constexpr((1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835))
ARTANH = tl.constexpr(tuple(2 / (2 * k + 1) for k in range(14)))
# The same series of tanh(x) / x, in (2x·log₂e)², which is x² times TO_EXPONENT.
TO_EXPONENT = tl.constexpr((2 * LOG2_E.value) ** 2)
CAP = tl.constexpr(tuple(c / TO_EXPONENT.value**k for k, c in enumerate(TANH.value)))

# exp(-TAIL) is exactly 0 even in float64. Clamping a factor that multiplies such a tail to ±TAIL
# therefore changes no result, and prevents inf · 0.
TAIL = tl.constexpr(1000.0)

KEEP_NAN = tl.constexpr(tl.PropagateNan.ALL)


@triton.jit
def constant(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A scalar with all the digits that `dtype` holds. Gluon's kernels cannot call `tl.full`."""
    return (tl.cast(1, dtype) * value).to(dtype)


@triton.jit
def bounded(x: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, -TAIL), TAIL)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """1 / x for x ≥ 1. In float32 this takes two instructions, not eight, but is 0 past 2⁶⁴."""
    if x.dtype == tl.float64:
        result = 1.0 / x
    else:
        result = tl.rsqrt(x * x)
    return result


@triton.jit
def polynomial(s: tl.tensor, COEFFICIENTS: tl.constexpr, TERMS: tl.constexpr) -> tl.tensor:
    total = constant(COEFFICIENTS[TERMS - 1], s.dtype)
    for i in tl.static_range(2, TERMS + 1):
        total = tl.fma(total, s, constant(COEFFICIENTS[TERMS - i], s.dtype))
    return total


@triton.jit
def log2_decay(x: tl.tensor, rate: tl.tensor) -> tl.tensor:
    return tl.abs(x) * (tl.abs(rate) * -LOG2_E)


@triton.jit
def decay_of(x: tl.tensor, rate: tl.tensor) -> tl.tensor:
    """exp(-|rate·x|). Sigmoid and tanh come from this, so that nothing overflows or cancels."""
    return tl.exp2(log2_decay(x, rate))


@triton.jit
def tanh_from_sigmoid(x: tl.tensor, sigma: tl.tensor) -> tl.tensor:
    """tanh(x), given sigma = σ(2x). It is 2·sigma - 1, but near 0 that cancels, so use a series."""
    if x.dtype == tl.float64:
        near_zero = tl.abs(x) < 0.05
    else:
        near_zero = tl.abs(x) < 0.35
    return tl.where(near_zero, x * polynomial(x * x, TANH, 5), tl.fma(sigma, 2.0, -1.0))


@triton.jit
def sigmoid_from(
    z: tl.tensor, decay: tl.tensor, upper: tl.tensor, inner: tl.tuple, MAX_ORDER: tl.constexpr
) -> tl.tuple:
    """The series of σ(z(x)), given exp(-|z|), σ(|z|) and the derivatives of z, which are finite."""
    lower = decay * upper
    sigma = tl.where(z < 0, lower, upper)
    negated_tanh = -tanh_from_sigmoid(z * 0.5, sigma)
    return logistic_series(sigma, lower * upper, negated_tanh, inner, MAX_ORDER)


@triton.jit
def sigmoid_of(z: tl.tensor, inner: tl.tuple, MAX_ORDER: tl.constexpr) -> tl.tuple:
    decay = decay_of(z, constant(1, z.dtype))
    return sigmoid_from(z, decay, reciprocal(1.0 + decay), inner, MAX_ORDER)


@triton.jit
def soft_cap_from(
    x: tl.tensor, cap: tl.tensor, decay: tl.tensor, upper: tl.tensor, MAX_ORDER: tl.constexpr
) -> tl.tuple:
    """The series of cap·tanh(u) for u = x / cap and cap > 0, given exp(-2|u|) and σ(2|u|)."""
    inverse = 1.0 / cap
    exponent = log2_decay(x, 2.0 * inverse)  # The decay has needed this too, so it is free.
    square = exponent * exponent
    if x.dtype == tl.float64:
        near_zero, small = square < 0.05 * 0.05 * TO_EXPONENT, x * polynomial(square, CAP, 5)
    else:
        near_zero, small = square < 0.25 * 0.25 * TO_EXPONENT, x * polynomial(square, CAP, 4)
    size = tl.fma(decay, -cap, cap) * upper
    value = tl.where(near_zero, small, tl.where(x < 0, -size, size))
    # With s = σ(2u), the function is cap·(2s - 1).
    inner = (2.0 * inverse,)
    sigma = logistic_series(upper, decay * upper * upper, value * -inverse, inner, MAX_ORDER)
    series = (value, decay * upper * upper * 4.0)  # type: tl.tuple
    for n in tl.static_range(2, MAX_ORDER + 1):
        series += (sigma[n] * (cap + cap),)
    return series


@triton.jit
def soft_cap(x: tl.tensor, cap: tl.tensor, MAX_ORDER: tl.constexpr) -> tl.tuple:
    decay = decay_of(x, 2.0 * (1.0 / cap))
    return soft_cap_from(x, cap, decay, reciprocal(1.0 + decay), MAX_ORDER)


@triton.jit
def self_gated(x: tl.tensor, gate: tl.tuple) -> tl.tuple:
    """The series of x·s(x), given that of an s which rises from 0 to 1 and passes a NaN on."""
    return (tl.maximum(x, -TAIL) * gate[0],) + times_x(bounded(x), gate)


@triton.jit
def sigmoid(x: tl.tensor, unused: tl.tensor, MAX_ORDER: tl.constexpr) -> tl.tuple:
    return sigmoid_of(x, (constant(1, x.dtype),), MAX_ORDER)


@triton.jit
def tanh(x: tl.tensor, unused: tl.tensor, MAX_ORDER: tl.constexpr) -> tl.tuple:
    """This uses tanh(x) = 2σ(2x) - 1."""
    sigma = sigmoid(x + x, unused, MAX_ORDER)
    series = (tanh_from_sigmoid(x, sigma[0]),)  # type: tl.tuple
    for n in tl.static_range(1, MAX_ORDER + 1):
        series += (sigma[n] * (2 << n),)
    return series


@triton.jit
def softplus(x: tl.tensor, beta: tl.tensor, MAX_ORDER: tl.constexpr) -> tl.tuple:
    """With z = βx and d = exp(-|z|), the value is (max(z, 0) + log(1 + d)) / β and the slope σ(z).

    We compute log(1 + d) as 2·artanh(d / (2 + d)), which keeps the digits of a small d.
    """
    z = x * beta
    decay = decay_of(z, constant(1, x.dtype))
    s = decay * reciprocal(2.0 + decay)
    if x.dtype == tl.float64:
        series = polynomial(s * s, ARTANH, 14)
    else:
        series = polynomial(s * s, ARTANH, 7)
    value = tl.fma(s * (1.0 / beta), series, tl.where(z > 0, x, 0.0))
    return (value,) + stretched(sigmoid(z, beta, MAX_ORDER - 1), beta)


@triton.jit
def linear_pieces(value: tl.tensor, slope: tl.tensor, MAX_ORDER: tl.constexpr) -> tl.tuple:
    series = (value, slope)  # type: tl.tuple
    for _ in tl.static_range(1, MAX_ORDER):
        series += (slope * 0.0,)
    return series


@triton.jit
def fatrelu(x: tl.tensor, threshold: tl.tensor, MAX_ORDER: tl.constexpr) -> tl.tuple:
    """A NaN fails both comparisons, and so reaches every result."""
    value = tl.where(x <= threshold, 0.0, x)
    return linear_pieces(value, tl.where(x > threshold, 1.0, value), MAX_ORDER)


@triton.jit
def relu(x: tl.tensor, unused: tl.tensor, MAX_ORDER: tl.constexpr) -> tl.tuple:
    return fatrelu(x, constant(0, x.dtype), MAX_ORDER)


@triton.jit
def leaky_relu(x: tl.tensor, negative_slope: tl.tensor, MAX_ORDER: tl.constexpr) -> tl.tuple:
    slope = tl.where(x > 0, 1.0, tl.where(x <= 0, negative_slope, x))
    return linear_pieces(x * slope, slope, MAX_ORDER)


@triton.jit
def squared_relu(x: tl.tensor, unused: tl.tensor, MAX_ORDER: tl.constexpr) -> tl.tuple:
    """With r = relu(x), the value is r² and the slope 2r. The growth taken out is max(r, 1)."""
    r = relu(x, unused, MAX_ORDER)
    rest = tl.where(r[0] > 1, 1.0, r[0])
    series = (r[0] * rest, 2.0 * rest)  # type: tl.tuple
    for n in tl.static_range(1, MAX_ORDER):
        series += (2.0 * r[n],)
    return series + (tl.maximum(r[0], 1.0),)


@triton.jit
def silu(x: tl.tensor, unused: tl.tensor, MAX_ORDER: tl.constexpr) -> tl.tuple:
    return self_gated(x, sigmoid(x, unused, MAX_ORDER))


@triton.jit
def quick_gelu(x: tl.tensor, alpha: tl.tensor, MAX_ORDER: tl.constexpr) -> tl.tuple:
    """Its slope is SiLU's at z = αx. The value is not silu(z) / α, because α may be 0."""
    z = x * alpha
    sigma = sigmoid(z, alpha, MAX_ORDER)
    value = tl.where(z < -TAIL, -TAIL, x) * sigma[0]
    return (value,) + stretched(times_x(bounded(z), sigma), alpha)


@triton.jit
def situ(x: tl.tensor, beta: tl.tensor, MAX_ORDER: tl.constexpr) -> tl.tuple:
    """The two factors share one reciprocal, since a GPU has few units for such functions."""
    one, cap = constant(1, x.dtype), tl.abs(beta)
    gate_decay, cap_decay = decay_of(x, one), decay_of(x, 2.0 * (1.0 / cap))
    both = reciprocal((1.0 + gate_decay) * (1.0 + cap_decay))
    gate = sigmoid_from(x, gate_decay, both * (1.0 + cap_decay), (one,), MAX_ORDER)
    capped = soft_cap_from(x, cap, cap_decay, both * (1.0 + gate_decay), MAX_ORDER)
    return product_series(capped, gate)


@triton.jit
def gelu_tanh(x: tl.tensor, unused: tl.tensor, MAX_ORDER: tl.constexpr) -> tl.tuple:
    z = x * polynomial(x * x, (GELU_LINEAR, GELU_CUBIC), 2)
    first = polynomial(tl.minimum(x * x, TAIL * TAIL), (GELU_LINEAR, 3 * GELU_CUBIC), 2)
    third = constant(6 * GELU_CUBIC, x.dtype)
    return self_gated(x, sigmoid_of(z, (first, bounded(x) * third, third), MAX_ORDER))


@triton.jit
def gelu_tanh_16(x: tl.tensor, unused: tl.tensor, MAX_ORDER: tl.constexpr) -> tl.tuple:
    """In the slope σ·(1 + x·z'·(1 - σ)), the first 1 hides what 1 - σ loses by cancelling."""
    if MAX_ORDER > 1:
        series = gelu_tanh(x, unused, MAX_ORDER)
    else:
        floored = tl.maximum(x, -TAIL, KEEP_NAN)
        x = tl.minimum(floored, TAIL, KEEP_NAN)
        square = x * x
        exponent = x * polynomial(square, (GELU_LINEAR * -LOG2_E, GELU_CUBIC * -LOG2_E), 2)
        root = tl.rsqrt(1.0 + tl.exp2(exponent))
        sigma = root * root
        x_dz = x * polynomial(square, (GELU_LINEAR, 3 * GELU_CUBIC), 2)
        series = (floored * sigma, sigma * tl.fma(x_dz, 1.0 - sigma, 1.0))
    return series


@triton.jit
def fitted_gelu(
    x: tl.tensor, MAX_ORDER: tl.constexpr, FIT: tl.constexpr, TERMS: tl.constexpr
) -> tl.tuple:
    """The series of x·Φ(x). Φ comes from a fit of its tail, because 1 + erf would cancel there."""
    decay = tl.exp2(x * x * (-0.5 * LOG2_E))
    inverse = reciprocal(tl.abs(x) + 4.0)
    s = tl.fma(inverse, -8.0, 1.0)
    tail = polynomial(s, FIT, TERMS) * inverse * decay
    cdf = tl.where(x < 0, tail, 1.0 - tail)
    return self_gated(x, normal_series(bounded(x), cdf, decay * NORMAL_PEAK, MAX_ORDER))


@triton.jit
def gelu(x: tl.tensor, unused: tl.tensor, MAX_ORDER: tl.constexpr) -> tl.tuple:
    if x.dtype == tl.float64:
        series = fitted_gelu(x, MAX_ORDER, NORMAL_TAIL_64, 19)
    else:
        series = fitted_gelu(x, MAX_ORDER, NORMAL_TAIL_32, 9)
    return series


@triton.jit
def gelu_16(x: tl.tensor, unused: tl.tensor, MAX_ORDER: tl.constexpr) -> tl.tuple:
    return fitted_gelu(x, MAX_ORDER, NORMAL_TAIL_16, 5)


@triton.jit
def wave(value: tl.tensor, slope: tl.tensor, MAX_ORDER: tl.constexpr) -> tl.tuple:
    """The series of a function whose second derivative is its negative."""
    series = (value, slope)  # type: tl.tuple
    for n in tl.static_range(2, MAX_ORDER + 1):
        series += (-series[n - 2],)
    return series


@triton.jit
def sin(x: tl.tensor, unused: tl.tensor, MAX_ORDER: tl.constexpr) -> tl.tuple:
    return wave(tl.sin(x), tl.cos(x), MAX_ORDER)


@triton.jit
def cos(x: tl.tensor, unused: tl.tensor, MAX_ORDER: tl.constexpr) -> tl.tuple:
    return wave(tl.cos(x), -tl.sin(x), MAX_ORDER)
