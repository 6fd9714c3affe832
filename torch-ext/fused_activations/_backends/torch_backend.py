"""Plain PyTorch operations, on any device.

Backward recomputes the activation. Writing over temporaries instead of allocating pays for that,
but is possible only if `eager`: when torch neither traces nor differentiates these operations.
"""

from __future__ import annotations

import math
from functools import partial, reduce
from operator import add, mul
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._activations import ACTIVATIONS, Row, widened
from .._forms import GRADIENT, OTHER, UP, VALUE, Flags, Form, Sum
from .._recurrences import scaled
from .._spec import NO_OPTIONS, JetSpec, Options, Spec
from . import Gradients, Inputs, Run, product_dtype, reduce_to, torch_jets

NAME = "torch"


def prepare(spec: Spec, form: Form, tensors: Inputs, row: Row | None = None) -> Run:
    """`row` replaces the activation's row of the table."""
    if form.kind == OTHER:
        return partial(expression, spec, form)
    if spec == Spec("sigmoid", NO_OPTIONS, "gate_last", spec.dim):  # torch fuses this one itself.
        op = torch.ops.aten.glu if form.kind == VALUE else torch.ops.aten.glu_backward
        return lambda tensors: (op.default(*reversed(tensors), spec.dim),)
    row = row or ACTIVATIONS[spec.activation]
    if form.kind == VALUE:
        return partial(_forward, spec, row, True)
    return partial(_backward, spec, row, True, form.needs())


def prepare_jet(spec: JetSpec, backward: bool, tensors: Inputs) -> Run:
    return partial(torch_jets.expression, spec, backward)


def leaves_to_torch(spec: Spec, form: Form) -> bool:
    """Whether torch's own backward is better: it keeps just the output, and recomputes nothing."""
    return form.kind == VALUE and not form.gated and ACTIVATIONS[spec.activation].from_value


def expression(spec: Spec, form: Form, tensors: Inputs) -> Gradients:
    """The form's results, for torch to trace or differentiate."""
    row = ACTIVATIONS[spec.activation]
    if form.kind == VALUE:
        return _forward(spec, row, False, tensors)
    if form.kind == GRADIENT and is_dynamo_compiling():  # Less work, but not differentiable.
        return _backward(spec, row, False, form.needs(), tensors)
    return _sums_of_terms(spec, row, form, tensors)


def _forward(spec: Spec, row: Row, eager: bool, inputs: Inputs) -> tuple[Tensor]:
    options = spec.options
    gate, *up = _halves(spec, inputs[0]) if spec.layout else inputs
    out = row.value(_gate_terms(gate, options, eager)[1])
    if up:
        out = _product(out, _up_terms(up[0], options, eager)[1], eager)
    return (scaled(out, options.scale),)


def _backward(spec: Spec, row: Row, eager: bool, needs: Flags, tensors: Inputs) -> Gradients:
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
    options: Options, row: Row, eager: bool, needs: Flags, tensors: Inputs, targets: Gradients
) -> tuple[Any, ...]:
    """Each gradient is written to its target, if it has one."""
    gate, grad = tensors[0], scaled(tensors[-1], options.scale)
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


def _sums_of_terms(spec: Spec, row: Row, form: Form, tensors: Inputs) -> Gradients:
    options = spec.options
    operands = [
        widened(operand)
        for x, width in zip(tensors, form.widths)
        for operand in (_halves(spec, x) if width == 2 else (x,))
    ]
    gate = operands[0]
    clamped_gate, x = _gate_terms(gate, options, False)
    derivatives = row.derivatives(x, max(form.top_order(), 1))
    series = {}
    for n in sorted({term.order for terms in form.sums() for term in terms}):
        derivative = derivatives[n - 1] if n else row.value(x)
        if n and clamped_gate is not gate:
            derivative = derivative * (clamped_gate == gate)
        series[n] = scaled(derivative, options.scale * math.prod([options.gate_scale] * n))
    up_slope = []
    if form.gated:
        up = operands[UP]
        clamped_up, operands[UP] = _up_terms(up, options, False)
        up_slope = [] if clamped_up is up else [clamped_up == up]
    shape = torch.broadcast_shapes(*[operand.shape for operand in operands[: 1 + form.gated]])

    def total(terms: Sum) -> Tensor:
        products = (
            reduce(mul, [operands[i] for i in factors] + up_slope * (UP not in factors), series[n])
            for n, factors in terms
        )
        return reduce(add, products) if terms else gate.new_zeros(shape)

    def joined(like: int | None, sums: tuple[Sum, ...]) -> Tensor:
        halves = [total(terms) for terms in sums]
        whole = _packed(spec, *halves) if len(halves) == 2 else halves[0]
        if like is None:
            return whole.to(product_dtype(form, tensors))
        return reduce_to(tensors[like], whole)

    return tuple([result and joined(*result) for result in form.results])


def _packed(spec: Spec, gate: Tensor, up: Tensor) -> Tensor:
    if spec.layout != "interleaved":
        return torch.cat([gate, up] if spec.layout == "gate_first" else [up, gate], spec.dim)
    shape = list(gate.shape)
    shape[spec.dim] *= 2
    return torch.stack([gate, up], spec.dim).reshape(shape)


def _halves(spec: Spec, x: Tensor) -> Inputs:
    leading = (slice(None),) * (spec.dim % x.dim())
    return tuple(x[(*leading, half)] for half in spec.halves(x.shape[spec.dim]))


def _gate_terms(gate: Tensor, options: Options, eager: bool) -> tuple[Tensor, Tensor]:
    """The gate after its clamp, and after its scale too."""
    clamped = _clamp(gate, options.gate_low, options.gate_high, eager)
    return clamped, scaled(clamped, options.gate_scale)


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


def _product(temporary: Tensor, other: Tensor, eager: bool) -> Tensor:
    if eager and temporary.shape == other.shape and temporary.dtype is other.dtype:
        return temporary.mul_(other)
    return temporary * other
