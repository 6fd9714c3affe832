"""Applies a Function under torch.func, in a fraction of the host time that `apply` takes.

`Function.apply` peels off one transform at a time. For each it builds a class and walks several
pytrees. This takes the same steps for flat arguments: tensors, then one other object. The steps
use private functions, so a torch that we do not know gets the ordinary `apply`.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, Callable

import torch
from torch._C import _functorch
from torch._functorch import pyfunctorch, utils
from torch.autograd import Function, forward_ad

from ._support import knows_functorch

Results = tuple[Any, ...]  # Tensors, or None.
Apply = Callable[..., Results]


def fast_apply(function: Any) -> Apply:
    """`function.apply`, for a Function that returns a tuple."""
    if not knows_functorch():
        return function.apply

    def apply(*args: Any) -> Results:
        tensors, last = list(map(_functorch.unwrap_if_dead, args[:-1])), args[-1]
        if _functorch.peek_interpreter_stack() is None:
            return super(Function, function).apply(*tensors, last)
        transform: Any = pyfunctorch.retrieve_current_functorch_interpreter()
        if not isinstance(transform, pyfunctorch.VmapInterpreter):
            with utils.enable_single_level_autograd_function():
                return one_level[torch.is_grad_enabled()](*map(transform._cptr.lift, tensors), last)

        level, info = transform.level(), SimpleNamespace(batch_size=transform.batch_size())
        inner, dims = zip(*[_functorch._unwrap_batched(x, level) for x in tensors])
        with transform.lower():
            if all(dim is None for dim in dims):
                return apply(*inner, last)
            results, dim = function.vmap(info, dims, *inner, last)
        return _wrapped(_functorch._add_batch_dim, results, dim, level)

    one_level = [_one_level(function, apply, grad_mode) for grad_mode in (False, True)]
    return apply


def _one_level(function: Any, apply: Apply, grad_mode: bool) -> Apply:
    """`function` as the innermost transform sees it, if that one differentiates."""

    class OneLevel(torch.autograd.function._SingleLevelFunction):
        setup_context = staticmethod(function.setup_context)
        backward = staticmethod(function.backward)
        jvp = staticmethod(function.jvp)

        @staticmethod
        def forward(*args: Any) -> Results:
            transform = pyfunctorch.retrieve_current_functorch_interpreter()
            level = transform.level()
            tensors = [_functorch._unwrap_for_grad(x, level) for x in args[:-1]]
            # Both modes are off in any `forward`, but the outer transforms need them.
            forward_mode = forward_ad._set_fwd_grad_enabled(True)
            with forward_mode, torch.set_grad_enabled(grad_mode), transform.lower():
                results = apply(*tensors, args[-1])
            return _wrapped(_functorch._wrap_for_grad, results, level)

    return OneLevel.apply  # type: ignore[attr-defined]


def _wrapped(wrap: Callable[..., torch.Tensor], results: Results, *args: int) -> Results:
    return tuple([None if x is None else wrap(x, *args) for x in results])
