"""Looks inside an `nn.Module`, above all for what would be lost if the module were not called.

Unless CAN_INSPECT is true, callers must call modules and use none of the functions here.
"""

from collections.abc import Iterable
from types import MethodType
from typing import Any

from torch import nn
from torch.nn import Linear

from .private import find, report_missing

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_ABSENT = sorted({*_HOOKS, "_modules", "_parameters", "_buffers"} - set(vars(nn.Module())))
for _name in _ABSENT:
    report_missing(f"torch.nn.Module.{_name}")

# torch fills these dictionaries in place, so `any(GLOBAL_HOOKS)` is always up to date.
GLOBAL_HOOKS = tuple(find(f"torch.nn.modules.module:_global{name}") for name in _HOOKS)
CAN_INSPECT = not _ABSENT and None not in GLOBAL_HOOKS


def children(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, this also lists a child that is registered a second time."""
    return module._modules


def child_parameters(module: Any, name: str) -> dict[str, Any]:
    """The parameters that a child has registered itself, by their names."""
    return module._modules[name]._parameters


def attribute(module: nn.Module, name: str) -> Any:
    """A `getattr` that is several times as fast for a child. NotImplemented stands for nothing."""
    child = module._modules.get(name)
    if child is None or name in module.__dict__:
        return getattr(module, name, NotImplemented)
    return child


def has_contents(module: nn.Module) -> bool:
    return bool(module._parameters or module._buffers or module._modules)


def has_hooks(module: nn.Module) -> bool:
    return any([getattr(module, name) for name in _HOOKS])


def is_plain_linear(module: nn.Module) -> bool:
    """Whether a call of the module does nothing but `F.linear` with its two parameters."""
    if type(module) is not Linear or Linear.forward.__module__ != Linear.__module__:
        return False
    registered = "weight" in module._parameters and "bias" in module._parameters
    replaced = any([name in module.__dict__ for name in ("forward", "weight", "bias")])
    return registered and not (replaced or has_hooks(module))


def children_are_bare(
    module: nn.Module, expected: Iterable[tuple[str, type, Any]], recording: bool
) -> bool:
    """Whether each (name, class, class's forward) still describes a child with nothing attached.

    A fused module asks this on every call. Backward hooks count only while autograd is `recording`.
    """
    own = module.__dict__
    present = own["_modules"]
    for name, kind, forward in expected:
        child = present.get(name)
        if type(child) is not kind or kind.forward is not forward or name in own:
            return False
        state = child.__dict__
        if state["_forward_hooks"] or state["_forward_pre_hooks"] or "forward" in state:
            return False
        if recording and (state["_backward_hooks"] or state["_backward_pre_hooks"]):
            return False
        if kind is Linear and ("weight" in state or "bias" in state):
            return False
    return True


# accelerate hooks a module by taking over `forward`, and moves the previous one to `_old_forward`.


def has_accelerate_hook(module: nn.Module) -> bool:
    return "_hf_hook" in module.__dict__


def accelerate_only_moves_tensors(module: nn.Module) -> bool:
    """Whether accelerate's hooks, if there are any, only move tensors between devices."""
    hook = module.__dict__.get("_hf_hook")
    parts = [] if hook is None else getattr(hook, "hooks", [hook])
    return all(type(part).__name__ == "AlignDevicesHook" for part in parts)


def method_slot(module: nn.Module, method: str) -> str:
    """The attribute in which an instance holds its own version of a method."""
    return "_old_forward" if method == "forward" and has_accelerate_hook(module) else method


def instance_method(module: nn.Module, method: str) -> Any:
    """The function that this instance has in place of its class's method, or None."""
    own = module.__dict__.get(method_slot(module, method))
    if isinstance(own, MethodType) and own.__self__ is module:
        own = own.__func__
    return None if own is getattr(type(module), method, None) else own
