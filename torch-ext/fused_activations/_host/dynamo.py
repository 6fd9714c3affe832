"""Steers Dynamo, the part of torch.compile that follows Python code."""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from typing import Callable, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from .private import find
from .versions import IS_KNOWN_TORCH

T = TypeVar("T")


def constant(function: T) -> T:
    """Make Dynamo call `function` once while it traces, and treat the result as a constant.

    Only literals, plain tuples and functions reliably get in and out. Dynamo stores the result
    among the globals of the function that it compiles, so no public module may define a forward.
    """
    if not IS_KNOWN_TORCH:
        return torch.compiler.assume_constant_result(function)
    # This is all that the public call does, but that one first takes seconds to import Dynamo.
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant
def can_specialize() -> bool:
    return find("torch.fx.experimental.symbolic_shapes:guard_scalar") is not None


def specialized(value: T) -> T:
    """Turn a number that Dynamo has made symbolic back into a constant, which it then guards."""
    if is_dynamo_compiling() and isinstance(value, (int, float)) and can_specialize():
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return guard_scalar(value)  # type: ignore[return-value]
    return value


@constant
def mend_reflected_matmul() -> bool:
    """Make Dynamo keep the order of `value @ tensor`, and return whether it now does.

    Where the value is no tensor but has a `__torch_function__`, Dynamo swaps the operands and looks
    up the reflected method. Its table lacks the one for `@`, so it would call `tensor @ value`.
    """
    for name in "builtin", "torch_function":  # The table has moved between releases.
        module = sys.modules.get(f"torch._dynamo.variables.{name}")
        if (table := getattr(module, "BUILTIN_TO_TENSOR_RFN_MAP", None)) is not None:
            table.setdefault(operator.matmul, torch.Tensor.__rmatmul__)
            return True
    return False


_TensorGuards = find("torch._C:_dynamo.guards.TensorGuards") if IS_KNOWN_TORCH else None


def tensor_test(tensors: Sequence[torch.Tensor]) -> Callable[..., bool] | None:
    """A test in C that its arguments are like these, or None. It is the one that Dynamo uses.

    It compares their classes, dtypes, devices, sizes and strides, and their dispatch keys as the
    thread's state leaves them, which covers autocast and lazy signs. No tensor may be there twice.
    """
    if _TensorGuards is None or len(set(map(id, tensors))) < len(tensors):
        return None
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    return _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
