"""Differentiates an expression symbolically, into straight-line code that both backends run.

Let φ be the expression, and a and b its leaves that have derivatives. The chain rule needs φ, each
φ_a and each φ_ab. A backward pass first sums, over the planes, the factor that each of those has in
the loss. The gradient of a leaf's value is then the derivative by it of

    g·φ + Σ M_a·φ_a + Σ Q_ab·φ_ab  (a ≤ b)

Each instruction appends to a list of registers:

    ("field" or "row", tensor)       that tensor's value
    ("number", k), ("one",)          the expression's k-th number, or 1
    ("given", k)                     the k-th of g, the M and the Q
    ("add" or "mul", a, b)           from two registers
    ("series", a, k, max_order, p)   the k-th function of register a, and its derivatives. Its
                                     parameter is the p-th number, unless p is -1
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple, Optional

from .._host.dynamo import constant
from .spec import CARRIED, LEAVES, JetSpec, Steps

ZERO = -1  # In place of a register or a node: this is known to be 0, and so is left out.

Instruction = tuple[Any, ...]
Function = tuple[str, int]  # An activation's name, and the index of its parameter, or -1.
Node = tuple[str, Any, Any, Optional[Function]]  # A kind, two arguments, and a series's function.


class Tape(NamedTuple):
    before: tuple[Instruction, ...]  # These run before the planes are read,
    after: tuple[Instruction, ...]  # and these after, in a backward pass.
    functions: tuple[str, ...]
    carried: tuple[int, ...]  # The first tensor of each leaf that has derivatives.
    value: int
    firsts: tuple[int, ...]
    seconds: tuple[tuple[int, ...], ...]
    gradients: tuple[int, ...]  # For each tensor of a backward pass, that of its values, or ZERO.


def tape_for(spec: JetSpec) -> tuple[Tape, list[float]]:
    """The tape, and the numbers that it reads. A new number needs no new tape or kernel."""
    numbers: list[float] = []
    steps = []
    for kind, a, b in spec.steps:  # Each number gives way to its index.
        if kind == "number":
            numbers, a = [*numbers, a], len(numbers)
        elif isinstance(kind, tuple):
            numbers, kind = [*numbers, kind[1]], (kind[0], len(numbers))
        steps.append((kind, a, b))
    return Tape(*_constant_tape(tuple(steps), spec.needed)), numbers


@constant
def _constant_tape(steps: Steps, needed: tuple[bool, ...]) -> tuple[Any, ...]:
    return tuple(_tape(steps, needed))


@lru_cache(maxsize=1024)
def _tape(steps: Steps, needed: tuple[bool, ...]) -> Tape:
    graph = _Graph()
    value, values, carried = _read(graph, steps)
    firsts = [graph.derivative(value, values[a]) for a in carried]
    pairs = [(a, b) for a in range(len(carried)) for b in range(a, len(carried))]
    seconds = {(a, b): graph.derivative(firsts[a], values[carried[b]]) for a, b in pairs}
    factors = [value, *firsts, *seconds.values()]

    loss = ZERO
    for k, factor in enumerate(factors):
        loss = graph.add(loss, graph.multiply(graph.node("given", k), factor))
    gradients = [
        graph.derivative(loss, values[i]) if flag and i in values else ZERO
        for i, flag in enumerate(needed)
    ]

    writer = _Writer(graph, factors + gradients)
    before, after = writer.write(factors), writer.write(gradients)
    register, leaves = writer.registers.__getitem__, range(len(carried))
    return Tape(
        before,
        after,
        tuple(writer.functions),
        tuple(carried),
        register(value),
        tuple(map(register, firsts)),
        tuple(tuple(register(seconds[min(a, b), max(a, b)]) for b in leaves) for a in leaves),
        tuple(map(register, gradients)),
    )


def _read(graph: _Graph, steps: Steps) -> tuple[int, dict[int, int], list[int]]:
    """The result's node, the node of each tensor that holds values, and `Tape.carried`."""
    nodes: list[int] = []
    values, carried, tensors = {}, [], 0
    for kind, a, b in steps:
        if kind in LEAVES:
            node = values[tensors] = graph.node("row" if kind == "row" else "field", tensors)
            carried += [tensors] * (kind in CARRIED)
            tensors += len(LEAVES[kind])
        elif kind == "number":
            node = graph.node("number", a)
        elif kind in ("add", "mul"):
            node = (graph.add if kind == "add" else graph.multiply)(nodes[a], nodes[b])
        else:
            node = graph.node(
                "series", nodes[a], b, kind if isinstance(kind, tuple) else (kind, -1)
            )
        nodes.append(node)
    return nodes[-1], values, carried


class _Graph:
    """Numbered nodes, of which no two are equal, so that nothing is computed twice."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._numbers: dict[Node, int] = {}
        self._derivatives: dict[tuple[int, int], int] = {}
        self._one = self.node("one")

    def node(self, kind: str, a: int = 0, b: int = 0, function: Function | None = None) -> int:
        node = kind, a, b, function
        if node not in self._numbers:
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[node]

    def add(self, a: int, b: int) -> int:
        return max(a, b) if ZERO in (a, b) else self.node("add", min(a, b), max(a, b))

    def multiply(self, a: int, b: int) -> int:
        if ZERO in (a, b):
            return ZERO
        return max(a, b) if self._one in (a, b) else self.node("mul", min(a, b), max(a, b))

    def derivative(self, node: int, by: int) -> int:
        if node in (ZERO, by):
            return self._one if node == by else ZERO
        if (node, by) not in self._derivatives:
            self._derivatives[node, by] = self._differentiate(*self.nodes[node], by)
        return self._derivatives[node, by]

    def _differentiate(self, kind: str, a: int, b: int, function: Function | None, by: int) -> int:
        if kind == "add":
            return self.add(self.derivative(a, by), self.derivative(b, by))
        if kind == "mul":
            left, right = self.derivative(a, by), self.derivative(b, by)
            return self.add(self.multiply(left, b), self.multiply(a, right))
        if kind == "series":
            return self.multiply(self.node(kind, a, b + 1, function), self.derivative(a, by))
        return ZERO

    def reached(self, results: list[int]) -> list[int]:
        """The nodes that these depend on, each after its arguments."""
        found = set(results) - {ZERO}
        for node in reversed(range(len(self.nodes))):
            kind, a, b, _ = self.nodes[node]
            if node in found:
                found.update({"add": (a, b), "mul": (a, b), "series": (a,)}.get(kind, ()))
        return sorted(found)


class _Writer:
    """Turns nodes into instructions. All orders of a function come from one instruction."""

    def __init__(self, graph: _Graph, results: list[int]) -> None:
        self.graph, self.registers, self.count = graph, {ZERO: ZERO}, 0
        self.functions: list[str] = []
        self.orders: dict[tuple[int, Function], dict[int, int]] = {}  # The node of each order.
        for node in graph.reached(results):
            _, argument, order, function = graph.nodes[node]
            if function:
                self.orders.setdefault((argument, function), {})[order] = node

    def write(self, results: list[int]) -> tuple[Instruction, ...]:
        instructions = []
        for node in self.graph.reached(results):
            if node not in self.registers:
                instructions.append(self._instruction(node))
        return tuple(instructions)

    def _instruction(self, node: int) -> Instruction:
        kind, a, b, function = self.graph.nodes[node]
        if function:
            orders = self.orders[a, function]
            self.registers.update({node: self.count + order for order, node in orders.items()})
            max_order = max(1, *orders)
            self.count += max_order + 1
            name, parameter = function
            self.functions += [name] * (name not in self.functions)
            return kind, self.registers[a], self.functions.index(name), max_order, parameter
        self.registers[node], self.count = self.count, self.count + 1
        if kind in ("add", "mul"):
            return kind, self.registers[a], self.registers[b]
        return (kind,) if kind == "one" else (kind, a)
