"""Arithmetic on shapes and strides: how outputs are laid out, and how a launch walks memory."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

from torch import Tensor

Dims = tuple[int, ...]


def broadcast_shape(tensors: Sequence[Tensor]) -> Dims:
    columns = zip_longest(*(reversed(x.shape) for x in tensors), fillvalue=1)
    return tuple(0 if 0 in sizes else max(sizes) for sizes in columns)[::-1]


def broadcast_strides(x: Tensor, shape: Dims) -> Dims:
    missing = len(shape) - x.dim()
    own = zip(x.stride(), x.shape, shape[missing:])
    return (0,) * missing + tuple(stride if size == full else 0 for stride, size, full in own)


def _innermost_first(shape: Dims, strides: Dims) -> list[int]:
    return sorted(range(len(shape)), key=lambda dim: (strides[dim], shape[dim] != 1, -dim))


def dense_strides(shape: Dims, models: Sequence[Dims]) -> Dims:
    """Gapless strides, in the dimension order of the first model that is not broadcast."""
    order: Sequence[int] = range(len(shape))[::-1]
    for model in models:
        if all(stride or size == 1 for stride, size in zip(model, shape)):
            order = _innermost_first(shape, model)
            break
    strides, step = [0] * len(shape), 1
    for dim in order:
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def coalesce(shape: Dims, strides: Sequence[Dims]) -> tuple[Dims, tuple[Dims, ...]]:
    """The same elements in as few dimensions as possible, innermost first.

    The dimensions are put in the last tensor's memory order, and neighbours are merged wherever
    every tensor steps through them as through one. At least one dimension remains.
    """
    sizes: list[int] = []
    steps: list[Dims] = []
    for dim in _innermost_first(shape, strides[-1]):
        if shape[dim] == 1:
            continue
        step = tuple(tensor[dim] for tensor in strides)
        if sizes and step == tuple(inner * sizes[-1] for inner in steps[-1]):
            sizes[-1] *= shape[dim]
        else:
            sizes.append(shape[dim])
            steps.append(step)
    if not sizes:
        return (1,), ((1,),) * len(strides)
    return tuple(sizes), tuple(zip(*steps))


def furthest_offset(sizes: Dims, strides: Sequence[Dims]) -> int:
    return max(sum((size - 1) * step for size, step in zip(sizes, steps)) for steps in strides)
