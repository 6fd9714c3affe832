"""Carries our NamedTuples and enums past Dynamo, and into a compiled graph.

Only literals and plain tuples reliably get into a function that Dynamo treats as constant, and an
operation in a graph takes our settings as one string. So a value travels flattened, or as JSON.
"""

import json
from enum import Enum
from functools import lru_cache
from typing import Any, TypeVar

import torch

from .._host.dynamo import constant, specialized

Class = TypeVar("Class", bound=type)

_CLASSES: dict[str, Any] = {"tuple": lambda *items: items, "dtype": vars(torch).get}


def portable(cls: Class) -> Class:
    """Register a NamedTuple or an enum, so that `unflatten` can rebuild its values."""
    if _CLASSES.setdefault(cls.__name__, cls) is not cls:
        raise TypeError(f"another portable class is named {cls.__name__}")
    return cls


def flatten(value: Any) -> Any:
    """Turn each tuple, enum member and dtype into a plain tuple, with its class's name first."""
    if isinstance(value, tuple):
        return (type(value).__name__, *[flatten(item) for item in value])
    if isinstance(value, Enum):
        return (type(value).__name__, value.value)
    if isinstance(value, torch.dtype):
        return ("dtype", str(value).removeprefix("torch."))
    return specialized(value)


def unflatten(flat: Any) -> Any:
    if not isinstance(flat, (tuple, list)):
        return flat
    return _CLASSES[flat[0]](*[unflatten(item) for item in flat[1:]])


def to_text(value: Any) -> str:
    return _as_json(flatten(value))


@constant
def _as_json(flat: Any) -> str:
    return json.dumps(flat, separators=(",", ":"))


@lru_cache(maxsize=4096)
def from_text(text: str) -> Any:
    return unflatten(json.loads(text))
