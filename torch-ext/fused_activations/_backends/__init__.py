"""A backend is a module with the members of `Backend`."""

from __future__ import annotations

from typing import Any, Callable, Optional, Protocol

import torch
from torch import Tensor

from .._forms import Form
from .._spec import JetSpec, Scaling, Spec

Inputs = tuple[Tensor, ...]
Gradients = tuple[Optional[Tensor], ...]
Run = Callable[[Inputs], tuple[Any, ...]]


class Backend(Protocol):
    NAME: str
    RECOMPUTES: bool  # Whether it takes forms of the kind BOTH.

    def prepare(self, spec: Spec, form: Form, tensors: Inputs) -> Run:
        """A function from any tensors with the signature of these to the form's results.

        It keeps none of the tensors, and writes to one only where the form says so.
        """

    def prepare_jet(self, spec: JetSpec, backward: bool, tensors: Inputs) -> Run:
        """The same for `torch_jets.expression` of contiguous tensors."""

    def prepare_fp8(self, spec: Spec, scaling: Scaling, tensors: Inputs) -> Run:
        """The same from gate, up and any given scale to `torch_fp8.output_layouts`."""

    def prepare_cache(self, restoring: bool, tensors: Inputs) -> Run:
        """The same for `torch_fp8.quantize` or `torch_fp8.dequantize`."""


def named_backend(name: str) -> Backend:
    """Either of the two that can be forced. Triton is imported only once it is asked for."""
    if name == "triton":
        from . import triton_backend

        return triton_backend
    from . import torch_backend

    return torch_backend


def prepared(prepare: Callable[..., Run], details: tuple[object, ...], tensors: Inputs) -> Run:
    """A backend's `prepare`, also for tensors whose sign or zeros torch keeps out of memory."""
    if not any(x.is_neg() or x._is_zerotensor() for x in tensors):
        return prepare(*details, tensors)

    def run_on_copies(tensors: Inputs) -> Gradients:
        copies = tuple(x.clone() for x in tensors)
        return prepare(*details, copies)(copies)

    return run_on_copies


def product_dtype(form: Form, tensors: Inputs, batch_dims: int = 0) -> torch.dtype:
    """That of act(gate) · up. A 0-d tensor does not promote a larger one."""
    gate, up = tensors[0], tensors[1 if form.gated and form.widths[0] == 1 else 0]
    if gate.dtype is up.dtype:
        return gate.dtype
    if (gate.dim() > batch_dims) == (up.dim() > batch_dims):
        return torch.promote_types(gate.dtype, up.dtype)
    return (gate if gate.dim() > batch_dims else up).dtype


def reduce_to(x: Tensor, grad: Tensor) -> Tensor:
    """Undo, on its gradient, the broadcasting and promotion that `x` went through."""
    if grad.shape != x.shape:
        grad = grad.sum_to_size(x.shape)
    return as_dtype(grad, x.dtype)


def as_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`to`, but only if it converts.

    If a Function's result is also an earlier operation's, as after an idle `to` or an in-place
    operation, torch.compile silently gives it a zero gradient (torch 2.11).
    """
    return x if x.dtype is dtype else x.to(dtype)
