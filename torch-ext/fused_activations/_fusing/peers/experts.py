"""Runs `gated_experts` in place of the forward of transformers' experts.

The gate's method is traced, which gives the activation. The forward has loops and depends on data,
so it is tried out instead (see experts_trial.py). If it is not trusted, only the gate is fused.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from ..._core.tensors import Tensors, are_plain, as_dtype, linear_dtype, without_autocast
from ..._experts.whole import plan_experts
from ..._host.checkpointing import repeatable
from ..._mlp.settings import Keep
from ..._runtime.modes import EAGER, Mode, describe
from ..bind.calls import Call
from ..bind.program import Program
from ..bind.runner import Runner
from ..trace.methods import GATE, implementation_of
from .experts_trial import Verdict, parameters_of, verdict_for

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
        call = run.packed_call() if hasattr(run, "packed_call") else None
        if call is not None and not (
            self.verdict is not None and self.verdict.holds(module, call.spec)
        ):
            if is_dynamo_compiling():
                return None
            self.verdict = verdict_for(module, call.spec, run.read)
        if self.verdict is None or self.verdict.obstacle(module):
            call = None
        call = repeatable(self, call)
        return None if call is None else _compute(module, call, gate.options.keep, *inputs)


def verdict(module: nn.Module, gate: Program) -> Verdict | None:
    """For a module whose gate has that program, or None if the gate is more than an activation."""
    run: Any = gate.run
    if not hasattr(run, "packed_call"):
        return None
    return verdict_for(module, run.packed_call().spec, run.read)


def details(gate: Program, keep: Keep) -> str:
    run: Any = gate.run
    activation = run.packed_call().spec.activation
    return f"gated {activation} with all the experts' projections; keeps {_KEPT[keep]}"


def _compute(
    module: nn.Module, call: Call, keep: Keep, x: Tensor, index: Tensor, weights: Tensor
) -> Tensor | None:
    parameters = parameters_of(module)
    tensors: Any = (x, index, weights, *parameters)
    if not are_plain(tensors) or describe(tensors[:1])[0] not in (EAGER, Mode.COMPILE):
        return None
    if not (x.is_floating_point() and call.serves(parameters[0])):
        return None
    implementation = implementation_of(module)
    follows_autocast = implementation in ("eager", "batched_mm")
    dtype = linear_dtype(x.dtype, x.device) if follows_autocast else parameters[0].dtype
    tensors = (as_dtype(x, dtype), *tensors[1:])
    if is_grad_enabled() and any([each.requires_grad for each in tensors]):
        if not any([each.requires_grad for each in (x, parameters[0], *parameters[2:3])]):
            return None  # Nothing before the down projection is trained, so its code saves less.
        tensors = _as_their_code_saves(tensors, x, keep, implementation)
    with nullcontext() if follows_autocast else without_autocast(x.device):
        try:
            plan = plan_experts(call.spec, (len(tensors) > 5, len(tensors) > 5), keep, tensors)
        except (TypeError, ValueError):
            return None
        return as_dtype(plan.call(tensors)[0], x.dtype)


def _as_their_code_saves(
    tensors: Tensors, given: Tensor, keep: Keep, implementation: str
) -> Tensors:
    """With a copy of each tensor that we save and the experts' own code does not.

    That code saves only what it has gathered, so a caller may write to the others before backward.
    """
    x, index, weights, gate_up, down, *biases = tensors
    if x is given and (gate_up.requires_grad or keep is Keep.INPUT):
        x = x.clone()
    if implementation == "batched_mm":  # It gathers the weights too.
        gate_up, down = gate_up.clone(), down.clone()
    index = index.clone() if keep is Keep.INPUT else index
    return x, index, weights.clone(), gate_up, down, *[bias.clone() for bias in biases]
