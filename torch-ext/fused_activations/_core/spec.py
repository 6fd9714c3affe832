"""Describes which function a call computes. These are tuples, because every call hashes them.

Pickles in format 1 hold `Options` and `Spec` by position, so a new field goes last, with a default.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from .activations import ACTIVATIONS, DEFAULT, ActivationDef, definition
from .portable import portable


@portable
class Options(NamedTuple):
    """The numbers of a `Gating`. Each default has no effect."""

    gate_low: float = -math.inf
    gate_high: float = math.inf
    up_low: float = -math.inf
    up_high: float = math.inf
    up_offset: float = 0.0
    gate_scale: float = 1.0
    scale: float = 1.0
    parameter: float = DEFAULT  # The activation's own. No other option applies to a unary call.
    value_low: float = -math.inf
    value_high: float = math.inf
    up_softcap: float = math.inf

    def has_value_clamp(self) -> bool:
        return self.value_low > -math.inf or self.value_high < math.inf

    def has_softcap(self) -> bool:
        return self.up_softcap < math.inf


NO_OPTIONS = Options()
PACKINGS = ("gate_first", "gate_last", "interleaved")


@portable
class Spec(NamedTuple):
    """scale · clamp(activation(gate_scale · clamp(gate))) · (softcap(clamp(up)) + up_offset).

    With a `layout`, which is one of PACKINGS, a single input holds both gate and up along `dim`.
    If they are interleaved, they alternate in runs of `block`. A single input without a layout is
    a gate that has no up. With an `order`, that derivative takes the activation's place.

    The kernels compute 16-bit tensors in float32. With `in_float32`, the torch backend does so too.
    """

    activation: str
    options: Options = NO_OPTIONS
    layout: str | None = None
    dim: int = -1
    order: int = 0
    block: int = 1
    in_float32: bool = False

    def formulas(self) -> ActivationDef:
        return definition(self.activation, self.options.parameter)

    def halves(self, size: int) -> tuple[slice, slice]:
        """Where gate and up lie along `dim` of a packed tensor of that size, if `block` is 1."""
        if self.layout == "interleaved":
            return slice(0, size, 2), slice(1, size, 2)
        first, second = slice(0, size // 2, 1), slice(size // 2, size, 1)
        return (first, second) if self.layout == "gate_first" else (second, first)


# The spec without options for each activation's name and for each of its aliases.
SPECS = {alias: Spec(name) for name, it in ACTIVATIONS.items() for alias in (name, *it.aliases)}

# Our name for each value of the `approximate` argument of torch's GELU.
GELU_NAMES = {"tanh": "gelu_tanh", "none": "gelu"}
