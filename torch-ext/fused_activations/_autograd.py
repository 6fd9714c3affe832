"""The differentiation rules, shared by every activation and backend."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor
from torch.autograd import Function

from ._activations import Spec
from ._backends import Gradients, Inputs, Needs, Run, torch_backend
from ._plans import Plan, backward_plan, forward_plan
from ._signature import COMPILING, signature


def evaluate(spec: Spec, names: tuple[str, ...], inputs: Inputs) -> Tensor:
    """Compute `spec`, paying for autograd only if it is needed."""
    plan = forward_plan(spec, names, inputs)
    wanted = (inputs[0].requires_grad or inputs[-1].requires_grad) and torch.is_grad_enabled()
    if wanted and plan.eager:
        return _apply_node(*inputs, plan)
    return plan.run(inputs)[0]


def forward(ctx: Any, plan: Plan, inputs: Inputs) -> Tensor:
    """The forward of a Function whose leading arguments are `inputs`. It keeps only those."""
    ctx.plan = plan
    ctx.save_for_backward(*inputs)
    return plan.run(inputs)[0]


def backward(ctx: Any, grad: Tensor) -> Gradients:
    """The backward that goes with `forward`."""
    plan, inputs, wanted = ctx.plan, ctx.saved_tensors, ctx.needs_input_grad
    tensors, needs = (*inputs, grad), wanted[: len(inputs)]
    traits = signature(tensors)
    if not isinstance(traits, str):
        plan = backward_plan(plan, needs, tensors, traits)
        if torch.is_grad_enabled():
            grads = FusedGradient.apply(plan, needs, *tensors)
        else:
            grads = plan.run(tensors)
    elif traits == COMPILING:
        grads = torch_backend.backward(plan.spec, needs, tensors)
    else:
        grads = _differentiable_backward(plan.spec, needs, tensors)
    return grads + (None,) * (len(wanted) - len(inputs))


class FusedActivation(Function):
    """The graph node of every plain function. It takes the inputs, then the plan."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        return forward(ctx, args[-1], args[:-1])

    backward = staticmethod(backward)


# Function.apply's Python part only serves torch.func, which never gets this far.
_apply_node: Callable[..., Tensor] = super(Function, FusedActivation).apply


class FusedGradient(Function):
    """The first derivative under create_graph: the backend's values, differentiated by torch."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, needs: Needs, *tensors: Tensor) -> Gradients:
        ctx.function = partial(_differentiable_backward, plan.spec, needs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        return plan.run(tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Gradients:
        grads = _pull_back(ctx.function, ctx.saved_tensors, cotangents, ctx.needs_input_grad[2:])
        return (None, None, *grads)


def _differentiable_backward(spec: Spec, needs: Needs, tensors: Inputs) -> Gradients:
    return _pull_back(partial(torch_backend.forward, spec), tensors[:-1], tensors[-1:], needs)


def _pull_back(function: Run, operands: Inputs, cotangents: Gradients, needs: Needs) -> Gradients:
    """The vector-Jacobian product of `function`, differentiable if gradients are enabled."""
    create_graph = torch.is_grad_enabled()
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
