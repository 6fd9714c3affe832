"""Allocates a Triton kernel's outputs and launches it, in less host time than `kernel[grid]`."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch

from .._core.geometry import Layout, View
from .._core.tensors import Tensors
from .._host.devices import allocator
from .._host.direct_launch import DirectLaunch, learn_direct_launch

# Neither loading a kernel nor interpreting one is safe from two threads at once.
_ordinary_launch = threading.Lock()


class Launch:
    """Repeats `kernel[(programs,)](sources, targets, *arguments, **options)`.

    The first run takes Triton's ordinary launch, which finds or compiles the right binary. Later
    runs go straight to that binary, so their inputs must have the key of the `examples`.

    Args:
        allocated: The outputs that each run allocates.
        overwritten: The indices of the inputs that are written over. They are the last outputs.
        sources: The pointers into the inputs. By default there is one to the start of each.
        targets: The pointers into the outputs, with the same default.
        descriptors: Triton's tensor descriptors of the first sources. They come before `arguments`.
    """

    def __init__(
        self,
        kernel: Any,
        programs: int,
        arguments: Sequence[object],
        examples: Tensors,
        allocated: Sequence[Layout],
        overwritten: Sequence[int] = (),
        sources: Sequence[View] = (),
        targets: Sequence[View] = (),
        descriptors: Sequence[Any] = (),
        **options: object,
    ) -> None:
        self._kernel, self._programs, self._arguments = kernel, programs, tuple(arguments)
        # Left to itself, the compiler fuses multiplications and additions differently from one
        # tiling to the next, and an element's bits would depend on its tensor's layout.
        self._options = {"enable_fp_fusion": False, **options}
        self._device = examples[0].device
        self._allocate = allocator(self._device)
        self._allocated = [(tuple(shape), strides, dtype) for shape, strides, dtype in allocated]
        self._overwritten = overwritten
        dtypes = [x.dtype for x in examples]
        self._sources = _in_bytes(sources, dtypes)
        self._targets = _in_bytes(
            targets, [layout.dtype for layout in allocated] + [dtypes[i] for i in overwritten]
        )
        # A descriptor would keep its example alive, so only its other fields are kept.
        self._descriptors = [(type(d), {**vars(d), "base": None}) for d in descriptors]
        self._direct: DirectLaunch | None = None

    def run(self, inputs: Tensors) -> Tensors:
        if self._direct is None:
            return self._run_ordinarily(inputs)
        launch, leading_arguments, takes_one_tuple, _ = self._direct
        if (leading := leading_arguments()) is None:
            return self._run_ordinarily(inputs)
        # These loops take less time than comprehensions or a helper would.
        outputs: Tensors = ()
        for shape, strides, dtype in self._allocated:
            outputs += (self._allocate(shape, strides, dtype),)
        for i in self._overwritten:
            outputs += (inputs[i],)
        sources: tuple[int, ...] = ()
        for i, offset in self._sources:
            sources += (inputs[i].data_ptr() + offset,)
        targets: tuple[int, ...] = ()
        for i, offset in self._targets:
            targets += (outputs[i].data_ptr() + offset,)
        own = self._describe(inputs) + self._arguments if self._descriptors else self._arguments
        arguments = (sources, targets) + own
        launch(*leading + ((arguments,) if takes_one_tuple else arguments))
        return outputs

    def _describe(self, inputs: Tensors) -> tuple[object, ...]:
        """This skips the constructor's checks, which the examples have passed."""
        described: tuple[object, ...] = ()
        for (kind, fields), (i, offset) in zip(self._descriptors, self._sources):
            descriptor = object.__new__(kind)
            vars(descriptor).update(fields, base=_advance(inputs[i], offset))
            described += (descriptor,)
        return described

    def _run_ordinarily(self, inputs: Tensors) -> Tensors:
        with _ordinary_launch, torch.accelerator.device_index(self._device.index):
            outputs = tuple(self._allocate(*layout) for layout in self._allocated)
            outputs += tuple(inputs[i] for i in self._overwritten)
            if self._programs:
                launch = self._kernel[(self._programs,)]
                sources = tuple(_advance(inputs[i], offset) for i, offset in self._sources)
                targets = tuple(_advance(outputs[i], offset) for i, offset in self._targets)
                arguments = self._describe(inputs) + self._arguments
                compiled = launch(sources, targets, *arguments, **self._options)
                if self._direct is None:
                    self._direct = learn_direct_launch(compiled, self._programs, self._device)
        return outputs


def _in_bytes(views: Sequence[View], dtypes: list[torch.dtype]) -> list[tuple[int, int]]:
    """Each pointer as its tensor's index and an offset in bytes."""
    views = views or [View(i) for i in range(len(dtypes))]
    return [(view.tensor, view.start * dtypes[view.tensor].itemsize) for view in views]


def _advance(x: torch.Tensor, offset: int) -> torch.Tensor:
    """A tensor whose pointer is `offset` bytes further on."""
    if x.is_floating_point() and x.itemsize == 1:  # Triton takes these only on some GPUs.
        x = x.view(torch.uint8)
    return x.as_strided((), (), x.storage_offset() + offset // x.element_size()) if offset else x
