"""Writes the flat functions that check that a module is still as it was when we decided."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from operator import attrgetter
from types import FunctionType
from typing import Any, Callable

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from ..._core.tensors import Tensors, are_plain
from ..._host import modules
from ..peers import lora
from ..trace.facts import FUNCTION, MISSING, MODULE, Access, Fact, FactKind, traceable_forward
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
    lines = [_require(_test_of_class(values[MODULE], facts, name)), "d0 = self.__dict__"]
    lines += [_require(f"{name(torch)}.{n} is {name(attrgetter(n)(torch))}") for n in implied]
    functions = [f for f in values if isinstance(f, FunctionType)]  # Reloaders swap their code.
    lines += [_require(f"{name(f)}.__code__ is {name(f.__code__)}") for f in functions]
    for index, fact in enumerate(facts, 2):
        (place, access, key), value = fact.read, values[index]
        parent, state = names[place], f"d{place}"  # A module's `__dict__` is slow to reach.
        names[index] = own = name(value) if fact.kind is FactKind.IDENTITY else f"t{index}"
        if access is Access.FORWARD:
            kind = type(values[place])
            test = f"{name(traceable_forward)}({parent}, {key}) is {name(value)}"
            child = values[place]
            # In the usual cases, quicker tests are enough.
            if value is None and modules.children(child) and not key:
                test = f"{state}[{modules.CHILDREN!r}] or {test}"
            elif value is kind.forward and not modules.has_accelerate_hook(child):
                unpatched, bare = modules.quick_tests(child, state, name)
                lines.append(_require(f"{name(kind)}.forward is {own} and {unpatched}"))
                test = f"{bare} or {test}"
        elif fact.kind is FactKind.PROPERTY:
            continue  # It has made the trace fail, and the parent's class is checked already.
        elif fact.kind is FactKind.ABSENT:
            test = _test_of_absence(fact, parent, name)
        elif fact.kind is FactKind.IDENTITY:
            test = f"{source.read(fact, parent)} is {own}"
        elif fact.registry:  # An ordinary attribute of the same name would hide it.
            registry = f"{state}{fact.registry}"
            lines += [f"{registry} = {state}[{fact.registry!r}]", f"{own} = {registry}[{key!r}]"]
            test = f"({_test_of(fact, own, type(value), name)}) and {key!r} not in {state}"
        else:
            lines.append(f"{own} = {source.read(fact, parent)}")
            test = _test_of(fact, own, type(value), name)
        lines.append(_require(test))
        if isinstance(value, nn.Module):
            lines.append(f"d{index} = {own}.__dict__")
    return source.function("holds(self, recording)", _body(lines))


def write_recheck(function: Any, facts: list[Fact], objects: list[int]) -> Any:
    """A function that says whether a child's call has left the facts as the guard found them.

    `objects` has the indices of the tensors and other objects that the method reads. The function
    takes the module and a tuple: x, and then each of those as it was when the call began.
    """
    source, lines = Source(function, facts), []
    name, names = source.constant, {MODULE: "self", FUNCTION: source.constant(function)}
    for index, fact in enumerate(facts, 2):
        (place, access, key), own = fact.read, f"t{index}"
        parent = names[place]
        names[index] = name(fact.value) if fact.kind is FactKind.IDENTITY else own
        if access is Access.FORWARD:
            if fact.value is not None:  # It is always right to call a child.
                bare = f"{name(modules.is_bare)}({parent}) and type({parent}).forward"
                traced = f"{name(traceable_forward)}({parent}, {key})"
                lines.append(_require(f"{bare} is {names[index]} or {traced} is {names[index]}"))
        elif fact.kind is FactKind.ABSENT:
            lines.append(_require(_test_of_absence(fact, parent, name)))
        elif fact.kind is FactKind.IDENTITY:
            lines.append(_require(f"{source.read(fact, parent)} is {names[index]}"))
        elif fact.kind is not FactKind.PROPERTY:
            lines.append(f"{own} = {source.read(fact, parent)}")
            if fact.kind is FactKind.LITERAL:
                lines.append(_require(_test_of(fact, own, type(fact.value), name)))
            elif fact.kind is FactKind.TENSOR or issubclass(fact.value, nn.Module):
                lines.append(_require(f"{own} is objects[{1 + objects.index(index)}]"))
    return source.function("still_holds(self, objects)", _body(lines))


def write_lora_guard(
    layers: tuple[Any, ...], states: tuple[lora.Layer, ...]
) -> Callable[..., Tensors | bool]:
    """A function that gives the tensors as `lora.read` does, if that would find the same states.

    It takes the layers, and returns False in any other case.
    """
    source, bases, adapters = Source(None, []), [], []  # type: Source, list[str], list[str]
    name = source.constant
    lines = [_require(f"{name(F)}.{n} is {name(getattr(F, n))}") for n in ("linear", "dropout")]

    def require_bare(variable: str, path: str, module: nn.Module) -> None:
        kind, state = type(module), f"d{variable}"
        unpatched, bare = modules.quick_tests(module, state, name)
        lines.extend([f"{variable} = {path}", f"{state} = {variable}.__dict__"])
        lines.append(_require(f"{name(kind)}.forward is {name(kind.forward)} and {unpatched}"))
        lines.append(_require(f"type({variable}) is {name(kind)} and {bare}"))

    def require_linear(variable: str, path: str, module: nn.Module) -> list[str]:
        require_bare(variable, path, module)
        tensors = []
        for key in "weight", "bias":
            value, own = getattr(module, key), f"{variable}_{key}"
            registry = modules.registry_of(module, key)
            lines.append(
                f"{own} = d{variable}[{registry!r}][{key!r}]"
                if registry
                else f"{own} = {variable}.{key}"
            )
            is_visible = f" and {key!r} not in d{variable}" if registry else ""
            lines.append(_require(f"type({own}) is {name(type(value))}{is_visible}"))
            tensors += [own] * (value is not None)
        return tensors

    def require_equal(expression: str, variable: str, layer: Any) -> None:
        """The expression has its present value, of the same type."""
        value = copy.copy(eval(expression, {variable: layer}))
        lines.append(
            _require(
                f"type(value := {expression}) is {name(type(value))} and value == {name(value)}"
            )
        )

    for i, (layer, (base, own, is_quantized)) in enumerate(zip(layers, states)):
        L = f"layer{i}"
        if type(layer) is tuple:
            bases.append(f"*{L}")
            continue
        require_bare(L, L, layer)
        kind, children = type(layer), f"d{L}[{modules.CHILDREN!r}]"
        for method in lora.trial_of(kind, kind.forward)[1]:
            same = f"{name(kind)}.{method} is {name(getattr(kind, method))}"
            lines += [_require(same), _require(f"{method!r} not in d{L}")]
        if base:
            bases += require_linear(f"base{i}", f"{children}['base_layer']", layer.base_layer)
        elif is_quantized:
            require_bare(f"base{i}", f"{children}['base_layer']", layer.base_layer)
        else:
            for test in lora.plain_linear, lora.is_bitsandbytes:
                lines.append(_require(f"not {name(test)}({children}['base_layer'])"))
        switches = (
            f"{L}.disable_adapters, {L}.merged, getattr({L}, 'cast_input_dtype_enabled', True)"
        )
        require_equal(f"({switches})", L, layer)
        require_equal(f"{L}.active_adapters", L, layer)
        part = f"{children}[{{!r}}].{modules.CHILDREN}".format
        if not (layer.disable_adapters or layer.merged):
            absent = set(layer.active_adapters) - {adapter.name for adapter in own}
            lines += [_require(f"{key!r} not in {part('lora_A')}") for key in sorted(absent)]
        for j, (key, *_) in enumerate(own):
            variant = f"{key!r} in getattr({L}, 'lora_variant', ()), getattr({L}, 'use_dora', {{}}).get({key!r})"
            require_equal(f"({variant})", L, layer)
            require_equal(f"{L}.scaling[{key!r}]", L, layer)
            for factor in "lora_A", "lora_B":
                path, module = f"{part(factor)}[{key!r}]", getattr(layer, factor)[key]
                adapters += require_linear(f"{factor}{i}_{j}", path, module)
            dropout, D = layer.lora_dropout[key], f"dropout{i}_{j}"
            require_bare(D, f"{part('lora_dropout')}[{key!r}]", dropout)
            if hasattr(dropout, "p"):
                require_equal(f"({D}.p, {D}.training, {D}.inplace)", D, dropout)
    signature = f"gather({', '.join([f'layer{i}' for i in range(len(layers))])}, recording=True)"
    return source.function(
        signature, _body(lines, f"({''.join(f'{x}, ' for x in bases + adapters)})")
    )


def _body(lines: list[str], result: str = "True") -> list[str]:
    body = ["try:", *[f"    {line}" for line in dict.fromkeys(lines)]]
    return [
        *body,
        "except (AttributeError, LookupError, ValueError):",
        "    return False",
        f"return {result}",
    ]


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


def _require(test: str) -> str:
    return f"if not ({test}): return False"
