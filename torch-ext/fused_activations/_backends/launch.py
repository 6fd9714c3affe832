"""Launches a Triton kernel for a quarter of the host time that `kernel[grid](...)` takes."""

from __future__ import annotations

import threading
from typing import Any

import torch
import triton

from .._support import can_launch_directly
from . import Inputs

_knobs = triton.knobs.runtime

# Neither loading a kernel nor interpreting one is safe from two threads at once.
_ordinary_launch = threading.Lock()


def _hooked() -> bool:
    """Whether a profiler is listening. A hook is None or a function, or a chain of them."""
    enter, leave = _knobs.launch_enter_hook, _knobs.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


class Launch:
    """`kernel[(programs,)](inputs, outputs, *arguments, **options)`, for repeated use.

    The first call takes Triton's ordinary launch, which finds or compiles the right binary. Later
    ones call that binary's launcher, so their tensors must have the dtypes and 16-byte alignment
    of the first call's. Anything unusual takes the ordinary launch again.
    """

    def __init__(
        self,
        kernel: Any,
        device: torch.device,
        programs: int,
        arguments: tuple[object, ...],
        options: dict[str, object],
    ) -> None:
        self._kernel = kernel
        self._device = device
        self._programs = programs
        self._arguments = arguments
        self._options = options
        self._direct: tuple[Any, Any, int] | None = None

    def __call__(self, inputs: Inputs, outputs: Inputs) -> None:
        if self._direct is not None:
            compiled, driver, index = self._direct
            if driver.get_current_device() == index and not _hooked():
                compiled.run(
                    self._programs, 1, 1,
                    driver.get_current_stream(index),
                    compiled.function, compiled.packed_metadata,
                    None, None, None,  # The hooks and their metadata.
                    inputs, outputs, *self._arguments,
                )  # fmt: skip
                return
        with _ordinary_launch, torch.accelerator.device_index(self._device.index):
            launch = self._kernel[(self._programs,)]
            compiled = launch(inputs, outputs, *self._arguments, **self._options)
            if can_launch_directly(compiled):
                driver = triton.runtime.driver.active
                self._direct = compiled, driver, driver.get_current_device()
