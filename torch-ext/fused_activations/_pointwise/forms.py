"""Differentiates a call symbolically, so that each derivative of it is again one pass over memory.

A call reads operands: the gate, then up if it is gated, then any scale for each row, then any
incoming gradients and tangents. Whatever the order or mode of differentiation, each result is a sum
of terms. Each term is a derivative of the activation, times a derivative of up's factor (which is
up after its options), times some of the later operands. A form lists those sums.

For example, act(gate) · up has one term, in which both orders are 0. Its `reverse` form reads a
third operand, grad, and has two results: act'(gate) · up · grad, and act(gate) · 1 · grad.
"""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

import torch

from .._core.geometry import Dims, broadcast_shape
from .._core.portable import portable
from .._core.spec import Spec
from .._core.tensors import Tensors

Flags = tuple[bool, ...]

GATE, UP, ROW_SCALE = 0, 1, 2  # Their indices among the operands.


@portable
class Kind(Enum):
    """The backends have code of their own for the commonest forms."""

    VALUE = "value"
    GRADIENTS = "gradients"
    GRADIENTS_AND_VALUE = "gradients and value"
    GENERAL = "general"


@portable
class Term(NamedTuple):
    order: int  # Which derivative of the activation. The activation itself is order 0.
    up_order: int  # The same for up's factor. It is 0 if there is no up.
    factors: tuple[int, ...]  # Indices of later operands, none twice.


Sum = tuple[Term, ...]


@portable
class Result(NamedTuple):
    """A tensor with the shape and dtype of the tensor at index `like`, or else of the product."""

    like: int | None
    sums: tuple[Sum, ...]  # A packed tensor's gradient has two.
    overwrites: bool = False  # Whether a backend may store it over the tensor `like`.


@portable
class Form(NamedTuple):
    spec: Spec
    kind: Kind
    gated: bool
    operand_counts: tuple[int, ...]  # How many operands each tensor holds: 2 if packed, else 1.
    results: tuple[Result, ...]
    row_scaled: bool = False

    def derived(self, kind: Kind, counts: tuple[int, ...], results: list[Result]) -> Form:
        return Form(self.spec, kind, self.gated, counts, tuple(results), self.row_scaled)

    def sums(self) -> list[Sum]:
        return [terms for result in self.results for terms in result.sums]

    def gradient_results(self) -> tuple[Result, ...]:
        """The results of a backward form, without the value that it may also compute."""
        return self.results[:-1] if self.kind is Kind.GRADIENTS_AND_VALUE else self.results

    def max_order(self) -> int:
        """It is at least 1, because every formula computes a slope."""
        return max([1] + [term.order for terms in self.sums() for term in terms])

    def max_up_order(self) -> int:
        """It is 0 if there is no up, and otherwise at least 1."""
        return max([int(self.gated)] + [term.up_order for terms in self.sums() for term in terms])

    def operands(self, tensor: int) -> range:
        """The indices of the operands that a tensor holds."""
        first = sum(self.operand_counts[:tensor])
        return range(first, first + self.operand_counts[tensor])

    def is_row_scale(self, tensor: int) -> bool:
        return self.row_scaled and tensor == (1 if self.spec.layout else 2)

    def product_dtype(self, tensors: Tensors, batch_dims: int = 0) -> torch.dtype:
        """The dtype of act(gate) · up. As in torch, a 0-d tensor does not promote a larger one."""
        gate, up = tensors[0], tensors[1 if self.gated and not self.spec.layout else 0]
        if gate.dtype is up.dtype:
            return gate.dtype
        if (gate.dim() > batch_dims) == (up.dim() > batch_dims):
            return torch.promote_types(gate.dtype, up.dtype)
        return (gate if gate.dim() > batch_dims else up).dtype


def initial(spec: Spec, tensor_count: int) -> Form:
    """The form of a user's call."""
    counts = (2 if spec.layout else 1,) + (1,) * (tensor_count - 1)
    gated, row_scaled = sum(counts) > UP, sum(counts) > ROW_SCALE
    result = Result(None, ((Term(spec.order, 0, (ROW_SCALE,) * row_scaled),),))
    kind = Kind.GENERAL if spec.order else Kind.VALUE
    return Form(spec, kind, gated, counts, (result,), row_scaled)


def reverse(form: Form, given: Flags, needed: Flags) -> Form:
    """The gradients of the `needed` tensors.

    The new form reads the old one's tensors, and then the gradients of its `given` results.
    """
    results = [result for result, flag in zip(form.results, given) if flag]
    sums = [terms for result in results for terms in result.sums]
    incoming = list(enumerate(sums, sum(form.operand_counts)))

    def gradient(operand: int) -> Sum:
        return tuple([t for by, terms in incoming for t in _slope(form, terms, operand, by)])

    gradients = [
        Result(i, tuple([gradient(operand) for operand in form.operands(i)]))
        for i, flag in enumerate(needed)
        if flag
    ]
    counts = form.operand_counts + tuple([len(result.sums) for result in results])
    kind = Kind.GRADIENTS if form.kind is Kind.VALUE and results else Kind.GENERAL
    return form.derived(kind, counts, gradients)


def forward(form: Form, given: Flags) -> Form:
    """The tangents of the results.

    The new form reads the old one's tensors, and then the tangents of the `given` ones.
    """
    tensors = [i for i, flag in enumerate(given) if flag]
    operands = [operand for i in tensors for operand in form.operands(i)]
    incoming = list(enumerate(operands, sum(form.operand_counts)))

    def tangent(terms: Sum) -> Sum:
        return tuple([t for by, operand in incoming for t in _slope(form, terms, operand, by)])

    tangents = [Result(result.like, tuple(map(tangent, result.sums))) for result in form.results]
    counts = form.operand_counts + tuple([form.operand_counts[i] for i in tensors])
    return form.derived(Kind.GENERAL, counts, tangents)


def reverse_overwriting(
    form: Form, needed: Flags, with_value: bool, over_inputs: bool, over_gradient: bool
) -> Form:
    """A value's gradients, and `with_value` then the value itself.

    With `over_inputs`, each gradient may overwrite its input, which must have its shape and dtype.
    With `over_gradient`, the value may overwrite the incoming gradient.
    """
    gradients, (value,) = reverse(form, (True,), needed), form.results
    results = tuple([result._replace(overwrites=over_inputs) for result in gradients.results])
    if not with_value:
        return gradients._replace(results=results)
    value = value._replace(like=len(form.operand_counts), overwrites=over_gradient)
    return gradients._replace(kind=Kind.GRADIENTS_AND_VALUE, results=(*results, value))


def value_shape(form: Form, inputs: Tensors) -> Dims:
    """The shape of a call's value, given its gate and up."""
    shape = tuple(inputs[0].shape)
    if form.spec.layout:
        dim = form.spec.dim % len(shape)
        return (*shape[:dim], shape[dim] // 2, *shape[dim + 1 :])
    return shape if shape == inputs[-1].shape else broadcast_shape(inputs)


def over_the_gate(form: Form) -> Form:
    """A gated value that may overwrite the gate, which must have the value's shape and dtype."""
    return form._replace(results=(form.results[0]._replace(like=GATE, overwrites=True),))


def _slope(form: Form, terms: Sum, operand: int, times: int) -> list[Term]:
    """The derivative of a sum by one operand, multiplied by the operand at index `times`."""
    if operand == GATE:
        return [Term(n + 1, m, (*factors, times)) for n, m, factors in terms]
    if operand == UP and form.gated:
        bends = form.spec.options.has_softcap()
        return [Term(n, m + 1, (*factors, times)) for n, m, factors in terms if bends or m == 0]
    return [
        Term(n, m, (*[factor for factor in factors if factor != operand], times))
        for n, m, factors in terms
        if operand in factors
    ]
