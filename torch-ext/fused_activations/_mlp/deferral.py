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

from .._host.autograd import direct_apply
from .._host.checkpointing import saved_tensor_hooks
from .linear import linear_dtype

Compute = Callable[[], Tensor]


def apply_deferring(
    apply: Callable[..., Tensor],
    arguments: tuple[Any, ...],
    compute: Compute,
    input_shape: Callable[[], tuple[int, ...]],
    weight: Tensor,
) -> Tensor:
    """`apply(*arguments, compute)`, for a Function whose forward returns what that computes.

    The result is that of a linear layer with this weight, on an input with these leading sizes.
    """
    if not saved_tensor_hooks():
        return apply(*arguments, compute)

    def placeholder() -> Tensor:
        shape = (*input_shape()[:-1], weight.shape[0])
        dtype = linear_dtype(weight.dtype, weight.device)
        return weight.new_empty_strided(shape, (0,) * len(shape), dtype=dtype)

    return _apply_deferred(apply(*arguments, placeholder), compute)


class DeferredResult(Function):
    """Computes the result for which a placeholder stands, and passes its gradient straight on."""

    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, compute: Compute) -> Tensor:
        return compute()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


_apply_deferred = direct_apply(DeferredResult)
