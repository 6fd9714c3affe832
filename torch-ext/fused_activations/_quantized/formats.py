"""How values are scaled into FP8 E4M3, and how the values and their scales are laid out."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.geometry import Dims, Layout, row_major
from .._core.portable import portable
from .._host.devices import has_float8

E4M3_MAX = 448.0

# Within these bounds, a scale's reciprocal and its product with any FP8 value are finite.
SCALE_BOUNDS = (2.0**-126, 7.5e35)

# The cache scales a row's largest magnitude to this. It is just over E4M3_MAX and rounds down to
# it, so that the restored value is slightly smaller than the original and cannot overflow.
CACHE_PEAK = 451.5

# In the cache, shorter rows share one scale, because their own would use up much of the saving.
_SHORTEST_ROW = 128


@portable
class Scales(Enum):
    PER_ROW = "per row"
    PER_GROUP = "per group"
    NUMBER = "number"  # The caller gives one scale, as a Python number.
    TENSOR = "tensor"  # The caller gives one scale, as a third tensor after gate and up.


@portable
class Scaling(NamedTuple):
    kind: Scales
    group_size: int = 0  # This is for PER_GROUP.
    number: float = 0.0  # This is for NUMBER.

    def is_static(self) -> bool:
        return self.kind is Scales.NUMBER or self.kind is Scales.TENSOR


def output_layouts(scaling: Scaling, shape: Dims) -> list[Layout]:
    """The FP8 values of a product of that shape, and their scales unless a tensor gives them."""
    values = row_major(shape, torch.float8_e4m3fn)
    if scaling.kind is Scales.TENSOR:
        return [values]
    if scaling.kind is Scales.NUMBER:
        return [values, row_major((), torch.float32)]
    if scaling.kind is Scales.PER_ROW:
        return [values, row_major((*shape[:-1], 1), torch.float32)]
    # One group's scales for all rows lie together, because matrix products want them so.
    groups = shape[-1] // scaling.group_size
    across, *along = row_major((groups, *shape[:-1]), torch.float32).strides
    return [values, Layout((*shape[:-1], groups), (*along, across), torch.float32)]


def has_row_scales(x: Tensor) -> bool:
    return x.dim() > 0 and x.shape[-1] >= _SHORTEST_ROW


def cache_layouts(x: Tensor) -> list[Layout]:
    """The FP8 copy of x and its scales, whose dtype records x's own."""
    scales = (*x.shape[:-1], 1) if has_row_scales(x) else (1,) * x.dim()
    values = torch.float8_e4m3fn if has_float8(x.device) else torch.uint8
    return [row_major(tuple(x.shape), values), row_major(scales, x.dtype)]
