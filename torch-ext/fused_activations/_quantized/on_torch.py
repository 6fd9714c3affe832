"""kernels-src/quantize.py and narrow_floats.py in plain PyTorch. They explain the arithmetic."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.spec import Spec
from .._core.tensors import Tensors, as_rows, widened
from .._host.devices import has_float8
from .._pointwise import forms, on_torch
from . import formats
from .formats import E4M3, Element, Format


def gated_quantized(spec: Spec, format: Format, tensors: Tensors) -> Tensors:
    (product,) = on_torch.expression(forms.initial(spec, 2), tuple(map(widened, tensors[:2])))
    product, element = product.float().contiguous(), format.element
    given = tensors[2].reshape(()) if tensors[2:] else product.new_full((), format.number)
    if format.scale_dtype() is torch.float32:
        product = product.add(product * 0)  # An infinity becomes NaN.
    if format.scales == "given":
        return (_elements(product / given, element),) + (given,) * (len(tensors) == 2)

    width = product.shape[-1]
    count = width // format.group_size if format.group_size else 1
    groups = product.unflatten(-1, (count, format.group_size or width))
    sizes = groups.abs().nan_to_num(0) if format.scale_dtype() is torch.float32 else groups.abs()
    scales, factors = _scales(format, sizes.amax(-1) if width else sizes.sum(-1), given)
    values = _elements((groups * factors[..., None]).flatten(-2), element)
    if format.order == "by columns":
        scales = scales.movedim(-1, 0).contiguous().movedim(0, -1)
    scales = _swizzled(as_rows(scales)) if format.order == "swizzled" else scales
    return values, scales.view(format.scale_dtype()) if scales.dtype is torch.uint8 else scales


def _scales(format: Format, peaks: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
    """The scales, with narrow ones as bytes, and what to multiply the elements by."""
    target, lowest, highest = format.limits()
    ratios = peaks / peaks.new_full((), target)  # A GPU would multiply by a number's reciprocal.
    if format.scales == "any":
        scales = ratios.clamp(lowest, highest)
        return scales, scales.reciprocal()
    if format.scales == "e4m3":
        scales = _elements((ratios / given).clamp(lowest, highest), E4M3).view(torch.uint8)
        return scales, given.reciprocal() / _decode(scales).float()
    bits = _bits(peaks).clamp(max=0x7F800000) - _bits(peaks.new_full((1,), target))
    exponents = (((bits + 0x7FFFFF) >> 23) + 127).clamp(min=0 if format.scales == "e8m0" else 1)
    factors = _floats((254 - exponents) << 23)
    if format.scales != "e8m0":
        return _floats(exponents << 23), factors
    exponents = exponents.masked_fill(peaks.isinf(), 254).masked_fill(peaks.isnan(), 255)
    factors = factors.masked_fill(peaks.isinf(), 2.0**-127).masked_fill(peaks.isnan(), math.nan)
    return exponents.to(torch.uint8), factors


def _swizzled(scales: Tensor) -> Tensor:
    rows, groups = formats.padded(*scales.shape)
    scales = F.pad(scales, (0, groups - scales.shape[1], 0, rows - scales.shape[0]))
    return scales.reshape(rows // 128, 4, 32, groups // 4, 4).transpose(1, 3).flatten()


def _elements(x: Tensor, element: Element) -> Tensor:
    """Float32 rounded to the format, by torch's own conversion where there is one."""
    if element.per_byte() == 2:
        codes = _encode(x, element)
        return codes[..., 0::2] | (codes[..., 1::2] << 4)
    if not has_float8(x.device):
        return _encode(x, element).view(element.dtype())
    return x.clamp(-element.largest, element.largest).to(element.dtype())


def quantize(tensors: Tensors) -> Tensors:
    """The cache's copy of one tensor, and its scales. An inf or NaN spoils its scale."""
    (x,) = tensors
    if not x.numel():
        scale = x.new_ones(formats.cache_layouts(x.dtype, x.device, x.shape)[1].shape)
    else:
        dim = -1 if formats.has_row_scales(x.shape) else None
        peak = torch.linalg.vector_norm(x, math.inf, dim, keepdim=True)
        peak = peak.to(x.dtype)  # CUDA's autocast takes a norm to float32.
        scale = (peak / formats.CACHE_PEAK).clamp(min=torch.finfo(x.dtype).tiny)
    x = x / scale
    return x.to(E4M3.dtype()) if has_float8(x.device) else _encode(x.float(), E4M3), scale


def dequantize(tensors: Tensors) -> Tensors:
    values, scale = tensors
    numbers = _decode(values) if values.dtype is torch.uint8 else values
    return (numbers.to(scale.dtype).mul_(scale),)


def _encode(x: Tensor, element: Element) -> Tensor:
    dropped, sign = 23 - element.mantissa, 1 << element.sign_bit
    size = x.abs().nan_to_num(math.inf).clamp(max=element.largest)
    binade = _bits(size.clamp(min=2.0**element.lowest_exponent)) & 0x7F800000
    steps = _bits(size + _floats(binade) * 2.0**dropped) & 0xFF
    codes = steps + (binade >> dropped) - ((127 + element.lowest_exponent) << element.mantissa)
    is_negative = (_bits(x) < 0) & (codes > 0) if element.nan == sign else _bits(x) < 0
    codes = codes + is_negative * sign
    return (codes.masked_fill(x.isnan(), element.nan) if element.nan else codes).to(torch.uint8)


def _decode(codes: Tensor) -> Tensor:
    """From E4M3 to float16."""
    size = ((codes & 0x7F).short() << 7).view(torch.float16) * 256
    size = size.masked_fill(size > E4M3.largest, math.nan)
    return torch.where(codes >= 0x80, -size, size)


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.int32)


def _floats(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)
