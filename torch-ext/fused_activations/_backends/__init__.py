"""A backend is a module with the members of `Backend`."""

from __future__ import annotations

from typing import Optional, Protocol

from torch import Tensor

from .._activations import Spec

Inputs = tuple[Tensor, ...]  # (gate, up), or (x,) for a unary activation
Gradients = tuple[Optional[Tensor], ...]


class Backend(Protocol):
    """Arguments arrive validated, and no backend writes to them."""

    NAME: str

    def forward(self, spec: Spec, inputs: Inputs) -> Tensor: ...

    def backward(
        self, spec: Spec, inputs: Inputs, grad: Tensor, needs: tuple[bool, ...]
    ) -> Gradients:
        """Each input's gradient, in that input's shape and dtype, or None if it is not needed."""


def reduce_to(x: Tensor, grad: Tensor) -> Tensor:
    """Undo, on its gradient, the broadcasting and promotion that `x` went through."""
    if grad.shape != x.shape:
        grad = grad.sum_to_size(x.shape)
    return grad if grad.dtype is x.dtype else grad.to(x.dtype)
