"""Rules for norms and common layers, each written in terms of simpler rules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import points
from ..jet import Jet
from .elementwise import chain, subtract, tabulated
from .structure import chunk, reduce
from .table import rule


@rule("linalg.vector_norm")
def _length(
    input: Jet, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    """The zero vector's length has no derivatives. They count as 0, as torch's first one does."""
    squares = reduce("sum", input.times(input), dim, keepdim, dtype)
    if ord != 2 or squares is NotImplemented:
        return NotImplemented

    def derivatives(z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        safe = torch.where(z == 0, 1, z)
        root, nonzero = safe.sqrt(), z != 0
        return root * nonzero, 0.5 / root * nonzero, -0.25 / (root * safe) * nonzero

    return chain(squares, derivatives)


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


@rule("layer_norm", only_in=F)
def _layer_norm(
    input: Any,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Any:
    axes = list(range(-len(normalized_shape), 0))
    if not isinstance(input, Jet) or input.shape[axes[0] :] != tuple(normalized_shape):
        return NotImplemented
    if points.lie_on(input.points, axes):
        raise points.mixing_error("layer_norm over the points")
    wide = _widened(input)
    centred = subtract(wide, reduce("mean", wide, axes, True))
    inverse = tabulated("rsqrt", reduce("mean", centred.times(centred), axes, True).plus(eps))
    return _scaled_and_shifted(centred.times(inverse), weight, bias).to(input.dtype)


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
    if not isinstance(input, Jet) or isinstance(weight, Jet) or isinstance(bias, Jet):
        return NotImplemented
    scale = (running_var + eps).rsqrt()
    shape = (-1, *[1] * (len(input.shape) - 2))
    scale = (scale if weight is None else scale * weight).view(shape)
    shift = None if bias is None else bias.view(shape)
    return _scaled_and_shifted(subtract(input, running_mean.view(shape)), scale, shift).to(
        input.dtype
    )


@rule("softmax")
def _softmax(input: Jet, dim: int | None = None, dtype: Any = None, _stacklevel: int = 0) -> Any:
    if dim is None or points.lie_on(input.points, [input.axis(dim)]):
        return NotImplemented
    wide = _widened(input.to(dtype or input.dtype))
    powers = tabulated("exp", subtract(wide, wide.value().detach().amax(dim, keepdim=True)))
    inverse = tabulated("reciprocal", reduce("sum", powers, dim, True))
    return powers.times(inverse).to(dtype or input.dtype)


@rule("dropout", only_in=F)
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
