"""The base class of the modules in `te`."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from .._core import checks
from .._core.spec import Spec
from .._core.tensors import as_dtype, autocast_dtype
from .._pointwise.scriptable import is_for_torch, plain_activation, plain_gated
from .fp8_cache import activate_operation


class EngineModule(nn.Module):
    """Computes its `_spec`, in the autocast dtype if there is one, and offers the FP8 cache."""

    if TYPE_CHECKING:  # TorchScript would try to compile the annotation.
        _spec: Spec
    __constants__ = ["_for_script"]
    __jit_unused_properties__ = ["_for_script", "clamp_value"]

    def __init__(self, *, cache_quantized_input: bool = False) -> None:
        super().__init__()
        self.cache_quantized_input = checks.flag("cache_quantized_input", cache_quantized_input)

    @property
    def _for_script(self) -> tuple[str, bool, float]:
        return self._spec.activation, self._spec.layout is not None, self._spec.options.gate_high

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only a bare test.)
            if not is_for_torch(x):
                if isinstance(x, Tensor) and x.is_floating_point():
                    x = as_dtype(x, autocast_dtype(x.device) or x.dtype)
                return activate_operation(self.cache_quantized_input).call(self._spec, (x,))[0]
        name, gated, bound = self._for_script
        return plain_gated(x, name, bound) if gated else plain_activation(x, name)

    def extra_repr(self) -> str:
        return "cache_quantized_input=True" if self.cache_quantized_input else ""
