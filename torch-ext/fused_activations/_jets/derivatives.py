"""`partials`, `laplacian` and `hessian`. Each chooses its planes, and one pass carries them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Callable, Union

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core import checks
from .._core.tensors import Tensors, as_dtype, wide_dtype
from .._host.dynamo import mend_operators, restore_operators, specialized
from .._host.modules import call_on_any_value
from .._host.torch_state import is_forward_grad_off
from . import points
from .carried_value import CarriedValue
from .jet import Basis
from .passes import CONSTRUCTORS, Pass, escape_error
from .planes import INNER, OUTER, UNWEIGHTED, Index, Planes, pair_position, planes_of
from .requests import MOST_UNROLLED, select
from .views import Memory, View

Model = Callable[[Any], Any]
Request = Union[tuple[int, ...], Mapping[Any, Union[float, Tensor]]]

HIGHEST_ORDER = 4
_MOST_PLANES = 2**24
_MOST_IN_UNROLLED_HESSIAN = 3  # Coordinates. Its planes have to fit in a thread's registers.


def partials(model: Model, x: Tensor, requests: Iterable[Request]) -> tuple[Tensor, ...]:
    """Partial derivatives of a model up to the fourth order, each [..., O], from one call of it.

    Each result is differentiable in the parameters, in x and in the coefficients. For every layer,
    backward saves a row for each point and each derivative at or below those requested, and
    recomputes the rest. The highest derivatives of a weighted sum share one row.

    Args:
        model: Any callable from points [..., D] to [..., O] that treats each point on its own.
        x: Points of D coordinates each.
        requests: Each is a tuple of up to four coordinates, where () is the value and (0, 1, 1) is
            ∂₀∂₁², or a mapping from such tuples to the coefficients of a weighted sum. A
            coefficient is a number, or a tensor that broadcasts to x.shape[:-1].

    Example:
        >>> model, x = lambda x: x[..., :1] * x[..., 1:] ** 4, torch.tensor([2.0, 1.0])
        >>> fa.partials(model, x, [(), (1, 1, 1), {(0, 1): 0.5, (1, 1, 1, 1): -1}])
        (tensor([2.]), tensor([48.]), tensor([-46.]))
    """
    count = _coordinates(model, x)
    if isinstance(requests, (str, Mapping, Tensor)) or not isinstance(requests, Iterable):
        raise TypeError(f"requests must be a list of requests, got {type(requests).__name__}")
    sums, coefficients = [], []  # type: list[Any], list[Any]
    for request in requests:
        if not isinstance(request, Mapping):
            sums.append(((_index(request, count), 1, UNWEIGHTED),))
            continue
        merged: dict[Index, Any] = {}
        for key, given in request.items():
            index, coefficient = _index(key, count), _coefficient(given, key, x)
            merged[index] = merged[index] + coefficient if index in merged else coefficient
        sums.append(tuple([(index, 1, len(coefficients) + k) for k, index in enumerate(merged)]))
        coefficients += merged.values()

    chosen = select(tuple(sums))
    basis = Basis(planes_of(len(chosen.coordinates), chosen.indices, chosen.sums))
    if chosen.weights:
        basis.weights = _by_point([0.0 if k < 0 else coefficients[k] for k in chosen.weights], x)
    if len(chosen.coordinates) < count:
        basis.coordinates = _as_tensor(chosen.coordinates, x).long()
    planes = _carry(model, x, basis).unbind()
    return tuple([_combined(planes, terms, coefficients) for terms in chosen.results])


def laplacian(
    model: Model,
    x: Tensor,
    dims: int | Iterable[int] | None = None,
    *,
    weights: Tensor | Sequence[Any] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """A model's value [..., O], Jacobian [..., O, D] and Laplacian [..., O], from one call of it.

    Each result is differentiable in the parameters, in x and in `weights`. For every layer,
    backward saves D + 2 rows for each point, and recomputes the rest.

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
    is_looped = count > MOST_UNROLLED
    each = [OUTER] if is_looped else list(range(count))
    summed, given = each, None
    if weights is not None:
        if dims is not None:
            raise ValueError("give either dims or weights, got both")
        given = _weights(weights, x, count)
    elif dims is not None:
        listed = _summed(dims, count)
        summed, given = (each, _ones_at(listed, count, x)) if is_looped else (listed, None)
    indices: list[Index] = [(i, i) for i in summed]
    if given is not None and given.dim() == 2:
        indices, given = _pairs(count, is_looped), _triangle(given)
    terms = [(index, 1, UNWEIGHTED if given is None else k) for k, index in enumerate(indices)]
    basis = Basis(planes_of(count, ((), *[(i,) for i in each]), (tuple(terms),)), given)
    value, slopes, second = _carry(model, x, basis).split([1, count, 1])
    return _copy(value[0]), _copy(slopes.movedim(0, -1)), _copy(second[0])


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
    is_looped = count > _MOST_IN_UNROLLED_HESSIAN
    slopes = [(OUTER,)] if is_looped else [(i,) for i in range(count)]
    basis = Basis(planes_of(count, ((), *slopes, *_pairs(count, is_looped)), ()))
    planes = _carry(model, x, basis)
    value, jacobian, triangle = planes.split([1, count, count * (count + 1) // 2])
    each = torch.arange(count, device=x.device)
    low, high = torch.minimum(each[:, None], each), torch.maximum(each[:, None], each)
    square = triangle.index_select(0, pair_position(low, high, count).flatten())
    square = square.unflatten(0, (count, count)).movedim((0, 1), (-2, -1))
    return _copy(value[0]), _copy(jacobian.movedim(0, -1)), square.contiguous()


def _pairs(count: int, is_looped: bool) -> list[Index]:
    """The indices of all second derivatives."""
    if is_looped:
        return [(OUTER, INNER)]
    return [(i, j) for i in range(count) for j in range(i, count)]


def _copy(x: Tensor) -> Tensor:
    """As a copy, a result can be changed in place."""
    return x.clone(memory_format=torch.contiguous_format)


def _combined(planes: Tensors, terms: Any, coefficients: list[Any]) -> Tensor:
    """One result of `partials`, from its entry in `Selection.results`."""
    if len(terms) == 1 and terms[0][1] == UNWEIGHTED:
        return _copy(planes[terms[0][0]])
    total = torch.zeros_like(planes[0], memory_format=torch.contiguous_format)
    for position, k in terms:
        factor = 1.0 if k == UNWEIGHTED else coefficients[k]
        if isinstance(factor, Tensor):
            total = total.addcmul(factor[..., None], planes[position])
        else:
            total = total.add(planes[position], alpha=factor)
    return as_dtype(total, planes[0].dtype)


def _carry(model: Model, x: Tensor, basis: Basis) -> Tensor:
    """The planes of the model's result."""
    _check_room(basis.planes, x)
    sees_functions = not (is_dynamo_compiling() or is_forward_grad_off())
    owner = Pass(basis, torch.is_grad_enabled(), sees_functions)
    jet = basis.affine(x, x.new_ones(x.shape[-1]), points.of_input(x.shape))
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
    return jet.planes()


def _check_room(planes: Planes, x: Tensor) -> None:
    """The result has a row for each plane and point. If that is large, the allocator is asked."""
    fits, rows = planes.total <= _MOST_PLANES, planes.total * math.prod(x.shape[:-1])
    if fits and not torch.compiler.is_compiling() and isinstance(rows, int) and rows > 2**30:
        try:
            x.new_empty(planes.total, *x.shape[:-1])
        except RuntimeError:
            fits = False
    if not fits:
        raise ValueError(
            f"these derivatives need {planes.total:,} rows for each point, which cannot fit for x "
            f"of shape {tuple(x.shape)}. Ask for fewer derivatives, or give fewer points"
        )


def _explain(message: str) -> None:
    """Raise an error that names the cause, where torch has said only that it got no tensor."""
    if "instead found type 'CarriedValue'" in message:
        raise TypeError(
            "the model calls scripted code, through which partials, laplacian and hessian cannot "
            f"carry derivatives. Use its unscripted form. TorchScript said: {message}"
        ) from None
    if "shape of object type 'CarriedValue'" in message:
        raise escape_error(CONSTRUCTORS) from None


def _coordinates(model: Model, x: Tensor) -> int:
    if not callable(model):
        raise TypeError(f"model must be callable, got {type(model).__name__}")
    if isinstance(x, CarriedValue):
        raise TypeError(
            "partials, laplacian and hessian cannot be nested. Ask partials for the higher order, "
            "or beyond the fourth, differentiate its results with torch.autograd.grad"
        )
    checks.floating("x", x)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must have shape [..., coordinates], got {tuple(x.shape)}")
    return specialized(x.shape[-1])


def _index(request: Any, count: int) -> Index:
    if not isinstance(request, (tuple, list)):
        raise TypeError(
            "a request must be a tuple of coordinates, such as (0,), or a mapping from such tuples "
            f"to coefficients, got {request!r}"
        )
    given = [specialized(checks.integer("a request's coordinate", c)) for c in request]
    if len(given) > HIGHEST_ORDER:
        raise ValueError(f"a request must be of order {HIGHEST_ORDER} at most, got {request}")
    if not all([-count <= c < count for c in given]):
        raise ValueError(
            f"a request's coordinates must be from {-count} to {count - 1}, as x has {count}, "
            f"got {request}"
        )
    return tuple(sorted([c % count for c in given]))


def _coefficient(given: Any, key: Any, x: Tensor) -> float | Tensor:
    if not isinstance(given, Tensor):
        return checks.finite("a coefficient that is not a tensor", given)
    leading = x.shape[:-1]
    sizes = zip(reversed(given.shape), reversed(leading))
    if given.dim() > len(leading) or not all([m == 1 or m == n for m, n in sizes]):
        raise ValueError(
            f"the coefficient of {key} must broadcast to {tuple(leading)}, which is x's shape "
            f"without its last dimension, got shape {tuple(given.shape)}"
        )
    return _real("a coefficient", given, x)


def _by_point(coefficients: list[float | Tensor], x: Tensor) -> Tensor:
    """The coefficients as the weights of a `Basis`."""
    weights = [_as_tensor(each, x) for each in coefficients]
    if x.numel() == 0 or all([each.numel() == 1 for each in weights]):
        return torch.stack([each.sum() if each.dim() else each for each in weights])
    sizes = [count for _, _, count in points.of_input(x.shape)]
    return torch.stack([each.expand(x.shape[:-1]) for each in weights]).view(len(weights), *sizes)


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
    weights = _as_tensor(given, x)
    if weights.shape not in ((count,), (count, count)):
        raise ValueError(
            f"weights must have shape ({count},) or ({count}, {count}) for x of shape "
            f"{tuple(x.shape)}, got {tuple(weights.shape)}"
        )
    return weights


def _triangle(weights: Tensor) -> Tensor:
    """The weight of each ∂ᵢ∂ⱼ with i ≤ j."""
    count = weights.shape[0]
    low, high = torch.triu_indices(count, count, device=weights.device)
    return (weights + weights.tril(-1).t()).flatten().index_select(0, low * count + high)


def _ones_at(summed: list[int], count: int, x: Tensor) -> Tensor | None:
    """Weights that sum over these sorted coordinates, unless that is all of them."""
    if len(summed) == count:
        return None
    weights = torch.zeros(count, dtype=wide_dtype((x,)), device=x.device)
    starts = [d for i, d in enumerate(summed) if i == 0 or summed[i - 1] != d - 1]
    ends = [d for i, d in enumerate(summed) if i == len(summed) - 1 or summed[i + 1] != d + 1]
    for start, end in zip(starts, ends):
        weights[start : end + 1].fill_(1)
    return weights


def _real(name: str, given: Tensor, x: Tensor) -> Tensor:
    checks.tensor(name, given)
    checks.device(name, given, x.device, "x")
    if given.is_complex():
        raise TypeError(f"{name} must be real, got {given.dtype}")
    return as_dtype(given, wide_dtype((x,)))


def _as_tensor(given: Any, x: Tensor) -> Tensor:
    """Numbers are written on the device. A copy to it would wait, and break a CUDA graph."""
    if isinstance(given, Tensor):
        return _real("weights", given, x)
    if not isinstance(given, (tuple, list, range)):
        if hasattr(given, "tolist"):  # NumPy's
            return _as_tensor(given.tolist(), x)
        number = checks.finite("each of weights", given)
        return torch.full((), number, dtype=wide_dtype((x,)), device=x.device)
    rows = [_as_tensor(row, x) for row in given]
    if any([row.shape != rows[0].shape for row in rows]):
        raise ValueError(f"weights must have rows of one shape, got {given}")
    return torch.stack(rows) if rows else torch.empty(0, dtype=wide_dtype((x,)), device=x.device)
