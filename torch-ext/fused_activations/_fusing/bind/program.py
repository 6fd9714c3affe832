"""Writes a traced method out again as a function, with our call in place of its activation.

For Llama's MLP it comes to this. Each `route` is remembered, and so costs one test (see routes.py):

    tensors = (v0, the three weights)
    route = runner.route = from_input.route(request, tensors, 1)
    if route.reach is INPUT:
        v8 = route.run(tensors)[0]
    else:
        v2 = linear(v0, gate_proj's weight, None)
        v5 = linear(v0, up_proj's weight, None)
        the same for `from_projections`, whose last resort is silu, mul and linear
    return v8

Where it calls a child as a module, it then checks that the child has changed nothing that the rest
depends on (see resumption.py).
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn

from ..._core.spec import Options, Spec
from ..._host.checkpointing import repeatable
from ..._mlp.settings import Keep
from ..._runtime.binding import Binder
from ..peers.lora import Layer, Site
from ..trace.facts import MODULE, Access
from ..trace.symbols import METADATA, Slot, Step, Unproven
from ..trace.tracing import Tracer
from . import routes
from .adapters import Reader
from .guards import write_recheck
from .placement import Placement
from .resumption import objects_among, resumer
from .routes import Call, Reach
from .source import Source


class Program(NamedTuple):
    # It takes the module, x, and a runner in which to note its route. If the method is nothing but
    # an activation of x, packed or not, it has the attributes `only_call`, a function that
    # returns the `Call`, and `read`, the names of the module's attributes that it reads.
    run: Callable[..., Tensor]
    details: Callable[[nn.Module, Reach | None], str]  # For the report: see `Placement.details`.
    called: frozenset[str]  # These are the paths of the modules under its own that it calls,
    traced: frozenset[str]  # of those whose work it does itself,
    taken: frozenset[str]  # and of the layers that it calls only if it cannot do their work.


class _Statement(NamedTuple):
    lines: tuple[str, ...]
    taken: bool | None = None  # For a branch, whose line is its test, the way that this path goes.


def write_program(
    function: Any, tracer: Tracer, keep: Keep, may_decline: bool, for_dynamo: bool
) -> Program:
    """If it `may_decline`, the program runs the method's own steps on batches that would lose.

    With `for_dynamo`, the program spells out its `Call` instead of reading it from a constant.

    Under `dynamic=True`, Dynamo makes a symbol of each float that it reads from a constant, and
    starts again when the symbol turns out to be fixed. It renames a generated function's constants
    each time, and so would start again dozens of times.
    """
    source, paths = Source(function, tracer.facts), tracer.paths()
    recheck, head = None, []
    if tracer.calls_before_last_read():
        objects = objects_among(tracer.facts)
        recheck = write_recheck(function, tracer.facts, objects), resumer(function, tracer)
        head = [f"objects = (v0, {', '.join(map(source.path, objects))})"]
    shared: Any = keep, may_decline, for_dynamo, recheck, {}
    writers = [_PathWriter(source, tracer, steps, *shared) for steps in paths]
    projects = all(writer.place.projects for writer in writers)
    for writer in writers:  # The paths must agree up to their branches.
        writer.place.projects = projects
    body = _merge([writer.statements() for writer in writers], set())
    run = source.function("fused(self, v0, runner=None)", head + body)

    def details(module: nn.Module, reach: Reach | None) -> str:
        phrases = {each.details(module, reach) for each in writers}
        return "; or, with other dtypes, ".join(sorted(phrases))

    called = {tracer.path(step.target) for path in paths for step in path if step.op == "child"}
    reached = {tracer.path(f.read.parent) for f in tracer.facts if f.read.access is Access.FORWARD}
    if len(writers) == 1 and (call := writers[0].only_call()):
        run.only_call = source.function("only_call()", [f"return {call}"])
        run.read = frozenset([f.read.key for f in tracer.facts if f.read.parent == MODULE])
    taken = frozenset([path for each in writers for path in each.place.taken_layers()])
    return Program(run, details, frozenset(called), frozenset(reached - called), taken)


def _merge(paths: list[list[_Statement]], alive: set[str]) -> list[str]:
    """Join paths into one body with branches, in which each value is freed after its last use."""
    lines: list[str] = []
    while True:
        statement = paths[0][0]
        if any(path[0].lines != statement.lines for path in paths):
            raise Unproven("computes another activation in each of its branches")
        needed = _variables([line for path in paths for s in path for line in s.lines])
        if alive - needed:
            lines.append(" = ".join([*sorted(alive - needed), "None"]))
        alive = alive & needed | _variables(statement.lines)
        if statement.taken is not None:
            yes, no = ([p[1:] for p in paths if p[0].taken is way] for way in (True, False))
            branch = _indented([f"if {statement.lines[0]}:"], _merge(yes, alive))
            return lines + branch + _merge(no, alive)
        lines += statement.lines
        paths = [path[1:] for path in paths]
        if not paths[0]:
            return lines


def _variables(lines: Any) -> set[str]:
    return set(re.findall(r"(?<![\w.'])v\d+\b(?!=)", "\n".join(lines)))


def _indented(head: list[str], body: list[str]) -> list[str]:
    return head + [f"    {line}" for line in body]


def _branches(cases: list[tuple[str, list[str]]], otherwise: list[str]) -> list[str]:
    lines = [
        _indented([f"{'el' * (i > 0)}if {test}:"], body) for i, (test, body) in enumerate(cases)
    ]
    return [*chain(*lines), *_indented(["else:"], otherwise)] if cases else otherwise


class _PathWriter:
    """The statements for one way through the method.

    `recheck` has the function that checks the facts after a child's call, and the one that resumes.
    """

    def __init__(
        self,
        source: Source,
        tracer: Tracer,
        steps: list[Step],
        keep: Keep,
        may_decline: bool,
        for_dynamo: bool,
        recheck: Any,
        sites: dict[Any, tuple[Binder[Any], Reader]],
    ) -> None:
        self._sites = sites
        self._source, self._steps, self._for_dynamo = source, steps, for_dynamo
        self._checked_calls, self._recheck = tracer.calls_before_last_read(), recheck
        self.place = Placement(tracer, steps, keep, may_decline)

    def only_call(self) -> str | None:
        """The source of our call's settings, if the method does nothing but activate x."""
        (_, sources, members), steps = self.place.group, self._steps
        is_all = sources == (0,) and len(steps) == len(members) + 2
        return self._text(self.place.call) if is_all else None

    def details(self, module: nn.Module, reach: Reach | None) -> str:
        reads = {i: [f"return {self._layer(i)}"] for i in self.place.layers}
        function = partial(self._source.function, "layer(self)")
        return self.place.details({i: function(body)(module) for i, body in reads.items()}, reach)

    def statements(self) -> list[_Statement]:
        place, statements = self.place, []
        adapts, replaced = place.adapts_all or place.adapts_down, {0, *place.group.members}
        replaced |= {place.user} if place.joins or adapts else set()
        replaced |= {*place.group.sources} if place.projects or place.adapts_all else set()
        for index, step in enumerate(self._steps):
            if index == place.user:
                lines = [*self._from_input(), "tensors = None"]
                lines += self._check_after(index) if adapts else []
                statements.append(_Statement(tuple(lines)))
            if step.op == "branch":
                statements.append(_Statement((self._text(step.args[0]),), step.target))
            elif index not in replaced:
                statements.append(_Statement((self._repeat(index), *self._check_after(index))))
        return statements

    def _check_after(self, index: int) -> list[str]:
        """The lines that follow a step, if it calls a child and something is read afterwards."""
        done = self._steps[: index + 1]
        calls = sum(step.op == "child" for step in done)
        if done[-1].op != "child" or calls > self._checked_calls:
            return []
        holds, resume, same_again = map(self._source.constant, (*self._recheck, repeatable))
        ways = tuple([step.target for step in done if step.op == "branch"])
        return [
            f"if not {same_again}({holds}, {holds}(self, objects)):",
            f"    return {resume}(self, objects, locals(), {index}, {calls}, {ways})",
        ]

    def _from_input(self) -> list[str]:
        """The lines for the projections that wait for our call, and for all that it may replace."""
        place, sources = self.place, self.place.group.sources
        tries_input = place.adapts_all or (place.projects and not place.adapts_down)
        lines = self._from_projections(after_input=tries_input)
        if place.projects or place.adapts_all:
            calls = [[self._repeat(i), *self._check_after(i)] for i in sorted(sources)]
            lines = [*chain(*calls), *lines]
        if not tries_input:
            return lines
        layers = (*sources, *[place.user] * (place.adapts_all or place.joins))
        result = place.user if place.user in layers else place.group.members[-1]
        choice = self._choose(routes.from_input, self._steps[sources[0]].inputs()[:1], layers)
        cases = [self._case(Reach.INPUT, f"v{result},")]
        if all(i in place.lora for i in layers):
            modules = ", ".join(map(self._layer, layers))
            cases.append(self._case(Reach.ALL_LORA, f"v{result}", f"tensors, {modules}"))
        return choice + _branches(cases, lines)

    def _from_projections(self, after_input: bool) -> list[str]:
        """With `after_input`, `from_input` comes first, and may have declined the batch."""
        place, (_, sources, members) = self.place, self.place.group
        user, hidden = place.user, members[-1]
        layers = (user,) if place.joins or place.adapts_down else ()
        activating = self._case(Reach.ACTIVATION, f"v{hidden},", f"tensors[:{len(sources)}]")
        lines = _branches([activating], [self._repeat(index) for index in members])
        free = " = ".join([*(f"v{i}" for i in sources), "tensors", "None"])
        if layers or place.adapts_all:
            lines += [free, self._repeat(user)]
        cases = [self._case(Reach.DOWN, f"v{user},")] if layers else []
        if place.adapts_down:
            test, body = self._case(Reach.DOWN_LORA, f"v{user}, v{hidden}")
            add = self._source.constant(routes.add_base_layer)
            cases.append(
                (test, [*body, free, f"v{user} = {add}({self._layer(user)}, v{user}, v{hidden})"])
            )
        choice = self._choose(routes.from_projections, sources, layers)
        if after_input and place.call.declines_small_batches:
            declined = self._source.constant(routes.SMALL_BATCH)
            choice = _indented([f"if route is not {declined}:"], choice)
        return choice + _branches(cases, lines)

    def _choose(self, choose: Any, inputs: Sequence[int], layers: Sequence[int]) -> list[str]:
        """The lines that set `tensors` and `route`, for those steps' results and layers."""
        name, call = self._source.constant, self.place.call
        # The paths through a method must write the same lines up to their branches.
        site = Site.INPUT if choose is routes.from_input else Site.PROJECTIONS
        binder, reader = self._sites.setdefault((choose, *inputs), (Binder(choose), Reader(site)))
        target = "route" if self._for_dynamo else "route = runner.route"
        route = f"{target} = {name(binder)}.route({{}}, tensors, {len(inputs)})".format
        is_small = "route.min_elements and tensors[0].numel() < route.min_elements"
        decline = f"if {is_small}: {target} = {name(routes.SMALL_BATCH)}"
        by_size = [decline] if call.declines_small_batches else []
        if any(i in self.place.layers for i in layers):
            read = f"{name(reader)}.read(v{inputs[0]}, {', '.join(map(self._layer, layers))})"
            otherwise = f" if layers else {name(routes.UNFUSED)}" * (site is Site.INPUT)
            lines = [f"layers, tensors = {read}", f"tensors = {self._slots(inputs)} + tensors"]
            return [*lines, route(f"({self._text(call)}, layers)") + otherwise, *by_size]
        operands = [self._steps[i].inputs()[1:] for i in layers]
        states = tuple([Layer(len(each)) for each in operands])
        request = self._text((call, states)) if self._for_dynamo else name((call, states))
        return [f"tensors = {self._slots([*inputs, *chain(*operands)])}", route(request), *by_size]

    def _case(self, reach: Reach, results: str, tensors: str = "tensors") -> tuple[str, list[str]]:
        return f"route.reach is {self._source.constant(reach)}", [
            f"{results} = route.run({tensors})"
        ]

    def _layer(self, index: int) -> str:
        """The source for a projection: a module that is read, or a plain one's weight and bias."""
        step = self._steps[index]
        if index in self.place.layers:
            return self._source.path(step.target)
        return self._slots(step.inputs()[1:])

    def _slots(self, indices: Iterable[int]) -> str:
        return self._text(tuple(map(Slot, indices)))

    def _repeat(self, index: int) -> str:
        """The line that does what a step did."""
        op, target, args, kwargs, *_ = self._steps[index]
        given = [*map(self._text, args), *(f"{k}={self._text(v)}" for k, v in kwargs.items())]
        if op == "return":
            return f"return {given[0]}"
        if op == "tensor":
            value = self._source.path(target)
        elif op in METADATA:
            is_to_come = args[0] == Slot(self.place.group.members[-1]) and index < self.place.user
            value = self._predicted(op) if is_to_come else f"{given[0]}.{op}"
        elif isinstance(target, str):
            value = f"{given[0]}.{target}({', '.join(given[1:])})"
        else:
            callee = self._source.path(target) if op == "child" else self._source.constant(target)
            value = f"{callee}({', '.join(given)})"
        return f"v{index} = {value}"

    def _predicted(self, attribute: str) -> str:
        """An expression for that attribute of the group's result, which is still to be computed."""
        name, sources = self._source.constant, self.place.group.sources
        gate, up = sources[0], sources[-1]
        known = self._steps[gate].inputs()[0] if self.place.projects else gate
        if attribute == "device":
            return f"v{known}.device"
        if self.place.projects:
            return f"{name(routes.dtype_after)}(v{known}, True, {self.place.has_power})"
        first = f"{name(routes.dtype_after)}(v{gate}, False, {self.place.has_power})"
        return f"{name(torch.promote_types)}({first}, v{up}.dtype)"

    def _text(self, value: Any) -> str:
        if isinstance(value, Slot):
            return f"v{value.step}"
        if type(value) in (tuple, list):
            items = "".join(f"{self._text(item)}, " for item in value)
            return f"({items})" if type(value) is tuple else f"[{items}]"
        if self._for_dynamo and isinstance(value, (Call, Layer, Spec, Options)):
            return f"{self._source.constant(type(value))}{self._text(tuple(value))}"
        is_finite_float = type(value) is float and math.isfinite(value)
        if is_finite_float or type(value) in (type(None), type(...), bool, int, str, slice):
            return repr(value)
        return self._source.constant(value)
