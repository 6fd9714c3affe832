"""Defines the layers that the public module `layers` exports.

They are not defined there because torch.compile adds names to the module of a compiled forward.
"""

import inspect
from typing import Any, Callable, Union

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling, is_exporting

from .._core import checks
from .._core.gating import named_spec
from .._core.ownership import is_ours
from .._core.spec import Spec
from .._pointwise.autograd import ACTIVATE
from .._pointwise.scriptable import is_for_torch
from .attachment import disguised
from .bind.recognition import FusingOptions
from .bind.runner import Runner, choose_under_dynamo

__all__ = [
    "FastGELU",
    "FatreluAndMul",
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


Method = Callable[..., Tensor]

RUNNER = "_fused_activations_runner"  # An MLP layer keeps its runner in this attribute.


def _layer_forward(compute: Method, plain: Method) -> Any:
    """A forward that takes its one tensor by any name, since an adopter's callers use their own."""

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) + len(kwargs) != 1:
            raise TypeError(f"forward takes one tensor, got {len(args) + len(kwargs)} arguments")
        return compute(self, args[0] if args else [*kwargs.values()][0])

    return disguised(forward, plain, "forward")


def _computes(spec: Union[Spec, Callable[[nn.Module], Spec]]) -> Callable[[Method], Any]:
    """Run `spec` in place of the decorated forward, which tracers and TorchScript still get."""

    def decorate(plain: Method) -> Any:
        def compute(self: nn.Module, x: Tensor) -> Tensor:
            if _is_supported(x) or (is_ours(type(self).forward) and not is_for_torch(x)):
                return ACTIVATE.plan(spec(self) if callable(spec) else spec, (x,)).call((x,))[0]
            return (plain if is_ours(type(self).forward) else type(self).forward)(self, x)

        forward = _layer_forward(compute, plain)
        forward.plain = plain
        return forward

    return decorate


def _is_supported(x: object) -> bool:
    """torch's activations also take integer, complex, sparse and nested tensors. Ours do not."""
    if not isinstance(x, Tensor):
        return False
    return x.is_floating_point() and x.layout is torch.strided and not x.is_nested


def _fuses_adopter(default: Method) -> Any:
    """Fuse the forward of the adopting module's class, or else the decorated one."""

    def compute(self: nn.Module, x: Tensor) -> Tensor:
        function = _own_forward(self, default)
        if is_dynamo_compiling():
            return choose_under_dynamo(self, function, FusingOptions(), x)(self, x)
        if is_exporting():  # torch.export gets the module's own code, and forbids new attributes.
            return function(self, x)
        if self.__dict__.get(RUNNER) is None:
            self.__dict__[RUNNER] = Runner(FusingOptions())
        return self.__dict__[RUNNER].call(self, function, x)

    forward = _layer_forward(compute, default)
    # TorchScript must not take the default for the adopter's code, so it sees only the signature.
    forward.__signature__, forward.default = inspect.signature(forward), default
    del forward.__wrapped__
    return forward


def _own_forward(module: nn.Module, default: Method) -> Method:
    forward = type(module).forward
    return default if forward is nn.Module.forward or is_ours(forward) else forward


def adopted_forward(module: nn.Module, layer_forward: Any) -> Method:
    """The plain function that `module` computes, now that it has adopted a layer's forward."""
    if hasattr(layer_forward, "plain"):
        return layer_forward.plain
    return _own_forward(module, getattr(layer_forward, "default", type(module).forward))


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

    @_computes(Spec("silu"))
    def forward(self, input: Tensor) -> Tensor:
        return F.silu(input)


class GeLU(_Layer):
    """The exact GELU. Backward saves the input.

    Args:
        input: The floating-point tensor that `forward` takes.

    Example:
        >>> fa.layers.GeLU()(torch.tensor([1.0]))
        tensor([0.8413])
    """

    @_computes(Spec("gelu"))
    def forward(self, input: Tensor) -> Tensor:
        return F.gelu(input)


class GeluTanh(_Layer):
    """GELU in its tanh form. Backward saves the input.

    Args:
        input: The floating-point tensor that `forward` takes.

    Example:
        >>> fa.layers.GeluTanh()(torch.tensor([1.0]))
        tensor([0.8412])
    """

    @_computes(Spec("gelu_tanh"))
    def forward(self, input: Tensor) -> Tensor:
        return F.gelu(input, approximate="tanh")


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

    @_computes(Spec("quick_gelu"))
    def forward(self, input: Tensor) -> Tensor:
        return input * torch.sigmoid(input * 1.702)


class SiluAndMul(_Layer):
    """SiLU of the last dimension's first half, times its second. Backward saves the input.

    Args:
        input: The floating-point tensor that `forward` takes.

    Example:
        >>> fa.layers.SiluAndMul()(torch.tensor([1.0, 2.0]))
        tensor([1.4621])
    """

    @_computes(Spec("silu", layout="gate_first"))
    def forward(self, input: Tensor) -> Tensor:
        gate, up = input.chunk(2, -1)
        return F.silu(gate) * up


class MulAndSilu(_Layer):
    """The last dimension's first half, times SiLU of its second. Backward saves the input.

    Args:
        input: The floating-point tensor that `forward` takes.

    Example:
        >>> fa.layers.MulAndSilu()(torch.tensor([2.0, 1.0]))
        tensor([1.4621])
    """

    @_computes(Spec("silu", layout="gate_last"))
    def forward(self, input: Tensor) -> Tensor:
        up, gate = input.chunk(2, -1)
        return F.silu(gate) * up


class GeluAndMul(_Layer):
    """Exact GELU of the last dimension's first half, times its second. Backward saves the input.

    Args:
        input: The floating-point tensor that `forward` takes.

    Example:
        >>> fa.layers.GeluAndMul()(torch.tensor([1.0, 2.0]))
        tensor([1.6827])
    """

    @_computes(Spec("gelu", layout="gate_first"))
    def forward(self, input: Tensor) -> Tensor:
        gate, up = input.chunk(2, -1)
        return F.gelu(gate) * up


class GeluTanhAndMul(_Layer):
    """Tanh GELU of the last dimension's first half, times its second. Backward saves the input.

    Args:
        input: The floating-point tensor that `forward` takes.

    Example:
        >>> fa.layers.GeluTanhAndMul()(torch.tensor([1.0, 2.0]))
        tensor([1.6824])
    """

    @_computes(Spec("gelu_tanh", layout="gate_first"))
    def forward(self, input: Tensor) -> Tensor:
        gate, up = input.chunk(2, -1)
        return F.gelu(gate, approximate="tanh") * up


class _TakesThreshold(type):
    """Gives each instance a threshold. `kernelize` refuses a layer that has a constructor."""

    def __call__(cls, threshold: float = 0.0) -> Any:
        layer = super().__call__()
        layer.threshold = checks.finite("threshold", threshold)
        return layer


def _fatrelu_spec(module: nn.Module) -> Spec:
    threshold: Any = getattr(module, "threshold", None)
    if threshold is None:
        raise TypeError(f"FatreluAndMul reads `threshold`, which {type(module).__name__} lacks")
    options = named_spec("activation", "fatrelu", {"threshold": threshold}).options
    return Spec("fatrelu", options, "gate_first")


class FatreluAndMul(_Layer, metaclass=_TakesThreshold):
    """The last dimension's first half where it exceeds `threshold`, times its second.

    It reads the adopting module's `threshold`. On its own it is made as `FatreluAndMul(threshold)`.
    Backward saves the input.

    Args:
        input: The floating-point tensor that `forward` takes.

    Example:
        >>> fa.layers.FatreluAndMul(1.5)(torch.tensor([1.0, 2.0, 3.0, 4.0]))
        tensor([0., 8.])
    """

    @_computes(_fatrelu_spec)
    def forward(self: Any, input: Tensor) -> Tensor:
        gate, up = input.chunk(2, -1)
        return F.threshold(gate, self.threshold, 0.0) * up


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

    @_fuses_adopter
    def forward(self: Any, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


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

    @_fuses_adopter
    def forward(self: Any, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(self.activation_fn(gate) * up)


Silu, Gelu = SiLU, GeLU  # kernels-community/activation spells them this way.
