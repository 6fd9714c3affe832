"""Describes the elementwise work on jets that one kernel does."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch import Tensor

from .._core.portable import portable
from .planes import Planes

# An expression is a tuple of steps, of which the last is its result. Each is one of these:
#
#     (a kind of leaf, the leaf's index, 0)    ("number", its value, 0)
#     ("add" or "mul", a step, a step)         (an activation, a step, an order)
#     ("compose", a step, a "derivatives" leaf's step)    ("less_square", a, b), for a - b²
#
# An activation is its name, or (its name, its parameter) if it has one.
Step = tuple[Any, Any, int]
Steps = tuple[Step, ...]
BINARY = ("add", "mul", "compose")

# The tensors that make up each kind of leaf. All are contiguous.
LEAVES = {
    "jet": ("planes",),  # [planes, ..., width]
    # A linear function of the coordinates. Its slopes [D, width] are the same in every row.
    "affine": ("field", "slopes"),
    "field": ("field",),  # [..., width], without derivatives.
    "row": ("row",),  # [width], without derivatives.
    # [order + 1, ..., width]: a function's value and derivatives, at the value that it is given.
    "derivatives": ("derivatives",),
}
CARRIED = ("jet", "affine")

# The expressions that a linear layer gives.
EVALUATED: Steps = (("jet", 0, 0),)
BIASED: Steps = (("jet", 0, 0), ("row", 1, 0), ("add", 0, 1))
AFFINE: Steps = (("affine", 0, 0),)


class Stack(NamedTuple):
    """A tensor, seen as [planes, rows or 1, width or 1]."""

    planes: int
    has_rows: bool
    has_columns: bool = True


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
        return [*roles, "weights"] if self.planes.is_weighted else roles

    def value_shape(self, first: Tensor) -> tuple[int, ...]:
        """The shape of one plane, given the first tensor."""
        return tuple(first.shape[1:] if self.steps[0][0] == "jet" else first.shape)

    def result_shape(self, first: Tensor) -> tuple[int, ...]:
        shape = self.value_shape(first)
        return (self.planes.total, *((*shape[:-1], 1) if self.is_reduced else shape))

    def matrix(self, first: Tensor) -> tuple[int, int]:
        """The rows and the width of one plane."""
        shape = self.value_shape(first)
        return math.prod(shape[:-1]), shape[-1] if shape else 1

    def stacks(self, tensors: tuple[Tensor, ...]) -> tuple[list[Stack], list[Stack]]:
        """How to see each of the tensors, and each of the results, as a stack of planes."""
        inputs = [_stack(role, x) for role, x in zip(self.roles(), tensors)]
        result = Stack(self.planes.total, True, not self.is_reduced)
        grads = [stack for stack, needed in zip(inputs, self.needed) if needed]
        return inputs + [result] * bool(self.needed), [result] * self.with_value + grads


def _stack(role: str, x: Tensor) -> Stack:
    if role == "weights":  # [weights], or by point: [weights, ..., 1] or [weights, ..., width].
        return Stack(x.shape[0], x.dim() > 1, x.dim() > 1 and x.shape[-1] != 1)
    return Stack(1 if role in ("field", "row") else x.shape[0], role not in ("row", "slopes"))
