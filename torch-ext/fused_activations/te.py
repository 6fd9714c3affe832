"""Transformer Engine's activation modules, with its conventions.

Each is called with one floating-point tensor x. The gated ones split its last dimension into halves
a and b, and activate a. Under autocast, all of them compute in the autocast dtype. Backward saves
x, or with `cache_quantized_input=True` a scaled FP8 copy of it.

Example:
    >>> fa.te.SwiGLU(cache_quantized_input=True)(torch.ones(3, 8)).shape
    torch.Size([3, 4])
"""

from typing import Any as _Any
from typing import Optional as _Optional

import torch as _torch

from ._core import checks as _checks
from ._core.spec import Options as _Options
from ._core.spec import Spec as _Spec
from ._pointwise.functional import as_column as _as_column
from ._pointwise.scriptable import is_for_torch as _is_for_torch
from ._quantized.engine_module import EngineModule as _Module
from ._quantized.engine_module import GatedEngineModule as _GatedModule
from ._quantized.engine_module import compute as _compute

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
    "ScaledSwiGLU",
    "SiLU",
    "SiTUGLU",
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


class GLU(_GatedModule):
    """σ(a) · b, for the halves a and b of x. torch's `glu` activates the other half.

    Args:
        cache_quantized_input: Whether backward saves an FP8 copy of the input, or else the input.
        glu_interleave_size: If given, a and b alternate in runs of that many.

    Example:
        >>> fa.te.GLU()(torch.tensor([1.0, 2.0]))
        tensor([1.4621])
    """

    _spec = _Spec("sigmoid", layout="gate_first")


class GEGLU(_GatedModule):
    """GELU(a) · b in the tanh form, for the halves a and b of x.

    Args:
        cache_quantized_input: Whether backward saves an FP8 copy of the input, or else the input.
        glu_interleave_size: If given, a and b alternate in runs of that many.

    Example:
        >>> fa.te.GEGLU()(torch.tensor([1.0, 2.0]))
        tensor([1.6824])
    """

    _spec = _Spec("gelu_tanh", layout="gate_first")


class SwiGLU(_GatedModule):
    """SiLU(a) · b, for the halves a and b of x.

    Args:
        cache_quantized_input: Whether backward saves an FP8 copy of the input, or else the input.
        glu_interleave_size: If given, a and b alternate in runs of that many.

    Example:
        >>> fa.te.SwiGLU()(torch.tensor([1.0, 2.0]))
        tensor([1.4621])
    """

    _spec = _Spec("silu", layout="gate_first")


class ReGLU(_GatedModule):
    """ReLU(a) · b, for the halves a and b of x.

    Args:
        cache_quantized_input: Whether backward saves an FP8 copy of the input, or else the input.
        glu_interleave_size: If given, a and b alternate in runs of that many.

    Example:
        >>> fa.te.ReGLU()(torch.tensor([1.0, 2.0]))
        tensor([2.])
    """

    _spec = _Spec("relu", layout="gate_first")


class QGEGLU(_GatedModule):
    """QGELU(a) · b, for the halves a and b of x.

    Args:
        cache_quantized_input: Whether backward saves an FP8 copy of the input, or else the input.
        glu_interleave_size: If given, a and b alternate in runs of that many.

    Example:
        >>> fa.te.QGEGLU()(torch.tensor([1.0, 2.0]))
        tensor([1.6916])
    """

    _spec = _Spec("quick_gelu", layout="gate_first")


class SReGLU(_GatedModule):
    """SReLU(a) · b, for the halves a and b of x.

    Args:
        cache_quantized_input: Whether backward saves an FP8 copy of the input, or else the input.
        glu_interleave_size: If given, a and b alternate in runs of that many.

    Example:
        >>> fa.te.SReGLU()(torch.tensor([1.0, 2.0]))
        tensor([2.])
    """

    _spec = _Spec("squared_relu", layout="gate_first")


class ClampedSwiGLU(_GatedModule):
    """SiLU(clamp(a, -clamp_value, clamp_value)) · b, as in Transformer Engine's Ascend port.

    Args:
        clamp_value: A positive bound for a, the first half of x.
        cache_quantized_input: Whether backward saves an FP8 copy of the input, or else the input.
        glu_interleave_size: If given, a and b alternate in runs of that many.

    Example:
        >>> fa.te.ClampedSwiGLU(1.0)(torch.tensor([5.0, 2.0]))
        tensor([1.4621])
    """

    def __init__(
        self,
        clamp_value: float = 30.0,
        *,
        cache_quantized_input: bool = False,
        glu_interleave_size: _Optional[int] = None,
    ) -> None:
        super().__init__(
            cache_quantized_input=cache_quantized_input, glu_interleave_size=glu_interleave_size
        )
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

    def __getstate__(self) -> dict[str, _Any]:
        """A pickle holds the clamp's value, and leaves the private spec out."""
        state = {**super().__getstate__(), "clamp_value": self.clamp_value}
        del state["_spec"]
        return state

    def __setstate__(self, state: dict[str, _Any]) -> None:
        super().__setstate__(state)
        if "clamp_value" in state:  # A pickle in format 1 holds the spec instead.
            self.clamp_value = vars(self).pop("clamp_value")


class SiTUGLU(_GatedModule):
    """β₁·tanh(a / β₁)·σ(a) · β₂·tanh(b / β₂), for the halves a and b of x.

    Args:
        beta1: The positive soft cap of a.
        beta2: That of b.
        cache_quantized_input: Whether backward saves an FP8 copy of the input, or else the input.
        glu_interleave_size: If given, a and b alternate in runs of that many.

    Example:
        >>> fa.te.SiTUGLU()(torch.tensor([1.0, 2.0]))
        tensor([1.4294])
    """

    def __init__(
        self,
        beta1: float = 4.0,
        beta2: float = 25.0,
        *,
        cache_quantized_input: bool = False,
        glu_interleave_size: _Optional[int] = None,
    ) -> None:
        super().__init__(
            cache_quantized_input=cache_quantized_input, glu_interleave_size=glu_interleave_size
        )
        self.beta1, self.beta2 = _checks.divisor("beta1", beta1), _checks.divisor("beta2", beta2)

    @property
    def _spec(self) -> _Spec:  # type: ignore[override]
        return _Spec("situ", _Options(parameter=self.beta1, up_softcap=self.beta2), "gate_first")


class ScaledSwiGLU(_GatedModule):
    """SiLU(a) · b, with each row times its entry in `scales`. It is called with (x, scales).

    Args:
        glu_interleave_size: If given, a and b alternate in runs of that many.
        cache_quantized_input: Whether backward saves an FP8 copy of x, or else x.

    Example:
        >>> fa.te.ScaledSwiGLU()(torch.tensor([[1.0, 2.0]]), torch.tensor([10.0]))
        tensor([[14.6212]])
    """

    _spec = _Spec("silu", layout="gate_first")

    def __init__(
        self, glu_interleave_size: _Optional[int] = None, *, cache_quantized_input: bool = False
    ) -> None:
        super().__init__(
            cache_quantized_input=cache_quantized_input, glu_interleave_size=glu_interleave_size
        )

    def forward(self, x: _torch.Tensor, scales: _torch.Tensor) -> _torch.Tensor:  # type: ignore[override]
        if not _torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only a bare test.)
            if not _is_for_torch(x):
                return _compute(self, x, *_as_column(scales))
        return (self._plain(x) * scales.unsqueeze(-1)).to(x.dtype)
