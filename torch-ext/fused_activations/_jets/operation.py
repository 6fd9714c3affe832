"""Evaluates an expression of jets, perhaps followed by a linear layer, and differentiates that.

Backward saves only the expression's leaves. The linear layer's input is recomputed from them, by
the kernel that has to read them anyway.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from .._core.geometry import Layout, row_major
from .._core.tensors import Run, Tensors, as_rows
from .._host.aliases import with_own_storage
from .._host.autograd import direct_apply
from .._runtime.operation import Operation, Plan
from . import on_torch
from .spec import JetSpec


class Evaluate(Operation[JetSpec]):
    """Either direction of an expression. `JetSpec` lists the tensors and the results."""

    def expression(self, spec: JetSpec, tensors: Tensors) -> Tensors:
        return on_torch.expression(spec, tensors)

    def on_torch(self, spec: JetSpec, tensors: Tensors) -> Run:
        return on_torch.prepare(spec, tensors, _layouts(spec, tensors))

    def on_triton(self, spec: JetSpec, tensors: Tensors) -> Run:
        from . import on_triton  # This imports Triton, which may not be installed.

        return on_triton.prepare(spec, tensors, _layouts(spec, tensors))

    def for_compiler(self, spec: JetSpec) -> None:
        """If the compiler saw what backward recomputes, it might save the forward's instead."""

    def empty_results(self, spec: JetSpec, tensors: Tensors) -> list[Tensor]:
        return [layout.allocate_like(tensors[0]) for layout in _layouts(spec, tensors)]

    def record(self, plan: Plan[JetSpec], tensors: Tensors) -> Tensors:
        if plan.settings.needed:  # Derivatives beyond the first are left to torch.
            return self.expression(plan.settings, tensors)
        return direct_apply(FusedJet)(plan, *tensors)


class EvaluateThenLinear(Operation[JetSpec]):
    """The last tensor is a weight. The results are the planes before and after its product."""

    is_composite = True

    def expression(self, spec: JetSpec, tensors: Tensors) -> Tensors:
        return _then_linear(partial(EVALUATE.call, spec), tensors)

    def prepare(self, plan: Plan[JetSpec], tensors: Tensors) -> Run:
        return partial(_then_linear, EVALUATE.derive(plan, tensors[:-1]).call)

    def record(self, plan: Plan[JetSpec], tensors: Tensors) -> Tensors:
        return direct_apply(FusedJet)(plan, *tensors[:-1], *with_own_storage(tensors, [-1]))


EVALUATE = Evaluate("evaluate_jet")
EVALUATE_THEN_LINEAR = EvaluateThenLinear("evaluate_jet_then_linear")


def _then_linear(evaluate: Run, tensors: Tensors) -> Tensors:
    (planes,) = evaluate(tensors[:-1])
    return planes, F.linear(planes, tensors[-1])


def _layouts(spec: JetSpec, tensors: Tensors) -> list[Layout]:
    value = row_major(spec.result_shape(tensors[0]), getattr(torch, spec.dtype))
    grads = [row_major(x.shape, x.dtype) for x, needed in zip(tensors, spec.needed) if needed]
    return [value, *grads] if spec.with_value else grads


def _backward_spec(spec: JetSpec, needed: tuple[bool, ...], with_value: bool) -> JetSpec:
    return spec._replace(needed=needed, with_value=with_value)


class FusedJet(Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan[JetSpec], *tensors: Tensor) -> Tensors:
        ctx.plan = plan
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        return plan.run(tensors)

    @staticmethod
    def backward(ctx: Any, grad: Any, product_grad: Any = None) -> tuple[Tensor | None, ...]:
        """Either gradient may be None. Usually only the product has been used."""
        tensors, needed = ctx.saved_tensors, ctx.needs_input_grad[1:]
        if product_grad is None and (
            grad is None or not any(needed[: len(ctx.plan.settings.roles())])
        ):
            return (None,) * (1 + len(tensors))
        has_weight, with_value = ctx.plan.operation is EVALUATE_THEN_LINEAR, False
        if has_weight:
            weight, with_value = tensors[-1], needed[-1] and product_grad is not None
            tensors, needed = tensors[:-1], needed[:-1]
        flags = needed if any(needed) else ()
        if flags:
            if grad is None:
                grad = product_grad.matmul(weight)
            elif product_grad is not None:
                grad = as_rows(grad).addmm(as_rows(product_grad), weight).view(grad.shape)
            tensors += (grad.contiguous(),)

        plan = EVALUATE.derive(ctx.plan, tensors, _backward_spec, flags, with_value)
        results = iter(plan.call(tensors))
        weight_grad = as_rows(product_grad).t().mm(as_rows(next(results))) if with_value else None
        grads = [next(results) if flag else None for flag in needed]
        return (None, *grads, weight_grad) if has_weight else (None, *grads)
