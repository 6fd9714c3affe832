"""Validates, dispatches and prepares a call once per signature.

On one token, the host's work is the whole cost of a call. A call that was seen before costs one
lookup here.
"""

from __future__ import annotations

from functools import partial
from typing import Callable

from . import _checks, _forms, _sharded
from ._backends import Backend, Inputs, Run, prepared, torch_backend
from ._backends.graph_backend import GraphBackend
from ._cache import recall, remember
from ._dispatch import forced, select
from ._forms import Flags, Form
from ._signature import COMPILING, SHARDED, TRANSFORMING, Signature, are_sharded, signature
from ._spec import Spec

_WRAPPED = (TRANSFORMING, SHARDED)  # Their plans do not depend on the tensors.


class Plan:
    """How to compute a form from tensors that have one signature.

    If it is `opaque`, torch cannot see what `run` does, and needs our rules to differentiate it. If
    it is also `sharded`, `run` takes distributed tensors. If it is `transformed`, `run` takes what
    torch.func or forward mode has unwrapped, of any shape. Otherwise `run` is a plain expression,
    in whose place a `compiling` plan should go into the graph.
    """

    __slots__ = ("spec", "form", "backend", "run", "opaque", "sharded", "transformed", "compiling")

    def __init__(
        self, spec: Spec, form: Form, backend: Backend, tensors: Inputs, traits: Signature
    ) -> None:
        self.spec, self.form, self.backend = spec, form, backend
        self.compiling = traits == COMPILING
        in_graph = isinstance(backend, GraphBackend) and not self.compiling
        self.sharded = traits == SHARDED or (in_graph and are_sharded(tensors))
        ours = not isinstance(traits, str) or traits == TRANSFORMING
        if ours and backend is torch_backend:
            ours = not torch_backend.leaves_to_torch(spec, form, tensors[0].device)
        self.transformed = ours and traits == TRANSFORMING
        self.opaque = (ours or in_graph or self.sharded) and not self.transformed
        self.run: Run
        if self.sharded:
            self.run = partial(_sharded.run_form, self._run_unwrapped, spec, form)
        elif self.opaque:
            self.run = prepared(backend.prepare, (spec, form), tensors)
        elif self.transformed:
            self.run = self._run_unwrapped
        else:
            self.run = partial(torch_backend.expression, spec, form)

    def derive(self, tensors: Inputs, rule: Callable[..., Form], *flags: Flags) -> Plan:
        """The plan for `rule(form, *flags)` of `tensors`, on the same backend."""
        traits = signature(tensors)
        if type(traits) is str and traits not in _WRAPPED:
            return Plan(self.spec, rule(self.form, *flags), self.backend, tensors, traits)
        key = (self, rule, flags, traits)
        return recall(key) or remember(
            key, Plan(self.spec, rule(self.form, *flags), self.backend, tensors, traits)
        )

    def _run_unwrapped(self, tensors: Inputs) -> Inputs:
        return self.derive(tensors, _forms.same).run(tensors)


def plan_for(spec: Spec, names: tuple[str, ...], inputs: Inputs) -> Plan:
    """`names` are the caller's names for `inputs`, for error messages."""
    traits = signature(inputs)
    if type(traits) is not str:
        key = (spec, forced(), traits)
        return recall(key) or remember(key, _checked_plan(spec, names, inputs, traits))
    plan = _checked_plan(spec, names, inputs, traits)
    if plan.transformed or plan.sharded:  # An equal one leads to all that was derived from it.
        shared = (plan.spec, plan.form, plan.backend, traits)
        return recall(shared) or remember(shared, plan)
    return plan


def _checked_plan(spec: Spec, names: tuple[str, ...], inputs: Inputs, traits: Signature) -> Plan:
    _checks.operands(names, inputs)
    if spec.layout:
        _checks.packed(names[0], inputs[0], spec.dim)
        if spec.dim >= 0:  # Counted from the end, it stays right when vmap adds a dimension.
            # torch 2.8 cannot compile `_replace`.
            spec = Spec(spec.activation, spec.options, spec.layout, spec.dim - inputs[0].dim())
    backend = select(inputs[0].device, traits)
    return Plan(spec, _forms.initial(spec, len(inputs)), backend, inputs, traits)


def run_on(backend: Backend, method: str, details: tuple[object, ...], tensors: Inputs) -> Inputs:
    """Prepare and run a call that has no form. Tensors that no kernel can read go to torch."""
    traits = signature(tensors)
    in_graph = isinstance(backend, GraphBackend)
    if in_graph or isinstance(traits, str):
        return getattr(backend if in_graph else torch_backend, method)(*details, tensors)(tensors)
    key = (backend, method, details, traits)
    run = recall(key) or remember(key, prepared(getattr(backend, method), details, tensors))
    return run(tensors)
