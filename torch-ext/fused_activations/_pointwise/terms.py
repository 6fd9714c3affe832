"""Evaluates any form, term by term, in plain PyTorch that torch can trace and differentiate."""

import math

import torch
from torch import Tensor

from .._core.activations import ACTIVATIONS
from .._core.recurrences import scaled
from .._core.tensors import Tensors, as_dtype, reduce_to, widened
from .forms import GATE, UP, Form, Result, Sum
from .operands import gate_stages, pack, unpack, up_stages


def evaluate(form: Form, tensors: Tensors) -> Tensors:
    spec = form.spec
    operands = [
        operand
        for x, count in zip(tensors, form.operand_counts)
        for operand in (unpack(spec, x) if count == 2 else (x,))
    ]
    derivatives = _gate_derivatives(form, operands[GATE])
    # A term without up has been differentiated by it, so it is zero wherever up is clamped. One
    # more operand, of ones and zeros, sees to that.
    up_slope: tuple[int, ...] = ()
    if form.gated:
        up = operands[UP]
        clamped, operands[UP] = up_stages(up, spec.options, False)
        if clamped is not up:
            up_slope = (len(operands),)
            operands.append((clamped == up).to(up.dtype))
    shared: dict[tuple[int, int], Tensor] = {}  # Many terms begin with the same two factors.

    def product(order: int, factors: tuple[int, ...]) -> Tensor:
        if not factors:
            return derivatives[order]
        if (order, factors[0]) not in shared:
            shared[order, factors[0]] = derivatives[order] * operands[factors[0]]
        result = shared[order, factors[0]]
        for factor in factors[1:]:
            result = result * operands[factor]
        return result

    def total(terms: Sum) -> Tensor:
        if not terms:
            return operands[GATE].new_zeros(torch.broadcast_shapes(*[x.shape for x in operands]))
        first, *others = [(n, factors + up_slope * (UP not in factors)) for n, factors in terms]
        result = product(*first)
        for order, factors in others:
            result = result.addcmul(product(order, factors[:-1]), operands[factors[-1]])
        return result

    def tensor(result: Result) -> Tensor:
        totals = [total(terms) for terms in result.sums]
        whole = pack(spec, *totals) if len(totals) == 2 else totals[0]
        if result.like is None:
            return as_dtype(whole, form.product_dtype(tensors))
        return reduce_to(tensors[result.like], whole)

    return tuple([tensor(result) for result in form.results])


def _gate_derivatives(form: Form, gate: Tensor) -> dict[int, Tensor]:
    """The derivatives that the form uses, by order, widened and with the options applied."""
    activation, options = ACTIVATIONS[form.spec.activation], form.spec.options
    clamped, x = gate_stages(gate, options, False)
    x = widened(x)
    higher = activation.derivatives(x, form.max_order())
    derivatives = {}
    for n in sorted({term.order for terms in form.sums() for term in terms}):
        derivative = higher[n - 1] if n else activation.value(x)
        if n and clamped is not gate:
            derivative = derivative * (clamped == gate)
        derivatives[n] = scaled(derivative, options.scale * math.prod([options.gate_scale] * n))
    return derivatives
