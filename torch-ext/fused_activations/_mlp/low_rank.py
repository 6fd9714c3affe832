"""The arithmetic of low-rank adapters, as LoRA has them. It is all differentiable.

An adapter adds `F.linear(F.linear(x · mask, reducer), expander) · scaling` to a projection.
Dropout's factor has been multiplied into the reducer, and without dropout it has no mask. The inner
result is the *reduced* input. Several adapters have their reduced inputs side by side, and share
one expander, so the term is always one more narrow matrix product.

The scaling is multiplied into the reducer too, and is then 1 here, except in float16. There that
could overflow the reduced input or a gradient which peft's order of steps keeps finite.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.tensors import Tensors, as_dtype
from .._runtime.operation import Plan
from .masked import CORRELATE, EXPAND, REDUCE


def side_by_side(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), -1)


def shares(reduced: Tensor, factors: Sequence[Tensor], dim: int) -> Tensors:
    """The columns of `reduced` that belong to each factor, whose rank is along `dim`."""
    return tuple(reduced.split_with_sizes([factor.shape[dim] for factor in factors], -1))


def expand(reduced: Tensor, expander: Tensor, scaling: float, *bias: Tensor) -> Tensor:
    """The adapters' term, plus any bias."""
    if scaling == 1:
        return F.linear(reduced, expander, *bias)
    if not torch.is_grad_enabled():
        return scaled_product(reduced, expander.t(), scaling, *bias)
    # Autograd would scale the gradients of a scaled product only after it has rounded them.
    term = F.linear(reduced, expander) * scaling
    return term + as_dtype(bias[0], term.dtype) if bias else term


def scaled_product(left: Tensor, right: Tensor, scaling: float, *bias: Tensor) -> Tensor:
    """`scaling · left @ right`, plus any bias, rounded once."""
    if scaling == 1 and not bias:
        return left.mm(right)
    start = bias[0] if bias else left.new_empty(())  # With a beta of 0 it is not read.
    return torch.addmm(start, left, right, beta=len(bias), alpha=scaling)


def reduced_gradient(
    grads: Sequence[Tensor], expanders: Sequence[Tensor], scalings: Sequence[float]
) -> Tensor:
    """From the gradients of projections that each take their share of one reduced input."""
    return side_by_side([scaled_product(*each) for each in zip(grads, expanders, scalings)])


def reduce(plan: Plan[Any] | None, x: Tensor, reducers: Tensors, masks: Tensors) -> Tensor:
    """There is either one reducer and no mask, or a mask for each. `plan` is the caller's own."""
    x = as_dtype(x, reducers[0].dtype)
    if not masks:
        return F.linear(x, reducers[0])
    operands = [(x, unpacked(mask, x.shape[1]), reducer) for reducer, mask in zip(reducers, masks)]
    parts = [REDUCE.step(plan, *each) if plan else REDUCE.call(None, each) for each in operands]
    return side_by_side([part for (part,) in parts])


def add_input_gradient(
    plan: Plan[Any], total: Tensor, reduced_grad: Tensor, reducers: Tensors, masks: Tensors
) -> Tensor:
    """A new tensor: `total` plus the gradient of `reduce` by x."""
    if total.dtype is not reduced_grad.dtype:
        wide = as_dtype(total, torch.promote_types(total.dtype, reduced_grad.dtype))
        converted = tuple([as_dtype(x, wide.dtype) for x in (reduced_grad, *reducers)])
        return as_dtype(
            add_input_gradient(plan, wide, converted[0], converted[1:], masks), total.dtype
        )
    if not masks:
        return torch.addmm(total, reduced_grad, reducers[0])
    for grad, reducer, mask in zip(shares(reduced_grad, reducers, 0), reducers, masks):
        (total,) = EXPAND.step(plan, grad, reducer, unpacked(mask, total.shape[1]), total)
    return total


def reducer_gradients(
    plan: Plan[Any], x: Tensor, reduced_grad: Tensor, reducers: Tensors, masks: Tensors
) -> list[Tensor]:
    x = as_dtype(x, reduced_grad.dtype)
    if not masks:
        return [reduced_grad.t().mm(x)]
    pairs = zip(shares(reduced_grad, reducers, 0), masks)
    return [
        CORRELATE.step(plan, x, unpacked(mask, x.shape[1]), grad)[0].t() for grad, mask in pairs
    ]


def packed(mask: Tensor) -> Tensor:
    """A mask with eight columns to a byte, which is how keep="input" saves a wide one."""
    bits = F.pad(mask.to(torch.uint8), (0, -mask.shape[1] % 8)).unflatten(1, (-1, 8))
    return (bits << _places(mask)).sum(2, dtype=torch.uint8)


def unpacked(mask: Tensor, width: int) -> Tensor:
    if mask.dtype is torch.bool:
        return mask
    return (mask.unsqueeze(2) >> _places(mask) & 1).flatten(1)[:, :width].bool()


def _places(mask: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=mask.device)
