"""`gated_linear`: an activation and the linear layer after it, without saving what is between."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from .._core import checks
from .._core.gating import Gating, gating_spec
from .._core.geometry import Dims
from .._core.portable import portable
from .._core.spec import Spec
from .._core.tensors import Run, Tensors, as_dtype, as_rows, autocast_dtype, linear_dtype
from .._host.autograd import direct_apply
from .._pointwise import forms
from .._pointwise.autograd import ACTIVATE, Gradients, no_gradients
from .._pointwise.forms import Form
from .._quantized import fp8_cache
from .._runtime.operation import Operation, Plan
from . import saving
from .backprojection import backproject
from .deferral import apply_deferring
from .linear import bias_gradient, is_transposed, weight_gradient
from .settings import activation_of


def gated_linear(
    gate: Tensor,
    up: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | Gating = "silu",
    *,
    cache_quantized_input: bool = False,
) -> Tensor:
    """`F.linear(gated(gate, up, activation), weight, bias)`.

    Backward saves gate, up and the weight, and recomputes the product. If neither gate nor up needs
    a gradient, it saves just their product, which is one tensor instead of two.

    Args:
        gate: The floating-point tensor to activate, of shape [..., width].
        up: The other factor, as for `gated`.
        weight: [outputs, width]. It follows autocast as in `F.linear`.
        bias: [outputs], or None.
        activation: A name or a `Gating`, as for `gated`.
        cache_quantized_input: Whether backward saves scaled FP8 copies of gate and up instead.

    Example:
        >>> fa.gated_linear(torch.ones(3, 8), torch.ones(3, 8), torch.ones(4, 8)).shape
        torch.Size([3, 4])
    """
    spec = gating_spec(activation)
    saves_fp8 = checks.flag("cache_quantized_input", cache_quantized_input)
    tensors = (gate, up, weight) if bias is None else (gate, up, weight, bias)
    return plan_gated_linear(spec, 2, tensors, saves_fp8).call(tensors)[0]


def plan_gated_linear(
    spec: Spec, input_count: int, tensors: Tensors, saves_fp8: bool
) -> Plan[LinearSettings]:
    """A single input has no up, unless the spec splits it along its last dimension."""
    # Autocast is part of the request because it decides which mixtures of dtypes are valid.
    autocast = isinstance(tensors[0], Tensor) and autocast_dtype(tensors[0].device) is not None
    return GATED_LINEAR.plan((spec, input_count, saves_fp8, autocast), tensors)


@portable
class LinearSettings(NamedTuple):
    activation: Form
    saves_fp8: bool


class GatedLinear(Operation[LinearSettings]):
    """Its tensors are the activation's inputs, then the weight, then the bias if there is one."""

    is_composite = True

    def check(self, request: tuple[Spec, int, bool, bool], tensors: Tensors) -> LinearSettings:
        spec, count, saves_fp8, _ = request
        inputs, (weight, *bias) = tensors[:count], tensors[count:]
        form = ACTIVATE.check(spec, inputs)
        shape, dtype = forms.value_shape(form, inputs), form.product_dtype(inputs)
        device = inputs[0].device
        for name, x in zip(("weight", "bias"), (weight, *bias)):
            checks.floating(name, x)
            checks.device(name, x, device)
            if linear_dtype(x.dtype, device) is not linear_dtype(dtype, device):
                raise TypeError(f"{name} must have the dtype of gate · up, {dtype}, got {x.dtype}")
        if not shape or weight.dim() != 2 or weight.shape[1] != shape[-1]:
            raise ValueError(
                f"weight must have shape [outputs, the last size of gate · up], "
                f"got {tuple(weight.shape)} for a product of shape {shape}"
            )
        if bias and bias[0].shape != weight.shape[:1]:
            raise ValueError(
                f"bias must have shape ({weight.shape[0]},), got {tuple(bias[0].shape)}"
            )
        return LinearSettings(form, saves_fp8)

    def expression(self, settings: LinearSettings, tensors: Tensors) -> Tensors:
        form, count = settings.activation, len(settings.activation.operand_counts)
        operation = fp8_cache.activate_operation(settings.saves_fp8)
        return (F.linear(*operation.call(form.spec, tensors[:count]), *tensors[count:]),)

    def prepare(self, plan: Plan[LinearSettings], tensors: Tensors) -> Run:
        count = len(plan.settings.activation.operand_counts)
        return _Steps(ACTIVATE.derive(plan, tensors[:count], activation_of), count)

    def record(self, plan: Plan[LinearSettings], tensors: Tensors) -> Tensors:
        steps = cast(_Steps, plan.run)
        inputs, linear = tensors[: steps.input_count], tensors[steps.input_count :]
        if not (inputs[0].requires_grad or inputs[-1].requires_grad):
            # With gate and up frozen, saving their product takes one tensor instead of two.
            return plan.run(tensors)
        return (record_gated_linear(steps.activation, inputs, linear, plan.settings.saves_fp8),)


@dataclass
class _Steps:
    """The `run` of a plan: the activation of the first tensors, and then the linear layer."""

    activation: Plan[Form]
    input_count: int

    def __call__(self, tensors: Tensors) -> Tensors:
        (product,) = self.activation.run(tensors[: self.input_count])
        return (F.linear(product, *tensors[self.input_count :]),)


GATED_LINEAR = GatedLinear("gated_linear")


def record_gated_linear(
    activation: Plan[Form],
    inputs: Tensors,
    linear: Tensors,
    saves_fp8: bool,
    product: Tensor | None = None,
) -> Tensor:
    """The differentiable result. `product` is the activation's value, if that is already known."""
    weight, bias = saving.as_linear_saves(linear[0]), linear[1:]

    def compute() -> Tensor:
        # Autocast would cache its own conversion, which has no graph here, for later calls.
        converted = (weight, as_dtype(bias[0], weight.dtype)) if bias else (weight,)
        value = activation.run(inputs)[0] if product is None else product
        # F.linear may return a view, which could not be written to once it has left a Function.
        return F.linear(value, *converted).detach()

    def shape() -> Dims:
        return (*forms.value_shape(activation.settings, inputs)[:-1], weight.shape[0])

    return apply_deferring(
        _apply, (*inputs, weight, *bias, activation, saves_fp8), compute, shape, weight
    )


class GatedLinearForward(Function):
    """Saves the activation's inputs and the weight. Its last argument computes its result."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        ctx.activation, saves_fp8, compute = args[-3:]
        count = len(ctx.activation.settings.operand_counts)
        saving.save(ctx, args[:count], saves_fp8, args[count : count + 1])
        return compute()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Gradients:
        if grad is None:
            return no_gradients(ctx)
        activation, count = ctx.activation, len(ctx.activation.settings.operand_counts)
        needed, (weight_needed, *rest) = ctx.needs_input_grad[:count], ctx.needs_input_grad[count:]
        inputs, (weight,), overwrites = saving.restore(ctx, needed, grad.dtype)
        rows = as_rows(grad).contiguous()
        input_grads, product = backproject(
            activation, inputs, (rows, weight), needed, weight_needed, overwrites
        )
        weight_grad = None
        if weight_needed:
            weight_grad = weight_gradient(rows, as_rows(product), is_transposed(weight))
        # Of the remaining arguments, only the bias can need a gradient.
        others = [bias_gradient(rows, rows.dtype) if flag else None for flag in rest]
        return *input_grads, weight_grad, *others


_apply = direct_apply(GatedLinearForward)
