"""Writes a traced method out again as a function, with our call in place of its activation.

For Llama's MLP it comes to this, where the names c0, c1 and so on are constants:

    v8 = mlp_from_input(call, (False, False), linear, (v0, the three weights))
    if v8 is None:
        v2 = linear(v0, gate_proj's weight, None)
        v5 = linear(v0, up_proj's weight, None)
        v8 = activate_and_project(call, (v2, v5), linear, (down_proj's weight,))
        if v8 is None:
            v6 = activate(call, (v2, v5))
            if v6 is None:
                v3 = silu(v2)
                v6 = mul(v3, v5)
            v8 = linear(v6, down_proj's weight, None)
    return v8

Where it calls a child as a module, it then checks that the child has changed nothing that the rest
depends on (see resumption.py).
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from functools import partial
from itertools import chain
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn

from ..._core.spec import Options, Spec
from ..._host.checkpointing import repeatable
from ..._mlp.settings import Keep
from ..trace.facts import MODULE, Access
from ..trace.symbols import Slot, Step, Unproven
from ..trace.tracing import Tracer
from . import adapted_calls, calls
from .calls import Call
from .guards import write_recheck
from .placement import Placement
from .resumption import objects_among, resumer
from .source import Source


class Program(NamedTuple):
    # It takes the module and x. If the method is nothing but the gated activation of a packed x, it
    # has the attributes `packed_call`, a function that returns the `Call`, and `read`, the names of
    # the module's attributes that it reads.
    run: Callable[..., Tensor]
    details: Callable[[nn.Module], str]  # For the report: what would run now, and what it keeps.
    called: frozenset[str]  # These are the paths of the modules under its own that it calls,
    traced: frozenset[str]  # and of those whose work it does itself.


class _Statement(NamedTuple):
    lines: tuple[str, ...]
    taken: bool | None = None  # For a branch, whose line is its test, the way that this path goes.


def write_program(function: Any, tracer: Tracer, keep: Keep, for_dynamo: bool) -> Program:
    """With `for_dynamo`, the program spells out its `Call` instead of reading it from a constant.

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
    writers = [_PathWriter(source, tracer, steps, keep, for_dynamo, recheck) for steps in paths]
    projects = all(writer.place.projects for writer in writers)
    for writer in writers:  # The paths must agree up to their branches.
        writer.place.projects = projects
    body = _merge([writer.statements() for writer in writers], set())
    run = source.function("fused(self, v0)", head + body)

    def details(module: nn.Module) -> str:
        return "; or, with other dtypes, ".join(sorted({each.details(module) for each in writers}))

    called = {tracer.path(step.target) for path in paths for step in path if step.op == "child"}
    reached = {tracer.path(f.read.parent) for f in tracer.facts if f.read.access is Access.FORWARD}
    if len(writers) == 1 and (call := writers[0].packed_call()):
        run.packed_call = source.function("packed_call()", [f"return {call}"])
        run.read = frozenset([f.read.key for f in tracer.facts if f.read.parent == MODULE])
    return Program(run, details, frozenset(called), frozenset(reached - called))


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


def _attempt(result: int, call: str, otherwise: list[str]) -> list[str]:
    """Lines that make one of our calls, and run `otherwise` if it returns None."""
    return _indented([f"v{result} = {call}", f"if v{result} is None:"], otherwise)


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
        for_dynamo: bool,
        recheck: Any,
    ) -> None:
        self._source, self._steps, self._for_dynamo = source, steps, for_dynamo
        self._checked_calls, self._recheck = tracer.calls_before_last_read(), recheck
        self.place = Placement(tracer, steps, keep)

    def packed_call(self) -> str | None:
        """The source of our call's settings, if the method does nothing but activate a packed x."""
        (spec, sources, members), steps = self.place.group, self._steps
        is_all = sources == (0,) and len(steps) == len(members) + 2
        return self._text(self.place.call) if is_all and spec.layout else None

    def details(self, module: nn.Module) -> str:
        reads = {i: [f"return {self._layer(i)}"] for i in self.place.lora}
        function = partial(self._source.function, "layer(self)")
        return self.place.details({i: function(body)(module) for i, body in reads.items()})

    def statements(self) -> list[_Statement]:
        place, statements = self.place, []
        adapts, replaced = place.adapts_all or place.adapts_down, {0, *place.group.members}
        replaced |= {place.user} if place.joins or adapts else set()
        replaced |= {*place.group.sources} if place.projects or place.adapts_all else set()
        for index, step in enumerate(self._steps):
            if index == place.user:
                lines = self._our_adapted_call() if adapts else self._our_call(place.projects)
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

    def _our_call(self, projects: bool) -> list[str]:
        """From the activation alone outwards, each call falls back on the lines before it."""
        name, (_, sources, members) = self._source.constant, self.place.group
        call, inputs = self._text(self.place.call), self._slots(sources)
        result, user = members[-1], self.place.user
        down = self._steps[user].inputs()[1:] if self.place.joins else []
        own_steps = [self._repeat(index) for index in members]
        lines = _attempt(result, f"{name(calls.activate)}({call}, {inputs})", own_steps)
        if self.place.joins:
            result, linear = user, name(self._steps[user].target)
            lines += [" = ".join([*(f"v{i}" for i in sources), "None"]), self._repeat(result)]
            arguments = f"{call}, {inputs}, {linear}, {self._slots(down)}"
            lines = _attempt(result, f"{name(calls.activate_and_project)}({arguments})", lines)
        if projects:
            projections = [self._steps[i] for i in sources]
            operands = [step.inputs() for step in projections]  # Each is x, a weight and any bias.
            weights = [weight for _, weight, *_ in operands]
            biases = [bias for _, _, *rest in operands for bias in rest]
            biased = tuple([len(each) == 3 for each in operands])
            tensors = self._slots([operands[0][0], *weights, *biases, *down])
            arguments = f"{call}, {biased}, {name(projections[0].target)}, {tensors}"
            lines = [*map(self._repeat, sorted(sources)), *lines]
            lines = _attempt(result, f"{name(calls.mlp_from_input)}({arguments})", lines)
        return lines

    def _our_adapted_call(self) -> list[str]:
        """`_our_call`, with the attempts that take LoRA layers around it."""
        name, place = self._source.constant, self.place
        call, sources, user = self._text(place.adapted_call), place.group.sources, place.user
        projects = place.projects and not place.adapts_down
        lines = self._our_call(projects)
        if not place.joins:
            lines += [" = ".join([*(f"v{i}" for i in sources), "None"]), self._repeat(user)]
        if place.adapts_down:
            arguments = f"{call}, {self._slots(sources)}, {self._layer(user)}"
            lines = _attempt(user, f"{name(adapted_calls.activate_and_adapt)}({arguments})", lines)
        if (place.projects or place.adapts_all) and not projects:
            calling = [[self._repeat(i), *self._check_after(i)] for i in sorted(sources)]
            lines = [*chain(*calling), *lines]
        if place.adapts_all:
            x, layers = self._steps[sources[0]].inputs()[0], map(self._layer, (*sources, user))
            arguments = f"{call}, v{x}, ({', '.join(layers)}), {sources[0] > sources[-1]}"
            lines = _attempt(user, f"{name(adapted_calls.adapted_mlp)}({arguments})", lines)
        return lines

    def _layer(self, index: int) -> str:
        """The source for a projection: a LoRA layer itself, or a plain one's weight and bias."""
        step = self._steps[index]
        if index in self.place.lora:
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
        elif (
            op == "dtype"
            and args[0] == Slot(self.place.group.members[-1])
            and index < self.place.user
        ):
            value = self._predicted_dtype()
        elif op == "dtype":
            value = f"{given[0]}.dtype"
        elif isinstance(target, str):
            value = f"{given[0]}.{target}({', '.join(given[1:])})"
        else:
            callee = self._source.path(target) if op == "child" else self._source.constant(target)
            value = f"{callee}({', '.join(given)})"
        return f"v{index} = {value}"

    def _predicted_dtype(self) -> str:
        """An expression for the dtype of the group's result, which is still to be computed."""
        name, gate, up = (
            self._source.constant,
            self.place.group.sources[0],
            self.place.group.sources[-1],
        )
        if self.place.projects:
            x = self._steps[gate].inputs()[0]
            return f"{name(calls.dtype_after)}(v{x}, True, {self.place.has_power})"
        first = f"{name(calls.dtype_after)}(v{gate}, False, {self.place.has_power})"
        return f"{name(torch.promote_types)}({first}, v{up}.dtype)"

    def _text(self, value: Any) -> str:
        if isinstance(value, Slot):
            return f"v{value.step}"
        if type(value) in (tuple, list):
            items = "".join(f"{self._text(item)}, " for item in value)
            return f"({items})" if type(value) is tuple else f"[{items}]"
        if self._for_dynamo and isinstance(value, (Call, Spec, Options)):
            return f"{self._source.constant(type(value))}{self._text(tuple(value))}"
        is_finite_float = type(value) is float and math.isfinite(value)
        if is_finite_float or type(value) in (type(None), type(...), bool, int, str, slice):
            return repr(value)
        return self._source.constant(value)
