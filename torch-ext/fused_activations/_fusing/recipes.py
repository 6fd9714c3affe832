"""Knows each module's recipe, and notices when the module has changed."""

from __future__ import annotations

from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn import Linear

from .._cache import recall, remember
from .._constants import constant, flattened, rebuilt, specialized
from .._hooks import (
    attribute,
    has_hooks,
    is_ours,
    is_plain_linear,
    only_moves_tensors,
    replacement,
)
from .._modules import Activation
from .._spec import PLAIN, Recipe
from .matching import match
from .symbols import Unproven
from .tracing import CHILD, LINEAR, METHOD, OTHER, Missing, Trace

Facts = tuple[tuple[str, Any], ...]

_MOST_GUARDS = 8  # Differently configured modules of one class. Any more are looked at afresh.


class Guard:
    """An outcome, and what it rests on besides the `owner`, which is the id of a module's class.

    The `bare` children have nothing attached: each is a name, a class and its forward. Each of the
    `facts` comes after the name of the bare child that it is about, or None for the module itself.
    """

    __slots__ = ("owner", "outcome", "bare", "facts")

    def __init__(self, module: nn.Module, function: Any) -> None:
        self.owner = id(type(module))  # A class can hold its instance, which must stay free to go.
        self.outcome, read = _find(module, function)
        self.bare: list[tuple[str, Any, Any]] = []
        self.facts: list[tuple[str | None, str, Any]] = []
        for name, known in read:
            child = attribute(module, name)
            if known == (LINEAR, None):
                self.bare.append((name, Linear, Linear.forward))
            elif isinstance(child, nn.Module) and _is_bare_leaf(child):
                self.bare.append((name, type(child), type(child).forward))
                self.facts += [(name, *inner) for inner in _find(child, type(child).forward)[1]]
            else:
                self.facts.append((None, name, known))


def holds(guard: Guard, module: nn.Module, recording: bool = True) -> bool:
    """This runs on every call. Backward hooks matter only while autograd is `recording`."""
    own = module.__dict__
    children = own["_modules"]
    for name, kind, forward in guard.bare:
        child = children.get(name)
        if type(child) is not kind or kind.forward is not forward or name in own:
            return False
        state = child.__dict__
        if state["_forward_hooks"] or state["_forward_pre_hooks"] or "forward" in state:
            return False
        if recording and (state["_backward_hooks"] or state["_backward_pre_hooks"]):
            return False
        if kind is Linear and ("weight" in state or "bias" in state):
            return False
    for child, name, known in guard.facts:
        holder = children[child] if child else module
        if holder.__dict__.get(name, holder) is not known and fact(holder, name) != known:
            return False
    return guard.owner == id(type(module))


def guard_for(module: nn.Module, function: Any) -> Guard:
    """Modules share their guards, and hold none of them: their copies and pickles stay clean."""
    key = (function, id(type(module)))
    guards = recall(key, ())
    for guard in guards:
        if holds(guard, module):
            return guard
    return remember(key, (Guard(module, function), *guards[: _MOST_GUARDS - 1]))[0]


def recipe_for(module: nn.Module, function: Any) -> Recipe | str:
    """What `function(module, x)` computes now, or why that cannot be proved to be ours."""
    if is_dynamo_compiling():  # It guards the compiled code on each fact as it is read.
        return _find(module, function)[0]
    return guard_for(module, function).outcome


def _is_bare_leaf(module: nn.Module) -> bool:
    """Whether `as_activation` goes by nothing but its class's forward."""
    attached = module._parameters or module._buffers or module._modules or has_hooks(module)
    return not (attached or "forward" in vars(module) or type(module) in (Activation, Linear))


def _find(module: nn.Module, function: Any) -> tuple[Recipe | str, Facts]:
    """The outcome, and the facts that were read for it."""
    facts: Facts = ()
    while True:
        outcome, name = _follow(function, facts)
        if name in module._modules and hasattr(type(module), name):
            outcome, name = f"its class hides the child {name}", None
        if name is None:
            return rebuilt(outcome), facts
        facts += ((name, fact(module, name)),)


@constant
def _follow(function: Any, facts: Facts) -> tuple[Any, Any]:
    """The flattened outcome, or else the attribute about which it needs a fact next."""
    return recall((function, facts)) or remember((function, facts), _traced(function, facts))


def _traced(function: Any, facts: Facts) -> tuple[Any, Any]:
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
