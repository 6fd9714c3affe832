"""FP8 E4M3 in plain PyTorch: `gated_fp8`'s output, and the cache of inputs for backward."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._spec import Scaling
from .._support import has_float8
from . import Inputs
from .geometry import Layout, broadcast_shape, row_major_strides

LARGEST = 448.0  # Of E4M3.
# A scale's reciprocal, and its product with any FP8 value, are finite in float32.
SCALES = (2.0**-126, 7.5e35)

# Just over E4M3's largest value, 448, so that a row's peak still rounds to that, and comes back
# slightly smaller than it was: never beyond its own dtype's range.
CACHE_PEAK = 451.5

# Shorter rows share one scale, because their own would cost a noticeable part of the saving.
_SHORTEST_ROW = 128


def output_layouts(scaling: Scaling, tensors: Inputs) -> list[Layout]:
    """The shape, strides and dtype of the FP8 values, and of the scales unless they are given.

    Each group's scales for all rows lie together, as matrix products want them.
    """
    shape = broadcast_shape(tensors[:2])
    values = (shape, row_major_strides(shape), torch.float8_e4m3fn)
    if len(tensors) == 3:
        return [values]
    if scaling.static is not None:
        return [values, ((), (), torch.float32)]
    groups = shape[-1] // scaling.group if scaling.group else 1
    across, *along = row_major_strides((groups, *shape[:-1]))
    return [
        values,
        ((*shape[:-1], groups), (*along, across if scaling.group else 1), torch.float32),
    ]


def output(product: Tensor, scaling: Scaling, tensors: Inputs) -> Inputs:
    product = product.contiguous()
    if len(tensors) == 3:
        return (_rounded(product / tensors[2].reshape(())),)
    if scaling.static is not None:
        return _rounded(product / scaling.static), product.new_full((), scaling.static)
    shape, strides, _ = output_layouts(scaling, tensors)[1]
    groups = product.unflatten(-1, (shape[-1], scaling.group or product.shape[-1]))
    peaks = groups.abs().nan_to_num(0).amax(-1) if groups.shape[-1] else groups.sum(-1)
    scales = (peaks / LARGEST).clamp(*SCALES)
    values = _rounded(groups / scales[..., None]).flatten(-2)
    return values, scales.new_empty_strided(shape, strides).copy_(scales)


def _rounded(x: Tensor) -> Tensor:
    values = _to_float8(x.clamp(-LARGEST, LARGEST))
    return values.view(torch.float8_e4m3fn) if values.dtype is torch.uint8 else values


def has_row_scales(x: Tensor) -> bool:
    return x.dim() > 0 and x.shape[-1] >= _SHORTEST_ROW


def cache_layouts(x: Tensor) -> list[Layout]:
    """Of the FP8 values, and of their scales, which have x's dtype."""
    scales = (*x.shape[:-1], 1) if has_row_scales(x) else (1,) * x.dim()
    values = torch.float8_e4m3fn if has_float8(x.device) else torch.uint8
    pairs = (tuple(x.shape), values), (scales, x.dtype)
    return [(shape, row_major_strides(shape), dtype) for shape, dtype in pairs]


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """For the cache. An inf or NaN spoils its scale."""
    if not x.numel():
        scale = x.new_ones(cache_layouts(x)[1][0])
    else:
        peak = torch.linalg.vector_norm(
            x, math.inf, -1 if has_row_scales(x) else None, keepdim=True
        )
        peak = peak.to(x.dtype)  # CUDA's autocast takes a norm to float32.
        scale = peak.div_(CACHE_PEAK).clamp_(min=torch.finfo(x.dtype).tiny)
    return _to_float8(x / scale), scale


def dequantize(values: Tensor, scale: Tensor) -> tuple[Tensor]:
    numbers = _decode(values) if values.dtype is torch.uint8 else values
    return (numbers.to(scale.dtype).mul_(scale),)


def _to_float8(x: Tensor) -> Tensor:
    """Or to the same bits as uint8, on a device where torch cannot. x must be in range."""
    return x.to(torch.float8_e4m3fn) if has_float8(x.device) else _encode(x)


# For devices without the dtype. An E4M3 number divided by 256 is a float16 with the same sign, the
# same exponent bits after a 0, and the same mantissa bits before seven 0s, subnormals included.


def _encode(x: Tensor) -> Tensor:
    bits = (x / 256).half().view(torch.int16)
    magnitude = ((bits & 0x3FFF) + 0x40) >> 7  # Rounds to nearest.
    return (magnitude.masked_fill(x.isnan(), 0x7F) + (bits < 0) * 0x80).to(torch.uint8)


def _decode(encoded: Tensor) -> Tensor:
    magnitude = ((encoded & 0x7F).short() << 7).view(torch.float16) * 256
    return torch.where(encoded >= 0x80, -magnitude, magnitude)
