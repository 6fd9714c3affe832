"""Evaluates any form, term by term, in plain PyTorch that torch can trace and differentiate."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._core.recurrences import scaled, soft_cap_series
from .._core.tensors import Tensors, as_dtype, reduce_to, widened
from .forms import GATE, UP, Form, Result, Sum
from .operands import clamp_value, gate_stages, pack, unpack, up_stages


def evaluate(form: Form, tensors: Tensors) -> Tensors:
    spec = form.spec
    operands = [
        operand
        for x, count in zip(tensors, form.operand_counts)
        for operand in (unpack(spec, x) if count == 2 else (x,))
    ]
    derivatives = _gate_derivatives(form, operands[GATE])
    # The derivatives of up's factor join the operands. These are their indices, by order.
    up_factors: list[tuple[int, ...]] = []
    for factor in _up_derivatives(form, operands[UP]) if form.gated else [None]:
        up_factors.append(() if factor is None else (len(operands),))
        operands += [] if factor is None else [factor]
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
        first, *others = [(n, up_factors[m] + factors) for n, m, factors in terms]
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
    activation, options = form.spec.formulas(), form.spec.options
    orders = sorted({term.order for terms in form.sums() for term in terms})
    clamped, x = gate_stages(gate, options, False)
    x = widened(x)
    series = dict(enumerate(activation.series(x, form.max_order()), 1))
    passes = None if clamped is gate else clamped == gate
    if 0 in orders or options.has_value_clamp():
        value = activation.value(x)
        series[0] = clamp_value(value, options, False)
        if series[0] is not value:
            passes = series[0] == value if passes is None else passes & (series[0] == value)
    derivatives = {}
    for n in orders:
        derivative = series[n] if n == 0 or passes is None else series[n] * passes
        derivatives[n] = scaled(derivative, options.scale * math.prod([options.gate_scale] * n))
    return derivatives


def _up_derivatives(form: Form, up: Tensor) -> list[Tensor | None]:
    """Those of up's factor, from order 0. None stands for 1."""
    options = form.spec.options
    clamped, factor = up_stages(up, options, False)
    if not options.has_softcap():
        return [factor, None if clamped is up else (clamped == up).to(up.dtype)]
    series = soft_cap_series(widened(clamped), options.up_softcap, form.max_up_order())[1:]
    return [factor, *[each if clamped is up else each * (clamped == up) for each in series]]
