"""Plain PyTorch operations, on any device.

Backward recomputes the activation. Writing over temporaries instead of allocating pays for that,
but is possible only if `eager`: when torch neither traces nor differentiates these operations.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._activations import ACTIVATIONS, Row, widened
from .._forms import BOTH, GRADIENT, OTHER, VALUE, Flags, Form
from .._recurrences import scaled
from .._spec import NO_OPTIONS, JetSpec, Options, Scaling, Spec
from .._support import has_one_backend
from . import Gradients, Inputs, Run, reduce_to, torch_fp8, torch_jets, torch_terms
from .torch_operands import gate_stages, halves, packed, up_stages

NAME = "torch"
RECOMPUTES = True


def prepare(spec: Spec, form: Form, tensors: Inputs, row: Row | None = None) -> Run:
    """`row` replaces the activation's row of the table."""
    if form.kind == OTHER:
        return partial(torch_terms.expression, spec, form)
    if form.kind == BOTH:
        gradients = prepare(spec, form._replace(kind=GRADIENT, results=form.results[:-1]), tensors)
        value = prepare(spec, form._replace(kind=VALUE), tensors[:-1])
        return lambda tensors: gradients(tensors) + value(tensors[:-1])
    if spec == Spec("sigmoid", NO_OPTIONS, "gate_last", spec.dim):  # torch fuses this one itself.
        op = torch.ops.aten.glu if form.kind == VALUE else torch.ops.aten.glu_backward
        return lambda tensors: (op.default(*reversed(tensors), spec.dim),)
    row = row or ACTIVATIONS[spec.activation]
    if form.kind == VALUE:
        return partial(_forward, spec, row, True)
    return partial(_backward, spec, row, True, form.needs())


def prepare_jet(spec: JetSpec, backward: bool, tensors: Inputs) -> Run:
    return partial(torch_jets.expression, spec, backward)


def prepare_fp8(spec: Spec, scaling: Scaling, tensors: Inputs) -> Run:
    def run(tensors: Inputs) -> Inputs:
        gate, up = map(widened, tensors[:2])
        (product,) = _forward(spec, ACTIVATIONS[spec.activation], False, (gate, up))
        return torch_fp8.output(product.float(), scaling, tensors)

    return run


def prepare_cache(restoring: bool, tensors: Inputs) -> Run:
    convert: Any = torch_fp8.dequantize if restoring else torch_fp8.quantize
    return lambda tensors: convert(*tensors)


def leaves_to_torch(spec: Spec, form: Form, device: torch.device) -> bool:
    """Whether torch's own backward is better: it keeps just the output, and recomputes nothing.

    Never where another backend could run. Checkpointing may recompute on that one, outside
    `use_backend`, and would then hand this backward the input in place of the output.
    """
    unary = form.kind == VALUE and not form.gated
    return unary and ACTIVATIONS[spec.activation].from_value and has_one_backend(device)


def expression(spec: Spec, form: Form, tensors: Inputs) -> Gradients:
    """The form's results, for torch to trace or differentiate."""
    if form.kind == VALUE:
        return _forward(spec, ACTIVATIONS[spec.activation], False, tensors)
    return torch_terms.expression(spec, form, tensors)


def traced(spec: Spec, form: Form, tensors: Inputs) -> Gradients:
    """The same with less work, for torch to trace but not to differentiate."""
    if form.kind == GRADIENT:
        return _backward(spec, ACTIVATIONS[spec.activation], False, form.needs(), tensors)
    return expression(spec, form, tensors)


def _forward(spec: Spec, row: Row, eager: bool, inputs: Inputs) -> tuple[Tensor]:
    options = spec.options
    gate, *up = halves(spec, inputs[0]) if spec.layout else inputs
    out = row.value(gate_stages(gate, options, eager)[1])
    if up:
        out = _product(out, up_stages(up[0], options, eager)[1], eager)
    return (scaled(out, options.scale),)


def _backward(spec: Spec, row: Row, eager: bool, needs: Flags, tensors: Inputs) -> Gradients:
    if not spec.layout:
        return _gradients(spec.options, row, eager, needs, tensors, (None, None))
    x, grad = tensors
    gate, up = halves(spec, x)
    gradients = partial(_gradients, spec.options, row, eager, (True, True))
    if not eager:
        return (packed(spec, *gradients((gate, up, grad), (None, None))),)
    whole = torch.empty_like(x)
    gate_target, up_target = halves(spec, whole)
    if spec.layout == "interleaved":  # torch's activations are several times slower with gaps.
        gate_target.copy_(gradients((gate.contiguous(), up, grad), (None, up_target))[0])
    else:
        gradients((gate, up, grad), (gate_target, up_target))
    return (whole,)


def _gradients(
    options: Options, row: Row, eager: bool, needs: Flags, tensors: Inputs, targets: Gradients
) -> tuple[Any, ...]:
    """Each gradient is written to its target, if it has one."""
    gate, grad = tensors[0], scaled(tensors[-1], options.scale)
    clamped_gate, x = gate_stages(gate, options, eager)
    if len(needs) == 1:  # A unary call has no options.
        operand = row.value(x) if row.from_value else x
        return (row.gradient(grad, operand, operand if row.from_value and eager else None),)

    up, (gate_target, up_target) = tensors[1], targets
    clamped_up, shifted_up = up_stages(up, options, eager)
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


def _zero_where_clamped(grad: Tensor, x: Tensor, clamped: Tensor) -> None:
    if clamped is not x:
        grad.masked_fill_(clamped != x, 0)


def _product(temporary: Tensor, other: Tensor, eager: bool) -> Tensor:
    if eager and temporary.shape == other.shape and temporary.dtype is other.dtype:
        return temporary.mul_(other)
    return temporary * other
