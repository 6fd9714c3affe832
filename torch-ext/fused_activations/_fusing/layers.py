"""Defines the layers that the public module `layers` exports.

They are not defined there because torch.compile adds names to the module of a compiled forward.
"""

from typing import Any

from torch import Tensor, nn

from .._core.ownership import is_ours
from .._core.spec import Spec
from .forward import Method, fixed_forward, run_fused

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


class _Layer(nn.Module):
    has_backward = True
    can_torch_compile = True


class SiLU(_Layer):
    """x · σ(x). Backward saves the input.

    Args:
        input: The floating-point tensor that `forward` takes.

    Example:
        >>> fa.layers.SiLU()(torch.tensor([1.0]))
        tensor([0.7311])
    """

    forward = fixed_forward(Spec("silu"))


class GeLU(_Layer):
    """The exact GELU. Backward saves the input.

    Args:
        input: The floating-point tensor that `forward` takes.

    Example:
        >>> fa.layers.GeLU()(torch.tensor([1.0]))
        tensor([0.8413])
    """

    forward = fixed_forward(Spec("gelu"))


class GeluTanh(_Layer):
    """GELU in its tanh form. Backward saves the input.

    Args:
        input: The floating-point tensor that `forward` takes.

    Example:
        >>> fa.layers.GeluTanh()(torch.tensor([1.0]))
        tensor([0.8412])
    """

    forward = fixed_forward(Spec("gelu_tanh"))


class NewGELU(GeluTanh):
    """The tanh form of GELU, under a second name that transformers uses. Backward saves the input.

    Args:
        input: The floating-point tensor that `forward` takes.

    Example:
        >>> fa.layers.NewGELU()(torch.tensor([1.0]))
        tensor([0.8412])
    """


class FastGELU(GeluTanh):
    """The tanh form of GELU, under a third name that transformers uses. Backward saves the input.

    Args:
        input: The floating-point tensor that `forward` takes.

    Example:
        >>> fa.layers.FastGELU()(torch.tensor([1.0]))
        tensor([0.8412])
    """


class QuickGELU(_Layer):
    """x · σ(1.702x). Backward saves the input.

    Args:
        input: The floating-point tensor that `forward` takes.

    Example:
        >>> fa.layers.QuickGELU()(torch.tensor([1.0]))
        tensor([0.8458])
    """

    forward = fixed_forward(Spec("quick_gelu"))


class SiluAndMul(_Layer):
    """SiLU of the last dimension's first half, times its second. Backward saves the input.

    Args:
        input: The floating-point tensor that `forward` takes.

    Example:
        >>> fa.layers.SiluAndMul()(torch.tensor([1.0, 2.0]))
        tensor([1.4621])
    """

    forward = fixed_forward(Spec("silu", layout="gate_first"))


class MulAndSilu(_Layer):
    """The last dimension's first half, times SiLU of its second. Backward saves the input.

    Args:
        input: The floating-point tensor that `forward` takes.

    Example:
        >>> fa.layers.MulAndSilu()(torch.tensor([2.0, 1.0]))
        tensor([1.4621])
    """

    forward = fixed_forward(Spec("silu", layout="gate_last"))


class GeluAndMul(_Layer):
    """Exact GELU of the last dimension's first half, times its second. Backward saves the input.

    Args:
        input: The floating-point tensor that `forward` takes.

    Example:
        >>> fa.layers.GeluAndMul()(torch.tensor([1.0, 2.0]))
        tensor([1.6827])
    """

    forward = fixed_forward(Spec("gelu", layout="gate_first"))


class GeluTanhAndMul(_Layer):
    """Tanh GELU of the last dimension's first half, times its second. Backward saves the input.

    Args:
        input: The floating-point tensor that `forward` takes.

    Example:
        >>> fa.layers.GeluTanhAndMul()(torch.tensor([1.0, 2.0]))
        tensor([1.6824])
    """

    forward = fixed_forward(Spec("gelu_tanh", layout="gate_first"))


class GatedMLP(_Layer):
    """down_proj(act_fn(gate_proj(x)) · up_proj(x)), or whatever the adopting module computes.

    Backward saves x and the two projections, but not their product.

    Args:
        x: The tensor that `forward` takes.

    Example:
        >>> mlp = fa.layers.GatedMLP()
        >>> mlp.gate_proj, mlp.up_proj = nn.Linear(4, 8), nn.Linear(4, 8)
        >>> mlp.act_fn, mlp.down_proj = nn.SiLU(), nn.Linear(8, 4)
        >>> mlp(torch.ones(3, 4)).shape
        torch.Size([3, 4])
    """

    def forward(self, x: Tensor) -> Tensor:
        return run_fused(self, _own_forward(self, _split_mlp), x)


class PackedGatedMLP(_Layer):
    """Like `GatedMLP`, with the two halves of gate_up_proj(x) as gate and up.

    Backward saves x and the packed projection, but not the product of its halves.

    Args:
        x: The tensor that `forward` takes.

    Example:
        >>> mlp = fa.layers.PackedGatedMLP()
        >>> mlp.gate_up_proj, mlp.down_proj = nn.Linear(4, 16), nn.Linear(8, 4)
        >>> mlp.activation_fn = nn.SiLU()
        >>> mlp(torch.ones(3, 4)).shape
        torch.Size([3, 4])
    """

    def forward(self, x: Tensor) -> Tensor:
        return run_fused(self, _own_forward(self, _packed_mlp), x)


def _own_forward(module: nn.Module, default: Method) -> Method:
    """The forward of the adopting module's class, or `default` if it has none of its own."""
    forward = type(module).forward
    return default if forward is nn.Module.forward or is_ours(forward) else forward


def _split_mlp(self: Any, x: Tensor) -> Tensor:
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def _packed_mlp(self: Any, x: Tensor) -> Tensor:
    gate, up = self.gate_up_proj(x).chunk(2, -1)
    return self.down_proj(self.activation_fn(gate) * up)


Silu, Gelu = SiLU, GeLU  # kernels-community/activation spells them this way.
