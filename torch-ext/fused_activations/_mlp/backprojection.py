"""Backward through the down projection and the activation before it, as one operation."""

from __future__ import annotations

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
        return forms.reverse_overwriting(*self)


class Backproject(Operation[BackprojectSettings]):
    """Its tensors are the activation's inputs, the output's gradient as rows, and the down weight.

    It is not differentiable.
    """

    def prepare(self, plan: Plan[BackprojectSettings], tensors: Tensors) -> Run:
        if plan.in_graph:
            return super().prepare(plan, tensors)
        separately = _Separately(plan, tensors)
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


class _Separately:
    """The vendor's matrix product, and then the pointwise work."""

    def __init__(self, plan: Plan[BackprojectSettings], tensors: Tensors) -> None:
        self._plan, self._shape = plan, forms.value_shape(plan.settings.activation, tensors[:-2])
        self._pointwise: Plan[Form] | None = None

    def __call__(self, tensors: Tensors) -> Tensors:
        rows, weight = tensors[-2:]
        operands = (*tensors[:-2], rows.mm(weight).view(self._shape))
        # The plan's key fixes all else about the operands, but autocast may be on during backward.
        pointwise, is_usual = self._pointwise, operands[-1].dtype is rows.dtype
        if pointwise is None or not is_usual:
            pointwise = DERIVATIVE.derive(self._plan, operands, BackprojectSettings.pointwise)
            self._pointwise = pointwise if is_usual else None
        results = pointwise.run(operands)
        if self._plan.settings.with_product and results[-1].dtype is not rows.dtype:
            return (*results[:-1], results[-1].to(rows.dtype))  # As autocast did in forward.
        return results
