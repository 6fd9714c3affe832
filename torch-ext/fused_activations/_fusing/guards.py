"""Remembers what has been recognised, and notices when a module no longer matches it."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import nn

from .._host import modules
from .._host.modules import children_are_bare
from .._pointwise.modules import Activation
from .._runtime.cache import Cache
from .recognition import fact_about, recognise
from .tracing import Fact, FactKind

_CONSTANT = FactKind.CONSTANT  # A global is quicker to read than an enum's member.
_GUARDS_PER_CLASS = 8  # A class with more configurations than this has some recognised repeatedly.


class _Expectation(NamedTuple):
    child: str | None  # The child that has the attribute, or None for the module itself.
    name: str
    fact: Fact


class Guard:
    """An outcome, and a quick test of whether it still holds for a module.

    Most children need only be bare: of the same class, with nothing attached. Every other fact
    that the outcome rests on is compared with what is there now.
    """

    __slots__ = ("outcome", "_class_id", "_bare_children", "_expectations")

    def __init__(self, module: nn.Module, function: Any) -> None:
        self.outcome, facts = recognise(module, function)
        # A class may refer to its instance, so holding the class could keep that from being freed.
        self._class_id = id(type(module))
        self._bare_children: list[tuple[str, type, Any]] = []
        self._expectations: list[_Expectation] = []
        for name, fact in facts:
            child = modules.attribute(module, name)
            if fact.kind is FactKind.LINEAR:
                self._bare_children.append((name, nn.Linear, nn.Linear.forward))
            elif isinstance(child, nn.Module) and _depends_only_on_its_forward(child):
                self._bare_children.append((name, type(child), type(child).forward))
                inner_facts = recognise(child, type(child).forward)[1]
                self._expectations += [_Expectation(name, *inner) for inner in inner_facts]
            else:
                self._expectations.append(_Expectation(None, name, fact))

    def holds(self, module: nn.Module, recording: bool = True) -> bool:
        """This runs on every call. `recording` says whether autograd is on."""
        if not children_are_bare(module, self._bare_children, recording):
            return False
        for child, name, fact in self._expectations:
            owner = modules.children(module)[child] if child else module
            if fact.kind is _CONSTANT and owner.__dict__.get(name, owner) is fact.value:
                continue
            if fact_about(owner, name) != fact:
                return False
        return self._class_id == id(type(module))


def _depends_only_on_its_forward(module: nn.Module) -> bool:
    """Whether `recognise_child` would judge the module by its class's forward and nothing else."""
    attached = modules.has_contents(module) or modules.has_hooks(module)
    return not (attached or "forward" in vars(module) or type(module) in (Activation, nn.Linear))


# Guards are kept here and not on the modules, so that copies and pickles of a model hold none.
_guards: Cache[tuple[Guard, ...]] = Cache(1024)


def guard_for(module: nn.Module, function: Any) -> Guard:
    """A guard that holds now. Equally configured modules of one class share theirs."""
    key = (function, id(type(module)))
    known = _guards.get(key, ())
    for guard in known:
        if guard.holds(module):
            return guard
    return _guards.put(key, (Guard(module, function), *known[: _GUARDS_PER_CLASS - 1]))[0]
