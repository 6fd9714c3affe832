"""`Activation`, and what Transformer Engine's modules share."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from . import _checks
from ._autograd import evaluate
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
            kind = x.device.type
            if kind != "meta" and torch.is_autocast_enabled(kind):
                x = x.to(torch.get_autocast_dtype(kind))
        return evaluate(self._spec, ("x",), (x,), self.cache_quantized_input)

    def extra_repr(self) -> str:
        return "cache_quantized_input=True" if self.cache_quantized_input else ""
