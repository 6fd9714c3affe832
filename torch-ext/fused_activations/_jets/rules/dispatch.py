"""Computes a call on jets: by its rule if that serves it, and otherwise by the generic path."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..arguments import leaves
from ..jet import Jet
from .generic import through_autograd
from .table import rule_for

# torch's other names for the arguments that rules have. Those left empty are the caller's concern.
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "mat2": "other", "x": "input", "A": "input"}
_KEYWORDS.update(split_size_or_sections="split_size", inplace="", out="")


def compute(name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The result is a new jet even if the call is in place."""
    rule = rule_for(name)
    if rule is not None and all([_suits_rules(x) for x in leaves((args, kwargs))]):
        named = {_KEYWORDS.get(key, key): x for key, x in kwargs.items()}
        result = rule(*args, **{key: x for key, x in named.items() if key})
        if result is not NotImplemented:
            return result
    if is_dynamo_compiling():
        return torch.compiler.disable(through_autograd)(name, function, args, kwargs)
    return through_autograd(name, function, args, kwargs)


def _suits_rules(x: Any) -> bool:
    """Rules know only real numbers, of 16 bits or more."""
    if isinstance(x, Jet):
        return x.dtype.is_floating_point and x.dtype.itemsize > 1
    return not (x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex))
