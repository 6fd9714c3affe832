"""Walks through a call's arguments or results. It takes a tenth of the time of torch's pytrees."""

from __future__ import annotations

from typing import Any, Callable


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, dict):
        tree = list(tree.values())
    if not isinstance(tree, (tuple, list)):
        return [tree]
    return [leaf for branch in tree for leaf in leaves(branch)]


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([mapped(function, branch) for branch in tree])
    if kind is dict:
        return {key: mapped(function, branch) for key, branch in tree.items()}
    if isinstance(tree, tuple) and hasattr(tree, "n_fields"):  # As from `max` or `sort`.
        return kind([mapped(function, branch) for branch in tree])
    return function(tree)
