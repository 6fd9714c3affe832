"""Recognises distributed tensors by their class's name, since importing a class takes a second."""

from collections.abc import Sequence
from typing import Any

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
