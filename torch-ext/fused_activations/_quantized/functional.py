"""`gated_fp8` and `gated_quantized`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.gating import Gating, gating_spec
from .._core.spec import Spec
from .._host.distributed import are_dtensors
from .formats import FORMATS, SCALE_BOUNDS, Format
from .operation import GATED_FP8, GATED_QUANTIZED, GatedQuantized

_PER_ROW, _BY_TENSOR = Format(), Format(scales="given")


def gated_fp8(
    gate: Tensor,
    up: Tensor,
    activation: str | Gating = "silu",
    *,
    group_size: int | None = None,
    scale: Tensor | float | None = None,
) -> tuple[Tensor, Tensor]:
    """`gated` as float8_e4m3fn values and float32 scales, whose product is the result.

    By default each row has a scale. This is for inference: it saves nothing for backward, and
    raises RuntimeError if an input needs a gradient.

    Args:
        gate: The floating-point tensor to activate.
        up: The other factor, as for `gated`.
        activation: A name or a `Gating`, as for `gated`.
        group_size: Give each group of this many columns a scale. It must divide the width.
        scale: Use this one scale: a positive number, or a float32 tensor of one element.

    Example:
        >>> values, scales = fa.gated_fp8(torch.ones(2, 256), torch.ones(2, 256), group_size=128)
        >>> values.dtype, scales.shape
        (torch.float8_e4m3fn, torch.Size([2, 2]))
    """
    spec, format = gating_spec(activation), _fp8_format(group_size, scale)
    if isinstance(scale, Tensor):
        return _run(GATED_FP8, spec, format, gate, up, scale)[0], scale
    return _run(GATED_FP8, spec, format, gate, up, None)


def gated_quantized(
    gate: Tensor,
    up: Tensor,
    format: str,
    activation: str | Gating = "silu",
    *,
    tensor_scale: Tensor | float | None = None,
    swizzle: bool = False,
) -> tuple[Tensor, Tensor]:
    """`gated` in a block-scaled format, as its elements and the scale of each block of columns.

    Two FP4 elements share a uint8, with the even column in the low half. This is for inference: it
    saves nothing for backward, and raises RuntimeError if an input needs a gradient.

    Args:
        gate: The floating-point tensor to activate.
        up: The other factor, as for `gated`.
        format: "mxfp8" or "mxfp4", in blocks of 32; "nvfp4", in blocks of 16; "fp8_ue8m0", in
            blocks of 128; or "fp8_fnuz", by rows. The block must divide the width.
        activation: A name or a `Gating`, as for `gated`.
        tensor_scale: For "nvfp4", a further scale of the whole tensor: a positive number, or a
            float32 tensor of one element.
        swizzle: For the first three formats, give the scales flat and padded with zeros, in the
            128×4 tiles that Blackwell's matrix products read.

    Example:
        >>> values, scales = fa.gated_quantized(torch.ones(2, 64), torch.ones(2, 64), "mxfp4")
        >>> values.shape, scales.shape, scales.dtype
        (torch.Size([2, 32]), torch.Size([2, 2]), torch.float8_e8m0fnu)
    """
    spec, name = gating_spec(activation), checks.choice("format", format, FORMATS)
    element, scales, group_size, order, number = FORMATS[name]
    if checks.flag("swizzle", swizzle):
        if scales not in ("e8m0", "e4m3"):
            raise ValueError(f"swizzle is for 'mxfp8', 'mxfp4' and 'nvfp4', got format {name!r}")
        order = "swizzled"
    if tensor_scale is not None and scales != "e4m3":
        raise ValueError(f"tensor_scale is for 'nvfp4', got format {name!r}")
    if tensor_scale is not None and not isinstance(tensor_scale, Tensor):
        number, tensor_scale = _checked_scale("tensor_scale", tensor_scale), None
    chosen = Format(element, scales, group_size, order, number)
    return _run(GATED_QUANTIZED, spec, chosen, gate, up, tensor_scale)


def _run(
    operation: GatedQuantized, spec: Spec, format: Format, gate: Any, up: Tensor, scale: Any
) -> Any:
    tensors = (gate, up) if scale is None else (gate, up, _on_mesh_of(gate, scale))
    plan = operation.plan((spec, format), tensors)
    if torch.is_grad_enabled() and any([x.requires_grad for x in tensors]):
        raise operation.no_derivatives("call it under torch.no_grad(), or detach its inputs")
    return plan.run(tensors)


def _fp8_format(group_size: int | None, scale: Tensor | float | None) -> Format:
    if group_size is not None:
        if scale is not None:
            raise ValueError("give either group_size or a static scale, got both")
        return Format(group_size=checks.at_least("group_size", group_size, 1), order="by columns")
    if scale is None or isinstance(scale, Tensor):
        return _PER_ROW if scale is None else _BY_TENSOR
    return Format(scales="given", number=_checked_scale("scale", scale))


def _checked_scale(name: str, scale: float) -> float:
    low, high = SCALE_BOUNDS
    if not low <= checks.real(name, scale) <= high:
        raise ValueError(f"{name} must be positive, from {low:.2g} to {high:.2g}, got {scale}")
    return float(scale)


def _on_mesh_of(gate: Any, scale: Tensor) -> Tensor:
    """A plain scale may accompany DTensors, and then counts as replicated."""
    if are_dtensors((gate,)) and not are_dtensors((scale,)) and scale.device == gate.device:
        return type(gate).from_local(scale, gate.device_mesh)
    return scale
