"""Backward through the down projection and the activation before it, as one operation."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.portable import portable
from .._core.tensors import Run, Tensors
from .._pointwise import forms
from .._pointwise.autograd import DERIVATIVE
from .._pointwise.forms import Flags, Form
from .._runtime.backends import Backend
from .._runtime.operation import Operation, Plan
from . import on_triton


@portable
class BackprojectSettings(NamedTuple):
    activation: Form
    needed: Flags  # Which of the activation's inputs need a gradient.
    with_product: bool  # Whether the activation's value is computed again, as the last result.
    overwrites: bool  # Whether each gradient may be stored over its input.

    def pointwise(self) -> Form:
        """The work that follows the matrix product."""
        return forms.reverse_over(*self)


class Backproject(Operation[BackprojectSettings]):
    """Its tensors are the activation's inputs, the output's gradient as rows, and the down weight.

    It is not differentiable.
    """

    def prepare(self, plan: Plan[BackprojectSettings], tensors: Tensors) -> Run:
        if plan.in_graph:
            return super().prepare(plan, tensors)
        separately = partial(_backproject_separately, plan)
        if plan.backend is not Backend.TRITON:
            return separately
        return on_triton.backward(plan.settings.pointwise(), tensors, separately)

    def for_compiler(self, settings: BackprojectSettings) -> None:
        """If the compiler saw that backward recomputes the product, it would save the forward's."""

    def empty_results(self, settings: BackprojectSettings, tensors: Tensors) -> list[Tensor]:
        inputs = tensors[:-2]
        results = [torch.empty_like(x) for x, flag in zip(inputs, settings.needed) if flag]
        shape = forms.value_shape(settings.activation, inputs)
        return results + [tensors[-1].new_empty(shape)] * settings.with_product


BACKPROJECT = Backproject("backproject")


def _backproject_separately(plan: Plan[BackprojectSettings], tensors: Tensors) -> Tensors:
    inputs, (rows, weight) = tensors[:-2], tensors[-2:]
    shape = forms.value_shape(plan.settings.activation, inputs)
    operands = (*inputs, rows.mm(weight).view(shape))
    results = DERIVATIVE.derive(plan, operands, BackprojectSettings.pointwise).run(operands)
    if plan.settings.with_product and results[-1].dtype is not rows.dtype:  # As autocast would.
        return (*results[:-1], results[-1].to(rows.dtype))
    return results
