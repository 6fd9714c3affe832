"""`Jet`, with the arithmetic that our kernel can do: sums, products, activations, sin and cos.

That arithmetic is not done at once. A jet holds it as an expression until its planes are needed,
which is usually by the next linear layer. So all that lies between two layers is one kernel.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core import checks
from .._core.activations import ACTIVATIONS, DEFAULT, parameter_value
from .._core.tensors import Tensors, as_dtype, linear_dtype
from .._host.dynamo import constant, own_tuples, specialized
from .._runtime.backends import backend
from . import points as _points
from .operation import EVALUATE, EVALUATE_THEN_LINEAR
from .planes import Planes
from .points import Points
from .spec import AFFINE, BIASED, BINARY, CARRIED, EVALUATED, LEAVES, JetSpec, Step, Steps

# A kernel's registers grow with its carried leaves, and its compile time with its steps.
_MOST_CARRIED, _MOST_STEPS = 3, 32

DTYPE_NAMES = {getattr(torch, name): name for name in ("float16", "bfloat16", "float32", "float64")}


@dataclass(eq=False)
class Basis:
    """What the planes mean in every jet of one call.

    Args:
        weights: Those of the sums, if they have any. Where they vary by point, each has a further
            dimension for each entry of x's `Points`.
        coordinates: Those of x that the planes' indices count, unless that is all of them.
    """

    planes: Planes
    weights: Tensor | None = None
    coordinates: Tensor | None = None

    def jet(self, planes: Tensor, points: Points) -> Jet:
        return Jet(self, tuple(planes.shape[1:]), planes.dtype, points, EVALUATED, ((planes,),))

    def affine(self, value: Tensor, slopes: Tensor, points: Points) -> Jet:
        """`slopes` may be a vector, the diagonal of a matrix whose size would grow with D²."""
        return Jet(self, tuple(value.shape), value.dtype, points, AFFINE, ((value, slopes),))

    def selected(self, by_coordinate: Tensor) -> Tensor:
        """The rows of the coordinates that are carried."""
        if self.coordinates is None:
            return by_coordinate
        return by_coordinate.index_select(0, self.coordinates)

    def as_matrix(self, slopes: Tensor) -> Tensor:
        if slopes.dim() == 2:
            return slopes
        columns = torch.arange(slopes.shape[0], device=slopes.device)
        return torch.where(self.selected(columns)[:, None] == columns, slopes, 0)

    def weights_of(self, jet: Jet) -> Tensor | None:
        """The weights. If they vary by point, they are laid out like that jet's points."""
        weights, shape = self.weights, jet.shape
        if weights is None or weights.dim() == 1:
            return weights
        if not jet.points:  # It is a constant, so its derivatives are zero with any weights.
            return weights.new_zeros(weights.shape[0])
        if jet.points == _points.of_input(shape) and 0 not in shape:
            return weights.reshape(weights.shape[0], *shape[:-1], 1)
        indices: list[Any] = [_points.indices(shape, it, weights.device) for it in jet.points]
        weights = weights[(slice(None), *indices)]
        weights = weights[(slice(None), *[None] * (1 + len(shape) - weights.dim()))]
        return weights.expand(-1, *shape[:-1], -1)

    def constant(self, value: Tensor) -> Jet:
        zeros = value.new_zeros(()).expand(self.planes.total - 1, *value.shape)
        jet = self.jet(torch.cat([value[None], zeros]), ())
        jet.may_be_flat = True
        return jet


@dataclass(eq=False)
class Jet:
    """A value and its derivatives. What it stands for never changes, though its form may.

    Once it has been evaluated, its expression is just its planes. A jet that `is_pinned` stays as
    it is instead, because a checkpoint has used it and must find it the same when it recomputes.

    Args:
        may_be_flat: Whether a branch, such as `where`, `clamp` or `relu`, may have made some of its
            elements constants.
        square: For a length, the sum of squares, which unlike the length is smooth at zero.
        viewed: For a result of the generic path, the argument whose memory torch let it share.
    """

    basis: Basis
    shape: tuple[int, ...]
    dtype: torch.dtype
    points: Points
    steps: Steps
    leaves: tuple[Tensors, ...]
    is_pinned: bool = False
    may_be_flat: bool = False
    square: Jet | None = None
    viewed: Jet | None = None

    @property
    def device(self) -> torch.device:
        return self.leaves[0][0].device

    def axis(self, dim: int) -> int:
        """A dimension counted from the end, which is the same for the value and for the planes."""
        rank = len(self.shape)
        if not -rank <= dim < rank:
            raise IndexError(f"dim must be from {-rank} to {rank - 1}, got {dim}")
        return dim - rank if dim >= 0 else dim

    def planes(self) -> Tensor:
        if self.steps == EVALUATED:
            return self.leaves[0][0]
        if self.steps == BIASED and backend(self.leaves[0][0]) != "triton":
            (product,), (bias,) = self.leaves  # Two of torch's operations are quicker than a tape.
            planes = torch.cat([product[:1] + bias, product[1:]])
        else:
            (planes,) = EVALUATE.call(self._spec(self.dtype), self._tensors())
        self._keep(planes)
        return planes

    def value(self) -> Tensor:
        return self.leaves[0][0] if self.steps == AFFINE else self.planes()[0]

    def with_planes(self, planes: Tensor) -> Jet:
        """A jet whose points lie where this one's do."""
        return self.basis.jet(planes, self.points)

    def to(self, dtype: torch.dtype) -> Jet:
        if dtype is self.dtype:
            return self
        if self.steps == AFFINE:
            value, slopes = self.leaves[0]
            return self.basis.affine(value.to(dtype), slopes.to(dtype), self.points)
        return self.with_planes(self.planes().to(dtype))

    def expand(self, shape: tuple[int, ...]) -> Jet:
        if shape == self.shape:
            return self
        padded = self.planes()[(slice(None), *[None] * (len(shape) - len(self.shape)))]
        return self.with_planes(padded.expand(-1, *shape))

    def apply(self, name: str, order: int = 0, parameter: float = DEFAULT) -> Jet:
        """That derivative of an activation."""
        function: Any = name
        if ACTIVATIONS[name].parameter:
            function = name, specialized(float(parameter_value(name, parameter)))
        jet = self if len(self.steps) < _MOST_STEPS else self.with_planes(self.planes())
        steps = (*jet.steps, (function, len(jet.steps) - 1, order))
        return Jet(jet.basis, jet.shape, jet.dtype, jet.points, steps, jet.leaves)

    def composed(self, derivatives: Tensor) -> Jet:
        """A function of this jet, given the stack of its value and derivatives at this value."""
        jet = self if self.steps == AFFINE else self.with_planes(self.planes())
        steps = (*jet.steps, ("derivatives", 1, 0), ("compose", 0, 1))
        leaves = (*jet.leaves, (derivatives,))
        return Jet(jet.basis, jet.shape, jet.dtype, jet.points, steps, leaves)

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Jet:
        """`F.linear` with a matrix that has no derivatives."""
        if _points.lie_on(self.points, [-1]):
            raise _points.mixing_error("a matrix product over the points")
        if self.steps == AFFINE:
            value, slopes = self.leaves[0]
            value = F.linear(value, weight, bias)
            if slopes.dim() == 2:
                return self.basis.affine(value, F.linear(slopes, weight), self.points)
            # Passing through one dimension makes the weight's gradient contiguous, as torch's is.
            scaled = (weight * slopes).flatten().view(weight.shape)
            slopes = as_dtype(self.basis.selected(scaled.t()), value.dtype).contiguous()
            return self.basis.affine(value, slopes, self.points)
        dtype = linear_dtype(self.dtype, weight.device)
        if self.steps == EVALUATED:
            product = F.linear(self.planes(), weight)
        elif (
            weight.shape[0] == 1
            and dtype is self.dtype is weight.dtype
            and backend(weight) == "triton"
        ):
            terms = self.times(weight[0])  # With one output, the kernel can do the product too.
            (product,) = EVALUATE.call(terms._spec(dtype, is_reduced=True), terms._tensors())
        else:
            tensors = (*self._tensors(), as_dtype(weight, dtype))
            planes, product = EVALUATE_THEN_LINEAR.call(self._spec(dtype), tensors)
            if dtype is self.dtype:
                self._keep(planes)
        result = self.with_planes(product)
        if bias is None:
            return result
        if bias.shape != result.shape[-1:] or bias.device != product.device:
            return result.plus(as_dtype(bias, result.dtype))
        # This is what `plus` would give, in a third of the time.
        row = bias.clone() if bias.dtype is result.dtype else bias.to(result.dtype)
        result.steps, result.leaves = BIASED, ((product,), (row,))
        return result

    # These three are not operators, because Dynamo would put `jet + tensor` in its graph.

    def plus(self, other: Jet | Tensor | float) -> Jet:
        return self._combined("add", other)

    def times(self, other: Jet | Tensor | float) -> Jet:
        if other is self and self.square is not None:
            return self.square
        return self._combined("mul", other)

    def over(self, other: Tensor | float) -> Jet:
        """Coordinates are really divided, so that floor(x / h) is exactly the model's."""
        if self.steps not in (AFFINE, EVALUATED):
            if isinstance(other, Tensor):
                return self.times(as_dtype(other, promoted(self, other)).reciprocal())
            return self.times(1 / other if other else math.copysign(math.inf, other))
        shape = tuple(other.shape) if isinstance(other, Tensor) else ()
        jet = self.expand(_broadcast(self.shape, shape))
        jet = jet.to(promoted(self, other)) if isinstance(other, Tensor) else jet
        if jet.steps != AFFINE or any([size != 1 for size in shape[:-1]]):
            return jet.with_planes(as_dtype(jet.planes() / other, jet.dtype))
        other = other.reshape(shape[-1:]) if isinstance(other, Tensor) else other
        value, slopes = [as_dtype(x / other, jet.dtype) for x in jet.leaves[0]]
        return jet.basis.affine(value, slopes, jet.points)

    def negated(self) -> Jet:
        return self.times(-1.0)

    def _combined(self, kind: str, other: Jet | Tensor | float) -> Jet:
        if not isinstance(other, (Jet, Tensor)):
            number = specialized(float(other))
            if self.steps == AFFINE:
                return self._affinely(kind, number)
            return self._joined(kind, (("number", number, 0),), (), self.dtype, self.points)
        dtype, shape = promoted(self, other), tuple(other.shape)
        if isinstance(other, Jet):
            points = _points.common(kind, [self.points, other.points])
            shape = _broadcast(self.shape, shape)
            left, right = self.expand(shape), other.expand(shape)
            if kind == "add" and left.steps == AFFINE and right.steps == AFFINE:
                (a, a_slopes), (b, b_slopes) = left.leaves[0], right.leaves[0]
                if a_slopes.dim() != b_slopes.dim():
                    a_slopes, b_slopes = [self.basis.as_matrix(x) for x in (a_slopes, b_slopes)]
                return self.basis.affine(a + b, a_slopes + b_slopes, points)
            if not _fit(_merged(kind, left.steps, right.steps, left._places(right.leaves))):
                left, right = _smaller(left, right)
            return left._joined(kind, right.steps, right.leaves, dtype, points)

        if other.dim() == 0 and other.is_cpu and other.device != self.device:
            other = self.leaves[0][0].new_ones((), dtype=dtype) * other  # `to` would wait.
        checks.device("every tensor in the model", other, self.device, "x")
        jet = self.expand(_broadcast(self.shape, shape))
        is_row = len(jet.shape) > 0 and all([size == 1 for size in shape[:-1]])
        other = other.reshape(shape[-1:]) if is_row and len(shape) > 1 else other
        if jet.steps == AFFINE and (is_row or kind == "add"):
            return jet.to(dtype)._affinely(kind, as_dtype(other, dtype))
        # This is a copy, because the model may change or free its tensor before we evaluate.
        wanted = jet.shape[-1:] if is_row else jet.shape
        other = other if other.shape == wanted else other.expand(wanted)
        copy = other.to(dtype, copy=True, memory_format=torch.contiguous_format)
        step = ("row" if is_row else "field", 0, 0)
        return jet._joined(kind, (step,), ((copy,),), dtype, jet.points)

    def _affinely(self, kind: str, other: Tensor | float) -> Jet:
        value, slopes = self.leaves[0]
        if kind == "add":
            return self.basis.affine(value + other, slopes, self.points)
        return self.basis.affine(value * other, slopes * other, self.points)

    def _joined(
        self,
        kind: str,
        steps: Steps,
        leaves: tuple[Tensors, ...],
        dtype: torch.dtype,
        points: Points,
    ) -> Jet:
        """The sum or product of this jet's expression and another."""
        places = self._places(leaves)
        merged = _merged(kind, self.steps, steps, places)
        if not _fit(merged) and self.steps != EVALUATED:
            return self.with_planes(self.planes())._joined(kind, steps, leaves, dtype, points)
        new = [leaf for leaf, place in zip(leaves, places) if place >= len(self.leaves)]
        return Jet(self.basis, self.shape, dtype, points, own_tuples(merged), (*self.leaves, *new))

    def _places(self, leaves: tuple[Tensors, ...]) -> tuple[int, ...]:
        """The index that each of these would have among this jet's leaves, the new ones last."""
        places, count = [], len(self.leaves)
        for leaf in leaves:
            known = [i for i, own in enumerate(self.leaves) if own[0] is leaf[0]]
            places.append(known[0] if known else count)
            count += 0 if known else 1
        return tuple(places)

    def _spec(self, dtype: torch.dtype, is_reduced: bool = False) -> JetSpec:
        return JetSpec(self.basis.planes, self.steps, DTYPE_NAMES[dtype], is_reduced)

    def _tensors(self) -> Tensors:
        tensors: list[Tensor] = []
        for leaf in self.leaves:
            tensors += leaf if len(leaf) == 1 else (leaf[0], self.basis.as_matrix(leaf[1]))
        if (weights := self.basis.weights_of(self)) is not None:
            tensors.append(weights)
        # After an idle `contiguous`, torch 2.8's Dynamo would take a parameter for a subclass.
        return tuple([x if x.is_contiguous() else x.contiguous() for x in tensors])

    def _keep(self, planes: Tensor) -> None:
        if not self.is_pinned:
            self.steps, self.leaves = EVALUATED, ((planes,),)


def promoted(jet: Jet, other: Jet | Tensor) -> torch.dtype:
    """As in torch, neither integers nor a 0-d operand widen the other operand."""
    if other.dtype is jet.dtype or not other.dtype.is_floating_point:
        return jet.dtype
    if (len(jet.shape) == 0) == (len(other.shape) == 0):
        return torch.promote_types(jet.dtype, other.dtype)
    return jet.dtype if len(jet.shape) else other.dtype


def _broadcast(shape: tuple[int, ...], other: tuple[int, ...]) -> tuple[int, ...]:
    """The first test is for a bias or an equal shape, and is far quicker than torch's function."""
    if len(other) <= len(shape) and shape[len(shape) - len(other) :] == other:
        return shape
    return tuple(torch.broadcast_shapes(shape, other))


def _smaller(left: Jet, right: Jet) -> tuple[Jet, Jet]:
    """The two, with the longer expression evaluated, and on the right."""
    left, right = (left, right) if len(left.steps) < len(right.steps) else (right, left)
    return left, right.with_planes(right.planes())


def _fit(steps: Steps) -> bool:
    carried = len([kind for kind, _, _ in steps if kind in CARRIED])
    return len(steps) <= _MOST_STEPS and carried <= _MOST_CARRIED


@constant
def _merged(kind: str, left: Steps, right: Steps, places: tuple[int, ...]) -> Steps:
    """The steps of both, and then their sum or product. None stands twice."""
    indices: dict[Step, int] = {step: i for i, step in enumerate(left)}
    steps, moved = list(left), []  # type: list[Step], list[int]
    for name, a, b in right:
        step: Any = name, a, b
        if name in LEAVES:
            step = name, places[a], 0
        elif name != "number":
            step = name, moved[a], moved[b] if name in BINARY else b
        if step not in indices:
            indices[step] = len(steps)
            steps.append(step)
        moved.append(indices[step])
    return (*steps, (kind, len(left) - 1, moved[-1]))
