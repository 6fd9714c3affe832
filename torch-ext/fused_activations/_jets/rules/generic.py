"""Carries jets through a call that has no rule, by differentiating it with torch's autograd.

It uses reverse mode only, because torch's forward mode silently gives wrong second derivatives of
some operations. The call is made just once, so it may draw random numbers.
"""

from __future__ import annotations

from functools import reduce
from typing import Any, Callable

import torch
from torch import Tensor

from ..._core.tensors import as_dtype
from ..._host.aliases import is_view_of
from ..._host.torch_state import may_be_watched
from ..._runtime.backends import warn_once
from ..._runtime.cache import Cache
from .. import points
from ..arguments import leaves, mapped
from ..jet import Jet
from ..planes import Planes, splits_by_span
from ..points import Points

Changes = dict[int, list[Tensor]]  # For some planes of a result, a change in each input.

_located: Cache[list[Points]] = Cache(1024)

_CHOOSE_BY_VALUE = ("sort", "topk", "cummax", "cummin")
# From their third derivative on, torch treats the saved mean and variance of these as constants.
_WRONG_AT_THIRD_ORDER = ("batch_norm", "instance_norm", "layer_norm", "rms_norm", "weight_norm")


def through_autograd(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    given = leaves((*args, *kwargs.values()))
    jets = list({id(x): x for x in given if isinstance(x, Jet)}.values())
    is_flat = _flat_elements(name, given, jets)
    basis, stacks = jets[0].basis, [_guarded(jet, is_flat).planes() for jet in jets]
    weights = [basis.weights_of(jet) for jet in jets]
    tensors = [x for x in leaves((given, stacks, weights)) if isinstance(x, Tensor)]
    records = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)

    with torch.inference_mode(False), torch.enable_grad():
        stacks, weights = mapped(_usable, (stacks, weights))
        inputs = [stack[0] + _variable(stack[0], 0) for stack in stacks]
        # The function gets copies, which it may change in place.
        copies = {id(jet): _dense_copy(x) for jet, x in zip(jets, inputs)}
        args, kwargs = [mapped(lambda x: copies.get(id(x), _usable(x)), y) for y in (args, kwargs)]
        returned = function(*args, **kwargs)
        outputs = [y for y in leaves([returned]) if isinstance(y, Tensor) and y.requires_grad]
        varying = [it for it in [_Derivatives(y, inputs) for y in outputs] if it.grads]
        is_norm = isinstance(given[0], Jet) and any(n in name for n in _WRONG_AT_THIRD_ORDER)
        if is_norm and basis.planes.order + records >= 3:
            raise TypeError(
                f"torch's third derivative of {name} is wrong, and these derivatives or their "
                "gradients need it. Use the norms of torch.nn or torch.nn.functional"
            )

        # With indices among its arguments, or in a sort, the values decide whether points mix.
        key = (name, function, *kwargs, *map(_signature, (*given, *[it.y for it in varying])))
        has_indices = any(isinstance(x, Tensor) and not x.is_floating_point() for x in given)
        located = None if has_indices or name.endswith(_CHOOSE_BY_VALUE) else _located.get(key)
        located = located or _located.put(key, [_locate(name, jets, it) for it in varying])
        results = {}
        for it, new_points in zip(varying, located):
            planes = it.planes(basis.planes, stacks, weights)
            if is_flat is not None:
                planes = torch.cat([planes[:1], planes[1:].masked_fill(is_flat, 0)])
            planes = planes if records or may_be_watched() else planes.detach()
            result = results[id(it.y)] = basis.jet(planes, new_points)
            viewed = [jet for jet in jets if is_view_of(it.y, copies[id(jet)])]
            result.may_be_flat, result.viewed = True, viewed[0] if viewed else None

    if varying:
        warn_once(
            f"fused-activations has no rule for {name} with these arguments, so partials, "
            "laplacian and hessian differentiate it with autograd. The result is right, but takes "
            "longer."
        )
    return mapped(lambda y: results.get(id(y), y), returned)


def _flat_elements(name: str, given: list[Any], jets: list[Jet]) -> Tensor | None:
    """For an elementwise call, where a branch has made all its arguments constants.

    The result is a constant there too, even if its slope is infinite, as that of `acos` is at 1.
    """
    name = name.rpartition(".")[2].strip("_")
    if name in ("max", "min") and sum(isinstance(x, (Jet, Tensor)) for x in given) == 1:
        return None  # With one operand these are reductions.
    overloads = getattr(torch.ops.aten, name, None)
    if overloads is None or not all(jet.may_be_flat for jet in jets):
        return None
    if not any(torch.Tag.pointwise in getattr(overloads, n).tags for n in overloads.overloads()):
        return None
    return reduce(torch.logical_and, [(jet.planes()[1:] == 0).all(0) for jet in jets])


def _guarded(jet: Jet, is_flat: Tensor | None) -> Jet:
    """The same jet, but backward drops what an infinite slope sends to its flat elements."""
    if is_flat is None or not jet.planes().requires_grad:
        return jet
    planes, is_own = jet.planes()[...], (jet.planes()[1:] == 0).all(0)
    planes.register_hook(lambda x: x if x is None else x.masked_fill(is_own & ~x.isfinite(), 0))
    return jet.with_planes(planes)


def _dense_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


class _Derivatives:
    """Those of one result y, along changes in the inputs.

    Gradients are linear in y's incoming gradient, so differentiating them by that gives changes in
    y. The incoming gradient is 1, because some backward formulas take its logarithm.
    """

    def __init__(self, y: Tensor, inputs: list[Tensor]) -> None:
        self.y, self.inputs, self.incoming = y, inputs, _variable(y, 1)
        self.grads = self._by_inputs([y], [self.incoming])

    def first(self, changes: list[Tensor]) -> Tensor:
        return self._by_incoming(*self._paired({0: self.grads}, {0: changes}))

    def planes(self, planes: Planes, stacks: list[Tensor], weights: list[Any]) -> Tensor:
        """y's planes, from those of each input and the weights in that input's layout.

        Plane p is the change in y along the inputs' plane p, plus for each split of p its share of
        the change in y's plane on the right along the inputs' plane on the left.
        """
        rows, results = [stack.unbind() for stack in stacks], [self.y]
        grads = {0: self.grads}  # The gradients of y's planes, as far as they are needed.
        made_from: dict[int, Changes] = {}
        for (start, end), splits in splits_by_span(planes)[1:]:
            changes = [{0: [row[p] for row in rows]} for p in range(start, end)]
            for multiple, weight, left, right, share in splits:
                spans = (0, end - start), weight or (0, 1), left, right
                for turn in range(max(b - a for a, b in spans)):
                    p, w, i, j = (min(a + turn, b - 1) for a, b in spans)
                    scales = [multiple * share * (own[w] if weight else 1) for own in weights]
                    terms = [as_dtype(row[i] * k, row[i].dtype) for row, k in zip(rows, scales)]
                    changes[p][j] = list(map(torch.add, changes[p].get(j, [0] * len(rows)), terms))
            for own in changes:
                for j in own.keys() - grads.keys():
                    grads[j] = self._by_inputs(*self._paired(grads, made_from[j]))
                made_from[len(results)] = own
                results.append(self._by_incoming(*self._paired(grads, own)))
        return torch.stack(results)

    @staticmethod
    def _paired(grads: dict[int, dict[int, Tensor]], changes: Changes) -> list[list[Tensor]]:
        """The gradients of some of y's planes, and beside each the change that it is to meet."""
        pairs = [(x, along[i]) for j, along in changes.items() for i, x in grads[j].items()]
        return [[x for x, _ in pairs], [change for _, change in pairs]]

    def _by_inputs(self, outputs: list[Tensor], given: list[Tensor]) -> dict[int, Tensor]:
        """The gradients that are not simply 0, by the index of their input."""
        if not outputs:
            return {}
        grads = torch.autograd.grad(outputs, self.inputs, given, True, True, allow_unused=True)
        return {i: x for i, x in enumerate(grads) if x is not None and x.requires_grad}

    def _by_incoming(self, outputs: list[Tensor], given: list[Tensor]) -> Tensor:
        return torch.autograd.grad(
            outputs, self.incoming, given, create_graph=True, materialize_grads=True
        )[0]


def _variable(like: Tensor, value: int) -> Tensor:
    return torch.full(like.shape, value, dtype=like.dtype, device=like.device, requires_grad=True)


def _usable(x: Any) -> Any:
    """Autograd refuses to save a tensor that was made in inference mode."""
    return x.clone() if isinstance(x, Tensor) and x.is_inference() else x


def _signature(x: Any) -> object:
    if isinstance(x, (Jet, Tensor)):
        return tuple(x.shape), x.dtype, x.device, x.points if isinstance(x, Jet) else None
    return repr(x)


def _locate(name: str, jets: list[Jet], derivatives: _Derivatives) -> Points:
    """Where the points lie in y. It raises if an element of y depends on more than one point.

    A NaN in the change of an input reaches every element that depends on it. So for each bit of a
    point's index we put NaN in the points that have it, and then in those that do not.
    """
    y, known = derivatives.y, [jet.points for jet in jets if jet.points]
    if not known or y.numel() == 0:
        return ()
    zeros = [torch.zeros(jet.shape, dtype=jet.dtype, device=jet.device) for jet in jets]
    is_sound = ~derivatives.first(zeros).isnan()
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
                reached = derivatives.first(changes).isnan() & is_sound
                candidates = [
                    c for c in candidates if not (reached & (_bit(y, c, bit) != parity)).any()
                ]
        if not candidates:
            raise points.mixing_error(name)
        located.append(candidates[0])
    return tuple(located)


def _bit(x: Tensor, place: tuple[int, int, int], bit: int) -> Tensor:
    """That bit of each element's point's index. It broadcasts to x."""
    return points.indices(x.shape, place, x.device) >> bit & 1
