"""Runs `gated_experts` in place of the forward of transformers' experts.

The gate's method is traced, which gives the activation. The forward has loops and depends on data,
so it is tried out instead (see experts_trial.py). If it is not trusted, only the gate is fused.
"""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from ..._core import checks
from ..._core.tensors import (
    Run,
    Tensors,
    are_plain,
    as_dtype,
    autocast_dtype,
    linear_dtype,
    without_autocast,
)
from ..._experts.passes import WHOLE_EXPERTS
from ..._experts.settings import DOWN, GATE_UP, INDEX, WEIGHTS, Experts, X, misfit
from ..._host.checkpointing import repeatable
from ..._mlp.settings import Keep
from ..._pointwise import forms
from ..._runtime.binding import Binder
from ..._runtime.modes import EAGER, Mode, describe
from ..bind.program import Program
from ..bind.routes import Call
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
        self.ran_whole: bool | None = None  # What the last call did, if the verdict allowed either.
        self._binder = Binder(_choose)

    def call(self, module: nn.Module, gate: Runner, *inputs: Tensor) -> Tensor:
        """The result for (x, index, weights)."""
        run = gate.call(module, getattr(type(module), GATE), inputs[0], runs=False)
        call = run.packed_call() if hasattr(run, "packed_call") else None
        implementation, verdict = implementation_of(module), self.verdict
        if call is not None and not (verdict is not None and verdict.holds(module, call.spec)):
            verdict = None
            if not is_dynamo_compiling():
                verdict = self.verdict = verdict_for(module, call.spec, run.read)
        is_trusted = verdict is not None and verdict.obstacles.get(implementation) == ""
        call, route = repeatable(self, call if is_trusted else None), None
        if call is not None:
            tensors = inputs + parameters_of(module)
            route = self._binder.route((call, implementation), tensors, 3)
        if not is_dynamo_compiling():
            self.ran_whole = None if call is None else route is not None
        return type(module).forward(module, *inputs) if route is None else route(tensors)[0]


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


def _choose(request: tuple[Call, str], tensors: Tensors, is_bound: bool) -> Run | None:
    """Our operation, or None if the module's own forward must run."""
    (call, implementation), x = request, tensors[X]
    if not are_plain(tensors) or describe((x,))[0] not in (EAGER, Mode.COMPILE):
        return None
    floats = [each for i, each in enumerate(tensors) if i != INDEX]
    if not (all([checks.is_floating(each) for each in floats]) and call.serves(tensors[GATE_UP])):
        return None
    follows_autocast = implementation in ("eager", "batched_mm")
    dtype = linear_dtype(x.dtype, x.device) if follows_autocast else tensors[GATE_UP].dtype
    copied: list[int] = []
    if is_grad_enabled() and any([each.requires_grad for each in tensors]):
        gate_up_bias = tensors[DOWN + 1 : DOWN + 2]
        if not any([each.requires_grad for each in (x, tensors[GATE_UP], *gate_up_bias)]):
            return None  # Nothing before the down projection is trained, so its code saves less.
        # That code saves only what it gathers, so a caller may write to the rest before backward.
        keeps_input = call.keep is Keep.INPUT
        copied = [WEIGHTS, *range(DOWN + 1, len(tensors))] + [INDEX] * keeps_input
        copied += [X] * (x.dtype is dtype and (tensors[GATE_UP].requires_grad or keeps_input))
        copied += [GATE_UP, DOWN] * (implementation == "batched_mm")  # It gathers the weights too.

    is_biased = len(tensors) > DOWN + 1
    experts = Experts(forms.initial(call.spec, 1), (is_biased, is_biased), call.keep)
    ignores_autocast = not follows_autocast and autocast_dtype(x.device) is not None
    with without_autocast(x.device) if ignores_autocast else nullcontext():
        examples = (as_dtype(x, dtype), *tensors[1:])
        if misfit(experts, examples) is not None:
            return None
        run = WHOLE_EXPERTS.bind(experts, examples, is_bound)
    return partial(_run, run, dtype, copied, ignores_autocast)


def _run(
    run: Run, dtype: torch.dtype, copied: list[int], ignores_autocast: bool, tensors: Tensors
) -> Tensors:
    x, operands = tensors[X], list(tensors)
    for i in copied:
        operands[i] = operands[i].clone()
    if x.dtype is not dtype:
        operands[X] = x.to(dtype)
    with torch.autocast(x.device.type, enabled=False) if ignores_autocast else nullcontext():
        (out,) = run(tuple(operands))
    return (out if out.dtype is x.dtype else out.to(x.dtype),)
