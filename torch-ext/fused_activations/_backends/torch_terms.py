"""Any form in plain PyTorch, which torch can trace and differentiate."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._activations import ACTIVATIONS, widened
from .._forms import GATE, UP, Form, Sum
from .._recurrences import scaled
from .._spec import Spec
from . import Gradients, Inputs, as_dtype, product_dtype, reduce_to
from .torch_operands import gate_stages, halves, packed, up_stages


def expression(spec: Spec, form: Form, tensors: Inputs) -> Gradients:
    operands = [
        operand
        for x, width in zip(tensors, form.widths)
        for operand in (halves(spec, x) if width == 2 else (x,))
    ]
    # By a term's first entries: its order, and one factor. Many terms share those.
    starts = _gate_derivatives(spec, form, operands[GATE])
    up_slope: tuple[int, ...] = ()
    if form.gated:
        up = operands[UP]
        clamped, operands[UP] = up_stages(up, spec.options, False)
        if clamped is not up:  # One more operand, for the terms that no longer hold up.
            up_slope = (len(operands),)
            operands.append((clamped == up).to(up.dtype))

    def product(term: tuple[int, ...]) -> Tensor:
        if term[:2] not in starts:
            starts[term[:2]] = starts[term[:1]] * operands[term[1]]
        result = starts[term[:2]]
        for factor in term[2:]:
            result = result * operands[factor]
        return result

    def total(terms: Sum) -> Tensor:
        if not terms:
            return operands[GATE].new_zeros(torch.broadcast_shapes(*[x.shape for x in operands]))
        first, *others = [(n, *factors, *up_slope * (UP not in factors)) for n, factors in terms]
        result = product(first)
        for term in others:
            result = result.addcmul(product(term[:-1]), operands[term[-1]])
        return result

    def tensor(like: int | None, sums: tuple[Sum, ...]) -> Tensor:
        whole = packed(spec, total(sums[0]), total(sums[1])) if len(sums) == 2 else total(sums[0])
        if like is None:
            return as_dtype(whole, product_dtype(form, tensors))
        return reduce_to(tensors[like], whole)

    return tuple([result and tensor(*result) for result in form.results])


def _gate_derivatives(spec: Spec, form: Form, gate: Tensor) -> dict[tuple[int, ...], Tensor]:
    """Those that the form uses, in float32 at least, with the options applied."""
    row, options = ACTIVATIONS[spec.activation], spec.options
    clamped, x = gate_stages(gate, options, False)
    x = widened(x)
    higher = row.derivatives(x, form.top_order())
    derivatives: dict[tuple[int, ...], Tensor] = {}
    for n in sorted({term.order for terms in form.sums() for term in terms}):
        derivative = higher[n - 1] if n else row.value(x)
        if n and clamped is not gate:
            derivative = derivative * (clamped == gate)
        derivatives[(n,)] = scaled(derivative, options.scale * math.prod([options.gate_scale] * n))
    return derivatives
