"""Lets a Function save its tensors before it does its last matrix product.

Checkpointing stops recomputing once the last tensor has been saved, and a Function saves only after
its forward. So a Function that ends in a linear layer would repeat a product that PyTorch skips.
Under a checkpoint, or any saved-tensor hook, it therefore returns a placeholder, which a second
Function replaces with the result.
"""

from __future__ import annotations

from typing import Any, Callable

from torch import Tensor
from torch.autograd import Function

from .._core.geometry import Dims
from .._core.tensors import linear_dtype
from .._host.autograd import direct_apply
from .._host.checkpointing import saved_tensor_hooks

Compute = Callable[[], Tensor]


def apply_deferring(
    apply: Callable[..., Tensor],
    arguments: tuple[Any, ...],
    compute: Compute,
    shape: Callable[[], Dims],
    weight: Tensor,
) -> Tensor:
    """`apply(*arguments, compute)`, for a Function whose forward returns what that computes.

    The result has that shape, and is that of a linear layer with this weight.
    """
    if not saved_tensor_hooks():
        return apply(*arguments, compute)
    return deferred(apply(*arguments, lambda: placeholder(weight, shape())), compute)


def placeholder(operand: Tensor, shape: Dims) -> Tensor:
    """It stands for the result of a matrix product with that operand, and takes no memory."""
    dtype = linear_dtype(operand.dtype, operand.device)
    return operand.new_empty_strided(shape, (0,) * len(shape), dtype=dtype)


class DeferredResult(Function):
    """Its last argument computes the sum of the others, the first of which is a placeholder."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        return args[-1]()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple([grad if flag else None for flag in ctx.needs_input_grad])


deferred = direct_apply(DeferredResult)
