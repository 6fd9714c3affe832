"""The first half of an MLP: the projections of x, and their activation."""

from __future__ import annotations

from types import BuiltinFunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function
from torch.overrides import has_torch_function

from .._core.portable import portable
from .._core.tensors import Run, Tensors, as_rows
from .._host.autograd import direct_apply
from .._host.torch_state import may_be_watched
from .._pointwise import forms, on_torch
from .._pointwise.autograd import DERIVATIVE, Gradients
from .._pointwise.forms import Flags, Form
from .._runtime.backends import Backend
from .._runtime.operation import Operation, Plan
from . import low_rank, on_triton
from .linear import bias_gradient, input_gradient, is_transposed, weight_gradient
from .settings import MLP
from .vendor import project


@portable
class ProjectSettings(NamedTuple):
    mlp: MLP
    keeps: bool  # Whether the projections are results too, after their activation.


class Project(Operation[ProjectSettings]):
    """Its tensors have one dtype. It is not differentiable: `RecordedProjections` is."""

    def expression(self, settings: ProjectSettings, tensors: Tensors) -> Tensors:
        projections = project(settings.mlp, tensors)
        product = on_torch.expression(settings.mlp.activation, projections)
        return product + projections if settings.keeps else product

    def prepare(self, plan: Plan[ProjectSettings], tensors: Tensors) -> Run:
        if plan.in_graph:
            return super().prepare(plan, tensors)
        separately = _Separately(plan)
        if plan.backend is not Backend.TRITON:
            return separately
        return on_triton.forward(*plan.settings, tensors, separately)

    def empty_results(self, settings: ProjectSettings, tensors: Tensors) -> list[Tensor]:
        mlp, x = settings.mlp, tensors[0]
        kept = [(*x.shape[:-1], weight.shape[0]) for weight, *_ in mlp.linears(tensors)]
        return [
            x.new_empty(shape) for shape in (mlp.product_shape(tensors), *kept * settings.keeps)
        ]


PROJECT = Project("project")


class _Separately:
    """The vendor's matrix products, and then the activation."""

    def __init__(self, plan: Plan[ProjectSettings]) -> None:
        self._plan, (self._mlp, self._keeps) = plan, plan.settings
        self._activation: Plan[Form] | None = None

    def __call__(self, tensors: Tensors) -> Tensors:
        projections = project(self._mlp, tensors)
        # Unless a mode or a patch has had a hand in them, the projections are laid out as they were
        # last time, and nothing else holds them.
        intercepted = may_be_watched() or has_torch_function(tensors)
        if intercepted or type(F.linear) is not BuiltinFunctionType:
            activation = DERIVATIVE.derive(self._plan, projections, _activation_of, False)
        elif self._activation is not None:
            activation = self._activation
        else:
            over_the_gate = len(projections) == 2 and not self._keeps
            activation = DERIVATIVE.derive(self._plan, projections, _activation_of, over_the_gate)
            self._activation = activation
        product = activation.run(projections)
        return product + projections if self._keeps else product


def _activation_of(settings: ProjectSettings, over_the_gate: bool) -> Form:
    form = settings.mlp.activation
    return forms.over_the_gate(form) if over_the_gate else form


class RecordedProjections(Function):
    """Returns the activation's value, which is not differentiable, and then the projections.

    Like `F.linear`, it saves x only for the weights' gradients, and the weights only for x's.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensors:
        tensors, plan = args[:-1], args[-1]
        ctx.mlp = mlp = plan.settings.mlp
        x, weights = tensors[0], tensors[1 : 1 + len(mlp.biased)]
        ctx.shape, ctx.transposed = x.shape, [is_transposed(weight) for weight in weights]
        trained = any([weight.requires_grad for weight in weights])
        saved = [weight if x.requires_grad else None for weight in weights]
        ctx.save_for_backward(x if trained else None, *saved, *tensors[mlp.reduced_index() :])
        ctx.set_materialize_grads(False)
        results = tuple([y.detach() for y in plan.run(tensors)])  # F.linear may return a view.
        ctx.mark_non_differentiable(results[0])
        return results

    @staticmethod
    def backward(ctx: Any, _: None, *grads: Tensor | None) -> Gradients:
        (x, *weights), needed = ctx.saved_tensors, ctx.needs_input_grad
        given = {i: as_rows(grad) for i, grad in enumerate(grads) if grad is not None}
        results: list[Tensor | None] = [None] * len(needed)
        if given and needed[0]:
            pairs = [(rows, weights[i]) for i, rows in given.items()]
            results[0] = input_gradient(pairs).view(ctx.shape)
        for i, rows in given.items():
            if needed[1 + i]:
                results[1 + i] = weight_gradient(rows, as_rows(x), ctx.transposed[i])
            if (bias := ctx.mlp.bias_indices()[i]) and needed[bias]:
                results[bias] = bias_gradient(rows, rows.dtype)
        if given and ctx.mlp.adapted:
            start, adapters = ctx.mlp.reduced_index(), weights[len(grads) :]
            results[start:-1] = _adapter_gradients(ctx.mlp, grads, adapters, needed[start:])
        return tuple(results)


def _adapter_gradients(
    mlp: MLP, grads: Gradients, adapters: list[Tensor], needed: Flags
) -> Gradients:
    """Those of the reduced input and of each expander."""
    (reduced, *expanders), some = adapters, next(grad for grad in grads if grad is not None)
    given = [torch.zeros_like(some) if grad is None else grad for grad in grads]
    reduced_grad = low_rank.reduced_gradient(given, expanders, mlp.scalings) if needed[0] else None
    terms = zip(given, low_rank.shares(reduced, expanders, 1), mlp.scalings, needed[1:])
    return reduced_grad, *[
        low_rank.scaled_product(grad.t(), share, scaling) if flag else None
        for grad, share, scaling, flag in terms
    ]


apply_projections = direct_apply(RecordedProjections)
