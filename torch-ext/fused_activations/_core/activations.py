"""The table of activations, with their formulas in plain PyTorch."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Callable, NamedTuple, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .recurrences import (
    TAIL,
    Series,
    logistic_series,
    normal_cdf,
    normal_series,
    product_series,
    soft_cap_series,
    times_x,
)
from .tensors import as_dtype, widened

# A function from (grad, x, out) to grad · act'(x). If `out` is given, the result is written there,
# and `out` may be grad or x itself.
Gradient = Callable[[Tensor, Tensor, Optional[Tensor]], Tensor]

DEFAULT = math.inf  # In place of a parameter, which is always finite.
_HIGHEST_FLOAT32_ORDER = 30


class Parameter(NamedTuple):
    keyword: str
    default: float
    given: Callable[[float], ActivationDef]  # The formulas for another value.
    divides: bool  # Whether the formulas divide by it.


class ActivationDef(NamedTuple):
    """An activation's formulas in plain PyTorch."""

    value: Callable[[Tensor], Tensor]  # It returns a new tensor, and torch can differentiate it.
    gradient: Gradient
    derivatives: Callable[[Tensor, int], Series]  # Those from order 1 to the given order.
    aliases: tuple[str, ...] = ()
    gradient_takes_value: bool = False  # Whether `gradient` takes act(x) in place of x.
    smooth: bool = True  # If it is not, it is made of polynomials of degree 2 at most.
    parameter: Parameter | None = None

    def series(self, x: Tensor, max_order: int) -> Series:
        """`derivatives`. High orders are sums of terms that float32 cannot hold."""
        if max_order <= _HIGHEST_FLOAT32_ORDER:
            return self.derivatives(x, max_order)
        return [as_dtype(each, x.dtype) for each in self.derivatives(x.double(), max_order)]


def definition(name: str, parameter: float) -> ActivationDef:
    row = ACTIVATIONS[name]
    return row.parameter.given(parameter) if row.parameter and parameter != DEFAULT else row


def parameter_value(name: str, parameter: float) -> float:
    """The number that the parameter stands for, or 0 if the activation has none."""
    own = ACTIVATIONS[name].parameter
    return 0.0 if own is None else own.default if parameter == DEFAULT else parameter


def _with_parameter(
    given: Callable[[float], ActivationDef], keyword: str, default: float, divides: bool = False
) -> ActivationDef:
    return given(default)._replace(parameter=Parameter(keyword, default, given, divides))


def _aten_gradient(name: str, **options: Any) -> Gradient:
    op = getattr(torch.ops.aten, name)

    def gradient(grad: Tensor, x: Tensor, out: Tensor | None) -> Tensor:
        if out is None:
            return op.default(grad, x, **options)
        return op.grad_input(grad, x, grad_input=out, **options)

    return gradient


_sigmoid_gradient = _aten_gradient("sigmoid_backward")
_tanh_gradient = _aten_gradient("tanh_backward")
_silu_gradient = _aten_gradient("silu_backward")
_native_gelu_gradient = _aten_gradient("gelu_backward")


def _self_gated(gate: Callable[[Tensor, int], Series]) -> Callable[[Tensor, int], Series]:
    """The derivatives of x·s(x), given a function for the series of s."""

    def derivatives(x: Tensor, max_order: int) -> Series:
        bounded = x.clamp(-TAIL, TAIL)
        return times_x(bounded, gate(bounded, max_order))

    return derivatives


def _gelu_tanh_gate(x: Tensor, max_order: int) -> Series:
    linear = math.sqrt(8 / math.pi)
    cubic = 0.044715 * linear
    square = x * x * cubic
    return logistic_series(
        x * (square + linear), max_order, (3 * square + linear, 6 * cubic * x, 6 * cubic)
    )


def _linear_pieces(slope: Tensor, max_order: int) -> Series:
    return [slope] + [slope * 0] * (max_order - 1)


def _relu_derivatives(x: Tensor, max_order: int) -> Series:
    return _linear_pieces(x.relu().sign(), max_order)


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


def _squared_relu(x: Tensor) -> Tensor:
    positive = x.relu()
    return positive * positive  # Autocast would take `square` to float32.


def _quick_gelu(alpha: float) -> ActivationDef:
    def scaled(x: Tensor) -> Tensor:
        """The slope is SiLU's at αx, which reaches 0 or 1 long before the clamp takes effect."""
        return (x * alpha).clamp(-TAIL, TAIL)

    def derivatives(x: Tensor, max_order: int) -> Series:
        return _stretched(_self_gated(logistic_series)(x * alpha, max_order), alpha)

    return ActivationDef(
        lambda x: x * (x * alpha).sigmoid(),
        lambda grad, x, out: _silu_gradient(grad, scaled(x), out),
        derivatives,
    )


def _stretched(series: Series, rate: float) -> Series:
    """The series of s(rate·x), given that of s at rate·x."""
    return [term * math.prod([rate] * n) if n else term for n, term in enumerate(series)]


def _softplus(beta: float) -> ActivationDef:
    threshold = 40  # Above it torch returns x. Its default of 20 would cost float64 six digits.
    return ActivationDef(
        lambda x: F.softplus(x, beta, threshold).to(x.dtype),  # Autocast takes it to float32.
        _aten_gradient("softplus_backward", beta=beta, threshold=threshold),
        lambda x, max_order: logistic_series(x * beta, max_order - 1, (beta,)),
    )


def _situ(beta: float) -> ActivationDef:
    def gradient(grad: Tensor, x: Tensor, out: Tensor | None) -> Tensor:
        tanh, sigma = (x / beta).tanh(), x.sigmoid()
        through_tanh = _tanh_gradient(grad * sigma, tanh, None)
        through_sigma = _sigmoid_gradient(grad * tanh, sigma, None)
        return torch.add(through_tanh, through_sigma, alpha=beta, out=out)

    def derivatives(x: Tensor, max_order: int) -> Series:
        capped, gate = soft_cap_series(x, beta, max_order), logistic_series(x, max_order)
        return product_series(capped, gate)[1:]

    return ActivationDef(lambda x: (x / beta).tanh() * beta * x.sigmoid(), gradient, derivatives)


def _fatrelu(threshold: float) -> ActivationDef:
    def is_cut(x: Tensor) -> Tensor:
        return widened(x) <= threshold  # torch would first round the threshold to 16 bits.

    def gradient(grad: Tensor, x: Tensor, out: Tensor | None) -> Tensor:
        return torch.mul(grad, ~is_cut(x), out=out)

    return ActivationDef(
        lambda x: x.masked_fill(is_cut(x), 0),
        gradient,
        lambda x, max_order: _linear_pieces(_flat(x) + ~is_cut(x), max_order),
        smooth=False,
    )


def _leaky_relu(slope: float) -> ActivationDef:
    return ActivationDef(
        partial(F.leaky_relu, negative_slope=slope),
        _aten_gradient("leaky_relu_backward", negative_slope=slope, self_is_result=False),
        lambda x, max_order: _linear_pieces(torch.where(x > 0, 1, _flat(x) + slope), max_order),
        smooth=False,
    )


def _flat(x: Tensor) -> Tensor:
    """Zeros that torch can go on to differentiate by x."""
    return x.sign() * 0


def _wave(value: Callable[[Tensor], Tensor], slope: Callable[[Tensor], Tensor]) -> ActivationDef:
    """A function whose second derivative is its negative."""

    def derivatives(x: Tensor, max_order: int) -> Series:
        series = [value(x), slope(x)]
        for n in range(2, max_order + 1):
            series.append(-series[n - 2] if n < 4 else series[n - 4])
        return series[1:]

    return ActivationDef(
        value, lambda grad, x, out: torch.mul(grad, slope(x), out=out), derivatives
    )


# For each of these, the Triton backend uses the function of that name in kernels-src/formulas.py.
ACTIVATIONS = {
    "sigmoid": ActivationDef(
        torch.sigmoid,
        _sigmoid_gradient,
        lambda x, max_order: logistic_series(x, max_order)[1:],
        gradient_takes_value=True,
    ),
    "tanh": ActivationDef(
        torch.tanh,
        _tanh_gradient,
        lambda x, max_order: soft_cap_series(x, 1.0, max_order)[1:],
        gradient_takes_value=True,
    ),
    "silu": ActivationDef(F.silu, _silu_gradient, _self_gated(logistic_series), ("swish",)),
    "gelu": ActivationDef(_gelu, _gelu_gradient, _gelu_derivatives),
    "gelu_tanh": ActivationDef(
        partial(F.gelu, approximate="tanh"),
        _aten_gradient("gelu_backward", approximate="tanh"),
        _self_gated(_gelu_tanh_gate),
        ("gelu_pytorch_tanh", "gelu_new", "gelu_fast"),
    ),
    "quick_gelu": _with_parameter(_quick_gelu, "alpha", 1.702),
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
    "softplus": _with_parameter(_softplus, "beta", 1.0, divides=True),
    "situ": _with_parameter(_situ, "beta", 4.0, divides=True),
    "fatrelu": _with_parameter(_fatrelu, "threshold", 0.0),
    "leaky_relu": _with_parameter(_leaky_relu, "negative_slope", 0.01),
    "sin": _wave(torch.sin, torch.cos),
    "cos": _wave(torch.cos, lambda x: -x.sin()),
}
