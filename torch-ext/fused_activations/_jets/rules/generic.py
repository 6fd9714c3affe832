"""Carries jets through a call that has no rule, by differentiating it with torch's autograd.

It uses reverse mode only, because torch's forward mode silently gives wrong second derivatives of
some operations. The call is made just once, so it may draw random numbers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from ..._core.tensors import as_dtype
from ..._host.torch_state import may_be_watched
from ..._runtime.backends import warn_once
from ..._runtime.cache import Cache
from .. import points, seconds
from ..arguments import leaves, mapped
from ..jet import Jet
from ..points import Points

Push = Callable[[Sequence[Tensor]], Tensor]  # From a change in each input to that in a result.

_located: Cache[list[Points]] = Cache(1024)


def through_autograd(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    given = leaves((args, kwargs))
    jets = list({id(x): x for x in given if isinstance(x, Jet)}.values())
    parts = [jet.parts() for jet in jets]
    tensors = [*[x for x in given if isinstance(x, Tensor)], *[part[0] for part in parts]]
    tensors += jets[0].basis.weights
    records = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)

    with torch.inference_mode(False), torch.enable_grad():
        inputs = {id(jet): part[0][0] + _variable(part[0][0]) for jet, part in zip(jets, parts)}
        # The function gets copies, which it may change in place.
        copies = {key: x.clone() for key, x in inputs.items()}
        args, kwargs = mapped(lambda x: copies.get(id(x), _usable(x)), (args, kwargs))
        returned = function(*args, **kwargs)
        pushes = [(y, _pushing(y, list(inputs.values()))) for y in leaves(returned)]
        varying = [(y, push) for y, push in pushes if push is not None]

        # With indices among its arguments, whether a call mixes points depends on their values.
        key = (name, *[_signature(x) for x in given])
        has_indices = any(isinstance(x, Tensor) and not x.is_floating_point() for x in given)
        located = None if has_indices else _located.get(key)
        located = located or _located.put(key, [_locate(name, jets, *pair) for pair in varying])
        results = {}
        for (y, push), new_points in zip(varying, located):
            planes = _planes(jets[0], y, push, list(inputs.values()), mapped(_usable, parts))
            planes = planes if records or may_be_watched() else planes.detach()
            results[id(y)] = jets[0].basis.jet(planes, new_points)

    if varying:
        warn_once(
            f"fused-activations has no rule for {name} with these arguments, so laplacian and "
            "hessian differentiate it with autograd. The result is right, but takes longer."
        )
    return mapped(lambda y: results.get(id(y), y), returned)


def _variable(like: Tensor) -> Tensor:
    return torch.zeros(like.shape, dtype=like.dtype, device=like.device, requires_grad=True)


def _usable(x: Any) -> Any:
    """Autograd refuses to save a tensor that was made in inference mode."""
    return x.clone() if isinstance(x, Tensor) and x.is_inference() else x


def _signature(x: Any) -> object:
    if isinstance(x, (Jet, Tensor)):
        return tuple(x.shape), x.points if isinstance(x, Jet) else None
    return repr(x)


def _pushing(y: Any, inputs: list[Tensor]) -> Push | None:
    """The derivative of y by the inputs, or None if it has none.

    A backward pass is linear in its incoming gradient, so we take the backward pass of that.
    """
    if not (isinstance(y, Tensor) and y.requires_grad):
        return None
    incoming = _variable(y)
    grads = torch.autograd.grad(y, inputs, incoming, create_graph=True, allow_unused=True)
    used = [i for i, grad in enumerate(grads) if grad is not None and grad.requires_grad]

    def push(changes: Sequence[Tensor]) -> Tensor:
        outputs, given = [grads[i] for i in used], [changes[i] for i in used]
        return torch.autograd.grad(
            outputs, incoming, given, create_graph=True, materialize_grads=True
        )[0]

    return push if used else None


def _planes(first: Jet, y: Tensor, push: Push, inputs: list[Tensor], parts: list[Any]) -> Tensor:
    planes, weights = first.basis.planes, first.basis.weights
    slopes = [push([part[1][d] for part in parts]) for d in range(planes.coordinates)]
    second = torch.stack([push([part[2][k] for part in parts]) for k in range(planes.seconds())])
    pairs = [seconds.paired(planes, _usable_all(weights), part[1], part[1]) for part in parts]
    terms = []
    for k in range(len(pairs[0][0])):
        bend = _pushing(push([left[k] for left, _ in pairs]), inputs)
        terms.append(bend([right[k] for _, right in pairs]) if bend else torch.zeros_like(y))
    if terms:
        second = second + as_dtype(seconds.collapsed(planes, torch.stack(terms)), y.dtype)
    return torch.cat([torch.stack([y, *slopes]), second])


def _usable_all(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(map(_usable, tensors))


def _locate(name: str, jets: list[Jet], y: Tensor, push: Push) -> Points:
    """Where the points lie in y. It raises if an element of y depends on more than one point.

    A NaN in the change of an input reaches every element that depends on it. So for each bit of a
    point's index we put NaN in the points that have it, and then in those that do not.
    """
    known = [jet.points for jet in jets if jet.points]
    if not known or y.numel() == 0:
        return ()
    zeros = [torch.zeros(jet.shape, dtype=jet.dtype, device=jet.device) for jet in jets]
    is_sound = ~push(zeros).isnan()
    located = []
    for k, (old_axis, old_inner, count) in enumerate(known[0]):
        axes = [axis for axis in range(-y.dim(), 0) if y.shape[axis] % count == 0]
        candidates = [
            (axis, inner, count)
            for axis in sorted(axes, key=lambda axis: axis != old_axis)
            for inner in (old_inner, 1, y.shape[axis] // count)
            if y.shape[axis] % (inner * count) == 0
        ]
        for bit in range((count - 1).bit_length()):
            for parity in 0, 1:
                changes = [
                    x.masked_fill(_bit(x, jet.points[k], bit) == parity, torch.nan)
                    if jet.points
                    else x
                    for jet, x in zip(jets, zeros)
                ]
                reached = push(changes).isnan() & is_sound
                candidates = [
                    c for c in candidates if not (reached & (_bit(y, c, bit) != parity)).any()
                ]
        if not candidates:
            raise points.mixing_error(name)
        located.append(candidates[0])
    return tuple(located)


def _bit(x: Tensor, place: tuple[int, int, int], bit: int) -> Tensor:
    """That bit of each element's point's index. It broadcasts to x."""
    axis, inner, count = place
    index = torch.arange(x.shape[axis], device=x.device) // inner % count
    return (index >> bit & 1).view(-1, *[1] * (-axis - 1))
