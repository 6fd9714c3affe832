"""How products of slopes enter the planes of second derivatives, in plain PyTorch.

Slopes have a first dimension of coordinates. `weights` is as in a `Basis`: one tensor or none.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.tensors import Tensors, as_dtype
from .spec import Planes


def paired(planes: Planes, weights: Tensors, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Two stacks of slopes. The products of their members, once `collapsed`, are second planes."""
    if planes.second == "sum":
        return left[: planes.summed], right[: planes.summed]
    if planes.second != "hessian":
        return weighted(weights[0], left), right
    count = planes.coordinates
    rows = [left[d : d + 1].expand(count - d, *left.shape[1:]) for d in range(count)]
    return torch.cat(rows), torch.cat([right[d:] for d in range(count)])


def collapsed(planes: Planes, products: Tensor) -> Tensor:
    return products if planes.second == "hessian" else products.sum(0, keepdim=True)


def curvature(planes: Planes, weights: Tensors, left: Tensor, right: Tensor) -> Tensor:
    """What the elementwise product of two slopes adds to the second planes."""
    left, right = paired(planes, weights, left, right)
    return collapsed(planes, left * right)


def weighted(weights: Tensor, slopes: Tensor) -> Tensor:
    weights = as_dtype(weights, slopes.dtype)
    weights = weights.reshape(*weights.shape, *[1] * (slopes.dim() - 1))
    if weights.dim() == slopes.dim():
        return weights * slopes
    total = weights[:, 0] * slopes[0]  # A matrix product might round to TF32.
    for d in range(1, len(slopes)):
        total = total.addcmul(weights[:, d], slopes[d])
    return total


def unfolded(coordinates: int, triangle: Tensor) -> Tensor:
    """The planes of a Hessian as a symmetric [D, D, ...]."""
    index = torch.arange(coordinates, device=triangle.device)
    row, column = torch.minimum(index[:, None], index), torch.maximum(index[:, None], index)
    plane = row * (2 * coordinates - 1 - row) // 2 + column
    return triangle.index_select(0, plane.flatten()).unflatten(0, (coordinates, coordinates))
