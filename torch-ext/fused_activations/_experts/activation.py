"""The pass between the experts' GEMMs: the bias, the gated activation and the routing weight.

Weighting a row here, and not after the down projection, means that backward needs no expert's
output. A routing weight's gradient is the dot product of the activation with its incoming gradient.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from .._core.geometry import Dims, Layout, Sized, row_major
from .._core.portable import portable
from .._core.tensors import Run, Tensors, widened
from .._pointwise import forms, on_torch
from .._pointwise.forms import Form
from .._runtime.step import Step
from .routing import row_block
from .settings import Experts


@portable
class RowSettings(NamedTuple):
    activation: Form
    biased: bool
    is_backward: bool = False
    overwrites: bool = False  # Whether backward may write over the projection and the gradient.


class ActivateRows(Step[RowSettings]):
    """Its tensors are the packed projection, the routing weights, `order`, `owners` and any bias.

    In backward the result's gradient follows, and the results are the gradients of the routing
    weights and of the projection, and then the result itself once more.
    """

    def settings_for(self, parent: Experts, *options: bool) -> RowSettings:
        return RowSettings(parent.activation, parent.biased[0], *options)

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
        from .._pointwise.on_triton import up_is_clamped
        from .._runtime.kernel_arguments import formula_for, given_options, options_used
        from .._runtime.launch import Launch

        projection, spec = tensors[0], settings.activation.spec
        if projection.dtype is torch.float64:  # The kernel takes the options as float32.
            return self.on_torch(settings, tensors)
        width, halves = projection.shape[1] // 2, spec.halves(projection.shape[1])
        arguments = dict(  # These are in the order of the kernel's parameters.
            given_options=tuple(given_options(spec)),
            OPTIONS_USED=options_used(spec),
            FORMULA=formula_for(spec.activation, (projection,)),
            UP_CLAMPED=up_is_clamped(spec.options),
            STARTS=None if spec.layout == "interleaved" else tuple([h.start for h in halves]),
            BIASED=settings.biased,
            WIDTH=width,
            BLOCK=row_block(width),
        )
        overwritten = (0, len(tensors) - 1) if settings.overwrites else ()
        like = tensors[1].dtype, 2 * width, projection.dtype

        def sized(slots: torch.Size) -> Sized:
            allocated = _layouts(settings, slots, *like)[: 1 if overwritten else None]
            return Sized(slots.numel(), [*arguments.values()], allocated)

        return Launch(activate_rows, sized, tensors, overwritten, counted=1).run


def _layouts(
    settings: RowSettings, slots: Dims, weights_dtype: torch.dtype, packed: int, dtype: torch.dtype
) -> list[Layout]:
    """`slots` is the shape of the routing weights, and `packed` the projection's width."""
    rows = slots[0] * slots[1]
    hidden = row_major((rows, packed // 2), dtype)
    if not settings.is_backward:
        return [hidden]
    return [row_major(slots, weights_dtype), row_major((rows, packed), dtype), hidden]


ACTIVATE_ROWS = ActivateRows("activate_rows")
