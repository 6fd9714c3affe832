"""Walks through a call's arguments or results, in a fraction of the time of torch's pytrees."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Callable

_SEQUENCES = (tuple, list)


def leaves(items: Iterable[Any]) -> list[Any]:
    found = []
    for item in items:
        if isinstance(item, _SEQUENCES):
            found += leaves(item)
        else:
            found.append(item)
    return found


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    kind = type(tree)
    if kind in _SEQUENCES:
        return kind([mapped(function, x) if type(x) in _SEQUENCES else function(x) for x in tree])
    if kind is dict:
        return {key: mapped(function, branch) for key, branch in tree.items()}
    if hasattr(kind, "n_fields"):  # A named tuple of torch's, as from `max` or `sort`.
        return kind([function(x) for x in tree])
    return function(tree)
