"""Views that turn vmap's batch of calls into one call with a leading dimension."""

from __future__ import annotations

from torch import Tensor

from .._core.tensors import Tensors, as_dtype
from .forms import Form


def batch_first(tensors: Tensors, dims: tuple[int | None, ...], size: int) -> Tensors:
    """A tensor without a batch dimension is repeated, because its gradient differs by sample."""
    return tuple(
        x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0) if dim else x
        for x, dim in zip(tensors, dims)
    )


def align_ranks(tensors: Tensors) -> Tensors:
    """Insert dimensions after the batch's, so that the tensors broadcast as their samples do."""
    rank = max(x.dim() for x in tensors)
    return tuple(
        x if x.dim() == rank else x[(slice(None), *[None] * (rank - x.dim()))] for x in tensors
    )


def like_samples(form: Form, unaligned: Tensors, outputs: Tensors) -> Tensors:
    """Give the outputs the shapes and dtypes that a call on each sample would have given."""

    def restore(like: int | None, y: Tensor) -> Tensor:
        if like is None:
            return as_dtype(y, form.product_dtype(unaligned, batch_dims=1))
        return y if y.dim() == unaligned[like].dim() else y.reshape_as(unaligned[like])

    return tuple(restore(result.like, y) for result, y in zip(form.results, outputs))
