"""Draws the masks of LoRA's dropout, which the GEMMs in low_rank.py apply."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling


def draw_mask(
    tokens: int, width: int, p: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """The very mask that dropout would draw for a dense input of that size and dtype."""
    x = torch.empty(tokens, width, dtype=dtype, device=device)
    return torch.native_dropout(x, p, True)[1] if tokens else x.bool()


def draw_packed_mask(
    tile: int, tokens: int, width: int, p: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """A mask with eight columns to a byte. Beyond `tile` tokens it is drawn in tiles."""
    if not is_dynamo_compiling() and tokens > tile:
        counts = [min(tile, tokens - start) for start in range(0, tokens, tile)]
        return torch.cat([draw_packed_mask(tile, n, width, p, dtype, device) for n in counts])
    mask = draw_mask(tokens, width, p, dtype, device)
    bits = F.pad(mask.to(torch.uint8), (0, -width % 8)).unflatten(1, (-1, 8))
    return (bits << _places(mask)).sum(2, dtype=torch.uint8)


def unpacked(mask: Tensor, width: int) -> Tensor:
    return (mask.unsqueeze(2) >> _places(mask) & 1).flatten(1)[:, :width].bool().contiguous()


def _places(mask: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=mask.device)
