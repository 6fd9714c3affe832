"""The table of activations, with their formulas in plain PyTorch."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Callable, NamedTuple, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

# (grad, x, out) -> grad · act'(x). It is written to `out` if there is one, which may be an operand.
Gradient = Callable[[Tensor, Tensor, Optional[Tensor]], Tensor]


class Row(NamedTuple):
    value: Callable[[Tensor], Tensor]  # Returns a new tensor, and torch can differentiate it.
    gradient: Gradient
    aliases: tuple[str, ...] = ()
    from_value: bool = False  # `gradient` takes act(x) in place of x.


def _native(name: str, **options: Any) -> Gradient:
    op = getattr(torch.ops.aten, name)

    def gradient(grad: Tensor, x: Tensor, out: Tensor | None) -> Tensor:
        if out is None:
            return op.default(grad, x, **options)
        return op.grad_input(grad, x, grad_input=out, **options)

    return gradient


_silu_gradient = _native("silu_backward")
_native_gelu_gradient = _native("gelu_backward")


def _widened(x: Tensor) -> Tensor:
    return x if x.dtype is torch.float64 else x.float()


def _normal_cdf(x: Tensor) -> Tensor:
    return torch.erfc(x * -math.sqrt(0.5)) / 2


def _gelu(x: Tensor) -> Tensor:
    if x.device.type != "npu":  # There, torch's GELU is the tanh form whatever was asked for.
        return F.gelu(x)
    return (x * _normal_cdf(_widened(x))).to(x.dtype)


def _gelu_gradient(grad: Tensor, x: Tensor, out: Tensor | None) -> Tensor:
    if x.device.type != "npu":
        return _native_gelu_gradient(grad, x, out)
    wide = _widened(x)
    slope = _normal_cdf(wide) + wide * torch.exp(wide * wide / -2) / math.sqrt(2 * math.pi)
    return torch.mul(grad, slope.to(x.dtype), out=out)


def _quick_gelu_gradient(grad: Tensor, x: Tensor, out: Tensor | None) -> Tensor:
    """SiLU's slope at 1.702x. It is 0 or 1 well before the clamp, which prevents an overflow."""
    return _silu_gradient(grad, x.clamp(-1000, 1000).mul_(1.702), out)


def _squared_relu(x: Tensor) -> Tensor:
    positive = x.relu()
    return positive * positive  # Autocast would take `square` to float32.


# torch's default of 20 would cost float64 six digits.
_SOFTPLUS: dict[str, Any] = {"beta": 1, "threshold": 40}

# The Triton backend uses the function of the same name in kernels-src/formulas.py.
ACTIVATIONS = {
    "sigmoid": Row(torch.sigmoid, _native("sigmoid_backward"), from_value=True),
    "tanh": Row(torch.tanh, _native("tanh_backward"), from_value=True),
    "silu": Row(F.silu, _silu_gradient, ("swish",)),
    "gelu": Row(_gelu, _gelu_gradient),
    "gelu_tanh": Row(
        partial(F.gelu, approximate="tanh"),
        _native("gelu_backward", approximate="tanh"),
        ("gelu_pytorch_tanh", "gelu_new", "gelu_fast"),
    ),
    "quick_gelu": Row(lambda x: x * (x * 1.702).sigmoid_(), _quick_gelu_gradient),
    "relu": Row(torch.relu, _native("threshold_backward", threshold=0)),
    "squared_relu": Row(
        _squared_relu, lambda grad, x, out: torch.mul(grad, x.relu(), out=out).mul_(2), ("relu2",)
    ),
    "softplus": Row(
        lambda x: F.softplus(x, **_SOFTPLUS).to(x.dtype),  # Autocast takes it to float32.
        _native("softplus_backward", **_SOFTPLUS),
    ),
}
