"""Decides how much of a traced path our call takes over: the activation, or its projections too."""

from __future__ import annotations

import torch.nn.functional as F
from torch import nn

from ..._mlp.settings import Keep
from ..peers import linears, lora
from ..peers.lora import Site
from ..trace.facts import Access, FactKind
from ..trace.matching import Group, Matcher
from ..trace.symbols import METADATA, Slot, Step
from ..trace.tracing import Tracer
from .routes import Call, Reach, Saves

_SAVE_THEIR_OPERANDS = {"silu", "gelu", "gelu_tanh", "pow", "square", "erf", "activate"}
_SAVE_THEIR_OPERANDS |= {"softplus", "leaky_relu", "threshold", "sin", "cos"}
_WIDENED_BY_AUTOCAST = ("pow", "square", "softplus")
BITSANDBYTES_RAN = "bitsandbytes took its last call, which had few tokens or another dtype"


class Placement:
    """Our call stands where the `user` step did, which is the first to need the group's result.

    Attributes:
        joins: Whether the call also does the work of that step, a plain linear layer.
        projects: Whether it also does the work of the plain linear layers before the group.
        layers: For each of those steps that is a call of a module instead, that module's path. It
            is a LoRA layer, or a linear layer that has 4 bits or hooks.
        lora: The steps among those that call a LoRA layer.
        adapts_down: Whether it tries to take the user's adapters.
        adapts_all: Whether it tries to take the whole MLP, with all its adapters.
    """

    def __init__(self, tracer: Tracer, steps: list[Step], keep: Keep, may_decline: bool) -> None:
        facts = {i: tracer.fact(s.target) for i, s in enumerate(steps) if s.op == "tensor"}
        plain = {i for i, fact in facts.items() if fact.kind is FactKind.TENSOR and fact.value}
        classes = _layers(tracer, steps)
        matcher = Matcher(steps, plain, {*classes}, bool(tracer.listed))
        self.group = group = matcher.find()
        members = [steps[i] for i in group.members]
        in_place, narrows = any(step.mutates for step in members), members[-1].op == "to"
        fresh = all(map(matcher.is_fresh, group.sources))
        saves = _what_to_save(group, steps, fresh)

        # Our call waits until its result is first needed, so that it can join a linear layer.
        # Code that only reads the result's dtype gets a prediction. Steps that work in place or end
        # in a conversion do not promote dtypes as that assumes, so then such a read is a need.
        users = matcher.users[group.members[-1]]
        needs = [i for i in users if in_place or narrows or steps[i].op not in METADATA]
        self.user = user = needs[0]
        feeds_linear = user == users[-1] and matcher.is_plain_linear(user, group.members[-1])
        self.joins = feeds_linear and (saves is Saves.INPUTS or (saves is Saves.OUTPUT and fresh))

        self.has_power = not narrows and any(s.op in _WIDENED_BY_AUTOCAST for s in members)
        widens = self.has_power and not feeds_linear  # Autocast narrows a linear layer's input.
        spec = group.spec._replace(in_float32=narrows or _may_overflow(group, self.has_power))
        plain_layers = [steps[i] for i in (*group.sources, user) if matcher.is_plain_linear(i)]
        is_one_kernel_of_torchs = len(members) == 1 and members[0].op != "activate"
        self.call = Call(
            spec, len(group.sources), saves, keep,
            alike=in_place or narrows, widens=widens, up_first=group.sources[0] > group.sources[-1],
            serves_float64=matcher.holds_in_float64(group),
            declines_small_batches=may_decline and is_one_kernel_of_torchs,
            linear=plain_layers[-1].target if plain_layers else None,
        )  # fmt: skip

        # The projections can wait for our call too, unless their operands could change meanwhile.
        meanwhile = [steps[i] for i in range(min(group.sources), user) if i not in group.members]
        taken = [steps[i] for i in (*group.sources, *[user] * self.joins)]
        self.projects = (
            all(map(matcher.is_plain_linear, group.sources))
            and len({steps[i].inputs()[0] for i in group.sources}) == 1
            and all(step.target is taken[0].target for step in taken)
            and not any(step.mutates or step.op == "child" for step in meanwhile)
            and (self.joins or saves is Saves.INPUTS)
        )

        # LoRA's switches change often, and so have a guard of their own, which needs no new trace.
        layers = (*group.sources, user)
        self.layers = {i: tracer.path(steps[i].target) for i in layers if i in classes}
        self.lora = {i for i in self.layers if lora.is_lora_layer(classes[i])}
        feeds_projection = users == [user] and matcher.is_projection(user, group.members[-1])
        self.adapts_down = feeds_projection and user in self.lora and saves is Saves.INPUTS
        between = {*range(min(group.sources), user)} - {*group.sources, *group.members}
        self.adapts_all = (
            bool((self.lora or (self.layers and not self.projects)) and feeds_projection)
            and all(map(matcher.is_projection, group.sources))
            and len({steps[i].inputs()[0] for i in group.sources}) == 1
            and all(i in self.layers or steps[i].target is F.linear for i in layers)
            and all(steps[i].op in ("tensor", "t") for i in between)
        )

    def taken_layers(self) -> set[str]:
        """The paths of the `layers` whose work our call tries to do."""
        steps = self.layers if self.adapts_all else [self.user] * self.adapts_down
        return {self.layers[i] for i in steps}

    def details(self, layers: dict[int, nn.Module], reach: Reach | None) -> str:
        """For the report. `layers` has the module itself for each step in `self.layers`.

        `reach` is that of the last call's route, or None to say what the next one would take.
        """
        whys = {self.layers[i]: lora.why_it_is_called(m, Site.INPUT) for i, m in layers.items()}
        called = [f" ({path} is called, because {why})" for path, why in whys.items() if why][:1]
        if reach is Reach.NOTHING and self.call.saves is not Saves.AS_TORCH:
            return "its last call ran the original forward's steps, which alone took its tensors"
        if reach is Reach.SMALL_BATCH:
            return "its last call ran the original forward's steps, which are faster on few tokens"
        quantized = sum(map(lora.is_quantized, layers.values())) > len(self.group.sources)
        expected = self._expected_reach(layers, bool(called), quantized)
        if reach is None:
            reach = expected
        if reach is Reach.INPUT:
            joined = f"the {'4-bit ' * quantized}projections{' and their LoRA' * bool(self.lora)}"
            return self._phrase(True, joined if self.adapts_all or self.joins else "")
        if expected is Reach.INPUT:
            unsuited = "its last call's tensors did not suit the whole operation"
            called = [f" ({BITSANDBYTES_RAN if quantized else unsuited})"]
        joined = "the down projection's LoRA" if self.adapts_down else "the down projection"
        joined = f"the first projections' and {joined}" if reach is Reach.ALL_LORA else joined
        has_down = reach in (Reach.DOWN, Reach.DOWN_LORA, Reach.ALL_LORA)
        return self._phrase(False, joined * has_down) + "".join(called)

    def _expected_reach(
        self, layers: dict[int, nn.Module], calls_any: bool, quantized: bool
    ) -> Reach:
        """That of a call with ordinary tensors."""
        if not calls_any if self.adapts_all else self.projects and not self.adapts_down:
            return Reach.INPUT
        taken = [i for i in self.lora if not lora.why_it_is_called(layers[i], Site.PROJECTIONS)]
        if self.adapts_all and quantized and len(taken) == len(layers):
            return Reach.ALL_LORA
        takes_lora = self.adapts_down and self.user in taken
        return Reach.DOWN if self.joins or takes_lora else Reach.ACTIVATION

    def _phrase(self, projects: bool, joined: str) -> str:
        """`joined` names the layers of a route that includes the down projection."""
        gated, keep = (
            self.group.is_gated(),
            self.call.keep if joined else self.call.keep_without_down(),
        )
        name = f"{'gated ' * gated}{self.call.spec.activation}"
        if not (gated or projects or joined):
            return f"{name}; keeps {self.call.saves.value}"
        kept = ("gate and up" if gated else "its projection") + " in FP8" * (keep is Keep.FP8)
        if projects and joined:
            kept = "only its input" if keep is Keep.INPUT else kept
            return f"{name} with all {joined}; keeps {kept}"
        if joined:
            return f"{name} with {joined}; keeps {kept}"
        name += f" with the projection{'s' * gated} before it" * projects
        result = "their product" if gated else "its result"
        return f"{name}; keeps {kept}, and the next layer may keep {result}"


def _layers(tracer: Tracer, steps: list[Step]) -> dict[int, type]:
    """The class for each step that calls a layer which lora.py may be able to read."""
    # The tracer has asked for the forward of each child that is not excluded.
    allowed = {fact.read.parent for fact in tracer.facts if fact.read.access is Access.FORWARD}
    classes = {
        i: tracer.fact(step.target).value
        for i, step in enumerate(steps)
        if step.op == "child" and step.target in allowed and not step.kwargs
        if [*map(type, step.args)] == [Slot]
    }
    return {i: k for i, k in classes.items() if lora.is_lora_layer(k) or linears.is_linear_class(k)}


def _may_overflow(group: Group, has_power: bool) -> bool:
    """Whether the torch backend's own order of steps could overflow where the module's does not.

    The module may multiply in another order, and a GPU's autocast takes its powers to float32.
    """
    grows = group.spec.activation == "squared_relu" or group.spec.options.scale != 1
    return group.is_gated() and (grows or has_power)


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
