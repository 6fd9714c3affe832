"""Runs a call on the local shards of DTensors. Tensors move only where their placements disagree.

This is all beneath autograd, whose rules see the DTensors: `to_local` silently loses second
derivatives (torch 2.11).
"""

from __future__ import annotations

from typing import Any

import torch

from ._backends import Gradients, Inputs, Run
from ._backends.geometry import Dims, broadcast_shape, dense_strides, halves
from ._forms import Form
from ._signature import are_sharded
from ._spec import Scaling, Spec


def run_form(run: Run, spec: Spec, form: Form, tensors: Inputs) -> Gradients:
    if not are_sharded(tensors):
        return run(tuple(map(_arrived, tensors)))
    if spec.layout:
        shape = halves(spec, 0, tensors[0].shape, tensors[0].stride())[0]
        unit = 1 if spec.layout == "interleaved" else shape[spec.dim]
        split = _Split(tensors, shape, {spec.dim: unit})
    else:
        split = _Split(tensors, broadcast_shape(tensors), {})
    shapes = [
        r and (split.shape if r.like is None else tensors[r.like].shape) for r in form.results
    ]
    results = run(tuple(map(split.local, tensors)))
    return tuple(
        [None if y is None else split.whole(y, shape) for y, shape in zip(results, shapes)]
    )


def run_fp8(run: Run, scaling: Scaling, tensors: Inputs) -> Inputs:
    inputs, given = tensors[:2], tensors[2:]
    if not are_sharded(inputs):
        return run(tuple(map(_arrived, tensors)))
    shape, static = broadcast_shape(inputs), given or scaling.static is not None
    split = _Split(inputs, shape, {} if static else {-1: scaling.group or shape[-1]})
    given = tuple([split.local(x.reshape(())) if are_sharded((x,)) else x for x in given])
    values, *scales = run((*map(split.local, inputs), *given))
    groups = () if static else (*shape[:-1], shape[-1] // scaling.group if scaling.group else 1)
    return split.whole(values, shape), *[split.whole(y, groups, summed=False) for y in scales]


def _arrived(x: Any) -> Any:
    """The result of a collective that may still be under way."""
    return x.trigger_wait() if type(x).__name__ == "AsyncCollectiveTensor" else x


class _Split:
    """How a call of this shape is shared out: along each axis of the mesh, as its first tensor that
    is sharded there. The dimensions in `units` may be cut only evenly, into multiples of those.

    Dimensions count from the end, as in broadcasting.
    """

    def __init__(self, tensors: Any, shape: Dims, units: dict[int, int]) -> None:
        from torch.distributed import tensor

        self._torch, self.shape, self._mesh = tensor, shape, tensors[0].device_mesh
        for x in tensors:
            if x.device_mesh != self._mesh:
                raise ValueError(
                    f"DTensors must be on the same mesh, got {self._mesh} and {x.device_mesh}"
                )
        one_rank = all(x.dim() == len(shape) for x in tensors)
        self._cuts: dict[int, tuple[int, Any]] = {}  # For a mesh axis, a dimension and a placement.
        for axis in range(self._mesh.ndim):
            for x in tensors:
                placement = x.placements[axis]
                dim = getattr(placement, "dim", x.dim()) - x.dim()
                ordinary = type(placement) is tensor.Shard  # FSDP2 also has strided shards.
                if not dim or self._is_broadcast(x.shape, dim) or not (ordinary or one_rank):
                    continue
                if dim in units:
                    unit = units[dim] * self._mesh.size(axis)
                    if not (ordinary and unit) or shape[dim] % unit:
                        continue
                    units = {**units, dim: unit}
                self._cuts[axis] = dim, placement
                break

    def _is_broadcast(self, shape: Dims, dim: int) -> bool:
        return len(shape) < -dim or (shape[dim] == 1 and self.shape[dim] != 1)

    def _placements(self, shape: Dims, where_broadcast: Any) -> list[Any]:
        placements = [self._torch.Replicate()] * self._mesh.ndim
        for axis, (dim, placement) in self._cuts.items():
            if self._is_broadcast(shape, dim):
                placement = where_broadcast
            elif type(placement) is self._torch.Shard:
                placement = self._torch.Shard(len(shape) + dim)
            placements[axis] = placement
        return placements

    def local(self, x: Any) -> Any:
        placements = self._placements(x.shape, self._torch.Replicate())
        if list(x.placements) != placements:
            x = x.redistribute(self._mesh, placements)
        return _arrived(x.to_local())

    def whole(self, local: Any, shape: Any, summed: bool = True) -> Any:
        """A broadcast tensor's gradient is still to be `summed` over the ranks."""
        placements = self._placements(
            shape, self._torch.Partial() if summed else self._torch.Replicate()
        )
        strides = dense_strides(shape, [local.stride()])
        return self._torch.DTensor.from_local(
            local, self._mesh, placements, shape=torch.Size(shape), stride=strides
        )
