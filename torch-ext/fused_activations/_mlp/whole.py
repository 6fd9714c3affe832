"""The operation behind `gated_mlp`, `mlp` and fused modules: it joins the halves of an MLP."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from .._core.spec import Spec
from .._core.tensors import Run, Tensors, as_dtype, autocast_dtype, linear_dtype
from .._host.autograd import direct_apply
from .._pointwise import forms
from .._pointwise.autograd import ACTIVATE, Gradients, gradients, no_gradients
from .._pointwise.forms import Flags
from .._quantized import fp8_cache
from .._runtime.backends import Backend
from .._runtime.last_plan import LastPlan
from .._runtime.operation import Operation, Plan
from . import on_triton, recomputation, tiled
from .adapted_linear import adapted_linear, record_adapted_linear
from .gated_linear import plan_gated_linear, record_gated_linear
from .projections import PROJECT, ProjectSettings, apply_projections
from .saving import as_linear_saves
from .settings import MLP, Keep, activation_of
from .validation import check_tensors
from .vendor import project


def is_short(x: Tensor, weight: Tensor) -> bool:
    """Whether the host would set the pace of training. `F.linear` then has the quicker backward.

    Only sizes may decide this, because a checkpoint's recomputation must save what its forward did.
    """
    tokens = _tokens(x)
    return tokens < 1024 or tokens * weight.numel() < 2**34


def plan_mlp(
    spec: Spec, biased: Flags, keep: Keep, tensors: Tensors, adapters: tuple[Any, ...] = ()
) -> Plan[MLP]:
    """settings.py gives the order of the tensors. `adapters` holds the last fields of `MLP`."""
    request = (spec, biased, keep, adapters)
    if (plan := _last.recall(request, tensors)) is not None:
        return plan
    # Autocast is part of the request because it decides which mixtures of dtypes are valid.
    autocast = autocast_dtype(tensors[0].device) if isinstance(tensors[0], Tensor) else None
    plan = WHOLE_MLP.plan((*request, autocast), tensors)
    if autocast is None:
        _last.note(request, tensors, plan)
    return plan


class WholeMLP(Operation[MLP]):
    is_composite = True

    def check(self, request: tuple[Spec, Flags, Keep, Any, object], tensors: Tensors) -> MLP:
        spec, biased, keep, adapters, _ = request
        mlp = MLP(forms.initial(spec, len(biased)), biased, keep, *adapters)
        check_tensors(mlp, tensors)
        return mlp

    def expression(self, mlp: MLP, tensors: Tensors) -> Tensors:
        spec, saves_fp8 = mlp.activation.spec, mlp.keep is Keep.FP8
        operands = project(mlp, tensors) + tensors[mlp.down_index() :]
        if mlp.down_reducers:
            (product,) = ACTIVATE.call(spec, operands[: len(mlp.biased)])
            return (adapted_linear(None, product, mlp.down(tensors)),)
        if len(tensors) == mlp.down_index():
            return fp8_cache.activate_operation(saves_fp8).call(spec, operands)
        return plan_gated_linear(spec, len(mlp.biased), operands, saves_fp8).call(operands)

    def prepare(self, plan: Plan[MLP], tensors: Tensors) -> Run:
        mlp, count = plan.settings, plan.settings.down_index()
        dtype = linear_dtype(tensors[0].dtype, tensors[0].device)
        unconverted = [x.is_floating_point() and x.dtype is not dtype for x in tensors]
        if any(unconverted):
            if any(unconverted[1:]) and not (plan.in_graph or mlp.keep is Keep.INPUT):
                return partial(self.expression, mlp)  # Autocast caches its conversions of weights.
            return lambda tensors: plan.run_on_others(_converted(tensors))
        if plan.in_graph:
            return super().prepare(plan, tensors)
        if mlp.keep is Keep.INPUT and _tokens(tensors[0]) > recomputation.TILE_TOKENS:
            return partial(tiled.forward, plan)
        first_half = PROJECT.derive(plan, tensors[:count], ProjectSettings, False).run
        if len(tensors) == count:
            return first_half
        if mlp.down_reducers:
            return lambda tensors: (
                adapted_linear(plan, first_half(tensors[:count])[0], mlp.down(tensors)),
            )
        down: Run = _linear
        if plan.backend is Backend.TRITON:
            down = on_triton.linear(mlp.product_shape(tensors), tensors[count:], down)
        return lambda tensors: down(first_half(tensors[:count]) + tensors[count:])

    def for_compiler(self, mlp: MLP) -> Run | None:
        return None if mlp.keep is Keep.INPUT else partial(_in_plain_torch, mlp)

    def empty_results(self, mlp: MLP, tensors: Tensors) -> list[Tensor]:
        *leading, width = mlp.product_shape(tensors)
        down = tensors[mlp.down_index() :]
        return [tensors[0].new_empty(*leading, down[0].shape[0] if down else width)]

    def record(self, plan: Plan[MLP], tensors: Tensors) -> Tensors:
        mlp, count = plan.settings, plan.settings.down_index()
        saves_less = mlp.keep is Keep.INPUT or mlp.down_reducers
        if not (saves_less or plan.in_graph) and is_short(*tensors[:2]):
            return self.expression(mlp, tensors)
        # Like `F.linear`, we save a dense copy of a strided x, which the caller may then write to.
        tensors = (tensors[0].contiguous(), *tensors[1:])
        if mlp.keep is Keep.INPUT:
            tensors = tuple(map(as_linear_saves, tensors))
            shape = (*tensors[0].shape[:-1], tensors[count].shape[0])
            plan = self.derive(plan, tensors)
            return (recomputation.record(plan, tensors, tiled.TILED_BACKWARD, shape),)
        first, down = tuple(map(as_linear_saves, tensors[:count])), tensors[count:]
        needs_grad = any([x.requires_grad for x in first])
        projecting = PROJECT.derive(plan, first, ProjectSettings, needs_grad)
        if not needs_grad:  # Saving the product takes one tensor, and nothing else is needed.
            return (_project_down(plan, mlp, projecting.run(first)[0], tensors),)
        product, *rest = apply_projections(*first, projecting)
        projections, saves_fp8 = tuple(rest), mlp.keep is Keep.FP8
        activation = ACTIVATE.derive(plan, projections, activation_of)
        if mlp.down_reducers:
            adapted = mlp.down(tensors)
            return (record_adapted_linear(activation, projections, adapted, saves_fp8, product),)
        if down:
            return (record_gated_linear(activation, projections, down, saves_fp8, product),)
        return (_apply_known_value(*projections, (activation, saves_fp8, product)),)


WHOLE_MLP, _last = WholeMLP("mlp"), LastPlan()


def _tokens(x: Tensor) -> int:
    return x.shape[:-1].numel()


def _converted(tensors: Tensors) -> Tensors:
    """The tensors as autocast would give them to `F.linear`."""
    dtype = linear_dtype(tensors[0].dtype, tensors[0].device)
    return tuple([as_dtype(x, dtype) if x.is_floating_point() else x for x in tensors])


def _linear(tensors: Tensors) -> Tensors:
    return (F.linear(*tensors),)


def _in_plain_torch(mlp: MLP, tensors: Tensors) -> Tensors:
    (product,) = PROJECT.expression(ProjectSettings(mlp, keeps=False), tensors)
    return (_project_down(None, mlp, product, tensors),)


def _project_down(plan: Plan[MLP] | None, mlp: MLP, product: Tensor, tensors: Tensors) -> Tensor:
    down = tensors[mlp.down_index() :]
    if mlp.down_reducers:
        return adapted_linear(plan, product, mlp.down(tensors))
    return F.linear(product, *down) if down else product


class KnownValue(Function):
    """Records an activation whose value has been computed along with its inputs."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        inputs, (ctx.plan, ctx.saves_fp8, value) = args[:-1], args[-1]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(fp8_cache.compress(ctx.plan, inputs) if ctx.saves_fp8 else inputs))
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Gradients:
        if grad is None:
            return no_gradients(ctx)
        saved = ctx.saved_tensors
        inputs = fp8_cache.restore(ctx.plan, saved) if ctx.saves_fp8 else saved
        return gradients(ctx.plan, inputs, ctx.needs_input_grad, (True,), (grad,))


_apply_known_value = direct_apply(KnownValue)
