"""Asks torch what is watching the current call: a tracer, a transform, or forward mode."""

from functools import cache, partial
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .private import find

_is_jit_tracing = find("torch._C:_is_tracing")
if _is_jit_tracing is None and not hasattr(torch.jit, "trace"):
    _is_jit_tracing = bool  # torch has dropped that tracer altogether, so the answer is False.
_count_dispatch_modes = find("torch._C:_len_torch_dispatch_stack")
_is_forward_grad_enabled = find("torch._C:_is_fwd_grad_enabled")
transforms_are_active = find("torch._C:_are_functorch_transforms_active")

# Without one of these, no call can be shown to be an ordinary one that a kernel may serve.
_KNOWS_ORDINARY_CALLS = None not in (
    _is_jit_tracing,
    _count_dispatch_modes,
    _is_forward_grad_enabled,
    transforms_are_active,
    find("torch.autograd.forward_ad:_current_level"),  # A variable, so each use reads it afresh.
    find("torch.autograd.function:_SingleLevelFunction"),  # torch needs it to apply a Function.
)

dispatch_mode_count = _count_dispatch_modes or int
forward_mode_level = partial(getattr, forward_ad, "_current_level", None)

_active_transforms = find("torch._C._functorch:get_interpreter_stack")
_FUNCTIONALIZE = find("torch._C._functorch:TransformType.Functionalize")
# It takes off the wrapper that a finished torch.func transform has left on a tensor.
unwrap_if_dead = find("torch._C._functorch:unwrap_if_dead")
_KNOWS_TRANSFORMS = all(x is not None for x in (_active_transforms, _FUNCTIONALIZE, unwrap_if_dead))

_count_function_modes = find("torch._C:_len_torch_function_stack")
_function_mode_at = find("torch._C:_get_function_stack_at")
_dispatch_mode_at = find("torch._C:_get_dispatch_stack_at")

# The dispatch modes of these modules count, cache or track memory, and change no operation.
_OBSERVERS = ("torch.utils.checkpoint", "torch.utils.flop_counter", "torch.distributed._tools.")


def may_be_watched() -> bool:
    """False for an ordinary eager call. Every call asks this, so it only has to be quick."""
    return (
        is_dynamo_compiling()
        or not _KNOWS_ORDINARY_CALLS
        or _is_jit_tracing()
        or _count_dispatch_modes() > 0
        or transforms_are_active()
        or forward_ad._current_level >= 0
    )


def can_identify_watchers() -> bool:
    """Whether this torch can answer the questions below. They must not be asked otherwise."""
    if not (_KNOWS_ORDINARY_CALLS and _KNOWS_TRANSFORMS):
        return False
    return not _count_dispatch_modes() or None not in _tracing_mode_getters()


def tracer_is_recording() -> bool:
    """Whether jit.trace, make_fx or fake tensors are on."""
    if _count_dispatch_modes() and any(get() is not None for get in _tracing_mode_getters()):
        return True
    return _is_jit_tracing()


def is_functionalizing() -> bool:
    return any(transform.key() == _FUNCTIONALIZE for transform in _active_transforms())


def function_mode_intercepts() -> bool:
    """Whether a function mode is on, other than the one with which torch sets a default device."""
    if _count_function_modes is None or _function_mode_at is None:
        return True
    modes = [_function_mode_at(i) for i in range(_count_function_modes())]
    return not all([type(mode).__name__ == "DeviceContext" for mode in modes])


def dispatch_mode_intercepts() -> bool:
    """Whether a dispatch mode is on that may give an operation another meaning."""
    return any(
        _dispatch_mode_at is None
        or not type(_dispatch_mode_at(i)).__module__.startswith(_OBSERVERS)
        for i in range(_count_dispatch_modes())
    )


def in_forward_mode() -> bool:
    return _KNOWS_ORDINARY_CALLS and forward_ad._current_level >= 0 and _is_forward_grad_enabled()


def is_forward_grad_off() -> bool:
    """It is off in the forward of an autograd Function, and in inference mode."""
    return _is_forward_grad_enabled is not None and not _is_forward_grad_enabled()


@cache
def _tracing_mode_getters() -> tuple[Any, ...]:
    """These are found late, because their modules are slow to import."""
    proxy_mode = find("torch.fx.experimental.proxy_tensor:get_proxy_mode")
    return proxy_mode, find("torch._guards:active_fake_mode")
