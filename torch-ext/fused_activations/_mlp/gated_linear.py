"""`gated_linear`: a gated activation and the linear layer after it, without saving the product."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled
from torch.autograd import Function

from .._core import checks
from .._core.gating import Gating, gating_spec
from .._core.geometry import Dims, broadcast_shape
from .._core.portable import portable
from .._core.spec import Spec
from .._core.tensors import Run, Tensors, as_dtype, autocast_dtype
from .._host.autograd import direct_apply
from .._pointwise import forms
from .._pointwise.autograd import ACTIVATE, DERIVATIVE, Gradients, gradients, spread
from .._pointwise.forms import Flags, Form
from .._quantized import fp8_cache
from .._runtime.modes import EAGER
from .._runtime.operation import Operation, Plan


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
    return plan_gated_linear(spec, tensors, saves_fp8).call(tensors)[0]


def plan_gated_linear(spec: Spec, tensors: Tensors, saves_fp8: bool) -> Plan[LinearSettings]:
    """A packed input, which takes the place of gate and up, is split along its last dimension."""
    # Autocast is part of the request because it decides which mixtures of dtypes are valid.
    autocast = isinstance(tensors[0], Tensor) and autocast_dtype(tensors[0].device) is not None
    return GATED_LINEAR.plan((spec, saves_fp8, autocast), tensors)


@portable
class LinearSettings(NamedTuple):
    activation: Form
    saves_fp8: bool


class GatedLinear(Operation[LinearSettings]):
    """Its tensors are the activation's inputs, then the weight, then the bias if there is one."""

    is_composite = True

    def check(self, request: tuple[Spec, bool, bool], tensors: Tensors) -> LinearSettings:
        spec, saves_fp8, _ = request
        inputs, (weight, *bias) = _split(spec, tensors)
        form = ACTIVATE.check(spec, inputs)
        shape, dtype = _product_shape(spec, inputs), form.product_dtype(inputs)
        device = inputs[0].device
        for name, x in zip(("weight", "bias"), (weight, *bias)):
            checks.floating(name, x)
            checks.device(name, x, device)
            if _linear_dtype(x.dtype, device) is not _linear_dtype(dtype, device):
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
        spec = settings.activation.spec
        inputs, linear = _split(spec, tensors)
        (product,) = fp8_cache.activate_operation(settings.saves_fp8).call(spec, inputs)
        return (F.linear(product, *linear),)

    def prepare(self, plan: Plan[LinearSettings], tensors: Tensors) -> Run:
        inputs, _ = _split(plan.settings.activation.spec, tensors)
        return _Steps(ACTIVATE.derive(plan, inputs, _activation_of), len(inputs))

    def record(self, plan: Plan[LinearSettings], tensors: Tensors) -> Tensors:
        steps = cast(_Steps, plan.run)
        activation, count = steps.activation, steps.input_count
        inputs, linear = tensors[:count], tensors[count:]
        if not (inputs[0].requires_grad or inputs[-1].requires_grad):
            # With gate and up frozen, saving their product takes one tensor instead of two.
            return plan.run(tensors)
        placeholder = _apply_save(*tensors, activation, plan.settings.saves_fp8)
        return (_apply_forward(placeholder, activation, inputs, linear),)


@dataclass
class _Steps:
    """The `run` of a plan: the activation of the first tensors, and then the linear layer."""

    activation: Plan[Form]
    input_count: int

    def __call__(self, tensors: Tensors) -> Tensors:
        (product,) = self.activation.run(tensors[: self.input_count])
        return (F.linear(product, *tensors[self.input_count :]),)


GATED_LINEAR = GatedLinear("gated_linear")


def _activation_of(settings: LinearSettings) -> Form:
    return settings.activation


def _split(spec: Spec, items: Any) -> tuple[Any, Any]:
    """Separate what belongs to the activation's inputs from what belongs to the linear layer."""
    count = 1 if spec.layout else 2
    return items[:count], items[count:]


def _product_shape(spec: Spec, inputs: Tensors) -> Dims:
    shape = tuple(inputs[0].shape)
    if spec.layout:
        return (*shape[:-1], shape[-1] // 2)
    return shape if shape == inputs[1].shape else broadcast_shape(inputs)


def _linear_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype in which `F.linear` would compute with an operand of this one."""
    return dtype if dtype is torch.float64 else autocast_dtype(device) or dtype


class GatedLinearSave(Function):
    """Saves the tensors and does all of backward, but returns only a placeholder for the result.

    Checkpointing stops recomputing once the last tensor has been saved, and a Function saves only
    after its forward. A single Function would thus repeat a matrix product that PyTorch skips.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        ctx.activation, ctx.saves_fp8 = args[-2:]
        spec = ctx.activation.settings.spec
        inputs, (weight, *_) = _split(spec, args[:-2])
        saved = fp8_cache.compress(ctx.activation, inputs) if ctx.saves_fp8 else inputs
        ctx.save_for_backward(weight, *saved)
        shape = (*_product_shape(spec, inputs)[:-1], weight.shape[0])
        dtype = _linear_dtype(weight.dtype, weight.device)
        return weight.new_empty_strided(shape, (0,) * len(shape), dtype=dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        activation, (weight, *saved) = ctx.activation, ctx.saved_tensors
        inputs = fp8_cache.restore(activation, saved) if ctx.saves_fp8 else tuple(saved)
        needed, (weight_needed, *rest) = _split(activation.settings.spec, ctx.needs_input_grad)
        leading, (outputs, width) = grad.shape[:-1], weight.shape
        rows = grad.reshape(math.prod(leading), outputs)
        # Convert the weight again as autocast did, so that no converted copy has to be saved.
        product_grad = rows.mm(as_dtype(weight, grad.dtype)).view(*leading, width)
        weight_grad = None
        if weight_needed:
            input_grads, product = _gradients_and_product(activation, inputs, product_grad, needed)
            weight_grad = rows.t().mm(as_dtype(product, grad.dtype).reshape(rows.shape[0], width))
        else:
            input_grads = gradients(activation, inputs, needed, (True,), (product_grad,))
        # Of the remaining arguments, only the bias can need a gradient.
        return *input_grads, weight_grad, *[rows.sum(0) if flag else None for flag in rest]


def _gradients_and_product(
    activation: Plan[Form], inputs: Tensors, grad: Tensor, needed: Flags
) -> tuple[Gradients, Tensor]:
    """The product may be written over `grad`, except in a graph, whose operations must not."""
    if not is_grad_enabled():
        tensors, overwrite = (*inputs, grad), not activation.in_graph
        both = DERIVATIVE.derive(activation, tensors, forms.reverse_and_value, needed, overwrite)
        if both.mode is EAGER:
            results = both.run(tensors)
            return spread(results, needed), results[-1]
    (product,) = DERIVATIVE.derive(activation, inputs).call(inputs)
    return gradients(activation, inputs, needed, (True,), (grad,)), product


class GatedLinearForward(Function):
    """Computes the result for which the placeholder stands, and passes its gradient straight on.

    The other tensors come in tuples, so that autograd does not treat them as inputs.
    """

    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, activation: Any, inputs: Any, linear: Any) -> Tensor:
        # Autocast would cache its own conversions, which have no graph here, for later calls.
        linear = [as_dtype(x, placeholder.dtype) for x in linear]
        # F.linear may return a view, which could not be written to once it has left a Function.
        return F.linear(activation.run(inputs)[0], *linear).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return grad, None, None, None


_apply_save, _apply_forward = direct_apply(GatedLinearSave), direct_apply(GatedLinearForward)
