"""Looks inside an `nn.Module`, above all for what would be lost if the module were not called.

Unless CAN_INSPECT is true, callers must call modules and use none of the functions here.
"""

import sys
from functools import partial
from types import FunctionType, MethodType
from typing import Any, Callable

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling, is_exporting

from .dynamo import constant
from .private import find, report_missing

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_ABSENT = sorted({*_HOOKS, "_modules", "_parameters", "_buffers"} - set(vars(nn.Module())))
for _name in _ABSENT:
    report_missing(f"torch.nn.Module.{_name}")

# torch fills these dictionaries in place, so `any(GLOBAL_HOOKS)` is always up to date.
GLOBAL_HOOKS = tuple(find(f"torch.nn.modules.module:_global{name}") for name in _HOOKS)
_CALL, _CALL_IMPL = nn.Module.__call__, find("torch.nn:Module._call_impl")
CAN_INSPECT = not _ABSENT and None not in (*GLOBAL_HOOKS, _CALL_IMPL)

REPLICATE = "_replicate_for_data_parallel"  # nn.DataParallel makes its replicas with this method.
if not find("torch.nn:Module._replicate_for_data_parallel"):
    CAN_INSPECT = False


CHILDREN = "_modules"


def children(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, this also lists a child that is registered a second time."""
    return module._modules


def parameters(module: nn.Module) -> dict[str, Any]:
    """Its own. One that a parametrisation computes is not among them."""
    return module._parameters


def registry_of(module: nn.Module, name: str) -> str:
    """The name of the dictionary from which `getattr` takes a child, a parameter or a buffer."""
    if name not in module.__dict__ and not hasattr(type(module), name):
        for registry in "_parameters", "_buffers", "_modules":
            if name in getattr(module, registry):
                return registry
    return ""


def has_contents(module: nn.Module) -> bool:
    return len(module._parameters) + len(module._buffers) + len(module._modules) > 0


def is_bare(module: nn.Module) -> bool:
    """Whether a call of it does nothing but run its class's forward. It is quick to answer."""
    return "forward" not in module.__dict__ and not has_hooks(module)


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of it does more than run `module.forward`."""
    forward_hooks = module._forward_pre_hooks or module._forward_hooks
    if forward_hooks or module._backward_pre_hooks or module._backward_hooks:
        return True
    return type(module).__call__ is not _CALL or type(module)._call_impl is not _CALL_IMPL


def only_caches_parameters(module: nn.Module) -> bool:
    """Whether all its hooks are those by which bitsandbytes decodes a parameter once in a call."""
    hooks = [hook for name in _HOOKS for hook in getattr(module, name).values()]
    is_torchs = type(module).__call__ is _CALL and type(module)._call_impl is _CALL_IMPL
    origins = [getattr(hook, "__module__", None) for hook in hooks]
    return is_torchs and all([origin == "bitsandbytes.nn.parametrize" for origin in origins])


def call_on_any_value(model: Callable[[Any], Any], x: Any) -> Any:
    """model(x), where x need not be a tensor.

    On torch 2.8 a strict export does not look inside torch's own modules, and can then give them
    only tensors. So during one we step into a Sequential and its layers, unless a hook must run.
    """
    may_step_in = is_dynamo_compiling() and is_exporting() and CAN_INSPECT
    if not (may_step_in and isinstance(model, nn.Module) and is_bare(model)):
        return model(x)
    if type(model) is not nn.Sequential:
        return type(model).forward(model, x)
    for layer in model:
        x = call_on_any_value(layer, x)
    return x


def is_intercepted(module: nn.Module, stateless: bool) -> bool:
    """Whether a call of the module does more than run its `forward`.

    Two libraries hook every module, only to move parameters and tensors. On a module that is
    `stateless`, without parameters, buffers or children, their hooks have nothing to do.
    """
    if type(module).__call__ is not _CALL or type(module)._call_impl is not _CALL_IMPL:
        return True
    if has_accelerate_hook(module) and not (stateless and _accelerate_only_moves_tensors(module)):
        return True
    hooks = [hook for name in _HOOKS for hook in getattr(module, name).values()]
    return not all([stateless and _is_zero_3s(hook) for hook in hooks])


def _is_zero_3s(hook: Any) -> bool:
    if getattr(hook, "__module__", None) == "deepspeed.utils.nvtx":  # This wraps one function.
        hook = hook.__closure__[0].cell_contents
    return getattr(hook, "__module__", None) == "deepspeed.runtime.zero.parameter_offload"


def quick_tests(module: nn.Module, state: str, name: Callable[[Any], str]) -> tuple[str, str]:
    """The source of two tests for a guard: one of the module's class, and one of the module.

    The first passes while the class's `__call__` is torch's. The second passes while the module has
    no hook, and no `forward` in its `__dict__` other than a method that it has there now. Backward
    hooks count only if the variable `recording` is true. `state` is the source for that `__dict__`,
    and `name` gives the source for a constant.
    """
    kind, own = name(type(module)), getattr(module.__dict__.get("forward"), "__func__", None)
    calls = f"{kind}.__call__ is {name(_CALL)} and {kind}._call_impl is {name(_CALL_IMPL)}"
    forward = f"'forward' in {state}"
    if own is not None:
        forward += f" and getattr({state}['forward'], '__func__', None) is not {name(own)}"
    pre, post, *backward = (f"{state}[{hooks!r}]" for hooks in _HOOKS)
    return calls, f"not ({forward} or {pre} or {post} or recording and ({' or '.join(backward)}))"


# accelerate hooks a module by taking over `forward`, and moves the previous one to this name.
PUT_ASIDE = "_old_forward"


def has_accelerate_hook(module: nn.Module) -> bool:
    return "_hf_hook" in module.__dict__


def _accelerate_only_moves_tensors(module: nn.Module) -> bool:
    """Whether accelerate's hooks, if there are any, only move tensors between devices."""
    hook = module.__dict__.get("_hf_hook")
    parts = [] if hook is None else getattr(hook, "hooks", [hook])
    return all(type(part).__name__ == "AlignDevicesHook" for part in parts)


def accelerate_is_idle(module: nn.Module, device: torch.device) -> bool:
    """Whether the module's hook of accelerate's has nothing to do for an input on that device."""
    hook, forward = module.__dict__["_hf_hook"], module.__dict__.get("forward")
    if not isinstance(forward, partial) or type(hook).__name__ != "AlignDevicesHook":
        return False
    if forward.func.__module__ != "accelerate.hooks" or hook.offload or hook.no_grad:
        return False
    target = hook.execution_device  # A number is an accelerator's index.
    if isinstance(target, int):
        return device.type != "cpu" and device.index == target
    return target is None or torch.device(target) == device


def method_slot(module: nn.Module, method: str) -> str:
    """The attribute in which an instance holds its own version of a method."""
    return PUT_ASIDE if method == "forward" and has_accelerate_hook(module) else method


def instance_method(module: nn.Module, method: str) -> Any:
    """The function that this instance has in place of its class's method, or None."""
    own = module.__dict__.get(method_slot(module, method))
    if isinstance(own, MethodType) and own.__self__ is module:
        own = own.__func__
    return None if own is getattr(type(module), method, None) else own


def is_kernelized(module: nn.Module) -> bool:
    """Whether its forward is a layer's that `kernelize` has put there, and not some other patch."""
    own = instance_method(module, "forward")
    has_hook = hasattr(type(module), "kernel_layer_name")
    return has_hook and isinstance(own, FunctionType) and _kernels_has_loaded(own)


@constant
def _kernels_has_loaded(forward: FunctionType) -> bool:
    """kernels 0.16 leaves no mark on a module, but every release remembers the layers it loaded."""
    repository = getattr(sys.modules.get("kernels"), "LayerRepository", None)
    layers = repository and find(f"{repository.__module__}:_CACHED_LAYER")
    return any(layer.forward is forward for layer in (layers or {}).values())
