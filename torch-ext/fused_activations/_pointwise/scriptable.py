"""The activations as TorchScript and torch.fx can read them, for the modules of ours."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.carried import Carried


def is_for_torch(x: object) -> bool:
    """Whether x is the stand-in of a tracer such as torch.fx, which must see torch's own calls."""
    return not isinstance(x, (Tensor, Carried)) and hasattr(type(x), "__torch_function__")


def plain_activation(x: Tensor, name: str) -> Tensor:
    """TorchScript cannot call a function from a table, so this spells the table out."""
    if name == "sigmoid":
        return torch.sigmoid(x)
    if name == "tanh":
        return torch.tanh(x)
    if name == "silu":
        return F.silu(x)
    if name == "gelu":
        return F.gelu(x)
    if name == "gelu_tanh":
        return F.gelu(x, approximate="tanh")
    if name == "quick_gelu":
        return x * torch.sigmoid(x * 1.702)
    if name == "relu":
        return torch.relu(x)
    if name == "squared_relu":
        return torch.relu(x) * torch.relu(x)
    if name == "softplus":
        return F.softplus(x, 1.0, 40.0)
    raise ValueError("this activation cannot be scripted: " + name)


def plain_gated(x: Tensor, name: str, bound: float) -> Tensor:
    """The first half of x, clamped to ±bound and activated, times the second half."""
    gate, up = x.chunk(2, -1)
    if bound != math.inf:
        clamped = gate.detach().clamp(-bound, bound)
        gate = torch.where(clamped == gate, gate, clamped)  # The gradient passes at a bound.
    return plain_activation(gate, name) * up
