"""`laplacian` and `hessian`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Callable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core import checks
from .._core.tensors import Tensors, as_dtype
from .._host.dynamo import mend_operators, restore_operators, specialized
from .._host.modules import call_on_any_value
from .._host.torch_state import is_forward_grad_off
from . import points, seconds
from .carried_value import CarriedValue
from .jet import Basis
from .passes import CONSTRUCTORS, Pass, escape_error
from .spec import Planes
from .views import Memory, View

Model = Callable[[Any], Any]


def laplacian(
    model: Model,
    x: Tensor,
    dims: int | Iterable[int] | None = None,
    *,
    weights: Tensor | Sequence[Any] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """A model's value [..., O], Jacobian [..., O, D] and Laplacian [..., O], from one call of it.

    Each result is differentiable in the parameters, in x and in `weights`. For every layer,
    backward saves the activation's input, with D + 2 rows for each point, and recomputes the rest.

    Args:
        model: Any callable from points [..., D] to [..., O] that treats each point on its own.
        x: Points of D coordinates each.
        dims: The coordinates over which the Laplacian sums. The default is all of them.
        weights: In place of `dims`, a tensor or nested numbers of any sign. [D] gives Σ wᵢ∂ᵢ², and
            [D, D] gives Σ wᵢⱼ∂ᵢ∂ⱼ.

    Example:
        >>> model = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))
        >>> u, jacobian, wave = fa.laplacian(model, torch.rand(100, 3), weights=[1, -4, -4])
        >>> jacobian.shape, wave.shape
        (torch.Size([100, 1, 3]), torch.Size([100, 1]))
    """
    count = _coordinates(model, x)
    if weights is not None:
        if dims is not None:
            raise ValueError("give either dims or weights, got both")
        given = _weights(weights, x, count)
        planes = Planes(count, "diagonal" if given.dim() == 1 else "matrix", count)
        basis = Basis(planes, (given,))
    else:
        summed = _summed(dims, count)
        basis = Basis(Planes(count, "sum", len(summed)), (), _summed_first(summed, count, x.device))
    value, jacobian, second = _carry(model, x, basis)
    return value, jacobian, second[0].clone(memory_format=torch.contiguous_format)


def hessian(model: Model, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A model's value [..., O], Jacobian [..., O, D] and Hessian [..., O, D, D], from one call.

    It works as `laplacian` does, but backward saves (D + 1)(D + 2) / 2 rows for each point.

    Args:
        model: Any callable from points [..., D] to [..., O] that treats each point on its own.
        x: Points of D coordinates each.

    Example:
        >>> fa.hessian(lambda x: x[..., :1] ** 2 * x[..., 1:], torch.tensor([1.0, 3.0]))[2]
        tensor([[[6., 2.],
                 [2., 0.]]])
    """
    count = _coordinates(model, x)
    basis = Basis(Planes(count, "hessian", count), ())
    value, jacobian, triangle = _carry(model, x, basis)
    return value, jacobian, seconds.unfolded(count, triangle).movedim((0, 1), (-2, -1)).contiguous()


def _carry(model: Model, x: Tensor, basis: Basis) -> Tensors:
    """The value, the Jacobian and the second planes."""
    sees_functions = not (is_dynamo_compiling() or is_forward_grad_off())
    owner = Pass(basis, torch.is_grad_enabled(), sees_functions)
    jet = basis.affine(x, x.new_ones(basis.planes.coordinates), points.of_input(x.shape))
    strides = None if x.is_contiguous() else tuple(x.stride())
    view = View(jet, strides is not None, strides=strides)
    with torch.enable_grad():  # That lets us see where the model itself switches them off.
        mend_operators()  # The model may be compiled, even if this call is not.
        try:
            result = call_on_any_value(model, CarriedValue(view, owner, Memory()))
        except (RuntimeError, ValueError) as error:
            _explain(str(error))
            raise
        finally:
            restore_operators()
    owner.check_superseded()

    if not (isinstance(result, CarriedValue) and result.owner is owner):
        hint = ", which does not depend on x or has been detached" * isinstance(result, Tensor)
        raise TypeError(
            f"the model must return one tensor computed from x, got {type(result).__name__}{hint}"
        )
    jet = result.current()
    if len(jet.shape) != x.dim() or jet.shape[:-1] != tuple(x.shape[:-1]):
        raise ValueError(
            f"the model must return shape [..., outputs] for x of shape [..., coordinates], "
            f"got {jet.shape} for {tuple(x.shape)}"
        )
    points.common("the model", [jet.points, points.of_input(x.shape)])
    value, slopes, second = jet.parts()
    slopes = slopes if basis.order is None else slopes.index_select(0, basis.order.argsort())
    jacobian = slopes.movedim(0, -1)
    # As copies, the results can be changed in place.
    value, jacobian = [y.clone(memory_format=torch.contiguous_format) for y in (value[0], jacobian)]
    return value, jacobian, second


def _explain(message: str) -> None:
    """Raise an error that names the cause, where torch has said only that it got no tensor."""
    if "instead found type 'CarriedValue'" in message:
        raise TypeError(
            "the model calls scripted code, through which laplacian and hessian cannot carry "
            f"derivatives. Use its unscripted form. TorchScript said: {message}"
        ) from None
    if "shape of object type 'CarriedValue'" in message:
        raise escape_error(CONSTRUCTORS) from None


def _coordinates(model: Model, x: Tensor) -> int:
    if not callable(model):
        raise TypeError(f"model must be callable, got {type(model).__name__}")
    if isinstance(x, CarriedValue):
        raise TypeError(
            "laplacian and hessian cannot be nested. For higher orders, differentiate their "
            "results with torch.autograd.grad"
        )
    checks.floating("x", x)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must have shape [..., coordinates], got {tuple(x.shape)}")
    return specialized(x.shape[-1])


def _summed(dims: int | Iterable[int] | None, coordinates: int) -> list[int]:
    if dims is None:
        return list(range(coordinates))
    if isinstance(dims, Mapping):
        raise TypeError("dims must be integers, got a mapping. For a weighted sum, give weights")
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


def _weights(given: Any, x: Tensor, count: int) -> Tensor:
    """They come in the dtype of our arithmetic, and a matrix of them is made symmetric."""
    dtype = torch.float64 if x.dtype is torch.float64 else torch.float32
    weights = _as_tensor(given, dtype, x.device)
    if weights.shape not in ((count,), (count, count)):
        raise ValueError(
            f"weights must have shape ({count},) or ({count}, {count}) for x of shape "
            f"{tuple(x.shape)}, got {tuple(weights.shape)}"
        )
    return weights if weights.dim() == 1 else (weights + weights.t()) * 0.5


def _as_tensor(given: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Numbers are written on the device. A copy to it would wait, and break a CUDA graph."""
    if isinstance(given, Tensor):
        checks.tensor("weights", given)
        checks.device("weights", given, device, "x")
        if given.is_complex():
            raise TypeError(f"weights must be real, got {given.dtype}")
        return as_dtype(given, dtype)
    if not isinstance(given, (tuple, list, range)):
        if hasattr(given, "tolist"):  # NumPy's
            return _as_tensor(given.tolist(), dtype, device)
        return torch.full((), checks.finite("each of weights", given), dtype=dtype, device=device)
    rows = [_as_tensor(row, dtype, device) for row in given]
    if any([row.shape != rows[0].shape for row in rows]):
        raise ValueError(f"weights must have rows of one shape, got {given}")
    return torch.stack(rows) if rows else torch.empty(0, dtype=dtype, device=device)


def _summed_first(summed: list[int], count: int, device: torch.device) -> Tensor | None:
    """The coordinates with the summed ones first, or None if that is their order already.

    The tensor is made on the device, because a copy to it would make the host wait.
    """
    if summed == list(range(len(summed))):
        return None
    is_left_out = torch.ones(count, device=device)
    starts = [d for i, d in enumerate(summed) if i == 0 or summed[i - 1] != d - 1]
    ends = [d for i, d in enumerate(summed) if i == len(summed) - 1 or summed[i + 1] != d + 1]
    for start, end in zip(starts, ends):
        is_left_out[start : end + 1].zero_()
    return is_left_out.argsort(stable=True)
