"""Computes a call on jets: by its rule if that serves it, and otherwise by the generic path."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..arguments import leaves
from ..jet import DTYPE_NAMES, Jet
from .generic import through_autograd
from .table import rule_for

# torch's other names for the arguments that rules have. Those left empty are the caller's concern.
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "mat2": "other", "x": "input", "A": "input"}
_KEYWORDS.update(split_size_or_sections="split_size", inplace="", out="")


def compute(name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The result is a new jet even if the call is in place."""
    rule = rule_for(name)
    if rule is not None and _suit_rules(leaves((*args, *kwargs.values()) if kwargs else args)):
        if kwargs:
            named = {_KEYWORDS.get(key, key): x for key, x in kwargs.items()}
            result = rule(*args, **{key: x for key, x in named.items() if key})
        else:
            result = rule(*args)
        if result is not NotImplemented:
            return result
    if is_dynamo_compiling():
        return torch.compiler.disable(through_autograd)(name, function, args, kwargs)
    return through_autograd(name, function, args, kwargs)


def _suit_rules(arguments: list[Any]) -> bool:
    """Rules know only real numbers, and jets of 16 bits or more."""
    for x in arguments:
        if isinstance(x, Jet):
            if x.dtype not in DTYPE_NAMES:
                return False
        elif x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex):
            return False
    return True
