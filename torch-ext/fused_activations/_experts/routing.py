"""Sorts the tokens' choices by expert, copies tokens into that order, and adds their rows up again.

kernels-src/routing.py explains slots and rows. Nothing here uses atomics, so all is deterministic.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.geometry import Dims, Layout, Sized, row_major
from .._core.tensors import Run, Tensors, widened
from .._runtime.step import BySize, Kernel, Step

# Our sort is one launch where torch's is two dozen, but its work grows with experts × slots.
_MOST_SLOTS = 2**16


class Routing(NamedTuple):
    order: Tensor  # For each row, its slot.
    owners: Tensor  # For each row, its expert, or -1.
    position: Tensor  # [tokens, choices]: for each slot, its row, or -1.
    ends: Tensor  # For each expert, where its rows end.

    def for_gemm(self) -> Tensors:
        return self.ends, self.order, self.position


class Sort(Step[None]):
    """From the index to the `Routing`. A stack of weights follows, for the number of experts."""

    def expression(self, settings: None, tensors: Tensors) -> Tensors:
        index, experts = tensors[0], tensors[1].shape[0]
        keys = torch.where((index >= 0) & (index < experts), index, experts).flatten()
        owners, order = keys.to(torch.int16 if experts < 2**15 else torch.int32).sort(stable=True)
        every = torch.arange(experts, dtype=owners.dtype, device=index.device)
        ends = torch.searchsorted(owners, every, right=True, out_int32=True)
        rows, exists = (
            torch.arange(len(order), dtype=torch.int32, device=index.device),
            owners < experts,
        )
        position = torch.empty_like(rows).scatter(0, order, torch.where(exists, rows, -1))
        return order.int(), torch.where(exists, owners, -1).int(), position.view(index.shape), ends

    def layouts(self, settings: None, tensors: Tensors) -> list[Layout]:
        return _routing_layouts(tensors[0].shape, tensors[1].shape[0])

    def on_triton(self, settings: None, tensors: Tensors) -> Run:
        ours = [Kernel("its own sort", None, _launch_sort)]
        return BySize(
            lambda shape: ours * (shape.numel() <= _MOST_SLOTS), self.on_torch(None, tensors)
        )


def _launch_sort(tensors: Tensors) -> Run:
    from .._kernels.routing import sort_slots
    from .._runtime.launch import Launch

    experts = len(tensors[1])

    def sized(shape: torch.Size) -> Sized:
        slots, block = shape.numel(), 128 if shape.numel() <= 128 else 4096
        return Sized(experts + 1, [slots, experts, block], _routing_layouts(shape, experts), block)

    return Launch(sort_slots, sized, tensors, num_warps=8).run


def _routing_layouts(index: Dims, experts: int) -> list[Layout]:
    rows = (index[0] * index[1],)
    return [row_major(shape, torch.int32) for shape in (rows, rows, index, (experts,))]


class Gather(Step[None]):
    """From x, `order` and `position` to a copy of each row's token."""

    def expression(self, settings: None, tensors: Tensors) -> Tensors:
        x, order, position = tensors
        return (x.index_select(0, order // position.shape[1]),)

    def layouts(self, settings: None, tensors: Tensors) -> list[Layout]:
        x, order, _ = tensors
        return [row_major((order.shape[0], x.shape[1]), x.dtype)]

    def on_triton(self, settings: None, tensors: Tensors) -> Run:
        from .._kernels.routing import gather_rows

        return _launch_by_token(gather_rows, tensors, 2, gathers=True)


class Combine(Step[None]):
    """From the rows and `position` to each token's sum of its rows.

    If `owners`, the routing weights and the experts' biases follow, it adds the weighted biases.
    """

    def expression(self, settings: None, tensors: Tensors) -> Tensors:
        rows, position, *biasing = tensors
        total: Any = 0.0
        for choice, places in enumerate(position.unbind(1)):
            exists, places = (places >= 0).unsqueeze(1), places.clamp(min=0)
            total = total + widened(torch.where(exists, rows.index_select(0, places), 0))
            if biasing:
                owners, weights, bias = biasing
                chosen = bias.index_select(0, owners.index_select(0, places).clamp(min=0))
                weight = torch.where(exists, weights[:, choice, None], 0)
                total = total + widened(weight) * torch.where(exists, chosen, 0)
        return (total.to(rows.dtype),)

    def layouts(self, settings: None, tensors: Tensors) -> list[Layout]:
        return [row_major((tensors[1].shape[0], tensors[0].shape[1]), tensors[0].dtype)]

    def on_triton(self, settings: None, tensors: Tensors) -> Run:
        from .._kernels.routing import combine_rows

        if tensors[0].dtype is torch.float64:
            return self.on_torch(settings, tensors)
        return _launch_by_token(combine_rows, tensors, 1, gathers=False)


SORT, GATHER, COMBINE = Sort("sort_slots"), Gather("gather_rows"), Combine("combine_rows")


def row_block(width: int) -> int:
    """How many columns of a row a program takes at once."""
    return min(1024, 1 << (width - 1).bit_length())


def _launch_by_token(kernel: Any, tensors: Tensors, position: int, gathers: bool) -> Run:
    """Each program takes one block of one token's rows. `position` is that tensor's index."""
    from .._runtime.launch import Launch

    width, dtype = tensors[0].shape[1], tensors[0].dtype
    block = row_block(width)

    def sized(shape: torch.Size) -> Sized:
        tokens, choices = shape
        output = row_major((tokens * choices if gathers else tokens, width), dtype)
        return Sized(tokens * math.ceil(width / block), [choices, width, block], [output])

    return Launch(kernel, sized, tensors, counted=position).run
