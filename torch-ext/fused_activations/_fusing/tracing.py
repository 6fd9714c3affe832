"""Finds out what a module's method computes, by running it on a symbol instead of a tensor.

We run only code that has no branches and uses nothing but torch, math, numbers and `self`. Such
code does the same to every tensor as it does to the symbol, and it does nothing else.
"""

from __future__ import annotations

import dis
import inspect
from enum import Enum
from functools import lru_cache, partial
from types import CodeType, MethodType, ModuleType
from typing import Any, NamedTuple

from .._core.portable import portable
from .symbols import Node, Symbol, Unproven

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "IMPORT_NAME", "MAKE_FUNCTION")
_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


@portable
class FactKind(Enum):
    CONSTANT = "constant"  # The value is a number, a string, a function or None.
    METHOD = "method"  # The value is the method's function.
    ACTIVATION = "activation"  # The value names the activation that this child computes.
    LINEAR = "linear"  # This child is a plain `nn.Linear`.
    CHILD = "child"  # This is any other child, which must be called.
    UNKNOWN = "unknown"  # A method that reads this attribute cannot be followed.


@portable
class Fact(NamedTuple):
    """All that a trace needs to know about one attribute of a module."""

    kind: FactKind
    value: Any = None


class MissingFact(Unproven):
    """The method reads the attribute of this name, and the trace has no fact about it yet."""


class Trace:
    """One run of a method, in which `facts` stand in for the module.

    Afterwards, `calls` names the children that were called, in order, other than activations.
    """

    def __init__(self, facts: dict[str, Fact]) -> None:
        self._facts = facts
        self.calls: list[str] = []

    def run(self, function: Any) -> Node:
        """The expression that `function(module, x)` returns."""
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
        """What the method gets when it reads `self.<name>`."""
        if name not in self._facts:
            raise MissingFact(name)
        kind, value = self._facts[name]
        if kind is FactKind.UNKNOWN:
            raise Unproven(f"uses self.{name}")
        if kind is FactKind.METHOD:
            return MethodType(_checked(value), _Self(self))
        if kind is not FactKind.CONSTANT:
            return partial(self._call, name, value)
        function = value.func if isinstance(value, partial) else value
        if callable(function) and not _is_library(function):
            _checked(function)
        return value

    def _call(self, name: str, activation: str | None, /, *args: Any, **kwargs: Any) -> Symbol:
        if kwargs or len(args) != 1 or not isinstance(args[0], Symbol):
            raise Unproven(f"passes {name} more than a tensor")
        if activation:
            return Symbol(Node("activation", (args[0].node,), activation))
        self.calls.append(name)
        return Symbol(Node("module", (args[0].node,), name))


class _Self:
    """Takes the place of `self`, and answers every attribute from the trace's facts."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def __getattribute__(self, name: str) -> object:
        return object.__getattribute__(self, "trace").read(name)


def _is_library(value: object) -> bool:
    """Whether it is torch, math or a function of theirs, which defers to a symbol or fails."""
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    routine = isinstance(value, ModuleType) or inspect.isroutine(value)
    return routine and (name or "").partition(".")[0] in ("torch", "math")


def _checked(function: Any) -> Any:
    """Return the function, if all that it reads from outside is a number or from a library."""
    if not inspect.isfunction(function):
        raise Unproven(f"calls {function!r}")
    outside = {name: function.__globals__.get(name) for name in _globals(function.__code__)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        outside[name] = cell.cell_contents
    for name, value in outside.items():
        if not (_is_library(value) or isinstance(value, (int, float))):
            raise Unproven(f"uses {name}")
    return function


@lru_cache(maxsize=4096)
def _globals(code: CodeType) -> list[str]:
    """The globals that the code reads. This refuses code that branches or has side effects."""
    steps = list(dis.get_instructions(code))
    if any(step.opcode in _JUMPS or "EXC" in step.opname for step in steps):
        raise Unproven("has a branch or a loop")
    if any(step.opname in _STORES for step in steps):
        raise Unproven("changes more than its own variables")
    return [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
