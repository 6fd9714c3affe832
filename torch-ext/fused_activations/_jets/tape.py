"""Turns an expression of jets, and its backward pass, into instructions that both backends run.

Each plane of each step becomes a node of a graph. A product follows Leibniz's rule, and a function
is its Taylor series, f(a) = Σ f⁽ⁿ⁾(a₀)·(a - a₀)ⁿ / n!. Backward is reverse mode on that graph.

The instructions come in six sections, which run in these loops over the coordinates:

    BEFORE
    for outer in range(D):
        OPENING
        for inner in range(outer, D):  LATER
        for inner in range(outer + 1):  EARLIER
        CLOSING
    AFTER

All but a store append to a list of registers. A loop's own registers end with it, and in their
place it appends the sum, over its turns, of each of its addends.

    ("load", tensor, *place)             ("store", result, *place, register)
    ("number", k)                        the expression's k-th number
    ("total", k, a, b, k, a, b, ...)     Σ k·a·b, where k is a constant and b may be ONE
    ("series", a, k, max_order, p)       the k-th function of a, and its derivatives. Its parameter
                                         is the p-th number, unless p is -1
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

from .._host.dynamo import remembered
from .planes import (
    BY_INNER,
    BY_OUTER,
    BY_PAIR,
    FIXED,
    UNWEIGHTED,
    VALUE,
    Place,
    Planes,
    blocks,
    planes_of,
    splits,
    stepping,
)
from .spec import LEAVES, JetSpec, Steps

BEFORE, OPENING, LATER, EARLIER, CLOSING, AFTER = range(6)
# The loop that each section is in. A loop goes by the name of its first section.
_LOOP_OF = (BEFORE, OPENING, LATER, EARLIER, OPENING, BEFORE)
# The section that loads a place which is FIXED, BY_OUTER, BY_INNER or BY_PAIR.
_SECTION_OF = (BEFORE, OPENING, LATER, LATER)
ZERO, ONE = 0, -1  # Nodes. A product with ZERO is left out, even if its other factor is infinite.

Instruction = tuple[Any, ...]
Term = tuple[float, int, int]  # A constant and two nodes.
Nodes = defaultdict[Place, int]  # A jet's planes. Those that are missing are ZERO.
Store = tuple[int, Place, int]  # A result, a place in it, and a node.


class Tape(NamedTuple):
    sections: tuple[tuple[Instruction, ...], ...]
    # For each section, the registers that are summed by the loop that ends there.
    addends: tuple[tuple[int, ...], ...]
    functions: tuple[str, ...]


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
    planes = spec.planes.coordinates, spec.planes.indices, spec.planes.sums
    return Tape(*_tape(planes, tuple(steps), spec.needed, spec.with_value)), numbers


@remembered
def _tape(layout: Any, steps: Steps, needed: tuple[bool, ...], with_value: bool) -> tuple[Any, ...]:
    graph, planes = _Graph(), planes_of(*layout)
    roles = JetSpec(planes, steps, "").roles()
    result = _Jets(graph, planes, weights=len(roles) - 1).evaluate(steps)
    places = {role: _places(role, planes) for role in ("planes", *roles)}
    stores = [(0, place, result[place]) for place in places["planes"]] * with_value
    if needed:
        seeds = [(result[place], graph.load(len(roles), place)) for place in places["planes"]]
        gradients = graph.gradients(seeds)
        for k, i in enumerate([i for i, flag in enumerate(needed) if flag], with_value):
            stores += [(k, place, gradients[graph.load(i, place)]) for place in places[roles[i]]]
    return tuple(_written(graph, stores))


def _places(role: str, planes: Planes) -> list[Place]:
    """Places that cover a tensor once."""
    if role == "planes":
        return [place for place in blocks(planes) if place[1] != BY_INNER]
    if role == "weights":
        return sorted({(w, stepping(index)) for terms in planes.sums for index, _, w in terms})
    if role == "slopes" and (1, BY_OUTER) in blocks(planes):
        return [(0, BY_OUTER)]
    count = {"slopes": planes.coordinates, "derivatives": planes.order + 1}.get(role, 1)
    return [(position, FIXED) for position in range(count)]


class _Jets:
    """The arithmetic of jets, on nodes. `weights` is the tensor that holds them, if any does."""

    def __init__(self, graph: _Graph, planes: Planes, weights: int) -> None:
        self.graph, self.planes, self.weights = graph, planes, weights
        self.splits = splits(planes)

    def evaluate(self, steps: Steps) -> Nodes:
        graph, orders = self.graph, range(self.planes.order + 1)
        jets: list[Any] = []
        tensor = 0
        for kind, a, b in steps:
            if kind == "jet":
                jet: Any = {place: graph.load(tensor, place) for place in self.splits}
            elif kind == "affine":
                jet = {**self._slopes(tensor + 1), VALUE: graph.load(tensor, VALUE)}
            elif kind == "derivatives":
                jet = {n: graph.load(tensor, (n, FIXED)) for n in orders}
            elif kind in LEAVES:
                jet = {VALUE: graph.load(tensor, VALUE)}
            elif kind == "number":
                jet = {VALUE: graph.node(BEFORE, "number", a)}
            elif kind == "add":
                jet = self._sum(jets[a], jets[b])
            elif kind == "less_square":
                jet = self._sum(jets[a], self._product(jets[b], jets[b], -1))
            elif kind == "mul":
                jet = self._product(jets[a], jets[b])
            elif kind == "compose":
                jet = self._composed(jets[a], [jets[b][n] for n in orders])
            else:
                function = kind if isinstance(kind, tuple) else (kind, -1)
                series = [graph.series(jets[a][VALUE], function, b + n) for n in orders]
                jet = self._composed(jets[a], series)
            jets.append(defaultdict(int, jet))
            tensor += len(LEAVES.get(kind, ()))
        return jets[-1]

    def _slopes(self, tensor: int) -> dict[Place, int]:
        """The planes of an affine function, in which only first derivatives count."""
        load, jet = self.graph.load, {}
        for place, terms in blocks(self.planes).items():
            products = []
            for index, k, weight in [term for term in terms if len(term[0]) == 1]:
                step = stepping(index)
                factor = ONE if weight == UNWEIGHTED else load(self.weights, (weight, step))
                products.append((k, load(tensor, (index[0] if step == FIXED else 0, step)), factor))
            jet[place] = self.graph.total(products, _SECTION_OF[place[1]])
        return jet

    def _sum(self, a: Nodes, b: Nodes) -> dict[Place, int]:
        return {p: self.graph.total([(1, a[p], ONE), (1, b[p], ONE)]) for p in self.splits}

    def _product(self, a: Nodes, b: Nodes, divisor: int = 1) -> Nodes:
        graph, jet = self.graph, defaultdict(int)
        for place, own in self.splits.items():
            by_weight: defaultdict[Any, list[Term]] = defaultdict(list)
            for multiple, weight, left, right, _ in own:
                x, y = (a[left], b[right]) if left[1] != BY_INNER else (b[right], a[left])
                if weight and weight[1] == BY_PAIR:
                    y, weight = graph.weighed(graph.load(self.weights, weight), y), None
                by_weight[weight].append((multiple / divisor, x, y))
            terms = [(1 / divisor, a[place], b[VALUE]), *by_weight.pop(None, [])]
            terms += [(1 / divisor, a[VALUE], b[place])] * (place != VALUE)
            for weight, products in by_weight.items():
                terms.append((1, graph.load(self.weights, weight), graph.total(products)))
            jet[place] = graph.total(terms, _SECTION_OF[place[1]])
        return jet

    def _composed(self, a: Nodes, derivatives: list[int]) -> dict[Place, int]:
        powers = [defaultdict(int, {**a, VALUE: ZERO})]  # Each is (a - a₀)ⁿ / n!, from n = 1.
        for n in range(2, len(derivatives)):
            powers.append(self._product(powers[-1], powers[0], n))
        jet = {
            place: self.graph.total([(1, f, h[place]) for f, h in zip(derivatives[1:], powers)])
            for place in self.splits
        }
        return {**jet, VALUE: derivatives[0]}


class _Graph:
    """Numbered nodes, of which no two are equal, so that nothing is computed twice.

    A node is (its section, its kind, *its arguments), and comes after those that it reads.
    """

    def __init__(self) -> None:
        self.nodes: list[tuple[Any, ...]] = []
        self._numbers: dict[tuple[Any, ...], int] = {}
        self.node(BEFORE, "total")
        # The sum of weight · slope over an inner loop.
        self.weighed = cache(lambda weight, slope: self.total([(1, weight, slope)], OPENING))

    def node(self, *node: Any) -> int:
        if node not in self._numbers:
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[node]

    def section(self, *nodes: int) -> int:
        return max([self.nodes[node][0] for node in nodes if node != ONE], default=BEFORE)

    def load(self, tensor: int, place: Place) -> int:
        return self.node(_SECTION_OF[place[1]], "load", tensor, *place)

    def series(self, argument: int, function: tuple[str, int], order: int) -> int:
        return self.node(BEFORE, "series", argument, function, order)

    def total(self, terms: Iterable[Term], loop: int = EARLIER) -> int:
        """Σ k·a·b. Terms that vary in a loop within `loop` are summed over its turns."""
        terms = [self._inlined(*term) for term in terms if ZERO not in term[1:]]
        for inner in range(EARLIER, _LOOP_OF[loop], -1):
            inside = [term for term in terms if _LOOP_OF[self.section(*term[1:])] == inner]
            if inside:
                terms = [term for term in terms if term not in inside] + self._summed(inside, inner)
        merged: defaultdict[tuple[int, int], float] = defaultdict(float)
        for k, a, b in terms:
            merged[max(a, b), min(a, b)] += k
        terms = [(k, a, b) for (a, b), k in sorted(merged.items(), key=lambda item: item[0][::-1])]
        if len(terms) == 1 and terms[0][::2] == (1, ONE):
            return terms[0][1]
        return self.node(self.section(*[x for pair in merged for x in pair]), "total", *terms)

    def _summed(self, terms: list[Term], loop: int) -> list[Term]:
        """The sum of these terms over a loop's turns.

        A computed slope is linear in the loaded slopes. So Σ weight·slope is built after the loop,
        from weighted sums of the loaded slopes alone, which keeps the loop short.
        """
        for k, *pair in terms if len(terms) == 1 else ():
            for weight, slope in pair, pair[::-1]:
                is_weight = weight != ONE and self.nodes[weight][1::3] == ("load", BY_PAIR)
                if is_weight and slope != ONE and self.nodes[slope][:2] == (loop, "total"):
                    parts = [(c, *sorted(xs, key=self.section)) for c, *xs in self.nodes[slope][2:]]
                    if all(self.section(fixed) != loop for _, fixed, _ in parts):
                        return [(k * c, self.weighed(weight, x), fixed) for c, fixed, x in parts]
        summed = self.node(AFTER if loop == OPENING else CLOSING, "sum", self.total(terms))
        return [(1, summed, ONE)]

    def _inlined(self, k: float, a: int, b: int) -> Term:
        """The same term, which reads through a node that only scales, or that it only scales."""
        for x, other in (a, b), (b, a):
            _, kind, *terms = self.nodes[x]
            if x != ONE and kind == "total" and len(terms) == 1 and ONE in (other, terms[0][2]):
                return self._inlined(k * terms[0][0], terms[0][1], max(other, terms[0][2]))
        return k, a, b

    def reads(self, node: int) -> list[int]:
        _, kind, *arguments = self.nodes[node]
        if kind == "total":
            return [x for term in arguments for x in term[1:] if x != ONE]
        return arguments[:1] if kind in ("series", "sum") else []

    def gradients(self, seeds: list[tuple[int, int]]) -> defaultdict[int, int]:
        """The gradient of each node, given that of some."""
        received: defaultdict[int, list[Term]] = defaultdict(list)
        for node, gradient in seeds:
            received[node].append((1, gradient, ONE))
        found = defaultdict(int)
        for node in reversed(range(1, len(self.nodes))):
            section, kind, *arguments = self.nodes[node]
            gradient = found[node] = self.total(received[node], section)
            if kind == "total":
                for k, a, b in arguments:
                    received[a].append((k, gradient, b))
                    received[b].append((k, gradient, a))
            elif kind == "series":
                argument, function, order = arguments
                received[argument].append((1, gradient, self.series(argument, function, order + 1)))
            elif kind == "sum":
                received[arguments[0]].append((1, gradient, ONE))
        # A slope is also read as the later of a pair. Those pairs are visited again, from its side.
        for node, gradient in list(found.items()):
            _, kind, *arguments = self.nodes[node]
            if kind == "load" and arguments[2] == BY_INNER:
                slope = self.load(arguments[0], (arguments[1], BY_OUTER))
                terms = [(1, found[slope], ONE), (1, self._mirrored(gradient, {ONE: ONE}), ONE)]
                found[slope] = self.total(terms, OPENING)
        return found

    def _mirrored(self, node: int, known: dict[int, int]) -> int:
        """The node for the pair (inner, outer), where this one is for (outer, inner)."""
        if node not in known:
            section, kind, *arguments = self.nodes[node]
            if section == BEFORE:
                known[node] = node
            elif kind == "load":
                tensor, position, step = arguments
                step = {BY_OUTER: BY_INNER, BY_INNER: BY_OUTER}.get(step, step)
                section = OPENING if step == BY_OUTER else EARLIER
                known[node] = self.node(section, kind, tensor, position, step)
            else:
                known[node] = self.total(
                    (k, self._mirrored(a, known), self._mirrored(b, known)) for k, a, b in arguments
                )
        return known[node]


def _written(graph: _Graph, stores: list[Store]) -> Tape:
    """Each section loads first, so that a GPU has all its reads in flight at once."""
    work: list[list[int | Store]] = [[] for _ in _LOOP_OF]
    seen: set[int] = set()
    highest: defaultdict[tuple[Any, ...], int] = defaultdict(lambda: 1)  # Each function's order.

    def visit(node: int) -> None:
        if node not in seen:
            seen.add(node)
            for other in graph.reads(node):
                visit(other)
            section, kind, *arguments = graph.nodes[node]
            work[section].append(node)
            if kind == "series":
                highest[tuple(arguments[:2])] = max(highest[tuple(arguments[:2])], arguments[2])

    for store in stores:
        visit(store[2])
        work[max(graph.section(store[2]), _SECTION_OF[store[1][1]])].append(store)

    registers: dict[Any, int] = {ONE: ONE}
    functions = tuple(sorted({function[0] for _, function in highest}))
    sections, addends, count, starts = [], [], 0, {}
    for section, items in enumerate(work):
        starts[section], instructions = count, []
        is_load = {x for x in items if isinstance(x, int) and graph.nodes[x][1] == "load"}
        for item in sorted(items, key=lambda x: x not in is_load):
            if not isinstance(item, int):
                instructions.append(("store", item[0], *item[1], registers[item[2]]))
                continue
            _, kind, *arguments = graph.nodes[item]
            if kind == "series":
                argument, (name, parameter), order = arguments
                if (key := tuple(arguments[:2])) not in registers:
                    registers[key], count = count, count + highest[key] + 1
                    call = registers[argument], functions.index(name), highest[key], parameter
                    instructions.append((kind, *call))
                registers[item] = registers[key] + order
            elif kind != "sum":
                if kind == "total":
                    terms = [(k, registers[a], registers[b]) for k, a, b in arguments]
                    arguments = list(chain(*terms))
                registers[item], count = count, count + 1
                instructions.append((kind, *arguments))
        sums = []
        if section in (LATER, EARLIER, CLOSING):  # A loop ends here.
            count, loop = starts[_LOOP_OF[section]], _LOOP_OF[section]
            sums = [x for x in sorted(seen) if graph.nodes[x][1] == "sum"]
            sums = [x for x in sums if _LOOP_OF[graph.section(*graph.reads(x))] == loop]
        addends.append(tuple(registers[graph.reads(x)[0]] for x in sums))
        registers.update({x: count + k for k, x in enumerate(sums)})
        count += len(sums)
        sections.append(tuple(instructions))
    return Tape(tuple(sections), tuple(addends), functions)
