"""Detects when torch has to see every operation, so that a kernel launch would be lost on it."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _has_storage, _is_tracing
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

COMPILING = "torch.compile or torch.export is tracing"


def _in_tracing_mode() -> bool:
    from torch._guards import active_fake_mode
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None or active_fake_mode() is not None


def interception(tensors: Iterable[Tensor]) -> str | None:
    """What is intercepting operations on these tensors, or None in plain eager execution."""
    if is_compiling():
        return COMPILING
    if _are_functorch_transforms_active():
        return "a torch.func transform is active"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation is active"
    if _is_tracing() or (is_in_torch_dispatch_mode() and _in_tracing_mode()):
        return "a tracer is recording"
    for x in tensors:
        kind = type(x)
        if kind is not Tensor and kind is not torch.nn.Parameter:
            return f"{kind.__name__} is a tensor subclass"
        if not _has_storage(x):
            return "a batched or sparse tensor has no memory that a kernel can read"
    return None
