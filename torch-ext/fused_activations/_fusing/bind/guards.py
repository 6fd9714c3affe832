"""Writes the flat functions that check that the facts behind a trace still hold."""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter
from types import FunctionType
from typing import Any, Callable

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from ..._core.tensors import are_plain
from ..._host import modules
from ..trace.facts import (
    FUNCTION,
    MISSING,
    MODULE,
    Access,
    Fact,
    FactKind,
    has_too_many_layers,
    traceable_forward,
)
from .source import Source

Guard = Callable[[nn.Module, bool], bool]  # It takes the module, and whether autograd is on.


def write_guard(
    function: Any, facts: list[Fact], values: list[Any], implied: Iterable[str]
) -> Guard:
    """`values` are what the facts were read from.

    `implied` holds the names under `torch` that the traced code calls without reading them, such
    as `Tensor.__mul__` for a `*`. The guard fails if one of them is replaced.
    """
    source = Source(function, facts)
    name = source.constant
    names = {MODULE: "self", FUNCTION: name(function)}
    source.require(_test_of_class(values[MODULE], facts, name))
    source.lines.append("d0 = self.__dict__")
    for each in implied:
        source.require(f"{name(torch)}.{each} is {name(attrgetter(each)(torch))}")
    for value in values:
        if isinstance(value, FunctionType):  # Reloaders swap a function's code.
            source.require(f"{name(value)}.__code__ is {name(value.__code__)}")
    for index, fact in enumerate(facts, 2):
        (place, access, key), value = fact.read, values[index]
        parent, state = names[place], f"d{place}"  # A module's `__dict__` is slow to reach.
        names[index] = own = name(value) if fact.kind is FactKind.IDENTITY else f"t{index}"
        if access is Access.FORWARD:
            child, kind = values[place], type(values[place])
            test = f"{name(traceable_forward)}({parent}, {key}) is {name(value)}"
            # In the usual cases, quicker tests are enough.
            if value is None and has_too_many_layers(child, key):
                test = f"{state}[{modules.CHILDREN!r}] or {test}"
            elif value is kind.forward and not modules.has_accelerate_hook(child):
                unpatched, bare = modules.quick_tests(child, state, name)
                source.require(f"{name(kind)}.forward is {own} and {unpatched}")
                test = f"{bare} or {test}"
        elif fact.kind is FactKind.PROPERTY:
            continue  # It has made the trace fail, and the parent's class is checked already.
        elif fact.kind is FactKind.ABSENT:
            test = _test_of_absence(fact, parent, name)
        elif fact.kind is FactKind.IDENTITY:
            test = f"{source.read(fact, parent)} is {own}"
        elif fact.registry:  # An ordinary attribute of the same name would hide it.
            source.lines.append(f"{own} = {state}[{fact.registry!r}][{key!r}]")
            test = f"({_test_of(fact, own, type(value), name)}) and {key!r} not in {state}"
        else:
            source.lines.append(f"{own} = {source.read(fact, parent)}")
            test = _test_of(fact, own, type(value), name)
        source.require(test)
        if isinstance(value, nn.Module):
            source.lines.append(f"d{index} = {own}.__dict__")
    return source.guard("holds(self, recording)")


def write_recheck(function: Any, facts: list[Fact], objects: list[int]) -> Any:
    """A function that says whether a child's call has left the facts as the guard found them.

    `objects` has the indices of the tensors and other objects that the method reads. The function
    takes the module and a tuple: x, and then each of those as it was when the call began.
    """
    source = Source(function, facts)
    name, names = source.constant, {MODULE: "self", FUNCTION: source.constant(function)}
    for index, fact in enumerate(facts, 2):
        (place, access, key), own = fact.read, f"t{index}"
        parent = names[place]
        names[index] = name(fact.value) if fact.kind is FactKind.IDENTITY else own
        if access is Access.FORWARD:
            if fact.value is not None:  # It is always right to call a child.
                bare = f"{name(modules.is_bare)}({parent}) and type({parent}).forward"
                traced = f"{name(traceable_forward)}({parent}, {key})"
                source.require(f"{bare} is {names[index]} or {traced} is {names[index]}")
        elif fact.kind is FactKind.ABSENT:
            source.require(_test_of_absence(fact, parent, name))
        elif fact.kind is FactKind.IDENTITY:
            source.require(f"{source.read(fact, parent)} is {names[index]}")
        elif fact.kind is not FactKind.PROPERTY:
            source.lines.append(f"{own} = {source.read(fact, parent)}")
            if fact.kind is FactKind.LITERAL:
                source.require(_test_of(fact, own, type(fact.value), name))
            elif fact.kind is FactKind.TENSOR or issubclass(fact.value, nn.Module):
                source.require(f"{own} is objects[{1 + objects.index(index)}]")
    return source.guard("still_holds(self, objects)")


def _test_of_absence(fact: Fact, parent: str, name: Callable[[Any], str]) -> str:
    if fact.read.access is Access.GLOBAL:
        return f"{fact.read.key!r} not in {parent}.__globals__"
    return f"getattr({parent}, {fact.read.key!r}, {name(MISSING)}) is {name(MISSING)}"


def _test_of_class(module: nn.Module, facts: list[Fact], name: Callable[[Any], str]) -> str:
    """For each call, peft's LoRA on experts parametrises the module, which gives it a new class.

    That class only adds properties. If the trace read one of those names, its own test fails.
    """
    if any(fact.kind is FactKind.PROPERTY for fact in facts):
        return f"type(self) is {name(type(module))}"
    kind = name(type_before_parametrizations(module))
    return f"type(self) is {kind} or {name(type_before_parametrizations)}(self) is {kind}"


def _test_of(fact: Fact, own: str, kind: type, name: Callable[[Any], str]) -> str:
    same_type = f"type({own}) is {name(kind)}"
    if fact.kind is FactKind.LITERAL:
        return f"{own} is {name(fact.value)} or {same_type} and {own} == {name(fact.value)}"
    if fact.kind is FactKind.TENSOR and fact.value:  # FSDP swaps parameters for plain views.
        return f"{same_type} or {name(are_plain)}(({own},))"
    return same_type
