"""Finds the steps of a trace that together compute one of our functions."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

from ..._core.gating import Gating, gating_spec, named_spec
from ..._core.spec import Spec
from . import algebra, named
from .algebra import Polynomial
from .symbols import METADATA, Slot, Step, Unproven

_NOT_GATED = "is not activation(gate) · up between modules"
_HALVES = {(0, 1): "gate_first", (1, 0): "gate_last"}
_EVEN = [(..., slice(None, None, 2)), (..., slice(0, None, 2))]
_ODD = (..., slice(1, None, 2))
_STRUCTURAL = {"input", "tensor", "child", "linear", "dropout", "branch", "return", *METADATA}
_STRUCTURAL |= {"chunk", "getitem", "clamp", "t"}
_LAYERS = ("linear", "child")
_MAY_FOLLOW = (*_LAYERS, "dropout", "return", *METADATA)  # These may take a unary activation.
_CASTS = ("to", "float", "half", "bfloat16")
_GROUP_LIMIT = 24  # No way of writing an activation takes more steps.


class Group(NamedTuple):
    """Steps that one call of ours can replace. All the numbers are indices of steps."""

    spec: Spec
    sources: tuple[int, ...]  # These give the call's inputs.
    members: tuple[int, ...]  # They are in order, and only the last one's result is used elsewhere.

    def is_gated(self) -> bool:
        return bool(self.spec.layout) or len(self.sources) == 2


class Matcher:
    """Finds the group among the steps of one path.

    Args:
        plain_tensors: The indices of the steps that read a tensor of no subclass.
        layers: The indices of the steps that call a LoRA layer or a linear layer on one tensor.
        is_list: Whether the method loops over a list of layers.
    """

    def __init__(
        self, steps: list[Step], plain_tensors: set[int], layers: set[int], is_list: bool
    ) -> None:
        self.steps, self.layers, self._is_list = steps, layers, is_list
        self._plain_tensors, self._tolerance = set(plain_tensors), algebra.FLOAT32_TOLERANCE
        for index, step in enumerate(steps):  # A weight stays plain if it is transposed or cast.
            tensors = [i for i in step.inputs() if steps[i].op not in METADATA]
            if (
                step.op in ("t", *_CASTS)
                and len(tensors) == 1
                and tensors[0] in self._plain_tensors
            ):
                self._plain_tensors.add(index)
        # These children's steps read no tensor and call no other child, as an activation's do.
        busy = {step.caller for step in steps if step.op in ("tensor", "child")}
        self._stateless = {step.caller for step in steps} - busy - {None}
        self._named = [named.spec_of(step) for step in steps]
        self.users: list[list[int]] = [[] for _ in steps]
        self._from_input: list[bool] = []
        for index, step in enumerate(steps):
            for operand in step.inputs():
                self.users[operand].append(index)
            inherited = step.op not in METADATA and any(self._from_input[i] for i in step.inputs())
            self._from_input.append(inherited or step.op in ("input", "child"))

    def find(self) -> Group:
        """The last gated activation, or else a unary one that it pays to fuse here."""
        roots = [i for i in reversed(range(len(self.steps))) if self._is_pointwise(i)]
        reasons = []
        for attempt in self._gated_in_float32, self._gated, self._unary:
            for root in roots:
                try:
                    return self._checked(attempt(root))
                except Unproven as reason:
                    reasons.append(str(reason))
        telling = [r for r in reasons if r not in (_NOT_GATED, "is not one of our activations")]
        unknown = [s.op for i, s in enumerate(self.steps) if self._is_unknown(i)]
        if telling or unknown:
            raise Unproven(telling[0] if telling else f"calls {unknown[0]}")
        only_input = not any(step.op in _LAYERS for step in self.steps)
        raise Unproven("is not one of our activations" if only_input else _NOT_GATED)

    def holds_in_float64(self, group: Group) -> bool:
        """Whether the steps compute the group's spec to all the digits of float64."""
        members = [self.steps[i] for i in group.members]
        if any(step.op == "float" or named.differs_in_float64(step) for step in members):
            return False
        exact = copy.copy(self)
        exact._tolerance = algebra.FLOAT64_TOLERANCE
        try:
            return exact.find() == group
        except Unproven:
            return False

    def is_fresh(self, index: int) -> bool:
        """Whether the step makes a new tensor, which nothing outside the trace can have seen."""
        step = self.steps[index]
        operands = step.inputs()[1:]
        return step.op == "linear" and len(operands) > 0 and set(operands) <= self._plain_tensors

    def is_plain_linear(self, index: int, of: int | None = None) -> bool:
        """Whether our operations can do the step's work. `of`, if given, must be its input."""
        step = self.steps[index]
        is_input = self.is_fresh(index) and of in (None, step.inputs()[0])
        return is_input and not step.kwargs and isinstance(step.args[1], Slot)

    def is_projection(self, index: int, of: int | None = None) -> bool:
        """The same, but it may also be one of the `layers`."""
        is_layer = index in self.layers and of in (None, self.steps[index].inputs()[0])
        return is_layer or self.is_plain_linear(index, of)

    def _is_unknown(self, index: int) -> bool:
        is_structural = self.steps[index].op in _STRUCTURAL or index in self._plain_tensors
        return not (is_structural or self._is_pointwise(index))

    def _is_pointwise(self, index: int) -> bool:
        """Arithmetic with a parameter does not count, so that its result can be a gate or an up."""
        step = self.steps[index]
        if self._named[index]:
            return self._from_input[index]
        arity = 1 if step.op in algebra.UNARY else 2 if step.op in algebra.BINARY else -1
        operands = step.args[:1] if step.op in ("relu", "silu") else step.args
        return (
            len(operands) == arity
            and set(step.kwargs) <= {"inplace", "approximate"}
            and all(isinstance(x, (Slot, int, float)) for x in operands)
            and all(self._from_input[i] for i in step.inputs())
        )

    def _expand(self, root: int) -> tuple[Polynomial, set[int]]:
        """The root as a polynomial in the steps that are not pointwise, and the steps between."""
        known: dict[int, Polynomial] = {}
        members: set[int] = set()

        def value(operand: Any) -> Any:
            if not isinstance(operand, Slot):
                return operand
            index = operand.step
            if not self._is_pointwise(index):
                return algebra.variable(index)
            if index not in known:
                members.add(index)
                if len(members) > _GROUP_LIMIT:
                    raise Unproven(_NOT_GATED)
                op, _, args, *_ = self.steps[index]
                if op in algebra.BINARY:
                    known[index] = algebra.BINARY[op](*map(value, args))
                elif spec := self._named[index]:
                    x = value(args[0])
                    known[index] = algebra.activation(spec.activation, spec.options.parameter, x)
                else:
                    known[index] = algebra.UNARY[op](value(args[0]))
            return known[index]

        return value(Slot(root)), members

    def _gated_in_float32(self, root: int) -> Group:
        """A product that is converted back to the dtype which its gate had before `.float()`."""
        (user, *_), steps = self.users[root] or [root], self.steps
        if steps[user].op != "to" or steps[user].kwargs or steps[user].args[:1] != (Slot(root),):
            raise Unproven(_NOT_GATED)
        _, *read = steps[user].inputs()
        if len(steps[user].args) != 2 or [steps[i].op for i in read] != ["dtype"]:
            raise Unproven(_NOT_GATED)
        spec, sources, members = self._gated(root, widened=True)
        (asked,) = steps[read[0]].inputs()
        if asked not in sources and not (asked in members and steps[asked].op == "getitem"):
            raise Unproven(_NOT_GATED)
        return Group(spec, sources, tuple(sorted({*members, *read, user})))

    def _gated(self, root: int, widened: bool = False) -> Group:
        product, members = self._expand(root)
        inputs, reason = sorted(product.inputs()), _NOT_GATED
        for gate, up in (inputs, inputs[::-1]) if len(inputs) == 2 else ():
            try:
                factor, cap, offset = algebra.split_off(
                    product, algebra.variable(up), self._tolerance
                )
            except Unproven:
                continue
            try:
                found, gate, value_clamp, inner = self._activation(factor, gate)
            except Unproven:
                reason = "does not gate with one of our activations"
                continue
            bare_gate, gate_clamp, around_gate = self._bare(gate, widened)
            bare_up, up_clamp, around_up = self._bare(up, widened)
            try:
                gating = Gating(
                    found.name, gate_clamp=gate_clamp, up_clamp=up_clamp, up_offset=offset,
                    gate_scale=found.gate_scale, scale=found.scale, activation_clamp=value_clamp,
                    up_softcap=cap, **found.keywords(),
                )  # fmt: skip
            except (TypeError, ValueError) as error:
                raise Unproven(f"has options that a Gating refuses: {error}") from None
            members |= inner | around_gate | around_up
            return self._packed(gating_spec(gating), bare_gate, bare_up, members)
        raise Unproven(reason)

    def _activation(
        self, factor: Polynomial, index: int
    ) -> tuple[algebra.Identity, int, Any, set[int]]:
        """For a function of one step: what it is, its gate, its clamp, and any further members."""
        scale = algebra.multiple_of(factor, algebra.variable(index), self._tolerance)
        value, bounds, members = self._bare(index, False)
        if scale is None or not members:
            return self._identify(factor, index), index, (None, None), set()
        function, inner = self._expand(value)
        if len(function.inputs()) != 1:
            raise Unproven(_NOT_GATED)
        (gate,) = function.inputs()
        found = self._identify(function, gate)
        if found.scale != 1:
            raise Unproven(_NOT_GATED)
        return found._replace(scale=scale), gate, bounds, members | inner

    def _identify(self, function: Polynomial, index: int) -> algebra.Identity:
        return algebra.identify(function, algebra.variable(index), self._tolerance)

    def _bare(self, index: int, widened: bool) -> tuple[int, Any, set[int]]:
        """The step before any clamp, and any `.float()` if `widened`; the bounds; those steps."""
        bounds, passed = None, set()
        while len((step := self.steps[index]).inputs()) == 1:
            if step.op == "clamp" and bounds is None:
                bounds = step.argument(1, "min"), step.argument(2, "max")
            elif not (widened and step.op == "float" and len(step.args) == 1 and not step.kwargs):
                break
            passed.add(index)
            (index,) = step.inputs()
        return index, bounds or (None, None), passed

    def _packed(self, spec: Spec, gate: int, up: int, members: set[int]) -> Group:
        """If gate and up are the halves of one tensor, the group takes that tensor whole."""
        first, second = self.steps[gate], self.steps[up]
        if first.op == second.op == "getitem" and first.inputs() == second.inputs():
            whole, indices = first.inputs()[0], (first.args[1], second.args[1])
            step, members = self.steps[whole], members | {gate, up}
            split = (step.op, step.argument(1, "chunks"), step.argument(2, "dim"))
            if split == ("chunk", 2, -1) and indices in list(_HALVES):
                layout, members, whole = _HALVES[indices], members | {whole}, step.inputs()[0]
            elif indices[0] in _EVEN and indices[1] == _ODD:
                layout = "interleaved"
            else:
                raise Unproven(_NOT_GATED)
            return Group(spec._replace(layout=layout), (whole,), tuple(sorted(members)))
        if gate == up or "input" in (first.op, second.op):
            raise Unproven(_NOT_GATED)
        return Group(spec, (gate, up), tuple(sorted(members)))

    def _unary(self, root: int) -> Group:
        """Either the whole method is an activation, or one follows a projection."""
        function, members = self._expand(root)
        if len(function.inputs()) != 1:
            raise Unproven(_NOT_GATED)
        (source,) = function.inputs()
        found = self._identify(function, source)
        users = [self.steps[i] for i in self.users[root]]
        if self.steps[source].op == "input":
            wanted = len(self.steps) == len(members) + 2
        else:
            wanted = self.steps[source].op in _LAYERS and self._pays(source, members)
            wanted = wanted and all(u.op in _MAY_FOLLOW for u in users)
        if not wanted:
            raise Unproven(_NOT_GATED)
        if found.is_scaled():
            raise Unproven("is a scaled activation")
        try:
            spec = named_spec("activation", found.name, found.keywords())
        except ValueError as error:
            raise Unproven(f"has a parameter that we refuse: {error}") from None
        return Group(spec, (source,), tuple(sorted(members)))

    def _pays(self, source: int, members: set[int]) -> bool:
        """Whether to fuse a unary activation in this method, and not as a child or not at all."""
        steps, root = [self.steps[i] for i in members], max(members)
        follows = self.is_projection(source)
        users = self._readers(root)
        if [self.steps[i].op for i in users] == ["dropout"]:  # So that train() stops nothing.
            root, users = users[0], self._readers(users[0])
        precedes = len(users) == 1 and self.is_projection(users[0], root)
        # Any other activation among the children would run its own code here, instead of ours.
        others = [i for i in range(len(self.steps)) if i not in members and self._is_pointwise(i)]
        is_alone = not any(self.steps[i].caller in self._stateless for i in others)
        is_alone |= self._is_list  # `_check_list` tests that, and gives the reason.
        if len(steps) == 1 and steps[0].op in ("sigmoid", "tanh", "relu"):
            # torch's own are one kernel each, and keep as little as ours would.
            return steps[0].op == "relu" and follows and precedes and is_alone
        # A child is fused by itself, unless it works in place or can join a linear layer.
        is_child = all(step.caller in self._stateless and not step.mutates for step in steps)
        return not is_child or (is_alone and (follows or precedes))

    def _checked(self, group: Group) -> Group:
        """Refuse a group whose inner values, or whose writing in place, someone could notice."""
        inside = set(group.members)
        if any(set(self.users[i]) - inside for i in (*group.sources, *group.members[:-1])):
            raise Unproven("also uses a value from inside its activation")
        # Our call comes later than the steps that it replaces, so nothing may be written meanwhile.
        users = self._readers(group.members[-1])
        if not users:
            raise Unproven("does not use its activation")
        if any(self.steps[i].mutates for i in set(range(group.members[0], users[0])) - inside):
            raise Unproven("works in place while it computes its activation")
        writes = [self.steps[i].inputs()[0] for i in inside if self.steps[i].mutates]
        views = {i for i in inside if self.steps[i].op in ("getitem", "float")}
        exposed = not all(map(self.is_fresh, group.sources))
        if exposed and set(writes) & (set(group.sources) | views):
            raise Unproven("works in place on a tensor that others may hold")
        if self._is_list:
            self._check_list(group)
        return group

    def _check_list(self, group: Group) -> None:
        """Unless a list of layers is one MLP, its activations do better fused one by one."""
        steps, end = self.steps, len(self.steps)
        if any(self._is_pointwise(i) and steps[i].caller for i in {*range(end)} - {*group.members}):
            raise Unproven("has more than one activation")
        later = [i for i in range(group.members[-1], end) if steps[i].op in _LAYERS]
        is_between = later and all(steps[i].op in _LAYERS for i in group.sources)
        if not (is_between and any(map(self.is_projection, (*group.sources, later[0])))):
            raise Unproven("does not have its activation between projections")

    def _readers(self, index: int) -> list[int]:
        """The steps that use that one's values."""
        return [i for i in self.users[index] if self.steps[i].op not in METADATA]
