"""The forward and backward of an MLP. linear.py has the algebra of each group of layers.

    gate, up = first(x)               dgate, dup = act'(gate, up) · dhidden
    hidden   = act(gate) · up         dhidden    = the down layer's input gradient
    out      = down(hidden)           dx         = the first layers' input gradient

Backward reads gate and up, and computes `hidden` again in the pass that gives their gradients. If
nothing before the down layer is trained, it keeps `hidden` instead, which is one tensor and not two.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._core.geometry import Dims
from .._core.tensors import Run, Tensors, as_rows, linear_dtype
from .._pointwise import forms
from .._pointwise.autograd import Gradients, spread
from .._quantized.fp8_cache import activate_operation
from .._runtime.backends import Backend
from .._runtime.step import Steps
from . import linear
from .epilogues import (
    ACTIVATION,
    ACTIVATION_BACKWARD,
    DECODE_DOWN,
    DOWN_BACKWARD,
    PROJECT,
    project_separately,
)
from .function import Composite, Half, Passes
from .linear import Backward
from .settings import MLP, Keep


class MLPPasses(Passes):
    """The small tensors are the first layers' xA, the down layer's, and `hidden`, where they exist."""

    def describe(self, tensors: Tensors) -> None:
        mlp: MLP = self.plan.settings
        self.first, self.down = first, down = mlp.first, mlp.down
        self.inputs, needs = mlp.input_count(), self.needs
        masks = [i for i in first.masks + down.masks if i]
        self.with_tokens = [*range(self.inputs), *masks]
        self.takes_x, self.has_second_half = bool(first.layers), bool(down.layers)
        self.results = 2 if down.lora_A and not down.weights() else 1
        self.is_opaque = bool(first.layers) and self.plan.backend is Backend.TRITON

        # Which of the projections get a gradient, and what the parameters' gradients read.
        self.needed = needs[: self.inputs]
        if first.layers:
            is_reached = self.is_tiled or any([needs[i] for i in (0, *first.parameters())])
            self.needed = (is_reached,) * len(first.layers)
        self.reaches_first = any(self.needed)
        self.reads_hidden = any([needs[i] for i in (*down.weights(), *down.lora_A)])
        reads_x = first.lora_A or any([needs[i] for i in first.weights()])
        self.saved = [0] * bool(reads_x) + masks + first.adapters() + down.adapters()
        self.saved += first.weights() * needs[0] + down.weights() * self.reaches_first

        is_adapted, device = bool(first.lora_A or down.lora_A), tensors[0].device
        converted = [0] * bool(first.layers) + first.parameters() + down.parameters()
        dtypes = {i: linear_dtype(tensors[i].dtype, device) for i in converted}
        self.dtypes = {i: dtype for i, dtype in dtypes.items() if dtype is not tensors[i].dtype}
        is_decoding = not (self.records or is_adapted or self.plan.in_graph)
        if is_decoding and not self.is_tiled and self.dtypes.keys() - {0}:
            self.dtypes, is_decoding = {}, False  # `F.linear` then uses autocast's cached copies.
        self.decodes_down = is_decoding and self.is_opaque and not self.steps.shows_gemms
        # A GEMM with an addend takes only matrices. So does backward, which would pay for views.
        self.flattens = bool(first.layers) and (self.records or is_adapted)
        # The down layer's GEMM and the activation's backward can then be one kernel.
        parameters = [tensors[i] for i in down.weights() + down.adapters()]
        is_alike = len({linear_dtype(x.dtype, device) for x in parameters}) == 1
        self.fuses_backward = bool(down.weights()) and is_alike and not down.masks
        self.may_overwrite = bool(first.layers) or (
            tensors[0].shape == tensors[self.inputs - 1].shape
            and {x.dtype for x in tensors[: self.inputs]} == {self.output_layout(tensors)[1]}
        )

    def output_layout(self, tensors: Tensors) -> tuple[Dims, torch.dtype]:
        mlp: MLP = self.plan.settings
        shape, device = mlp.hidden_shape(tensors), tensors[0].device
        if not mlp.down.layers:
            return shape, mlp.activation.product_dtype(tensors[: self.inputs] * 2)
        last = tensors[mlp.down.layers[0].weight or mlp.down.layers[0].lora_B]
        return (*shape[:-1], last.shape[0]), linear_dtype(last.dtype, device)

    def first_half(self, steps: Steps, tensors: Tensors, keeps: bool) -> Half:
        first, x, keeps = self.first, tensors[0], keeps and self.reaches_first
        small: Tensors = ()
        if first.layers:
            if self.flattens and x.dim() != 2:
                x = x.reshape(-1, x.shape[-1]) if steps.is_bound else as_rows(x)
            if first.lora_A:
                small = (linear.apply_lora_A(steps, first, tensors, x),)
            operands = (x, *tensors[1:], *small)
            if steps.shows_gemms:
                results = project_separately(steps, first, keeps, operands)
            else:
                results = steps[PROJECT, keeps](operands)
            hidden, projections = results[0], results[1:]
        else:
            (hidden,) = steps[ACTIVATION, False](tensors[: self.inputs])
            projections = tensors[: self.inputs] if keeps else ()
        if self.down.lora_A:
            rows = hidden if hidden.dim() == 2 else as_rows(hidden)
            small += (linear.apply_lora_A(steps, self.down, tensors, rows),)
        if self.reads_hidden and not self.reaches_first:
            small += (hidden,)
        return hidden, projections, small

    def second_half(self, steps: Steps, tensors: Tensors, half: Half) -> Tensors:
        hidden: Any = half[0]
        down, leading = self.down, (tensors[0] if self.first.layers else hidden).shape[:-1]
        if down.lora_A:
            rows = hidden if hidden.dim() == 2 else as_rows(hidden)
            xA = half[2][bool(self.first.lora_A)]
            (out,) = linear.forward_with_lora(steps, down, tensors, rows, xA)
        elif not down.layers:
            out = hidden
        elif self.decodes_down:
            return steps[DECODE_DOWN,]((hidden, *tensors[down.layers[0].weight :]))
        else:
            (out,) = linear.forward(down, tensors, hidden)
        if (self.flattens or down.lora_A) and len(leading) != 1:
            out = out.view(*leading, out.shape[-1])
        if self.records and out.dim() != 2:
            out = out.detach()  # A view could not be written to once it has left a Function.
        return (out, hidden) if self.results == 2 else (out,)

    def backward(
        self,
        backward: Backward,
        grads: Gradients,
        projections: Tensors,
        small: Tensors,
        overwrites: bool,
    ) -> None:
        steps, first, down = backward.steps, self.first, self.down
        x = backward.tensors[0]
        if x is not None and x.dim() != 2:
            x = x.reshape(-1, x.shape[-1]) if steps.is_bound else as_rows(x)
        if is_grad_enabled() and (first.lora_A or down.lora_A):
            small = self._differentiable(backward, x, projections, small)

        # From the results to the projections.
        dys: Tensors = ()
        dxAs: Tensors = ()
        dy, dhidden = grads[0], grads[1] if self.results == 2 else None  # type: Any, Any
        if dy is not None and dy.dim() != 2 and (first.layers or down.layers):
            dy = dy.reshape(-1, dy.shape[-1]) if steps.is_bound else as_rows(dy)
        if not down.layers:
            dhidden = dy
        elif dy is not None:
            dys = (dy,)
            if down.lora_A:
                dxAs = linear.through_lora_B(backward, down, dys, small[bool(first.lora_A)])
        hidden = small[-1] if self.reads_hidden and not self.reaches_first else None
        dprojections: Any = ()
        if self.reaches_first and (dys or dhidden is not None):
            with_hidden = self.reads_hidden and bool(dys)
            options = self.needed, with_hidden, overwrites and self.may_overwrite
            if self.fuses_backward and (steps.is_bound or steps.plan.in_graph):
                operands = (*projections, dys[0], backward.tensors[down.layers[0].weight])
                if dxAs:
                    operands += (dxAs[0], backward.tensors[down.lora_A[0]])
                dprojections = steps[(DOWN_BACKWARD, *options)](operands)
            else:
                if dys:
                    total = None if dhidden is None else as_rows(dhidden)
                    dhidden = linear.input_grad(backward, down, dys, dxAs, total)
                    dhidden = dhidden.view(
                        forms.value_shape(steps.plan.settings.activation, projections)
                    )
                owns = not (steps.plan.in_graph or is_grad_enabled())
                dprojections = steps[(ACTIVATION_BACKWARD, *options, owns)]((*projections, dhidden))
            if with_hidden:
                dprojections, hidden = dprojections[:-1], dprojections[-1]
        if dys:
            rows = hidden if hidden is None or hidden.dim() == 2 else as_rows(hidden)
            linear.parameter_grads(backward, down, dys, rows, dxAs)
            del rows
        del hidden, dhidden

        # From the projections to the inputs.
        if not first.layers:
            if dprojections:
                backward.grads[: self.inputs] = spread(dprojections, self.needed)
            return
        for extra in grads[1:]:
            if extra is not None:
                dprojections = _with_exposed(dprojections, grads[1:], extra)
                break
        if dprojections:
            dxAs = (
                linear.through_lora_B(backward, first, dprojections, small[0])
                if first.lora_A
                else ()
            )
            linear.parameter_grads(backward, first, dprojections, x, dxAs)
            if self.needs[0]:
                backward.grads[0] = linear.input_grad(backward, first, dprojections, dxAs)

    def _differentiable(
        self, backward: Backward, x: Tensor, projections: Tensors, small: Tensors
    ) -> Tensors:
        """The small tensors again, in a form that a second derivative can go through."""
        steps, tensors = backward.steps, backward.tensors
        again = [linear.apply_lora_A(steps, self.first, tensors, x)] if self.first.lora_A else []
        if self.down.lora_A and (projections or self.reads_hidden):
            hidden = steps[ACTIVATION, False](projections)[0] if projections else small[-1]
            again.append(linear.apply_lora_A(steps, self.down, tensors, as_rows(hidden)))
        return (*again, *small[len(again) :])


def _with_exposed(own: Tensors, exposed: Gradients, some: Tensor) -> Tensors:
    """Add the gradients that a second derivative has sent to the projections themselves."""
    exposed = tuple([torch.zeros_like(some) if grad is None else grad for grad in exposed])
    return tuple(map(torch.add, own, exposed)) if own else exposed  # type: ignore[arg-type,return-value]


class WholeMLP(Composite[MLP]):
    passes = MLPPasses

    def bind(self, mlp: MLP, tensors: Tensors, is_bound: bool) -> Run:
        """A step that broadcasts one projection to the other serves only one number of tokens."""
        is_bound = is_bound and tensors[0].shape == tensors[mlp.input_count() - 1].shape
        return super().bind(mlp, tensors, is_bound)

    def expression(self, mlp: MLP, tensors: Tensors) -> Tensors:
        """LoRA never comes here, since a fused module calls its layers in such modes."""
        inputs = tensors[: mlp.input_count()]
        if mlp.first.layers:
            inputs = linear.forward(mlp.first, tensors, tensors[0])
        (hidden,) = activate_operation(mlp.keep is Keep.FP8).call(mlp.activation.spec, inputs)
        return linear.forward(mlp.down, tensors, hidden) or (hidden,)


WHOLE_MLP = WholeMLP("mlp")
