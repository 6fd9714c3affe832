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
from .._core.tensors import Run, Tensors, reduce_to
from .._host.torch_state import may_be_watched
from . import terms
from .forms import GATE, UP, Form, Kind
from .operands import gate_stages, pack, unpack, up_stages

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
    if spec == Spec("sigmoid", NO_OPTIONS, "gate_last", spec.dim):  # torch fuses this one itself.
        op = torch.ops.aten.glu if form.kind is Kind.VALUE else torch.ops.aten.glu_backward
        return lambda tensors: (op.default(*reversed(tensors), spec.dim),)
    activation = activation or ACTIVATIONS[spec.activation]
    if form.kind is Kind.VALUE:
        if len(tensors) == 2 and spec.options == NO_OPTIONS:  # For one token, each step counts.
            value = activation.value
            return lambda inputs: (_product(value(inputs[0]), inputs[1], not may_be_watched()),)
        return partial(_forward, spec, activation, True)
    return partial(_backward, form, activation, True)


def in_pieces(prepare: Callable[[Form, Tensors], Run], form: Form, tensors: Tensors) -> Run:
    """Write each result over its dense tensor, a few rows at a time so that temporaries are small.

    A piece must be large enough to hide the cost of calling torch. Below that, nothing is written.
    """
    results = tuple([result._replace(overwrites=False) for result in form.results])
    run, grad = prepare(form._replace(results=results), tensors), tensors[-1]
    pieces = min(8, grad.numel() >> (15 if grad.is_cpu else 22))
    if pieces < 2 or not all(x.is_contiguous() for x in tensors):
        return run

    targets = [result.like or 0 for result in results]

    def run_in_pieces(tensors: Tensors) -> Tensors:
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
    value = prepare(form._replace(kind=Kind.VALUE), tensors[:-1])
    return lambda tensors: gradients(tensors) + value(tensors[:-1])


def expression(form: Form, tensors: Tensors) -> Tensors:
    """The form's results, for torch to trace or differentiate."""
    if form.kind is Kind.VALUE:
        return _forward(form.spec, ACTIVATIONS[form.spec.activation], False, tensors)
    return terms.evaluate(form, tensors)


def traced(form: Form, tensors: Tensors) -> Tensors:
    """The same results with less work, for torch to trace but not to differentiate."""
    if form.kind is Kind.GRADIENTS:
        return _backward(form, ACTIVATIONS[form.spec.activation], False, tensors)
    return expression(form, tensors)


def _forward(spec: Spec, activation: ActivationDef, unobserved: bool, inputs: Tensors) -> Tensors:
    # A dispatch mode may keep a temporary. Selective checkpointing does, and raises if it changes.
    unobserved = unobserved and not may_be_watched()
    gate, *up = unpack(spec, inputs[0]) if spec.layout else inputs
    out = activation.value(gate_stages(gate, spec.options, unobserved)[1])
    if up:
        out = _product(out, up_stages(up[0], spec.options, unobserved)[1], unobserved)
    return (scaled(out, spec.options.scale),)


def _backward(form: Form, activation: ActivationDef, unobserved: bool, tensors: Tensors) -> Tensors:
    spec, x, grad = form.spec, tensors[0], tensors[-1]
    if not form.gated:  # A unary call has no options.
        if not activation.gradient_takes_value:
            return (activation.gradient(grad, x, None),)
        value = activation.value(x)
        return (activation.gradient(grad, value, value if unobserved else None),)
    gradients = partial(_gated_gradients, form, activation, unobserved)
    if not spec.layout:
        return gradients(tensors, (None, None))
    gate, up = unpack(spec, x)
    if not unobserved:
        return (pack(spec, *gradients((gate, up, grad), (None, None))),)
    whole = torch.empty_like(x)
    gate_target, up_target = unpack(spec, whole)
    if spec.layout == "interleaved":  # torch's activations are several times slower with gaps.
        gate_target.copy_(gradients((gate.contiguous(), up, grad), (None, up_target))[0])
    else:
        gradients((gate, up, grad), (gate_target, up_target))
    return (whole,)


def _gated_gradients(
    form: Form, activation: ActivationDef, unobserved: bool, tensors: Tensors, targets: Targets
) -> Tensors:
    """The needed gradients of gate and up. Each is written to its target, if it has one."""
    (gate, up, grad), (gate_target, up_target), options = tensors, targets, form.spec.options
    needed = [GATE, UP] if form.spec.layout else [result.like for result in form.results]
    grad = scaled(grad, options.scale)
    clamped_gate, x = gate_stages(gate, options, unobserved)
    clamped_up, shifted_up = up_stages(up, options, unobserved)
    value = activation.value(x) if UP in needed or activation.gradient_takes_value else x
    results: Tensors = ()
    if GATE in needed:
        value_grad = reduce_to(gate, grad * shifted_up)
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
            up_grad = reduce_to(up, _product(value, grad, unobserved))
        else:
            up_grad = torch.mul(value, grad, out=up_target)
        _zero_where_clamped(up_grad, up, clamped_up)
        results += (up_grad,)
    return results


def _zero_where_clamped(grad: Tensor, x: Tensor, clamped: Tensor) -> None:
    if clamped is not x:
        grad.masked_fill_(clamped != x, 0)


def _product(temporary: Tensor, other: Tensor, unobserved: bool) -> Tensor:
    if unobserved and temporary.shape == other.shape and temporary.dtype is other.dtype:
        return temporary.mul_(other)
    return temporary * other
