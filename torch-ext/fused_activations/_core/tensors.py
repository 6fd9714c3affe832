"""Small helpers for tensors and their dtypes."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Callable

import torch
from torch import Tensor
from torch.nn import Parameter

Tensors = tuple[Tensor, ...]
Run = Callable[[Tensors], Tensors]


def are_plain(tensors: Tensors) -> bool:
    """Whether none is of a subclass, which could give torch's operations another meaning."""
    return all([type(x) is Tensor or type(x) is Parameter for x in tensors])


def is_lazy(x: Tensor) -> bool:
    """Whether torch keeps x's sign, or its being all zeros, as a flag instead of in memory."""
    has_no_memory = x.data_ptr() == x.storage_offset() * x.element_size()
    return x.is_neg() or (has_no_memory and x.numel() > 0 and not x.is_meta)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype of autocast on `device`, or None if it is off."""
    kind = device.type  # Reading it is slow.
    enabled = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None


def linear_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype in which `F.linear` would compute with an operand of this one."""
    return dtype if dtype is torch.float64 else autocast_dtype(device) or dtype


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if autocast_dtype(device) else nullcontext()


def any_float64(tensors: Tensors) -> bool:
    return any([x.dtype is torch.float64 for x in tensors])


def wide_dtype(tensors: Tensors) -> torch.dtype:
    """The dtype of our arithmetic on these tensors."""
    return torch.float64 if any_float64(tensors) else torch.float32


def widened(x: Tensor) -> Tensor:
    """x in the dtype of our arithmetic, which is float32 unless x is float64."""
    return x if x.dtype is torch.float64 else x.float()


def as_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, skipped if it would convert nothing.

    An idle `to` makes one tensor the result of two operations. If one of them is an autograd
    Function, torch.compile silently gives it a zero gradient (torch 2.11).
    """
    return x if x.dtype is dtype else x.to(dtype)


def as_rows(x: Tensor) -> Tensor:
    """A matrix with a row for each token."""
    width = x.shape[-1]
    return x if x.dim() == 2 else x.reshape(-1 if width else math.prod(x.shape[:-1]), width)


def reduce_to(x: Tensor, grad: Tensor) -> Tensor:
    """Give a gradient the shape and dtype that `x` had before it was broadcast and promoted."""
    if grad.shape != x.shape:
        grad = grad.sum_to_size(x.shape)
    return as_dtype(grad, x.dtype)
