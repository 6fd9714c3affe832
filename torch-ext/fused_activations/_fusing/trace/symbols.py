"""Stand-ins for tensors, which record each call that is made on them as a step."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any, Callable, NamedTuple, NoReturn

from torch import Tensor

from ..._core.spec import GELU_NAMES

METADATA = ("dtype", "device")  # A step with such an `op` reads that attribute of a tensor.


class Unproven(Exception):
    """We cannot show what a method computes. The message is a phrase, such as "calls print"."""


class Slot(NamedTuple):
    """Among a step's arguments, the result of the step with this index."""

    step: int


class Step(NamedTuple):
    """One call of a trace. It can be repeated exactly, whether or not we know what it means.

    Args:
        op: What it means: a function's or method's name without underscores, such as "mul". Others
            are "input", "tensor" (an attribute), "child" (a call of one), "branch" and METADATA.
        target: A function; a method's name; the index of the tensor or child among the trace's
            values; or for a branch, the way that it went.
        mutates: Whether it writes its result over its first argument.
        caller: The index of the child in whose forward it was made, if any.
    """

    op: str
    target: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    mutates: bool = False
    caller: int | None = None

    def inputs(self) -> list[int]:
        """The indices of the steps whose results it takes."""
        return _slots((*self.args, *self.kwargs.values()))

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


def _slots(items: Any) -> list[int]:
    if isinstance(items, Slot):
        return [items.step]
    return [i for item in items for i in _slots(item)] if type(items) in (tuple, list) else []


def meaning(name: str, kwargs: dict[str, Any]) -> str:
    """The `op` of a call of one of torch's functions or methods."""
    if name == "gelu":
        return GELU_NAMES[kwargs.get("approximate", "none")]
    return {"div": "truediv", "clip": "clamp"}.get(name.strip("_"), name.strip("_"))


def refuse(reason: str) -> Callable[..., NoReturn]:
    def method(*_: object) -> NoReturn:
        raise Unproven(reason)

    return method


class _Method(partial[Any]):
    """A symbol's method. The real value may be a dtype, for which `is_complex` is not a method."""

    __bool__ = __eq__ = __ne__ = __hash__ = refuse("tests an attribute of a tensor or a dtype")


class Symbol:
    """The result of a step. After an in-place call, it stands for the result of that one.

    Its own attributes have names that no tensor has, so that it can pass on all the others.
    """

    def __init__(self, trace: Any, step: int) -> None:
        self.of_trace, self.of_step = trace, step

    def __getattr__(self, name: str) -> Any:
        if name == "dtype":
            return self.of_trace.record("dtype", None, (self,))
        if name.startswith("_") or not callable(getattr(Tensor, name, None)):
            raise Unproven(f"uses .{name}")
        return _Method(self.of_trace.call_torch, name, name, self)

    def __getitem__(self, index: Any) -> Symbol:
        return self.of_trace.record("getitem", operator.getitem, (self, index))

    def __neg__(self) -> Symbol:
        return self.of_trace.record("neg", operator.neg, (self,))

    def __bool__(self) -> bool:
        return self.of_trace.branch(self)

    # Python would otherwise answer these itself, and the trace would take the answer for a fact.
    __iter__ = __contains__ = refuse("unpacks a tensor")
    __repr__ = __hash__ = refuse("inspects a tensor")


def _operator(op: str, function: Any, reflected: bool = False) -> Callable[[Symbol, Any], Symbol]:
    def method(x: Symbol, y: Any) -> Symbol:
        in_place = function.__name__ != op
        return x.of_trace.record(op, function, (y, x) if reflected else (x, y), mutates=in_place)

    return method


for _op in "add", "sub", "mul", "truediv", "pow", "eq", "ne", "lt", "le", "gt", "ge":
    setattr(Symbol, f"__{_op}__", _operator(_op, getattr(operator, _op)))
    if hasattr(operator, f"i{_op}"):
        setattr(Symbol, f"__r{_op}__", _operator(_op, getattr(operator, _op), reflected=True))
        setattr(Symbol, f"__i{_op}__", _operator(_op, getattr(operator, f"i{_op}")))
