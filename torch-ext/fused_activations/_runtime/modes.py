"""Works out the mode of a call, and the key under which its plan can be cached."""

from __future__ import annotations

from enum import Enum
from typing import Optional

from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting
from torch.nn import Parameter

from .._core.tensors import Tensors, are_plain
from .._host import torch_state
from .._host.distributed import are_dtensors, is_pending
from .._host.dynamo import can_specialize, constant
from .._host.torch_state import in_forward_mode, may_be_watched


class Mode(Enum):
    """The circumstances of a call. Each value is a phrase for warnings and errors."""

    # In these modes our kernels can run.
    EAGER = "the tensors are plain, and nothing is tracing"
    COMPILE = "torch.compile is tracing"
    TRANSFORM = "torch.func or forward mode is active"
    SHARDED = "the tensors are distributed"

    # In these, torch would not notice a kernel's launch, so it gets the plain expression.
    EXPORT = "torch.export is tracing, or torch.compile traces a transform or a tensor subclass"
    TRACER = "a tracer is recording"
    FUNCTIONALIZE = "torch.func.functionalize is active"
    SUBCLASS = "{subclass} is a tensor subclass"
    NO_MEMORY = "a tensor, batched or sparse perhaps, has no memory that a kernel can read"
    UNKNOWN = "this torch lacks a private name that would show whether a kernel may run"


KERNEL_MODES = (Mode.EAGER, Mode.COMPILE, Mode.TRANSFORM, Mode.SHARDED)
EAGER = Mode.EAGER  # For the hot path, since a global is quicker to read than an enum's member.

# All that a plan depends on in a call's tensors, or None if the plan must not be cached.
Key = Optional[tuple[object, ...]]

# In these two modes a plan only unwraps its tensors, and so serves every shape.
_TRANSFORMED = Mode.TRANSFORM, (Mode.TRANSFORM,)
_SHARDED = Mode.SHARDED, (Mode.SHARDED,)


def describe(tensors: Tensors) -> tuple[Mode, Key]:
    """This runs on every call, forward and backward. It precedes validation, so it never raises."""
    watched = may_be_watched()
    if watched:
        if is_dynamo_compiling():
            served = (are_plain(tensors) or are_dtensors(tensors)) and _graph_can_hold_our_calls()
            return Mode.COMPILE if served else Mode.EXPORT, None
        if not torch_state.can_identify_watchers():
            return Mode.UNKNOWN, None
        if torch_state.tracer_is_recording():
            return Mode.EXPORT if is_compiling() else Mode.TRACER, None
        if torch_state.transforms_are_active():
            return (Mode.FUNCTIONALIZE, None) if torch_state.is_functionalizing() else _TRANSFORMED
    key: tuple[object, ...] = ()
    for x in tensors:
        kind = type(x)
        if kind is not Tensor and kind is not Parameter:
            return _describe_subclasses(tensors)
        try:
            address = x.data_ptr()
            alignment = address % 16 if address else None
            key += (x.shape, x.stride(), x.dtype, x.device, x.is_neg(), alignment)
        except RuntimeError:
            return Mode.NO_MEMORY, None
    return _TRANSFORMED if watched and in_forward_mode() else (EAGER, key)


def reason(mode: Mode, tensors: Tensors) -> str:
    """The mode in a user's words."""
    subclasses = [type(x).__name__ for x in tensors if not are_plain((x,))]
    return mode.value.format(subclass=subclasses[0] if subclasses else "")


def _describe_subclasses(tensors: Tensors) -> tuple[Mode, Key]:
    only_pending = all([is_pending(x) or are_plain((x,)) for x in tensors])
    if (are_dtensors(tensors) or only_pending) and not in_forward_mode():
        return _SHARDED
    return Mode.EXPORT if is_compiling() else Mode.SUBCLASS, None


@constant
def _graph_can_hold_our_calls() -> bool:
    """An exported program must load without this build, and torch.func cannot enter them."""
    if is_exporting() or not (torch_state.can_identify_watchers() and can_specialize()):
        return False
    return not (torch_state.transforms_are_active() or in_forward_mode())
