"""Derivatives of any order, each from those before it. The loops unroll into a few FMAs.

A series is a tuple of a function's derivatives from order 0 to order TOP.
"""

import math

import triton
import triton.language as tl

HIGHEST_ORDER = 8  # The work grows with the square of the order, and so does compile time.
BINOMIAL = tl.constexpr(
    tuple(tuple(math.comb(n, k) for k in range(n + 1)) for n in range(HIGHEST_ORDER))
)


@triton.jit
def logistic_series(
    s: tl.tensor, p: tl.tensor, t: tl.tensor, inner: tl.tuple, TOP: tl.constexpr
) -> tl.tuple:
    """Of s = σ(z(x)), given p = s - s² and t = 1 - 2s. `inner` is z', z'' and so on, until zero.

    This is Leibniz's rule on s' = z'·p and on p. Every term holds a factor p, so a tail keeps its
    digits, and s enters only through t.
    """
    ss, ps = (s,), (p,)  # type: tl.tuple, tl.tuple
    for n in tl.static_range(TOP):
        if n > 0:
            total = t * ss[n]
            for k in tl.static_range(1, n // 2 + 1):
                total = tl.fma(ss[k] * (-BINOMIAL[n][k] * (1 + (2 * k < n))), ss[n - k], total)
            ps += (total,)
        total = inner[0] * ps[n]
        for k in tl.static_range(1, len(inner)):
            if k <= n:
                total = tl.fma(inner[k] * BINOMIAL[n][k], ps[n - k], total)
        ss += (total,)
    return ss


@triton.jit
def normal_series(x: tl.tensor, cdf: tl.tensor, density: tl.tensor, TOP: tl.constexpr) -> tl.tuple:
    """Of Φ(x). This is Leibniz's rule on Φ'' = -x·Φ', or Hermite's recurrence."""
    series = (cdf, density)  # type: tl.tuple
    for n in tl.static_range(1, TOP):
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
