"""Finds out what a module's method computes, by running it on a symbol instead of a tensor.

Only straight-line code that reaches for nothing but torch, math, numbers and `self` is run. What
such code does to a symbol it does to every tensor, and it does nothing else.
"""

from __future__ import annotations

import dis
import inspect
from functools import cache, partial
from types import CodeType, MethodType, ModuleType
from typing import Any

from .symbols import Node, Symbol, Unproven

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "IMPORT_NAME", "MAKE_FUNCTION")
_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS

CHILD, LINEAR, METHOD, OTHER = "child", "linear", "method", "other"


class Missing(Unproven):
    """The method reads the attribute of this name, and there is no fact about it."""


class Trace:
    """`facts` stand for the module. For each attribute they have a number, a string, a function or
    None; or (CHILD, its activation's name or None), (LINEAR, None) for a plain `nn.Linear`,
    (METHOD, its function) or (OTHER, None).

    `calls` names the children that were called, in order, other than activations.
    """

    def __init__(self, facts: dict[str, Any]) -> None:
        self._facts = facts
        self.calls: list[str] = []

    def run(self, function: Any) -> Node:
        """`function(module, x)`."""
        if not inspect.isfunction(function):
            raise Unproven("is not a Python function")
        code = function.__code__
        if code.co_argcount != 2 or code.co_kwonlyargcount or code.co_flags & _VARIADIC:
            raise Unproven("does not take exactly one argument")
        try:
            result = _checked(function)(_Self(self), Symbol(Node("input")))
        except Unproven:
            raise
        except Exception as error:  # It was written for tensors, and can fail in any way.
            raise Unproven(f"cannot be followed ({type(error).__name__}: {error})") from None
        if not isinstance(result, Symbol):
            raise Unproven("does not return one tensor")
        return result.node

    def read(self, name: str) -> object:
        if name not in self._facts:
            raise Missing(name)
        fact = self._facts[name]
        if isinstance(fact, tuple):
            kind, detail = fact
            if kind == OTHER:
                raise Unproven(f"uses self.{name}")
            if kind in (CHILD, LINEAR):
                return partial(self._call, name, detail)
            return MethodType(_checked(detail), _Self(self))
        function = fact.func if isinstance(fact, partial) else fact
        if callable(function) and not _is_library(function):
            _checked(function)
        return fact

    def _call(self, name: str, activation: str | None, /, *args: Any, **kwargs: Any) -> Symbol:
        if kwargs or len(args) != 1 or not isinstance(args[0], Symbol):
            raise Unproven(f"passes {name} more than a tensor")
        if activation:
            return Symbol(Node("activation", (args[0].node,), activation))
        self.calls.append(name)
        return Symbol(Node("module", (args[0].node,), name))


class _Self:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def __getattribute__(self, name: str) -> object:
        return object.__getattribute__(self, "trace").read(name)


def _is_library(value: object) -> bool:
    """torch, math, or a function of theirs. Given a symbol, that hands over to it or fails."""
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    routine = isinstance(value, ModuleType) or inspect.isroutine(value)
    return routine and (name or "").partition(".")[0] in ("torch", "math")


def _checked(function: Any) -> Any:
    if not inspect.isfunction(function):
        raise Unproven(f"calls {function!r}")
    outside = {name: function.__globals__.get(name) for name in _globals(function.__code__)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        outside[name] = cell.cell_contents
    for name, value in outside.items():
        if not (_is_library(value) or isinstance(value, (int, float))):
            raise Unproven(f"uses {name}")
    return function


@cache
def _globals(code: CodeType) -> list[str]:
    steps = list(dis.get_instructions(code))
    if any(step.opcode in _JUMPS or "EXC" in step.opname for step in steps):
        raise Unproven("has a branch or a loop")
    if any(step.opname in _STORES for step in steps):
        raise Unproven("changes more than its own variables")
    return [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
