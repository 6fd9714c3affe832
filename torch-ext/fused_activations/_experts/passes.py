"""The forward and backward of the experts.

The first half goes from the tokens to the packed projection, and the second from there to the
output. Backward gathers again what it needs, so that the projection is the only wide tensor kept.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.geometry import Dims
from .._core.tensors import Tensors, as_dtype, linear_dtype, widened
from .._mlp.composite import Composite
from .._mlp.function import Half, Passes
from .._mlp.linear import Backward
from .._pointwise.autograd import ACTIVATE, Gradients
from .._quantized.formats import has_row_scales
from .._runtime.modes import EAGER
from .._runtime.operation import Plan
from .._runtime.step import Steps
from .activation import ACTIVATE_ROWS
from .grouped import GROUPED_GEMM, GROUPED_WEIGHT_GRAD
from .routing import COMBINE, GATHER, SORT, Routing
from .settings import DOWN, GATE_UP, INDEX, WEIGHTS, Experts, X


class ExpertsPasses(Passes):
    """The small tensors are the `Routing`."""

    def describe(self, tensors: Tensors) -> None:
        self.bias, self.down_bias = self.plan.settings.bias_indices()
        self.with_tokens, device = [X, INDEX, WEIGHTS], tensors[X].device
        dtypes = {i: linear_dtype(x.dtype, device) for i, x in enumerate(tensors) if i != WEIGHTS}
        dtypes[INDEX] = torch.int64  # It fits any number of experts.
        self.dtypes = {i: dtype for i, dtype in dtypes.items() if dtype is not tensors[i].dtype}
        # Like `F.linear`, we save x only for the weight's gradient, and the weight only for x's.
        self.saved = [X] * self.needs[GATE_UP] + [GATE_UP] * self.needs[X]
        self.saved += [WEIGHTS, *range(DOWN, len(tensors))]

    def output_layout(self, tensors: Tensors) -> tuple[Dims, torch.dtype]:
        x = tensors[X]
        return (x.shape[0], tensors[DOWN].shape[1]), linear_dtype(x.dtype, x.device)

    def first_half(self, steps: Steps, tensors: Tensors, keeps: bool) -> Half:
        order, owners, position, ends = routing = steps[SORT,]((tensors[INDEX], tensors[GATE_UP]))
        operands = (tensors[X], tensors[GATE_UP], ends, order, position)
        (projection,) = steps[GROUPED_GEMM, "gate and up"](operands)
        if keeps and self.saves_fp8 and not has_row_scales(projection.shape):
            # A row without an expert may hold anything, and would spoil the one scale.
            projection = torch.where(owners[:, None] >= 0, projection, 0)
        return None, (projection,), routing

    def second_half(self, steps: Steps, tensors: Tensors, half: Half) -> Tensors:
        _, (projection,), (order, owners, position, ends) = half
        operands = (projection, tensors[WEIGHTS], order, owners)
        (hidden,) = steps[ACTIVATE_ROWS,](operands + ((tensors[self.bias],) if self.bias else ()))
        (rows,) = steps[GROUPED_GEMM, "down"]((hidden, tensors[DOWN], ends))
        biasing = (owners, tensors[WEIGHTS], tensors[self.down_bias]) if self.down_bias else ()
        return steps[COMBINE, "output"]((rows, position, *biasing))

    def backward(self, state: Backward, grads: Gradients, half: Half, overwrites: bool) -> None:
        steps, tensors, needs, _, results, _ = state
        (_, (projection,), small), dy = half, grads[0]
        order, _, position, ends = small
        dprojection: Any = grads[1] if grads[1:] else None  # Only a second derivative sends this.
        if dy is not None:
            own = self._through_down(state, Routing(*small), dy, projection, overwrites)
            dprojection = own if dprojection is None else own + dprojection
        if needs[X]:
            rows = steps[GROUPED_GEMM, "dx"]((dprojection, tensors[GATE_UP].mT, ends))
            (results[X],) = steps[COMBINE, "dx"]((*rows, position))
        if needs[GATE_UP]:
            rows = steps[GATHER, "x"]((tensors[X], order, position))
            _weight_grad(state, GATE_UP, dprojection, rows[0], ends)

    def _through_down(
        self, state: Backward, routing: Routing, dy: Tensor, projection: Tensor, overwrites: bool
    ) -> Tensor:
        """Fill in the gradients of the second half's tensors, and return the projection's."""
        steps, tensors, needs, _, results, _ = state
        (order, owners, position, ends), weights = routing, tensors[WEIGHTS]
        (rows,) = steps[GATHER, "dy"]((dy, order, position))
        operands = (projection, weights, order, owners, *[tensors[self.bias]] * (self.bias > 0))
        operands += steps[GROUPED_GEMM, "dhidden"]((rows, tensors[DOWN].mT, ends))
        dweights, dprojection, hidden = steps[ACTIVATE_ROWS, True, overwrites](operands)
        if needs[DOWN]:
            _weight_grad(state, DOWN, rows, hidden, ends)
        if self.bias and needs[self.bias]:
            _bias_grad(state, self.bias, torch.ones_like(order, dtype=dy.dtype), dprojection, ends)
        if self.down_bias:
            if needs[self.down_bias]:
                by_row = weights.flatten().index_select(0, order).to(dy.dtype)
                _bias_grad(state, self.down_bias, by_row, rows, ends)
            chosen = owners[position].clamp(min=0).long()
            scores = dy.mm(tensors[self.down_bias].t()).gather(1, chosen).to(weights.dtype)
            dweights = dweights + torch.where(position >= 0, scores, 0)
        results[WEIGHTS] = dweights if needs[WEIGHTS] else None
        return dprojection


def _weight_grad(state: Backward, index: int, dy: Tensor, x: Tensor, ends: Tensor) -> None:
    run, transposed = state.steps[GROUPED_WEIGHT_GRAD, index], state.transposed[index]
    state.grads[index] = run((x, dy, ends))[0].mT if transposed else run((dy, x, ends))[0]


def _bias_grad(state: Backward, index: int, factors: Tensor, dy: Tensor, ends: Tensor) -> None:
    """Each expert's weighted sum of its rows. Eight equal columns are aligned for a fast GEMM."""
    (sums,) = state.steps[GROUPED_WEIGHT_GRAD, index]((factors[:, None].repeat(1, 8), dy, ends))
    state.grads[index] = sums[:, 0].contiguous()


class WholeExperts(Composite[Experts]):
    passes = ExpertsPasses

    def expression(self, experts: Experts, tensors: Tensors) -> Tensors:
        """Every expert takes every token, since a tracer or a transform cannot see the choices."""
        dtype = linear_dtype(tensors[X].dtype, tensors[X].device)
        x, index, weights = as_dtype(tensors[X], dtype), tensors[INDEX].long(), tensors[WEIGHTS]
        indices = (GATE_UP, DOWN, *experts.bias_indices())
        stacks = [as_dtype(tensors[i], dtype).unbind() if i else None for i in indices]
        total = widened(x.new_zeros(x.shape[0], tensors[DOWN].shape[1]))
        for i in range(tensors[DOWN].shape[0]):
            gate_up, down, bias, down_bias = [stack and stack[i] for stack in stacks]
            chosen = index == i
            is_used = chosen.any(1, keepdim=True)
            projection = F.linear(torch.where(is_used, x, 0), gate_up, bias)  # type: ignore[arg-type]
            (hidden,) = ACTIVATE.call(experts.activation.spec, (projection,))
            output = torch.where(is_used, F.linear(hidden, down, down_bias), 0)  # type: ignore[arg-type]
            total = total + output * widened(torch.where(chosen, weights, 0)).sum(1, keepdim=True)
        return (total.to(x.dtype),)

    def prefers_expression(self, plan: Plan[Experts], tensors: Tensors) -> bool:
        return plan.mode is EAGER and any([x.is_meta or 0 in x.shape for x in tensors])


WHOLE_EXPERTS = WholeExperts("experts")
