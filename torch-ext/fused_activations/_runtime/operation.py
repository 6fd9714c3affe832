"""`Operation`, which routes a call by its mode and caches the outcome as a `Plan`.

On one token the host's work is the whole cost of a call. So a call is validated, routed and
prepared only the first time, and from then on costs one dictionary lookup here.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Callable, Generic, TypeVar

from torch import Tensor, is_grad_enabled

from .._core.carried import any_carried, examples
from .._core.portable import to_text
from .._core.tensors import Run, Tensors, is_lazy
from .._host.distributed import are_dtensors, arrived
from .._ops import ops
from .backends import FALLEN_BACK, Backend, announce_fallback, first_run, forced, select_backend
from .cache import Cache
from .modes import EAGER, KERNEL_MODES, Mode, describe

Settings = TypeVar("Settings")
Rule = Callable[..., Any]  # It derives the settings of one plan from those of another.

OPERATIONS: dict[str, Operation[Any]] = {}  # A compiled graph refers to each by its name.


@dataclass(eq=False)
class Plan(Generic[Settings]):
    """How to compute an operation with these settings, for tensors that have one key.

    `run` computes the results. If `needs_custom_autograd` is set, torch cannot see what `run` does,
    and only `call` gives results that can be differentiated.

    `in_graph` is set beneath torch.compile, where launches are recorded instead of being made. The
    plans of the backward pass inherit it, as they do the backend.
    """

    operation: Operation[Settings]
    settings: Settings
    backend: Backend
    mode: Mode
    in_graph: bool = False
    needs_custom_autograd: bool = False
    run: Run = field(init=False)

    def call(self, tensors: Tensors) -> Tensors:
        """The results, differentiable in every mode. Autograd runs only if it is needed."""
        if self.needs_custom_autograd and is_grad_enabled():
            for x in tensors:
                if x.requires_grad:
                    return self.operation.record(self, tensors)
        return self.run(tensors)

    def run_on_others(self, tensors: Tensors) -> Tensors:
        """`run` for tensors with another key, such as local shards or what vmap has unwrapped."""
        return self.operation.derive(self, tensors).run(tensors)


def _unchanged(settings: Settings) -> Settings:
    return settings


class Operation(Generic[Settings]):
    """A function from tensors to tensors. Its settings are all else that the results depend on.

    A subclass says what is particular to it in the first group of methods below, and is made once,
    as a module's constant. Settings are literals, tuples and `portable` types, and hold no sizes.
    """

    # In any other mode, `expression` runs. TRANSFORM needs `transform`, and SHARDED needs `shard`.
    modes: tuple[Mode, ...] = (Mode.EAGER, Mode.COMPILE)
    # The expression of a composite calls other operations. They give their own warnings, so a
    # composite does not report it as a fallback.
    is_composite = False

    def __init__(self, name: str) -> None:
        self.name = name
        self.plans: Cache[Plan[Settings]] = Cache(8192)  # Every new shape adds a few.
        OPERATIONS[name] = self

    # What a subclass says about itself.

    def check(self, request: Any, tensors: Tensors) -> Settings:
        """Validate a call, and turn its hashable arguments into settings."""
        return request

    def settings_for(self, parent: Any, *options: Any) -> Any:
        """Its settings as one of the `Steps` of a plan that has the settings `parent`."""

    def expression(self, settings: Settings, tensors: Tensors) -> Tensors:
        """The results in plain PyTorch, which torch can trace and differentiate."""
        raise NotImplementedError

    def prefers_expression(self, plan: Plan[Settings], tensors: Tensors) -> bool:
        """Whether to leave a call to torch and its autograd, though we could serve it."""
        return False

    def on_triton(self, settings: Settings, tensors: Tensors) -> Run:
        """A function that computes the results for any tensors with the key of these examples."""
        raise NotImplementedError

    def on_torch(self, settings: Settings, tensors: Tensors) -> Run:
        return partial(self.expression, settings)

    def on_npu(self, settings: Settings, tensors: Tensors) -> Run:
        return self.on_torch(settings, tensors)

    def for_compiler(self, settings: Settings) -> Run | None:
        """What torch.compile may fuse on the torch backend, or None to hide the work from it."""
        return partial(self.expression, settings)

    def empty_results(self, settings: Settings, tensors: Tensors) -> list[Tensor]:
        """Tensors laid out like the results, for torch.compile. Sizes may be symbolic."""
        raise NotImplementedError

    def record(self, plan: Plan[Settings], tensors: Tensors) -> Tensors:
        """Run a plan under autograd. This usually applies a Function that calls `plan.run`."""
        return self.expression(plan.settings, tensors)

    def transform(self, plan: Plan[Settings], tensors: Tensors) -> Tensors:
        """Compute the results under torch.func or forward mode."""
        raise NotImplementedError

    def shard(self, run_locally: Run, settings: Settings, tensors: Tensors) -> Tensors:
        """Compute the results for DTensors, given a function that does it for local shards."""
        raise NotImplementedError

    def carry(self, settings: Settings, tensors: Tensors) -> Tensors:
        """Compute the results inside `partials`, where some of the tensors are `Carried`."""
        return self.expression(settings, tensors)

    # The routing and caching that all operations share.

    def call(self, request: Any, tensors: Tensors) -> Tensors:
        """Compute a user's call, in any mode."""
        return self.plan(request, tensors).call(tensors)

    def plan(self, request: Any, tensors: Tensors) -> Plan[Settings]:
        """The plan for a user's call."""
        mode, key = describe(tensors)
        if mode is EAGER:
            key = (request, forced(), key)
            if known := self.plans.get(key):
                return known
        elif any_carried(tensors):
            plan = Plan(self, self.check(request, examples(tensors)), Backend.TORCH, mode)
            plan.run = partial(self.carry, plan.settings)
            return plan
        settings = self.check(request, tensors)
        delegates = self.is_composite and mode not in KERNEL_MODES
        backend = Backend.TORCH if delegates else select_backend(mode, tensors)
        plan = Plan(self, settings, backend, mode)
        if key is None:
            return self.route(plan, tensors)
        if mode is not EAGER:
            # This key omits the shapes, so the checks had to run. Reuse the cached plan all the
            # same, because the plans derived from it are keyed by its identity.
            key = (settings, backend, tensors[0].device, key)
        return self.plans.get(key) or self.plans.put(key, self.route(plan, tensors))

    def derive(
        self, parent: Plan[Any], tensors: Tensors, rule: Rule = _unchanged, *arguments: object
    ) -> Plan[Settings]:
        """The plan for a step of another plan's work, such as its backward pass.

        It has the settings `rule(parent.settings, *arguments)`, and its parent's backend.
        """
        mode, key = describe(tensors)
        key = key and (parent, rule, arguments, key)
        if key and (known := self.plans.get(key)):
            return known
        plan = Plan(self, rule(parent.settings, *arguments), parent.backend, mode, parent.in_graph)
        self.route(plan, tensors)
        return self.plans.put(key, plan) if key else plan

    def route(self, plan: Plan[Settings], tensors: Tensors) -> Plan[Settings]:
        """Give a new plan its `run`. This is the one place that decides what runs in each mode."""
        sharded = are_dtensors(tensors[:1])
        if plan.in_graph and plan.mode not in (Mode.COMPILE, Mode.TRANSFORM):
            plan.mode = Mode.SHARDED if sharded else Mode.EAGER  # Fake tensors stand for real ones.
        served = plan.mode in self.modes and (Mode.SHARDED in self.modes or not sharded)
        if not served or self.prefers_expression(plan, tensors):
            plan.run = partial(self.expression, plan.settings)
        elif plan.mode is Mode.COMPILE:
            plan.run = partial(_call_in_graph, _task(plan))
        elif plan.mode is Mode.TRANSFORM:
            plan.run = partial(self.transform, plan)
        elif plan.mode is Mode.SHARDED:
            plan.run, plan.needs_custom_autograd = partial(self._run_sharded, plan), True
        else:
            plan.run, plan.needs_custom_autograd = self.prepare(plan, tensors), True
        return plan

    def prepare(self, plan: Plan[Settings], tensors: Tensors) -> Run:
        """The `run` of a plan for plain tensors. A composite builds its own from other plans."""
        if plan.in_graph:
            fusable = self.for_compiler(plan.settings) if plan.backend is Backend.TORCH else None
            return fusable or partial(launch_in_graph, plan)
        if any(map(is_lazy, tensors)):  # A copy has its values in memory, where a kernel looks.
            return lambda tensors: plan.run_on_others(tuple([x.clone() for x in tensors]))
        return partial(self._run_first_time, plan)

    def _run_first_time(self, plan: Plan[Settings], tensors: Tensors) -> Tensors:
        """Prepare the backend's code and try it. If that fails, use the torch backend for good."""
        settings, device = plan.settings, tensors[0].device

        def report(error: str) -> None:
            what = f"a kernel of the {plan.backend.value} backend failed"
            announce_fallback(device, forced(), f"{what} ({error})")
            FALLEN_BACK.add((device, tensors[0].dtype))

        if plan.backend is not Backend.TORCH:
            prepare = self.on_triton if plan.backend is Backend.TRITON else self.on_npu
            kernel = (self.name, settings, forced(), device, *[x.dtype for x in tensors])
            if first := first_run(kernel, partial(prepare, settings), tensors, report):
                plan.run, results = first
                return results
        plan.run = self.on_torch(settings, tensors)
        return plan.run(tensors)

    def _run_sharded(self, plan: Plan[Settings], tensors: Tensors) -> Tensors:
        if are_dtensors(tensors[:1]):
            return self.shard(plan.run_on_others, plan.settings, tensors)
        return plan.run_on_others(tuple(map(arrived, tensors)))


# graph.py defines the two operations of torch's that these record.


def _task(plan: Plan[Any]) -> str:
    """The plan as text. It is complete, because another process may load the graph from a cache."""
    return to_text((plan.operation.name, plan.settings, plan.backend))


def _call_in_graph(task: str, tensors: Tensors) -> Tensors:
    return tuple(ops.call.default(list(tensors), task))


def launch_in_graph(plan: Plan[Any], tensors: Tensors) -> Tensors:
    return tuple(ops.launch.default([x.detach() for x in tensors], _task(plan)))
