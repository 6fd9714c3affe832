"""Calls the C function beneath Triton's launcher, which saves most of a launch's host time."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any, Callable, NamedTuple

import torch
import triton

from .private import find, report_missing
from .versions import NEWEST_KNOWN_TRITON, release


class DirectLaunch(NamedTuple):
    """Launch with `function(programs, 1, 1, current_stream(device), *unchanging, *arguments)`.

    The kernel's arguments go in one tuple if `takes_one_tuple`, and pointers as raw addresses. Take
    the ordinary launch while `current_device()` is not `device`, or while a profiler is hooked in.
    """

    function: Callable[..., None]
    unchanging: tuple[object, ...]
    takes_one_tuple: bool
    device: int
    current_device: Callable[[], int]
    current_stream: Callable[[int], int]
    profiler_hook: Callable[[], object]  # It gives None, a function, or a chain of `calls`.
    binary: object  # Triton unloads a binary once nothing refers to it.


def learn_direct_launch(compiled: Any, device: torch.device) -> DirectLaunch | None:
    """How to repeat a launch that has just run on the current device, or None if we cannot tell.

    The repeated launches must have pointers of the same dtypes and 16-byte alignment. That is all
    that the known releases specialise on for NVIDIA. For AMD they also look at the storage's size.
    """
    if compiled is None or release(triton.__version__) > NEWEST_KNOWN_TRITON:
        return None  # The interpreter compiles nothing.
    try:
        metadata = compiled.metadata
        # An instrumented kernel needs new scratch memory for every launch.
        scratch = [getattr(metadata, f"{kind}_scratch_size", 0) for kind in ("global", "profile")]
        if metadata.target.backend != "cuda" or any(scratch):
            return None
        return _watch_launcher(compiled, device)
    except AttributeError as error:
        report_missing(f"a part of Triton's launcher ({error})")
        return None


def _watch_launcher(compiled: Any, device: torch.device) -> DirectLaunch | None:
    """Run a copy of Triton's launcher with a recorder in place of its C function.

    Releases call that function differently. We accept any call made of the grid, the stream, some
    values that stay the same, and the kernel's arguments, either spread out or as one tuple.
    """
    c_function = compiled.run.launch
    calls: list[tuple[object, ...]] = []
    launcher = copy.copy(compiled.run)
    launcher.launch = lambda *call: calls.append(call)
    start, markers, no_hooks = (2, 1, 1, object()), (object(), object()), (None, None, None)
    launcher(*start, compiled.function, compiled.packed_metadata, *no_hooks, *markers)

    call = calls[0] if len(calls) == 1 else (None,)
    if call[:4] != start or markers not in (call[-2:], call[-1]):
        return None
    as_one_tuple = call[-1] == markers
    unchanging = call[4 : -1 if as_one_tuple else -2]

    driver, knobs = triton.runtime.driver.active, triton.knobs.runtime
    hook = partial(getattr, knobs, "launch_enter_hook")
    hook()  # If it has been renamed, fail now and not in a later call.
    fast = device.type == "cuda" and find("torch._C:_cuda_getDevice")
    current_device = fast or driver.get_current_device
    where = current_device(), current_device, driver.get_current_stream
    return DirectLaunch(c_function, unchanging, as_one_tuple, *where, hook, compiled)
