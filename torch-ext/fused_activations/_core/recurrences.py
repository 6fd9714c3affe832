"""Derivatives of any order in plain PyTorch. kernels-src/recurrences.py explains the method.

A series is a list of a function's derivatives from order 0 to `max_order`. Every operation here is
smooth, so torch can differentiate a series further, even at 0.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

Series = list[Tensor]

# Beyond ±TAIL, every activation's exponential tail is exactly 0. Clamping the factors that multiply
# such a tail therefore changes no result, and prevents inf · 0.
TAIL = 1000


def logistic_series(
    z: Tensor, max_order: int, inner: Sequence[Tensor | float] = (1.0,), t: Tensor | None = None
) -> Series:
    """The series of s = σ(z(x)). Below, p is the series of s - s².

    `inner` lists z', z'' and so on, up to the last that is not zero. `t` is 1 - 2s, for a caller
    who can compute that more accurately.
    """
    s, complement = [z.sigmoid()], (-z).sigmoid()
    p = [s[0] * complement]
    t = complement - s[0] if t is None else t
    for n in range(max_order):
        if n:
            total = t * s[n]
            for k in range(1, n // 2 + 1):
                total = total.addcmul(s[k], s[n - k], value=-_choose(n, k) * (1 + (2 * k < n)))
            p.append(total)
        total = scaled(p[n], inner[0])
        for k in range(1, min(n + 1, len(inner))):
            total = total.add(inner[k] * p[n - k], alpha=_choose(n, k))
        s.append(total)
    return s


def soft_cap_series(x: Tensor, cap: float, max_order: int) -> Series:
    """The series of cap·tanh(x / cap), which is cap·(2σ(2x / cap) - 1)."""
    u = x if cap == 1 else x / cap
    tanh = u.tanh()
    sigma = logistic_series(2 * u, max_order, (2 / cap,), -tanh)
    return [scaled(tanh, cap), *[2 * cap * derivative for derivative in sigma[1:]]]


def normal_cdf(x: Tensor) -> Tensor:
    return torch.erfc(x * -math.sqrt(0.5)) * 0.5


def normal_series(x: Tensor, max_order: int) -> Series:
    """The series of the normal distribution function Φ(x)."""
    negated = -x
    series = [normal_cdf(x), (x * negated * 0.5).exp() / math.sqrt(2 * math.pi)]
    for n in range(1, max_order):
        total = negated * series[n]
        series.append(total.sub(series[n - 1], alpha=n - 1) if n > 1 else total)
    return series


def times_x(x: Tensor, series: Series) -> Series:
    """The derivatives of x·s(x) from order 1 on, given the series of s."""
    return [scaled(series[n - 1], n).addcmul(x, series[n]) for n in range(1, len(series))]


def product_series(left: Series, right: Series) -> Series:
    series = []
    for n in range(len(left)):
        total = left[0] * right[n]
        for k in range(1, n + 1):
            total = total.addcmul(left[k], right[n - k], value=_choose(n, k))
        series.append(total)
    return series


def scaled(x: Tensor, factor: Tensor | float) -> Tensor:
    """x · factor, without a pass over memory if the factor is 1."""
    return x if not isinstance(factor, Tensor) and factor == 1 else x * factor


def _choose(n: int, k: int) -> float:
    return float(math.comb(n, k))  # torch refuses an integer beyond 64 bits.
