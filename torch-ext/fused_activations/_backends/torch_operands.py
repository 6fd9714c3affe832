"""Gate and up in plain PyTorch: where a packed tensor holds them, and what the options do to them.

`eager` is true if torch neither traces nor differentiates these operations.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._recurrences import scaled
from .._spec import Options, Spec
from . import Inputs


def halves(spec: Spec, x: Tensor) -> Inputs:
    leading = (slice(None),) * (spec.dim % x.dim())
    return tuple(x[(*leading, half)] for half in spec.halves(x.shape[spec.dim]))


def packed(spec: Spec, gate: Tensor, up: Tensor) -> Tensor:
    if spec.layout != "interleaved":
        return torch.cat([gate, up] if spec.layout == "gate_first" else [up, gate], spec.dim)
    shape = list(gate.shape)
    shape[spec.dim] *= 2
    return torch.stack([gate, up], spec.dim).reshape(shape)


def gate_stages(gate: Tensor, options: Options, eager: bool) -> tuple[Tensor, Tensor]:
    """The gate after its clamp, and after its scale too."""
    clamped = _clamp(gate, options.gate_low, options.gate_high, eager)
    return clamped, scaled(clamped, options.gate_scale)


def up_stages(up: Tensor, options: Options, eager: bool) -> tuple[Tensor, Tensor]:
    """`up` after its clamp, and after its offset too."""
    clamped = _clamp(up, options.up_low, options.up_high, eager)
    return clamped, clamped if options.up_offset == 0.0 else clamped + options.up_offset


def _clamp(x: Tensor, low: float, high: float, eager: bool) -> Tensor:
    if low == -math.inf and high == math.inf:
        return x
    top = torch.finfo(x.dtype).max  # torch refuses a finite bound that the dtype cannot hold.
    low, high = (bound if abs(bound) <= top else bound * math.inf for bound in (low, high))
    if eager:
        return x.clamp(low, high)
    # The gradient must pass at a bound, which torch's own rule for `clamp` does not promise.
    clamped = x.detach().clamp(low, high)
    return torch.where(clamped == x, x, clamped)
