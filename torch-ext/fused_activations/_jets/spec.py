"""Describes the elementwise work on jets that one kernel does."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from .._core.portable import portable

# An expression is a tuple of steps, of which the last is its result. Each is one of these:
#
#     (a kind of leaf, the leaf's index, 0)    ("number", its value, 0)
#     ("add" or "mul", a step, a step)         (an activation, a step, an order)
#
# An activation is its name, or (its name, its parameter) if it has one.
Step = tuple[Any, Any, int]
Steps = tuple[Step, ...]

# The tensors that make up each kind of leaf. All are contiguous.
LEAVES = {
    "jet": ("planes",),  # [planes, ..., width]
    # A linear function of the coordinates. Its slopes [D, width] are the same in every row.
    "affine": ("field", "slopes"),
    "field": ("field",),  # [..., width], without derivatives.
    "row": ("row",),  # [width], without derivatives.
}
WHOLE = ("planes", "field")  # The gradient of any other tensor is a sum over the rows.
CARRIED = ("jet", "affine")


@portable
class Planes(NamedTuple):
    """A jet's planes hold its values, its slope by each coordinate, and then second derivatives.

    `second` says which those are:

        "sum"       one plane, Σ ∂ᵢ² over the first `summed` coordinates
        "diagonal"  one plane, Σ wᵢ ∂ᵢ²
        "matrix"    one plane, Σ wᵢⱼ ∂ᵢ∂ⱼ, where w is symmetric
        "hessian"   a plane for each ∂ᵢ∂ⱼ with i ≤ j, row by row
    """

    coordinates: int
    second: str
    summed: int

    def seconds(self) -> int:
        return self.coordinates * (self.coordinates + 1) // 2 if self.second == "hessian" else 1

    def total(self) -> int:
        return 1 + self.coordinates + self.seconds()

    def is_weighted(self) -> bool:
        return self.second in ("diagonal", "matrix")


@portable
class JetSpec(NamedTuple):
    """An expression's tensors are those of its leaves, then any weights, then any gradient.

    The first leaf always has derivatives. With `needed`, which has a flag for each tensor but the
    incoming gradient, this is a backward pass. The results are the expression's planes, if
    `with_value`, and then the gradient of each needed tensor. If it `is_reduced`, the expression
    ends in a sum over the width, so its planes and their gradient have a width of 1.
    """

    planes: Planes
    steps: Steps
    dtype: str
    is_reduced: bool = False
    needed: tuple[bool, ...] = ()
    with_value: bool = True

    def roles(self) -> list[str]:
        """What each tensor is, in the words of LEAVES."""
        roles = [role for kind, _, _ in self.steps for role in LEAVES.get(kind, ())]
        return [*roles, "weights"] if self.planes.is_weighted() else roles

    def value_shape(self, first: Tensor) -> tuple[int, ...]:
        """The shape of one plane, given the first tensor."""
        return tuple(first.shape[1:] if self.steps[0][0] == "jet" else first.shape)

    def result_shape(self, first: Tensor) -> tuple[int, ...]:
        shape = self.value_shape(first)
        return (self.planes.total(), *((*shape[:-1], 1) if self.is_reduced else shape))
