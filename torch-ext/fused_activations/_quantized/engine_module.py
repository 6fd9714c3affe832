"""The base class of the modules in `te`."""

from torch import Tensor, nn

from .._core import checks
from .._core.spec import Spec
from .._core.tensors import as_dtype, autocast_dtype
from .fp8_cache import activate_operation


class EngineModule(nn.Module):
    """Computes its `_spec`, in the autocast dtype if there is one, and offers the FP8 cache."""

    _spec: Spec

    def __init__(self, *, cache_quantized_input: bool = False) -> None:
        super().__init__()
        self.cache_quantized_input = checks.flag("cache_quantized_input", cache_quantized_input)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Tensor) and x.is_floating_point():
            x = as_dtype(x, autocast_dtype(x.device) or x.dtype)
        return activate_operation(self.cache_quantized_input).call(self._spec, (x,))[0]

    def extra_repr(self) -> str:
        return "cache_quantized_input=True" if self.cache_quantized_input else ""
