"""The table of activations, with their formulas in plain PyTorch."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Callable, NamedTuple, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .recurrences import TAIL, Series, logistic_series, normal_cdf, normal_series, times_x
from .tensors import widened

# A function from (grad, x, out) to grad · act'(x). If `out` is given, the result is written there,
# and `out` may be grad or x itself.
Gradient = Callable[[Tensor, Tensor, Optional[Tensor]], Tensor]


class ActivationDef(NamedTuple):
    """An activation's formulas in plain PyTorch."""

    value: Callable[[Tensor], Tensor]  # It returns a new tensor, and torch can differentiate it.
    gradient: Gradient
    derivatives: Callable[[Tensor, int], Series]  # Those from order 1 to the given order.
    aliases: tuple[str, ...] = ()
    gradient_takes_value: bool = False  # Whether `gradient` takes act(x) in place of x.
    smooth: bool = True


def _aten_gradient(name: str, **options: Any) -> Gradient:
    op = getattr(torch.ops.aten, name)

    def gradient(grad: Tensor, x: Tensor, out: Tensor | None) -> Tensor:
        if out is None:
            return op.default(grad, x, **options)
        return op.grad_input(grad, x, grad_input=out, **options)

    return gradient


_silu_gradient = _aten_gradient("silu_backward")
_native_gelu_gradient = _aten_gradient("gelu_backward")


def _self_gated(gate: Callable[[Tensor, int], Series]) -> Callable[[Tensor, int], Series]:
    """The derivatives of x·s(x), given a function for the series of s."""

    def derivatives(x: Tensor, max_order: int) -> Series:
        bounded = x.clamp(-TAIL, TAIL)
        return times_x(bounded, gate(bounded, max_order))

    return derivatives


def _tanh_derivatives(x: Tensor, max_order: int) -> Series:
    return [
        2 * derivative for derivative in logistic_series(2 * x, max_order, (2.0,), -x.tanh())[1:]
    ]


def _gelu_tanh_gate(x: Tensor, max_order: int) -> Series:
    linear = math.sqrt(8 / math.pi)
    cubic = 0.044715 * linear
    square = x * x * cubic
    return logistic_series(
        x * (square + linear), max_order, (3 * square + linear, 6 * cubic * x, 6 * cubic)
    )


def _relu_derivatives(x: Tensor, max_order: int) -> Series:
    step = x.relu().sign()
    return [step] + [step * 0] * (max_order - 1)


def _squared_relu_derivatives(x: Tensor, max_order: int) -> Series:
    return [
        2 * derivative for derivative in [x.relu(), *_relu_derivatives(x, max_order)][:max_order]
    ]


_gelu_derivatives = _self_gated(normal_series)
_torch_gelu = F.gelu  # `fuse` traces a later patch of it, which must not then apply twice.


def _gelu(x: Tensor) -> Tensor:
    if x.device.type != "npu":  # On an NPU, torch's GELU is always the tanh form.
        return _torch_gelu(x)
    return (x * normal_cdf(widened(x))).to(x.dtype)


def _gelu_gradient(grad: Tensor, x: Tensor, out: Tensor | None) -> Tensor:
    if x.device.type != "npu":
        return _native_gelu_gradient(grad, x, out)
    (slope,) = _gelu_derivatives(widened(x), 1)
    return torch.mul(grad, slope.to(x.dtype), out=out)


def _quick_gelu_gradient(grad: Tensor, x: Tensor, out: Tensor | None) -> Tensor:
    """This is SiLU's slope at 1.702x, which reaches 0 or 1 long before the clamp takes effect."""
    return _silu_gradient(grad, x.clamp(-TAIL, TAIL).mul_(1.702), out)


def _squared_relu(x: Tensor) -> Tensor:
    positive = x.relu()
    return positive * positive  # Autocast would take `square` to float32.


# Above the threshold torch returns x itself. Its default of 20 would cost float64 six digits.
_SOFTPLUS: dict[str, Any] = {"beta": 1, "threshold": 40}

# For each of these, the Triton backend uses the function of that name in kernels-src/formulas.py.
ACTIVATIONS = {
    "sigmoid": ActivationDef(
        torch.sigmoid,
        _aten_gradient("sigmoid_backward"),
        lambda x, max_order: logistic_series(x, max_order)[1:],
        gradient_takes_value=True,
    ),
    "tanh": ActivationDef(
        torch.tanh, _aten_gradient("tanh_backward"), _tanh_derivatives, gradient_takes_value=True
    ),
    "silu": ActivationDef(F.silu, _silu_gradient, _self_gated(logistic_series), ("swish",)),
    "gelu": ActivationDef(_gelu, _gelu_gradient, _gelu_derivatives),
    "gelu_tanh": ActivationDef(
        partial(F.gelu, approximate="tanh"),
        _aten_gradient("gelu_backward", approximate="tanh"),
        _self_gated(_gelu_tanh_gate),
        ("gelu_pytorch_tanh", "gelu_new", "gelu_fast"),
    ),
    "quick_gelu": ActivationDef(
        lambda x: x * (x * 1.702).sigmoid(),
        _quick_gelu_gradient,
        _self_gated(lambda x, max_order: logistic_series(x * 1.702, max_order, (1.702,))),
    ),
    "relu": ActivationDef(
        torch.relu,
        _aten_gradient("threshold_backward", threshold=0),
        _relu_derivatives,
        smooth=False,
    ),
    "squared_relu": ActivationDef(
        _squared_relu,
        lambda grad, x, out: torch.mul(grad, x.relu(), out=out).mul_(2),
        _squared_relu_derivatives,
        ("relu2",),
        smooth=False,
    ),
    "softplus": ActivationDef(
        lambda x: F.softplus(x, **_SOFTPLUS).to(x.dtype),  # Autocast takes it to float32.
        _aten_gradient("softplus_backward", **_SOFTPLUS),
        lambda x, max_order: logistic_series(x, max_order - 1),
    ),
}
