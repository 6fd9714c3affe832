"""Gate and up in plain PyTorch: where a packed tensor holds them, and what options do to them.

`unobserved` says that torch neither traces nor differentiates these operations.
"""

import math

import torch
from torch import Tensor

from .._core.recurrences import scaled
from .._core.spec import Options, Spec
from .._core.tensors import Tensors


def unpack(spec: Spec, x: Tensor) -> Tensors:
    """Views of gate and up."""
    leading = (slice(None),) * (spec.dim % x.dim())
    return tuple(x[(*leading, half)] for half in spec.halves(x.shape[spec.dim]))


def pack(spec: Spec, gate: Tensor, up: Tensor) -> Tensor:
    if spec.layout != "interleaved":
        return torch.cat([gate, up] if spec.layout == "gate_first" else [up, gate], spec.dim)
    shape = list(gate.shape)
    shape[spec.dim] *= 2
    return torch.stack([gate, up], spec.dim).reshape(shape)


def gate_stages(gate: Tensor, options: Options, unobserved: bool) -> tuple[Tensor, Tensor]:
    """The gate after its clamp, and after both its clamp and its scale."""
    clamped = _clamp(gate, options.gate_low, options.gate_high, unobserved)
    return clamped, scaled(clamped, options.gate_scale)


def up_stages(up: Tensor, options: Options, unobserved: bool) -> tuple[Tensor, Tensor]:
    """Up after its clamp, and after both its clamp and its offset."""
    clamped = _clamp(up, options.up_low, options.up_high, unobserved)
    return clamped, clamped if options.up_offset == 0.0 else clamped + options.up_offset


def _clamp(x: Tensor, low: float, high: float, unobserved: bool) -> Tensor:
    if low == -math.inf and high == math.inf:
        return x
    largest = torch.finfo(x.dtype).max  # torch refuses a finite bound that the dtype cannot hold.
    low, high = (bound if abs(bound) <= largest else bound * math.inf for bound in (low, high))
    if unobserved:
        return x.clamp(low, high)
    # The gradient must pass at a bound, which torch's own rule for `clamp` does not promise.
    clamped = x.detach().clamp(low, high)
    return torch.where(clamped == x, x, clamped)
