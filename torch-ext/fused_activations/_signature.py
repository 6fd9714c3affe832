"""Reduces a call's tensors to everything that validation, dispatch and a launch depend on."""

from __future__ import annotations

from typing import Union

from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_fwd_grad_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Parameter

# A hashable description of plain tensors in eager execution. Otherwise a bare kernel launch would
# be lost on torch, and this is a string that says why.
Signature = Union[tuple[object, ...], str]

COMPILING = "torch.compile or torch.export is tracing"
TRANSFORMING = "torch.func or forward mode is active"  # The one case that a Function can serve.


def _in_tracing_mode() -> bool:
    from torch._guards import active_fake_mode
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None or active_fake_mode() is not None


def signature(tensors: tuple[Tensor, ...]) -> Signature:
    """This runs on every call, forward and backward, and before validation: it never raises."""
    if is_dynamo_compiling():
        return COMPILING
    if _is_tracing() or (_len_torch_dispatch_stack() and _in_tracing_mode()):
        return COMPILING if is_compiling() else "a tracer is recording"
    if _are_functorch_transforms_active():
        if any(level.key() == TransformType.Functionalize for level in get_interpreter_stack()):
            return "torch.func.functionalize is active"
        return TRANSFORMING
    traits: tuple[object, ...] = ()
    for x in tensors:
        kind = type(x)
        if kind is not Tensor and kind is not Parameter:
            return COMPILING if is_compiling() else f"{kind.__name__} is a tensor subclass"
        try:
            address = x.data_ptr()
            alignment = address % 16 if address else None
            traits += (x.shape, x.stride(), x.dtype, x.device, x.is_neg(), alignment)
        except RuntimeError:
            return "a tensor, batched or sparse perhaps, has no memory that a kernel can read"
    return TRANSFORMING if forward_ad._current_level >= 0 and _is_fwd_grad_enabled() else traits
