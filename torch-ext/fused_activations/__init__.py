"""Fused activation functions for PyTorch: Triton kernels, with a plain PyTorch fallback."""

from . import _support  # noqa: F401  (first, so that too old a torch is reported as such)
from ._dispatch import backend, use_backend
from ._functional import gelu_mul, sigmoid, silu, silu_mul
from ._functions import (
    FusedSiLU,
    GELUMul,
    LigerGELUMulFunction,
    LigerSiLUMulFunction,
    Sigmoid,
    SiLUMul,
)

__all__ = [
    "FusedSiLU",
    "GELUMul",
    "LigerGELUMulFunction",
    "LigerSiLUMulFunction",
    "SiLUMul",
    "Sigmoid",
    "backend",
    "gelu_mul",
    "sigmoid",
    "silu",
    "silu_mul",
    "use_backend",
]
