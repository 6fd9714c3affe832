"""Rules for arithmetic, for functions of one value, and for choosing between values."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Callable, Union

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core import checks
from ..._core.spec import GELU_NAMES
from ..._core.tensors import as_dtype, widened
from .. import points
from ..jet import Jet, promoted
from .table import rule

Operand = Union[Jet, Tensor, float]
Function = Callable[[Tensor], Tensor]
Derivative = Callable[[Tensor, Tensor, int], Tensor]  # From the argument, the value and the order.


def value_of(x: Any) -> Any:
    return x.value() if isinstance(x, Jet) else x


def chain(jet: Jet, value: Function, derivative: Derivative, is_singular: bool = False) -> Jet:
    """A function that has no formula in the kernel. torch computes its derivatives.

    If it `is_singular` at zero, its infinite slope must not multiply the zeros of a branch that was
    not taken, as in `s.clamp(min=0).sqrt()`. Autograd meets the branch last, and so discards it.
    """
    z = widened(jet.value())
    is_flat = (jet.planes() == 0).all(0) if is_singular and jet.may_be_flat else None
    z = z if is_flat is None else torch.where(is_flat, z.detach(), z)
    y = value(z)
    others = [derivative(z, y, n) for n in range(1, jet.basis.planes.order + 1)]
    others = others if is_flat is None else [torch.where(is_flat, 0, x) for x in others]
    return jet.composed(torch.stack([y, *others]))


@rule("add")
def add(input: Any, other: Any, *, alpha: float = 1) -> Jet:
    other = other if alpha == 1 else multiply(other, alpha)
    return input.plus(other) if isinstance(input, Jet) else other.plus(input)


@rule("sub subtract")
def subtract(input: Any, other: Any, *, alpha: float = 1) -> Jet:
    if isinstance(other, Tensor) and not other.is_floating_point():
        other = other.to(input.dtype)  # An unsigned or bool tensor has no negative.
    return add(input, multiply(other, -alpha))


@rule("mul multiply")
def multiply(input: Any, other: Any) -> Any:
    if isinstance(input, Jet):
        return input.times(other)
    return other.times(input) if isinstance(other, Jet) else input * other


@rule("div divide true_divide")
def _divide(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is not None:
        return torch.div(value_of(input), value_of(other), rounding_mode=rounding_mode).detach()
    if isinstance(other, Jet):
        return tabulated("reciprocal", other).times(input)
    return input.over(other)


rule("neg negative")(Jet.negated)
rule("square")(lambda input: input.times(input))
rule("addcmul")(lambda input, a, b, *, value=1: add(input, multiply(a, b), alpha=value))


@rule("lerp")
def _lerp(input: Any, end: Any, weight: Any) -> Jet:
    is_carried = isinstance(input, Jet) or isinstance(end, Jet)
    return add(input, multiply(subtract(end, input) if is_carried else end - input, weight))


@rule("pow")
def _power(input: Any, exponent: Any) -> Any:
    if isinstance(exponent, Jet):
        if isinstance(input, (Jet, Tensor)) or input <= 0:
            return NotImplemented
        return chain(exponent, lambda z: input**z, lambda z, y, n: y * math.log(input) ** n)
    if isinstance(exponent, Tensor):
        return NotImplemented
    if exponent == 0:
        return input.basis.constant(torch.ones_like(input.value()))
    if exponent in (1, 2, 3, 4):
        square = input.times(input)
        return [input, square, square.times(input), square.times(square)][int(exponent) - 1]
    return chain(input, lambda z: z**exponent, lambda z, y, n: of_power(z, exponent, n), True)


def of_power(z: Tensor, exponent: float, order: int) -> Tensor:
    """That derivative of z to the power of the exponent."""
    return z ** (exponent - order) * math.prod([exponent - k for k in range(order)])


# Dynamo turns `value - tensor` and the like into these.
rule("rsub __rsub__")(lambda input, other, alpha=1: subtract(other, input, alpha=alpha))
rule("__rtruediv__")(lambda input, other: _divide(other, input))


def _fused(function: str, input: Jet) -> Jet:
    return input.apply(function)


for _name in "tanh", "sigmoid", "silu", "relu", "sin", "cos":
    rule(_name)(partial(_fused, _name))
rule("activated")(Jet.apply)
rule("special.expit")(partial(_fused, "sigmoid"))
rule("logsigmoid")(lambda input: input.negated().apply("softplus").negated())
rule("mish")(lambda input: input.times(input.apply("softplus").apply("tanh")))


@rule("gelu")
def _gelu(input: Jet, approximate: str = "none") -> Jet:
    return input.apply(GELU_NAMES[checks.choice("approximate", approximate, GELU_NAMES)])


@rule("softplus")
def _softplus(input: Jet, beta: float = 1, threshold: float = 20) -> Any:
    """Above the threshold torch returns the input, but rounding hides a high enough threshold."""
    result = input.apply("softplus", 0, beta)
    if threshold >= (40 if input.dtype is torch.float64 else 20):
        return result
    return where(input.value() * beta > threshold, input, result)


@rule("leaky_relu")
def _leaky_relu(input: Jet, negative_slope: float = 0.01) -> Any:
    return input.apply("leaky_relu", 0, negative_slope)


@rule("threshold")
def _threshold(input: Jet, threshold: float, value: float) -> Any:
    if value == 0 and math.isfinite(threshold):
        return input.apply("fatrelu", 0, threshold)
    return where(input.value() <= threshold, value, input)


# The polynomials in the derivatives of order 1 to 4, each with its highest power first.
_TAN = (1, 0, 1), (2, 0, 2, 0), (6, 0, 8, 0, 2), (24, 0, 40, 0, 16, 0)
_ATAN = (1,), (-2, 0), (6, 0, -2), (-24, 0, 24, 0)
_HERMITE = (1,), (-2, 0), (4, 0, -2), (-8, 0, 12, 0)

# Each gives its n-th derivative from its argument z and its value y.
_DERIVATIVES: dict[str, Derivative] = {
    "exp": lambda z, y, n: y,
    "expm1": lambda z, y, n: z.exp(),
    "log": lambda z, y, n: of_power(z, -1, n - 1),
    "log1p": lambda z, y, n: of_power(1 + z, -1, n - 1),
    "reciprocal": lambda z, y, n: of_power(z, -1, n),
    "sqrt": lambda z, y, n: of_power(z, 0.5, n),
    "rsqrt": lambda z, y, n: of_power(z, -0.5, n),
    "abs": lambda z, y, n: z.sign() if n == 1 else torch.zeros_like(z),
    "sinh": lambda z, y, n: z.cosh() if n % 2 else y,
    "cosh": lambda z, y, n: z.sinh() if n % 2 else y,
    "tan": lambda z, y, n: _polynomial(y, _TAN[n - 1]),
    "atan": lambda z, y, n: _polynomial(z, _ATAN[n - 1]) / (1 + z * z) ** n,
    "erf": lambda z, y, n: _polynomial(z, _HERMITE[n - 1]) * _bell(z),
}


def _polynomial(x: Tensor, coefficients: tuple[int, ...]) -> Any:
    total: Any = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient if coefficient else total * x
    return total


def _bell(z: Tensor) -> Tensor:
    return (-z * z).exp() * (2 / math.sqrt(math.pi))


def tabulated(name: str, input: Jet) -> Jet:
    is_singular = name in ("log", "reciprocal", "sqrt", "rsqrt")
    return chain(input, getattr(torch, name), _DERIVATIVES[name], is_singular)


for _name in _DERIVATIVES:
    rule(_name)(partial(tabulated, _name))


@rule("elu")
def _elu(input: Jet, alpha: float = 1.0) -> Jet:
    def derivative(z: Tensor, y: Tensor, order: int) -> Tensor:
        """At 0, torch takes the slope from the left and the higher derivatives from the right."""
        tail = alpha * torch.where(z < 0, z, 0).exp()
        return torch.where(z > 0, 1, tail) if order == 1 else torch.where(z < 0, tail, 0)

    return chain(input, lambda z: F.elu(z, alpha), derivative)


@rule("where", only_in=torch)
def where(condition: Tensor, input: Any, other: Any) -> Jet:
    """What is not chosen has no effect, even if its derivatives are not finite."""
    jets = [x for x in (input, other) if isinstance(x, Jet)]
    shaped = [x for x in (input, other) if isinstance(x, (Jet, Tensor))]
    dtype = promoted(jets[0], shaped[-1] if shaped[0] is jets[0] else shaped[0])
    shape = tuple(torch.broadcast_shapes(condition.shape, *[x.shape for x in shaped]))
    where_points = points.common("where", [jet.points for jet in jets])
    chosen, rest = [as_jet(x, jets[0], dtype).expand(shape).planes() for x in (input, other)]
    return jets[0].basis.jet(torch.where(condition, chosen, rest), where_points)


def as_jet(x: Operand, like: Jet, dtype: torch.dtype) -> Jet:
    if isinstance(x, Jet):
        return x.to(dtype)
    if isinstance(x, Tensor) and x.dim() > 0:
        return like.basis.constant(as_dtype(x, dtype))
    return like.basis.constant(torch.ones((), dtype=dtype, device=like.device) * x)


rule("masked_fill")(lambda input, mask, value: where(mask, value, input))


@rule("clamp clip")
def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    """Derivatives pass at a bound."""
    if not isinstance(input, Jet):
        return NotImplemented
    input = input if min is None else where(input.value() < value_of(min), min, input)
    return input if max is None else where(input.value() > value_of(max), max, input)


rule("clamp_min")(lambda input, min: _clamp(input, min))
rule("clamp_max")(lambda input, max: _clamp(input, None, max))


def _without_derivatives(name: str, input: Any, *args: Any, **kwargs: Any) -> Any:
    method = getattr(Tensor, name, None) if isinstance(input, (Jet, Tensor)) else None
    values = [value_of(x) for x in (input, *args)]
    values = [x.detach() if isinstance(x, Tensor) else x for x in values]
    named = {key: value_of(x) for key, x in kwargs.items()}
    return (method or getattr(torch, name))(*values, **named)


_STEPWISE = "eq ne lt le gt ge isnan isinf isfinite sign floor ceil round trunc argmax argmin"
_MAKERS = "ones_like full_like rand_like randn_like new_ones new_zeros new_full new_empty"
_QUERIES = "numel nelement ndimension is_floating_point"
for _name in f"{_STEPWISE} any all bool int long detach {_MAKERS} new_tensor {_QUERIES}".split():
    rule(_name)(partial(_without_derivatives, _name))


@rule("zeros_like empty_like")
def _zeros_like(input: Jet, **options: Any) -> Any:
    """This is a jet, so that the model can go on to fill it with jets."""
    zeros = torch.zeros_like(input.value(), **options)
    return input.basis.constant(zeros) if zeros.is_floating_point() else zeros
