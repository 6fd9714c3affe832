"""Finds the forward of experts inside transformers' wrappers for expert and tensor parallelism.

Such a wrapper takes the place of the module's forward, exchanges tokens, and calls the forward that
it found there on this rank's share. `from_pretrained` wraps before `fuse` can be called, so our
forward has to go where the wrapper holds that one.
"""

from __future__ import annotations

from types import FunctionType, MethodType
from typing import Any

from torch import nn

from ..._core.ownership import is_ours
from ..._host.modules import instance_method

_ORIGIN = "transformers.distributed."


def forward_holders(module: nn.Module) -> list[tuple[Any, str]]:
    """Each object and attribute in which those wrappers hold the class's forward, or ours."""
    holders, seen = [], set()
    pending = [instance_method(module, "forward")]
    while pending:
        for holder, name in _places_in(pending.pop()):
            value = getattr(holder, name)
            if isinstance(value, MethodType):
                is_own = value.__self__ is module and value.__func__ is type(module).forward
                holders += [(holder, name)] * (is_own or is_ours(value))
            elif id(value) not in seen:
                seen.add(id(value))
                pending.append(value)
    return holders


def _places_in(value: Any) -> list[tuple[Any, str]]:
    """The closure of one of transformers' wrappers, or the attributes of an object of theirs."""
    if isinstance(value, FunctionType):
        cells = value.__closure__ if (value.__module__ or "").startswith(_ORIGIN) else None
        return [(cell, "cell_contents") for cell in cells or ()]
    is_theirs = any([kind.__module__.startswith(_ORIGIN) for kind in type(value).__mro__])
    return [(value, name) for name in getattr(value, "__dict__", ())] if is_theirs else []
