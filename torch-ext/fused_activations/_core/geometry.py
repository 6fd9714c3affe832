"""Arithmetic on shapes and strides: how outputs are laid out, and how a launch walks memory."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import zip_longest
from typing import NamedTuple

from torch import Tensor, dtype

from .spec import Spec

Dims = tuple[int, ...]


class Layout(NamedTuple):
    """A tensor that is still to be allocated. The fast allocator takes no `torch.Size`."""

    shape: Dims
    strides: Dims
    dtype: dtype

    def allocate_like(self, x: Tensor) -> Tensor:
        """An empty tensor on x's device, which is fake if x is."""
        return x.new_empty_strided(self.shape, self.strides, dtype=self.dtype)


class Sized(NamedTuple):
    """The parts of a launch that depend on the sizes of its inputs."""

    programs: int
    arguments: Sequence[object]
    allocated: Sequence[Layout]  # The outputs that each run allocates.
    variant: object = None  # Sizes that need different binaries must differ in this.
    descriptor_shapes: Sequence[list[int]] = ()


class View(NamedTuple):
    """One operand of a launch, which is a part or the whole of one of the launch's tensors."""

    tensor: int  # The tensor's index among the inputs, or among the outputs.
    start: int = 0  # The offset of the first element.
    strides: Dims = ()
    lanes: int = 1  # This is 2 for a view that covers two interleaved operands.
    run: int = 1  # How many consecutive elements of the launch share each of its numbers.


def halves(spec: Spec, tensor: int, shape: Dims, strides: Dims) -> tuple[Dims, list[View]]:
    """The common shape of gate and up in a packed tensor, and the view of each."""
    gate, up = spec.halves(shape[spec.dim])
    sizes, steps = list(shape), list(strides)
    sizes[spec.dim] //= 2
    steps[spec.dim] *= gate.step
    views = [View(tensor, half.start * strides[spec.dim], tuple(steps)) for half in (gate, up)]
    return tuple(sizes), views


def in_blocks(
    spec: Spec, shape: Dims, views: Sequence[View], packed: Sequence[bool]
) -> tuple[Dims, list[View]]:
    """Split `dim` into runs and places in a run, for a layout that interleaves whole runs.

    `packed` says which views came from `halves`, which assumes runs of 1.
    """
    dim, split = spec.dim % len(shape), []
    for view, is_packed in zip(views, packed):
        step = view.strides[dim]
        steps = (step * spec.block, step // 2 if is_packed else step)
        strides = view.strides[:dim] + steps + view.strides[dim + 1 :]
        split.append(view._replace(start=view.start * spec.block, strides=strides))
    return shape[:dim] + (shape[dim] // spec.block, spec.block) + shape[dim + 1 :], split


def broadcast_shape(tensors: Sequence[Tensor]) -> Dims:
    columns = zip_longest(*(reversed(x.shape) for x in tensors), fillvalue=1)
    return tuple([reduce(_broadcast, sizes) for sizes in columns])[::-1]


def _broadcast(size: int, other: int) -> int:
    return size if size == other or other == 1 else other


def broadcast_strides(x: Tensor, shape: Dims) -> Dims:
    missing = len(shape) - x.dim()
    own = zip(x.stride(), x.shape, shape[missing:])
    return (0,) * missing + tuple(stride if size == full else 0 for stride, size, full in own)


def _innermost_first(shape: Dims, strides: Dims) -> list[int]:
    return sorted(range(len(shape)), key=lambda dim: (strides[dim], shape[dim] != 1, -dim))


def row_major(shape: Dims, dtype: dtype) -> Layout:
    """A contiguous layout. Unlike `dense_strides` it compares no sizes, so they may be symbolic."""
    strides: Dims = ()
    step = 1
    for size in reversed(shape):
        strides, step = (step, *strides), step * size
    return Layout(tuple(shape), strides, dtype)


def dense_rows(leading: Dims, widths: Sequence[int], dtype: dtype) -> list[Layout]:
    """A contiguous layout for each width. This runs for each new number of tokens."""
    layouts: list[Layout] = []
    for width in widths:
        is_repeated = layouts and layouts[-1].shape[-1] == width
        layouts.append(layouts[-1] if is_repeated else row_major((*leading, width), dtype))
    return layouts


def dense_strides(shape: Dims, examples: Sequence[Dims]) -> Dims:
    """Strides without gaps, ordered like the first of `examples` that is not broadcast."""
    order: Sequence[int] = range(len(shape))[::-1]
    for example in examples:
        if all(stride or size == 1 for stride, size in zip(example, shape)):
            order = _innermost_first(shape, example)
            break
    strides, step = [0] * len(shape), 1
    for dim in order:
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def coalesce(shape: Dims, views: Sequence[View]) -> tuple[Dims, list[View]]:
    """Describe the same elements in as few dimensions as possible, with the innermost first.

    The dimensions are put in the last view's memory order, and neighbours are merged wherever
    every view steps through them as through one. At least one dimension remains.
    """
    sizes: list[int] = []
    steps: list[Dims] = []
    for dim in _innermost_first(shape, views[-1].strides):
        if shape[dim] == 1:
            continue
        step = tuple(view.strides[dim] for view in views)
        if sizes and step == tuple(inner * sizes[-1] for inner in steps[-1]):
            sizes[-1] *= shape[dim]
        else:
            sizes.append(shape[dim])
            steps.append(step)
    if not sizes:
        sizes, steps = [1], [(1,) * len(views)]
    return tuple(sizes), [v._replace(strides=s) for v, s in zip(views, zip(*steps))]


def join_lanes(views: Sequence[View]) -> list[View]:
    """Replace two coalesced views by one with two lanes, if they alternate without gaps."""
    joined: list[View] = []
    for view in views:
        if view.strides[0] == 2 and joined[-1:] == [view._replace(start=view.start - 1)]:
            joined[-1] = joined[-1]._replace(strides=(1, *view.strides[1:]), lanes=2)
        else:
            joined.append(view)
    return joined


def furthest_offset(sizes: Dims, views: Sequence[View]) -> int:
    return max(sum((n - 1) * step for n, step in zip(sizes, view.strides)) for view in views)
