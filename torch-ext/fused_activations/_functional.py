"""The public functions."""

from __future__ import annotations

from torch import Tensor

from . import _checks
from ._activations import PLAIN
from ._autograd import evaluate

_GELUS = {"tanh": PLAIN["gelu_tanh"], "none": PLAIN["gelu"]}


def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + exp(-x)). Integer and bool tensors give the default float type."""
    return evaluate(PLAIN["sigmoid"], ("x",), (_checks.integers_as_floats(x),))


def silu(x: Tensor) -> Tensor:
    """x · sigmoid(x)."""
    return evaluate(PLAIN["silu"], ("x",), (x,))


def silu_mul(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) · up, broadcast and promoted as that product is."""
    return evaluate(PLAIN["silu"], ("gate", "up"), (gate, up))


def gelu_mul(gate: Tensor, up: Tensor, approximate: str = "tanh") -> Tensor:
    """gelu(gate) · up. `approximate` is "tanh", as in Liger, or "none" for the exact GELU."""
    spec = _GELUS[_checks.choice("approximate", approximate, _GELUS)]
    return evaluate(spec, ("gate", "up"), (gate, up))
