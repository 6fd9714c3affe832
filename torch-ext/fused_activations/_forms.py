"""Differentiates a call symbolically, so that each derivative of it is again one pass over memory.

A call reads operands: the gate, then up if it is gated, then any incoming gradients and tangents.
A packed tensor holds two operands. Whatever the order or mode of differentiation, each result is a
sum of terms, and a term is a derivative of the activation times some of the operands.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from ._spec import Spec

Flags = tuple[bool, ...]

GATE, UP = 0, 1

# Backends have code of their own for an activation's value, its gradients, and both at once.
VALUE, GRADIENT, BOTH, OTHER = "value", "gradient", "both", "other"


class Term(NamedTuple):
    order: int
    factors: tuple[int, ...]  # Operands, none twice. Up counts after its clamp and offset.


Sum = tuple[Term, ...]


class Result(NamedTuple):
    """A tensor with the shape and dtype of tensor `like`, or else of act(gate) · up."""

    like: int | None
    sums: tuple[Sum, ...]  # Two if it is packed.


class Form(NamedTuple):
    kind: str
    gated: bool
    widths: tuple[int, ...]  # For each tensor, how many operands it holds.
    results: tuple[Result | None, ...]

    def sums(self) -> list[Sum]:
        return [terms for result in self.results if result for terms in result.sums]

    def top_order(self) -> int:
        """At least 1, since every formula gives a slope."""
        return max([1] + [term.order for terms in self.sums() for term in terms])

    def needs(self) -> Flags:
        return tuple([result is not None for result in self.results])

    def with_gaps(self, present: Iterable[object]) -> tuple[Any, ...]:
        """With None in the place of each result that is not needed."""
        remaining = iter(present)
        return tuple([None if result is None else next(remaining) for result in self.results])

    def operands(self, tensor: int) -> range:
        first = sum(self.widths[:tensor])
        return range(first, first + self.widths[tensor])


def initial(spec: Spec, tensors: int) -> Form:
    widths = (2,) if spec.layout else (1,) * tensors
    gated = sum(widths) == 2
    result = Result(None, ((Term(spec.order, (UP,) if gated else ()),),))
    return Form(OTHER if spec.order else VALUE, gated, widths, (result,))


def reverse(form: Form, given: Flags, needs: Flags) -> Form:
    """The needed tensors' gradients. It reads the tensors, then the `given` results' gradients."""
    results = [result for result, flag in zip(form.results, given) if result and flag]
    sums = [terms for result in results for terms in result.sums]
    weighted = list(enumerate(sums, sum(form.widths)))

    def gradient(operand: int) -> Sum:
        return tuple([t for weight, terms in weighted for t in _partial(terms, operand, weight)])

    gradients = [
        Result(i, tuple([gradient(operand) for operand in form.operands(i)])) if need else None
        for i, need in enumerate(needs)
    ]
    widths = form.widths + tuple([len(result.sums) for result in results])
    kind = GRADIENT if form.kind == VALUE and results else OTHER
    return Form(kind, form.gated, widths, tuple(gradients))


def recomputing(form: Form, needs: Flags) -> Form:
    """A gated value's gradients, then the value, perhaps written over the incoming gradient."""
    gradients, (value,) = reverse(form, (True,), needs), filter(None, form.results)
    value = value._replace(like=len(form.widths))
    return gradients._replace(kind=BOTH, results=(*gradients.results, value))


def overwriting(form: Form) -> Form:
    """A gated value, perhaps written over a gate of its shape and dtype."""
    (value,) = filter(None, form.results)
    return form._replace(results=(value._replace(like=GATE),))


def same(form: Form) -> Form:
    return form


def forward(form: Form, given: Flags) -> Form:
    """The results' tangents. It reads the tensors, then the `given` tensors' tangents."""
    tensors = [i for i, flag in enumerate(given) if flag]
    moving = list(enumerate([op for i in tensors for op in form.operands(i)], sum(form.widths)))

    def tangent(terms: Sum) -> Sum:
        return tuple([t for weight, operand in moving for t in _partial(terms, operand, weight)])

    tangents = [r and Result(r.like, tuple(map(tangent, r.sums))) for r in form.results]
    widths = form.widths + tuple([form.widths[i] for i in tensors])
    return Form(OTHER, form.gated, widths, tuple(tangents))


def _partial(terms: Sum, operand: int, weight: int) -> list[Term]:
    """The derivative of a sum by one operand, times the operand `weight`."""
    if operand == GATE:
        return [Term(order + 1, (*factors, weight)) for order, factors in terms]
    return [
        Term(order, (*[factor for factor in factors if factor != operand], weight))
        for order, factors in terms
        if operand in factors
    ]
