"""Rules that move or add up elements, and so do the same to every plane.

A rule declines to work along an axis on which points lie. The generic path then finds out whether
the call really mixes them.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import points
from ..jet import Jet
from .elementwise import as_jet, value_of
from .table import rule

_ALL = slice(None)

# These give a view if their input's strides allow one, and otherwise a copy.
RESHAPES = ("reshape", "flatten", "ravel", "reshape_as")
PERMUTATIONS = ("permute", "transpose", "t", "movedim")
CONVERSIONS = ("to", "type", "type_as", "half", "bfloat16", "float", "double", "cpu", "cuda")


def _sizes(shape: Sequence[int]) -> Tensor:
    """A tensor without memory, on which torch can show what a call does to a shape."""
    return torch.empty(tuple(shape), device="meta")


def _reshaped(input: Jet, shape: Sequence[int]) -> Any:
    new_points = points.reshaped(input.points, input.shape, shape)
    if new_points is None:
        return NotImplemented
    return input.basis.jet(input.planes().reshape(input.basis.planes.total, *shape), new_points)


def reshape(name: str, input: Jet, *args: Any, **kwargs: Any) -> Any:
    if any([isinstance(x, torch.dtype) for x in (*args, *kwargs.values())]):
        raise TypeError("view with a dtype reads a value's bits, and would lose its derivatives")
    return _reshaped(input, getattr(_sizes(input.shape), name)(*args, **kwargs).shape)


for _name in "reshape", "view", "flatten", "ravel", "unflatten", "squeeze", "unsqueeze":
    rule(_name, view=True)(partial(reshape, _name))


@rule("reshape_as view_as", view=True)
def _reshape_as(input: Jet | Tensor, other: Jet | Tensor) -> Any:
    return _reshaped(input, other.shape) if isinstance(input, Jet) else input.reshape(other.shape)


def _permute(name: str, input: Jet, *args: Any, **kwargs: Any) -> Jet:
    rank = len(input.shape)
    order = [size - 2 for size in getattr(_sizes(range(2, rank + 2)), name)(*args, **kwargs).shape]
    new_axes = {old - rank: new - rank for new, old in enumerate(order)}
    planes = input.planes().permute(0, *[old + 1 for old in order])
    return input.basis.jet(planes, points.moved(input.points, new_axes))


for _name in PERMUTATIONS:
    rule(_name, view=True)(partial(_permute, _name))


@rule("expand broadcast_to", view=True)
def _expand(input: Jet, *args: Any, **kwargs: Any) -> Jet:
    return input.expand(tuple(_sizes(input.shape).expand(*args, **kwargs).shape))


@rule("expand_as", view=True)
def _expand_as(input: Jet | Tensor, other: Jet | Tensor) -> Any:
    return _expand(input, other.shape) if isinstance(input, Jet) else input.expand(other.shape)


@rule("repeat")
def _repeat(input: Jet, *repeats: Any) -> Jet:
    counts = repeats[0] if isinstance(repeats[0], (tuple, list)) else repeats
    padded = input.expand((*[1] * (len(counts) - len(input.shape)), *input.shape))
    return input.with_planes(padded.planes().repeat(1, *counts))


rule("clone")(lambda input, memory_format=None: input)
rule("contiguous", view=True)(lambda input, memory_format=None: input)


def _convert(name: str, input: Any, *args: Any, **kwargs: Any) -> Any:
    def converted(x: Tensor) -> Any:
        return getattr(x, name)(*[_empty(y) if isinstance(y, Jet) else y for y in args], **kwargs)

    if not isinstance(input, Jet):
        return converted(input)
    target = converted(_empty(input))
    if not (isinstance(target, Tensor) and (target.is_floating_point() or target.is_complex())):
        return converted(input.value().detach())
    if target.device != input.device:
        return input.with_planes(converted(input.planes()))
    return input.to(target.dtype)


def _empty(like: Jet) -> Tensor:
    return torch.empty(0, dtype=like.dtype, device=like.device)


for _name in CONVERSIONS:
    rule(_name, view=True, only_in=Tensor)(partial(_convert, _name))


def _along(input: Jet, dims: Any, function: Any, drops: bool = False) -> Any:
    """`function(planes, axes)`, which gives one tensor or several, and perhaps `drops` the axes."""
    if not input.shape:
        return NotImplemented
    axes = [input.axis(dim) for dim in (dims if isinstance(dims, (tuple, list)) else [dims])]
    if points.lie_on(input.points, axes):
        return NotImplemented
    result = function(input.planes(), axes)
    new_points = points.without(input.points, axes) if drops else input.points
    if isinstance(result, Tensor):
        return input.basis.jet(result, new_points)
    return tuple([input.basis.jet(planes, new_points) for planes in result])


def reduce(name: str, input: Jet, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    dims = list(range(len(input.shape))) if dim is None or dim in ((), []) else dim
    return _along(
        input, dims, lambda x, axes: getattr(x, name)(axes, keepdim, dtype=dtype), not keepdim
    )


for _name in "sum", "mean":
    rule(_name)(partial(reduce, _name))


@rule("split", view=True)
def _split(input: Jet, split_size: Any, dim: int = 0) -> Any:
    return _along(input, dim, lambda x, axes: x.split(split_size, axes[0]))


@rule("chunk", view=True)
def chunk(input: Jet, chunks: int, dim: int = 0) -> Any:
    return _along(input, dim, lambda x, axes: x.chunk(chunks, axes[0]))


@rule("unbind", view=True)
def _unbind(input: Jet, dim: int = 0) -> Any:
    return _along(input, dim, lambda x, axes: x.unbind(axes[0]), drops=True)


@rule("narrow", view=True)
def _narrow(input: Jet, dim: int, start: int, length: int) -> Any:
    return _along(input, dim, lambda x, axes: x.narrow(axes[0], start, length))


@rule("select", view=True)
def _select(input: Jet, dim: int, index: int) -> Any:
    return _along(input, dim, lambda x, axes: x.select(axes[0], index), drops=True)


@rule("index_select")
def _index_select(input: Jet, dim: int, index: Tensor) -> Any:
    return _along(input, dim, lambda x, axes: x.index_select(axes[0], index))


@rule("flip")
def _flip(input: Jet, *given: Any, dims: Any = None) -> Any:
    dims = given if len(given) > 1 else given[0] if given else dims
    return _along(input, dims, lambda x, axes: x.flip(axes))


@rule("cumsum")
def _cumsum(input: Jet, dim: int, dtype: Any = None) -> Any:
    return _along(input, dim, lambda x, axes: x.cumsum(axes[0], dtype=dtype))


@rule("cat concat concatenate")
def _cat(tensors: Sequence[Any], dim: int = 0) -> Any:
    jets = [x for x in tensors if isinstance(x, Jet)]
    first, axis = jets[0], jets[0].axis(dim)
    if any([points.lie_on(x.points, [axis]) for x in jets]):
        return NotImplemented
    if any([len(x.shape) != len(first.shape) for x in tensors]):
        return NotImplemented  # torch skips an empty vector, and explains any other mistake.
    dtypes = [x.dtype if x.dtype.is_floating_point else first.dtype for x in tensors]
    planes = [as_jet(x, first, dtype).planes() for x, dtype in zip(tensors, dtypes)]
    return first.basis.jet(torch.cat(planes, axis), points.common("cat", [x.points for x in jets]))


@rule("stack")
def _stack(tensors: Sequence[Any], dim: int = 0) -> Any:
    return _cat(
        [reshape("unsqueeze", x, dim) if isinstance(x, Jet) else x.unsqueeze(dim) for x in tensors],
        dim,
    )


rule("hstack")(lambda tensors: _cat(tensors, 1 if len(tensors[0].shape) > 1 else 0))


@rule("__getitem__", view=True)
def _get(input: Jet, index: Any) -> Any:
    located = _locate(input, index)
    if located is None:
        return NotImplemented
    entries, new_points = located
    return input.basis.jet(input.planes().movedim(0, -1)[entries].movedim(-1, 0), new_points)


@rule("with_item")
def _with_item(input: Jet, index: Any, item: Any) -> Any:
    """What `input[index] = item` would make of the input."""
    located = _locate(input, index)
    if located is None:
        return NotImplemented
    entries, target_points = located
    item = as_jet(item, input, input.dtype)
    new_points = input.points
    if new_points:
        points.common("an assignment to elements", [target_points, item.points])
    elif item.points:  # This is a constant, so its points are where the item puts them.
        new_points = _points_in_target(input, index, item)
    planes = input.planes().clone()
    planes.movedim(0, -1)[entries] = item.planes().movedim(0, -1)
    return input.basis.jet(planes, new_points)


def _points_in_target(input: Jet, index: Any, item: Jet) -> points.Points:
    sources = {}
    for axis in range(-len(input.shape), 0):
        marked = Jet(input.basis, input.shape, input.dtype, ((axis, 1, 2),), (), ())
        if (located := _locate(marked, index)) is not None:
            sources[located[1][0][0]] = axis
    if any([axis not in sources for axis, _, _ in item.points]):
        raise points.mixing_error("an assignment to elements")
    return points.moved(item.points, sources)


def is_basic(index: Any) -> bool:
    """Whether indexing with this gives a view."""
    return not any([_is_advanced(entry) for entry in _entries(index)])


def _entries(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _is_advanced(entry: Any) -> bool:
    if isinstance(entry, Tensor):
        return entry.dim() > 0 or entry.dtype is torch.bool
    return not (entry is None or entry is Ellipsis or isinstance(entry, (slice, int)))


def _axes_taken(entry: Any) -> int:
    if isinstance(entry, Tensor) and entry.dtype is torch.bool:
        return entry.dim()
    return 0 if entry is None or entry is Ellipsis else 1


def _locate(input: Jet, index: Any) -> tuple[tuple[Any, ...], points.Points] | None:
    """The index for planes whose own axis comes last, and the result's points.

    It is None unless every axis on which points lie is taken whole.
    """
    given, rank = _entries(index), len(input.shape)
    if any([isinstance(entry, (bool, Jet)) for entry in given]):
        return None
    spare = rank - sum([_axes_taken(entry) for entry in given])
    at = [i for i, entry in enumerate(given) if entry is Ellipsis] or [len(given)]
    if spare < 0 or len(at) > 1:
        return None
    entries = (*given[: at[0]], *[_ALL] * spare, *given[at[0] + 1 :])

    # The result's axes in order: which of the input's each is if taken whole, or else what made it.
    made: list[Any] = []
    axis = -rank
    for entry in entries:
        if _is_advanced(entry):
            made.append("advanced")
        elif isinstance(entry, slice):
            is_whole = entry.start in (None, 0) and entry.stop is None and entry.step in (None, 1)
            made.append(axis if is_whole else "part")
        elif entry is None:
            made.append("new")
        axis += _axes_taken(entry)
    if not all([axis in made for axis, _, _ in input.points]):
        return None
    places = [i for i, source in enumerate(made) if source == "advanced"]
    if places:  # Their axes take the place of the first of them if they adjoin, and else go first.
        advanced = [entry for entry in entries if _is_advanced(entry)]
        count = max([_axes_made(entry) for entry in advanced])
        start = places[0] if places[-1] - places[0] < len(places) else 0
        made = [source for source in made if source != "advanced"]
        made = [*made[:start], *["advanced"] * count, *made[start:]]
    new_axes = {axis: made.index(axis) - len(made) for axis, _, _ in input.points}
    return (*entries, _ALL), points.moved(input.points, new_axes)


def _axes_made(entry: Any) -> int:
    if isinstance(entry, Tensor):
        return 1 if entry.dtype is torch.bool else entry.dim()
    if isinstance(entry, (list, tuple)):
        return 1 + (_axes_made(entry[0]) if entry else 0)
    return getattr(value_of(entry), "ndim", 1 if isinstance(entry, range) else 0)
