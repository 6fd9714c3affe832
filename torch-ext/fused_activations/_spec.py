"""The description of one call. These are tuples, because they are hashed on every call."""

from __future__ import annotations

import math
from typing import NamedTuple

from ._activations import ACTIVATIONS


class Options(NamedTuple):
    """A `Gating`'s numbers. Each default has no effect."""

    gate_low: float = -math.inf
    gate_high: float = math.inf
    up_low: float = -math.inf
    up_high: float = math.inf
    up_offset: float = 0.0
    gate_scale: float = 1.0
    scale: float = 1.0


NO_OPTIONS = Options()
LAYOUTS = ("gate_first", "gate_last", "interleaved")


class Spec(NamedTuple):
    """scale · activation(gate_scale · clamp(gate)) · (clamp(up) + up_offset).

    With a `layout`, one input holds both gate and up along `dim`. Without, one input is a gate
    that has no `up`. With an `order`, that derivative stands in for the activation.
    """

    activation: str
    options: Options = NO_OPTIONS
    layout: str | None = None
    dim: int = -1
    order: int = 0

    def halves(self, size: int) -> tuple[slice, slice]:
        """Where gate and up lie along `dim` of a packed tensor of that size."""
        if self.layout == "interleaved":
            return slice(0, size, 2), slice(1, size, 2)
        first, second = slice(0, size // 2, 1), slice(size // 2, size, 1)
        return (first, second) if self.layout == "gate_first" else (second, first)


class Recipe(NamedTuple):
    """The children `before` in turn, then `spec`, then the children `after` in turn.

    If there are `projections`, they give gate and up, and are called in this order. `linears`
    are the children that are plain `nn.Linear`s.
    """

    spec: Spec
    before: tuple[str, ...] = ()
    projections: tuple[str, ...] = ()
    gate_last: bool = False
    after: tuple[str, ...] = ()
    linears: tuple[str, ...] = ()

    def is_gated(self) -> bool:
        return bool(self.projections or self.spec.layout)


class Scaling(NamedTuple):
    """How a result becomes FP8: each `group` of a row, or else each row, shares a scale.

    Or else there is one scale: the number `static`, or a third tensor after gate and up.
    """

    group: int | None = None
    static: float | None = None


class JetSpec(NamedTuple):
    """An activation of a jet whose Laplacian is over its first `summed` coordinates.

    A jet is a matrix, with one block of rows for each of its planes.
    """

    activation: str
    coordinates: int
    summed: int

    def points(self, rows: int) -> int:
        return rows // (self.coordinates + 2)


# The call without options, for each name and alias.
PLAIN = {name: Spec(key) for key, row in ACTIVATIONS.items() for name in (key, *row.aliases)}

# By torch's `approximate` argument.
GELUS = {"tanh": "gelu_tanh", "none": "gelu"}
