"""Steers Dynamo, the part of torch.compile that follows Python code."""

from __future__ import annotations

import operator
import sys
import threading
from collections import ChainMap
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Callable, TypeVar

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


def remembered(function: Callable[..., T]) -> Callable[..., T]:
    """A `constant` function that also keeps its latest results, for calls without Dynamo."""
    cached = lru_cache(maxsize=1024)(function)

    def call(*arguments: Any) -> T:
        return cached(*arguments)

    call.__name__ = function.__name__
    return constant(call)


def own_tuples(tree: Any) -> Any:
    """A `constant` function's result, copied under Dynamo, which cannot ask its tuples' types."""
    if is_dynamo_compiling() and isinstance(tree, tuple):
        return tuple([own_tuples(x) for x in tree])
    return tree


@constant
def can_specialize() -> bool:
    return find("torch.fx.experimental.symbolic_shapes:guard_scalar") is not None


def specialized(value: T) -> T:
    """Turn a number that Dynamo has made symbolic back into a constant, which it then guards."""
    if is_dynamo_compiling() and isinstance(value, (int, float)) and can_specialize():
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return guard_scalar(value)  # type: ignore[return-value]
    return value


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda right, left: function(left, right)


# In `value @ tensor`, where the value is no tensor but has a `__torch_function__`, Dynamo swaps the
# operands and looks the reflected method up in a table. For `@` that gives `tensor @ value`, and
# for `+=` and the like a call that is not in place. These take those entries' places.
_OPERATORS = ("matmul", "iadd", "isub", "imul", "itruediv", "ipow")
REFLECTED = {f"__{name}__": _reflected(getattr(operator, name)) for name in _OPERATORS}

_TABLE = "BUILTIN_TO_TENSOR_RFN_MAP"
_mending_threads: set[int] = set()
_mending = threading.Lock()


class _Overlay(ChainMap[Any, Any]):
    """Our entries in front of Dynamo's table, which Dynamo may fill meanwhile."""

    def __setitem__(self, key: Any, value: Any) -> None:
        self.maps[-1][key] = value


def _table_and_owner() -> tuple[Any, Any]:
    """The table has moved between releases. Both are None until Dynamo has been imported."""
    for name in "torch._dynamo.variables.builtin", "torch._dynamo.variables.torch_function":
        if (table := getattr(sys.modules.get(name), _TABLE, None)) is not None:
            return table, sys.modules[name]
    return None, None


@constant
def mend_operators() -> None:
    """Show Dynamo the `REFLECTED` operators, until this thread calls `restore_operators`."""
    with _mending:
        _mending_threads.add(threading.get_ident())
        table, owner = _table_and_owner()
        if type(table) is dict:
            ours = {getattr(operator, method): each for method, each in REFLECTED.items()}
            setattr(owner, _TABLE, _Overlay(ours, table))


@constant
def restore_operators() -> None:
    with _mending:
        _mending_threads.discard(threading.get_ident())
        table, owner = _table_and_owner()
        if type(table) is _Overlay and not _mending_threads:
            setattr(owner, _TABLE, table.maps[-1])


@constant
def operators_are_mended() -> bool:
    return type(_table_and_owner()[0]) is _Overlay


_TensorGuards = find("torch._C:_dynamo.guards.TensorGuards") if IS_KNOWN_TORCH else None


def tensor_test(
    tensors: Sequence[torch.Tensor], count: int, trailing: int
) -> Callable[..., bool] | None:
    """A test in C that its arguments are like these, or None. It is the one that Dynamo uses.

    It compares their classes, dtypes, devices, sizes, strides and `requires_grad`, and their
    dispatch keys as the thread's state leaves them, which covers autocast, lazy signs, tracers and
    transforms. It misses some dispatch modes, such as selective checkpointing's. No tensor may be
    there twice. Of the first `count` tensors it compares no strides, and only the last `trailing`
    sizes.
    """
    if _TensorGuards is None or len(set(map(id, tensors))) < len(tensors):
        return None
    sizes: list[list[Any]] = [list(x.shape) for x in tensors]
    strides: list[list[Any]] = [list(x.stride()) for x in tensors]
    for i, x in enumerate(tensors[:count]):
        leading = x.dim() - trailing
        sizes[i][:leading], strides[i] = [None] * leading, [None] * x.dim()
    return _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
