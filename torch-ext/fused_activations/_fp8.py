"""Keeps a tensor as FP8 E4M3 with a scale for each row, in plain PyTorch operations."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ._support import has_float8

# Just over E4M3's largest value, 448, so that a row's peak still rounds to that, and comes back
# slightly smaller than it was: never beyond its own dtype's range.
_PEAK = 451.5

# Shorter rows share one scale, because their own would cost a noticeable part of the saving.
_SHORTEST_ROW = 128


def keep(tensors: Sequence[Tensor]) -> list[Tensor]:
    """What to save for backward in place of these."""
    return [part for x in tensors for part in quantize(x)]


def restore(kept: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Call it in backward."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "create_graph=True needs the exact input, but cache_quantized_input=True kept "
            "only an FP8 copy: turn the cache off to take higher derivatives"
        )
    return tuple(map(dequantize, kept[::2], kept[1::2]))


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """The FP8 values and their scales, which have x's dtype. An inf or NaN spoils its scale."""
    if not x.numel():
        scale = x.new_ones(())
    else:
        dim = -1 if x.dim() and x.shape[-1] >= _SHORTEST_ROW else None
        peak = torch.linalg.vector_norm(x, math.inf, dim, keepdim=True)
        peak = peak.to(x.dtype)  # CUDA's autocast takes a norm to float32.
        scale = peak.div_(_PEAK).clamp_(min=torch.finfo(x.dtype).tiny)
    scaled = x / scale
    return scaled.to(torch.float8_e4m3fn) if has_float8(x.device) else _encode(scaled), scale


def dequantize(values: Tensor, scale: Tensor) -> Tensor:
    numbers = _decode(values) if values.dtype is torch.uint8 else values
    return numbers.to(scale.dtype).mul_(scale)


# For devices without the dtype. An E4M3 number divided by 256 is a float16 with the same sign, the
# same exponent bits after a 0, and the same mantissa bits before seven 0s, subnormals included.


def _encode(x: Tensor) -> Tensor:
    bits = (x / 256).half().view(torch.int16)
    magnitude = ((bits & 0x3FFF) + 0x40) >> 7  # Rounds to nearest.
    return (magnitude + (bits < 0) * 0x80).to(torch.uint8)


def _decode(encoded: Tensor) -> Tensor:
    magnitude = ((encoded & 0x7F).short() << 7).view(torch.float16) * 256
    return torch.where(encoded >= 0x80, -magnitude, magnitude)
