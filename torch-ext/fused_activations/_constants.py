"""Carries our tuples past Dynamo, and into a graph, as constants.

Dynamo cannot follow all of our Python. It calls a `constant` function instead, once, while it
traces. Only literals and functions reliably get in and out, so a NamedTuple travels `flattened`.
"""

from __future__ import annotations

import json
from functools import cache
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

from ._forms import Form, Result, Term
from ._spec import JetSpec, Options, Recipe, Scaling, Spec

T = TypeVar("T")

_KINDS = {k.__name__: k for k in (Form, JetSpec, Options, Recipe, Result, Scaling, Spec, Term)}


def constant(function: T) -> T:
    """`torch.compiler.assume_constant_result`, which takes seconds to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def specialized(value: T) -> T:
    """Dynamo may have made a number symbolic. This makes it a constant again, with a guard."""
    if is_dynamo_compiling() and isinstance(value, (int, float)):
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return guard_scalar(value)  # type: ignore[return-value]
    return value


def flattened(value: Any) -> Any:
    """Each tuple becomes a plain one that starts with the name of its class."""
    if isinstance(value, tuple):
        return (type(value).__name__, *[flattened(item) for item in value])
    return specialized(value)


def rebuilt(value: Any) -> Any:
    """The inverse, also after a trip through JSON."""
    if not isinstance(value, (tuple, list)):
        return value
    items = [rebuilt(item) for item in value[1:]]
    return tuple(items) if value[0] == "tuple" else _KINDS[value[0]](*items)


@constant
def written(flat: Any) -> str:
    """A `flattened` value as the string that an operation takes."""
    return json.dumps(flat, separators=(",", ":"))


@cache
def read(text: str) -> Any:
    return rebuilt(json.loads(text))
