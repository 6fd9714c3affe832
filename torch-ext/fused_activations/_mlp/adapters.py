"""Turns peft's adapters into the lora_A and lora_B matrices of an MLP, in one launch each way.

Each matrix has some adapters' matrices side by side along the rank, each multiplied by a factor,
converted, and padded with zeros. These are copies, so an optimiser may step before backward.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import compress, repeat
from operator import is_not
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.autograd import Function

from .._core.geometry import Layout, Sized, View, row_major
from .._core.tensors import Run, Tensors, any_float64, as_dtype
from .._host.autograd import direct_apply
from .._pointwise.autograd import Gradients, no_gradients
from .._runtime.binding import Binder
from .._runtime.modes import EAGER
from .._runtime.operation import Operation, Plan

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


class _Copy(NamedTuple):
    """A block that is read from `source`, and is extended with zeros to `written` at `target`."""

    source: View
    read: tuple[int, int]
    target: View
    written: tuple[int, int]
    factor: float


def _launch(copies: list[_Copy], tensors: Tensors, allocated: list[Layout]) -> Run:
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


class Join(Operation[Matrices]):
    """From the adapters' matrices to the joined ones. A compiler gets the expression, to fuse."""

    modes, is_composite = (EAGER,), True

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
                copies.append(_Copy(source, read, target, joined.shape(rank), factor))
        return _launch(copies, tensors, allocated)

    def record(self, plan: Plan[Matrices], tensors: Tensors) -> Tensors:
        return _apply(*tensors, plan)


class Split(Operation[Matrices]):
    """From the joined matrices' gradients to those of the parts that have a source, in order."""

    is_composite = True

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
        allocated, copies = [], []  # type: list[Layout], list[_Copy]
        for i, (joined, grad) in enumerate(zip(matrices, grads)):
            for (index, shape, dtype, factor), start, _ in joined.places():
                if index is not None:
                    source = View(i, start * grad.stride(joined.dim), grad.stride())
                    target = View(len(allocated), 0, (shape[1], 1))
                    copies.append(_Copy(source, shape, target, shape, factor))
                    allocated.append(row_major(shape, dtype))
        return _launch(copies, grads, allocated)


JOIN, SPLIT = Join("join_adapters"), Split("split_adapter_grads")


class JoinAdapters(Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensors:
        ctx.plan = plan = args[-1]
        ctx.set_materialize_grads(False)
        results = plan.run(args[:-1])
        if not all(needs := ctx.needs_input_grad[:-1]):
            sources = [[part.source for part in joined.parts] for joined in plan.settings]
            is_trained = [any([i is not None and needs[i] for i in each]) for each in sources]
            ctx.mark_non_differentiable(*[y for y, flag in zip(results, is_trained) if not flag])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Gradients:
        flags = tuple(map(is_not, grads, repeat(None)))
        if True not in flags:
            return no_gradients(ctx)
        given = tuple(compress(grads, flags))
        run, places = _splitter.route((ctx.plan, flags, len(ctx.needs_input_grad)), given, 0)
        # A place of -1 picks the None. `map` is quicker than a comprehension.
        return tuple(map((*run(given), None).__getitem__, places))


def _bind_split(request: Any, grads: Tensors, is_bound: bool) -> tuple[Run, list[int]]:
    """What splits the gradients, and for each argument its place among the results, or -1."""
    plan, flags, count = request
    split = SPLIT.derive(plan, grads, _those_given, flags)
    sources = [part.source for joined in split.settings for part in joined.parts]
    sources = [source for source in sources if source is not None]
    return split.call, [sources.index(i) if i in sources else -1 for i in range(count)]


def _those_given(matrices: Matrices, flags: tuple[bool, ...]) -> Matrices:
    return tuple(compress(matrices, flags))


_apply, _splitter = direct_apply(JoinAdapters), Binder(_bind_split, is_backward=True)
