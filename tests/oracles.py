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

# As a PyTorch user writes them.
PLAIN: dict[str, Function] = {name: it.value for name, it in _table.items()} | {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "squared_relu": lambda x: F.relu(x).square(),
    "softplus": F.softplus,
}


def _sigmoid(x: Tensor) -> Tensor:
    return F.logsigmoid(x).exp()


def _tanh(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 1, x.tanh(), 2 * _sigmoid(2 * x) - 1)


# For float64, written so that neither a value nor torch's derivative of it cancels in a tail.
TRUE: dict[str, Function] = PLAIN | {
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * torch.erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "quick_gelu": lambda x: x * _sigmoid(1.702 * x),
    "softplus": lambda x: -F.logsigmoid(-x),
}


def gating_formula(gating: Any, gate: Tensor, up: Tensor, table: dict[str, Function]) -> Tensor:
    def clamp(x: Tensor, low: float | None, high: float | None) -> Tensor:
        x = x if low is None else torch.where(x < low, low, x)
        return x if high is None else torch.where(x > high, high, x)

    value = table[gating.activation](gating.gate_scale * clamp(gate, *gating.gate_clamp))
    return value * (clamp(up, *gating.up_clamp) + gating.up_offset) * gating.scale


def halves(x: Tensor, layout: str, dim: int = -1) -> tuple[Tensor, Tensor]:
    """Gate and up."""
    if layout == "interleaved":
        x = x.movedim(dim, 0)
        return x[0::2].movedim(0, dim), x[1::2].movedim(0, dim)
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
