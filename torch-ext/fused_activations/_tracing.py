"""Finds out what a module's method computes, by running it on a symbol instead of a tensor.

Only straight-line code that reaches for nothing but torch, math, numbers and `self` is run. What
such code does to a symbol it does to every tensor, and it does nothing else.
"""

from __future__ import annotations

import dis
import inspect
from functools import cache, partial
from types import CodeType, MethodType, ModuleType
from typing import Any, Callable

from torch import nn

from ._symbols import Node, Symbol, Unproven

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "IMPORT_NAME", "MAKE_FUNCTION")
_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


class Trace:
    """`essence` reduces an attribute to what a trace depends on: for a module, to the name of its
    activation, or None.

    `reads` has the essence of each attribute that was read, and `calls` names the children that
    were called, in order, other than activations. Both are filled in even if `run` fails.
    """

    def __init__(self, module: nn.Module, essence: Callable[[object], object]) -> None:
        self._module, self._essence = module, essence
        self.reads: dict[str, object] = {}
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
        value = getattr(self._module, name, NotImplemented)
        if name in self._module._modules and value is not self._module._modules[name]:
            raise Unproven(f"uses self.{name}, which hides a child")
        self.reads[name] = self._essence(value)
        if isinstance(value, nn.Module):
            return partial(self._call, name)
        if isinstance(value, MethodType) and value.__self__ is self._module:
            return MethodType(_checked(value.__func__), _Self(self))
        if value is None or isinstance(value, (int, float, str)):
            return value
        function = value.func if isinstance(value, partial) else value
        if not inspect.isroutine(function):
            raise Unproven(f"uses self.{name}")
        if not _is_library(function):
            _checked(function)
        return value

    def _call(self, name: str, *args: object, **kwargs: object) -> Symbol:
        if kwargs or len(args) != 1 or not isinstance(args[0], Symbol):
            raise Unproven(f"passes {name} more than a tensor")
        if activation := self.reads[name]:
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
