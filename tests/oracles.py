"""What the package is compared with. The benchmarks use these too.

An activation that is not listed below is compared with its entry in the package's table.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Callable

import torch
import torch.nn.functional as F
from kernels import get_kernel
from torch import Tensor

Function = Callable[..., Tensor]

fa = get_kernel("org/fused-activations", version=1, trust_remote_code=True)
_table = importlib.import_module(f"{fa.__name__}._core.activations").ACTIVATIONS

GPT_OSS = fa.Gating("quick_gelu", gate_clamp=(None, 7), up_clamp=(-7, 7), up_offset=1)
STEP = fa.Gating("silu", activation_clamp=(None, 7), up_clamp=(-7, 7))
INKLING = fa.Gating("situ", up_softcap=25)


def soft_cap(x: Tensor, cap: float, tanh: Function = torch.tanh) -> Tensor:
    return cap * tanh(x / cap)


# As a PyTorch user writes them.
PLAIN: dict[str, Function] = {name: it.value for name, it in _table.items()} | {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x, alpha=1.702: x * torch.sigmoid(alpha * x),
    "relu": F.relu,
    "squared_relu": lambda x: F.relu(x).square(),
    "softplus": F.softplus,
    "situ": lambda x, beta=4.0: soft_cap(x, beta) * torch.sigmoid(x),
    "fatrelu": lambda x, threshold=0.0: F.threshold(x, threshold, 0.0),
    "leaky_relu": F.leaky_relu,
    "sin": torch.sin,
    "cos": torch.cos,
}


def _sigmoid(x: Tensor) -> Tensor:
    return F.logsigmoid(x).exp()


def _tanh(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 1, x.tanh(), 2 * _sigmoid(2 * x) - 1)


# For float64, written so that neither a value nor torch's derivative of it cancels in a tail.
TRUE: dict[str, Function] = {
    **PLAIN,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * torch.erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "quick_gelu": partial(lambda x, alpha: x * _sigmoid(alpha * x), alpha=1.702),
    "softplus": partial(lambda x, beta: -F.logsigmoid(-beta * x) / beta, beta=1.0),
    "situ": partial(lambda x, beta: soft_cap(x, beta, _tanh) * _sigmoid(x), beta=4.0),
}


def parameter_of(gating: Any) -> dict[str, float]:
    given = {k: getattr(gating, k) for k in ("alpha", "beta", "threshold", "negative_slope")}
    return {keyword: value for keyword, value in given.items() if value is not None}


def gating_formula(gating: Any, gate: Tensor, up: Tensor, table: dict[str, Function]) -> Tensor:
    def clamp(x: Tensor, low: float | None, high: float | None) -> Tensor:
        x = x if low is None else torch.where(x < low, low, x)
        return x if high is None else torch.where(x > high, high, x)

    gate = gating.gate_scale * clamp(gate, *gating.gate_clamp)
    value = table[gating.activation](gate, **parameter_of(gating))
    up = clamp(up, *gating.up_clamp)
    up = soft_cap(up, gating.up_softcap, table["tanh"]) if gating.up_softcap else up
    return clamp(value, *gating.activation_clamp) * (up + gating.up_offset) * gating.scale


def halves(x: Tensor, layout: str, dim: int = -1, block: int = 1) -> tuple[Tensor, Tensor]:
    """Gate and up."""
    if layout == "interleaved":
        x = x.movedim(dim, 0)
        runs = x.split(block) if block > 1 else ()
        gate, up = map(torch.cat, (runs[0::2], runs[1::2])) if runs else (x[0::2], x[1::2])
        return gate.movedim(0, dim), up.movedim(0, dim)
    first, second = x.split([x.shape[dim] // 2] * 2, dim)
    return (first, second) if layout == "gate_first" else (second, first)


def value_and_grads(
    function: Function, inputs: Sequence[Tensor], grad: Tensor | None = None
) -> list[Tensor]:
    """[the output, each input's gradient], with every input's strides and offset kept."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    grad = torch.ones_like(out) if grad is None else grad
    return [out.detach(), *torch.autograd.grad(out, leaves, grad)]


def every_finite(dtype: torch.dtype, device: str) -> Tensor:
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    return x[x.isfinite()]


def ulp(true: Tensor, dtype: torch.dtype) -> Tensor:
    info = torch.finfo(dtype)
    return info.eps * true.abs().clamp(min=info.tiny).log2().floor().exp2()
