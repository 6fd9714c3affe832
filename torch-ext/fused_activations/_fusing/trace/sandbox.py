"""Runs a Python function so that it can reach nothing but what it is handed."""

from __future__ import annotations

import dis
import inspect
import traceback
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any, Callable

from .symbols import Unproven

# Instructions that would act behind a trace's back, by the start of their names.
_REFUSED = {
    "changes more than its own variables": (
        "STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE",
        "DELETE_GLOBAL", "DELETE_DEREF", "DELETE_ATTR", "DELETE_SUBSCR",
    ),
    "imports a module or defines a function": ("IMPORT_", "MAKE_FUNCTION", "LOAD_BUILD_CLASS"),
    "is a generator": ("YIELD_",),
    "has a try, with or match statement": ("SETUP_", "PUSH_EXC_INFO", "MATCH_"),
}  # fmt: skip


class _Globals(dict[str, Any]):
    def __init__(self, read: Callable[[str], Any]) -> None:
        self.read = read

    def __missing__(self, name: str) -> Any:
        return self.read(name)


def sandboxed(
    function: FunctionType,
    stand_in: Any,
    read_global: Callable[[str], Any],
    read_cell: Callable[[int], Any],
) -> FunctionType:
    """A copy that gets its defaults from `stand_in`, and its globals and closure by reading."""
    code = function.__code__
    if reason := _objection(code):
        raise Unproven(reason)
    defaults = [stand_in.__defaults__[i] for i in range(len(function.__defaults__ or ()))]
    cells = tuple(CellType(read_cell(i)) for i in range(len(code.co_freevars)))
    copy = FunctionType(code, _Globals(read_global), None, tuple(defaults), cells)
    copy.__kwdefaults__ = {k: stand_in.__kwdefaults__[k] for k in function.__kwdefaults__ or ()}
    return copy


def may_yet_test_for_none() -> bool:
    """Whether one of the sandboxed functions that are running has such a test ahead of it."""
    return any(
        type(frame.f_globals) is _Globals and frame.f_lasti < last_test_for_none(frame.f_code)
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )


@lru_cache(maxsize=4096)
def last_test_for_none(code: CodeType) -> int:
    """The offset of the last `is None` on a value that the code has computed or been given, or -1.

    A symbol cannot notice such a test, and so it would always pass for something other than None.
    A test inside a loop counts as being at the loop's end, since it may yet come again.
    """
    steps = [step for step in dis.get_instructions(code) if step.opname != "LOAD_CONST"]
    offsets = [
        step.offset
        for operand, step in zip(steps, steps[1:])
        if (step.opname == "IS_OP" or step.opname.endswith(("IF_NONE", "IF_NOT_NONE")))
        and operand.opname not in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF")
    ]
    ends = [end for start, end in _loops(code) if any(start <= each <= end for each in offsets)]
    return max(offsets + ends, default=-1)


def _loops(code: CodeType) -> list[tuple[int, int]]:
    """For each backward jump, the offset that it goes to, and its own."""
    jumps = [s for s in dis.get_instructions(code) if s.opcode in dis.hasjabs + dis.hasjrel]
    return [(step.argval, step.offset) for step in jumps if step.argval <= step.offset]


@lru_cache(maxsize=4096)
def _objection(code: CodeType) -> str | None:
    steps = list(dis.get_instructions(code))
    for previous, step in zip(steps[:1] + steps, steps):
        for reason, starts in _REFUSED.items():
            if step.opname.startswith(starts):
                return reason
        # No stand-in could answer this as the real objects would.
        if step.opname == "IS_OP" and previous.opname != "LOAD_CONST":
            return "compares two objects with `is`"
    for_loops = {step.offset for step in steps if step.opname == "FOR_ITER"}
    return "has a while loop" if any(start not in for_loops for start, _ in _loops(code)) else None
