"""The differentiation rules, shared by every activation and backend."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor
from torch.autograd import Function

from ._activations import Spec
from ._backends import Backend, Gradients, Inputs, torch_backend
from ._dispatch import select
from ._tracing import COMPILING, interception


def evaluate(spec: Spec, inputs: Inputs) -> Tensor:
    """Compute `spec` on validated inputs, paying for autograd only if it is needed.

    An intercepted call runs the plain expression, which torch can trace and differentiate.
    """
    intercepted = interception(inputs)
    backend = select(inputs[0].device, intercepted)
    wanted = (inputs[0].requires_grad or inputs[-1].requires_grad) and torch.is_grad_enabled()
    if wanted and not intercepted:
        return _record(*inputs, (spec, backend))
    return backend.forward(spec, inputs)


def forward(ctx: Any, spec: Spec, inputs: Inputs, backend: Backend | None = None) -> Tensor:
    """The forward of a Function whose leading arguments are `inputs`. It keeps only those."""
    ctx.spec = spec
    ctx.backend = backend = backend or select(inputs[0].device, interception(inputs))
    ctx.save_for_backward(*inputs)
    return backend.forward(spec, inputs)


def backward(ctx: Any, grad: Tensor) -> Gradients:
    """The backward that goes with `forward`."""
    spec, inputs, needs = ctx.spec, ctx.saved_tensors, ctx.needs_input_grad
    needs, others = needs[: len(inputs)], needs[len(inputs) :]
    intercepted = interception((grad, *inputs))
    if intercepted == COMPILING:
        grads = torch_backend.backward(spec, inputs, grad, needs)
    elif intercepted:
        grads = _differentiable_backward(spec, needs, grad, *inputs)
    elif torch.is_grad_enabled():
        grads = FusedGradient.apply(spec, ctx.backend, needs, grad, *inputs)
    else:
        grads = ctx.backend.backward(spec, inputs, grad, needs)
    return grads + (None,) * len(others)


class FusedActivation(Function):
    """The graph node of every plain function. It takes the inputs, then (spec, backend)."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        spec, backend = args[-1]
        return forward(ctx, spec, args[:-1], backend)

    backward = staticmethod(backward)


# Function.apply's Python part only serves torch.func, which never gets this far.
_record: Callable[..., Tensor] = super(Function, FusedActivation).apply


class FusedGradient(Function):
    """The first derivative under create_graph: the backend's values, differentiated by torch."""

    @staticmethod
    def forward(
        ctx: Any, spec: Spec, backend: Backend, needs: Sequence[bool], grad: Tensor, *inputs: Tensor
    ) -> Gradients:
        ctx.function = partial(_differentiable_backward, spec, needs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(grad, *inputs)
        return backend.backward(spec, inputs, grad, tuple(needs))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Gradients:
        grads = _pull_back(ctx.function, ctx.saved_tensors, cotangents, ctx.needs_input_grad[3:])
        return (None, None, None, *grads)


def _differentiable_backward(
    spec: Spec, needs: Sequence[bool], grad: Tensor, *inputs: Tensor
) -> Gradients:
    return _pull_back(lambda *xs: (torch_backend.forward(spec, xs),), inputs, (grad,), needs)


def _pull_back(
    function: Callable[..., Gradients],
    operands: Inputs,
    cotangents: Gradients,
    needs: Sequence[bool],
) -> Gradients:
    """The vector-Jacobian product of `function`, differentiable if gradients are enabled."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views give partial derivatives even if one operand was computed from another.
        operands = tuple(x.view_as(x) if x.requires_grad else x for x in operands)
        results = function(*operands)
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
