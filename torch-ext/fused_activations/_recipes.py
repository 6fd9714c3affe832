"""Knows each module's recipe, and notices when the module has changed."""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from ._hooks import attribute, has_hooks, is_ours, only_moves_tensors, replacement
from ._matching import Recipe, match
from ._modules import Activation
from ._spec import PLAIN
from ._symbols import Unproven
from ._tracing import Trace


class _Known(NamedTuple):
    reads: dict[str, object]
    outcome: Recipe | str


# Kept outside the modules, so that copying or pickling one involves nothing of ours.
_known: WeakKeyDictionary[nn.Module, dict[object, _Known]] = WeakKeyDictionary()


def recipe_for(module: nn.Module, function: Any) -> Recipe | str:
    """What `function(module, x)` computes now, or why that cannot be proved to be ours."""
    methods = _known.get(module) or _known.setdefault(module, {})
    known = methods.get(function)
    if known is not None:
        for name, before in known.reads.items():
            if essence(attribute(module, name)) != before:
                break
        else:
            return known.outcome

    trace = Trace(module, essence)
    outcome: Recipe | str
    try:
        outcome = match(trace.run(function), trace.calls)
        for name in trace.calls:  # These are called as modules, whatever they may become.
            trace.reads.pop(name, None)
    except Unproven as reason:
        outcome = f"its {getattr(function, '__name__', 'forward')} {reason}"
    methods[function] = _Known(trace.reads, outcome)
    return outcome


def of_replacement(module: nn.Module, method: str) -> Recipe | str | None:
    """The outcome for an instance's own method, or None if it computes what its class's does."""
    function = replacement(module, method)
    if function is not None and not is_ours(function):
        return f"its {method} has been replaced, by another kernel perhaps"
    return getattr(function, "recipe", None)  # The layers that always compute the same have one.


def as_activation(module: nn.Module) -> Recipe | str:
    """What a call of `module` computes, if that call can be left out; or else why not."""
    if module._parameters or module._buffers or module._modules:
        return "it has parameters, buffers or children"
    if has_hooks(module) or type(module).__call__ is not nn.Module.__call__:
        return "it has hooks"
    if "forward" in module.__dict__:
        if not only_moves_tensors(module):
            return "it has hooks"
        if outcome := of_replacement(module, "forward"):
            return outcome
    if type(module) is Activation:
        return Recipe(PLAIN[module.name])
    return recipe_for(module, type(module).forward)


def essence(value: object) -> object:
    """What a trace depends on in a value. For a module: its activation's name, or None."""
    if isinstance(value, nn.Module):
        recipe = as_activation(value)
        return None if isinstance(recipe, str) or recipe.is_gated() else recipe.spec.activation
    if isinstance(value, (int, float, str)):
        return value
    # A bound method would keep its module alive. No other kind of value gets through a trace.
    return getattr(value, "__func__", value) if callable(value) else type(value)
