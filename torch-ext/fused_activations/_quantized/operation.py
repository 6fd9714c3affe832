"""The operation behind `gated_fp8` and `gated_quantized`."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core import checks
from .._core.geometry import Layout, broadcast_shape
from .._core.spec import Spec
from .._core.tensors import Run, Tensors
from .._host.torch_state import in_forward_mode
from .._runtime.modes import Mode
from .._runtime.operation import Operation
from .._runtime.sharding import Sharding
from . import on_torch
from .formats import Format, output_layouts

Settings = tuple[Spec, Format]


class GatedQuantized(Operation[Settings]):
    """Its tensors are gate, up and any scale of the caller's.

    Args:
        name: That of the public function.
        scale: What its error messages call the caller's scale.
        group: What they call the size of a group.
    """

    modes = (Mode.EAGER, Mode.COMPILE, Mode.SHARDED)

    def __init__(self, name: str, scale: str, group: str) -> None:
        super().__init__(name)
        self._scale, self._group = scale, group

    def no_derivatives(self, advice: str) -> RuntimeError:
        return RuntimeError(f"{self.name} is for inference only, and has no derivatives: {advice}")

    def check(self, request: Settings, tensors: Tensors) -> Settings:
        (gate, up, *given), format, name = tensors, request[1], self._scale
        checks.operands(("gate", "up"), (gate, up))
        shape = broadcast_shape((gate, up))
        for scale in given:
            checks.tensor(name, scale)
            if scale.dtype is not torch.float32:
                raise TypeError(f"{name} must be a number or a float32 tensor, got {scale.dtype}")
            if scale.numel() != 1:
                raise ValueError(f"{name} must have one element, got shape {tuple(scale.shape)}")
            checks.device(name, scale, gate.device)
        if not shape and format.scales != "given":
            raise ValueError("gate or up must have a row to scale, got 0-d tensors")
        if format.group_size and shape[-1] % format.group_size:
            raise ValueError(
                f"{self._group} must divide the last size of gate · up, "
                f"got {format.group_size} for shape {shape}"
            )
        if in_forward_mode():
            raise self.no_derivatives("call it outside forward mode")
        return request

    def expression(self, settings: Settings, tensors: Tensors) -> Tensors:
        return on_torch.gated_quantized(*settings, tensors)

    def on_triton(self, settings: Settings, tensors: Tensors) -> Run:
        from .on_triton import prepare_gated  # This imports Triton, which may not be installed.

        return prepare_gated(*settings, tensors)

    def empty_results(self, settings: Settings, tensors: Tensors) -> list[Tensor]:
        return [layout.allocate_like(tensors[0]) for layout in _layouts(settings, tensors)]

    def shard(self, run_locally: Run, settings: Settings, tensors: Tensors) -> Tensors:
        inputs, given, (_, format) = tensors[:2], tensors[2:], settings
        shape = broadcast_shape(inputs)
        # A rank must hold all the values that share a scale which is still to be found.
        units = {} if format.scales == "given" else {-1: format.group_size or shape[-1]}
        if format.order == "swizzled":  # Flat scales have no dimension that could be cut.
            units = dict.fromkeys(range(-len(shape), 0), 0)
        sharding = Sharding(inputs, shape, units)
        local = tuple(map(sharding.local, (*inputs, *[scale.reshape(()) for scale in given])))
        pairs = zip(run_locally(local), _layouts(settings, tensors))
        return tuple([sharding.whole(y, layout.shape, is_partial_sum=False) for y, layout in pairs])


def _layouts(settings: Settings, tensors: Tensors) -> list[Layout]:
    return output_layouts(settings[1], broadcast_shape(tensors[:2]), len(tensors) > 2)


GATED_FP8 = GatedQuantized("gated_fp8", "scale", "group_size")
GATED_QUANTIZED = GatedQuantized("gated_quantized", "tensor_scale", "the format's block")
