"""A gated activation and the linear layer after it, without keeping their product for backward."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled
from torch.autograd import Function

from . import _checks, _forms, _fp8_cache
from ._autograd import call, evaluate, gradients
from ._backends import Backend, Gradients, Inputs, as_dtype, product_dtype
from ._backends.geometry import broadcast_shape
from ._compiling import in_graph
from ._forms import Flags, Form
from ._plans import Plan, plan_for
from ._signature import are_plain, signature
from ._spec import Spec

Outcome = tuple[tuple[int, ...], torch.dtype]  # The result's shape and dtype.


def evaluate_linear(
    spec: Spec,
    names: tuple[str, ...],
    inputs: Inputs,
    weight: Tensor,
    bias: Tensor | None,
    quantized: bool,
) -> Tensor:
    """`F.linear` of what `evaluate` gives. A packed input is split along its last dimension."""
    plan = plan_for(spec, names, inputs)
    outcome = _checked_outcome(plan, inputs, weight, bias)
    linear = (weight,) if bias is None else (weight, bias)
    # If neither input needs a gradient, the product is less to keep. A subclass has its own linear.
    recording = is_grad_enabled() and (inputs[0].requires_grad or inputs[-1].requires_grad)
    if recording and (plan.opaque or plan.compiling) and are_plain(inputs + linear):
        if plan.compiling:
            return _linear(plan.backend, inputs + linear, plan.spec, plan.form, quantized)[0]
        return _apply(plan, inputs, linear, quantized, outcome)
    return F.linear(evaluate(spec, names, inputs, "fp8" if quantized else "inputs"), *linear)


@in_graph
def _linear(backend: Backend, tensors: Inputs, spec: Spec, form: Form, quantized: bool) -> Inputs:
    inputs, linear = tensors[: len(form.widths)], tensors[len(form.widths) :]
    plan = Plan(spec, form, backend, inputs, signature(inputs))
    return (_apply(plan, inputs, linear, quantized, _checked_outcome(plan, inputs, *linear)),)


def _checked_outcome(plan: Plan, inputs: Inputs, weight: Tensor, bias: Any = None) -> Outcome:
    shape = tuple(inputs[0].shape)
    if plan.spec.layout:
        shape = (*shape[:-1], shape[-1] // 2)
    elif shape != inputs[1].shape:
        shape = broadcast_shape(inputs)
    dtype = _checks.linear(shape, product_dtype(plan.form, inputs), inputs[0].device, weight, bias)
    return (*shape[:-1], weight.shape[0]), dtype


def _apply(plan: Plan, inputs: Inputs, linear: Inputs, quantized: bool, outcome: Outcome) -> Tensor:
    weight, bias = (*linear, None)[:2]
    placeholder = _apply_keep(*inputs, weight, bias, plan, quantized, outcome)
    return _apply_fill(placeholder, plan, inputs, linear)


class GatedLinear(Function):
    """Keeps the tensors and has the whole backward, but returns a placeholder for `Fill`.

    Checkpointing stops recomputing once the last tensor has been saved. A single Function saves
    only after its forward, and so would repeat a matrix product that plain PyTorch skips.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        *inputs, weight, _, ctx.plan, ctx.quantized, (shape, dtype) = args
        ctx.save_for_backward(
            weight, *(_fp8_cache.keep(ctx.plan.backend, inputs) if ctx.quantized else inputs)
        )
        return weight.new_empty_strided(shape, (0,) * len(shape), dtype=dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        weight, *kept = ctx.saved_tensors
        inputs = _fp8_cache.restore(ctx.plan.backend, kept) if ctx.quantized else tuple(kept)
        needs = ctx.needs_input_grad[: len(inputs)]
        needs_weight, needs_bias = ctx.needs_input_grad[len(inputs) :][:2]
        leading, (outputs, width) = grad.shape[:-1], weight.shape
        rows = grad.reshape(math.prod(leading), outputs)
        # The weight is converted again, as autocast converted it, so that no copy is kept.
        product_grad = rows.mm(as_dtype(weight, grad.dtype)).view(*leading, width)
        weight_grad = None
        if needs_weight:
            *grads, product = _with_product(ctx.plan, inputs, product_grad, needs)
            weight_grad = rows.t().mm(as_dtype(product, grad.dtype).reshape(rows.shape[0], width))
        else:
            grads = list(gradients(ctx.plan, inputs, (True,), (product_grad,), needs))
        return *grads, weight_grad, rows.sum(0) if needs_bias else None, None, None, None


def _with_product(plan: Plan, inputs: Inputs, grad: Tensor, needs: Flags) -> tuple[Any, ...]:
    """The inputs' gradients, then the product, which may have been written over `grad`."""
    if plan.backend.RECOMPUTES and not is_grad_enabled():
        tensors = (*inputs, grad)
        both = plan.derive(tensors, _forms.recomputing, needs)
        if both.opaque:
            return both.run(tensors)
    product = call(plan.derive(inputs, _forms.same), inputs)
    return gradients(plan, inputs, (True,), (grad,), needs) + product


class Fill(Function):
    """Computes what the placeholder stands for. Autograd does not look into the tuples."""

    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, plan: Plan, inputs: Inputs, linear: Any) -> Tensor:
        # Autocast would cache its conversions, which have no graph here, for the weight's next use.
        linear = [as_dtype(x, placeholder.dtype) for x in linear]
        # A view, which F.linear may return, could not be written to once it has left a Function.
        return F.linear(plan.run(inputs)[0], *linear).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return grad, None, None, None


# torch.func, which needs the rest of `apply`, never gets this far.
_apply_keep = super(Function, GatedLinear).apply
_apply_fill = super(Function, Fill).apply
