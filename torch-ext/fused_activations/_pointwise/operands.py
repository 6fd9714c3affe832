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
    """Views of gate and up, or copies if they alternate in runs."""
    dim = spec.dim % x.dim()
    if spec.block > 1:
        before, size, after = x.shape[:dim], x.shape[dim] // 2, x.shape[dim + 1 :]
        runs = x.reshape(*before, size // spec.block, 2, spec.block, *after)
        return tuple([runs.select(dim + 1, i).reshape(*before, size, *after) for i in (0, 1)])
    return half_of(spec, x, 0), half_of(spec, x, 1)


def half_of(spec: Spec, x: Tensor, operand: int) -> Tensor:
    """A view of gate or up. If they alternate in runs, only its shape is right."""
    return x[(*[slice(None)] * (spec.dim % x.dim()), spec.halves(x.shape[spec.dim])[operand])]


def pack(spec: Spec, gate: Tensor, up: Tensor) -> Tensor:
    if spec.layout != "interleaved":
        return torch.cat([gate, up] if spec.layout == "gate_first" else [up, gate], spec.dim)
    dim = spec.dim % gate.dim()
    before, size, after = gate.shape[:dim], gate.shape[dim], gate.shape[dim + 1 :]
    runs = [x.reshape(*before, size // spec.block, spec.block, *after) for x in (gate, up)]
    return torch.stack(runs, dim + 1).reshape(*before, 2 * size, *after)


def gate_stages(gate: Tensor, options: Options, unobserved: bool) -> tuple[Tensor, Tensor]:
    """The gate after its clamp, and after both its clamp and its scale."""
    clamped = _clamp(gate, options.gate_low, options.gate_high, unobserved)
    return clamped, scaled(clamped, options.gate_scale)


def clamp_value(value: Tensor, options: Options, unobserved: bool) -> Tensor:
    return _clamp(value, options.value_low, options.value_high, unobserved)


def up_stages(up: Tensor, options: Options, unobserved: bool) -> tuple[Tensor, Tensor]:
    """Up after its clamp, and after all its options."""
    clamped = factor = _clamp(up, options.up_low, options.up_high, unobserved)
    if options.has_softcap():
        factor = (clamped / options.up_softcap).tanh() * options.up_softcap
    return clamped, factor if options.up_offset == 0.0 else factor + options.up_offset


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
