"""Transformer Engine's activation modules, with its conventions.

The gated ones split the last dimension into halves a and b, and activate a. Under autocast all
compute in the autocast dtype. With `cache_quantized_input=True`, backward works from a scaled FP8
copy of the input.
"""

from . import _checks
from ._modules import EngineModule as _Module
from ._spec import Options as _Options
from ._spec import Spec as _Spec

__all__ = [
    "ClampedSwiGLU",
    "GEGLU",
    "GELU",
    "GLU",
    "QGEGLU",
    "QGELU",
    "ReGLU",
    "ReLU",
    "SReGLU",
    "SReLU",
    "SiLU",
    "SwiGLU",
]


class GELU(_Module):
    """GELU in its tanh form."""

    _spec = _Spec("gelu_tanh")


class SiLU(_Module):
    """x · σ(x)."""

    _spec = _Spec("silu")


class ReLU(_Module):
    """max(x, 0)."""

    _spec = _Spec("relu")


class QGELU(_Module):
    """x · σ(1.702x)."""

    _spec = _Spec("quick_gelu")


class SReLU(_Module):
    """max(x, 0)²."""

    _spec = _Spec("squared_relu")


class GLU(_Module):
    """σ(a) · b. torch's `glu` activates the other half."""

    _spec = _Spec("sigmoid", layout="gate_first")


class GEGLU(_Module):
    """GELU(a) · b, in the tanh form."""

    _spec = _Spec("gelu_tanh", layout="gate_first")


class SwiGLU(_Module):
    """SiLU(a) · b."""

    _spec = _Spec("silu", layout="gate_first")


class ReGLU(_Module):
    """ReLU(a) · b."""

    _spec = _Spec("relu", layout="gate_first")


class QGEGLU(_Module):
    """QGELU(a) · b."""

    _spec = _Spec("quick_gelu", layout="gate_first")


class SReGLU(_Module):
    """SReLU(a) · b."""

    _spec = _Spec("squared_relu", layout="gate_first")


class ClampedSwiGLU(_Module):
    """SiLU(clamp(a, -clamp_value, clamp_value)) · b, as in Transformer Engine's Ascend port."""

    def __init__(self, clamp_value: float = 30.0, *, cache_quantized_input: bool = False) -> None:
        super().__init__(cache_quantized_input=cache_quantized_input)
        self.clamp_value = clamp_value

    @property
    def clamp_value(self) -> float:
        return self._spec.options.gate_high

    @clamp_value.setter
    def clamp_value(self, value: float) -> None:
        bound = _checks.real("clamp_value", value)
        if not bound > 0:
            raise ValueError(f"clamp_value must be positive, got {value}")
        self._spec = _Spec("silu", _Options(gate_low=-bound, gate_high=bound), "gate_first")

    def extra_repr(self) -> str:
        return f"clamp_value={self.clamp_value}, {super().extra_repr()}".removesuffix(", ")
