"""`gated_fp8`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.gating import Gating, gating_spec
from .._core.geometry import broadcast_shape
from .._core.spec import Spec
from .._core.tensors import Run, Tensors
from .._host.distributed import are_dtensors
from .._host.torch_state import in_forward_mode
from .._runtime.modes import Mode
from .._runtime.operation import Operation
from .._runtime.sharding import Sharding
from . import on_torch
from .formats import SCALE_BOUNDS, Scales, Scaling, output_layouts

Settings = tuple[Spec, Scaling]

_PER_ROW, _BY_TENSOR = Scaling(Scales.PER_ROW), Scaling(Scales.TENSOR)
_NO_DERIVATIVES = "gated_fp8 is for inference only, and has no derivatives"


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
    request = gating_spec(activation), _checked_scaling(group_size, scale)
    given = (scale,) if isinstance(scale, Tensor) else ()
    tensors = (gate, up, _on_mesh_of(gate, given[0])) if given else (gate, up)
    plan = GATED_FP8.plan(request, tensors)
    if torch.is_grad_enabled() and any([x.requires_grad for x in tensors]):
        raise RuntimeError(
            f"{_NO_DERIVATIVES}: call it under torch.no_grad(), or detach its inputs"
        )
    values, scales = plan.run(tensors) + given
    return values, scales


def _checked_scaling(group_size: int | None, scale: Tensor | float | None) -> Scaling:
    if group_size is not None:
        if scale is not None:
            raise ValueError("give either group_size or a static scale, got both")
        if checks.integer("group_size", group_size) < 1:
            raise ValueError(f"group_size must be 1 or more, got {group_size}")
        return Scaling(Scales.PER_GROUP, int(group_size))
    if scale is None or isinstance(scale, Tensor):
        return _PER_ROW if scale is None else _BY_TENSOR
    low, high = SCALE_BOUNDS
    if not low <= checks.real("scale", scale) <= high:
        raise ValueError(f"scale must be positive, from {low:.2g} to {high:.2g}, got {scale}")
    return Scaling(Scales.NUMBER, number=float(scale))


def _on_mesh_of(gate: Any, scale: Tensor) -> Tensor:
    """A plain scale may accompany DTensors, and then counts as replicated."""
    if are_dtensors((gate,)) and not are_dtensors((scale,)) and scale.device == gate.device:
        return type(gate).from_local(scale, gate.device_mesh)
    return scale


class GatedFP8(Operation[Settings]):
    modes = (Mode.EAGER, Mode.COMPILE, Mode.SHARDED)

    def check(self, request: Settings, tensors: Tensors) -> Settings:
        (gate, up, *given), scaling = tensors, request[1]
        checks.operands(("gate", "up"), (gate, up))
        shape = broadcast_shape((gate, up))
        for scale in given:
            checks.tensor("scale", scale)
            if scale.dtype is not torch.float32:
                raise TypeError(f"scale must be a number or a float32 tensor, got {scale.dtype}")
            if scale.numel() != 1:
                raise ValueError(f"scale must have one element, got shape {tuple(scale.shape)}")
            checks.device("scale", scale, gate.device)
        if not shape and not scaling.is_static():
            raise ValueError("gate or up must have a row to scale, got 0-d tensors")
        if scaling.group_size and shape[-1] % scaling.group_size:
            raise ValueError(
                f"group_size must divide the last size of gate · up, "
                f"got {scaling.group_size} for shape {shape}"
            )
        if in_forward_mode():
            raise RuntimeError(f"{_NO_DERIVATIVES}: call it outside forward mode")
        return request

    def expression(self, settings: Settings, tensors: Tensors) -> Tensors:
        return on_torch.gated_fp8(*settings, tensors)

    def on_triton(self, settings: Settings, tensors: Tensors) -> Run:
        from .on_triton import prepare_gated_fp8  # This imports Triton, which may not be installed.

        return prepare_gated_fp8(*settings, tensors)

    def empty_results(self, settings: Settings, tensors: Tensors) -> list[Tensor]:
        layouts = output_layouts(settings[1], broadcast_shape(tensors[:2]))
        return [layout.allocate_like(tensors[0]) for layout in layouts]

    def shard(self, run_locally: Run, settings: Settings, tensors: Tensors) -> Tensors:
        inputs, given, (_, scaling) = tensors[:2], tensors[2:], settings
        shape = broadcast_shape(inputs)
        # A rank must hold all the values that share a scale which is still to be found.
        units = {} if scaling.is_static() else {-1: scaling.group_size or shape[-1]}
        sharding = Sharding(inputs, shape, units)
        local = tuple(map(sharding.local, (*inputs, *[scale.reshape(()) for scale in given])))
        pairs = zip(run_locally(local), output_layouts(scaling, shape))
        return tuple([sharding.whole(y, layout.shape, is_partial_sum=False) for y, layout in pairs])


GATED_FP8 = GatedFP8("gated_fp8")
