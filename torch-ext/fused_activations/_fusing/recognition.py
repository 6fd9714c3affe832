"""Finds the recipe for a real module, by giving a trace the facts about it that it asks for."""

from __future__ import annotations

from functools import lru_cache, partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from torch import nn

from .._core.ownership import is_ours
from .._core.portable import flatten, unflatten
from .._core.spec import SPECS
from .._host import modules
from .._host.dynamo import constant, specialized
from .._pointwise.modules import Activation
from .matching import match
from .recipe import Outcome, Recipe, Refusal
from .symbols import Unproven
from .tracing import Fact, FactKind, MissingFact, Trace

Facts = tuple[tuple[str, Fact], ...]  # Each comes with the name of its attribute.


def recognise(module: nn.Module, function: Any) -> tuple[Outcome, Facts]:
    """What `function(module, x)` computes now, and the facts on which that rests.

    Dynamo follows this loop, and so guards its compiled code on each fact as it is read.
    """
    facts: Facts = ()
    while True:
        outcome, wanted = _trace(function, flatten(facts))
        if wanted is None:
            return unflatten(outcome), facts
        if wanted in modules.children(module) and hasattr(type(module), wanted):
            return Refusal(f"its class hides the child {wanted}"), facts
        facts += ((wanted, fact_about(module, wanted)),)


@constant
def _trace(function: Any, flat_facts: Any) -> tuple[Any, str | None]:
    """Either the flattened outcome, or the name of the attribute that the trace needs next."""
    return _cached_trace(function, flat_facts)


@lru_cache(maxsize=4096)
def _cached_trace(function: Any, flat_facts: Any) -> tuple[Any, str | None]:
    facts = dict(unflatten(flat_facts))
    trace = Trace(facts)
    try:
        recipe = match(trace.run(function), trace.calls)
    except MissingFact as missing:
        return None, str(missing)
    except Unproven as reason:
        return flatten(Refusal(f"its {getattr(function, '__name__', 'forward')} {reason}")), None
    linears = tuple(name for name, fact in facts.items() if fact.kind is FactKind.LINEAR)
    return flatten(recipe._replace(linears=linears)), None


def fact_about(module: nn.Module, name: str) -> Fact:
    value = modules.attribute(module, name)
    if isinstance(value, nn.Module):
        if modules.is_plain_linear(value):
            return Fact(FactKind.LINEAR)
        outcome = recognise_child(value)
        if isinstance(outcome, Recipe) and not outcome.is_gated():
            return Fact(FactKind.ACTIVATION, outcome.spec.activation)
        return Fact(FactKind.CHILD)
    if value is None or isinstance(value, (int, float, str)):
        return Fact(FactKind.CONSTANT, specialized(value))
    if isinstance(value, MethodType) and value.__self__ is module:
        return Fact(FactKind.METHOD, value.__func__)
    if isinstance(value, (FunctionType, BuiltinFunctionType, partial)):
        return Fact(FactKind.CONSTANT, value)
    return Fact(FactKind.UNKNOWN)


def recognise_child(module: nn.Module) -> Outcome:
    """What a call of `module` computes, provided that leaving the call out would lose nothing."""
    if modules.has_contents(module):
        return Refusal("it has parameters, buffers or children")
    if modules.has_hooks(module) or type(module).__call__ is not nn.Module.__call__:
        return Refusal("it has hooks")
    if "forward" in module.__dict__:
        if not modules.accelerate_only_moves_tensors(module):
            return Refusal("it has hooks")
        outcome = recognise_replacement(module, "forward")
        if outcome is not None:
            return outcome
    if type(module) is Activation:
        return Recipe(SPECS[module.name])
    return recognise(module, type(module).forward)[0]


def recognise_replacement(module: nn.Module, method: str) -> Outcome | None:
    """The outcome for an instance's own method, or None if it computes what its class's does."""
    function = modules.instance_method(module, method)
    if function is not None and not is_ours(function):
        return Refusal(f"its {method} has been replaced, by another kernel perhaps")
    return getattr(function, "recipe", None)
