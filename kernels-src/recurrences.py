"""Derivatives of any order, each computed from those before it.

A series is a tuple of a function's derivatives from order 0 to MAX_ORDER. The loops here are
unrolled when a kernel is compiled, and leave only a few multiply-adds.
"""

import math

import triton
import triton.language as tl

ORDER_LIMIT = 8  # The work grows with the square of the order, and so does compile time.
BINOMIAL = tl.constexpr(
    tuple(tuple(math.comb(n, k) for k in range(n + 1)) for n in range(ORDER_LIMIT + 1))
)


@triton.jit
def logistic_series(
    s: tl.tensor, p: tl.tensor, t: tl.tensor, inner: tl.tuple, MAX_ORDER: tl.constexpr
) -> tl.tuple:
    """The series of s = σ(z(x)), given p = s - s² and t = 1 - 2s.

    `inner` lists z', z'' and so on, up to the last that is not zero. We apply Leibniz's rule in
    turn to s' = z'·p and to p. Every term has p as a factor and s enters only through t, so the
    result keeps its digits far out in a tail.
    """
    s_series, p_series = (s,), (p,)  # type: tl.tuple, tl.tuple
    for n in tl.static_range(MAX_ORDER):
        if n > 0:
            total = t * s_series[n]
            for k in tl.static_range(1, n // 2 + 1):
                total = tl.fma(
                    s_series[k] * (-BINOMIAL[n][k] * (1 + (2 * k < n))), s_series[n - k], total
                )
            p_series += (total,)
        total = inner[0] * p_series[n]
        for k in tl.static_range(1, len(inner)):
            if k <= n:
                total = tl.fma(inner[k] * BINOMIAL[n][k], p_series[n - k], total)
        s_series += (total,)
    return s_series


@triton.jit
def normal_series(
    x: tl.tensor, cdf: tl.tensor, density: tl.tensor, MAX_ORDER: tl.constexpr
) -> tl.tuple:
    """The series of Φ(x). Leibniz's rule on Φ'' = -x·Φ' gives Hermite's recurrence."""
    series = (cdf, density)  # type: tl.tuple
    for n in tl.static_range(1, MAX_ORDER):
        total = -x * series[n]
        if n > 1:
            total -= series[n - 1] * (n - 1)
        series += (total,)
    return series


@triton.jit
def times_x(x: tl.tensor, series: tl.tuple) -> tl.tuple:
    """The derivatives of x·s(x) from order 1 on, given the series of s."""
    derivatives = ()  # type: tl.tuple
    for n in tl.static_range(1, len(series)):
        derivatives += (tl.fma(x, series[n], series[n - 1] * n),)
    return derivatives


@triton.jit
def product_series(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    """The series of a product, by Leibniz's rule."""
    series = ()  # type: tl.tuple
    for n in tl.static_range(len(left)):
        total = left[0] * right[n]
        for k in tl.static_range(1, n + 1):
            total = tl.fma(left[k] * BINOMIAL[n][k], right[n - k], total)
        series += (total,)
    return series


@triton.jit
def stretched(series: tl.tuple, rate: tl.tensor) -> tl.tuple:
    """The series of s(rate·x), given that of s at rate·x. A power of the rate could overflow."""
    result = ()  # type: tl.tuple
    for n in tl.static_range(len(series)):
        derivative = series[n]
        for _ in tl.static_range(n):
            derivative *= rate
        result += (derivative,)
    return result
