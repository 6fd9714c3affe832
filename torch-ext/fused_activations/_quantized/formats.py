"""How values are scaled into FP8 or FP4, and how the values and their scales are laid out."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from .._core.geometry import Dims, Layout, row_major
from .._core.portable import portable
from .._host.devices import has_float8


@portable
class Element(NamedTuple):
    """A narrow float. kernels-src/narrow_floats.py takes these numbers in this order."""

    mantissa: int
    lowest_exponent: int
    largest: float
    sign_bit: int
    nan: int  # Its code, or 0 if there is none.

    def dtype(self) -> torch.dtype:
        return {0x7F: torch.float8_e4m3fn, 0x80: torch.float8_e4m3fnuz, 0: torch.uint8}[self.nan]

    def per_byte(self) -> int:
        return 8 // (self.sign_bit + 1)


E4M3 = Element(3, -6, 448.0, 7, 0x7F)
E4M3_FNUZ = Element(3, -7, 240.0, 7, 0x80)
E2M1 = Element(1, 0, 6.0, 3, 0)


@portable
class Format(NamedTuple):
    """A group's scale is its largest magnitude ÷ the largest element, rounded as `scales` says:

        "any"           to the scale's dtype
        "power of two"  up, and stored as float32
        "e8m0"          up to a power of two, and stored as its exponent
        "e4m3"          to the nearest, after a division by the caller's scale

    With "given" there are no groups, and the caller's scale is the only one. That scale is a third
    tensor after gate and up, or else `number`.

    The `order` of the scales in memory is "by rows", "by columns" or "swizzled".
    """

    element: Element = E4M3
    scales: str = "any"
    group_size: int = 0  # 0 stands for the whole row.
    order: str = "by rows"
    number: float = 1.0

    def scale_dtype(self) -> torch.dtype:
        narrow = {"e8m0": torch.float8_e8m0fnu, "e4m3": torch.float8_e4m3fn}
        return narrow.get(self.scales, torch.float32)

    def limits(self) -> tuple[float, float, float]:
        """The magnitude to which a group's largest is scaled, and the bounds of a scale."""
        if self.scales == "e4m3":
            return self.element.largest, 2.0**E4M3.lowest_exponent, E4M3.largest
        return self.element.largest, SCALE_BOUNDS[0], SCALE_BOUNDS[1] * (448 / self.element.largest)


# Matrix products want the float32 scales of one group to lie together for all rows.
FORMATS = {
    "mxfp8": Format(E4M3, "e8m0", 32),
    "mxfp4": Format(E2M1, "e8m0", 32),
    "nvfp4": Format(E2M1, "e4m3", 16),
    "fp8_ue8m0": Format(E4M3, "power of two", 128, "by columns"),
    "fp8_fnuz": Format(E4M3_FNUZ),
}

# Within these bounds, a scale's reciprocal and its product with any E4M3 value are finite.
SCALE_BOUNDS = (2.0**-126, 7.5e35)

SWIZZLED_TILE = (128, 4)

# The cache scales a row's largest magnitude to this. It is just over E4M3's largest and rounds down
# to it, so that the restored value is slightly smaller than the original and cannot overflow.
CACHE_PEAK = 451.5

# In the cache, shorter rows share one scale, because their own would use up much of the saving.
_SHORTEST_ROW = 128


def output_layouts(format: Format, shape: Dims, has_scale_tensor: bool) -> list[Layout]:
    """The elements of a product of that shape, and their scales unless a tensor gives them."""
    element, dtype = format.element, format.scale_dtype()
    if format.scales == "given":
        return [row_major(shape, element.dtype())] + [row_major((), dtype)] * (not has_scale_tensor)
    *leading, width = shape
    values = row_major((*leading, width // element.per_byte()), element.dtype())
    groups = width // format.group_size if format.group_size else 1
    if format.order == "swizzled":
        return [values, row_major((math.prod(padded(math.prod(leading), groups)),), dtype)]
    if format.order == "by rows":
        return [values, row_major((*leading, groups), dtype)]
    across, *along = row_major((groups, *leading), dtype).strides
    return [values, Layout((*leading, groups), (*along, across), dtype)]


def padded(rows: int, groups: int) -> Dims:
    """The shape of a matrix of scales, in whole swizzled tiles."""
    return tuple([(n + tile - 1) // tile * tile for n, tile in zip((rows, groups), SWIZZLED_TILE)])


def has_row_scales(shape: Dims) -> bool:
    return len(shape) > 0 and shape[-1] >= _SHORTEST_ROW


def cache_layouts(dtype: torch.dtype, device: torch.device, shape: Dims) -> list[Layout]:
    """The FP8 copy of such a tensor and its scales, whose dtype records the tensor's own."""
    scales = (*shape[:-1], 1) if has_row_scales(shape) else (1,) * len(shape)
    values = torch.float8_e4m3fn if has_float8(device) else torch.uint8
    return [row_major(shape, values), row_major(scales, dtype)]
