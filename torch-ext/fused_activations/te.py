"""Transformer Engine's activation modules, with its conventions.

Each is called with one floating-point tensor x. The gated ones split its last dimension into halves
a and b, and activate a. Under autocast, all of them compute in the autocast dtype. Backward saves
x, or with `cache_quantized_input=True` a scaled FP8 copy of it.

Example:
    >>> fa.te.SwiGLU(cache_quantized_input=True)(torch.ones(3, 8)).shape
    torch.Size([3, 4])
"""

from typing import Any as _Any

from ._core import checks as _checks
from ._core.spec import Options as _Options
from ._core.spec import Spec as _Spec
from ._quantized.engine_module import EngineModule as _Module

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
    """GELU(x), in the tanh form.

    Args:
        cache_quantized_input: Whether backward saves an FP8 copy of the input, or else the input.

    Example:
        >>> fa.te.GELU()(torch.tensor([1.0]))
        tensor([0.8412])
    """

    _spec = _Spec("gelu_tanh")


class SiLU(_Module):
    """x · σ(x).

    Args:
        cache_quantized_input: Whether backward saves an FP8 copy of the input, or else the input.

    Example:
        >>> fa.te.SiLU()(torch.tensor([1.0]))
        tensor([0.7311])
    """

    _spec = _Spec("silu")


class ReLU(_Module):
    """max(x, 0).

    Args:
        cache_quantized_input: Whether backward saves an FP8 copy of the input, or else the input.

    Example:
        >>> fa.te.ReLU()(torch.tensor([1.0]))
        tensor([1.])
    """

    _spec = _Spec("relu")


class QGELU(_Module):
    """x · σ(1.702x).

    Args:
        cache_quantized_input: Whether backward saves an FP8 copy of the input, or else the input.

    Example:
        >>> fa.te.QGELU()(torch.tensor([1.0]))
        tensor([0.8458])
    """

    _spec = _Spec("quick_gelu")


class SReLU(_Module):
    """max(x, 0)².

    Args:
        cache_quantized_input: Whether backward saves an FP8 copy of the input, or else the input.

    Example:
        >>> fa.te.SReLU()(torch.tensor([1.0]))
        tensor([1.])
    """

    _spec = _Spec("squared_relu")


class GLU(_Module):
    """σ(a) · b, for the halves a and b of x. torch's `glu` activates the other half.

    Args:
        cache_quantized_input: Whether backward saves an FP8 copy of the input, or else the input.

    Example:
        >>> fa.te.GLU()(torch.tensor([1.0, 2.0]))
        tensor([1.4621])
    """

    _spec = _Spec("sigmoid", layout="gate_first")


class GEGLU(_Module):
    """GELU(a) · b in the tanh form, for the halves a and b of x.

    Args:
        cache_quantized_input: Whether backward saves an FP8 copy of the input, or else the input.

    Example:
        >>> fa.te.GEGLU()(torch.tensor([1.0, 2.0]))
        tensor([1.6824])
    """

    _spec = _Spec("gelu_tanh", layout="gate_first")


class SwiGLU(_Module):
    """SiLU(a) · b, for the halves a and b of x.

    Args:
        cache_quantized_input: Whether backward saves an FP8 copy of the input, or else the input.

    Example:
        >>> fa.te.SwiGLU()(torch.tensor([1.0, 2.0]))
        tensor([1.4621])
    """

    _spec = _Spec("silu", layout="gate_first")


class ReGLU(_Module):
    """ReLU(a) · b, for the halves a and b of x.

    Args:
        cache_quantized_input: Whether backward saves an FP8 copy of the input, or else the input.

    Example:
        >>> fa.te.ReGLU()(torch.tensor([1.0, 2.0]))
        tensor([2.])
    """

    _spec = _Spec("relu", layout="gate_first")


class QGEGLU(_Module):
    """QGELU(a) · b, for the halves a and b of x.

    Args:
        cache_quantized_input: Whether backward saves an FP8 copy of the input, or else the input.

    Example:
        >>> fa.te.QGEGLU()(torch.tensor([1.0, 2.0]))
        tensor([1.6916])
    """

    _spec = _Spec("quick_gelu", layout="gate_first")


class SReGLU(_Module):
    """SReLU(a) · b, for the halves a and b of x.

    Args:
        cache_quantized_input: Whether backward saves an FP8 copy of the input, or else the input.

    Example:
        >>> fa.te.SReGLU()(torch.tensor([1.0, 2.0]))
        tensor([2.])
    """

    _spec = _Spec("squared_relu", layout="gate_first")


class ClampedSwiGLU(_Module):
    """SiLU(clamp(a, -clamp_value, clamp_value)) · b, as in Transformer Engine's Ascend port.

    Args:
        clamp_value: A positive bound for a, the first half of x.
        cache_quantized_input: Whether backward saves an FP8 copy of the input, or else the input.

    Example:
        >>> fa.te.ClampedSwiGLU(1.0)(torch.tensor([5.0, 2.0]))
        tensor([1.4621])
    """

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

    def __getstate__(self) -> dict[str, _Any]:
        """A pickle holds the clamp's value, and leaves the private spec out."""
        state = {**super().__getstate__(), "clamp_value": self.clamp_value}
        del state["_spec"]
        return state

    def __setstate__(self, state: dict[str, _Any]) -> None:
        super().__setstate__(state)
        if "clamp_value" in state:  # A pickle in format 1 holds the spec instead.
            self.clamp_value = vars(self).pop("clamp_value")
