"""Defines what the public module `compat.liger` exports."""

from typing import Any

from torch import Tensor

from .._core import checks
from .._core.spec import SPECS, Options, Spec
from .._core.tensors import Tensors, as_rows
from .autograd import gradients
from .functions import PUBLIC, GELUMul, PublicFunction, SiLUMul, multiplier, run_forward

__all__ = [
    "LigerFusedGateUpSiLUMulFunction",
    "LigerReLUSquaredFunction",
    "geglu_backward",
    "geglu_forward",
    "liger_geglu",
    "liger_swiglu",
    "swiglu_backward",
    "swiglu_forward",
]


def liger_swiglu(a: Tensor, b: Tensor) -> Tensor:
    """silu(a) · b."""
    return SiLUMul.apply(a, b)


def liger_geglu(a: Tensor, b: Tensor) -> Tensor:
    """gelu(a) · b, with the tanh form of GELU."""
    return GELUMul.apply(a, b)


def swiglu_forward(a: Tensor, b: Tensor, gate_multiplier: float = 1.0) -> Tensors:
    """a and b as matrices, and silu(a · gate_multiplier) · b in their original shape."""
    return _with_matrices(a, b, SiLUMul.apply(a, b, gate_multiplier))


def geglu_forward(a: Tensor, b: Tensor) -> Tensors:
    """a and b as matrices, and gelu(a) · b in their original shape."""
    return _with_matrices(a, b, GELUMul.apply(a, b))


def swiglu_backward(a: Tensor, b: Tensor, dc: Tensor, gate_multiplier: float = 1.0) -> Any:
    """The gradients of a and b in the shape of dc, the gradient of the product."""
    options = Options(gate_scale=multiplier("gate_multiplier", gate_multiplier))
    return _backward(Spec("silu", options), a, b, dc)


def geglu_backward(a: Tensor, b: Tensor, dc: Tensor) -> Any:
    """The gradients of a and b in the shape of dc, the gradient of the product."""
    return _backward(SPECS["gelu_tanh"], a, b, dc)


def _with_matrices(a: Tensor, b: Tensor, product: Tensor) -> Tensors:
    if a.shape != b.shape or not a.dim():
        raise ValueError(
            f"a and b must have one shape, with a last dimension, "
            f"got {tuple(a.shape)} and {tuple(b.shape)}"
        )
    return as_rows(a), as_rows(b), product


def _backward(spec: Spec, a: Tensor, b: Tensor, dc: Tensor) -> Any:
    checks.operands(("a", "b"), (a, b))
    checks.floating("dc", dc)
    checks.device("dc", dc, a.device, "a")
    if any([x.numel() != dc.numel() or x.shape[-1:] != dc.shape[-1:] for x in (a, b)]):
        raise ValueError(
            f"a and b must have the rows of dc, whose shape is {tuple(dc.shape)}, "
            f"got {tuple(a.shape)} and {tuple(b.shape)}"
        )
    inputs = a.reshape(dc.shape), b.reshape(dc.shape)
    return gradients(PUBLIC.plan(spec, inputs), inputs, (True, True), (True,), (dc,))


class LigerFusedGateUpSiLUMulFunction(PublicFunction):
    """SiLU of the first half of y's last dimension, times the second. `in_place` has no effect."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, in_place: bool = False) -> Tensor:
        return run_forward(ctx, Spec("silu", layout="gate_first"), (y,))


class LigerReLUSquaredFunction(PublicFunction):
    """max(X, 0)²."""

    @staticmethod
    def forward(ctx: Any, X: Tensor) -> Tensor:
        return run_forward(ctx, SPECS["squared_relu"], (X,))
