"""The operation behind `gated_experts` and fused experts."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.spec import Spec
from .._core.tensors import Run, Tensors, as_dtype, autocast_dtype, linear_dtype, widened
from .._host.aliases import with_own_storage
from .._host.torch_state import may_be_watched
from .._mlp import recomputation
from .._mlp.deferral import apply_deferring
from .._mlp.linear import is_transposed
from .._mlp.recomputation import TiledBackward, TiledSettings
from .._mlp.settings import Keep
from .._pointwise import forms
from .._pointwise.autograd import ACTIVATE
from .._runtime.modes import EAGER
from .._runtime.operation import Operation, Plan
from . import halves
from .grouped import multiply_tokens
from .routing import route
from .settings import Experts
from .validation import check_tensors


def plan_experts(
    spec: Spec, biased: tuple[bool, bool], keep: Keep, tensors: Tensors
) -> Plan[Experts]:
    """settings.py gives the order of the tensors."""
    # Autocast is part of the request because it decides which mixtures of dtypes are valid.
    autocast = autocast_dtype(tensors[0].device) if isinstance(tensors[0], Tensor) else None
    return WHOLE_EXPERTS.plan((spec, biased, keep, autocast), tensors)


class WholeExperts(Operation[Experts]):
    is_composite = True

    def check(self, request: tuple[Spec, Any, Keep, object], tensors: Tensors) -> Experts:
        spec, biased, keep, _ = request
        check_tensors(biased, tensors)
        return Experts(forms.initial(spec, 1), biased, keep)

    def expression(self, experts: Experts, tensors: Tensors) -> Tensors:
        """Every expert takes every token, since a tracer or a transform cannot see the choices."""
        x, index, weights, *stacks = _prepared(tensors)
        biases = [bias[0].unbind() if bias else None for bias in experts.biases(stacks)]
        total = widened(x.new_zeros(x.shape[0], stacks[1].shape[1]))
        for i, matrices in enumerate(zip(stacks[0].unbind(), stacks[1].unbind())):
            chosen, (bias, down_bias) = index == i, [b[i] if b else None for b in biases]
            is_used = chosen.any(1, keepdim=True)
            projection = F.linear(torch.where(is_used, x, 0), matrices[0], bias)
            (product,) = ACTIVATE.call(experts.activation.spec, (projection,))
            output = torch.where(is_used, F.linear(product, matrices[1], down_bias), 0)
            total = total + output * widened(torch.where(chosen, weights, 0)).sum(1, keepdim=True)
        return (total.to(x.dtype),)

    def prefers_expression(self, plan: Plan[Experts], tensors: Tensors) -> bool:
        return plan.mode is EAGER and any([x.is_meta or 0 in x.shape for x in tensors])

    def prepare(self, plan: Plan[Experts], tensors: Tensors) -> Run:
        is_tiled = plan.settings.keep is Keep.INPUT
        if is_tiled and plan.in_graph:
            launch = super().prepare(plan, tensors)
            return lambda tensors: launch(_prepared(tensors))
        is_long = is_tiled and tensors[0].shape[0] > recomputation.TILE_TOKENS
        run = partial(_in_tiles if is_long else _at_once, plan)
        return lambda tensors: run(_prepared(tensors))

    def for_compiler(self, experts: Experts) -> None:
        """The compiler would unroll the loop over tiles, for one length of input only."""

    def empty_results(self, experts: Experts, tensors: Tensors) -> list[Tensor]:
        return [tensors[0].new_empty(_output_shape(tensors))]

    def record(self, plan: Plan[Experts], tensors: Tensors) -> Tensors:
        tensors = _prepared(tensors)
        tensors = (*tensors[:3], *map(with_own_storage, tensors[3:5]), *tensors[5:])
        x, index, weights, weight, *rest = tensors
        if plan.settings.keep is Keep.INPUT:
            plan = self.derive(plan, tensors)
            return (recomputation.record(plan, tensors, TILED_BACKWARD, _output_shape(tensors)),)
        routing = route(plan, index, weight)
        second = (halves.apply_first_half(x, weight, routing, plan), weights, *rest)
        compute = partial(halves.second_half, plan, routing, second)
        arguments, shape = (*second, routing, plan), partial(_output_shape, tensors)
        return (apply_deferring(halves.apply_second_half, arguments, compute, shape, x),)


WHOLE_EXPERTS = WholeExperts("experts")


def _output_shape(tensors: Tensors) -> tuple[int, int]:
    return tensors[0].shape[0], tensors[4].shape[1]


def _prepared(tensors: Tensors) -> Tensors:
    """As autocast would give them to `F.linear`, and with an index that fits any number."""
    x, index, weights, *parameters = tensors
    dtype = linear_dtype(x.dtype, x.device)
    converted = [as_dtype(parameter, dtype) for parameter in parameters]
    return as_dtype(x, dtype), as_dtype(index, torch.int64), weights, *converted


def _at_once(plan: Plan[Experts], tensors: Tensors) -> Tensors:
    x, index, weights, weight, *rest = tensors
    routing = route(plan, index, weight)
    projection = multiply_tokens(plan, x, weight, routing)
    return (halves.second_half(plan, routing, (projection, weights, *rest)),)


def _in_tiles(plan: Plan[Experts], tensors: Tensors) -> Tensors:
    out = tensors[0].new_empty(_output_shape(tensors))
    for rows, tile in recomputation.tiles(plan.settings, tensors):
        (out[rows],) = _at_once(plan, tile)
    return (out,)


class TiledExpertsBackward(TiledBackward):
    def add_tile(
        self, plan: Plan[TiledSettings], tensors: Tensors, grad: Tensor, grads: dict[int, Tensor]
    ) -> None:
        (x, index, weights, weight, *rest), (experts, needed) = tensors, plan.settings
        routing = route(plan, index, weight)
        second = (multiply_tokens(plan, x, weight, routing), weights, *rest)
        projection_grad, weights_grad, *others = halves.second_half_gradients(
            plan,
            experts,
            routing,
            second,
            grad,
            (True, needed[2], *needed[4:]),
            not may_be_watched(),
        )
        x_grad, weight_grad = halves.first_half_gradients(
            plan, routing, x, weight, projection_grad, (needed[0], needed[3]), is_transposed(weight)
        )
        parts: list[Any] = [x_grad, None, weights_grad, weight_grad, *others]
        for i, total in grads.items():
            (total.copy_ if i < 3 else total.add_)(parts[i])


TILED_BACKWARD = TiledExpertsBackward("tiled_experts_backward")
