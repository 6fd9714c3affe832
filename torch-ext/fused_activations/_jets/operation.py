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
from .._core.tensors import Run, Tensors, any_float64, as_rows
from .._host.autograd import direct_apply
from .._runtime.operation import Operation, Plan
from . import on_torch
from .spec import JetSpec


class Evaluate(Operation[JetSpec]):
    """Either direction of an expression. `JetSpec` lists the tensors and the results."""

    def expression(self, spec: JetSpec, tensors: Tensors) -> Tensors:
        return on_torch.expression(spec, tensors)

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
        return direct_apply(FusedJet)(plan, *tensors)


EVALUATE = Evaluate("evaluate_jet")
EVALUATE_THEN_LINEAR = EvaluateThenLinear("evaluate_jet_then_linear")


def _then_linear(evaluate: Run, tensors: Tensors) -> Tensors:
    (planes,) = evaluate(tensors[:-1])
    return planes, F.linear(planes, tensors[-1])


def _layouts(spec: JetSpec, tensors: Tensors) -> list[Layout]:
    shape = spec.value_shape(tensors[0])
    value = row_major((spec.planes.total(), *shape), getattr(torch, spec.dtype))
    layouts = [value] if spec.with_value else []
    layouts += [row_major(tensors[i].shape, tensors[i].dtype) for i in spec.whole_gradients()]
    if rows := spec.summed_rows():
        sizes = sum(rows.values()), shape[-1] if shape else 1
        layouts.append(row_major(sizes, torch.float64 if any_float64(tensors) else torch.float32))
    return layouts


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
        grads: list[Tensor | None] = [None] * len(tensors)
        if grad is None and product_grad is None:
            return None, *grads
        with_value = False
        if ctx.plan.operation is EVALUATE_THEN_LINEAR:
            weight, with_value = tensors[-1], needed[-1] and product_grad is not None
            tensors, needed = tensors[:-1], needed[:-1]
        if product_grad is not None:
            rows = as_rows(product_grad)
            if any(needed):
                total = rows.mm(weight) if grad is None else as_rows(grad).addmm(rows, weight)
                grad = total.view(*product_grad.shape[:-1], weight.shape[1])

        inputs = (*tensors, grad.contiguous()) if any(needed) else tensors
        plan = EVALUATE.derive(ctx.plan, inputs, _backward_spec, needed * any(needed), with_value)
        results = plan.call(inputs)
        if with_value:
            grads[-1] = rows.t().mm(as_rows(results[0]))
        for i, result in zip(plan.settings.whole_gradients(), results[with_value:]):
            grads[i] = result
        if summed := plan.settings.summed_rows():
            for i, part in zip(summed, results[-1].split(list(summed.values()))):
                is_weights = ctx.plan.settings.planes.is_weighted() and i == len(tensors) - 1
                grads[i] = (part.sum(1) if is_weights else part).view(tensors[i].shape)
        return None, *grads
