"""Knows each module's recipe, and notices when the module has changed."""

from __future__ import annotations

from functools import partial
from operator import itemgetter
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn import Linear

from ._cache import recall, remember
from ._constants import constant, flattened, rebuilt, specialized
from ._hooks import (
    HOOKS,
    attribute,
    has_hooks,
    is_ours,
    is_plain_linear,
    only_moves_tensors,
    replacement,
)
from ._matching import match
from ._modules import Activation
from ._spec import PLAIN, Recipe
from ._symbols import Unproven
from ._tracing import CHILD, LINEAR, METHOD, OTHER, Missing, Trace

# For a function and a class's id, each attribute that the function was ever seen to read.
_reads: dict[tuple[Any, int], tuple[str, ...]] = {}
_attachments = itemgetter(*HOOKS, "_buffers", "_modules")


def recipe_for(module: nn.Module, function: Any) -> Recipe | str:
    """What `function(module, x)` computes now, or why that cannot be proved to be ours.

    This runs on every call, with cold caches, where each further Python function costs as much as a
    tenth of an eager MLP's host time. So a child with nothing attached is described in place.
    Modules share what is known, and hold none of it: their copies and pickles stay clean.
    """
    if is_dynamo_compiling():  # It guards the compiled code on each fact as it is read.
        return _find(module, function)[0]
    own, owner = module.__dict__, (function, id(type(module)))
    names = _reads.get(owner, ())
    key: tuple[Any, ...] = owner
    for name in names:
        child = own["_modules"].get(name)
        if child is not None and name not in own:
            state, kind = child.__dict__, type(child)
            inner = () if kind is Linear else _reads.get((kind.forward, id(kind)))
            if inner is not None and "forward" not in state and not any(_attachments(state)):
                key += (name, kind, kind.forward, *state["_parameters"])
                for name in inner:
                    key += (fact(child, name),)
                continue
        key += (name, fact(module, name))
    if outcome := recall(key):
        return outcome

    outcome, read = _find(module, function)
    _reads[owner] = (*names, *read.difference(names))
    return remember(key, outcome) if read.issubset(names) else outcome


def _find(module: nn.Module, function: Any) -> tuple[Recipe | str, set[str]]:
    """The outcome, and the attributes that were read for it."""
    facts: tuple[tuple[str, Any], ...] = ()
    while True:
        outcome, name = _follow(function, facts)
        if name in module._modules and hasattr(type(module), name):
            outcome, name = f"its class hides the child {name}", None
        if name is None:
            return rebuilt(outcome), {name for name, _ in facts}
        facts += ((name, fact(module, name)),)


@constant
def _follow(function: Any, facts: tuple[tuple[str, Any], ...]) -> tuple[Any, Any]:
    """The flattened outcome, or else the attribute about which it needs a fact next."""
    trace = Trace(dict(facts))
    try:
        recipe = match(trace.run(function), trace.calls)
        linears = tuple(name for name, known in facts if known == (LINEAR, None))
        return flattened(recipe._replace(linears=linears)), None
    except Missing as missing:
        return None, str(missing)
    except Unproven as reason:
        return f"its {getattr(function, '__name__', 'forward')} {reason}", None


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


def fact(module: nn.Module, name: str) -> Any:
    """All that a `Trace` needs to know about an attribute."""
    value = attribute(module, name)
    if isinstance(value, nn.Module):
        if is_plain_linear(value):
            return LINEAR, None
        recipe = as_activation(value)
        gated = isinstance(recipe, str) or recipe.is_gated()
        return CHILD, None if gated else recipe.spec.activation  # type: ignore[union-attr]
    if value is None or isinstance(value, (int, float, str)):
        return specialized(value)
    if isinstance(value, MethodType) and value.__self__ is module:
        return METHOD, value.__func__
    return (
        value if isinstance(value, (FunctionType, BuiltinFunctionType, partial)) else (OTHER, None)
    )
