"""Allocates outputs and launches a Triton kernel, in far less host time than `kernel[grid]`."""

from __future__ import annotations

import copy
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, Callable, Union

import torch
import triton

from .._support import can_launch_directly, cuda_shortcut
from . import Inputs
from .geometry import Dims, Layout, View

Output = Union[Layout, int]  # The last output may be an input, given by its place.

_knobs = triton.knobs.runtime

# Neither loading a kernel nor interpreting one is safe from two threads at once.
_ordinary_launch = threading.Lock()


class Launch:
    """`kernel[(programs,)](sources, targets, *arguments, num_warps=warps)`, repeatedly.

    The sources point into the inputs, and the targets into outputs that each run allocates.

    The first run takes Triton's ordinary launch, which finds or compiles the right binary. Later
    ones go straight to the C function beneath it, so their inputs must have the dtypes and 16-byte
    alignment of the first run's. Anything unusual takes the ordinary launch again.
    """

    def __init__(
        self,
        kernel: Any,
        programs: int,
        arguments: tuple[object, ...],
        warps: int,
        inputs: Inputs,
        sources: Sequence[View],
        outputs: Sequence[Output],
        targets: Sequence[View],
    ) -> None:
        device = inputs[0].device
        self._kernel, self._programs = kernel, programs
        self._arguments, self._device = arguments, device
        # Left to itself, the compiler fuses multiplications and additions differently from one
        # tiling to the next, and an element's bits would depend on its tensor's layout.
        self._options = {"num_warps": warps, "enable_fp_fusion": False}
        # The fast allocator refuses a torch.Size.
        self._outputs = [(tuple(o[0]), *o[1:]) for o in outputs if not isinstance(o, int)]
        last = outputs[-1]
        self._overwritten = slice(last, last + 1) if isinstance(last, int) else slice(0)
        dtypes = [inputs[o].dtype if isinstance(o, int) else o[2] for o in outputs]
        # Each pointer as its tensor's place and an offset in bytes.
        self._sources = [(v.tensor, v.start * inputs[v.tensor].element_size()) for v in sources]
        self._targets = [(v.tensor, v.start * dtypes[v.tensor].itemsize) for v in targets]
        self._allocate = cuda_shortcut(device, "_dynamo.guards._empty_strided_cuda") or partial(
            _allocate, device
        )
        self._direct: tuple[Any, ...] | None = None

    def run(self, inputs: Inputs) -> Inputs:
        if self._direct is None:
            return self._run_ordinarily(inputs)
        launch, leading, bundled, index, current_device, current_stream = self._direct
        hook = _knobs.launch_enter_hook  # A profiler's: None, a function, or a chain of them.
        if getattr(hook, "calls", hook) or current_device() != index:
            return self._run_ordinarily(inputs)

        outputs: Inputs = ()
        sources: tuple[int, ...] = ()
        targets: tuple[int, ...] = ()
        for shape, strides, dtype in self._outputs:
            outputs += (self._allocate(shape, strides, dtype),)
        outputs += inputs[self._overwritten]
        for i, offset in self._sources:
            sources += (inputs[i].data_ptr() + offset,)
        for i, offset in self._targets:
            targets += (outputs[i].data_ptr() + offset,)
        arguments = (sources, targets) + self._arguments
        if bundled:
            arguments = (arguments,)
        launch(*(self._programs, 1, 1, current_stream(index)) + leading + arguments)
        return outputs

    def _run_ordinarily(self, inputs: Inputs) -> Inputs:
        with _ordinary_launch, torch.accelerator.device_index(self._device.index):
            outputs = tuple(self._allocate(*layout) for layout in self._outputs)
            outputs += inputs[self._overwritten]
            if self._programs:
                launch = self._kernel[(self._programs,)]
                sources = tuple(_advance(inputs[i], offset) for i, offset in self._sources)
                targets = tuple(_advance(outputs[i], offset) for i, offset in self._targets)
                compiled = launch(sources, targets, *self._arguments, **self._options)
                if self._direct is None and can_launch_directly(compiled):
                    self._direct = self._learn(compiled)
        return outputs

    def _learn(self, compiled: Any) -> tuple[Any, ...] | None:
        """Watch how Triton's launcher calls its C function, which differs between releases.

        A copy of the launcher is run with a recorder in that function's place. The call must be
        (grid, stream, what stays the same, the kernel's arguments either spread or as one tuple).
        """
        calls: list[tuple[object, ...]] = []
        launcher = copy.copy(compiled.run)
        launcher.launch = lambda *call: calls.append(call)
        start, arguments = (self._programs, 1, 1, object()), (object(), object())
        hooks = (None, None, None)
        launcher(*start, compiled.function, compiled.packed_metadata, *hooks, *arguments)

        call = calls[0] if len(calls) == 1 else ()
        if call[:4] != start or not (call[-2:] == arguments or call[-1] == arguments):
            return None
        bundled = call[-1] == arguments
        driver = triton.runtime.driver.active
        current_device: Callable[[], int] = (
            cuda_shortcut(self._device, "_cuda_getDevice") or driver.get_current_device
        )
        leading = call[4 : -1 if bundled else -2]
        self._binary = compiled  # Triton unloads a binary once nothing refers to it.
        launch = compiled.run.launch
        return launch, leading, bundled, current_device(), current_device, driver.get_current_stream


def _advance(x: torch.Tensor, offset: int) -> torch.Tensor:
    """A tensor whose pointer is `offset` bytes further on."""
    if x.dtype is torch.float8_e4m3fn:  # Triton refuses such a pointer on a GPU without FP8.
        x = x.view(torch.uint8)
    return x.as_strided((), (), x.storage_offset() + offset // x.element_size()) if offset else x


def _allocate(device: torch.device, shape: Dims, strides: Dims, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)
