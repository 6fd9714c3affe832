"""The differentiation rules, which all activations, orders and backends share.

Each Function here takes some tensors followed by their plan, and saves nothing but those tensors.
The derivative of a form is another form, so the same few rules serve at every depth.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Optional

from torch import Tensor
from torch.autograd import Function

from .._core import checks
from .._core.carried import Carried
from .._core.geometry import Dims
from .._core.recurrences import scaled
from .._core.spec import Options, Spec
from .._core.tensors import Run, Tensors, as_dtype
from .._host.autograd import apply_under_transforms, direct_apply
from .._host.checkpointing import apply_saving_outputs
from .._host.torch_state import unwrap_if_dead
from .._runtime.modes import EAGER
from .._runtime.operation import Plan
from . import batching, forms
from .forms import Flags, Form
from .operands import clamp_value, gate_stages, unpack, up_stages
from .operation import Pointwise

Gradients = tuple[Optional[Tensor], ...]


class Derivative(Pointwise):
    """Evaluates any form that has been derived from a user's call."""

    def record(self, plan: Plan[Form], tensors: Tensors) -> Tensors:
        return direct_apply(FusedDerivative)(*tensors, plan)

    def transform(self, plan: Plan[Form], tensors: Tensors) -> Tensors:
        return _apply_transformed(*tensors, plan)


class Rowwise(Derivative):
    """A step of an MLP. It broadcasts nothing, and on dense tensors serves any number of tokens."""

    def on_triton(self, form: Form, tensors: Tensors) -> Run:
        from . import on_triton  # This imports Triton, which may not be installed.

        is_dense = all([x.dim() and x.numel() and x.is_contiguous() for x in tensors])
        return (on_triton.prepare_rows if is_dense else on_triton.prepare)(form, tensors)


class Activate(Derivative):
    """A user's call, whose request is a `Spec`.

    Args:
        function: The Function that records it, and so decides what is saved for backward.
        gated_names: What error messages call the gate and up.
    """

    def __init__(
        self, name: str, function: type[Function], gated_names: tuple[str, ...] = ("gate", "up")
    ) -> None:
        super().__init__(name)
        self._apply, self._gated_names = direct_apply(function), gated_names

    def check(self, spec: Spec, tensors: Tensors) -> Form:
        inputs = tensors[: 1 if spec.layout else 2]
        checks.operands(("x",) if len(inputs) == 1 else self._gated_names, inputs)
        if spec.layout:
            checks.packed("x", tensors[0], spec.dim, spec.block)
            # Counted from the end, the dimension stays right when vmap adds one in front.
            if spec.dim >= 0:  # torch 2.8 cannot compile `_replace`.
                dim = spec.dim - tensors[0].dim()
                spec = Spec(spec.activation, spec.options, spec.layout, dim, block=spec.block)
        form = forms.initial(spec, len(tensors))
        if form.row_scaled:
            _check_row_scale(tensors[-1], forms.value_shape(form, inputs), tensors[0])
        return form

    def record(self, plan: Plan[Form], tensors: Tensors) -> Tensors:
        # DTensors are always saved as they are.
        apply = self._apply if plan.mode is EAGER else direct_apply(FusedActivation)
        return (apply(*tensors, plan),)

    def carry(self, form: Form, tensors: Tensors) -> Tensors:
        spec = form.spec
        gate, *others = unpack(spec, tensors[0]) + tensors[1:] if spec.layout else tensors
        gate, parameter = gate_stages(gate, spec.options, False)[1], spec.options.parameter
        if isinstance(gate, Carried):
            result = gate.activated(spec.activation, spec.order, parameter)
        else:
            result = activated(gate, spec.activation, spec.order, parameter)
        if others:
            result = clamp_value(result, spec.options, False)
            result = result * up_stages(others[0], spec.options, False)[1]
        if form.row_scaled:
            result = as_dtype(result * others[1], result.dtype)
        return (scaled(result, spec.options.scale),)


def activated(x: Tensor, name: str, order: int, parameter: float) -> Tensor:
    return ACTIVATE.call(Spec(name, Options(parameter=parameter), order=order), (x,))[0]


def _check_row_scale(column: Tensor, shape: Dims, gate: Tensor) -> None:
    """`column` is the caller's tensor with a last dimension of 1."""
    checks.floating("row_scale", column)
    checks.device("row_scale", column, gate.device)
    if not shape:
        raise ValueError("row_scale needs a result that has a row to scale, got 0-d tensors")
    if column.shape[:-1] != shape[:-1]:
        raise ValueError(
            f"row_scale must have the result's shape without its last dimension, {shape[:-1]}, "
            f"got {tuple(column.shape[:-1])}"
        )


def gradients(
    plan: Plan[Form], inputs: Tensors, needed: Flags, given: Flags, grads: Tensors
) -> Gradients:
    """What a backward returns, for a Function whose arguments begin with the plan's `inputs`.

    `needed` has a flag for each argument, and `grads` are the gradients of the `given` results.
    """
    if not grads:
        return (None,) * len(needed)
    tensors = inputs + grads
    derived = DERIVATIVE.derive(plan, tensors, forms.reverse, given, needed[: len(inputs)])
    results = derived.call(tensors)
    if len(results) == len(inputs):  # This is the usual case, and quicker than `spread`.
        return results + (None,) * (len(needed) - len(inputs))
    return spread(results, needed)


def no_gradients(ctx: Any) -> Gradients:
    """For a backward that got no gradient. Zeros would not do: an optimiser steps on those."""
    return (None,) * len(ctx.needs_input_grad)


def spread(results: Sequence[Tensor], needed: Flags) -> Gradients:
    """Put the results in the places that are needed, and None in the others."""
    remaining = iter(results)
    return tuple([next(remaining) if flag else None for flag in needed])


def _present(tensors: Gradients) -> tuple[Flags, Tensors]:
    return tuple([x is not None for x in tensors]), tuple([x for x in tensors if x is not None])


class FusedActivation(Function):
    """Runs a plan that has one result. The public Functions share its backward."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        inputs = args[:-1]
        ctx.plan = plan = args[-1]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        return plan.run(inputs)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Gradients:
        if grad is None:
            return no_gradients(ctx)
        return gradients(ctx.plan, ctx.saved_tensors, ctx.needs_input_grad, (True,), (grad,))


class FusedReLU(FusedActivation):
    """Saves the output instead, because relu has the same derivatives there as at its input."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        x, ctx.plan, contexts = args
        contexts.append(ctx)
        (out,) = ctx.plan.run((x,))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(out)
        return out


class ReLUSavingOutput(Activate):
    def record(self, plan: Plan[Form], tensors: Tensors) -> Tensors:
        if plan.mode is not EAGER:
            return super().record(plan, tensors)
        return (apply_saving_outputs(self._apply, *tensors, plan, []),)


class FusedDerivative(Function):
    """Runs a plan that may have several results, not all of which need be used."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensors:
        _save(ctx, args)
        return args[-1].run(args[:-1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        return gradients(ctx.plan, ctx.saved_tensors, ctx.needs_input_grad, *_present(grads))


def _save(ctx: Any, args: tuple[Any, ...]) -> None:
    ctx.plan = args[-1]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*args[:-1])


class Transformed(Function):
    """Runs any plan under torch.func or forward mode.

    Those need a `setup_context`, which would slow down the other Functions if they had one too.
    """

    @staticmethod
    def forward(*args: Any) -> Tensors:
        return args[-1].run_on_others(args[:-1])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        _save(ctx, inputs)
        ctx.save_for_forward(*inputs[:-1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        # The function that torch.func.vjp returns runs after its transform has ended.
        inputs = tuple(map(unwrap_if_dead, ctx.saved_tensors))
        return gradients(ctx.plan, inputs, ctx.needs_input_grad, *_present(grads))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensors:
        """Forward mode is off in here, and only a Function's `apply` turns it on again.

        Any other operation on these tensors would silently lose an outer transform's tangents.
        """
        given, present = _present(tangents[:-1])
        tensors = (*ctx.saved_tensors, *present)
        return DERIVATIVE.derive(ctx.plan, tensors, forms.forward, given).call(tensors)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> tuple[Tensors, int]:
        plan, tensors = args[-1], batching.batch_first(args[:-1], in_dims, info.batch_size)
        results = _apply_transformed(*batching.align_ranks(tensors), plan)
        return batching.like_samples(plan.settings, tensors, results), 0


_apply_transformed = apply_under_transforms(Transformed)

DERIVATIVE = Derivative("derivative")
ACTIVATE = Activate("activate", FusedActivation)
RELU_SAVING_OUTPUT = ReLUSavingOutput("relu_saving_output", FusedReLU)
