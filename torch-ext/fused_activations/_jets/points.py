"""Keeps track of which point each element of a jet belongs to.

An element's derivatives are by the coordinates of its own point. So if an operation let one point's
elements reach another's, the result would be wrong, and has to be refused.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# There is an (axis, inner, count) for each leading dimension of x whose size, `count`, is over 1.
# An element at position p on that axis has the index p // inner % count in that dimension. Axes are
# negative, so that broadcasting leaves them as they are. A constant has no entries.
Points = tuple[tuple[int, int, int], ...]


def of_input(shape: Sequence[int]) -> Points:
    return tuple([(i - len(shape), 1, size) for i, size in enumerate(shape[:-1]) if size > 1])


def indices(shape: Sequence[int], place: tuple[int, int, int], device: torch.device) -> Tensor:
    """The index of each element's point in one dimension of x. It broadcasts to the shape."""
    axis, inner, count = place
    index = torch.arange(shape[axis], device=device) // inner % count
    return index.view(shape[axis], *[1] * (-axis - 1))


class MixingError(ValueError):
    pass


def mixing_error(name: str) -> MixingError:
    return MixingError(
        f"{name} mixes different points, so it has no derivative by one point's coordinates. "
        "partials, laplacian and hessian need a model that treats each point on its own"
    )


def common(name: str, several: Sequence[Points]) -> Points:
    """The points of a result whose operands line up, as they do in an elementwise operation."""
    known = [points for points in several if points]
    if any([points != known[0] for points in known[1:]]):
        raise mixing_error(name)
    return known[0] if known else ()


def lie_on(points: Points, axes: Sequence[int]) -> bool:
    return any([axis in axes for axis, _, _ in points])


def moved(points: Points, new_axes: dict[int, int]) -> Points:
    return tuple([(new_axes[axis], inner, count) for axis, inner, count in points])


def without(points: Points, axes: Sequence[int]) -> Points:
    """After dropping axes on which no points lie."""
    return tuple([(a + sum([b > a for b in axes]), inner, count) for a, inner, count in points])


def reshaped(points: Points, old: Sequence[int], new: Sequence[int]) -> Points | None:
    """None if the new shape spreads a dimension of x over several axes."""
    if math.prod(new) == 0:
        return ()
    result = []
    for axis, inner, count in points:
        stride = inner * _stride(old, axis)
        for candidate in range(-len(new), 0):
            step = _stride(new, candidate)
            if stride % step == 0 and (step * new[candidate]) % (stride * count) == 0:
                result.append((candidate, stride // step, count))
                break
        else:
            return None
    return tuple(result)


def _stride(shape: Sequence[int], axis: int) -> int:
    return math.prod(shape[len(shape) + axis + 1 :])
