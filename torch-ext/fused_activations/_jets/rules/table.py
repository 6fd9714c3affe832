"""The table of rules.

A rule has the arguments of torch's function, with jets in place of some tensors. If it cannot serve
a call, it returns NotImplemented, and the call takes the generic path.
"""

from __future__ import annotations

from typing import Any, Callable, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._host.dynamo import constant

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

_RULES: dict[str, Rule] = {}
VIEWS: set[str] = set()  # In torch, the results of these may share memory with their input.
_NAMES: dict[
    object, str
] = {}  # A rule's name for each of torch's functions, "_" added if in place.


def rule(names: str, *, view: bool = False, only_in: object = None) -> Callable[[R], R]:
    """Register a rule for the functions and methods of these names, and for their in-place forms.

    Args:
        names: Separated by spaces. One with a dot, as in "linalg.norm", is a path from `torch`.
        only_in: The one namespace to look in, where the others' functions have other arguments.
    """

    def register(function: R) -> R:
        for name in names.split():
            _RULES[name] = function
            VIEWS.update([name] * view)
            module, _, attribute = name.rpartition(".")
            within = getattr(torch, module) if module else only_in
            for namespace in [within] if within else [torch, Tensor, F]:
                for suffix in "", "_":
                    if callable(found := getattr(namespace, attribute + suffix, None)):
                        _NAMES[found] = name + suffix
        return function

    return register


def out_of_place(name: str) -> str:
    return name if name.endswith("__") else name.removesuffix("_")


def rule_for(name: str) -> Rule | None:
    return _RULES.get(out_of_place(name))


@constant
def name_of(function: Any) -> str:
    """The name in the table, or else one that the table cannot have."""
    if function in _NAMES:
        return _NAMES[function]
    name = getattr(function, "__name__", repr(function))
    if getattr(Tensor, name, None) is function:
        return f"Tensor.{name}"
    return torch.overrides.resolve_name(function) or f"{function.__module__}.{name}"
