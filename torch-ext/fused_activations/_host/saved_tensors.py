"""Finds out whether a backward pass holds the only reference to a tensor's memory."""

import sys
from typing import Any

import torch
from torch import Tensor

from .private import find
from .versions import IS_KNOWN_TORCH

_release_saved = find("torch._C:_FunctionBase.maybe_clear_saved_tensors")
_count_tensors = find("torch._C:_storage_Use_Count")
_CAN_TELL = IS_KNOWN_TORCH and None not in (
    _release_saved,
    _count_tensors,
    find("torch._C:StorageBase._cdata"),
)


def _references(x: Tensor) -> tuple[int, int, bool]:
    """Memory that torch has only borrowed, from NumPy or another process, cannot be resized."""
    storage = x.untyped_storage()
    return _count_tensors(storage._cdata), sys.getrefcount(storage), storage.resizable()


_UNSHARED = _references(torch.empty(1, device="cpu")) if _CAN_TELL else None


def is_unshared(alias: Tensor) -> bool:
    """Whether nothing but this alias can reach its memory: no graph, hook, cache or caller."""
    return _CAN_TELL and _references(alias) == _UNSHARED


def take_over(ctx: Any, saved: list[Tensor]) -> bool:
    """Whether a backward may write over these of its saved tensors, which only the list may hold.

    It replaces each with an alias, and lets the Function's own go, unless the graph is retained.
    Whoever else holds a saved tensor then holds another tensor than the alias, and so is counted.
    """
    if not _CAN_TELL:
        return False
    for i in range(len(saved)):
        saved[i] = saved[i].detach()
    _release_saved(ctx)
    for x in saved:  # noqa: SIM110  (This is quicker than `all`.)
        if _references(x) != _UNSHARED:
            return False
    return True
