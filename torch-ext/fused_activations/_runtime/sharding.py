"""Shares an elementwise call out among the ranks that hold its DTensors.

This works beneath autograd, whose rules see only the DTensors. Differentiating through `to_local`
would silently lose second derivatives (torch 2.11).
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from .._core.geometry import Dims, dense_strides
from .._host.distributed import arrived


class _Cut(NamedTuple):
    dim: int
    placement: Any


class Sharding:
    """Which dimension of a call each axis of the mesh cuts. Dimensions count from the end.

    An axis follows the first tensor that is sharded along it, so that tensors move only where
    their placements disagree.

    Args:
        shape: The shape to which the operands broadcast.
        units: For some dimensions, a size that must not be cut apart. Such a dimension is cut only
            into equal multiples of that size, and is otherwise gathered.
    """

    def __init__(self, tensors: Any, shape: Dims, units: dict[int, int]) -> None:
        from torch.distributed import tensor  # This takes a second, so it waits until it is needed.

        self._dtensor, self.shape, self._mesh = tensor, shape, tensors[0].device_mesh
        for x in tensors:
            if x.device_mesh != self._mesh:
                raise ValueError(
                    f"DTensors must be on the same mesh, got {self._mesh} and {x.device_mesh}"
                )
        equal_ranks = all(x.dim() == len(shape) for x in tensors)
        self._cuts: dict[int, _Cut] = {}
        for axis in range(self._mesh.ndim):
            for x in tensors:
                placement = x.placements[axis]
                dim = getattr(placement, "dim", x.dim()) - x.dim()  # It is 0 if x is not sharded.
                # FSDP2 also has strided shards, which we can follow but not move to another dim.
                ordinary = type(placement) is tensor.Shard
                if not dim or self._is_broadcast(x.shape, dim) or not (ordinary or equal_ranks):
                    continue
                if dim in units:
                    unit = units[dim] * self._mesh.size(axis)
                    if not (ordinary and unit) or shape[dim] % unit:
                        continue
                    units = {**units, dim: unit}
                self._cuts[axis] = _Cut(dim, placement)
                break

    def local(self, x: Any) -> Any:
        """This rank's part of an operand."""
        placements = self._placements(x.shape, self._dtensor.Replicate())
        if list(x.placements) != placements:
            x = x.redistribute(self._mesh, placements)
        return arrived(x.to_local())

    def whole(self, local: Any, shape: Any, is_partial_sum: bool = True) -> Any:
        """A result as a DTensor of that shape.

        Where the result lacks a dimension that was cut, the ranks hold either parts of a sum, as
        for the gradient of a broadcast input, or else equal copies.
        """
        uncut = self._dtensor.Partial() if is_partial_sum else self._dtensor.Replicate()
        placements, strides = self._placements(shape, uncut), dense_strides(shape, [local.stride()])
        return self._dtensor.DTensor.from_local(
            local, self._mesh, placements, shape=torch.Size(shape), stride=strides
        )

    def _is_broadcast(self, shape: Dims, dim: int) -> bool:
        return len(shape) < -dim or (shape[dim] == 1 and self.shape[dim] != 1)

    def _placements(self, shape: Dims, where_broadcast: Any) -> list[Any]:
        placements = [self._dtensor.Replicate()] * self._mesh.ndim
        for axis, (dim, placement) in self._cuts.items():
            if self._is_broadcast(shape, dim):
                placement = where_broadcast
            elif type(placement) is self._dtensor.Shard:
                placement = self._dtensor.Shard(len(shape) + dim)
            placements[axis] = placement
        return placements
