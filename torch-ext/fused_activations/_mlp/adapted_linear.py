"""The second half of an MLP whose down projection has adapters, without saving their input.

It takes matrices. The adapters' reduced input comes out of the same Function as the activation, so
that backward can recompute the activation for the reducers' gradients.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from .._core.portable import portable
from .._core.spec import Spec
from .._core.tensors import Run, Tensors, without_autocast
from .._host.autograd import direct_apply
from .._pointwise.autograd import ACTIVATE, Gradients, no_gradients
from .._pointwise.forms import Flags, Form
from .._runtime.operation import Operation, Plan
from . import low_rank, saving
from .backprojection import backproject
from .deferral import deferred, placeholder
from .linear import is_transposed, weight_gradient
from .settings import Down, activation_of


def adapted_linear(plan: Plan[Any] | None, product: Tensor, down: Down[Tensor]) -> Tensor:
    """The down projection with its adapters. Autograd would save the product."""
    reduced = low_rank.reduce(plan, product, down.reducers, down.masks)
    term = low_rank.expand(reduced, down.expander[0], down.scaling, *down.bias)
    return torch.addmm(term, product, down.weight.t())


def record_adapted_linear(
    activation: Plan[Form], inputs: Tensors, down: Down[Tensor], saves_fp8: bool, product: Tensor
) -> Tensor:
    """The same, given the activation's inputs and its value. It saves only the inputs."""
    known = _Known(activation, saves_fp8, product, len(down.reducers), True)
    weight = saving.as_linear_saves(down.weight)
    stand_in, reduced = _apply(*inputs, weight, *down.reducers, *down.masks, known)
    rest = low_rank.expand(reduced, down.expander[0], down.scaling, *down.bias)
    return deferred(stand_in, rest, lambda: rest.addmm(product, weight.t()))


@portable
class ReducingSettings(NamedTuple):
    activation: Form
    saves_fp8: bool
    reducers: int


class ActivateAndReduce(Operation[ReducingSettings]):
    """For a down projection that has to be called as a module, such as a quantised one.

    Its tensors are the activation's inputs, the reducers and any masks. Its results are the
    activation's value and the reduced input.
    """

    is_composite = True

    def check(self, request: tuple[Spec, int, bool, int], tensors: Tensors) -> ReducingSettings:
        spec, count, saves_fp8, reducers = request
        return ReducingSettings(ACTIVATE.check(spec, tensors[:count]), saves_fp8, reducers)

    def expression(self, settings: ReducingSettings, tensors: Tensors) -> Tensors:
        inputs, reducers, masks = _parts(settings, tensors)
        (product,) = ACTIVATE.call(settings.activation.spec, inputs)
        return product, low_rank.reduce(None, product, reducers, masks)

    def prepare(self, plan: Plan[ReducingSettings], tensors: Tensors) -> Run:
        return partial(self._run, plan)

    def _run(self, plan: Plan[ReducingSettings], tensors: Tensors) -> Tensors:
        inputs, reducers, masks = _parts(plan.settings, tensors)
        (product,) = ACTIVATE.derive(plan, inputs, activation_of).run(inputs)
        return product, low_rank.reduce(plan, product, reducers, masks)

    def record(self, plan: Plan[ReducingSettings], tensors: Tensors) -> Tensors:
        (inputs, reducers, _), saves_fp8 = _parts(plan.settings, tensors), plan.settings.saves_fp8
        if not any([x.requires_grad for x in inputs]):  # Saving the product takes one tensor.
            return self._run(plan, tensors)
        activation = ACTIVATE.derive(plan, inputs, activation_of)
        with torch.no_grad():
            (product,) = activation.run(inputs)
        return _apply(*tensors, _Known(activation, saves_fp8, product, len(reducers), False))


ACTIVATE_AND_REDUCE = ActivateAndReduce("activate_and_reduce")


def _parts(settings: ReducingSettings, tensors: Tensors) -> tuple[Tensors, Tensors, Tensors]:
    count = len(settings.activation.operand_counts)
    end = count + settings.reducers
    return tensors[:count], tensors[count:end], tensors[end:]


class _Known(NamedTuple):
    activation: Plan[Form]
    saves_fp8: bool
    product: Tensor
    reducers: int
    has_weight: bool


class AdaptedLinearForward(Function):
    """Takes the activation's inputs, any down weight, the reducers, any masks, and a `_Known`.

    It returns a placeholder for the product with the weight, or without one the activation's value.
    Its second result is the reduced input.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        ctx.activation, saves_fp8, product, reducers, has_weight = args[-1]
        count = len(ctx.activation.settings.operand_counts)
        inputs, others = args[:count], args[count:-1]
        ctx.bounds = start, end = int(has_weight), has_weight + reducers
        saving.save(ctx, inputs, saves_fp8, others)
        reduced = low_rank.reduce(ctx.activation, product, others[start:end], others[end:])
        first = product.detach()
        if has_weight:
            first = placeholder(product, (product.shape[0], others[0].shape[0]))
        ctx.results = (first.shape, first.dtype), (reduced.shape, reduced.dtype)
        return first, reduced

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Gradients:
        some = given[1] if given[0] is None else given[0]
        if some is None:
            return no_gradients(ctx)
        grad, reduced_grad = [
            some.new_zeros(shape, dtype=dtype) if each is None else each
            for each, (shape, dtype) in zip(given, ctx.results)
        ]
        count, (start, end) = len(ctx.activation.settings.operand_counts), ctx.bounds
        needed, trained = ctx.needs_input_grad[:count], ctx.needs_input_grad[count:]
        inputs, others, overwrites = saving.restore(ctx, needed, grad.dtype)
        weight, reducers, masks = others[:start], others[start:end], others[end:]
        grads = (grad.contiguous(), reduced_grad.contiguous())
        with without_autocast(grad.device):
            input_grads, product = backproject_adapted(
                ctx.activation, inputs, grads, weight, reducers, masks, needed, overwrites
            )
            results: list[Tensor | None] = [None] * len(trained)
            if weight and trained[0]:
                results[0] = weight_gradient(grads[0], product, is_transposed(weight[0]))
            if any(trained[start:end]):
                results[start:end] = low_rank.reducer_gradients(
                    ctx.activation, product, grads[1], reducers, masks
                )
        return *input_grads, *results


_apply = direct_apply(AdaptedLinearForward)


def backproject_adapted(
    activation: Plan[Form],
    inputs: Tensors,
    grads: tuple[Tensor, Tensor],
    weight: Tensors,
    reducers: Tensors,
    masks: Tensors,
    needed: Flags,
    overwrites: bool,
) -> tuple[Gradients, Tensor]:
    """`backproject`, from the gradients of the two results of `AdaptedLinearForward`."""
    grad, reduced_grad = grads
    factors: Tensors = (grad, *weight, reduced_grad, *reducers)
    if masks or not weight:
        total = grad.mm(*weight) if weight else grad
        factors = (low_rank.add_input_gradient(activation, total, reduced_grad, reducers, masks),)
        del total
    return backproject(activation, inputs, factors, needed, True, overwrites)
