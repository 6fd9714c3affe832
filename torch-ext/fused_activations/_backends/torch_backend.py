"""Plain PyTorch operations, on any device. `forward` is differentiable by torch itself."""

from __future__ import annotations

from functools import partial

from torch import Tensor

from .._activations import ACTIVATIONS, Spec
from . import Gradients, Inputs, Needs, Run, reduce_to

NAME = "torch"


def prepare(spec: Spec, tensors: Inputs, needs: Needs | None) -> Run:
    return partial(forward, spec) if needs is None else partial(backward, spec, needs)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1.0 else x * factor


def forward(spec: Spec, inputs: Inputs) -> tuple[Tensor]:
    out = ACTIVATIONS[spec.activation].value(_scaled(inputs[0], spec.gate_scale))
    if len(inputs) == 2:
        out = out * inputs[1]
    return (_scaled(out, spec.scale),)


def backward(spec: Spec, needs: Needs, tensors: Inputs) -> Gradients:
    *inputs, grad = tensors
    ops = ACTIVATIONS[spec.activation]
    x = _scaled(inputs[0], spec.gate_scale)
    grad = _scaled(grad, spec.scale)
    if len(inputs) == 1:
        return (_scaled(ops.gradient(grad, x), spec.gate_scale),)
    gate, up = inputs
    gate_grad = up_grad = None
    if needs[0]:
        gate_grad = _scaled(ops.gradient(reduce_to(gate, grad * up), x), spec.gate_scale)
    if needs[1]:
        value = ops.value(x)  # A temporary: reusing it saves an allocation.
        reusable = value.shape == grad.shape and value.dtype is grad.dtype
        up_grad = reduce_to(up, value.mul_(grad) if reusable else value * grad)
    return gate_grad, up_grad
