"""Looks into a module: above all for what would be lost if the module were not called."""

from __future__ import annotations

from types import MethodType
from typing import Any

from torch import nn
from torch.nn.modules import module as _torch

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_HOOKS = tuple(getattr(_torch, f"_global{name}") for name in HOOKS)


def attribute(module: nn.Module, name: str) -> Any:
    """`getattr`, which for a child takes several times as long. NotImplemented if there is none."""
    child = module._modules.get(name)
    if child is None or name in module.__dict__:
        return getattr(module, name, NotImplemented)
    return child


def has_hooks(module: nn.Module) -> bool:
    return any([getattr(module, name) for name in HOOKS])


def is_plain_linear(module: nn.Module) -> bool:
    """Whether all that a call of it does is `F.linear` of its two parameters."""
    if type(module) is not nn.Linear or nn.Linear.forward.__module__ != nn.Linear.__module__:
        return False
    own = "weight" in module._parameters and "bias" in module._parameters
    replaced = any([name in module.__dict__ for name in ("forward", "weight", "bias")])
    return own and not (replaced or has_hooks(module))


def has_any_hooks(module: nn.Module) -> bool:
    """torch's or accelerate's."""
    return has_hooks(module) or "_hf_hook" in module.__dict__


def slot(module: nn.Module, method: str) -> str:
    """Where an instance holds a method. accelerate takes `forward`, and calls `_old_forward`."""
    return "_old_forward" if method == "forward" and "_hf_hook" in module.__dict__ else method


def replacement(module: nn.Module, method: str) -> Any:
    """What this instance has in place of its class's method, or None."""
    own = module.__dict__.get(slot(module, method))
    if isinstance(own, MethodType) and own.__self__ is module:
        own = own.__func__
    return None if own is getattr(type(module), method, None) else own


def only_moves_tensors(module: nn.Module) -> bool:
    """Whether any hook of accelerate's is the one that moves tensors between devices."""
    hook = module.__dict__.get("_hf_hook")
    parts = [] if hook is None else getattr(hook, "hooks", [hook])
    return all(type(part).__name__ == "AlignDevicesHook" for part in parts)


def is_ours(function: object) -> bool:
    return (getattr(function, "__module__", None) or "").startswith(f"{__package__}.")
