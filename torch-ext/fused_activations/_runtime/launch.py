"""Allocates a Triton kernel's outputs and launches it, in less host time than `kernel[grid]`."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, Callable

import torch

from .._core.geometry import Sized, View
from .._core.tensors import Tensors
from .._host.devices import allocator, is_turing
from .._host.direct_launch import DirectLaunch, learn_direct_launch

# Neither loading a kernel nor interpreting one is safe from two threads at once.
_ordinary_launch = threading.Lock()


class Launch:
    """Repeats `kernel[(programs,)](sources, targets, *descriptors, *arguments, **options)`.

    The first run takes Triton's ordinary launch, which finds or compiles the right binary. Later
    runs go straight to that binary, so their inputs must be laid out like the `examples`.

    Args:
        sized: What depends on the inputs' sizes. To serve any number of tokens, give a function of
            the shape of the input at index `counted`. It is called whenever that shape changes.
        overwritten: The indices of the inputs that are written over. They are the last outputs.
        sources: The pointers into the inputs. By default there is one to the start of each.
        targets: The pointers into the outputs, with the same default.
        descriptors: Triton's tensor descriptors of the first sources.
    """

    def __init__(
        self,
        kernel: Any,
        sized: Sized | Callable[[torch.Size], Sized],
        examples: Tensors,
        overwritten: Sequence[int] = (),
        sources: Sequence[View] = (),
        targets: Sequence[View] = (),
        descriptors: Sequence[Any] = (),
        counted: int = 0,
        **options: Any,
    ) -> None:
        self._kernel, self._counted = kernel, counted
        self._sized = sized if callable(sized) else lambda shape: sized
        # Left to itself, the compiler fuses multiplications and additions differently from one
        # tiling to the next, and an element's bits would depend on its tensor's layout.
        self._options = {"enable_fp_fusion": False, **options}
        self._device = examples[0].device
        self._allocate = allocator(self._device)
        self._direct: dict[object, DirectLaunch | None] = {}  # For each variant that has run.
        self._overwritten = overwritten
        dtypes, first = [x.dtype for x in examples], self._resize(examples[counted].shape)[1]
        stored = [dtype for *_, dtype in first.allocated] + [dtypes[i] for i in overwritten]
        if torch.bfloat16 in dtypes + stored and is_turing(self._device):
            raise TypeError("a GPU of compute capability 7.5 has no bfloat16")
        self._sources, self._targets = _in_bytes(sources, dtypes), _in_bytes(targets, stored)
        # A descriptor would keep its example alive, so only its other fields are kept.
        self._descriptors = [(type(d), {**vars(d), "base": None}) for d in descriptors]

    def _resize(self, shape: torch.Size) -> tuple[torch.Size, Sized, DirectLaunch | None]:
        sized = self._sized(shape)
        self._last = last = shape, sized, self._direct.get(sized.variant)
        return last

    def run(self, inputs: Tensors) -> Tensors:
        shape, sized, direct = self._last
        if inputs[self._counted].shape != shape:
            shape, sized, direct = self._resize(inputs[self._counted].shape)
        if direct is None:
            return self._run_ordinarily(inputs, sized)
        launch, unchanging, takes_one_tuple, index, current_device, current_stream, hook, _ = direct
        if getattr(profiler := hook(), "calls", profiler) or current_device() != index:
            return self._run_ordinarily(inputs, sized)
        # These loops take less time than comprehensions or a helper would.
        outputs: Tensors = ()
        for sizes, strides, dtype in sized.allocated:
            outputs += (self._allocate(sizes, strides, dtype),)
        for i in self._overwritten:
            outputs += (inputs[i],)
        sources: tuple[int, ...] = ()
        for i, offset in self._sources:
            sources += (inputs[i].data_ptr() + offset,)
        targets: tuple[int, ...] = ()
        for i, offset in self._targets:
            targets += (outputs[i].data_ptr() + offset,)
        descriptors = self._describe(inputs, sized) if self._descriptors else ()
        arguments = (sources, targets, *descriptors, *sized.arguments)
        leading = (sized.programs, 1, 1, current_stream(index)) + unchanging
        launch(*leading + ((arguments,) if takes_one_tuple else arguments))
        return outputs

    def _describe(self, inputs: Tensors, sized: Sized) -> list[object]:
        """This skips the constructor's checks, which the examples have passed."""
        described = []
        for (kind, fields), (i, offset), shape in zip(
            self._descriptors, self._sources, sized.descriptor_shapes
        ):
            described.append(descriptor := object.__new__(kind))
            base = _advance(inputs[i], offset) if offset else inputs[i]
            vars(descriptor).update(fields, base=base, shape=shape)
        return described

    def _run_ordinarily(self, inputs: Tensors, sized: Sized) -> Tensors:
        with _ordinary_launch, torch.accelerator.device_index(self._device.index):
            outputs = tuple(self._allocate(*layout) for layout in sized.allocated)
            outputs += tuple(inputs[i] for i in self._overwritten)
            if sized.programs:
                launch = self._kernel[(sized.programs,)]
                sources = tuple(_advance(inputs[i], offset) for i, offset in self._sources)
                targets = tuple(_advance(outputs[i], offset) for i, offset in self._targets)
                arguments = (*self._describe(inputs, sized), *sized.arguments)
                compiled = launch(sources, targets, *arguments, **self._options)
                if sized.variant not in self._direct:
                    self._direct[sized.variant] = learn_direct_launch(compiled, self._device)
                    self._resize(inputs[self._counted].shape)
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
