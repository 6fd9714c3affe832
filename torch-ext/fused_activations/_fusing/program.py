"""Writes a traced method out again as a function, with our call in place of its activation.

For Llama's MLP it comes to this, where the names c0, c1 and so on are constants:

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
"""

from __future__ import annotations

import math
import re
import sys
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from .._core.spec import Options, Spec
from . import calls
from .calls import Call, Saves
from .facts import FactKind
from .matching import Group, Matcher
from .source import Source
from .symbols import Slot, Step, Unproven
from .tracing import Tracer

_SAVE_THEIR_OPERANDS = ("silu", "gelu", "gelu_tanh", "pow", "square", "erf", "activate")


class Program(NamedTuple):
    run: Callable[..., Tensor]  # It takes the module, x, and whether `calls.decode` applies.
    details: str  # This says what runs and what it keeps, for the report.
    called_children: frozenset[str]  # It does the work of any other child itself.


class _Statement(NamedTuple):
    lines: tuple[str, ...]
    taken: bool | None = None  # For a branch, whose line is its test, the way that this path goes.


def write_program(function: Any, tracer: Tracer, saves_fp8: bool, for_dynamo: bool) -> Program:
    """With `for_dynamo`, the program spells out its `Call` instead of reading it from a constant.

    Under `dynamic=True`, Dynamo makes a symbol of each float that it reads from a constant, and
    starts again when the symbol turns out to be fixed. It renames a generated function's constants
    each time, and so would start again dozens of times.
    """
    source, paths = Source(function, tracer.facts), tracer.paths()
    writers = [_PathWriter(source, tracer, steps, saves_fp8, for_dynamo) for steps in paths]
    run = source.function(
        "fused(self, v0, decoding=False)", _merge([w.statements() for w in writers], set())
    )
    details = "; or, with other dtypes, ".join(sorted({writer.details() for writer in writers}))
    called = [step.target for path in paths for step in path if step.op == "child"]
    return Program(run, details, frozenset(tracer.fact(index).read.key for index in called))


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


class _PathWriter:
    """The statements for one way through the method."""

    def __init__(
        self, source: Source, tracer: Tracer, steps: list[Step], saves_fp8: bool, for_dynamo: bool
    ) -> None:
        self._source, self._steps, self._for_dynamo = source, steps, for_dynamo
        facts = {i: tracer.fact(s.target) for i, s in enumerate(steps) if s.op == "tensor"}
        plain = {i for i, fact in facts.items() if fact.kind is FactKind.TENSOR and fact.value}
        matcher = Matcher(steps, plain)
        self._group = group = matcher.find()
        fresh = all(map(matcher.is_fresh, group.sources))
        in_place = any(steps[i].mutates for i in group.members)

        # Our call waits until its result is first needed, so that it can join a linear layer.
        # Code that only reads the result's dtype gets a prediction. Steps that work in place do not
        # promote dtypes as the prediction assumes, so with them such a read counts as a need.
        users = matcher.users[group.members[-1]]
        self._user = user = next(i for i in users if in_place or steps[i].op != "dtype")
        takes_it = steps[user].inputs()[0] == group.members[-1] and not steps[user].kwargs
        feeds_linear = user == users[-1] and takes_it and matcher.is_fresh(user)
        self._joins = feeds_linear and group.is_gated()

        self._has_power = any(steps[i].op in ("pow", "square") for i in group.members)
        widens = self._has_power and not feeds_linear  # Autocast narrows a linear layer's input.
        saves = _what_to_save(group, steps, fresh, saves_fp8)
        self._call = Call(group.spec, saves, in_place, widens)
        # Two projections of one input have one dtype and device, which `decode` relies on.
        one_input = len({steps[i].inputs()[0] for i in group.sources if fresh}) == 1
        self._decodes = one_input and not (in_place or widens)

    def details(self) -> str:
        spec, saves = self._call.spec, self._call.saves
        if not self._group.is_gated():
            return f"{spec.activation}; keeps {saves.value}"
        kept = saves.value if saves is Saves.FP8 else "gate and up"
        if self._joins:
            return f"gated {spec.activation} with the down projection; keeps {kept}"
        return f"gated {spec.activation}; keeps {kept}, and the next layer may keep their product"

    def statements(self) -> list[_Statement]:
        statements = []
        replaced = {0, *self._group.members, *([self._user] if self._joins else [])}
        for index, step in enumerate(self._steps):
            if index == self._user:
                statements.append(_Statement(tuple(self._our_call())))
            if step.op == "branch":
                statements.append(_Statement((self._text(step.args[0]),), step.target))
            elif index not in replaced:
                statements.append(_Statement((self._repeat(index),)))
        return statements

    def _our_call(self) -> list[str]:
        name, (_, sources, members) = self._source.constant, self._group
        inputs = self._text(tuple(map(Slot, sources)))
        arguments = f"{self._text(self._call)}, {inputs}"
        own_steps = [self._repeat(index) for index in members]
        result = f"v{members[-1]}"
        call = f"{name(calls.activate)}({arguments})"
        if self._decodes:
            spec_text = name(sys.intern(repr(self._call.spec)))
            call = f"{name(calls.decode)}({arguments}, {spec_text}) if decoding else {call}"
        lines = [f"{result} = {call}", f"if {result} is None:"]
        lines = _indented(lines, own_steps)
        if not self._joins:
            return lines
        out, linear = f"v{self._user}", self._steps[self._user]
        arguments += f", {name(linear.target)}, {self._text(tuple(map(Slot, linear.inputs()[1:])))}"
        lines += [" = ".join([*(f"v{i}" for i in sources), "None"]), self._repeat(self._user)]
        joined = f"{name(calls.activate_and_project)}({arguments})"
        joined = f"{out} = {joined} if not decoding else None"
        return _indented([joined, f"if {out} is None:"], lines)

    def _repeat(self, index: int) -> str:
        """The line that does what a step did."""
        op, target, args, kwargs, *_ = self._steps[index]
        given = [*map(self._text, args), *(f"{k}={self._text(v)}" for k, v in kwargs.items())]
        if op == "return":
            return f"return {given[0]}"
        if op == "tensor":
            value = self._source.path(target)
        elif op == "dtype" and args[0] == Slot(self._group.members[-1]) and index < self._user:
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
        name, gate, up = self._source.constant, self._group.sources[0], self._group.sources[-1]
        first = f"{name(calls.dtype_of_power)}(v{gate})" if self._has_power else f"v{gate}.dtype"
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


def _what_to_save(group: Group, steps: list[Step], fresh: bool, saves_fp8: bool) -> Saves:
    if group.is_gated():
        return Saves.FP8 if saves_fp8 else Saves.INPUTS
    members = [steps[i] for i in group.members]
    if len(members) == 1 and members[0].op in ("relu", "sigmoid", "tanh"):
        return Saves.OUTPUT if members[0].op == "relu" else Saves.AS_TORCH
    for step in members:
        if step.op in _SAVE_THEIR_OPERANDS or (step.op == "mul" and len(step.inputs()) == 2):
            fresh = fresh or group.sources[0] in step.inputs()
    return Saves.INPUTS if fresh else Saves.COPY
