"""The forward and backward of the experts.

The first half goes from the tokens to the up projection, and the second from there to the output.
Backward gathers again what it needs, so that the projection is the only wide tensor kept.

With LoRA, each expert's projection of its rows x is y = x·Wᵀ + (x·Aᵀ)·Bᵀ, and so

    dx = dy·W + (dy·B)·A        dA = (dy·B)ᵀ·x        dB = dyᵀ·(x·Aᵀ)

The terms in brackets are as narrow as the rank. No sum of W and B·A is ever formed.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled

from .._core.geometry import Dims
from .._core.tensors import Tensors, as_dtype, linear_dtype, widened
from .._host import devices
from .._mlp.composite import Composite
from .._mlp.function import Half, Passes
from .._mlp.linear import Backward
from .._pointwise.autograd import ACTIVATE, Gradients
from .._quantized.formats import has_row_scales
from .._quantized.four_bits import DEQUANTIZE_4BIT
from .._runtime.backends import Backend
from .._runtime.modes import EAGER
from .._runtime.operation import Plan
from .._runtime.step import Steps
from .activation import ACTIVATE_ROWS
from .grouped import GROUPED_GEMM, GROUPED_WEIGHT_GRAD, Gathers, suits_hopper
from .routing import COMBINE, GATHER, SORT, Routing
from .settings import DOWN, INDEX, UP, WEIGHTS, Experts, Gemm, RowSettings, Stack, X


class ExpertsPasses(Passes):
    """The small tensors are the `Routing`, and then x·Aᵀ if the up projection has LoRA.

    Attributes:
        has_own_gemms: Whether our kernels multiply long runs. Those gather as they load.
        has_epilogues: Whether they apply the activation too.
    """

    def describe(self, tensors: Tensors) -> None:
        (self.form, self.up, self.down, _), device = self.plan.settings, tensors[X].device
        up, down, needs = self.up, self.down, self.needs
        self.with_tokens = [X, INDEX, WEIGHTS]
        self.held = [i for each in (up, down) if each.format for i in (each.weight, *each.scales)]
        floats = [i for i in range(len(tensors)) if i not in (INDEX, WEIGHTS, *self.held)]
        dtypes = {i: linear_dtype(tensors[i].dtype, device) for i in floats}
        dtypes[INDEX] = torch.int64  # It fits any number of experts.
        self.dtypes = {i: dtype for i, dtype in dtypes.items() if dtype is not tensors[i].dtype}
        # Like `F.linear`, we save x only for a weight's gradient, and the weight only for x's.
        saved = [X] * (needs[UP] or up.lora_A > 0) + [UP] * needs[X]
        self.saved = [
            i for i in (*saved, WEIGHTS, *range(DOWN, len(tensors))) if i not in self.held
        ]

        self.has_own_gemms = self.plan.backend is Backend.TRITON and self._ours_win(tensors)
        is_plain = not up.bias and self.form.spec.layout != "interleaved"
        self.has_epilogues = self.has_own_gemms and is_plain and dtypes[X] is not torch.float64

    def _ours_win(self, tensors: Tensors) -> bool:
        """`grouped_mm` with separate passes beats only our plain kernels, and only without LoRA."""
        device = tensors[X].device
        dtype = linear_dtype(tensors[X].dtype, device)
        if not devices.dot_accepts(device, dtype):
            return False
        if device.type == "cpu" or not devices.has_grouped_gemm(device, dtype):
            return True
        _, hidden, width = self.down.like_weight(tensors).shape
        is_adapted = self.up.lora_A or self.down.lora_A
        return bool(is_adapted) or suits_hopper(device, dtype, width, hidden)

    def output_layout(self, tensors: Tensors) -> tuple[Dims, torch.dtype]:
        x = tensors[X]
        return (x.shape[0], self.down.like_weight(tensors).shape[1]), linear_dtype(
            x.dtype, x.device
        )

    def first_half(self, steps: Steps, tensors: Tensors, keeps: bool) -> Half:
        weight = _weight(steps, tensors, self.up)
        routing = Routing(*steps[SORT,]((tensors[INDEX], weight)))
        lora = _lora(steps, tensors, self.up, False, tensors[X], True, routing)
        operands = (weight, tensors[X], *routing.for_gemm(), *lora)
        hidden = None
        if self.has_epilogues:
            gemm = Gemm(True, bool(lora), RowSettings(self.form, False), keeps)
            hidden, *kept = steps[GROUPED_GEMM, gemm, "up"]((*operands, tensors[WEIGHTS]))
        else:
            kept = steps[GROUPED_GEMM, Gemm(True, bool(lora)), "up"](operands)
        if keeps and self.saves_fp8 and not has_row_scales(kept[0].shape):
            # A row without an expert may hold anything, and would spoil the one scale.
            kept = [torch.where(routing.owners[:, None] >= 0, kept[0], 0)]
        return hidden, tuple(kept), (*routing, *lora[:1])

    def second_half(self, steps: Steps, tensors: Tensors, half: Half) -> Tensors:
        (hidden, projections, small), down = half, self.down
        routing = Routing(*small[:4])
        if hidden is None:
            operands = self._for_activation(tensors, projections[0], routing)
            (hidden,) = steps[ACTIVATE_ROWS, RowSettings(self.form, self.up.bias > 0)](operands)
        lora = _lora(steps, tensors, down, False, hidden, False, routing)
        operands = (_weight(steps, tensors, down), hidden, *routing.for_gemm(), *lora)
        (rows,) = steps[GROUPED_GEMM, Gemm(False, bool(lora)), "down"](operands)
        biasing = (routing.owners, tensors[WEIGHTS], tensors[down.bias]) if down.bias else ()
        return steps[COMBINE, "output"]((rows, routing.position, *biasing))

    def _for_activation(self, tensors: Any, projection: Tensor, routing: Routing) -> Tensors:
        bias = (tensors[self.up.bias],) if self.up.bias else ()
        return projection, tensors[WEIGHTS], routing.order, routing.owners, *bias

    def backward(self, state: Backward, grads: Gradients, half: Half, overwrites: bool) -> None:
        steps, tensors, needs, _, results, _ = state
        (_, (projection,), small), dy, up = half, grads[0], self.up
        routing = Routing(*small[:4])
        dprojection: Any = grads[1] if grads[1:] else None  # Only a second derivative sends this.
        if dy is not None:
            own = self._through_down(state, routing, dy, projection, overwrites)
            dprojection = own if dprojection is None else own + dprojection
        lora = _lora(steps, tensors, up, True, dprojection, False, routing)
        if needs[X]:  # This comes before the weight's gradient, so that the two never coexist.
            operands = (_weight(steps, tensors, up).mT, dprojection, *routing.for_gemm(), *lora)
            rows = steps[GROUPED_GEMM, Gemm(False, bool(lora)), "dx"](operands)
            (results[X],) = steps[COMBINE, "dx"]((*rows, routing.position))
            del operands, rows
        # The saved x·Aᵀ is not differentiable.
        xA = () if is_grad_enabled() else small[4:]
        _weight_grads(state, up, (dprojection, tensors[X]), (False, True), xA, lora[:1], routing)

    def _through_down(
        self, state: Backward, routing: Routing, dy: Tensor, projection: Tensor, overwrites: bool
    ) -> Tensor:
        """Fill in the gradients of the second half's tensors, and return the projection's."""
        steps, tensors, needs, _, results, _ = state
        up, down, weights, gathers = self.up, self.down, tensors[WEIGHTS], self.has_own_gemms
        rows = dy if gathers else steps[GATHER, "dy"]((dy, routing.order, routing.position))[0]
        lora = _lora(steps, tensors, down, True, rows, gathers, routing)
        operands = (_weight(steps, tensors, down).mT, rows, *routing.for_gemm(), *lora)
        activation = RowSettings(self.form, up.bias > 0, True, overwrites)
        if self.has_epilogues:
            gemm = Gemm(True, bool(lora), activation, needs[DOWN] or bool(lora))
            found = steps[GROUPED_GEMM, gemm, "dhidden"]((*operands, weights, projection))
        else:
            dhidden = steps[GROUPED_GEMM, Gemm(gathers, bool(lora)), "dhidden"](operands)
            operands = self._for_activation(tensors, projection, routing) + dhidden
            found = steps[ACTIVATE_ROWS, activation](operands)
        dweights, dprojection = found[:2]
        if found[2:]:
            _weight_grads(state, down, (rows, found[2]), (gathers, False), (), lora[:1], routing)

        if up.bias and needs[up.bias]:
            ones = torch.ones_like(routing.order, dtype=dy.dtype)
            _bias_grad(state, up.bias, ones, dprojection, False, routing)
        if down.bias:
            if needs[down.bias]:
                by_row = weights.flatten().index_select(0, routing.order).to(dy.dtype)
                _bias_grad(state, down.bias, by_row, rows, gathers, routing)
            chosen = routing.owners[routing.position].clamp(min=0).long()
            scores = dy.mm(tensors[down.bias].t()).gather(1, chosen).to(weights.dtype)
            dweights = dweights + torch.where(routing.position >= 0, scores, 0)
        results[WEIGHTS] = dweights if needs[WEIGHTS] else None
        return dprojection


def _weight(steps: Steps, tensors: Any, stack: Stack) -> Tensor:
    """One that has 4 bits is decoded for each GEMM, and freed after it."""
    weight = tensors[stack.weight]
    if stack.format is not None:
        stored = (weight, *[tensors[i] for i in stack.scales])
        (weight,) = steps[DEQUANTIZE_4BIT, stack.format](stored)
    return stack.oriented(weight)


def _lora(
    steps: Steps,
    tensors: Any,
    stack: Stack,
    is_backward: bool,
    rows: Tensor,
    gathers: bool,
    routing: Routing,
) -> Tensors:
    """LoRA's operands for a GEMM of the rows: x·Aᵀ and B, or in backward dy·B and Aᵀ."""
    if not stack.lora_A:
        return ()
    A, B = stack.oriented(tensors[stack.lora_A]), stack.oriented(tensors[stack.lora_B])
    first, second = (B.mT, A.mT) if is_backward else (A, B)
    run = steps[GROUPED_GEMM, Gemm(gathers), stack.lora_B if is_backward else stack.lora_A]
    return *run((first, rows, *routing.for_gemm())), second


def _weight_grads(
    state: Backward,
    stack: Stack,
    operands: tuple[Tensor, Tensor],
    gathers: Gathers,
    xA: Tensors,
    dyB: Tensors,
    routing: Routing,
) -> None:
    """Those of a projection's weight and adapter, from its dy and x. An empty `xA` is redone."""
    (dy, x), needs = operands, state.needs

    def fill_in(index: int, left: Tensor, right: Tensor, flags: Gathers) -> None:
        """The gradient is laid out in memory like its tensor."""
        if stack.is_transposed != bool(state.transposed[index]):
            left, right, flags = right, left, (flags[1], flags[0])
        (grad,) = state.steps[GROUPED_WEIGHT_GRAD, flags, index]((left, right, *routing.for_gemm()))
        state.grads[index] = grad.mT if state.transposed[index] else grad

    if needs[stack.weight]:
        fill_in(stack.weight, dy, x, gathers)
    if stack.lora_A and needs[stack.lora_A]:
        fill_in(stack.lora_A, dyB[0], x, (False, gathers[1]))
    if stack.lora_B and needs[stack.lora_B]:
        xA = xA or _lora(state.steps, state.tensors, stack, False, x, gathers[1], routing)
        fill_in(stack.lora_B, dy, xA[0], (gathers[0], False))


def _bias_grad(
    state: Backward, index: int, factors: Tensor, dy: Tensor, gathers: bool, routing: Routing
) -> None:
    """Each expert's weighted sum of its rows. Eight equal columns are aligned for a fast GEMM."""
    operands = (factors[:, None].repeat(1, 8), dy, *routing.for_gemm())
    (sums,) = state.steps[GROUPED_WEIGHT_GRAD, (False, gathers), index](operands)
    state.grads[index] = sums[:, 0].contiguous()


class WholeExperts(Composite[Experts]):
    passes = ExpertsPasses

    def expression(self, experts: Experts, tensors: Tensors) -> Tensors:
        """Every expert takes every token, since a tracer or a transform cannot see the choices."""
        dtype = linear_dtype(tensors[X].dtype, tensors[X].device)
        x, index, weights = as_dtype(tensors[X], dtype), tensors[INDEX].long(), tensors[WEIGHTS]
        up, down = [_as_linears(each, tensors, dtype) for each in (experts.up, experts.down)]
        total = widened(x.new_zeros(x.shape[0], experts.down.like_weight(tensors).shape[1]))
        for i in range(len(up)):
            chosen = index == i
            is_used = chosen.any(1, keepdim=True)
            projection = _linear(torch.where(is_used, x, 0), *up[i])
            (hidden,) = ACTIVATE.call(experts.activation.spec, (projection,))
            output = torch.where(is_used, _linear(hidden, *down[i]), 0)
            total = total + output * widened(torch.where(chosen, weights, 0)).sum(1, keepdim=True)
        return (total.to(x.dtype),)

    def prefers_expression(self, plan: Plan[Experts], tensors: Tensors) -> bool:
        return plan.mode is EAGER and any([x.is_meta or 0 in x.shape for x in tensors])


def _as_linears(stack: Stack, tensors: Tensors, dtype: torch.dtype) -> list[tuple[Any, ...]]:
    """Each expert's weight, bias, lora_A and lora_B, or None for those that it lacks."""
    weight = tensors[stack.weight]
    if stack.format is not None:
        stored = (weight, *[tensors[i] for i in stack.scales])
        (weight,) = DEQUANTIZE_4BIT.expression(stack.format, stored)
    stacks = [stack.oriented(weight), tensors[stack.bias] if stack.bias else None]
    stacks += [stack.oriented(tensors[i]) if i else None for i in (stack.lora_A, stack.lora_B)]
    count = weight.shape[0]
    return list(
        zip(*[[None] * count if x is None else as_dtype(x, dtype).unbind() for x in stacks])
    )


def _linear(x: Tensor, weight: Tensor, bias: Any, lora_A: Any, lora_B: Any) -> Tensor:
    y = F.linear(x, weight, bias)
    return y if lora_A is None else y + F.linear(F.linear(x, lora_A), lora_B)


WHOLE_EXPERTS = WholeExperts("experts")
