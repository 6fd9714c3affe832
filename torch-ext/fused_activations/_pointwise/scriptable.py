"""The activations as TorchScript and torch.fx can read them, for the modules of ours."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.carried import Carried


def is_for_torch(x: object) -> bool:
    """Whether x is the stand-in of a tracer such as torch.fx, which must see torch's own calls."""
    return not isinstance(x, (Tensor, Carried)) and hasattr(type(x), "__torch_function__")


def plain_activation(x: Tensor, name: str, parameter: float) -> Tensor:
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
        return x * torch.sigmoid(x * parameter)
    if name == "relu":
        return torch.relu(x)
    if name == "squared_relu":
        return torch.relu(x) * torch.relu(x)
    if name == "softplus":
        return F.softplus(x, parameter, 40.0)
    if name == "situ":
        return _soft_cap(x, parameter) * torch.sigmoid(x)
    if name == "fatrelu":
        return x.masked_fill(x <= parameter, 0.0)
    if name == "leaky_relu":
        return F.leaky_relu(x, parameter)
    if name == "sin":
        return torch.sin(x)
    if name == "cos":
        return torch.cos(x)
    raise ValueError("this activation cannot be scripted: " + name)


def _soft_cap(x: Tensor, cap: float) -> Tensor:
    return torch.tanh(x / cap) * cap


def plain_gated(
    x: Tensor, name: str, parameter: float, bound: float, cap: float, block: int
) -> Tensor:
    """The gate, clamped to ±bound and activated, times up with that soft cap.

    The two alternate in runs of `block`. If that is 0, they are the halves of x.
    """
    if block > 0:
        runs = x.unflatten(-1, [-1, 2, block])
        gate, up = runs.select(-2, 0).flatten(-2), runs.select(-2, 1).flatten(-2)
    else:
        gate, up = x.chunk(2, -1)
    if bound != math.inf:
        clamped = gate.detach().clamp(-bound, bound)
        gate = torch.where(clamped == gate, gate, clamped)  # The gradient passes at a bound.
    return plain_activation(gate, name, parameter) * (up if cap == math.inf else _soft_cap(up, cap))
