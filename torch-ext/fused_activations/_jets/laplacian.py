"""`laplacian`: carries an MLP's values and their derivatives forward together, as one jet."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core import checks
from .._core.activations import ACTIVATIONS
from .._core.ownership import only_fuses
from .._core.spec import GELU_NAMES
from .._core.tensors import autocast_dtype
from .._host import modules
from .._host.dynamo import specialized
from .._pointwise.modules import Activation
from .operation import activate_jet
from .spec import JetSpec

_SUPPORTED = (
    "laplacian supports nn.Sequential, nn.Linear, nn.Sigmoid, nn.Tanh, nn.SiLU, nn.GELU, "
    "nn.Softplus with beta=1 and a threshold of 20 or more, and Activation of "
    + ", ".join(name for name, activation in ACTIVATIONS.items() if activation.smooth)
)
_NAMES = {nn.Sigmoid: "sigmoid", nn.Tanh: "tanh", nn.SiLU: "silu"}
_KNOWN: list[Any] = [nn.Sequential, nn.Linear, nn.GELU, nn.Softplus, Activation, *_NAMES]


class _Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def laplacian(
    model: nn.Module, x: Tensor, dims: int | Iterable[int] | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """An MLP's value [N, O], Jacobian [N, O, D] and Laplacian [N, O], from one forward pass.

    Each result is differentiable in the parameters and in x. For every layer, backward saves two
    matrices of (D + 2) · N rows: the input of its linear part, and the input of its activation.

    Args:
        model: An `nn.Sequential` of `nn.Linear`s and smooth activations, with O outputs.
        x: N points of D coordinates each.
        dims: The coordinates over which the Laplacian sums. The default is all of them.

    Example:
        >>> model = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))
        >>> value, jacobian, u_xx_yy = fa.laplacian(model, torch.rand(100, 3), dims=[1, 2])
        >>> jacobian.shape, u_xx_yy.shape
        (torch.Size([100, 1, 3]), torch.Size([100, 1]))
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}. {_SUPPORTED}")
    checks.floating("x", x)
    if x.dim() != 2:
        raise ValueError(f"x must have shape [points, coordinates], got {tuple(x.shape)}")
    points, coordinates = x.shape[0], specialized(x.shape[1])
    summed = _summed(dims, coordinates)
    if not modules.CAN_INSPECT:  # There might be hooks, so the model has to be called.
        seconds = torch.vmap(torch.func.hessian(model))(x).diagonal(dim1=-2, dim2=-1)
        return model(x), torch.vmap(torch.func.jacrev(model))(x), seconds[..., summed].sum(-1)
    layers = _checked_layers(model, x)

    # In a jet, the derivatives by the summed coordinates come first.
    order = summed + [d for d in range(coordinates) if d not in summed]
    identity = torch.eye(coordinates + 1, coordinates, dtype=x.dtype, device=x.device)
    slopes = _reordered(identity, [*order, coordinates])  # The row of zeros is x's Laplacian.
    jet = torch.cat([x[None], slopes[:, None].expand(-1, points, -1)]).flatten(0, 1)

    # A bias applies to the values alone, so it waits for the next activation's kernel to add it.
    bias = None
    for layer in layers:
        if isinstance(layer, _Linear):
            jet = F.linear(jet, layer.weight)
            bias = layer.bias if bias is None else F.linear(bias, layer.weight, layer.bias)
        else:
            jet, bias = activate_jet(JetSpec(layer, coordinates, len(summed)), jet, bias), None

    jet = jet.unflatten(0, (coordinates + 2, points))
    value = jet[0] if bias is None else jet[0] + bias.to(jet.dtype)
    jacobian = _reordered(jet[1:-1], [order.index(d) for d in range(coordinates)])
    return value, jacobian.permute(1, 2, 0), jet[-1]


def _summed(dims: int | Iterable[int] | None, coordinates: int) -> list[int]:
    if dims is None:
        return list(range(coordinates))
    given = [
        specialized(checks.integer("dims", d))
        for d in (dims if isinstance(dims, Iterable) else [dims])
    ]
    summed = {d % coordinates for d in given if -coordinates <= d < coordinates}
    if len(summed) != len(given):
        raise ValueError(
            f"dims must be different coordinates from {-coordinates} to {coordinates - 1}, "
            f"got {given}"
        )
    return sorted(summed)


def _reordered(x: Tensor, order: list[int]) -> Tensor:
    """x[order], but without copying `order` to the device, which would make the host wait."""
    if order == sorted(order):
        return x
    rows = x.unbind()
    return torch.stack([rows[i] for i in order])


def _checked_layers(model: nn.Module, x: Tensor) -> list[str | _Linear]:
    """The model's layers in order, with each activation given by its name."""
    layers: list[str | _Linear] = []
    width, autocast = x.shape[1], autocast_dtype(x.device)
    for path, module in _leaves("model", model):
        if not isinstance(module, nn.Linear):
            layers.append(_activation(path, module))
            continue
        weight = module.weight
        if weight.shape[1] != width:
            raise ValueError(
                f"{path} takes {weight.shape[1]} features, but gets {width} "
                f"from x of shape {tuple(x.shape)}"
            )
        if weight.device != x.device:
            raise ValueError(
                f"x and {path} must be on the same device, got {x.device} and {weight.device}"
            )
        if weight.dtype != x.dtype and not autocast:
            raise TypeError(f"x and {path} must have one dtype, got {x.dtype} and {weight.dtype}")
        layers.append(_Linear(weight, module.bias))
        width = weight.shape[0]
    return layers


def _leaves(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The layers and their paths. We never call them, so we refuse whatever would alter a call."""
    # torch 2.8 cannot compile `next` with a default.
    base = [*(known for known in _KNOWN if isinstance(module, known)), None][0]
    if base is None:
        raise TypeError(f"{path} is {type(module).__name__}. {_SUPPORTED}")
    own = modules.instance_method(module, "forward")
    if type(module).forward is not base.forward or not (own is None or only_fuses(own)):
        raise TypeError(f"{path} is {type(module).__name__} with its own forward. {_SUPPORTED}")
    if modules.has_hooks(module) or modules.has_accelerate_hook(module):
        raise ValueError(
            f"{path} is {type(module).__name__} with hooks, which would not run. {_SUPPORTED}"
        )
    if base is not nn.Sequential:
        yield path, module
        return
    for name, child in modules.children(module).items():
        yield from _leaves(f"{path}.{name}", child)


def _activation(path: str, module: nn.Module) -> str:
    if isinstance(module, Activation):
        name = module.name if ACTIVATIONS[module.name].smooth else None
    elif isinstance(module, nn.GELU):
        name = GELU_NAMES.get(module.approximate)
    elif isinstance(module, nn.Softplus):
        name = "softplus" if module.beta == 1 and module.threshold >= 20 else None
    else:
        name = next(name for known, name in _NAMES.items() if isinstance(module, known))
    if name is None:
        raise ValueError(f"{path} is {module}. {_SUPPORTED}")
    return name
