"""Plain PyTorch operations, on any device.

Backward recomputes the activation. Writing over temporaries instead of allocating pays for that,
but is possible only if `eager`: when torch neither traces nor differentiates these operations.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._activations import ACTIVATIONS, Row
from .._spec import NO_OPTIONS, Options, Spec
from . import Gradients, Inputs, Needs, Run, reduce_to

NAME = "torch"


def prepare(spec: Spec, tensors: Inputs, needs: Needs | None, row: Row | None = None) -> Run:
    """`row` replaces the activation's row of the table."""
    if spec == Spec("sigmoid", NO_OPTIONS, "gate_last", spec.dim):  # torch fuses this one itself.
        op = torch.ops.aten.glu if needs is None else torch.ops.aten.glu_backward
        return lambda tensors: (op.default(*reversed(tensors), spec.dim),)
    row = row or ACTIVATIONS[spec.activation]
    if needs is None:
        return partial(_forward, spec, row, True)
    return partial(_backward, spec, row, True, needs)


def leaves_to_torch(spec: Spec, inputs: Inputs) -> bool:
    """Whether torch's own backward is better: it keeps just the output, and recomputes nothing."""
    return len(inputs) == 1 and not spec.layout and ACTIVATIONS[spec.activation].from_value


def expression(spec: Spec, inputs: Inputs) -> tuple[Tensor]:
    """The forward pass, for torch to trace or differentiate."""
    return _forward(spec, ACTIVATIONS[spec.activation], False, inputs)


def gradient_expression(spec: Spec, needs: Needs, tensors: Inputs) -> Gradients:
    """The backward pass, for torch to trace."""
    return _backward(spec, ACTIVATIONS[spec.activation], False, needs, tensors)


def _forward(spec: Spec, row: Row, eager: bool, inputs: Inputs) -> tuple[Tensor]:
    options = spec.options
    gate, *up = _halves(spec, inputs[0]) if spec.layout else inputs
    out = row.value(_gate_terms(gate, options, eager)[1])
    if up:
        out = _product(out, _up_terms(up[0], options, eager)[1], eager)
    return (_scaled(out, options.scale),)


def _backward(spec: Spec, row: Row, eager: bool, needs: Needs, tensors: Inputs) -> Gradients:
    if not spec.layout:
        return _gradients(spec.options, row, eager, needs, tensors, (None, None))
    x, grad = tensors
    packed = torch.empty_like(x)
    (gate, up), (gate_target, up_target) = _halves(spec, x), _halves(spec, packed)
    gradients = partial(_gradients, spec.options, row, eager, (True, True))
    if spec.layout == "interleaved":  # torch's activations are several times slower with gaps.
        gate_target.copy_(gradients((gate.contiguous(), up, grad), (None, up_target))[0])
    else:
        gradients((gate, up, grad), (gate_target, up_target))
    return (packed,)


def _gradients(
    options: Options, row: Row, eager: bool, needs: Needs, tensors: Inputs, targets: Gradients
) -> tuple[Any, ...]:
    """Each gradient is written to its target, if it has one."""
    gate, grad = tensors[0], _scaled(tensors[-1], options.scale)
    clamped_gate, x = _gate_terms(gate, options, eager)
    if len(needs) == 1:  # A unary call has no options.
        operand = row.value(x) if row.from_value else x
        return (row.gradient(grad, operand, operand if row.from_value and eager else None),)

    up, (gate_target, up_target) = tensors[1], targets
    clamped_up, shifted_up = _up_terms(up, options, eager)
    value = row.value(x) if needs[1] or row.from_value else x
    gate_grad = up_grad = None
    if needs[0]:
        weight = reduce_to(gate, grad * shifted_up)
        if gate_target is None and eager:
            gate_target = weight
        gate_grad = row.gradient(weight, value if row.from_value else x, gate_target)
        if options.gate_scale != 1.0:
            gate_grad.mul_(options.gate_scale)
        _zero_where_clamped(gate_grad, gate, clamped_gate)
    if needs[1]:
        if up_target is None:
            up_grad = reduce_to(up, _product(value, grad, eager))
        else:
            up_grad = torch.mul(value, grad, out=up_target)
        _zero_where_clamped(up_grad, up, clamped_up)
    return gate_grad, up_grad


def _halves(spec: Spec, x: Tensor) -> Inputs:
    leading = (slice(None),) * (spec.dim % x.dim())
    return tuple(x[(*leading, half)] for half in spec.halves(x.shape[spec.dim]))


def _gate_terms(gate: Tensor, options: Options, eager: bool) -> tuple[Tensor, Tensor]:
    """The gate after its clamp, and after its scale too."""
    clamped = _clamp(gate, options.gate_low, options.gate_high, eager)
    return clamped, _scaled(clamped, options.gate_scale)


def _up_terms(up: Tensor, options: Options, eager: bool) -> tuple[Tensor, Tensor]:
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


def _zero_where_clamped(grad: Tensor, x: Tensor, clamped: Tensor) -> None:
    if clamped is not x:
        grad.masked_fill_(clamped != x, 0)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1.0 else x * factor


def _product(temporary: Tensor, other: Tensor, eager: bool) -> Tensor:
    if eager and temporary.shape == other.shape and temporary.dtype is other.dtype:
        return temporary.mul_(other)
    return temporary * other
