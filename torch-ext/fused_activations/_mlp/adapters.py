"""Turns peft's adapters into the lora_A and lora_B of an MLP or of experts, in one launch each way.

Each matrix has some adapters' matrices side by side along the rank, each multiplied by a factor,
converted, and padded with zeros. These are copies, so an optimiser may step before backward.

For experts there is a stack of such matrices. peft holds a stack as one matrix: its lora_A is
(experts, rank, width) flattened to [experts · rank, width], but its lora_B is
(width, rank, experts) flattened to [width, rank · experts].
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.geometry import Dims, Layout, Sized, View, row_major
from .._core.tensors import Run, Tensors, any_float64, as_dtype
from .._pointwise.autograd import Gradients
from .._runtime.modes import EAGER
from .._runtime.operation import Operation
from .._runtime.step import Steps

RANK_STEP = 8  # Ranks are padded to a multiple of this, which aligns rows for the fast kernels.
_TILE = 2048  # The elements that one program copies.


class Part(NamedTuple):
    source: int | None  # The index of the adapter's matrix among the tensors, or None for zeros.
    shape: tuple[int, int]  # That of its place in the joined matrix, before padding.
    dtype: torch.dtype
    factor: float = 1.0
    is_lora_B: bool = False  # For experts, whether the source is laid out as peft's lora_B.


class Joined(NamedTuple):
    dim: int  # Where the rank is in each matrix: 0 as in a lora_A, or 1 as in a lora_B.
    dtype: torch.dtype
    parts: tuple[Part, ...]
    experts: tuple[int, ...] = ()  # For a stack, its length.

    def places(self) -> Iterator[tuple[Part, int, int]]:
        """Each part, with where it starts along the rank and its padded rank."""
        start = 0
        for part in self.parts:
            rank = -(-part.shape[self.dim] // RANK_STEP) * RANK_STEP
            yield part, start, rank
            start += rank

    def shape(self, rank: int | None = None) -> Dims:
        """Its own, or that of a part of it with this rank."""
        rank = sum([each for _, _, each in self.places()]) if rank is None else rank
        size = self.parts[0].shape[1 - self.dim]
        return (*self.experts, size, rank) if self.dim else (*self.experts, rank, size)

    def view_of(self, part: Part, source: Tensor) -> Tensor:
        """The source, in the shape of its place."""
        if not self.experts:
            return source
        if part.is_lora_B:
            stack = source.unflatten(1, (-1, *self.experts)).permute(2, 1, 0)
        else:
            stack = source.unflatten(0, (*self.experts, -1))
        return stack.mT if self.dim else stack

    def as_source(self, part: Part, x: Tensor) -> Tensor:
        """The inverse of `view_of`."""
        if not self.experts:
            return x
        stack = x.mT if self.dim else x
        return stack.permute(2, 1, 0).flatten(1) if part.is_lora_B else stack.flatten(0, 1)

    def source_shape(self, part: Part) -> Dims:
        if not self.experts:
            return part.shape
        ranks, width = self.experts[0] * part.shape[self.dim], part.shape[1 - self.dim]
        return (width, ranks) if part.is_lora_B else (ranks, width)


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
    read: Dims
    target: View
    written: Dims
    factor: float


def _launch(copies: list[_Block], tensors: Tensors, allocated: list[Layout]) -> Run:
    from .._kernels.adapters import copy_blocks
    from .._runtime.launch import Launch

    table, programs = [], 0
    for source, read, target, written, _ in copies:
        triples = [(1, *x)[-3:] for x in (read, source.strides, written, target.strides)]
        tile = _tile(triples[2], triples[1], triples[3])
        count = math.prod([-(-size // step) for size, step in zip(triples[2], tile)])
        table.append((*tile, *[n for each in triples for n in each], programs, programs + count))
        programs += count
    arguments = (tuple([float(copy.factor) for copy in copies]), tuple(table))
    sources, targets = [copy.source for copy in copies], [copy.target for copy in copies]
    sized = Sized(programs, arguments, allocated)
    return Launch(copy_blocks, sized, tensors, (), sources, targets, num_warps=4).run


def _tile(sizes: Dims, source: Dims, target: Dims) -> list[int]:
    """It has runs of up to 32 elements where either tensor is dense, and then as many as fit."""
    tile, dense = [1, 1, 1], [dim for dim in (2, 1, 0) if 1 in (source[dim], target[dim])]
    for dim, most in [(dim, 32) for dim in dense] + [(dim, _TILE) for dim in (2, 1, 0)]:
        while tile[dim] < min(sizes[dim], most) and math.prod(tile) < _TILE:
            tile[dim] *= 2
    return tile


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
            for part, _, rank in joined.places():
                if part.source is None:
                    x = tensors[0].new_zeros(part.shape)
                else:
                    x = joined.view_of(part, tensors[part.source])
                x, padding = (
                    x if part.factor == 1 else x * part.factor,
                    rank - part.shape[joined.dim],
                )
                x = F.pad(x, (0, padding) if joined.dim else (0, 0, 0, padding)) if padding else x
                blocks.append(as_dtype(x, joined.dtype))
            results.append(torch.cat(blocks, joined.dim - 2).contiguous())
        return tuple(results)

    def on_triton(self, matrices: Matrices, tensors: Tensors) -> Run:
        if any_float64(tensors):
            return self.on_torch(matrices, tensors)
        allocated, copies = [row_major(joined.shape(), joined.dtype) for joined in matrices], []
        for i, (joined, layout) in enumerate(zip(matrices, allocated)):
            for part, start, rank in joined.places():
                x = joined.view_of(part, tensors[part.source or 0])
                source = View(part.source or 0, 0, x.stride())
                target = View(i, start * layout.strides[joined.dim - 2], layout.strides)
                read = (0, 0) if part.source is None else tuple(x.shape)
                copies.append(_Block(source, read, target, joined.shape(rank), part.factor))
        return _launch(copies, tensors, allocated)


class Split(_Copying):
    """From the joined matrices' gradients to those of the parts that have a source, in order."""

    def expression(self, matrices: Matrices, grads: Tensors) -> Tensors:
        results = []
        for joined, grad in zip(matrices, grads):
            for part, start, _ in joined.places():
                if part.source is not None:
                    own = grad.narrow(joined.dim - 2, start, part.shape[joined.dim])
                    results.append(joined.as_source(part, own).to(part.dtype) * part.factor)
        return tuple(results)

    def on_triton(self, matrices: Matrices, grads: Tensors) -> Run:
        if any_float64(grads):
            return self.on_torch(matrices, grads)
        allocated, copies = [], []  # type: list[Layout], list[_Block]
        for i, (joined, grad) in enumerate(zip(matrices, grads)):
            for part, start, _ in joined.places():
                if part.source is not None:
                    layout = row_major(joined.source_shape(part), part.dtype)
                    x = joined.view_of(part, torch.empty(layout.shape, device="meta"))
                    source = View(i, start * grad.stride(joined.dim - 2), grad.stride())
                    target, shape = View(len(allocated), 0, x.stride()), tuple(x.shape)
                    copies.append(_Block(source, shape, target, shape, part.factor))
                    allocated.append(layout)
        return _launch(copies, grads, allocated)


JOIN, SPLIT = Join("join_adapters"), Split("split_adapter_grads")
