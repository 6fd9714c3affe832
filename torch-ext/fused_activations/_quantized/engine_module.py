"""The base classes of the modules in `te`."""

from typing import TYPE_CHECKING, Optional

import torch
from torch import Tensor, nn

from .._core import checks
from .._core.activations import parameter_value
from .._core.spec import Spec
from .._core.tensors import as_dtype, autocast_dtype
from .._pointwise.scriptable import is_for_torch, plain_activation, plain_gated
from .fp8_cache import activate_operation


class EngineModule(nn.Module):
    """Computes its `_spec`, in the autocast dtype if there is one, and offers the FP8 cache."""

    if TYPE_CHECKING:  # TorchScript would try to compile the annotation.
        _spec: Spec
    __constants__ = ["_for_script"]
    __jit_unused_properties__ = ["_for_script", "_spec", "clamp_value"]
    glu_interleave_size: Optional[int] = None  # A pickle in format 1 has none of its own.

    def __init__(self, *, cache_quantized_input: bool = False) -> None:
        super().__init__()
        self.cache_quantized_input = checks.flag("cache_quantized_input", cache_quantized_input)

    @property
    def _for_script(self) -> tuple[bool, str, float, float, float, int]:
        name, options = self._spec.activation, self._spec.options
        numbers = parameter_value(name, options.parameter), options.gate_high, options.up_softcap
        return self._spec.layout is not None, name, *numbers, self.glu_interleave_size or 0

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only a bare test.)
            if not is_for_torch(x):
                return compute(self, x)
        return self._plain(x)

    def _plain(self, x: Tensor) -> Tensor:
        gated, name, parameter, bound, cap, block = self._for_script
        if gated:
            return plain_gated(x, name, parameter, bound, cap, block)
        return plain_activation(x, name, parameter)

    def extra_repr(self) -> str:
        names = "clamp_value", "beta1", "beta2", "glu_interleave_size", "cache_quantized_input"
        return ", ".join([f"{n}={getattr(self, n)}" for n in names if getattr(self, n, None)])


class GatedEngineModule(EngineModule):
    def __init__(
        self, *, cache_quantized_input: bool = False, glu_interleave_size: Optional[int] = None
    ) -> None:
        super().__init__(cache_quantized_input=cache_quantized_input)
        if glu_interleave_size is not None:
            self.glu_interleave_size = checks.at_least(
                "glu_interleave_size", glu_interleave_size, 1
            )


def compute(module: EngineModule, x: Tensor, *row_scale: Tensor) -> Tensor:
    # A strict export on torch 2.8 can read a class's own spec only through the class.
    spec, block = getattr(type(module), "_spec", None), module.glu_interleave_size
    if not isinstance(spec, Spec):
        spec = module._spec
    if block is not None:
        spec = Spec(spec.activation, spec.options, "interleaved", block=block)
    if isinstance(x, Tensor) and x.is_floating_point():
        x = as_dtype(x, autocast_dtype(x.device) or x.dtype)
    return activate_operation(module.cache_quantized_input).call(spec, (x, *row_scale))[0]
