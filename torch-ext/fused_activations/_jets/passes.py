"""The state of one pass through a model, and the calls that would take derivatives out of it."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._host.checkpointing import saved_tensor_hooks
from .._host.saved_tensors import is_unshared
from .._host.torch_state import is_forward_grad_off
from .jet import Basis, Jet

_METHODS = "numpy tolist item data_ptr untyped_storage backward register_hook retain_grad"
_ESCAPES = {f"Tensor.{name}" for name in f"{_METHODS} __array__ __float__ __dlpack__".split()}
_ESCAPES |= {"torch.autograd.grad", "torch.autograd.backward"}
CONSTRUCTORS = "torch.as_tensor, torch.tensor or another constructor of tensors"


@dataclass(eq=False)
class Pass:
    basis: Basis
    records: bool  # The caller's grad mode. The model is always called with gradients on.
    sees_functions: bool  # Whether we can tell when the forward of an autograd Function is running.
    superseded: Tensor | None = None  # A plain tensor that the model has just added a jet to.
    # Whether the model has made a plain tensor from a permuted value, whose strides it lacks.
    has_permuted_constants: bool = False

    def admit(self, name: str, kwargs: dict[str, Any], jets: list[Jet]) -> None:
        """This comes before every call that the model makes on these jets."""
        for jet in jets:
            if jet.basis is not self.basis:
                raise RuntimeError(
                    f"{name} got values from two calls of partials, laplacian or hessian. "
                    "Has the model kept one?"
                )
        if name in _ESCAPES or kwargs.get("out") is not None:
            raise escape_error(name if name in _ESCAPES else f"{name} with out=")
        if name == "Tensor.__dlpack_device__":  # torch's constructors ask this of any non-tensor.
            raise escape_error(CONSTRUCTORS)
        if is_dynamo_compiling():
            return
        self.check_superseded()
        if self.sees_functions and is_forward_grad_off() and not torch.is_inference_mode_enabled():
            raise TypeError(
                "partials, laplacian and hessian cannot carry derivatives through "
                f"{_running_function()}, which is a custom autograd Function. Use torch's "
                "operations or ours in its place"
            )
        if saved_tensor_hooks():
            for jet in jets:
                jet.is_pinned = True

    def check_superseded(self) -> None:
        """`total += u` gives `total` a new value, and is safe if the old one is out of reach."""
        if self.superseded is not None and not is_unshared(self.superseded):
            refuse_to_store("an in-place operation")
        self.superseded = None


def escape_error(name: str) -> TypeError:
    return TypeError(
        f"{name} takes the model's value out of reach of partials, laplacian and hessian, and "
        "would lose its derivatives. For a constant, call detach() first"
    )


def refuse_to_store(name: str) -> NoReturn:
    raise TypeError(
        f"{name} writes to a plain tensor, which cannot hold the derivatives that partials, "
        "laplacian and hessian carry. Compute out of place, as with torch.cat, torch.where or "
        "`a = a + b`"
    )


def _running_function() -> str:
    """The name of the autograd Function whose forward is on the stack."""
    running, kinds = [frame.frame.f_code for frame in inspect.stack(0)], [torch.autograd.Function]
    for kind in kinds:  # The list grows, so this visits every subclass.
        if getattr(inspect.unwrap(kind.forward), "__code__", None) in running:
            return kind.__name__
        kinds += kind.__subclasses__()
    return "the running function"
