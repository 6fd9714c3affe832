"""The arithmetic of a linear layer that both halves of an MLP need. It is all differentiable."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, is_grad_enabled

from .._core.tensors import autocast_dtype
from .._host.torch_state import may_be_watched
from .._runtime.modes import EAGER, describe


def linear_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype in which `F.linear` would compute with an operand of this one."""
    return dtype if dtype is torch.float64 else autocast_dtype(device) or dtype


def as_rows(x: Tensor) -> Tensor:
    """A matrix with a row for each token."""
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def is_transposed(weight: Tensor) -> bool:
    """Whether it lies in memory as [inputs, outputs], as the weight of GPT-2's Conv1D does."""
    return weight.stride(0) == 1 and weight.stride(1) != 1


def weight_gradient(grad_rows: Tensor, input_rows: Tensor, transposed: bool) -> Tensor:
    """It is laid out like the weight, because autograd would otherwise copy it."""
    return input_rows.t().mm(grad_rows).t() if transposed else grad_rows.t().mm(input_rows)


def input_gradient(pairs: Sequence[tuple[Tensor, Tensor]], out: Tensor | None = None) -> Tensor:
    """The sum of `grad_rows @ weight` over the pairs. Each is added within its matrix product."""
    total = torch.mm(*pairs[0], out=out)
    in_place = out is not None or not (is_grad_enabled() or may_be_watched())
    in_place = in_place and describe((total,))[0] is EAGER  # A batched tensor takes no `out`.
    for pair in pairs[1:]:
        total = torch.addmm(total, *pair, out=total if in_place else None)
    return total
