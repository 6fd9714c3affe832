"""The conversions to and from FP8 E4M3, in plain PyTorch."""

import math

import torch
from torch import Tensor

from .._core.spec import Spec
from .._core.tensors import Tensors, widened
from .._host.devices import has_float8
from .._pointwise import forms, on_torch
from . import formats
from .formats import Scales, Scaling


def gated_fp8(spec: Spec, scaling: Scaling, tensors: Tensors) -> Tensors:
    (product,) = on_torch.expression(forms.initial(spec, 2), tuple(map(widened, tensors[:2])))
    product = product.float().contiguous()
    if scaling.kind is Scales.TENSOR:
        return (_saturate(product / tensors[-1].reshape(())),)
    if scaling.kind is Scales.NUMBER:
        return _saturate(product / scaling.number), product.new_full((), scaling.number)
    shape, strides, _ = formats.output_layouts(scaling, tuple(product.shape))[1]
    groups = product.unflatten(-1, (shape[-1], scaling.group_size or product.shape[-1]))
    peaks = groups.abs().nan_to_num(0).amax(-1) if groups.shape[-1] else groups.sum(-1)
    scales = (peaks / formats.E4M3_MAX).clamp(*formats.SCALE_BOUNDS)
    values = _saturate(groups / scales[..., None]).flatten(-2)
    return values, scales.new_empty_strided(shape, strides).copy_(scales)


def _saturate(x: Tensor) -> Tensor:
    values = _to_float8(x.clamp(-formats.E4M3_MAX, formats.E4M3_MAX))
    return values.view(torch.float8_e4m3fn) if values.dtype is torch.uint8 else values


def quantize(tensors: Tensors) -> Tensors:
    """The cache's copy of one tensor, and its scales. An inf or NaN spoils its scale."""
    (x,) = tensors
    if not x.numel():
        scale = x.new_ones(formats.cache_layouts(x)[1].shape)
    else:
        dim = -1 if formats.has_row_scales(x) else None
        peak = torch.linalg.vector_norm(x, math.inf, dim, keepdim=True)
        peak = peak.to(x.dtype)  # CUDA's autocast takes a norm to float32.
        scale = (peak / formats.CACHE_PEAK).clamp(min=torch.finfo(x.dtype).tiny)
    return _to_float8(x / scale), scale


def dequantize(tensors: Tensors) -> Tensors:
    values, scale = tensors
    numbers = _decode(values) if values.dtype is torch.uint8 else values
    return (numbers.to(scale.dtype).mul_(scale),)


def _to_float8(x: Tensor) -> Tensor:
    """x must be within range. A device that lacks the dtype gets the same bits as uint8."""
    return x.to(torch.float8_e4m3fn) if has_float8(x.device) else _encode(x)


# These two go through float16. An E4M3 number divided by 256 is a float16 with the same sign, the
# same exponent bits after a 0, and the same mantissa bits before seven 0s, subnormals included.


def _encode(x: Tensor) -> Tensor:
    bits = (x / 256).half().view(torch.int16)
    magnitude = ((bits & 0x3FFF) + 0x40) >> 7  # Adding half a step rounds to nearest.
    return (magnitude.masked_fill(x.isnan(), 0x7F) + (bits < 0) * 0x80).to(torch.uint8)


def _decode(encoded: Tensor) -> Tensor:
    magnitude = ((encoded & 0x7F).short() << 7).view(torch.float16) * 256
    return torch.where(encoded >= 0x80, -magnitude, magnitude)
