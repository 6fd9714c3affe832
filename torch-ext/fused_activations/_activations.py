"""The table of activations, and the description of one call."""

from __future__ import annotations

from functools import partial
from typing import Callable, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class TorchOps(NamedTuple):
    """An activation on the torch backend."""

    value: Callable[[Tensor], Tensor]
    gradient: Callable[[Tensor, Tensor], Tensor]  # (grad, x) -> grad · act'(x)


_aten = torch.ops.aten

# The Triton backend uses the function of the same name in kernels-src/formulas.py.
ACTIVATIONS = {
    "sigmoid": TorchOps(torch.sigmoid, lambda grad, x: _aten.sigmoid_backward(grad, x.sigmoid())),
    "silu": TorchOps(F.silu, _aten.silu_backward),
    "gelu": TorchOps(F.gelu, _aten.gelu_backward),
    "gelu_tanh": TorchOps(
        partial(F.gelu, approximate="tanh"), partial(_aten.gelu_backward, approximate="tanh")
    ),
}


class Spec(NamedTuple):
    """scale · activation(gate_scale · gate) · up, where a unary call has no `up`.

    A tuple, because it is hashed on every call.
    """

    activation: str
    gate_scale: float = 1.0
    scale: float = 1.0


PLAIN = {name: Spec(name) for name in ACTIVATIONS}
