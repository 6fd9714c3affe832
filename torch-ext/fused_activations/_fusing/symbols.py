"""A stand-in for a tensor, which records the few operations that we understand."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any, Callable, NamedTuple, NoReturn

import torch
import torch.nn.functional as F

from .._core.spec import GELU_NAMES


class Unproven(Exception):
    """We cannot show what a method computes. The message is a phrase, such as "has a branch"."""


class Node(NamedTuple):
    """One step of a traced expression. Its operands are other nodes or numbers.

    `op` is a key of POINTWISE, or "input", or one of these, which have a `detail`:
    - "module" or "activation": the name of the child or of the activation.
    - "clamp": the two bounds.
    - "half": 0 or 1, for the first or second half of the last dimension.
    - "lane": 0 or 1, for its even or odd positions.
    """

    op: str
    operands: tuple[Any, ...] = ()
    detail: Any = None


_OPERATORS = ("add", "sub", "mul", "truediv", "pow")
POINTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in (*_OPERATORS, "neg")},
    **{name: getattr(torch, name) for name in ("square", "tanh", "sigmoid", "erf", "relu")},
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


class Symbol:
    def __init__(self, node: Node) -> None:
        self.node = node

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in POINTWISE and name not in _STRUCTURAL:
            raise Unproven(f"uses .{name}")
        return partial(_call, name, self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if not any(function is getattr(place, name, None) for place in (torch, F)):
            raise Unproven("mixes in a tensor of its own")
        return _call(name, *args, **(kwargs or {}))

    def __getitem__(self, index: Any) -> Symbol:
        for lane, starts in enumerate([(None, 0), (1,)]):
            if any(index == (..., slice(start, None, 2)) for start in starts):
                return Symbol(Node("lane", (self.node,), lane))
        raise Unproven("indexes a tensor")

    def __neg__(self) -> Symbol:
        return _call("neg", self)


def _in_place(*_: object) -> NoReturn:
    raise Unproven("works in place")


for _name in _OPERATORS:
    setattr(Symbol, f"__{_name}__", lambda x, y, op=_name: _call(op, x, y))
    setattr(Symbol, f"__r{_name}__", lambda x, y, op=_name: _call(op, y, x))
    setattr(Symbol, f"__i{_name}__", _in_place)


def _operand(x: object) -> Any:
    if isinstance(x, Symbol):
        return x.node
    if isinstance(x, (int, float)):
        return float(x)
    raise Unproven(f"computes with a {type(x).__name__} of its own")


def _chunk(x: Symbol, chunks: int, dim: int = 0) -> tuple[Symbol, ...]:
    if (chunks, dim) != (2, -1):
        raise Unproven("splits a tensor, but not into two along the last dimension")
    return tuple(Symbol(Node("half", (_operand(x),), half)) for half in (0, 1))


def _clamp(x: Symbol, min: float | None = None, max: float | None = None) -> Symbol:
    if not all(bound is None or isinstance(bound, (int, float)) for bound in (min, max)):
        raise Unproven("clamps to a tensor")
    return Symbol(Node("clamp", (_operand(x),), (min, max)))


_STRUCTURAL: dict[str, Callable[..., Any]] = {"chunk": _chunk, "clamp": _clamp, "clip": _clamp}


def _call(name: str, *args: Any, **kwargs: Any) -> Any:
    if name in _STRUCTURAL:
        return _STRUCTURAL[name](*args, **kwargs)
    if kwargs.pop("inplace", False):
        _in_place()
    if name == "gelu":
        name = GELU_NAMES[kwargs.pop("approximate", "none")]
    if name not in POINTWISE or kwargs:
        raise Unproven(f"calls {name}")
    return Symbol(Node(name, tuple(map(_operand, args))))
