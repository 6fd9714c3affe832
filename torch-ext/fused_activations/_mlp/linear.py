"""The arithmetic of a linear layer that both halves of an MLP need. It is all differentiable."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, is_grad_enabled

from .._host.devices import multiplies_into_float32
from .._host.torch_state import may_be_watched
from .._runtime.modes import EAGER, describe


def is_transposed(weight: Tensor) -> bool:
    """Whether it lies in memory as [inputs, outputs], as the weight of GPT-2's Conv1D does."""
    return weight.stride(-2) == 1 and weight.stride(-1) != 1


def weight_gradient(grad_rows: Tensor, input_rows: Tensor, transposed: bool) -> Tensor:
    """It is laid out like the weight, because autograd would otherwise copy it."""
    return input_rows.t().mm(grad_rows).t() if transposed else grad_rows.t().mm(input_rows)


def bias_gradient(grad_rows: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum of the rows. On many, cuBLAS is faster than `sum`, and needs less scratch space."""
    if not (
        can_have_float32_product(grad_rows) and len(grad_rows) >= 4096 and len(grad_rows) % 8 == 0
    ):
        return grad_rows.sum(0, dtype=dtype)
    ones = grad_rows.new_ones(8, len(grad_rows))  # Eight rows are aligned for the fast kernels.
    return torch.mm(ones, grad_rows, out_dtype=torch.float32)[0].to(dtype, copy=True)


def can_have_float32_product(x: Tensor) -> bool:
    """Whether a product of x can have a float32 result. Few of torch's modes support that."""
    if x.dtype is torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
        return False  # cuBLAS then has no such product.
    return x.element_size() == 2 and _is_unobserved(x) and multiplies_into_float32(x.device)


def _is_unobserved(*tensors: Tensor) -> bool:
    """Whether they are plain, and torch neither traces nor differentiates what we do to them."""
    return not (is_grad_enabled() or may_be_watched()) and describe(tensors)[0] is EAGER


def input_gradient(pairs: Sequence[tuple[Tensor, Tensor]], out: Tensor | None = None) -> Tensor:
    """The sum of `grad_rows @ weight` over the pairs. Each is added within its matrix product."""
    total = torch.mm(*pairs[0], out=out)
    for pair in pairs[1:]:
        total = add_product(total, *pair) if out is None else torch.addmm(total, *pair, out=out)
    return total


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`total + left @ right`. The caller must own `total`, which is overwritten if that is safe."""
    alike = total.dtype is left.dtype is right.dtype  # Autocast may have narrowed the total.
    in_place = alike and _is_unobserved(total, left, right)
    return torch.addmm(total, left, right, out=total if in_place else None)
