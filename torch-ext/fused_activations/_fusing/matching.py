"""Recognises our functions in a trace, however they were written."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .._activations import ACTIVATIONS
from .._gating import Gating, gating_spec
from .._spec import PLAIN, Recipe, Spec
from .symbols import POINTWISE, Node, Unproven

_X = Node("input")
_TOLERANCE = 1e-8  # Some models round the constants of the tanh GELU to eight digits.
_NOT_GATED = "is not activation(gate) · up between modules"


def match(result: Node, calls: list[str]) -> Recipe:
    """`calls` are all the children that the trace called, in order."""
    if not calls and _sources(result) == {_X}:
        name, *scales = _identify(result)
        if scales != [1, 1]:
            raise Unproven("is a scaled activation")
        return Recipe(PLAIN[name])

    product, after = _without_modules(result)
    spec, gate, up = _gating(product)
    if (gate.op, gate.operands) != (up.op, up.operands) or gate.detail == up.detail:
        raise Unproven(_NOT_GATED)
    start, before = _without_modules(gate.operands[0])
    projections: tuple[str, ...] = ()
    if gate.op == "module":
        projections = tuple(name for name in calls if name in (gate.detail, up.detail))
    elif gate.op == "half":
        spec = spec._replace(layout="gate_last" if gate.detail else "gate_first")
    elif (gate.op, gate.detail) == ("lane", 0):
        spec = spec._replace(layout="interleaved")
    recipe = Recipe(spec, before, projections, projections[:1] == (up.detail,), after)
    if start != _X or not recipe.is_gated() or len(projections) > 2:
        raise Unproven(_NOT_GATED)
    if tuple(calls) != before + projections + after:
        raise Unproven("also calls other modules")
    return recipe


def _without_modules(node: Node) -> tuple[Node, tuple[str, ...]]:
    """What goes into a chain of modules that ends in `node`, and their names."""
    names: tuple[str, ...] = ()
    while node.op == "module":
        node, names = node.operands[0], (node.detail, *names)
    return node, names


def _is_pointwise(node: Node) -> bool:
    return node.op in POINTWISE or node.op == "activation"


def _sources(node: Node | float) -> set[Node]:
    """The nodes of which this is a pointwise function."""
    if not isinstance(node, Node):
        return set()
    return set().union(*map(_sources, node.operands)) if _is_pointwise(node) else {node}


def _factors(node: Node | float) -> list[Any]:
    if isinstance(node, Node) and node.op == "mul":
        return [factor for operand in node.operands for factor in _factors(operand)]
    return [node]


def _gating(product: Node) -> tuple[Spec, Node, Node]:
    """The product as a `Gating`, and its gate and up before any clamps."""
    factors = _factors(product)
    reason = _NOT_GATED
    for i, factor in enumerate(factors):
        up, offset = factor, 0.0
        if isinstance(up, Node) and up.op == "add" and float in map(type, up.operands):
            offset, up = sorted(up.operands, key=lambda operand: isinstance(operand, Node))
        if not isinstance(up, Node) or _is_pointwise(up) or len(factors) == 1:
            continue
        rest = reduce(lambda a, b: Node("mul", (a, b)), factors[:i] + factors[i + 1 :])
        if len(sources := _sources(rest)) != 1 or up in sources:
            continue
        (gate,) = sources
        (unclamped_gate, gate_clamp), (unclamped_up, up_clamp) = map(_unclamped, (gate, up))
        try:
            name, gate_scale, scale = _identify(_of_x(rest, gate))
            gating = Gating(
                name,
                gate_clamp=gate_clamp,
                up_clamp=up_clamp,
                up_offset=offset,
                gate_scale=gate_scale,
                scale=scale,
            )
        except ValueError as error:
            reason = f"has options that a Gating refuses: {error}"
        except Unproven:
            reason = "does not gate with one of our activations"
        else:
            return gating_spec(gating), unclamped_gate, unclamped_up
    raise Unproven(reason)


def _unclamped(node: Node) -> tuple[Node, Any]:
    return (node.operands[0], node.detail) if node.op == "clamp" else (node, (None, None))


def _of_x(node: Any, source: Node) -> Any:
    if not isinstance(node, Node):
        return node
    if node == source:
        return _X
    return node._replace(operands=tuple(_of_x(operand, source) for operand in node.operands))


@cache
def _identify(function: Node) -> tuple[str, float, float]:
    """(name, c, scale) such that the function is scale · activation(c·x).

    It is a short formula of smooth operations and relu, so agreeing on these points settles it.
    """
    with _disable_current_modes():  # A module's first call may come under fake tensors.
        sizes = [k / 8 for k in range(96)] + [10.0**k for k in range(-6, 31)]
        x = torch.tensor([2.0, *sizes, *(-s for s in sizes)], dtype=torch.float64, device="cpu")
        actual = _evaluate(function, x)
        for c in 1.0, *_numbers(function):
            for name, row in ACTIVATIONS.items():
                candidate = row.value(c * x)
                scale = (actual[0] / candidate[0]).item()
                scale = 1.0 if abs(scale - 1) < _TOLERANCE else scale
                usable = c and scale and math.isfinite(scale)
                if usable and torch.allclose(actual / scale, candidate, _TOLERANCE, _TOLERANCE):
                    return name, c, scale
    raise Unproven("is not one of our activations")


def _evaluate(node: Any, x: Tensor) -> Any:
    if not isinstance(node, Node):
        return node
    if node == _X:
        return x
    function = ACTIVATIONS[node.detail].value if node.op == "activation" else POINTWISE[node.op]
    return function(*(_evaluate(operand, x) for operand in node.operands))


def _numbers(node: Node) -> Iterator[float]:
    for operand in node.operands:
        yield from _numbers(operand) if isinstance(operand, Node) else [operand]
