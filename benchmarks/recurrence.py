"""What `laplacian` does, as a PyTorch user would write it for one network."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

# A jet is [values, a slope for each coordinate, Laplacians], stacked in its first dimension.


def layer(jet: Tensor, linear: nn.Linear, activation: str) -> Tensor:
    jet = jet @ linear.weight.T
    z, slopes = jet[0] + linear.bias, jet[1:-1]
    if activation == "tanh":
        value = z.tanh()
        first = 1 - value * value
        second = -2 * value * first
    else:
        s = z.sigmoid()
        value, first = z * s, s + z * s * (1 - s)
        second = s * (1 - s) * (2 + z * (1 - 2 * s))
    total = first * jet[-1] + second * slopes.square().sum(0)
    return torch.cat([value[None], first * slopes, total[None]])


def product(a: Tensor, b: Tensor) -> Tensor:
    total = a[0] * b[-1] + a[-1] * b[0] + 2 * (a[1:-1] * b[1:-1]).sum(0)
    return torch.cat([a[:1] * b[:1], a[0] * b[1:-1] + a[1:-1] * b[0], total[None]])


def by_hand(model: Any, x: Tensor, activation: str) -> Tensor:
    """The Laplacian of a plain or a modified MLP."""
    slopes = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)[:, None].expand(-1, len(x), -1)
    jet = torch.cat([x[None], slopes, torch.zeros_like(x)[None]])
    is_modified = hasattr(model, "u")
    if is_modified:
        u, v = layer(jet, model.u, activation), layer(jet, model.v, activation)
    for linear in model.hidden:
        jet = layer(jet, linear, activation)
        if is_modified:
            jet = u + product(jet, v - u)
    return jet[-1] @ model.last.weight.T
