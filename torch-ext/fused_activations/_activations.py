"""The table of activations, with their formulas in plain PyTorch."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Callable, NamedTuple, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from ._recurrences import TAIL, Series, logistic_series, normal_cdf, normal_series, times_x

# (grad, x, out) -> grad · act'(x). It is written to `out` if there is one, which may be an operand.
Gradient = Callable[[Tensor, Tensor, Optional[Tensor]], Tensor]


class Row(NamedTuple):
    value: Callable[[Tensor], Tensor]  # Returns a new tensor, and torch can differentiate it.
    gradient: Gradient
    derivatives: Callable[[Tensor, int], Series]  # From order 1 to the given one, differentiable.
    aliases: tuple[str, ...] = ()
    from_value: bool = False  # `gradient` takes act(x) in place of x.
    smooth: bool = True


def _native(name: str, **options: Any) -> Gradient:
    op = getattr(torch.ops.aten, name)

    def gradient(grad: Tensor, x: Tensor, out: Tensor | None) -> Tensor:
        if out is None:
            return op.default(grad, x, **options)
        return op.grad_input(grad, x, grad_input=out, **options)

    return gradient


_silu_gradient = _native("silu_backward")
_native_gelu_gradient = _native("gelu_backward")


def widened(x: Tensor) -> Tensor:
    return x if x.dtype is torch.float64 else x.float()


def _self_gated(gate: Callable[[Tensor, int], Series]) -> Callable[[Tensor, int], Series]:
    """The derivatives of x·s(x), given a function for the series of s."""

    def derivatives(x: Tensor, top: int) -> Series:
        held = x.clamp(-TAIL, TAIL)
        return times_x(held, gate(held, top))

    return derivatives


def _tanh_derivatives(x: Tensor, top: int) -> Series:
    return [2 * derivative for derivative in logistic_series(2 * x, top, (2.0,), -x.tanh())[1:]]


def _gelu_tanh_gate(x: Tensor, top: int) -> Series:
    linear = math.sqrt(8 / math.pi)
    cubic = 0.044715 * linear
    square = x * x * cubic
    return logistic_series(
        x * (square + linear), top, (3 * square + linear, 6 * cubic * x, 6 * cubic)
    )


def _relu_derivatives(x: Tensor, top: int) -> Series:
    step = x.relu().sign()
    return [step] + [step * 0] * (top - 1)


def _squared_relu_derivatives(x: Tensor, top: int) -> Series:
    return [2 * derivative for derivative in [x.relu(), *_relu_derivatives(x, top)][:top]]


_gelu_derivatives = _self_gated(normal_series)


def _gelu(x: Tensor) -> Tensor:
    if x.device.type != "npu":  # There, torch's GELU is the tanh form whatever was asked for.
        return F.gelu(x)
    return (x * normal_cdf(widened(x))).to(x.dtype)


def _gelu_gradient(grad: Tensor, x: Tensor, out: Tensor | None) -> Tensor:
    if x.device.type != "npu":
        return _native_gelu_gradient(grad, x, out)
    (slope,) = _gelu_derivatives(widened(x), 1)
    return torch.mul(grad, slope.to(x.dtype), out=out)


def _quick_gelu_gradient(grad: Tensor, x: Tensor, out: Tensor | None) -> Tensor:
    """SiLU's slope at 1.702x. It is 0 or 1 well before the clamp, which prevents an overflow."""
    return _silu_gradient(grad, x.clamp(-TAIL, TAIL).mul_(1.702), out)


def _squared_relu(x: Tensor) -> Tensor:
    positive = x.relu()
    return positive * positive  # Autocast would take `square` to float32.


# torch's default of 20 would cost float64 six digits.
_SOFTPLUS: dict[str, Any] = {"beta": 1, "threshold": 40}

# The Triton backend uses the function of the same name in kernels-src/formulas.py.
ACTIVATIONS = {
    "sigmoid": Row(
        torch.sigmoid,
        _native("sigmoid_backward"),
        lambda x, top: logistic_series(x, top)[1:],
        from_value=True,
    ),
    "tanh": Row(torch.tanh, _native("tanh_backward"), _tanh_derivatives, from_value=True),
    "silu": Row(F.silu, _silu_gradient, _self_gated(logistic_series), ("swish",)),
    "gelu": Row(_gelu, _gelu_gradient, _gelu_derivatives),
    "gelu_tanh": Row(
        partial(F.gelu, approximate="tanh"),
        _native("gelu_backward", approximate="tanh"),
        _self_gated(_gelu_tanh_gate),
        ("gelu_pytorch_tanh", "gelu_new", "gelu_fast"),
    ),
    "quick_gelu": Row(
        lambda x: x * (x * 1.702).sigmoid_(),
        _quick_gelu_gradient,
        _self_gated(lambda x, top: logistic_series(x * 1.702, top, (1.702,))),
    ),
    "relu": Row(
        torch.relu, _native("threshold_backward", threshold=0), _relu_derivatives, smooth=False
    ),
    "squared_relu": Row(
        _squared_relu,
        lambda grad, x, out: torch.mul(grad, x.relu(), out=out).mul_(2),
        _squared_relu_derivatives,
        ("relu2",),
        smooth=False,
    ),
    "softplus": Row(
        lambda x: F.softplus(x, **_SOFTPLUS).to(x.dtype),  # Autocast takes it to float32.
        _native("softplus_backward", **_SOFTPLUS),
        lambda x, top: logistic_series(x, top - 1),
    ),
}
