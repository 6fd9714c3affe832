"""Saves an activation's inputs for backward, and finds out whether backward may overwrite them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._core.tensors import Tensors, are_plain, linear_dtype
from .._host.aliases import with_own_storage
from .._host.saved_tensors import is_unshared, take_saved
from .._host.torch_state import may_be_watched
from .._pointwise.forms import Flags
from .._quantized import fp8_cache


def as_linear_saves(x: Tensor) -> Tensor:
    """What `F.linear` would save of an operand: autocast's copy, or else a view."""
    dtype = linear_dtype(x.dtype, x.device) if x.is_floating_point() else x.dtype
    return with_own_storage(x) if x.dtype is dtype else x.to(dtype)


def save(ctx: Any, inputs: Tensors, saves_fp8: bool, others: Tensors) -> None:
    """`ctx.activation` must be a plan, which gives the backend."""
    ctx.saves_fp8, ctx.other_count = saves_fp8, len(others)
    saved = fp8_cache.compress(ctx.activation, inputs) if saves_fp8 else inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*others, *saved)


def restore(ctx: Any, needed: Flags, dtype: torch.dtype) -> tuple[Tensors, Tensors, bool]:
    """The inputs, the others, and whether the `needed` inputs can hold gradients of that dtype."""
    unobserved = not (is_grad_enabled() or ctx.activation.in_graph or may_be_watched())
    saved: Tensors = tuple(take_saved(ctx)) if unobserved else ctx.saved_tensors
    others, inputs = saved[: ctx.other_count], saved[ctx.other_count :]
    if ctx.saves_fp8:
        inputs = fp8_cache.restore(ctx.activation, inputs)
    if not (unobserved and are_plain(inputs) and inputs[0].shape == inputs[-1].shape):
        return inputs, others, False
    return inputs, others, all([_is_spare(x, dtype) for x, flag in zip(inputs, needed) if flag])


def _is_spare(x: Tensor, dtype: torch.dtype) -> bool:
    """Whether nothing else can read it, and it has the layout of its gradient."""
    return x.dtype is dtype and x.is_contiguous() and is_unshared(x)
