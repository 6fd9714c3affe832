"""The functions of `compat.hub_activation`, which store a value in a tensor of the caller's."""

from __future__ import annotations

from functools import partial

from torch import Tensor
from torch.autograd.graph import increment_version

from .._core import checks
from .._core.gating import named_spec
from .._core.spec import SPECS, Spec
from .._core.tensors import Run, Tensors, is_lazy
from .._host.torch_state import may_be_watched
from .._runtime.modes import Mode
from .._runtime.operation import Operation, Plan
from . import forms
from .autograd import ACTIVATE
from .forms import Form

__all__ = [
    "fatrelu_and_mul",
    "gelu",
    "gelu_and_mul",
    "gelu_fast",
    "gelu_new",
    "gelu_quick",
    "gelu_tanh",
    "gelu_tanh_and_mul",
    "mul_and_silu",
    "silu",
    "silu_and_mul",
]


class Fill(Operation[Form]):
    """Its tensors are x and `out`. Where the kernel cannot store in `out`, a result is copied."""

    modes = (Mode.EAGER,)
    is_composite = True

    def check(self, spec: Spec, tensors: Tensors) -> Form:
        (x, out), form = tensors, ACTIVATE.check(spec, tensors[:1])
        checks.tensor("out", out)
        checks.device("out", out, x.device, "x")
        if out.dtype is not x.dtype:
            raise TypeError(f"out must have x's dtype, {x.dtype}, got {out.dtype}")
        if tuple(out.shape) != (shape := forms.value_shape(form, (x,))):
            raise ValueError(f"out must have the result's shape, {shape}, got {tuple(out.shape)}")
        return form

    def expression(self, form: Form, tensors: Tensors) -> Tensors:
        return (tensors[1].copy_(ACTIVATE.call(form.spec, tensors[:1])[0]),)

    def prepare(self, plan: Plan[Form], tensors: Tensors) -> Run:
        if any(map(is_lazy, tensors)) or not tensors[1].is_contiguous():
            return partial(self.expression, plan.settings)
        return super().prepare(plan, tensors)

    def on_triton(self, form: Form, tensors: Tensors) -> Run:
        from .on_triton import prepare_filling  # This imports Triton, which may not be installed.

        launch, sizes = prepare_filling(form, tensors), [_span(x) for x in tensors]

        def run(tensors: Tensors) -> Tensors:
            x, out = tensors
            may_overlap = -sizes[1] < out.data_ptr() - x.data_ptr() < sizes[0]
            if may_overlap or may_be_watched():  # A dispatch mode may need to see the write.
                return self.expression(form, tensors)
            increment_version(out)  # Autograd may have saved what it held before.
            return launch(tensors)

        return run


def _span(x: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    return (1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride()))) * x.itemsize


_FILL = Fill("fill")


def silu_and_mul(out: Tensor, x: Tensor) -> Tensor:
    """SiLU of the last dimension's first half, times its second."""
    return _FILL.call(Spec("silu", layout="gate_first"), (x, out))[0]


def mul_and_silu(out: Tensor, x: Tensor) -> Tensor:
    """The last dimension's first half, times SiLU of its second."""
    return _FILL.call(Spec("silu", layout="gate_last"), (x, out))[0]


def gelu_and_mul(out: Tensor, x: Tensor) -> Tensor:
    """The exact GELU of the last dimension's first half, times its second."""
    return _FILL.call(Spec("gelu", layout="gate_first"), (x, out))[0]


def gelu_tanh_and_mul(out: Tensor, x: Tensor) -> Tensor:
    """The tanh GELU of the last dimension's first half, times its second."""
    return _FILL.call(Spec("gelu_tanh", layout="gate_first"), (x, out))[0]


def silu(out: Tensor, x: Tensor) -> Tensor:
    """x · σ(x)."""
    return _FILL.call(SPECS["silu"], (x, out))[0]


def gelu(out: Tensor, x: Tensor) -> Tensor:
    """The exact GELU."""
    return _FILL.call(SPECS["gelu"], (x, out))[0]


def gelu_tanh(out: Tensor, x: Tensor) -> Tensor:
    """GELU in its tanh form."""
    return _FILL.call(SPECS["gelu_tanh"], (x, out))[0]


def gelu_quick(out: Tensor, x: Tensor) -> Tensor:
    """x · σ(1.702x)."""
    return _FILL.call(SPECS["quick_gelu"], (x, out))[0]


def fatrelu_and_mul(out: Tensor, x: Tensor, threshold: float = 0.0) -> Tensor:
    """The last dimension's first half where it exceeds the threshold, times its second."""
    options = named_spec("activation", "fatrelu", {"threshold": threshold}).options
    return _FILL.call(Spec("fatrelu", options, "gate_first"), (x, out))[0]


gelu_fast = gelu_new = gelu_tanh
