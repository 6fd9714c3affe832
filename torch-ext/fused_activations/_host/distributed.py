"""Recognises distributed training's tensors and patches by name, since importing them is slow."""

from collections.abc import Sequence
from types import FunctionType
from typing import Any

from .dynamo import constant
from .private import report_missing


def are_dtensors(tensors: Sequence[object]) -> bool:
    return len(tensors) > 0 and all([type(x).__name__ == "DTensor" for x in tensors])


def is_pending(x: object) -> bool:
    """Whether `x` is the result of a collective that may still be under way."""
    return type(x).__name__ == "AsyncCollectiveTensor"


def arrived(x: Any) -> Any:
    """A plain tensor for a pending one, and any other tensor as it is."""
    if not is_pending(x):
        return x
    if hasattr(x, "trigger_wait"):
        return x.trigger_wait()
    report_missing("AsyncCollectiveTensor.trigger_wait")
    return x.clone()  # Any operation that computes waits for the collective.


def is_zero_3s_linear(function: object) -> bool:
    """DeepSpeed's ZeRO-3 replaces F.linear, for good, with a function that computes the same."""
    return isinstance(function, FunctionType) and _is_zero_3s_linear(function)


@constant
def _is_zero_3s_linear(function: FunctionType) -> bool:
    place = function.__globals__.get("__name__"), function.__code__.co_name
    return place == ("deepspeed.runtime.zero.linear", "zero3_linear_wrap")
