"""Computes a call on jets: by its rule if that serves it, and otherwise by the generic path."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._core.tensors import autocast_dtype
from ..arguments import leaves
from ..jet import DTYPE_NAMES, Jet
from .generic import through_autograd
from .table import Rule, out_of_place, rule_for

# torch's other names for the arguments that rules have. Those left empty are the caller's concern.
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "mat2": "other", "x": "input", "A": "input"}
_KEYWORDS.update(split_size_or_sections="split_size", inplace="", out="")

# On a GPU, autocast computes these in float32.
_POWERS = "pow square reciprocal rsqrt exp expm1 log log1p sinh cosh tan"
_WIDENED = {*_POWERS.split(), "softmax", "layer_norm", "group_norm"}

# These can make an element a constant. So can a call without a rule, and joining a plain tensor.
_BRANCHES = {"where", "masked_fill", "relu", "threshold", "activated"}
_BRANCHES |= {"clamp", "clip", "clamp_min", "clamp_max"}
_JOINS = {"cat", "concat", "concatenate", "stack", "hstack"}


def compute(name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The result is a new jet even if the call is in place."""
    rule, given = rule_for(name), leaves((*args, *kwargs.values()) if kwargs else args)
    if rule is not None and _suit_rules(given):
        result = _by_rule(rule, _as_autocast_would(args) if name in _WIDENED else args, kwargs)
        if result is not NotImplemented:
            if _may_be_flat(out_of_place(name), given):
                for jet in [x for x in leaves([result]) if isinstance(x, Jet)]:
                    jet.may_be_flat = True
            return result
    if is_dynamo_compiling():
        return torch.compiler.disable(through_autograd)(name, function, args, kwargs)
    return through_autograd(name, function, args, kwargs)


def _may_be_flat(name: str, given: list[Any]) -> bool:
    if name in _BRANCHES or (name == "with_item" and not isinstance(given[-1], Jet)):
        return True
    for x in given:
        if x.may_be_flat if isinstance(x, Jet) else name in _JOINS and isinstance(x, Tensor):
            return True
    return False


def _by_rule(rule: Rule, args: Any, kwargs: dict[str, Any]) -> Any:
    if not kwargs:
        return rule(*args)
    named = {_KEYWORDS.get(key, key): x for key, x in kwargs.items()}
    try:
        return rule(*args, **{key: x for key, x in named.items() if key})
    except TypeError as error:
        if "unexpected keyword argument" not in str(error):
            raise
        return NotImplemented


def _as_autocast_would(args: Any) -> list[Any]:
    def is_narrowed(x: Any) -> bool:
        on_gpu = isinstance(x, Jet) and x.dtype.itemsize == 2 and x.device.type != "cpu"
        return on_gpu and autocast_dtype(x.device) is not None

    return [x.to(torch.float32) if is_narrowed(x) else x for x in args]


def _suit_rules(arguments: list[Any]) -> bool:
    """Rules know only real numbers, and jets of 16 bits or more."""
    for x in arguments:
        if isinstance(x, Jet):
            if x.dtype not in DTYPE_NAMES:
                return False
        elif x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex):
            return False
    return True
