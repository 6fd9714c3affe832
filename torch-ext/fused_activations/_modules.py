"""`Activation`, and what Transformer Engine's modules share."""

from __future__ import annotations

from torch import Tensor, nn

from . import _checks
from ._autograd import evaluate
from ._backends import as_dtype
from ._functional import activate
from ._gating import named
from ._spec import Spec


class Activation(nn.Module):
    """`activate` as a module."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = named("name", name).activation

    def forward(self, x: Tensor) -> Tensor:
        return activate(x, self.name)

    def extra_repr(self) -> str:
        return repr(self.name)


class EngineModule(nn.Module):
    """Computes its `_spec`, in the autocast dtype if there is one."""

    _spec: Spec

    def __init__(self, *, cache_quantized_input: bool = False) -> None:
        super().__init__()
        self.cache_quantized_input = _checks.flag("cache_quantized_input", cache_quantized_input)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Tensor) and x.is_floating_point():
            x = as_dtype(x, _checks.autocast_dtype(x.device) or x.dtype)
        return evaluate(self._spec, ("x",), (x,), "fp8" if self.cache_quantized_input else "inputs")

    def extra_repr(self) -> str:
        return "cache_quantized_input=True" if self.cache_quantized_input else ""
