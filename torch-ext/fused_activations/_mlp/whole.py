"""The operation behind `gated_mlp`, `mlp` and fused modules: it joins the halves of an MLP."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled
from torch.autograd import Function

from .._core import checks
from .._core.spec import Spec
from .._core.tensors import Run, Tensors, as_dtype, autocast_dtype
from .._host.autograd import direct_apply
from .._pointwise import forms, on_torch
from .._pointwise.autograd import ACTIVATE, Gradients, gradients, spread
from .._pointwise.forms import Flags
from .._quantized import fp8_cache
from .._runtime.backends import Backend
from .._runtime.modes import EAGER
from .._runtime.operation import Operation, Plan
from . import on_triton, tiled
from .deferral import apply_deferring
from .gated_linear import plan_gated_linear, record_gated_linear
from .linear import linear_dtype
from .projections import PROJECT, ProjectSettings, apply_projections, project
from .settings import MLP, Keep, activation_of


def is_short(x: Tensor, weight: Tensor) -> bool:
    """Whether the host would set the pace of training. `F.linear` then has the quicker backward.

    Only sizes may decide this, because a checkpoint's recomputation must save what its forward did.
    """
    tokens = _tokens(x)
    return tokens < 1024 or tokens * weight.numel() < 2**34


def plan_mlp(spec: Spec, biased: Flags, keep: Keep, tensors: Tensors) -> Plan[MLP]:
    """settings.py gives the order of the tensors."""
    # Autocast is part of the request because it decides which mixtures of dtypes are valid.
    autocast = autocast_dtype(tensors[0].device) if isinstance(tensors[0], Tensor) else None
    return WHOLE_MLP.plan((spec, biased, keep, autocast), tensors)


class WholeMLP(Operation[MLP]):
    is_composite = True

    def check(self, request: tuple[Spec, Flags, Keep, object], tensors: Tensors) -> MLP:
        spec, biased, keep, _ = request
        names = ["gate_weight", "up_weight"][-len(biased) :]
        names += [name.replace("weight", "bias") for name, flag in zip(names, biased) if flag]
        _check_tensors(["x", *names, "down_weight", "down_bias"], tensors, bool(spec.layout))
        return MLP(forms.initial(spec, len(biased)), biased, keep)

    def expression(self, mlp: MLP, tensors: Tensors) -> Tensors:
        spec, saves_fp8 = mlp.activation.spec, mlp.keep is Keep.FP8
        operands = project(mlp, tensors) + tensors[mlp.first_half() :]
        if len(tensors) == mlp.first_half():
            return fp8_cache.activate_operation(saves_fp8).call(spec, operands)
        return plan_gated_linear(spec, len(mlp.biased), operands, saves_fp8).call(operands)

    def prepare(self, plan: Plan[MLP], tensors: Tensors) -> Run:
        mlp, count = plan.settings, plan.settings.first_half()
        dtype = linear_dtype(tensors[0].dtype, tensors[0].device)
        if any([x.dtype is not dtype for x in tensors]):
            converts_weights = any([x.dtype is not dtype for x in tensors[1:]])
            if converts_weights and not (plan.in_graph or mlp.keep is Keep.INPUT):
                return partial(self.expression, mlp)  # Autocast caches its conversions of weights.
            return lambda tensors: plan.run_on_others(_converted(tensors))
        if plan.in_graph:
            return super().prepare(plan, tensors)
        if mlp.keep is Keep.INPUT and _tokens(tensors[0]) > tiled.TILE_TOKENS:
            return partial(tiled.forward, plan)
        first_half = PROJECT.derive(plan, tensors[:count], ProjectSettings, False).run
        if len(tensors) == count:
            return first_half
        down: Run = lambda operands: (F.linear(*operands),)  # noqa: E731
        if plan.backend is Backend.TRITON:
            down = on_triton.linear(mlp.product_shape(tensors), tensors[count:], down)
        return lambda tensors: down(first_half(tensors[:count]) + tensors[count:])

    def for_compiler(self, mlp: MLP) -> Run | None:
        return None if mlp.keep is Keep.INPUT else partial(_in_plain_torch, mlp)

    def empty_results(self, mlp: MLP, tensors: Tensors) -> list[Tensor]:
        *leading, width = mlp.product_shape(tensors)
        down = tensors[mlp.first_half() :]
        return [tensors[0].new_empty(*leading, down[0].shape[0] if down else width)]

    def record(self, plan: Plan[MLP], tensors: Tensors) -> Tensors:
        mlp, count = plan.settings, plan.settings.first_half()
        if not (mlp.keep is Keep.INPUT or plan.in_graph) and is_short(*tensors[:2]):
            return self.expression(mlp, tensors)
        # Like `F.linear`, we save a dense copy of a strided x, which the caller may then write to.
        tensors = (tensors[0].contiguous(), *tensors[1:])
        if mlp.keep is Keep.INPUT:
            tensors = _converted(tensors)
            return (_record_tiled(self.derive(plan, tensors), tensors),)
        first, down = _converted(tensors[:count]), tensors[count:]
        needs_grad = any([x.requires_grad for x in first])
        projecting = PROJECT.derive(plan, first, ProjectSettings, needs_grad)
        if not needs_grad:  # Saving the product takes one tensor, and nothing else is needed.
            return (F.linear(projecting.run(first)[0], *down),)
        product, *rest = apply_projections(*first, projecting)
        projections, saves_fp8 = tuple(rest), mlp.keep is Keep.FP8
        activation = ACTIVATE.derive(plan, projections, activation_of)
        if down:
            return (record_gated_linear(activation, projections, down, saves_fp8, product),)
        return (_apply_known_value(*projections, (activation, saves_fp8, product)),)


WHOLE_MLP = WholeMLP("mlp")


def _check_tensors(names: list[str], tensors: Tensors, packed: bool) -> None:
    given, x = dict(zip(names, tensors)), tensors[0]
    for name, tensor in given.items():
        checks.floating(name, tensor)
        checks.device(name, tensor, x.device, "x")
        if linear_dtype(tensor.dtype, x.device) is not linear_dtype(x.dtype, x.device):
            raise TypeError(f"{name} must have the dtype of x, {x.dtype}, got {tensor.dtype}")
        if name.endswith("weight") and tensor.dim() != 2:
            raise ValueError(f"{name} must be a matrix, got shape {tuple(tensor.shape)}")
    if x.dim() == 0:
        raise ValueError("x must have at least one dimension, got a 0-d tensor")
    if packed:
        checks.packed(names[1], tensors[1], 0)
    rows, outputs = tensors[1].shape[0], given.get("down_weight", x).shape[0]
    for name, tensor in list(given.items())[1:]:
        if name.startswith("down"):
            shape, source = (outputs, rows // 2 if packed else rows), names[1]
        else:
            shape, source = (rows, x.shape[-1]), "x" if name == names[1] else names[1]
        if name.endswith("bias"):
            shape, source = shape[:1], name.replace("bias", "weight")  # type: ignore[assignment]
        if tensor.shape != shape:
            raise ValueError(
                f"{name} must have shape {shape}, to match {source} of shape "
                f"{tuple(given[source].shape)}, got {tuple(tensor.shape)}"
            )


def _tokens(x: Tensor) -> int:
    return x.shape[:-1].numel()


def _converted(tensors: Tensors) -> Tensors:
    """The tensors as autocast would give them to `F.linear`."""
    dtype = linear_dtype(tensors[0].dtype, tensors[0].device)
    return tuple([as_dtype(x, dtype) for x in tensors])


def _keeping_projections(mlp: MLP) -> MLP:
    return MLP(mlp.activation, mlp.biased, Keep.PROJECTIONS)


def _in_plain_torch(mlp: MLP, tensors: Tensors) -> Tensors:
    (product,) = on_torch.expression(mlp.activation, project(mlp, tensors))
    down = tensors[mlp.first_half() :]
    return (F.linear(product, *down) if down else product,)


class KnownValue(Function):
    """Records an activation whose value has been computed along with its inputs."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        inputs, (ctx.plan, ctx.saves_fp8, value) = args[:-1], args[-1]
        ctx.save_for_backward(*(fp8_cache.compress(ctx.plan, inputs) if ctx.saves_fp8 else inputs))
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        saved = ctx.saved_tensors
        inputs = fp8_cache.restore(ctx.plan, saved) if ctx.saves_fp8 else saved
        return gradients(ctx.plan, inputs, ctx.needs_input_grad, (True,), (grad,))


def _record_tiled(plan: Plan[MLP], tensors: Tensors) -> Tensor:
    def compute() -> Tensor:
        return plan.run(tensors)[0].detach()  # It may be a view, like the result of F.linear.

    down_weight = tensors[plan.settings.first_half()]
    return apply_deferring(
        _apply_save_input, (*tensors, plan), compute, tensors[0].size, down_weight
    )


class SaveInput(Function):
    """For keep="input". Its last argument computes its result."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        ctx.plan, compute = args[-2:]
        ctx.save_for_backward(*args[:-2])
        return compute()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        tensors, needed, create_graph = ctx.saved_tensors, ctx.needs_input_grad, is_grad_enabled()
        if not create_graph:
            operands = (*tensors, grad)
            tiles = tiled.TILED_BACKWARD.derive(
                ctx.plan, operands, tiled.TiledSettings, needed[:-2]
            )
            if tiles.mode is EAGER:
                return spread(tiles.run(operands), needed)
        # The gradients must be differentiable, or batched. Views tell a tensor's uses apart.
        with torch.enable_grad():
            views = tuple([x.view_as(x) for x in tensors])
            (out,) = WHOLE_MLP.derive(ctx.plan, views, _keeping_projections).call(views)
        sources = [x for x, flag in zip(views, needed) if flag]
        return spread(torch.autograd.grad(out, sources, grad, create_graph=create_graph), needed)


_apply_known_value, _apply_save_input = direct_apply(KnownValue), direct_apply(SaveInput)
