"""Validates, dispatches and prepares a call once per signature.

On one token, the host's work is the whole cost of a call. A call that was seen before costs one
lookup here.
"""

from __future__ import annotations

from typing import NamedTuple

from . import _checks
from ._activations import Spec
from ._backends import Backend, Inputs, Needs, Run
from ._dispatch import forced, select
from ._signature import Signature, signature

# Every new shape makes a plan, so their number is capped. Dropping one recompiles nothing.
_MOST_PLANS = 8192


class Plan(NamedTuple):
    spec: Spec
    backend: Backend
    run: Run
    eager: bool  # If not, `run` is a plain expression that torch must trace or differentiate.


_plans: dict[object, Plan] = {}


def _remember(key: object, plan: Plan) -> Plan:
    if len(_plans) >= _MOST_PLANS:
        _plans.clear()
    _plans[key] = plan
    return plan


def forward_plan(spec: Spec, names: tuple[str, ...], inputs: Inputs) -> Plan:
    """`names` are the caller's names for `inputs`, for error messages."""
    traits = signature(inputs)
    if isinstance(traits, str):
        return _new_forward_plan(spec, names, inputs, traits)
    key = (spec, forced(), traits)
    return _plans.get(key) or _remember(key, _new_forward_plan(spec, names, inputs, traits))


def _new_forward_plan(
    spec: Spec, names: tuple[str, ...], inputs: Inputs, traits: Signature
) -> Plan:
    _checks.operands(names, inputs)
    backend = select(inputs[0].device, traits)
    return Plan(spec, backend, backend.prepare(spec, inputs, None), not isinstance(traits, str))


def backward_plan(forward: Plan, needs: Needs, tensors: Inputs, traits: Signature) -> Plan:
    """The plan for eager `tensors`, the inputs and then the gradient, on the forward's backend."""
    spec, backend, _, _ = forward
    key = (spec, backend, needs, traits)
    return _plans.get(key) or _remember(
        key, Plan(spec, backend, backend.prepare(spec, tensors, needs), True)
    )
