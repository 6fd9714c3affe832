"""The FP8 cache, with which a Function saves scaled FP8 copies of its inputs for backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.autograd import Function

from .._core.geometry import row_major
from .._core.tensors import Run, Tensors
from .._pointwise.autograd import ACTIVATE, Activate, Gradients, gradients, no_gradients
from .._runtime.operation import Operation
from .._runtime.step import Steps
from . import on_torch
from .formats import cache_layouts


class Conversion(Operation[None]):
    """From a tensor to its FP8 values and scales, or back from those if it `restores`."""

    def __init__(self, name: str, restores: bool) -> None:
        super().__init__(name)
        self.restores = restores

    def expression(self, settings: None, tensors: Tensors) -> Tensors:
        return on_torch.dequantize(tensors) if self.restores else on_torch.quantize(tensors)

    def on_triton(self, settings: None, tensors: Tensors) -> Run:
        from .on_triton import prepare_dequantize, prepare_quantize  # These import Triton.

        return prepare_dequantize(tensors) if self.restores else prepare_quantize(tensors)

    def for_compiler(self, settings: None) -> None:
        """If the compiler saw where a copy comes from, it might save the original instead."""

    def empty_results(self, settings: None, tensors: Tensors) -> list[Tensor]:
        x = tensors[0]
        if self.restores:
            return [row_major(x.shape, tensors[1].dtype).allocate_like(x)]
        return [layout.allocate_like(x) for layout in cache_layouts(x.dtype, x.device, x.shape)]


QUANTIZE, DEQUANTIZE = Conversion("quantize", False), Conversion("dequantize", True)


def compress(steps: Steps, inputs: Sequence[Tensor]) -> list[Tensor]:
    """What a Function should save: the values and the scales of each input."""
    return [part for i, x in enumerate(inputs) for part in steps[QUANTIZE, i]((x,))]


def restore(steps: Steps, saved: Sequence[Tensor]) -> Tensors:
    """Undo `compress`, in a backward."""
    if is_grad_enabled():
        raise RuntimeError(
            'create_graph=True needs the exact input, but cache_quantized_input=True or keep="fp8" '
            "kept only an FP8 copy: turn the cache off to take higher derivatives"
        )
    pairs = enumerate(zip(saved[::2], saved[1::2]))
    return tuple([steps[DEQUANTIZE, i](pair)[0] for i, pair in pairs])


class QuantizedCache(Function):
    """Like `FusedActivation`, but saves gate and up as FP8. The rows' scales stay as they are."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        inputs, ctx.plan = args[:-1], args[-1]
        wide = len(inputs) - ctx.plan.settings.row_scaled
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*compress(Steps(ctx.plan, False), inputs[:wide]), *inputs[wide:])
        return ctx.plan.run(inputs)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Gradients:
        if grad is None:
            return no_gradients(ctx)
        saved = ctx.saved_tensors
        parts = len(saved) - ctx.plan.settings.row_scaled
        inputs = restore(Steps(ctx.plan, False), saved[:parts]) + saved[parts:]
        return gradients(ctx.plan, inputs, ctx.needs_input_grad, (True,), (grad,))


_ACTIVATE_SAVING_FP8 = Activate("activate_saving_fp8", QuantizedCache)


def activate_operation(cache_quantized_input: bool) -> Activate:
    return _ACTIVATE_SAVING_FP8 if cache_quantized_input else ACTIVATE
