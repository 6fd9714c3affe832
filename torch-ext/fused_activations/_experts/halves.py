"""The two halves of the experts, forward and backward, as sequences of steps.

The first goes from the tokens to the packed projection, and the second from there to the output.
Backward gathers again what it needs, so that only the projection has to be saved. Since a step is
differentiable where it has to be, so are these gradients.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._core.tensors import Tensors, without_autocast
from .._host.autograd import direct_apply
from .._mlp import saving
from .._mlp.linear import is_transposed
from .._mlp.settings import Keep
from .._pointwise.autograd import Gradients, no_gradients
from .._pointwise.forms import Flags
from .._quantized.formats import has_row_scales
from .._runtime.operation import Plan
from .activation import ACTIVATE_ROWS, RowSettings
from .grouped import correlate, multiply, multiply_tokens
from .routing import COMBINE, Routing, gather
from .settings import Experts


def second_half(plan: Plan[Experts], routing: Routing, tensors: Tensors) -> Tensor:
    """The tensors are the projection, the routing weights, the down weight and any biases."""
    (projection, weights, down_weight), (bias, down_bias) = (
        tensors[:3],
        plan.settings.biases(tensors),
    )
    operands = (projection, weights, routing.order, routing.owners, *bias)
    (product,) = ACTIVATE_ROWS.derive(plan, operands, _row_settings).run(operands)
    biasing = (routing.owners, weights, *down_bias) if down_bias else ()
    rows = multiply(plan, product, down_weight, routing)
    return COMBINE.step(plan, rows, routing.position, *biasing)[0]


def _row_settings(settings: Any, *options: bool) -> RowSettings:
    experts = getattr(settings, "forward", settings)  # A tiled backward has the settings inside.
    return RowSettings(experts.activation, experts.biased[0], *options)


def first_half_gradients(
    plan: Plan[Any],
    routing: Routing,
    x: Tensor,
    weight: Tensor,
    grad: Tensor,
    needed: Flags,
    transposed: bool,
) -> Gradients:
    """Those of x and of the packed weight."""
    x_grad = weight_grad = None
    if needed[0]:
        (x_grad,) = COMBINE.step(plan, multiply(plan, grad, weight.mT, routing), routing.position)
    if needed[1]:
        rows = gather(plan, x, routing)
        weight_grad = _weight_gradient(plan, grad, rows, routing, transposed)
    return x_grad, weight_grad


def second_half_gradients(
    plan: Plan[Any],
    experts: Experts,
    routing: Routing,
    tensors: Tensors,
    grad: Tensor,
    needed: Flags,
    overwrites: bool,
) -> tuple[Any, ...]:
    """Those of `second_half`'s tensors. With `overwrites`, the projection may be written over."""
    (projection, weights, down_weight), (bias, down_bias) = tensors[:3], experts.biases(tensors)
    rows = gather(plan, grad, routing)
    operands = (projection, weights, routing.order, routing.owners, *bias)
    operands += (multiply(plan, rows, down_weight.mT, routing),)
    activating = ACTIVATE_ROWS.derive(plan, operands, _row_settings, True, overwrites)
    weights_grad, projection_grad, product = activating.call(operands)
    transposed = is_transposed(down_weight)
    down_grad = _weight_gradient(plan, rows, product, routing, transposed) if needed[2] else None
    bias_grads: Gradients = ()
    if bias:
        ones = grad.new_ones(rows.shape[0])
        bias_grads += (_sums(plan, ones, projection_grad, routing) if needed[3] else None,)
    if down_bias:
        by_row = weights.flatten().index_select(0, routing.order).to(grad.dtype)
        bias_grads += (_sums(plan, by_row, rows, routing) if needed[-1] else None,)
        chosen = routing.owners[routing.position].clamp(min=0).long()
        scores = grad.mm(down_bias[0].t()).gather(1, chosen).to(weights.dtype)
        weights_grad = weights_grad + torch.where(routing.position >= 0, scores, 0)
    grads = (projection_grad, weights_grad, down_grad, *bias_grads)
    return tuple([each if flag else None for each, flag in zip(grads, needed)])


def _weight_gradient(
    plan: Plan[Any], grad: Tensor, rows: Tensor, routing: Routing, transposed: bool
) -> Tensor:
    """It is laid out like the weight, because autograd would otherwise copy it."""
    if transposed:
        return correlate(plan, rows, grad, routing).mT
    return correlate(plan, grad, rows, routing)


def _sums(plan: Plan[Any], factors: Tensor, rows: Tensor, routing: Routing) -> Tensor:
    """Each expert's weighted sum of its rows. Eight equal columns are aligned for fast products."""
    return correlate(plan, factors[:, None].repeat(1, 8), rows, routing)[:, 0].contiguous()


class FirstHalf(Function):
    """Like `F.linear`, it saves x only for the weight's gradient, and the weight only for x's."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, routing: Routing, plan: Plan[Experts]
    ) -> Tensor:
        ctx.plan, ctx.transposed = plan, is_transposed(weight)
        ctx.set_materialize_grads(False)
        saved = x if weight.requires_grad else None, weight if x.requires_grad else None
        ctx.save_for_backward(*saved, *routing)
        return multiply_tokens(plan, x, weight, routing)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Gradients:
        if grad is None:
            return no_gradients(ctx)
        (x, weight, *routing), needed = ctx.saved_tensors, ctx.needs_input_grad
        with without_autocast(grad.device):
            grads = first_half_gradients(
                ctx.plan, Routing(*routing), x, weight, grad.contiguous(), needed, ctx.transposed
            )
        return *grads, None, None


class SecondHalf(Function):
    """Takes `second_half`'s tensors, the routing, the plan, and a function for its result."""

    @staticmethod
    def forward(ctx: Any, projection: Tensor, *args: Any) -> Tensor:
        *others, routing, ctx.activation, compute = args
        saves_fp8 = ctx.activation.settings.keep is Keep.FP8
        if saves_fp8 and not has_row_scales(projection):  # A row without an expert has any values.
            projection = torch.where(routing.owners[:, None] >= 0, projection, 0)
        saving.save(ctx, (projection,), saves_fp8, (*routing, *others))
        return compute()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Gradients:
        if grad is None:
            return no_gradients(ctx)
        plan, needed = ctx.activation, ctx.needs_input_grad[:-3]
        projection, others, overwrites = saving.restore(ctx, (True,), grad.dtype)
        routing, tensors = Routing(*others[:4]), projection + others[4:]
        with without_autocast(grad.device):
            grads = second_half_gradients(
                plan, plan.settings, routing, tensors, grad.contiguous(), needed, overwrites
            )
        return *grads, None, None, None


apply_first_half, apply_second_half = direct_apply(FirstHalf), direct_apply(SecondHalf)
