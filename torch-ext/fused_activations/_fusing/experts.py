"""Runs `gated_experts` in place of the forward of transformers' experts.

The gate's method is traced, which gives the activation. The forward has loops and depends on data,
so it is tried out instead (see experts_trial.py). If it is not trusted, only the gate is fused.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._core.spec import Spec
from .._core.tensors import are_plain, as_dtype, without_autocast
from .._experts.whole import plan_experts
from .._host.checkpointing import repeatable
from .._mlp.settings import Keep
from .._runtime.modes import EAGER, Mode, describe
from .experts_trial import Verdict, parameters_of, verdict_for
from .methods import GATE, implementation_of
from .program import Program
from .runner import Runner

_KEPT = {
    Keep.PROJECTIONS: "the packed projection",
    Keep.FP8: "the packed projection in FP8",
    Keep.INPUT: "only its input",
}


class ExpertsRunner:
    """Holds the last verdict for a module. Dynamo cannot run a trial, and so uses that one."""

    def __init__(self) -> None:
        self.verdict: Verdict | None = None

    def call(self, module: nn.Module, gate: Runner, *inputs: Tensor) -> Tensor | None:
        """The result for (x, index, weights), or None if the module's own forward must run."""
        run = gate.choose(module, getattr(type(module), GATE), inputs[0])
        spec = run.packed_spec() if hasattr(run, "packed_spec") else None
        if spec is not None and not (self.verdict is not None and self.verdict.holds(module, spec)):
            if is_dynamo_compiling():
                return None
            self.verdict = verdict_for(module, spec, run.traced)
        if self.verdict is None or self.verdict.obstacle(module):
            spec = None
        spec = repeatable(self, spec)
        return None if spec is None else _compute(module, spec, gate.options.keep, *inputs)


def verdict(module: nn.Module, gate: Program) -> Verdict | None:
    """For a module whose gate has that program, or None if the gate is more than an activation."""
    run: Any = gate.run
    if not hasattr(run, "packed_spec"):
        return None
    return verdict_for(module, run.packed_spec(), run.traced)


def details(gate: Program, keep: Keep) -> str:
    run: Any = gate.run
    activation = run.packed_spec().activation
    return f"gated {activation} with all the experts' projections; keeps {_KEPT[keep]}"


def _compute(
    module: nn.Module, spec: Spec, keep: Keep, x: Tensor, index: Tensor, weights: Tensor
) -> Tensor | None:
    parameters = parameters_of(module)
    tensors: Any = (x, index, weights, *parameters)
    if not are_plain(tensors) or describe(tensors[:1])[0] not in (EAGER, Mode.COMPILE):
        return None
    if implementation_of(module) in ("eager", "batched_mm"):
        return _as_gated_experts(spec, keep, tensors, x)
    if not x.is_floating_point():
        return None
    with without_autocast(x.device):  # `grouped_mm` ignores autocast, and is given a converted x.
        return _as_gated_experts(spec, keep, (as_dtype(x, parameters[0].dtype), *tensors[1:]), x)


def _as_gated_experts(spec: Spec, keep: Keep, tensors: Any, x: Tensor) -> Tensor | None:
    try:
        plan = plan_experts(spec, (len(tensors) > 5, len(tensors) > 5), keep, tensors)
    except (TypeError, ValueError):
        return None
    return as_dtype(plan.call(tensors)[0], x.dtype)
