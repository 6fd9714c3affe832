"""The torch backend: plain PyTorch operations, on any device.

Backward recomputes the activation instead of saving it. To win that time back, these functions
write over their own temporaries. They may do so only if they are `unobserved`, which means that
torch neither traces nor differentiates them.
"""

from __future__ import annotations

from functools import partial
from typing import Callable, Optional

import torch
from torch import Tensor

from .._core.activations import ACTIVATIONS, ActivationDef
from .._core.recurrences import scaled
from .._core.spec import NO_OPTIONS, Spec
from .._core.tensors import Run, Tensors, as_dtype, reduce_to, widened
from .._host.torch_state import may_be_watched
from . import terms
from .forms import GATE, ROW_SCALE, UP, Form, Kind
from .operands import clamp_value, gate_stages, pack, unpack, up_stages

Targets = tuple[Optional[Tensor], Optional[Tensor]]


def prepare(form: Form, tensors: Tensors, activation: ActivationDef | None = None) -> Run:
    """A given `activation` is used in place of the table's."""
    spec = form.spec
    if form.kind is Kind.GENERAL:
        return partial(terms.evaluate, form)
    if form.kind is not Kind.VALUE and form.results[0].overwrites:
        return in_pieces(prepare, form, tensors)
    if form.kind is Kind.GRADIENTS_AND_VALUE:
        return in_two_steps(prepare, form, tensors)
    if spec == Spec("sigmoid", NO_OPTIONS, "gate_last", spec.dim) and not form.row_scaled:
        # torch fuses this one itself.
        op = torch.ops.aten.glu if form.kind is Kind.VALUE else torch.ops.aten.glu_backward
        return lambda tensors: (op.default(*reversed(tensors), spec.dim),)
    activation = activation or spec.formulas()
    if form.kind is Kind.VALUE:
        if form.operand_counts == (1, 1) and spec.options == NO_OPTIONS and not spec.in_float32:
            value = activation.value  # For one token, each step counts.
            return lambda inputs: (_product(value(inputs[0]), inputs[1], not may_be_watched()),)
        return partial(_forward, spec, activation, True)
    return partial(_backward, form, activation, True)


def in_pieces(prepare: Callable[[Form, Tensors], Run], form: Form, tensors: Tensors) -> Run:
    """Write each result over its dense tensor, a few rows at a time so that temporaries are small.

    A piece must be large enough to hide the cost of calling torch. Below that, nothing is written.
    """
    results = tuple([result._replace(overwrites=False) for result in form.results])
    run = prepare(form._replace(results=results), tensors)
    if not all(x.is_contiguous() for x in tensors):
        return run
    targets, shift = [result.like or 0 for result in results], 15 if tensors[0].is_cpu else 22

    def run_in_pieces(tensors: Tensors) -> Tensors:
        pieces = min(8, tensors[-1].numel() >> shift)
        if pieces < 2:
            return run(tensors)
        for piece in zip(*[x.view(-1, x.shape[-1]).chunk(pieces) for x in tensors]):
            for target, values in zip(targets, run(piece)):
                piece[target].copy_(values)
        return tuple([tensors[target] for target in targets])

    return run_in_pieces


def in_two_steps(prepare: Callable[[Form, Tensors], Run], form: Form, tensors: Tensors) -> Run:
    """Compute the gradients and then the value, for a backend that cannot do both at once."""
    gradients = prepare(
        form._replace(kind=Kind.GRADIENTS, results=form.gradient_results()), tensors
    )
    inputs = form.operand_counts[:-1]
    value = prepare(form._replace(kind=Kind.VALUE, operand_counts=inputs), tensors[:-1])
    dtype = tensors[-1].dtype  # The value takes the place of its gradient.
    return lambda tensors: (*gradients(tensors), as_dtype(value(tensors[:-1])[0], dtype))


def expression(form: Form, tensors: Tensors) -> Tensors:
    """The form's results, for torch to trace or differentiate."""
    if form.kind is Kind.VALUE:
        return _forward(form.spec, form.spec.formulas(), False, tensors)
    return terms.evaluate(form, tensors)


def traced(form: Form, tensors: Tensors) -> Tensors:
    """The same results with less work, for torch to trace but not to differentiate."""
    if form.kind is Kind.GRADIENTS:
        return _backward(form, form.spec.formulas(), False, tensors)
    return expression(form, tensors)


def _forward(spec: Spec, activation: ActivationDef, unobserved: bool, inputs: Tensors) -> Tensors:
    if spec.in_float32 and inputs[0].itemsize < 4:
        (value,) = _forward(spec, activation, unobserved, tuple(map(widened, inputs)))
        return (as_dtype(value, torch.result_type(inputs[0], inputs[-1])),)
    # A dispatch mode may keep a temporary. Selective checkpointing does, and raises if it changes.
    unobserved = unobserved and not may_be_watched()
    gate, *others = unpack(spec, inputs[0]) + inputs[1:] if spec.layout else inputs
    out = activation.value(gate_stages(gate, spec.options, unobserved)[1])
    if others:
        out = clamp_value(out, spec.options, unobserved)
        out = _product(out, up_stages(others[0], spec.options, unobserved)[1], unobserved)
    out = scaled(out, spec.options.scale)
    return (_times_rows(out, others[1], unobserved) if len(others) > 1 else out,)


def _times_rows(x: Tensor, row_scale: Tensor, in_place: bool = False) -> Tensor:
    """The product has x's dtype, and a wider scale is not rounded first."""
    return x.mul_(row_scale) if in_place else as_dtype(x * row_scale, x.dtype)


def _backward(form: Form, activation: ActivationDef, unobserved: bool, tensors: Tensors) -> Tensors:
    spec, x, grad = form.spec, tensors[0], tensors[-1]
    if spec.in_float32 and x.itemsize < 4:
        grads = _backward(form, activation, unobserved, tuple(map(widened, tensors)))
        return tuple([as_dtype(y, tensors[r.like or 0].dtype) for y, r in zip(grads, form.results)])
    unobserved = unobserved and not may_be_watched()
    if not form.gated:
        if not activation.gradient_takes_value:
            return (activation.gradient(grad, x, None),)
        value = activation.value(x)
        return (activation.gradient(grad, value, value if unobserved else None),)
    needed = [i for result in form.results for i in form.operands(result.like or 0)]
    gate, up = unpack(spec, x) if spec.layout else tensors[:2]
    gradients = partial(_gated_gradients, form, activation, unobserved, needed)
    others = tensors[-2:] if form.row_scaled else (grad,)
    if not spec.layout or GATE not in needed:
        return gradients((gate, up, *others), (None, None))
    if not unobserved or spec.block > 1:
        results = gradients((gate, up, *others), (None, None))
        return (pack(spec, *results[:2]), *results[2:])
    whole = torch.empty_like(x)
    gate_target, up_target = unpack(spec, whole)
    if spec.layout == "interleaved":  # torch's activations are several times slower with gaps.
        results = gradients((gate.contiguous(), up, *others), (None, up_target))
        gate_target.copy_(results[0])
    else:
        results = gradients((gate, up, *others), (gate_target, up_target))
    return (whole, *results[2:])


def _gated_gradients(
    form: Form,
    activation: ActivationDef,
    unobserved: bool,
    needed: list[int],
    tensors: Tensors,
    targets: Targets,
) -> Tensors:
    """The gradients of the `needed` operands. Gate's and up's go to their targets, if any."""
    (gate, up, *row_scale, grad), (gate_target, up_target) = tensors, targets
    options = form.spec.options
    grad = scaled(grad, options.scale)
    clamped_gate, x = gate_stages(gate, options, unobserved)
    clamped_up, up_factor = up_stages(up, options, unobserved)
    uses_value = needed != [GATE] or activation.gradient_takes_value or options.has_value_clamp()
    value = activation.value(x) if uses_value else x
    clamped_value = clamp_value(value, options, unobserved)
    results: Tensors = ()
    row_grad: Tensors = ()
    if ROW_SCALE in needed:
        row_grad = (reduce_to(row_scale[0], widened(clamped_value * up_factor) * grad),)
    if row_scale:
        grad = _times_rows(grad, row_scale[0])
    if GATE in needed:
        value_grad = reduce_to(gate, grad * up_factor)
        _zero_where_clamped(value_grad, value, clamped_value)
        if gate_target is None and unobserved:
            gate_target = value_grad
        operand = value if activation.gradient_takes_value else x
        gate_grad = activation.gradient(value_grad, operand, gate_target)
        if options.gate_scale != 1.0:
            gate_grad.mul_(options.gate_scale)
        _zero_where_clamped(gate_grad, gate, clamped_gate)
        results += (gate_grad,)
    if UP in needed:
        if up_target is None:
            up_grad = reduce_to(up, _product(clamped_value, grad, unobserved))
        else:
            up_grad = torch.mul(clamped_value, grad, out=up_target)
        if options.has_softcap():
            tanh = (clamped_up / options.up_softcap).tanh()
            up_grad = ACTIVATIONS["tanh"].gradient(up_grad, tanh, up_target)
        _zero_where_clamped(up_grad, up, clamped_up)
        results += (up_grad,)
    return results + row_grad


def _zero_where_clamped(grad: Tensor, x: Tensor, clamped: Tensor) -> None:
    if clamped is not x:
        grad.masked_fill_(clamped != x, 0)


def _product(temporary: Tensor, other: Tensor, unobserved: bool) -> Tensor:
    if unobserved and temporary.shape == other.shape and temporary.dtype is other.dtype:
        return temporary.mul_(other)
    return temporary * other
