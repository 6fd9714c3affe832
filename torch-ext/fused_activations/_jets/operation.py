"""Evaluates an expression of jets, perhaps followed by a linear layer, and differentiates that.

Backward saves only the expression's leaves. The linear layer's input is recomputed from them, by
the kernel that has to read them anyway. A plain tanh layer saves its result in place of its input,
as torch's does, and recomputes nothing.
"""

from __future__ import annotations

from functools import partial
from itertools import compress, count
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
from .spec import AFFINE, BIASED, EVALUATED, LEAVES, JetSpec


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


_TANH_LAYERS = [(*steps, ("tanh", len(steps) - 1, 0)) for steps in (BIASED, AFFINE, EVALUATED)]


def _tanh_backward_spec(spec: JetSpec, needed: tuple[bool, ...]) -> JetSpec:
    """y = tanh(a) has the gradient by a that a·(1 - y²) has for a fixed y. That never reads a."""
    a, y = len(spec.steps) - 2, len(spec.steps) - 1
    leaf = "jet", len([kind for kind, _, _ in spec.steps if kind in LEAVES]), 0
    slope = leaf, ("number", 1.0, 0), ("less_square", y + 1, y)
    steps = (*spec.steps[:-1], *slope, ("mul", a, y + 2))
    return spec._replace(steps=steps, needed=needed, with_value=False)


def _tanh_backward(plan: Plan[JetSpec], tensors: Tensors, needed: tuple[bool, ...]) -> Tensors:
    """The first tensor is the result. It also stands in for the first leaf, which is not read."""
    y, leaves = tensors[0], len(needed) - plan.settings.planes.is_weighted
    first = y[0] if plan.settings.steps[0][0] == "affine" else y
    tensors = (first, *tensors[1:leaves], y, *tensors[leaves:])
    needed = (*needed[:leaves], False, *needed[leaves:])
    return EVALUATE.derive(plan, tensors, _tanh_backward_spec, needed).call(tensors)


class FusedJet(Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan[JetSpec], *tensors: Tensor) -> Tensors:
        spec, results = plan.settings, plan.run(tensors)
        has_linear = plan.operation is EVALUATE_THEN_LINEAR
        ctx.plan, ctx.count = plan, len(tensors) - has_linear  # The expression's own tensors.
        ctx.saves_result = (
            spec.steps in _TANH_LAYERS
            and results[0].dtype is tensors[0].dtype
            and not (spec.planes.is_weighted and ctx.needs_input_grad[ctx.count])
        )
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(results[0] if ctx.saves_result else tensors[0], *tensors[1:])
        return results

    @staticmethod
    def backward(ctx: Any, grad: Any, product_grad: Any = None) -> tuple[Tensor | None, ...]:
        """Either gradient may be None. Usually only the product has been used."""
        saved, flags = ctx.saved_tensors, ctx.needs_input_grad[1:]
        tensors, needed = saved[: ctx.count], flags[: ctx.count]
        needs_planes = product_grad is not None and flags[-1]
        if not any(needed) or (grad is None and product_grad is None):
            needed = ()
        elif grad is None:
            tensors += (product_grad.matmul(saved[-1]).contiguous(),)
        elif product_grad is None:
            tensors += (grad.contiguous(),)
        else:
            tensors += (as_rows(grad).addmm(as_rows(product_grad), saved[-1]).view(grad.shape),)

        planes, results = saved[0], ()  # type: Tensor, Tensors
        if ctx.saves_result and needed:
            results = _tanh_backward(ctx.plan, tensors, needed)
        elif not ctx.saves_result and (needed or needs_planes):
            plan = EVALUATE.derive(ctx.plan, tensors, _backward_spec, needed, needs_planes)
            results = plan.call(tensors)
            planes, results = results[0], results[needs_planes:]
        grads: list[Tensor | None] = [None] * (1 + len(saved))
        if needs_planes:
            grads[-1] = as_rows(product_grad).t().mm(as_rows(planes))
        for i, result in zip(compress(count(1), needed), results):
            grads[i] = result
        return tuple(grads)
