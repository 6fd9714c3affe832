"""Looks into a module: above all for what would be lost if the module were not called."""

from __future__ import annotations

from types import MethodType
from typing import Any

from torch import nn
from torch.nn.modules import module as _torch


def attribute(module: nn.Module, name: str) -> Any:
    """`getattr`, which for a child takes several times as long. NotImplemented if there is none."""
    child = module._modules.get(name)
    return getattr(module, name, NotImplemented) if child is None else child


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    )


def has_any_hooks(module: nn.Module) -> bool:
    """torch's or accelerate's."""
    return has_hooks(module) or "_hf_hook" in vars(module)


def has_global_hooks() -> bool:
    return bool(
        _torch._global_forward_pre_hooks
        or _torch._global_forward_hooks
        or _torch._global_backward_pre_hooks
        or _torch._global_backward_hooks
    )


def slot(module: nn.Module, method: str) -> str:
    """Where an instance holds a method. accelerate takes `forward`, and calls `_old_forward`."""
    return "_old_forward" if method == "forward" and "_hf_hook" in vars(module) else method


def replacement(module: nn.Module, method: str) -> Any:
    """What this instance has in place of its class's method, or None."""
    own = vars(module).get(slot(module, method))
    if isinstance(own, MethodType) and own.__self__ is module:
        own = own.__func__
    return None if own is getattr(type(module), method, None) else own


def only_moves_tensors(module: nn.Module) -> bool:
    """Whether any hook of accelerate's is the one that moves tensors between devices."""
    hook = vars(module).get("_hf_hook")
    parts = [] if hook is None else getattr(hook, "hooks", [hook])
    return all(type(part).__name__ == "AlignDevicesHook" for part in parts)


def is_ours(function: object) -> bool:
    return (getattr(function, "__module__", None) or "").startswith(f"{__package__}.")
