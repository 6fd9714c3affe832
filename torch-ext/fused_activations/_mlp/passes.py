"""The forward and backward of an MLP, and of one LoRA layer. linear.py has the layers' algebra.

    gate, up = first(x)               dgate, dup = act'(gate, up) · dhidden
    hidden   = act(gate) · up         dhidden    = the down layer's input gradient
    out      = down(hidden)           dx         = the first layers' input gradient

Backward reads gate and up, and computes `hidden` again in the pass that gives their gradients. If
nothing before the down layer is trained, it keeps `hidden` instead, which is half the size.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import is_grad_enabled

from .._core.geometry import Dims
from .._core.tensors import Tensors, linear_dtype
from .._host.devices import hopper_processors
from .._pointwise.autograd import Gradients, spread
from .._quantized.fp8_cache import activate_operation
from .._runtime.backends import Backend
from .._runtime.operation import Plan
from .._runtime.step import Steps
from . import linear
from .composite import Composite
from .epilogues import (
    ACTIVATION,
    ACTIVATION_BACKWARD,
    DECODE_DOWN,
    DOWN_BACKWARD,
    PROJECT,
    project_separately,
)
from .function import Half, Passes
from .linear import Backward
from .masks import unpacked
from .settings import MLP, Keep, like_decoded


class MLPPasses(Passes):
    """The small tensors are each group's xA if it has LoRA, and then `hidden` if that is kept.

    With layers, backward and LoRA take only matrices.
    """

    def describe(self, tensors: Tensors) -> None:
        mlp: MLP = self.plan.settings
        self.first, self.down = first, down = mlp.first, mlp.down
        self.inputs, needs, self.keeps_input = mlp.input_count(), self.needs, mlp.keep is Keep.INPUT
        masks = [i for i in first.masks + down.masks if i]
        self.with_tokens = [*range(self.inputs), *masks]
        self.takes_x, self.has_second_half = bool(first.layers), bool(down.layers)
        self.results = 2 if down.lora_A and not down.weights() else 1
        self.format = first.layers[0].format if first.layers else None
        self.is_opaque = self.takes_x and self.plan.backend is Backend.TRITON
        is_adapted = bool(first.lora_A or down.lora_A)
        if (first.layers or down.layers) and (self.records or is_adapted) and tensors[0].dim() != 2:
            self.flattened = self.inputs

        # Which of the projections get a gradient, and what the parameters' gradients read.
        self.needed = needs[: self.inputs]
        if self.takes_x:
            is_reached = self.keeps_input or any(
                [needs[i] for i in (*range(self.inputs), *first.parameters())]
            )
            self.needed = (is_reached,) * len(first.layers)
        self.reaches_first = any(self.needed)
        self.reads_hidden = any([needs[i] for i in (*down.weights(), *down.lora_A)])
        reads_x = first.lora_A or any([needs[i] for i in first.weights()])
        self.saved = [0] * bool(reads_x) + masks + first.adapters() + down.adapters()
        if self.format:
            self.held = first.encoded() + down.encoded()
        else:
            self.saved += first.weights() * needs[0] + down.weights() * self.reaches_first
        # A frozen adapter may have been joined before this call. A checkpoint's recomputation may
        # join it inside the call instead, and would then not have it among its parameters.
        is_trained = all([needs[i] for i in first.adapters() + down.adapters()])
        self.hands_over = self.steps.is_bound and (is_trained or bool(self.copies.joined))

        tensors, device = like_decoded(mlp, tensors), tensors[0].device
        converted = [0] * self.takes_x + first.parameters() + down.parameters()
        dtypes = {i: linear_dtype(tensors[i].dtype, device) for i in converted}
        if self.format and torch.float32 not in [dtypes[i] for i in first.lora_A + down.lora_A]:
            dtypes[0] = self.format.dtype  # No adapter needs x to be any wider.
        self.dtypes = {i: dtype for i, dtype in dtypes.items() if dtype is not tensors[i].dtype}
        is_decoding = not (self.records or is_adapted or self.format or self.plan.in_graph)
        if is_decoding and not self.keeps_input and self.dtypes.keys() - {0}:
            self.dtypes, is_decoding = {}, False  # `F.linear` then uses autocast's cached copies.
        self.decodes_down = is_decoding and self.is_opaque and not self.steps.shows_gemms
        # Whether the down layer's input gradient is one GEMM, which can have an epilogue.
        is_alike = len({dtypes[i] for i in down.parameters() + [0] * bool(self.format)}) == 1
        self.fuses_backward = bool(down.weights()) and is_alike and not down.masks
        # A fused forward needs both 4-bit weights decoded at once, which pays only on Hopper.
        self.fuses_forward = not self.format or (
            dtypes[0] is self.format.dtype
            and self.plan.backend is Backend.TRITON
            and hopper_processors(device) > 0
        )
        self.may_overwrite = self.takes_x or all(
            [x.is_contiguous() for x in tensors[: self.inputs]]
        )

    def unpack(self, tile: Tensors) -> Tensors:
        """The down layer's dropout masks are wide, and so have been packed into bits."""
        tensors = list(tile)
        for A, mask in zip(self.down.lora_A, self.down.masks) if self.keeps_input else ():
            if mask:
                tensors[mask] = unpacked(tile[mask], tile[A].shape[1])
        return tuple(tensors)

    def output_layout(self, tensors: Tensors) -> tuple[Dims, torch.dtype]:
        shape = self.plan.settings.hidden_shape(tensors)
        if not self.down.layers:
            return shape, tensors[0].dtype
        down = self.down.layers[0]
        like = tensors[0 if self.format else down.weight or down.lora_B]
        return (*shape[:-1], down.outputs(tensors)), linear_dtype(like.dtype, like.device)

    def first_half(self, steps: Steps, tensors: Tensors, keeps: bool) -> Half:
        first, keeps = self.first, keeps and self.reaches_first
        small: Tensors = ()
        if first.lora_A:
            small = (linear.apply_lora_A(steps, first, tensors, tensors[0]),)
        if not self.takes_x:
            inputs = tensors[: self.inputs]
            results = steps[ACTIVATION, False](inputs) + (inputs if keeps else ())
        elif steps.shows_gemms or not self.fuses_forward:
            results = project_separately(steps, first, keeps, tensors + small)
        else:
            results = steps[PROJECT, keeps, 1 in self.dtypes](
                linear.decoded(steps, first, tensors) + small
            )
        if self.down.lora_A:
            small += (linear.apply_lora_A(steps, self.down, tensors, results[0]),)
        if self.reads_hidden and not self.reaches_first:
            small += results[:1]
        return results[0], results[1:], small

    def second_half(self, steps: Steps, tensors: Tensors, half: Half) -> Tensors:
        hidden: Any = half[0]
        down = self.down
        if down.lora_A:
            xA = half[2][1 if self.first.lora_A else 0]
            return (*linear.forward_with_lora(steps, down, tensors, hidden, xA), hidden)[
                : self.results
            ]
        if self.decodes_down and down.layers:
            return steps[DECODE_DOWN,]((hidden, *tensors[down.layers[0].weight :]))
        return linear.forward(steps, down, tensors, hidden) or (hidden,)

    def backward(self, state: Backward, grads: Gradients, half: Half, overwrites: bool) -> None:
        steps, tensors, first, down = state.steps, state.tensors, self.first, self.down
        _, projections, small = half
        if is_grad_enabled():
            small = self._differentiable(state, projections, small)

        # From the results to the projections. Either of dy and dhidden may be missing.
        dys: Any = grads[:1] if down.layers and grads[0] is not None else ()
        dhidden: Any = None if down.layers and self.results == 1 else grads[self.results - 1]
        dxAs, dprojections, hidden = (), (), small[-1:]  # type: Tensors, Tensors, Tensors
        xA: Any = small[1 if first.lora_A else 0] if down.lora_A else None
        if dys and down.lora_A:
            dxAs = linear.through_lora_B(state, down, dys, xA)
        if self.reaches_first and (dys or dhidden is not None):
            options = self.needed, self.reads_hidden, overwrites and self.may_overwrite
            if self.fuses_backward and (steps.is_bound or steps.plan.in_graph):
                lora = (dxAs[0], tensors[down.lora_A[0]]) if dxAs else ()
                W = linear.weight_of(steps, down.layers[0], tensors)
                dprojections = steps[(DOWN_BACKWARD, *options)]((*projections, dys[0], W, *lora))
                del W
            else:
                owns = bool(dys) and steps.run_untraced(dys)
                dhidden = linear.input_grad(state, down, dys, dxAs, dhidden) if dys else dhidden
                dprojections = steps[(ACTIVATION_BACKWARD, *options, owns)]((*projections, dhidden))
            if self.reads_hidden:
                dprojections, hidden = dprojections[:-1], dprojections[-1:]
        if dys:
            linear.parameter_grads(state, down, dys, hidden[0] if hidden else None, xA, dxAs)
        del hidden, dhidden

        # From the projections to the inputs.
        if not self.takes_x:
            state.grads[: self.inputs] = (
                spread(dprojections, self.needed) if dprojections else [None] * self.inputs
            )
            return
        if dprojections := _with_returned(dprojections, grads[self.results :]):
            linear.backward(state, first, dprojections, small[0] if first.lora_A else None)

    def _differentiable(self, state: Backward, projections: Tensors, small: Tensors) -> Tensors:
        """The small tensors again, in a form that a second derivative can go through."""
        steps, tensors, again = state.steps, tuple(state.tensors), []
        if self.first.lora_A:
            again.append(linear.apply_lora_A(steps, self.first, tensors, tensors[0]))
        if self.down.lora_A and (projections or self.reads_hidden):
            hidden = steps[ACTIVATION, False](projections)[0] if projections else small[-1]
            again.append(linear.apply_lora_A(steps, self.down, tensors, hidden))
        return (*again, *small[len(again) :])


def _with_returned(own: Tensors, returned: Gradients) -> Tensors:
    """Add any gradients that a second derivative has sent to the projections themselves."""
    some = next((grad for grad in returned if grad is not None), None)
    if some is None:
        return own
    filled = [torch.zeros_like(some) if grad is None else grad for grad in returned]
    return tuple([a + b for a, b in zip(own, filled)] if own else filled)


class WholeMLP(Composite[MLP]):
    passes = MLPPasses

    def prefers_expression(self, plan: Plan[MLP], tensors: Tensors) -> bool:
        """The passes do not broadcast one projection to the other."""
        gate, up = tensors[0], tensors[plan.settings.input_count() - 1]
        return not plan.settings.first.layers and gate.shape != up.shape

    def expression(self, mlp: MLP, tensors: Tensors) -> Tensors:
        """LoRA and 4-bit weights never come here: in such modes a module calls its layers."""
        inputs = tensors[: mlp.input_count()]
        if mlp.first.layers:
            inputs = linear.forward(None, mlp.first, tensors, tensors[0])
        (hidden,) = activate_operation(mlp.keep is Keep.FP8).call(mlp.activation.spec, inputs)
        return linear.forward(None, mlp.down, tensors, hidden) or (hidden,)


class LinearPasses(MLPPasses):
    """Those of one LoRA layer. Without a weight, the result is only its adapters' term.

    It `has_one_term` if it has one lora_A, and computes everything in one dtype. That term is then
    a single step each way.
    """

    def describe(self, tensors: Tensors) -> None:
        super().describe(tensors)
        first, examples = self.first, like_decoded(self.plan.settings, tensors)
        dtypes = {self.dtypes.get(i, examples[i].dtype) for i in (0, *first.parameters())}
        self.has_one_term = len(first.lora_A) == len(dtypes) == 1
        if self.has_one_term:  # Its steps convert the adapter themselves.
            self.dtypes = {i: self.dtypes[i] for i in self.dtypes if i not in first.adapters()}

    def first_half(self, steps: Steps, tensors: Tensors, keeps: bool) -> Half:
        if self.has_one_term:
            xA, y = linear.one_term_forward(steps, self.first, tensors)
        else:
            xA = linear.apply_lora_A(steps, self.first, tensors, tensors[0])
            (y,) = linear.forward_with_lora(steps, self.first, tensors, tensors[0], xA)
        return y, (), (xA,)

    def backward(self, state: Backward, grads: Any, half: Half, overwrites: bool) -> None:
        if self.has_one_term:
            return linear.one_term_backward(state, self.first, grads[0], half[2][0])
        (xA,) = self._differentiable(state, (), half[2]) if is_grad_enabled() else half[2]
        return linear.backward(state, self.first, grads, xA)


class LoraLinear(Composite[MLP]):
    """It serves only plain tensors, outside torch.compile."""

    passes = LinearPasses


WHOLE_MLP, LORA_LINEAR = WholeMLP("mlp"), LoraLinear("lora_linear")
