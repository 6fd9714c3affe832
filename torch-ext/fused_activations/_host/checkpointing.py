"""Lets code that torch's checkpointing runs a second time make the choices it made the first time.

Without reentrance, a checkpoint raises unless its recomputation saves the very tensors that its
forward did. It runs both under saved-tensor hooks of its own, and we recognise it by those.
"""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any, Callable, TypeVar
from weakref import WeakKeyDictionary

from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling

from .private import find, report_missing

T = TypeVar("T")

_innermost_hooks = find("torch._C._autograd:_top_saved_tensors_default_hooks")
# This returns the current (pack, unpack), or None.
saved_tensor_hooks = partial(_innermost_hooks, False) if _innermost_hooks else type(None)

# For each checkpoint, each chooser's choices in order; and for each recomputation, those to come.
_made: WeakKeyDictionary[Any, dict[object, list[Any]]] = WeakKeyDictionary()
_to_come: WeakKeyDictionary[Any, dict[object, list[Any]]] = WeakKeyDictionary()


def repeatable(chooser: object, choice: T) -> T:
    """`as_in_forward` under a checkpoint, and otherwise `choice`."""
    hooks = not is_dynamo_compiling() and is_grad_enabled() and saved_tensor_hooks()
    return as_in_forward(hooks, chooser, choice) if hooks else choice


def as_in_forward(hooks: tuple[Any, Any], chooser: object, choice: T) -> T:
    """Note `choice` in a checkpoint's forward. In its recomputation, return what was noted."""
    pack = hooks[0]
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return choice
    function = inspect.unwrap(pack)
    closure = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    if "frame" in closure:
        _made.setdefault(closure["frame"].cell_contents, {}).setdefault(chooser, []).append(choice)
    elif "target_frame_ref" in closure:
        made = _made.get(closure["target_frame_ref"].cell_contents(), {}).get(chooser, [])
        to_come = _to_come.setdefault(pack, {}).setdefault(chooser, list(made))
        return to_come.pop(0) if to_come else choice
    else:
        report_missing("the frame of torch.utils.checkpoint")
    return choice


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
