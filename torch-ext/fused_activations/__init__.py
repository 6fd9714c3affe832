"""Fused activation functions for PyTorch: Triton kernels, with a plain PyTorch fallback."""

from . import _support, layers, te  # noqa: F401  (_support first, to report too old a torch as such)
from ._dispatch import backend, use_backend
from ._functional import (
    activate,
    derivative,
    gated,
    gated_fp8,
    gated_linear,
    gated_packed,
    gelu,
    gelu_mul,
    glu,
    sigmoid,
    silu,
    silu_mul,
)
from ._functions import (
    FusedSiLU,
    FusedSiLU_deriv_1,
    FusedSiLU_deriv_2,
    FusedSiLU_deriv_3,
    GELUMul,
    LigerGELUMulFunction,
    LigerSiLUMulFunction,
    Sigmoid,
    SiLUMul,
)
from ._fusing.fuse import fuse
from ._fusing.hub import kernel_mapping
from ._gating import Gating
from ._laplacian import laplacian
from ._modules import Activation

__all__ = [
    "Activation",
    "FusedSiLU",
    "FusedSiLU_deriv_1",
    "FusedSiLU_deriv_2",
    "FusedSiLU_deriv_3",
    "GELUMul",
    "Gating",
    "LigerGELUMulFunction",
    "LigerSiLUMulFunction",
    "SiLUMul",
    "Sigmoid",
    "activate",
    "backend",
    "derivative",
    "fuse",
    "gated",
    "gated_fp8",
    "gated_linear",
    "gated_packed",
    "gelu",
    "gelu_mul",
    "glu",
    "kernel_mapping",
    "laplacian",
    "layers",
    "sigmoid",
    "silu",
    "silu_mul",
    "te",
    "use_backend",
]
