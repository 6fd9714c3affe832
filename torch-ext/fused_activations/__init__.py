"""Fused activation functions for PyTorch: Triton kernels, with a plain PyTorch fallback."""

from . import _host  # noqa: F401  (It comes first, so that too old a torch is reported as such.)

# isort: split
from . import _pickles, compat, layers, te
from ._core.gating import Gating
from ._experts.functional import gated_experts
from ._fusing.fuse import explain, fuse, unfuse
from ._fusing.hub import kernel_mapping
from ._fusing.report import Report
from ._jets.derivatives import hessian, laplacian, partials
from ._mlp.functional import gated_linear, gated_mlp, mlp
from ._pointwise.functional import (
    activate,
    derivative,
    gated,
    gated_packed,
    gelu,
    gelu_mul,
    glu,
    sigmoid,
    silu,
    silu_mul,
)
from ._pointwise.functions import (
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
from ._pointwise.modules import Activation
from ._quantized.functional import gated_fp8, gated_quantized
from ._runtime.backends import backend, use_backend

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
    "Report",
    "SiLUMul",
    "Sigmoid",
    "activate",
    "backend",
    "compat",
    "derivative",
    "explain",
    "fuse",
    "gated",
    "gated_experts",
    "gated_fp8",
    "gated_linear",
    "gated_mlp",
    "gated_packed",
    "gated_quantized",
    "gelu",
    "gelu_mul",
    "glu",
    "hessian",
    "kernel_mapping",
    "laplacian",
    "layers",
    "mlp",
    "partials",
    "sigmoid",
    "silu",
    "silu_mul",
    "te",
    "unfuse",
    "use_backend",
]

_pickles.register(__name__)
