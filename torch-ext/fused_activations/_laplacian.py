"""`laplacian`: carries an MLP's values and their derivatives forward together, as one jet."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import _checks
from ._activations import ACTIVATIONS
from ._constants import specialized
from ._fusing.adopted import imitates
from ._hooks import has_any_hooks, replacement
from ._jets import activate_jet
from ._modules import Activation
from ._spec import GELUS, JetSpec

_SUPPORTED = (
    "laplacian supports nn.Sequential, nn.Linear, nn.Sigmoid, nn.Tanh, nn.SiLU, nn.GELU, "
    "nn.Softplus with beta=1 and a threshold of 20 or more, and Activation of "
    + ", ".join(name for name, row in ACTIVATIONS.items() if row.smooth)
)
_NAMES = {nn.Sigmoid: "sigmoid", nn.Tanh: "tanh", nn.SiLU: "silu"}
_KNOWN: list[type[nn.Module]] = [
    nn.Sequential,
    nn.Linear,
    nn.GELU,
    nn.Softplus,
    Activation,
    *_NAMES,
]


def laplacian(
    model: nn.Module, x: Tensor, dims: int | Iterable[int] | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """An MLP's value [N, O], Jacobian [N, O, D] and Laplacian [N, O] at the points x [N, D].

    The Laplacian sums over the coordinates `dims`, by default all. Each result is differentiable.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}. {_SUPPORTED}")
    _checks.floating("x", x)
    if x.dim() != 2:
        raise ValueError(f"x must have shape [points, coordinates], got {tuple(x.shape)}")
    points, coordinates = x.shape[0], specialized(x.shape[1])
    summed = _summed(dims, coordinates)
    layers = _checked_layers(model, x)

    # A jet has the derivatives by the summed coordinates first.
    order = summed + [d for d in range(coordinates) if d not in summed]
    identity = torch.eye(coordinates + 1, coordinates, dtype=x.dtype, device=x.device)
    slopes = _reordered(identity, [*order, coordinates])  # The row of zeros is x's Laplacian.
    jet = torch.cat([x[None], slopes[:, None].expand(-1, points, -1)]).flatten(0, 1)

    bias = None  # It applies to the values alone, so it waits for the next activation to add it.
    for layer in layers:
        if isinstance(layer, str):
            jet, bias = activate_jet(JetSpec(layer, coordinates, len(summed)), jet, bias), None
        else:
            weight, own = layer
            jet, bias = F.linear(jet, weight), own if bias is None else F.linear(bias, weight, own)

    jet = jet.unflatten(0, (coordinates + 2, points))
    value = jet[0] if bias is None else jet[0] + bias.to(jet.dtype)
    jacobian = _reordered(jet[1:-1], [order.index(d) for d in range(coordinates)])
    return value, jacobian.permute(1, 2, 0), jet[-1]


def _summed(dims: int | Iterable[int] | None, coordinates: int) -> list[int]:
    if dims is None:
        return list(range(coordinates))
    given = [
        specialized(_checks.integer("dims", d))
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
    """x[order], without the copy to the device, which would make the host wait."""
    if order == sorted(order):
        return x
    rows = x.unbind()
    return torch.stack([rows[i] for i in order])


def _checked_layers(model: nn.Module, x: Tensor) -> list[str | tuple[Tensor, Tensor | None]]:
    """Each activation's name, and each linear layer's weight and bias."""
    layers: list[str | tuple[Tensor, Tensor | None]] = []
    width, autocast = x.shape[1], _checks.autocast_dtype(x.device)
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
        layers.append((weight, module.bias))
        width = weight.shape[0]
    return layers


def _leaves(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules are never called, so whatever would change such a call is refused."""
    # torch 2.8 cannot compile `next` with a default.
    base = [*(known for known in _KNOWN if isinstance(module, known)), None][0]
    if base is None:
        raise TypeError(f"{path} is {type(module).__name__}. {_SUPPORTED}")
    own = replacement(module, "forward")
    if type(module).forward is not base.forward or not (own is None or imitates(own)):
        raise TypeError(f"{path} is {type(module).__name__} with its own forward. {_SUPPORTED}")
    if has_any_hooks(module):
        raise ValueError(
            f"{path} is {type(module).__name__} with hooks, which would not run. {_SUPPORTED}"
        )
    if base is not nn.Sequential:
        yield path, module
        return
    for name, child in module._modules.items():  # `named_children` skips a module used twice.
        yield from _leaves(f"{path}.{name}", child)  # type: ignore[arg-type]


def _activation(path: str, module: nn.Module) -> str:
    if isinstance(module, Activation):
        name = module.name if ACTIVATIONS[module.name].smooth else None
    elif isinstance(module, nn.GELU):
        name = GELUS.get(module.approximate)
    elif isinstance(module, nn.Softplus):
        name = "softplus" if module.beta == 1 and module.threshold >= 20 else None
    else:
        name = next(name for known, name in _NAMES.items() if isinstance(module, known))
    if name is None:
        raise ValueError(f"{path} is {module}. {_SUPPORTED}")
    return name
