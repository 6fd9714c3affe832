"""What torch would do with memory in a call: which argument a result views, and in what order."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from .jet import Jet
from .rules.structure import CONVERSIONS, PERMUTATIONS, RESHAPES, is_basic
from .rules.table import VIEWS, rule_for
from .views import Selection

# These change a tensor's shape or its history in place, and write nothing.
_REBINDING = ("squeeze", "unsqueeze", "t", "transpose", "swapaxes", "swapdims", "as_strided")
REBINDS = {f"{prefix}{name}_" for name in (*_REBINDING, "detach") for prefix in ("", "Tensor.")}


def is_row_major(name: str, given: list[Any]) -> bool:
    """Whether the call's result is always row-major. `given` has its arguments, flattened."""
    if name == "matmul":
        return len(given[1].shape) < 3
    return name in ("linear", "mm") or (name == "contiguous" and len(given) == 1)


def may_permute(name: str, args: Any, given: list[Any], trusts_constants: bool) -> bool:
    """Whether the call's result may not be row-major, even if every jet that it is given is.

    With `trusts_constants`, a plain tensor's strides are known to be those that torch would give.
    """
    if name == "einsum" or name in PERMUTATIONS or rule_for(name) is None:
        return True
    for x in given:
        if isinstance(x, Tensor) and x.dim() > 1 and not (trusts_constants and x.is_contiguous()):
            return True
        if isinstance(x, torch.memory_format):
            return True
    return name == "__getitem__" and len(args[0].shape) > 2 and not is_basic(args[1])


def viewed_argument(name: str, args: Any, kwargs: Any, given: list[Any], result: Jet) -> Jet | None:
    """The jet whose memory a result shares, or would share if that one's strides allowed."""
    viewed, result.viewed = result.viewed, None
    if name not in VIEWS:
        return viewed
    source = given[1] if name == "einsum" and len(given) == 2 else given[0]
    if not isinstance(source, Jet) or (name == "__getitem__" and not is_basic(args[1])):
        return None
    if name in CONVERSIONS or name == "dropout":  # These give the same tensor, or else a copy.
        flags = [x for x in args if isinstance(x, bool)]  # `to` has non_blocking, and then copy.
        is_forced = name == "to" and kwargs.get("copy", flags[1:] == [True])
        return source if result is source and not is_forced else None
    return source


def selection(
    name: str, function: Callable[..., Any], args: Any, kwargs: Any, source: Jet, position: int
) -> Selection | None:
    """How a result was taken from the jet that it views, or None if it is that very tensor."""
    if name == "dropout" or (name in CONVERSIONS and kwargs.get("memory_format") is None):
        return None
    if name in CONVERSIONS:  # Only the memory format is left to change.
        function, args, kwargs = Tensor.to, (source,), {"memory_format": kwargs["memory_format"]}
    may_copy = name in (*RESHAPES, *CONVERSIONS, "contiguous", "einsum") or name not in VIEWS
    return Selection(name, function, (args, kwargs), source, position, may_copy)
