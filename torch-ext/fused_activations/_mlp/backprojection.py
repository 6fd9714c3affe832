"""Backward through the down projection and the activation before it, as one operation."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from .._core.portable import portable
from .._core.tensors import Run, Tensors, as_dtype
from .._pointwise import forms
from .._pointwise.autograd import DERIVATIVE, Gradients, gradients, spread
from .._pointwise.forms import Flags, Form
from .._runtime.backends import Backend
from .._runtime.modes import EAGER
from .._runtime.operation import Operation, Plan
from . import on_triton
from .linear import input_gradient


@portable
class BackprojectSettings(NamedTuple):
    activation: Form
    needed: Flags  # Which of the activation's inputs need a gradient.
    with_product: bool  # Whether the activation's value is computed again, as the last result.
    overwrites: bool  # Whether each gradient may be stored over its input.

    def pointwise(self, owns_gradient: bool = True) -> Form:
        """The work that follows the matrix product. The value may overwrite that product."""
        form = forms.reverse_overwriting(*self)
        if owns_gradient or self.overwrites:
            return form
        return form._replace(results=tuple([r._replace(overwrites=False) for r in form.results]))


class Backproject(Operation[BackprojectSettings]):
    """Its tensors are the activation's inputs, the output's gradient as rows, and the down weight.

    An adapter adds the gradient of its reduced input, and its reducer. Or in place of all these
    factors there is the gradient of the activation's value, which `overwrites` then covers too.
    It is not differentiable.
    """

    def prepare(self, plan: Plan[BackprojectSettings], tensors: Tensors) -> Run:
        if plan.in_graph:
            return super().prepare(plan, tensors)
        separately = _Separately(plan, tensors)
        has_product = len(tensors) > len(plan.settings.activation.operand_counts) + 1
        if not (has_product and plan.backend is Backend.TRITON):
            return separately
        return on_triton.backward(plan.settings.pointwise(), tensors, separately)

    def for_compiler(self, settings: BackprojectSettings) -> None:
        """If the compiler saw that backward recomputes the product, it would save the forward's."""

    def empty_results(self, settings: BackprojectSettings, tensors: Tensors) -> list[Tensor]:
        inputs = tensors[: len(settings.activation.operand_counts)]
        results = [torch.empty_like(x) for x, flag in zip(inputs, settings.needed) if flag]
        shape = forms.value_shape(settings.activation, inputs)
        return results + [tensors[-1].new_empty(shape)] * settings.with_product


BACKPROJECT = Backproject("backproject")


def backproject(
    activation: Plan[Form],
    inputs: Tensors,
    factors: Tensors,
    needed: Flags,
    with_product: bool,
    overwrites: bool,
) -> tuple[Gradients, Any]:
    """The gradients of the activation's inputs, and its value if `with_product` is set.

    `factors` are the rest of `Backproject`'s tensors.
    """
    if not is_grad_enabled():
        operands, options = inputs + factors, (needed, with_product, overwrites)
        fused = BACKPROJECT.derive(activation, operands, BackprojectSettings, *options)
        if fused.mode is EAGER:
            results = fused.run(operands)
            return spread(results, needed), results[-1]
    # The gradients must be differentiable, or batched.
    product_grad = _product_gradient(factors).view(forms.value_shape(activation.settings, inputs))
    input_grads = gradients(activation, inputs, needed, (True,), (product_grad,))
    if not with_product:
        return input_grads, None
    (product,) = DERIVATIVE.derive(activation, inputs).call(inputs)
    return input_grads, as_dtype(product, factors[0].dtype)


def _product_gradient(factors: Tensors) -> Tensor:
    if len(factors) < 3:
        return factors[0].mm(factors[1]) if len(factors) == 2 else factors[0]
    return input_gradient([(factors[2], factors[3]), (factors[0], factors[1])])


class _Separately:
    """The vendor's matrix product, and then the pointwise work."""

    def __init__(self, plan: Plan[BackprojectSettings], tensors: Tensors) -> None:
        self._plan, self._count = plan, len(plan.settings.activation.operand_counts)
        self._shape = forms.value_shape(plan.settings.activation, tensors[: self._count])
        self._pointwise: Plan[Form] | None = None

    def __call__(self, tensors: Tensors) -> Tensors:
        inputs, rows = tensors[: self._count], tensors[self._count]
        operands = (*inputs, _product_gradient(tensors[self._count :]).view(self._shape))
        # The plan's key fixes all else about the operands, but autocast may be on during backward.
        pointwise, is_usual = self._pointwise, operands[-1].dtype is rows.dtype
        if pointwise is None or not is_usual:
            owned = len(tensors) > self._count + 1
            pointwise = DERIVATIVE.derive(
                self._plan, operands, BackprojectSettings.pointwise, owned
            )
            self._pointwise = pointwise if is_usual else None
        results = pointwise.run(operands)
        if self._plan.settings.with_product and results[-1].dtype is not rows.dtype:
            return (*results[:-1], results[-1].to(rows.dtype))  # As autocast did in forward.
        return results
