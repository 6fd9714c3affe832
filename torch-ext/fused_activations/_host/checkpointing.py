"""Lets code that torch's checkpointing runs a second time make the choices it made the first time.

Without reentrance, a checkpoint raises unless its recomputation saves the very tensors that its
forward did. It runs both under saved-tensor hooks of its own, and we recognise it by those.
"""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any, Callable, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from .private import find, report_missing

T = TypeVar("T")

_innermost_hooks = find("torch._C._autograd:_top_saved_tensors_default_hooks")
# This returns the current (pack, unpack), or None.
saved_tensor_hooks = partial(_innermost_hooks, False) if _innermost_hooks else type(None)

Choices = dict[object, list[Any]]  # Each chooser's, in order.


class Region:
    """One run of a checkpointed function: its forward, or one of its recomputations."""

    def __init__(self, choices: Choices, is_recomputation: bool) -> None:
        self._choices, self.is_recomputation = choices, is_recomputation

    def as_in_forward(self, chooser: object, choice: T) -> T:
        """Note `choice` in the forward. In a recomputation, return what was noted."""
        if not self.is_recomputation:
            self._choices.setdefault(chooser, []).append(choice)
            return choice
        to_come = self._choices.get(chooser)
        return to_come.pop(0) if to_come else choice

    def hand_over(self, saved: list[Tensor], is_allowed: bool) -> Callable[[], tuple[Tensor, ...]]:
        """Remove tensors from a list that is to be saved. Backward calls the result to get them.

        A checkpoint's hooks take about as long for each tensor as a launch does. These tensors skip
        the hooks, and go from the recomputation straight to backward. That must first unpack some
        other saved tensor, which starts the recomputation.

        Args:
            is_allowed: Whether the forward removes all the tensors, or none. A recomputation
                ignores it, and removes as many as the forward did, from the list's start.
        """
        handed: list[tuple[Tensor, ...]] = []
        count, handed = self.as_in_forward(Region, (len(saved) * is_allowed, handed))
        own, saved[:count] = tuple(saved[:count]), ()
        if count and self.is_recomputation:
            handed.append(own)
        elif count:
            return handed.pop
        return lambda: own


_made: WeakKeyDictionary[Any, Choices] = WeakKeyDictionary()  # By the checkpoint's frame.
_regions: WeakKeyDictionary[Any, Region | None] = WeakKeyDictionary()  # By the hook that packs.


def current_region() -> Region | None:
    """None unless the innermost saved-tensor hooks are a checkpoint's."""
    hooks = saved_tensor_hooks()
    if not hooks or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    return _regions.get(hooks[0]) or _regions.setdefault(hooks[0], _new_region(hooks[0]))


def _new_region(pack: Any) -> Region | None:
    function = inspect.unwrap(pack)
    closure = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    if "frame" in closure:
        return Region(_made.setdefault(closure["frame"].cell_contents, {}), False)
    if "target_frame_ref" in closure:
        made = _made.get(closure["target_frame_ref"].cell_contents(), {})
        return Region({chooser: list(choices) for chooser, choices in made.items()}, True)
    report_missing("the frame of torch.utils.checkpoint")
    return None


def repeatable(chooser: object, choice: T) -> T:
    """`Region.as_in_forward` under a checkpoint, and otherwise `choice`."""
    region = not is_dynamo_compiling() and is_grad_enabled() and current_region()
    return region.as_in_forward(chooser, choice) if region else choice


def apply_saving_outputs(apply: Callable[..., T], *args: Any) -> T:
    """Apply a Function that saves an output. The last argument is a list, to which it adds its ctx.

    A checkpoint ends its recomputation by raising while tensors are being saved. torch 2.8 then
    leaves the ctx and that output holding each other, in a cycle that is never collected.
    """
    try:
        return apply(*args)
    finally:
        for ctx in args[-1][:1]:
            ctx.save_for_backward()
