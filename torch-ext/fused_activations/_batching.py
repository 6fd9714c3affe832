"""Views that turn a batch of calls into one call with a leading dimension, for vmap."""

from __future__ import annotations

from torch import Tensor

from ._backends import Gradients, Inputs, as_dtype, product_dtype
from ._forms import Form


def batch_first(tensors: Inputs, dims: tuple[int | None, ...], size: int) -> Inputs:
    """A tensor without a batch dimension is repeated, because its gradient differs by sample."""
    return tuple(
        x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0) if dim else x
        for x, dim in zip(tensors, dims)
    )


def aligned(tensors: Inputs) -> Inputs:
    """At one rank, so that they broadcast as their samples do."""
    rank = max(x.dim() for x in tensors)
    return tuple(
        x if x.dim() == rank else x[(slice(None), *[None] * (rank - x.dim()))] for x in tensors
    )


def restored(form: Form, tensors: Inputs, outputs: Inputs) -> Gradients:
    """With the shapes and dtypes of the samples' results. `tensors` are not yet aligned."""

    def restore(like: int | None, output: Tensor) -> Tensor:
        if like is None:
            return as_dtype(output, product_dtype(form, tensors, batch_dims=1))
        return output if output.dim() == tensors[like].dim() else output.reshape_as(tensors[like])

    return tuple(r and restore(r.like, output) for r, output in zip(form.results, outputs))
