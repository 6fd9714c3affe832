"""Validates, dispatches and prepares a call once per signature.

On one token, the host's work is the whole cost of a call. A call that was seen before costs one
lookup here.
"""

from __future__ import annotations

from functools import partial

from . import _checks
from ._backends import Inputs, Needs, Run, prepare, torch_backend
from ._dispatch import forced, select
from ._signature import Signature, signature
from ._spec import Spec

# Every new shape makes a plan, so their number is capped. Dropping one recompiles nothing.
_MOST_PLANS = 8192


class Plan:
    """How to run calls that have one signature."""

    __slots__ = ("spec", "backend", "run", "opaque", "backward_runs")

    def __init__(
        self, spec: Spec, names: tuple[str, ...], inputs: Inputs, traits: Signature
    ) -> None:
        _checks.operands(names, inputs)
        if spec.layout:
            _checks.packed(names[0], inputs[0], spec.dim)
        self.spec = spec
        self.backend = select(inputs[0].device, traits)
        # If not opaque, `run` is a plain expression that torch traces or differentiates.
        self.opaque = not isinstance(traits, str) and not (
            self.backend is torch_backend and torch_backend.leaves_to_torch(spec, inputs)
        )
        self.run: Run = (
            prepare(self.backend, spec, inputs, None)
            if self.opaque
            else partial(torch_backend.expression, spec)
        )
        # By which gradients are needed, and by the signature of the saved inputs and the gradient.
        self.backward_runs: dict[tuple[Needs, Signature], Run] = {}


_plans: dict[object, Plan] = {}


def plan_for(spec: Spec, names: tuple[str, ...], inputs: Inputs) -> Plan:
    """`names` are the caller's names for `inputs`, for error messages."""
    traits = signature(inputs)
    if type(traits) is str:
        return Plan(spec, names, inputs, traits)
    key = (spec, forced(), traits)
    plan = _plans.get(key)
    if plan is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[key] = Plan(spec, names, inputs, traits)
    return plan
