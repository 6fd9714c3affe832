"""Recognises a call that repeats the one before, in a third of the time that its key would take.

In `generate` every layer makes the same call, and the host sets the pace. So much runs between two
of them that the processor's caches are cold, and each of torch's functions costs microseconds.
"""

from __future__ import annotations

from typing import Any, Callable

from .._core.tensors import Tensors
from .._host.dynamo import tensor_test
from .._host.torch_state import may_be_watched
from .backends import forced
from .modes import EAGER
from .operation import Plan


class LastPlan:
    """It holds no tensor. The test that it keeps also fails once autocast has been switched on."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._noted: Plan[Any] | None = None
        self._entry: tuple[object, Callable[..., bool], Plan[Any] | None] = (None, bool, None)

    def recall(self, request: object, tensors: Tensors) -> Plan[Any] | None:
        if may_be_watched():
            return None
        call, matches, plan = self._entry
        if (
            call == (request, forced(), len(tensors))
            and matches(*tensors)
            and _are_aligned(tensors)
        ):
            return plan
        return None

    def note(self, request: object, tensors: Tensors, plan: Plan[Any]) -> None:
        """Making a test is slow, so it is done only for a plan that has come twice running."""
        if plan.mode is not EAGER or may_be_watched():
            return
        is_repeated, self._noted = plan is self._noted, plan
        if is_repeated and _are_aligned(tensors) and (matches := tensor_test(tensors)):
            self._entry = ((request, forced(), len(tensors)), matches, plan)


def _are_aligned(tensors: Tensors) -> bool:
    """This is the one part of a plan's key that the test leaves out."""
    for x in tensors:
        address = x.data_ptr()
        if address % 16 or not address:
            return False
    return True
