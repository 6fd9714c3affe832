"""The differentiation rules, shared by every activation and backend."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any, Callable

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import Function

from . import _fp8
from ._backends import Gradients, Inputs, Needs, Run, prepare, torch_backend
from ._plans import Plan, plan_for
from ._signature import COMPILING, signature
from ._spec import Spec


def evaluate(
    spec: Spec, names: tuple[str, ...], inputs: Inputs, cache_quantized: bool = False
) -> Tensor:
    """Compute `spec`, paying for autograd only if it is needed."""
    plan = plan_for(spec, names, inputs)
    wanted = (inputs[0].requires_grad or inputs[-1].requires_grad) and is_grad_enabled()
    if wanted and plan.opaque:
        return (QuantizedCache.apply if cache_quantized else _apply_node)(*inputs, plan)
    return plan.run(inputs)[0]


class FusedActivation(Function):
    """Takes the inputs, then their plan, and keeps only the inputs for backward.

    The public Functions share these two methods: their arguments also start with the inputs.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        inputs = args[:-1]
        ctx.plan = plan = args[-1]
        ctx.save_for_backward(*inputs)
        return plan.run(inputs)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        plan, inputs, wanted = ctx.plan, ctx.saved_tensors, ctx.needs_input_grad
        tensors, needs = inputs + (grad,), wanted[: len(inputs)]
        traits = signature(tensors)
        if type(traits) is not str:
            key = (needs, traits)
            run = plan.backward_runs.get(key)
            if run is None:
                run = plan.backward_runs[key] = prepare(plan.backend, plan.spec, tensors, needs)
            if is_grad_enabled():
                grads = FusedGradient.apply(plan.spec, needs, run, *tensors)
            else:
                grads = run(tensors)
        elif traits == COMPILING:
            grads = torch_backend.gradient_expression(plan.spec, needs, tensors)
        else:
            grads = _differentiable_backward(plan.spec, needs, tensors)
        return grads + (None,) * (len(wanted) - len(inputs))


# Function.apply's Python part only serves torch.func, which never gets this far.
_apply_node: Callable[..., Tensor] = super(Function, FusedActivation).apply


class QuantizedCache(Function):
    """`FusedActivation` of one input, which it keeps as scaled FP8."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: Plan) -> Tensor:
        ctx.plan = plan
        ctx.save_for_backward(*_fp8.quantize(x))
        return plan.run((x,))[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        if is_grad_enabled():
            raise RuntimeError(
                "create_graph=True needs the exact input, but cache_quantized_input=True kept "
                "only an FP8 copy: turn the cache off to take higher derivatives"
            )
        x = _fp8.dequantize(*ctx.saved_tensors).requires_grad_()
        restored = SimpleNamespace(
            plan=ctx.plan, saved_tensors=(x,), needs_input_grad=(True, False)
        )
        return FusedActivation.backward(restored, grad)


class FusedGradient(Function):
    """The first derivative under create_graph: the backend's values, differentiated by torch."""

    @staticmethod
    def forward(ctx: Any, spec: Spec, needs: Needs, run: Run, *tensors: Tensor) -> Gradients:
        ctx.function = partial(_differentiable_backward, spec, needs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        return run(tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Gradients:
        grads = _pull_back(ctx.function, ctx.saved_tensors, cotangents, ctx.needs_input_grad[3:])
        return (None, None, None, *grads)


def _differentiable_backward(spec: Spec, needs: Needs, tensors: Inputs) -> Gradients:
    function = partial(torch_backend.expression, spec)
    return _pull_back(function, tensors[:-1], tensors[-1:], needs)


def _pull_back(function: Run, operands: Inputs, cotangents: Gradients, needs: Needs) -> Gradients:
    """The vector-Jacobian product of `function`, differentiable if gradients are enabled."""
    create_graph = is_grad_enabled()
    with torch.enable_grad():
        # Fresh views give partial derivatives even if one operand was computed from another.
        operands = tuple(x.view_as(x) if x.requires_grad else x for x in operands)
        results = function(operands)
    pairs = [
        (result, cotangent)
        for result, cotangent in zip(results, cotangents)
        if result is not None and cotangent is not None and result.requires_grad
    ]
    if not pairs:
        return (None,) * len(needs)
    outputs, weights = zip(*pairs)
    wanted = [x for x, need in zip(operands, needs) if need]
    grads = iter(
        torch.autograd.grad(outputs, wanted, weights, create_graph=create_graph, allow_unused=True)
    )
    return tuple(next(grads) if need else None for need in needs)
