"""Turns peft's adapters into the lora_A and lora_B matrices of an MLP, in one launch each way.

Each matrix has some adapters' matrices side by side along the rank, each multiplied by a factor,
converted, and padded with zeros. These are copies, so an optimiser may step before backward.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from .._core.geometry import Layout, Sized, View, row_major
from .._core.tensors import Run, Tensors, any_float64, as_dtype
from .._pointwise.autograd import Gradients
from .._runtime.modes import EAGER
from .._runtime.operation import Operation
from .._runtime.step import Steps

RANK_STEP = 8  # Ranks are padded to a multiple of this, which aligns rows for the fast kernels.
_BLOCK = 1024


class Part(NamedTuple):
    source: int | None  # The index of the adapter's matrix among the tensors, or None for zeros.
    shape: tuple[int, int]
    dtype: torch.dtype
    factor: float = 1.0


class Joined(NamedTuple):
    dim: int  # Where the rank is: 0 in a lora_A, and 1 in a lora_B.
    dtype: torch.dtype
    parts: tuple[Part, ...]

    def places(self) -> Iterator[tuple[Part, int, int]]:
        """Each part, with where it starts along the rank and its padded rank."""
        start = 0
        for part in self.parts:
            rank = -(-part.shape[self.dim] // RANK_STEP) * RANK_STEP
            yield part, start, rank
            start += rank

    def shape(self, rank: int | None = None) -> tuple[int, int]:
        """Its own, or that of a part of it with this rank."""
        rank = sum([each for _, _, each in self.places()]) if rank is None else rank
        size = self.parts[0].shape[1 - self.dim]
        return (size, rank) if self.dim else (rank, size)


Matrices = tuple[Joined, ...]


class Copies(NamedTuple):
    """What a call copies before its passes run, so that backward saves none of the originals.

    `x` says whether the input is copied. The call's last `adapter_count` tensors are peft's own
    matrices and biases. The passes get the `joined` matrices in their place.
    """

    x: bool = False
    joined: Matrices = ()
    adapter_count: int = 0

    def expression(self, tensors: Tensors) -> Tensors:
        """The passes' tensors, in plain PyTorch. A compiler can fuse this."""
        start = len(tensors) - self.adapter_count
        joined = JOIN.expression(self.joined, tensors[start:])
        return (tensors[0].clone() if self.x else tensors[0], *tensors[1:start], *joined)

    def examples(self, tensors: Tensors) -> Tensors:
        """Like `expression`, but the joined matrices are uninitialised, and x is not copied."""
        start, examples = len(tensors) - self.adapter_count, []
        for joined in self.joined:
            parts = [tensors[start + i] for i in _sources((joined,))]
            example = tensors[0].new_empty(joined.shape(), dtype=joined.dtype)
            examples.append(example.requires_grad_(any([x.requires_grad for x in parts])))
        return (*tensors[:start], *examples)

    def join(self, steps: Steps, tensors: Tensors) -> Tensors:
        if not self.joined:
            return tensors
        start = len(tensors) - self.adapter_count
        return tensors[:start] + steps[JOIN, self.joined](tensors[start:])

    def split(self, steps: Steps, grads: Sequence[Any]) -> Gradients:
        """From the gradients of the passes' tensors to those of the call's."""
        start = len(grads) - len(self.joined)
        given = {i: grad for i, grad in enumerate(grads[start:]) if grad is not None}
        matrices = tuple([self.joined[i] for i in given])
        parts = steps[SPLIT, matrices](tuple(given.values())) if given else ()
        by_source = dict(zip(_sources(matrices), parts))
        return (*grads[:start], *map(by_source.get, range(self.adapter_count)))


NO_COPIES = Copies()


def _sources(matrices: Matrices) -> list[int]:
    return [part.source for joined in matrices for part in joined.parts if part.source is not None]


class _Block(NamedTuple):
    """A block that is read from `source`, and is extended with zeros to `written` at `target`."""

    source: View
    read: tuple[int, int]
    target: View
    written: tuple[int, int]
    factor: float


def _launch(copies: list[_Block], tensors: Tensors, allocated: list[Layout]) -> Run:
    from .._kernels.adapters import copy_blocks
    from .._runtime.launch import Launch

    table, programs = [], 0
    for source, read, target, written, _ in copies:
        first, programs = programs, programs + -(-written[0] * written[1] // _BLOCK)
        table.append((first, programs, *read, *source.strides, *written, target.strides[0]))
    arguments = (tuple([float(copy.factor) for copy in copies]), tuple(table), _BLOCK)
    sources, targets = [copy.source for copy in copies], [copy.target for copy in copies]
    sized = Sized(programs, arguments, allocated)
    return Launch(copy_blocks, sized, tensors, (), sources, targets, num_warps=4).run


class _Copying(Operation[Matrices]):
    modes = (EAGER,)

    def settings_for(self, parent: Any, *options: Matrices) -> Matrices:
        return options[0]


class Join(_Copying):
    """From the adapters' matrices to the joined ones."""

    def expression(self, matrices: Matrices, tensors: Tensors) -> Tensors:
        results = []
        for joined in matrices:
            blocks = []
            for (source, shape, _, factor), _, rank in joined.places():
                x = tensors[0].new_zeros(shape) if source is None else tensors[source]
                x, padding = x if factor == 1 else x * factor, rank - shape[joined.dim]
                x = F.pad(x, (0, padding) if joined.dim else (0, 0, 0, padding)) if padding else x
                blocks.append(as_dtype(x, joined.dtype))
            results.append(torch.cat(blocks, joined.dim))
        return tuple(results)

    def on_triton(self, matrices: Matrices, tensors: Tensors) -> Run:
        if any_float64(tensors):
            return self.on_torch(matrices, tensors)
        allocated, copies = [row_major(joined.shape(), joined.dtype) for joined in matrices], []
        for i, (joined, layout) in enumerate(zip(matrices, allocated)):
            for (index, shape, _, factor), start, rank in joined.places():
                source = View(index or 0, 0, tensors[index or 0].stride())
                target = View(i, start * layout.strides[joined.dim], layout.strides)
                read = (0, 0) if index is None else shape
                copies.append(_Block(source, read, target, joined.shape(rank), factor))
        return _launch(copies, tensors, allocated)


class Split(_Copying):
    """From the joined matrices' gradients to those of the parts that have a source, in order."""

    def expression(self, matrices: Matrices, grads: Tensors) -> Tensors:
        return tuple(
            [
                grad.narrow(joined.dim, start, shape[joined.dim]).to(dtype) * factor
                for joined, grad in zip(matrices, grads)
                for (source, shape, dtype, factor), start, _ in joined.places()
                if source is not None
            ]
        )

    def on_triton(self, matrices: Matrices, grads: Tensors) -> Run:
        if any_float64(grads):
            return self.on_torch(matrices, grads)
        allocated, copies = [], []  # type: list[Layout], list[_Block]
        for i, (joined, grad) in enumerate(zip(matrices, grads)):
            for (index, shape, dtype, factor), start, _ in joined.places():
                if index is not None:
                    source = View(i, start * grad.stride(joined.dim), grad.stride())
                    target = View(len(allocated), 0, (shape[1], 1))
                    copies.append(_Block(source, shape, target, shape, factor))
                    allocated.append(row_major(shape, dtype))
        return _launch(copies, grads, allocated)


JOIN, SPLIT = Join("join_adapters"), Split("split_adapter_grads")
