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
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting
from torch.nn import Parameter

from ._constants import constant

# A hashable description of plain tensors in eager execution. Otherwise a bare kernel launch would
# be lost on torch, and this is a string that says why.
Signature = Union[tuple[object, ...], str]

# In these cases a kernel can still run: from an operation in the graph, or on what is wrapped.
COMPILING = "torch.compile is tracing"
TRANSFORMING = "torch.func or forward mode is active"
SHARDED = "the tensors are distributed"
SERVED = (COMPILING, TRANSFORMING, SHARDED)
# This one gets the plain expression without a warning, since a compiler will fuse it.
TRACING = "torch.export is tracing, or torch.compile traces a transform or a tensor subclass"


def are_plain(tensors: tuple[Tensor, ...]) -> bool:
    return all([type(x) is Tensor or type(x) is Parameter for x in tensors])


def are_sharded(tensors: tuple[Tensor, ...]) -> bool:
    """Whether all are DTensors. By name, since importing the class takes a second."""
    return len(tensors) > 0 and all([type(x).__name__ == "DTensor" for x in tensors])


def _in_forward_mode() -> bool:
    return forward_ad._current_level >= 0 and _is_fwd_grad_enabled()


@constant
def _graph_takes_our_operations() -> bool:
    """An exported program must load without this build, and torch.func cannot enter them."""
    return not (is_exporting() or _are_functorch_transforms_active() or _in_forward_mode())


def _of_subclass(kind: type, tensors: tuple[Tensor, ...]) -> str:
    others = {type(x).__name__ for x in tensors if not are_plain((x,))}
    if (are_sharded(tensors) or others == {"AsyncCollectiveTensor"}) and not _in_forward_mode():
        return SHARDED
    return TRACING if is_compiling() else f"{kind.__name__} is a tensor subclass"


def _in_tracing_mode() -> bool:
    from torch._guards import active_fake_mode
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None or active_fake_mode() is not None


def signature(tensors: tuple[Tensor, ...]) -> Signature:
    """This runs on every call, forward and backward, and before validation: it never raises."""
    if is_dynamo_compiling():
        served = _graph_takes_our_operations() and (are_plain(tensors) or are_sharded(tensors))
        return COMPILING if served else TRACING
    if _is_tracing() or (_len_torch_dispatch_stack() and _in_tracing_mode()):
        return TRACING if is_compiling() else "a tracer is recording"
    if _are_functorch_transforms_active():
        if any(level.key() == TransformType.Functionalize for level in get_interpreter_stack()):
            return "torch.func.functionalize is active"
        return TRANSFORMING
    traits: tuple[object, ...] = ()
    for x in tensors:
        kind = type(x)
        if kind is not Tensor and kind is not Parameter:
            return _of_subclass(kind, tensors)
        try:
            address = x.data_ptr()
            alignment = address % 16 if address else None
            traits += (x.shape, x.stride(), x.dtype, x.device, x.is_neg(), alignment)
        except RuntimeError:
            return "a tensor, batched or sparse perhaps, has no memory that a kernel can read"
    return TRANSFORMING if forward_ad._current_level >= 0 and _is_fwd_grad_enabled() else traits
