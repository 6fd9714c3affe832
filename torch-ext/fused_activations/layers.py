"""Stateless layers for `kernels.kernelize`, which lends their `forward` to another module."""

from typing import Any as _Any

import torch as _torch

from ._fusing import adopted as _adopted
from ._hooks import is_ours as _is_ours
from ._spec import Spec as _Spec

__all__ = [
    "FastGELU",
    "GatedMLP",
    "GeLU",
    "Gelu",
    "GeluAndMul",
    "GeluTanh",
    "GeluTanhAndMul",
    "MulAndSilu",
    "NewGELU",
    "PackedGatedMLP",
    "QuickGELU",
    "SiLU",
    "Silu",
    "SiluAndMul",
]


class _Layer(_torch.nn.Module):
    has_backward = True
    can_torch_compile = True


class SiLU(_Layer):
    """x · σ(x)."""

    forward = _adopted.fixed(_Spec("silu"))


class GeLU(_Layer):
    """The exact GELU."""

    forward = _adopted.fixed(_Spec("gelu"))


class GeluTanh(_Layer):
    """GELU in its tanh form."""

    forward = _adopted.fixed(_Spec("gelu_tanh"))


class NewGELU(GeluTanh):
    """transformers' second way to write the tanh form."""


class FastGELU(GeluTanh):
    """transformers' third way to write the tanh form."""


class QuickGELU(_Layer):
    """x · σ(1.702x)."""

    forward = _adopted.fixed(_Spec("quick_gelu"))


class SiluAndMul(_Layer):
    """SiLU of the first half of the last dimension, times the second."""

    forward = _adopted.fixed(_Spec("silu", layout="gate_first"))


class MulAndSilu(_Layer):
    """The first half times SiLU of the second."""

    forward = _adopted.fixed(_Spec("silu", layout="gate_last"))


class GeluAndMul(_Layer):
    """The exact GELU of the first half, times the second."""

    forward = _adopted.fixed(_Spec("gelu", layout="gate_first"))


class GeluTanhAndMul(_Layer):
    """The tanh GELU of the first half, times the second."""

    forward = _adopted.fixed(_Spec("gelu_tanh", layout="gate_first"))


class GatedMLP(_Layer):
    """down_proj(act_fn(gate_proj(x)) · up_proj(x)), or whatever the adopting module computes."""

    def forward(self, x: _torch.Tensor) -> _torch.Tensor:
        return _adopted.imitate(self, _original(self, _split), x)


class PackedGatedMLP(_Layer):
    """The same, with the two halves of gate_up_proj(x) as gate and up, and `activation_fn`."""

    def forward(self, x: _torch.Tensor) -> _torch.Tensor:
        return _adopted.imitate(self, _original(self, _packed), x)


def _original(module: _torch.nn.Module, default: _adopted.Method) -> _adopted.Method:
    """The adopting class's forward, if it has one."""
    forward = type(module).forward
    return default if forward is _torch.nn.Module.forward or _is_ours(forward) else forward


def _split(self: _Any, x: _torch.Tensor) -> _torch.Tensor:
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def _packed(self: _Any, x: _torch.Tensor) -> _torch.Tensor:
    gate, up = self.gate_up_proj(x).chunk(2, -1)
    return self.down_proj(self.activation_fn(gate) * up)


Silu, Gelu = SiLU, GeLU  # As kernels-community/activation spells them.
