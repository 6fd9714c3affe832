"""Validates, dispatches and prepares a call once per signature.

On one token, the host's work is the whole cost of a call. A call that was seen before costs one
lookup here.
"""

from __future__ import annotations

from . import _checks
from ._activations import Spec
from ._backends import Inputs, Needs, Run
from ._dispatch import forced, select
from ._signature import Signature, signature

# Every new shape makes a plan, so their number is capped. Dropping one recompiles nothing.
_MOST_PLANS = 8192


class Plan:
    """How to run calls that have one signature."""

    __slots__ = ("spec", "backend", "run", "eager", "backward_runs")

    def __init__(
        self, spec: Spec, names: tuple[str, ...], inputs: Inputs, traits: Signature
    ) -> None:
        _checks.operands(names, inputs)
        self.spec = spec
        self.backend = select(inputs[0].device, traits)
        self.run = self.backend.prepare(spec, inputs, None)
        # If not eager, `run` is a plain expression that torch must trace or differentiate.
        self.eager = not isinstance(traits, str)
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
