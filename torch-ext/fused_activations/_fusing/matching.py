"""Recognises our functions in a trace, however they were written."""

from __future__ import annotations

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, reduce
from typing import Any

import torch
from torch import Tensor

from .._core.activations import ACTIVATIONS
from .._core.gating import Gating, gating_spec
from .._core.spec import SPECS, Spec
from .recipe import Recipe
from .symbols import POINTWISE, Node, Unproven

_X = Node("input")
_TOLERANCE = 1e-8  # Some models round the constants of the tanh GELU to eight digits.
_NOT_GATED = "is not activation(gate) · up between modules"


def match(result: Node, calls: list[str]) -> Recipe:
    """The recipe for a traced expression. `calls` are the children that were called, in order."""
    if not calls and _sources(result) == {_X}:
        name, *scales = _identify(result)
        if scales != [1, 1]:
            raise Unproven("is a scaled activation")
        return Recipe(SPECS[name])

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
    """For a chain of modules that ends in `node`, return its input and the modules' names."""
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
    """The spec of a product, and its gate and up before any clamps. Each factor is tried as up."""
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
            name, gate_scale, scale = _identify(_as_function_of(rest, gate))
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


def _as_function_of(node: Any, source: Node) -> Any:
    """The same expression, with the input in place of `source`."""
    if not isinstance(node, Node):
        return node
    if node == source:
        return _X
    return node._replace(
        operands=tuple(_as_function_of(operand, source) for operand in node.operands)
    )


@lru_cache(maxsize=4096)
def _identify(function: Node) -> tuple[str, float, float]:
    """Find (name, c, scale) such that the function is scale · activation(c·x)."""
    # A module's first call may come under fake tensors or a tracer. A new thread has neither.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_compare_with_activations, function).result()


def _compare_with_activations(function: Node) -> tuple[str, float, float]:
    """The function is a short formula of smooth operations and relu, so samples tell it apart."""
    sizes = [k / 8 for k in range(96)] + [10.0**k for k in range(-6, 31)]
    x = torch.tensor([2.0, *sizes, *(-s for s in sizes)], dtype=torch.float64, device="cpu")
    actual = _evaluate(function, x)
    for c in 1.0, *_numbers(function):
        for name, activation in ACTIVATIONS.items():
            candidate = activation.value(c * x)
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
