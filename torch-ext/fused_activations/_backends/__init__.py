"""A backend is a module with the members of `Backend`."""

from __future__ import annotations

from typing import Any, Callable, Optional, Protocol

from torch import Tensor

from .._spec import Spec

Inputs = tuple[Tensor, ...]  # (gate, up), or (x,) if it is packed or the activation is unary
Needs = tuple[bool, ...]  # for each input, whether its gradient is needed
Gradients = tuple[Optional[Tensor], ...]
Run = Callable[[Inputs], tuple[Any, ...]]


class Backend(Protocol):
    NAME: str

    def prepare(self, spec: Spec, tensors: Inputs, needs: Needs | None) -> Run:
        """A function of any tensors with the signature of these. It neither keeps nor writes them.

        If `needs` is None, it maps validated inputs to (output,). Otherwise it maps the inputs and
        the incoming gradient to each input's gradient, in that input's shape and dtype, or None.
        """


def prepare(backend: Backend, spec: Spec, tensors: Inputs, needs: Needs | None) -> Run:
    """`backend.prepare`, also for tensors whose sign or zeros torch keeps out of memory."""
    if not any(x.is_neg() or x._is_zerotensor() for x in tensors):
        return backend.prepare(spec, tensors, needs)

    def run_on_copies(tensors: Inputs) -> Gradients:
        copies = tuple(x.clone() for x in tensors)
        return backend.prepare(spec, copies, needs)(copies)

    return run_on_copies


def reduce_to(x: Tensor, grad: Tensor) -> Tensor:
    """Undo, on its gradient, the broadcasting and promotion that `x` went through."""
    if grad.shape != x.shape:
        grad = grad.sum_to_size(x.shape)
    return grad if grad.dtype is x.dtype else grad.to(x.dtype)
