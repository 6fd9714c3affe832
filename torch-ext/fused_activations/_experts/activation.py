"""The pass between the experts' GEMMs: the bias, the activation and the routing weight.

It runs wherever that work is not the epilogue of a GEMM.

Weighting a row here, and not after the down projection, means that backward needs no expert's
output. A routing weight's gradient is the dot product of the activation with its incoming gradient.
"""

from __future__ import annotations

from typing import Any

import torch

from .._core.geometry import Dims, Layout, Sized, row_major
from .._core.tensors import Run, Tensors, widened
from .._pointwise import forms, on_torch
from .._runtime.step import Step
from .routing import row_block
from .settings import RowSettings


class ActivateRows(Step[RowSettings]):
    """Its tensors are the projection, the routing weights, `order`, `owners` and any bias.

    In backward the result's gradient follows, and the results are the gradients of the routing
    weights and of the projection, and then the result itself once more.
    """

    def settings_for(self, parent: Any, *options: Any) -> RowSettings:
        return options[0]

    def expression(self, settings: RowSettings, tensors: Tensors) -> Tensors:
        (projection, weights, order, owners), form = tensors[:4], settings.activation
        exists, dtype = (owners >= 0).unsqueeze(1), projection.dtype
        if settings.biased:
            projection = projection + tensors[4].index_select(0, owners.clamp(min=0))
        projection = torch.where(exists, projection, 0)
        weight = widened(torch.where(exists, weights.flatten().index_select(0, order)[:, None], 0))
        (value,) = on_torch.expression(form, (projection,))
        weighted = (value * weight).to(dtype)
        if not settings.is_backward:
            return (weighted,)
        grad = widened(torch.where(exists, tensors[-1], 0))
        reverse = forms.reverse(form, (True,), (True,))
        (projection_grad,) = on_torch.expression(reverse, (projection, (grad * weight).to(dtype)))
        by_row = (value * grad).sum(1).to(weights.dtype)
        weights_grad = torch.zeros_like(by_row).scatter(0, order.long(), by_row)
        return weights_grad.view(weights.shape), projection_grad, weighted

    def layouts(self, settings: RowSettings, tensors: Tensors) -> list[Layout]:
        projection, weights = tensors[:2]
        return _layouts(
            settings, weights.shape, weights.dtype, projection.shape[1], projection.dtype
        )

    def on_triton(self, settings: RowSettings, tensors: Tensors) -> Run:
        from .._kernels.routing import activate_rows
        from .._runtime.launch import Launch
        from .launches import activation_arguments

        projection, packed = tensors[0], tensors[0].shape[1]
        if projection.dtype is torch.float64:  # The kernel takes the options as float32.
            return self.on_torch(settings, tensors)
        width = packed // 2 if settings.activation.gated else packed
        arguments = [*activation_arguments(settings, projection), settings.biased]
        arguments += [width, row_block(width)]
        overwritten = (0, len(tensors) - 1) if settings.overwrites else ()
        like = tensors[1].dtype, packed, projection.dtype

        def sized(slots: torch.Size) -> Sized:
            allocated = _layouts(settings, slots, *like)[: 1 if overwritten else None]
            return Sized(slots.numel(), arguments, allocated)

        return Launch(activate_rows, sized, tensors, overwritten, counted=1).run


def _layouts(
    settings: RowSettings, slots: Dims, weights_dtype: torch.dtype, packed: int, dtype: torch.dtype
) -> list[Layout]:
    """`slots` is the shape of the routing weights, and `packed` the projection's width."""
    rows = slots[0] * slots[1]
    hidden = row_major((rows, packed // 2 if settings.activation.gated else packed), dtype)
    if not settings.is_backward:
        return [hidden]
    return [row_major(slots, weights_dtype), row_major((rows, packed), dtype), hidden]


ACTIVATE_ROWS = ActivateRows("activate_rows")
