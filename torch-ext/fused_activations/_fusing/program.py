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
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from operator import attrgetter
from typing import Any, Callable, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.spec import Options, Spec
from .._mlp.settings import Keep
from . import adapted_calls, calls, lora
from .calls import Call, Saves
from .facts import Access, FactKind
from .matching import Group, Matcher
from .source import Source
from .symbols import Slot, Step, Unproven
from .tracing import Tracer

_SAVE_THEIR_OPERANDS = ("silu", "gelu", "gelu_tanh", "pow", "square", "erf", "activate")


class Program(NamedTuple):
    # It takes the module and x. If the method is nothing but the gated activation of a packed x, it
    # has the attributes `packed_spec`, a function that returns the spec, and `traced`, as below.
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
    writers = [_PathWriter(source, tracer, steps, keep, for_dynamo) for steps in paths]
    projects = all(writer.projects for writer in writers)
    for writer in writers:  # The paths must agree up to their branches.
        writer.projects = projects
    run = source.function("fused(self, v0)", _merge([w.statements() for w in writers], set()))

    def details(module: nn.Module) -> str:
        return "; or, with other dtypes, ".join(sorted({each.details(module) for each in writers}))

    called = {tracer.path(step.target) for path in paths for step in path if step.op == "child"}
    reached = {tracer.path(f.read.parent) for f in tracer.facts if f.read.access is Access.FORWARD}
    if len(writers) == 1 and (spec := writers[0].packed_spec()):
        run.packed_spec = source.function("packed_spec()", [f"return {spec}"])
        run.traced = frozenset(reached)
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
    """The statements for one way through the method."""

    def __init__(
        self, source: Source, tracer: Tracer, steps: list[Step], keep: Keep, for_dynamo: bool
    ) -> None:
        self._source, self._steps, self._for_dynamo = source, steps, for_dynamo
        facts = {i: tracer.fact(s.target) for i, s in enumerate(steps) if s.op == "tensor"}
        plain = {i for i, fact in facts.items() if fact.kind is FactKind.TENSOR and fact.value}
        matcher = Matcher(steps, plain, _lora_layers(tracer, steps))
        self._group = group = matcher.find()
        in_place = any(steps[i].mutates for i in group.members)
        fresh = all(map(matcher.is_fresh, group.sources))
        saves = _what_to_save(group, steps, fresh)

        # Our call waits until its result is first needed, so that it can join a linear layer.
        # Code that only reads the result's dtype gets a prediction. Steps that work in place do not
        # promote dtypes as the prediction assumes, so with them such a read counts as a need.
        users = matcher.users[group.members[-1]]
        self._user = user = next(i for i in users if in_place or steps[i].op != "dtype")
        feeds_linear = user == users[-1] and matcher.is_plain_linear(user, group.members[-1])
        self._joins = feeds_linear and (saves is Saves.INPUTS or (saves is Saves.OUTPUT and fresh))

        self._has_power = any(steps[i].op in ("pow", "square") for i in group.members)
        widens = self._has_power and not feeds_linear  # Autocast narrows a linear layer's input.
        self._adapted_call = Call(group.spec, saves, keep, in_place, widens)
        if not (self._joins or (keep is Keep.FP8 and group.is_gated())):
            keep = Keep.PROJECTIONS
        self._call = Call(group.spec, saves, keep, in_place, widens)

        # The projections can wait for our call too, unless their operands could change meanwhile.
        meanwhile = [steps[i] for i in range(min(group.sources), user) if i not in group.members]
        linears = [steps[i] for i in (*group.sources, *[user] * self._joins)]
        self.projects = (
            all(map(matcher.is_plain_linear, group.sources))
            and len({steps[i].inputs()[0] for i in group.sources}) == 1
            and all(step.target is linears[0].target for step in linears)
            and not any(step.mutates or step.op == "child" for step in meanwhile)
            and (self._joins or saves is Saves.INPUTS)
        )

        # LoRA layers are read on each call, since their switches change often.
        layers = (*group.sources, user)
        self._lora = {i: tracer.path(steps[i].target) for i in layers if i in matcher.lora_layers}
        feeds_projection = users == [user] and matcher.is_projection(user, group.members[-1])
        self._adapts_down = feeds_projection and user in self._lora and saves is Saves.INPUTS
        between = {*range(min(group.sources), user)} - {*group.sources, *group.members}
        self._adapts_all = (
            bool(self._lora and feeds_projection)
            and all(map(matcher.is_projection, group.sources))
            and len({steps[i].inputs()[0] for i in group.sources}) == 1
            and all(i in self._lora or steps[i].target is F.linear for i in layers)
            and all(steps[i].op in ("tensor", "t") for i in between)
        )

    def packed_spec(self) -> str | None:
        """The source of the spec, if the method does nothing but activate a packed x."""
        is_all = self._group.sources == (0,) and len(self._steps) == len(self._group.members) + 2
        return self._text(self._call.spec) if is_all and self._call.spec.layout else None

    def details(self, module: nn.Module) -> str:
        layers = {path: attrgetter(path)(module) for path in self._lora.values()}
        obstacles = {path: adapted_calls.obstacle_to_whole(it) for path, it in layers.items()}
        called = [f" ({path} is called, because {why})" for path, why in obstacles.items() if why]
        keep = self._adapted_call.keep
        if self._adapts_all and not called:
            return self._phrase(True, True, keep, "the projections and their LoRA")
        down = layers.get(self._lora.get(self._user, ""))
        if self._adapts_down and not isinstance(lora.read(down), str):
            phrase = self._phrase(False, True, keep, "the down projection's LoRA")
        else:
            phrase = self._phrase(self.projects, self._joins, self._call.keep)
        return phrase + "".join(called[:1])

    def _phrase(self, projects: bool, joins: bool, keep: Keep, joined: str = "") -> str:
        gated = self._group.is_gated()
        name = f"{'gated ' * gated}{self._call.spec.activation}"
        if not (gated or projects or joins):
            return f"{name}; keeps {self._call.saves.value}"
        kept = ("gate and up" if gated else "its projection") + " in FP8" * (keep is Keep.FP8)
        if projects and joins:
            kept = "only its input" if keep is Keep.INPUT else kept
            return f"{name} with all {joined or 'the projections'}; keeps {kept}"
        if joins:
            return f"{name} with {joined or 'the down projection'}; keeps {kept}"
        name += f" with the projection{'s' * gated} before it" * projects
        result = "their product" if gated else "its result"
        return f"{name}; keeps {kept}, and the next layer may keep {result}"

    def statements(self) -> list[_Statement]:
        statements = []
        replaced = {0, *self._group.members}
        replaced |= {self._user} if self._joins or self._adapts_down or self._adapts_all else set()
        replaced |= {*self._group.sources} if self.projects or self._adapts_all else set()
        for index, step in enumerate(self._steps):
            if index == self._user:
                adapts = self._adapts_all or self._adapts_down
                lines = self._our_adapted_call() if adapts else self._our_call(self.projects)
                statements.append(_Statement(tuple(lines)))
            if step.op == "branch":
                statements.append(_Statement((self._text(step.args[0]),), step.target))
            elif index not in replaced:
                statements.append(_Statement((self._repeat(index),)))
        return statements

    def _our_call(self, projects: bool) -> list[str]:
        """From the activation alone outwards, each call falls back on the lines before it."""
        name, (_, sources, members) = self._source.constant, self._group
        call, inputs = self._text(self._call), self._slots(sources)
        result, down = members[-1], self._steps[self._user].inputs()[1:] if self._joins else []
        own_steps = [self._repeat(index) for index in members]
        lines = _attempt(result, f"{name(calls.activate)}({call}, {inputs})", own_steps)
        if self._joins:
            result, linear = self._user, name(self._steps[self._user].target)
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
        name, sources, user = self._source.constant, self._group.sources, self._user
        call, projects = self._text(self._adapted_call), self.projects and not self._adapts_down
        lines = self._our_call(projects)
        if not self._joins:
            lines += [" = ".join([*(f"v{i}" for i in sources), "None"]), self._repeat(user)]
        if self._adapts_down:
            arguments = f"{call}, {self._slots(sources)}, {self._layer(user)}"
            lines = _attempt(user, f"{name(adapted_calls.activate_and_adapt)}({arguments})", lines)
        if (self.projects or self._adapts_all) and not projects:
            lines = [*map(self._repeat, sorted(sources)), *lines]
        if self._adapts_all:
            x, up_first = self._steps[sources[0]].inputs()[0], sources[0] > sources[-1]
            arguments = (
                f"{call}, v{x}, ({', '.join(map(self._layer, (*sources, user)))}), {up_first}"
            )
            lines = _attempt(user, f"{name(adapted_calls.adapted_mlp)}({arguments})", lines)
        return lines

    def _layer(self, index: int) -> str:
        step = self._steps[index]
        return (
            self._source.path(step.target)
            if index in self._lora
            else self._slots(step.inputs()[1:])
        )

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
        if self.projects:
            x = self._steps[gate].inputs()[0]
            return f"{name(calls.dtype_after)}(v{x}, True, {self._has_power})"
        first = f"{name(calls.dtype_after)}(v{gate}, False, {self._has_power})"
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


def _lora_layers(tracer: Tracer, steps: list[Step]) -> set[int]:
    """The tracer has asked for the forward of each child that is not excluded."""
    allowed = {fact.read.parent for fact in tracer.facts if fact.read.access is Access.FORWARD}
    return {
        i
        for i, step in enumerate(steps)
        if step.op == "child" and step.target in allowed and not step.kwargs
        if [*map(type, step.args)] == [Slot] and lora.is_lora_layer(tracer.fact(step.target).value)
    }


def _what_to_save(group: Group, steps: list[Step], fresh: bool) -> Saves:
    if group.is_gated():
        return Saves.INPUTS
    members = [steps[i] for i in group.members]
    if len(members) == 1 and members[0].op in ("relu", "sigmoid", "tanh"):
        return Saves.OUTPUT if members[0].op == "relu" else Saves.AS_TORCH
    for step in members:
        if step.op in _SAVE_THEIR_OPERANDS or (step.op == "mul" and len(step.inputs()) == 2):
            fresh = fresh or group.sources[0] in step.inputs()
    return Saves.INPUTS if fresh else Saves.COPY
