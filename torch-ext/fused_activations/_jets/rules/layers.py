"""Rules for norms and common layers, each written in terms of simpler rules."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import points
from ..jet import Jet
from ..planes import splits_by_span
from .elementwise import chain, multiply, of_power, subtract, tabulated
from .structure import chunk, reduce, reshape
from .table import rule


@rule("linalg.vector_norm")
def _length(
    input: Jet, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    """The zero vector's length has a slope of 0, as in torch, and no higher derivatives.

    Those are NaN, unless the vector stays zero around the point.
    """
    squares = reduce("sum", input.times(input), dim, keepdim, dtype)
    if ord != 2 or squares is NotImplemented:
        return NotImplemented

    def derivative(z: Tensor, root: Tensor | None, order: int) -> Tensor:
        return of_power(torch.where(z == 0, 1, z), 0.5, order) * (z != 0)

    planes = chain(squares, lambda z: derivative(z, None, 0), derivative).planes()
    changes = input.with_planes(input.planes().detach().abs())
    is_lost = (reduce("sum", changes, dim, keepdim).planes().sum(0) > 0) & (planes[0] == 0)
    parts = [
        planes[start:end].masked_fill(is_lost, torch.nan) if splits else planes[start:end]
        for (start, end), splits in splits_by_span(input.basis.planes)
    ]
    length = squares.with_planes(torch.cat(parts))
    length.square = squares
    return length


@rule("norm")
def _norm(
    input: Jet, p: Any = "fro", dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    return _length(input, 2 if p in ("fro", None) else p, dim, keepdim, dtype)


@rule("linalg.norm")
def _linalg_norm(
    input: Jet, ord: Any = None, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    if ord is not None and not isinstance(dim, int):
        return NotImplemented  # This may be the norm of a matrix.
    return _length(input, 2 if ord is None else ord, dim, keepdim, dtype)


def _widened(input: Jet) -> Jet:
    return input if input.dtype is torch.float64 else input.to(torch.float32)


def _scaled_and_shifted(jet: Jet, weight: Any, bias: Any) -> Jet:
    jet = jet if weight is None else jet.times(weight)
    return jet if bias is None else jet.plus(bias)


def _standardised(name: str, input: Jet, axes: list[int], eps: float, centres: bool = True) -> Jet:
    """torch's own norms have wrong third derivatives, so none is left to the generic path."""
    if points.lie_on(input.points, axes):
        raise points.mixing_error(f"{name} over the points")
    jet = _widened(input)
    jet = subtract(jet, reduce("mean", jet, axes, True)) if centres else jet
    return jet.times(tabulated("rsqrt", reduce("mean", jet.times(jet), axes, True).plus(eps)))


def _last_axes(input: Any, shape: Sequence[int]) -> list[int] | None:
    fits = isinstance(input, Jet) and input.shape[-len(shape) :] == tuple(shape)
    return list(range(-len(shape), 0)) if fits else None


def _by_channel(input: Jet, *factors: Any) -> list[Any]:
    shape = (-1, *[1] * (len(input.shape) - 2))
    return [
        reshape("view", x, shape) if isinstance(x, Jet) else None if x is None else x.view(shape)
        for x in factors
    ]


@rule("layer_norm")
def _layer_norm(
    input: Any,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    if (axes := _last_axes(input, normalized_shape)) is None:
        return NotImplemented
    standard = _standardised("layer_norm", input, axes, eps)
    return _scaled_and_shifted(standard, weight, bias).to(input.dtype)


@rule("rms_norm")
def _rms_norm(
    input: Any, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None
) -> Any:
    if (axes := _last_axes(input, normalized_shape)) is None:
        return NotImplemented
    eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps if eps is None else eps
    standard = _standardised("rms_norm", input, axes, eps, centres=False)
    return _scaled_and_shifted(standard, weight, None).to(input.dtype)


@rule("group_norm")
def _group_norm(
    input: Any,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:
    if not isinstance(input, Jet) or len(input.shape) < 2 or input.shape[1] % num_groups:
        return NotImplemented
    groups = reshape(
        "view", input, input.shape[0], num_groups, math.prod(input.shape[1:]) // num_groups
    )
    if groups is NotImplemented:
        return NotImplemented
    standard = reshape("view", _standardised("group_norm", groups, [-1], eps), input.shape)
    return _scaled_and_shifted(standard, *_by_channel(input, weight, bias)).to(input.dtype)


@rule("instance_norm", only_in=F)
def _instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if not use_input_stats:
        return _batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    if not isinstance(input, Jet) or math.prod(input.shape[2:]) < 2:
        return NotImplemented
    standard = _standardised("instance_norm", input, list(range(2 - len(input.shape), 0)), eps)
    if running_mean is not None or running_var is not None:  # This call updates them.
        F.instance_norm(input.value().detach(), running_mean, running_var, momentum=momentum)
    return _scaled_and_shifted(standard, *_by_channel(input, weight, bias)).to(input.dtype)


@rule("batch_norm", only_in=F)
def _batch_norm(
    input: Any,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if training:
        raise points.mixing_error("batch_norm with the batch's statistics (BatchNorm in training)")
    if not isinstance(input, Jet):
        return NotImplemented
    scale = (running_var + eps).rsqrt()
    scale = scale if weight is None else multiply(scale, weight)
    mean, scale, shift = _by_channel(input, running_mean, scale, bias)
    return _scaled_and_shifted(subtract(input, mean), scale, shift).to(input.dtype)


@rule("softmax")
def _softmax(input: Jet, dim: int | None = None, dtype: Any = None, _stacklevel: int = 0) -> Any:
    if dim is None or points.lie_on(input.points, [input.axis(dim)]):
        return NotImplemented
    wide = _widened(input.to(dtype or input.dtype))
    powers = tabulated("exp", subtract(wide, wide.value().detach().amax(dim, keepdim=True)))
    inverse = tabulated("reciprocal", reduce("sum", powers, dim, True))
    return powers.times(inverse).to(dtype or input.dtype)


@rule("dropout", view=True, only_in=F)
def _dropout(input: Jet, p: float = 0.5, training: bool = True) -> Jet:
    if not training or p == 0:
        return input
    return input.times(
        F.dropout(torch.ones(input.shape, dtype=input.dtype, device=input.device), p)
    )


@rule("glu")
def _glu(input: Jet, dim: int = -1) -> Any:
    halves = NotImplemented if input.shape[dim] % 2 else chunk(input, 2, dim)
    return halves if halves is NotImplemented else halves[0].times(halves[1].apply("sigmoid"))
