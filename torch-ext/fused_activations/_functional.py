"""The public functions."""

from __future__ import annotations

from torch import Tensor

from . import _checks
from ._autograd import evaluate
from ._gated_fp8 import evaluate_fp8
from ._gating import Gating, gating_spec, named
from ._linear import evaluate_linear
from ._spec import GELUS, LAYOUTS, PLAIN, Spec


def _gelu_spec(approximate: str) -> Spec:
    return PLAIN[GELUS[_checks.choice("approximate", approximate, GELUS)]]


def activate(x: Tensor, activation: str) -> Tensor:
    """The activation of that name, applied to x."""
    return evaluate(named("activation", activation), ("x",), (x,))


def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + exp(-x)). Integer and bool tensors give the default float type."""
    return evaluate(PLAIN["sigmoid"], ("x",), (_checks.integers_as_floats(x),))


def silu(x: Tensor) -> Tensor:
    """x · sigmoid(x)."""
    return evaluate(PLAIN["silu"], ("x",), (x,))


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """x · Φ(x), or its tanh form if `approximate` is "tanh"."""
    return evaluate(_gelu_spec(approximate), ("x",), (x,))


def derivative(x: Tensor, activation: str, order: int = 1) -> Tensor:
    """The activation's derivative of any order ≥ 0 at x. It can be differentiated further."""
    name, order = named("activation", activation).activation, _checks.integer("order", order)
    if order < 0:
        raise ValueError(f"order must be 0 or more, got {order}")
    return evaluate(Spec(name, order=order), ("x",), (x,))


def gated(gate: Tensor, up: Tensor, activation: str | Gating = "silu") -> Tensor:
    """activation(gate) · up, broadcast and promoted as that product is."""
    return evaluate(gating_spec(activation), ("gate", "up"), (gate, up))


def silu_mul(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) · up."""
    return evaluate(PLAIN["silu"], ("gate", "up"), (gate, up))


def gelu_mul(gate: Tensor, up: Tensor, approximate: str = "tanh") -> Tensor:
    """gelu(gate) · up. `approximate` is "tanh", as in Liger, or "none" for the exact GELU."""
    return evaluate(_gelu_spec(approximate), ("gate", "up"), (gate, up))


def gated_packed(
    x: Tensor, activation: str | Gating = "silu", *, layout: str = "gate_first", dim: int = -1
) -> Tensor:
    """`gated` of the two halves that x holds along `dim`.

    `layout` is "gate_first", "gate_last" or "interleaved", which has the gate at even positions.
    """
    spec = gating_spec(activation)
    layout, dim = _checks.choice("layout", layout, LAYOUTS), _checks.integer("dim", dim)
    return evaluate(Spec(spec.activation, spec.options, layout, dim), ("x",), (x,))


def gated_linear(
    gate: Tensor,
    up: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | Gating = "silu",
    *,
    cache_quantized_input: bool = False,
) -> Tensor:
    """`F.linear(gated(gate, up, activation), weight, bias)`, without keeping the product.

    With `cache_quantized_input`, backward works from scaled FP8 copies of gate and up.
    """
    spec = gating_spec(activation)
    quantized = _checks.flag("cache_quantized_input", cache_quantized_input)
    return evaluate_linear(spec, ("gate", "up"), (gate, up), weight, bias, quantized)


def gated_fp8(
    gate: Tensor,
    up: Tensor,
    activation: str | Gating = "silu",
    *,
    group_size: int | None = None,
    scale: Tensor | float | None = None,
) -> tuple[Tensor, Tensor]:
    """`gated` as float8_e4m3fn values and float32 scales, whose product it is. For inference only.

    There is a scale for each row, or for each `group_size` columns, or else the given `scale`.
    """
    return evaluate_fp8(gating_spec(activation), gate, up, group_size, scale)


def glu(x: Tensor, dim: int = -1) -> Tensor:
    """The first half along `dim` times the sigmoid of the second, as torch's `glu`."""
    return gated_packed(x, "sigmoid", layout="gate_last", dim=dim)
