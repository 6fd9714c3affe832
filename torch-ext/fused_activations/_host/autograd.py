"""Applies autograd Functions in less host time than `Function.apply` takes."""

from functools import partial
from types import SimpleNamespace
from typing import Any, Callable

import torch
from torch import Tensor
from torch.autograd import Function

from .private import find
from .torch_state import unwrap_if_dead
from .versions import IS_KNOWN_TORCH

Apply = Callable[..., tuple[Tensor, ...]]

# `direct_apply(cls)` is `cls.apply` without any override, and without the Python part of
# `Function.apply`, which only torch.func needs. Callers make sure that no transform is active.
_base = torch._C._FunctionBase if find("torch._C:_FunctionBase.apply") else Function
direct_apply: Callable[[type], Any] = partial(vars(_base)["apply"].__get__, None)

_FUNCTORCH_NAMES = {
    "innermost_transform": "torch._C._functorch:peek_interpreter_stack",
    "unwrap_batched": "torch._C._functorch:_unwrap_batched",
    "wrap_batched": "torch._C._functorch:_add_batch_dim",
    "unwrap_for_grad": "torch._C._functorch:_unwrap_for_grad",
    "wrap_for_grad": "torch._C._functorch:_wrap_for_grad",
    "current_transform": "torch._functorch.pyfunctorch:retrieve_current_functorch_interpreter",
    "Vmap": "torch._functorch.pyfunctorch:VmapInterpreter",
    "allow_single_level": "torch._functorch.utils:enable_single_level_autograd_function",
    "SingleLevelFunction": "torch.autograd.function:_SingleLevelFunction",
    "set_forward_grad": "torch.autograd.forward_ad:_set_fwd_grad_enabled",
}
_functorch: Any = SimpleNamespace(
    **{alias: find(name) if IS_KNOWN_TORCH else None for alias, name in _FUNCTORCH_NAMES.items()}
)


def apply_under_transforms(function: Any) -> Apply:
    """A faster `function.apply` for use under torch.func, or the ordinary one on an unknown torch.

    The ordinary one peels off a transform at a time, and for each it builds a class and walks
    several pytrees. This takes the same steps for a Function whose arguments are tensors followed
    by one other object, and whose results are a tuple of tensors.
    """
    if None in vars(_functorch).values():
        return function.apply

    def apply(*args: Any) -> tuple[Tensor, ...]:
        tensors, last = list(map(unwrap_if_dead, args[:-1])), args[-1]
        if _functorch.innermost_transform() is None:
            return direct_apply(function)(*tensors, last)
        transform = _functorch.current_transform()
        if not isinstance(transform, _functorch.Vmap):
            with _functorch.allow_single_level():
                return one_level[torch.is_grad_enabled()](*map(transform._cptr.lift, tensors), last)

        level, info = transform.level(), SimpleNamespace(batch_size=transform.batch_size())
        inner, dims = zip(*[_functorch.unwrap_batched(x, level) for x in tensors])
        with transform.lower():
            if all(dim is None for dim in dims):
                return apply(*inner, last)
            results, dim = function.vmap(info, dims, *inner, last)
        return tuple([_functorch.wrap_batched(y, dim, level) for y in results])

    one_level = [_one_level(function, apply, grad_mode) for grad_mode in (False, True)]
    return apply


def _one_level(function: Any, apply: Apply, grad_mode: bool) -> Apply:
    """Applies `function` for the innermost transform, if that is one which differentiates."""

    class OneLevel(_functorch.SingleLevelFunction):
        setup_context = staticmethod(function.setup_context)
        backward = staticmethod(function.backward)
        jvp = staticmethod(function.jvp)

        @staticmethod
        def forward(*args: Any) -> tuple[Tensor, ...]:
            transform = _functorch.current_transform()
            level = transform.level()
            tensors = [_functorch.unwrap_for_grad(x, level) for x in args[:-1]]
            # Autograd turns both modes off inside any `forward`, but outer transforms need them.
            forward_mode = _functorch.set_forward_grad(True)
            with forward_mode, torch.set_grad_enabled(grad_mode), transform.lower():
                results = apply(*tensors, args[-1])
            return tuple([_functorch.wrap_for_grad(y, level) for y in results])

    return OneLevel.apply
