"""Turns a real module's method into a program, or says why that cannot be done."""

from __future__ import annotations

from functools import lru_cache, partial
from operator import attrgetter
from types import FunctionType, ModuleType
from typing import Any, Callable, NamedTuple, Union

import torch
from torch import Tensor, nn

from ..._host.dynamo import constant
from ..._mlp.settings import Keep
from ..trace.facts import Access, Finding, is_torchs, look_up
from ..trace.symbols import Unproven
from ..trace.tracing import MissingFact, Tracer
from .guards import Guard, write_guard
from .program import Program, write_program


class FusingOptions(NamedTuple):
    keep: Keep = Keep.PROJECTIONS
    excluded: tuple[str, ...] = ()  # These children must be called, whatever they are.
    outlined: bool = False  # Whether the function is a piece of the method (see outlining.py).
    is_keep_given: bool = False  # Whether the user has asked for `keep`, which then always holds.


class Refusal(NamedTuple):
    """The method must run as it is written."""

    reason: str


Outcome = Union[Program, Refusal]


class Recognition(NamedTuple):
    function: Any
    holds: Guard
    outcome: Outcome


def recognise(module: nn.Module, function: Any, options: FusingOptions) -> Recognition:
    """What `function(module, x)` computes now, and a guard that notices when that may change."""
    values = [module, function]
    tracer = Tracer(function, partial(look_up, values), options.excluded)
    outcome = _unless_patched(_outcome(function, tracer, options), tracer.implied)
    return Recognition(
        function, write_guard(function, tracer.facts, values, tracer.implied), outcome
    )


def examine(module: nn.Module, function: Any, options: FusingOptions) -> Outcome:
    """The same outcome, for a caller who needs no guard."""
    tracer = Tracer(function, partial(look_up, [module, function]), options.excluded)
    return _unless_patched(_outcome(function, tracer, options), tracer.implied)


def _outcome(
    function: Any, tracer: Tracer, options: FusingOptions, for_dynamo: bool = False
) -> Outcome:
    # A compiled graph has no Python between its launches, so no batch is too small for it.
    may_decline = not (for_dynamo or options.is_keep_given)
    try:
        return write_program(function, tracer, options.keep, may_decline, for_dynamo)
    except Unproven as reason:
        return Refusal(f"its {getattr(function, '__name__', 'forward')} {reason}")


def _unless_patched(outcome: Outcome, implied: set[str]) -> Outcome:
    patched = sorted(name for name in implied if not is_torchs(attrgetter(name)(torch)))
    if patched and isinstance(outcome, Program):
        return Refusal(f"torch.{patched[0]} has been patched")
    return outcome


def recognise_under_dynamo(
    module: nn.Module, function: Any, options: FusingOptions
) -> Callable[[nn.Module, Tensor], Tensor] | None:
    """The program's `run`, if there is one.

    Dynamo cannot follow a trace, so the trace runs aside, again and again, and asks for one more
    fact each time. Dynamo does follow the reading of the facts, and makes its own guards for them.
    """
    values, findings = [module, function], ()
    while True:
        name, wanted = _trace_with(function, options.keep.value, options.excluded, findings)
        if wanted is None:
            return getattr(_compiled_programs, name) if name else None
        place, access, key = wanted
        findings += (look_up(values, place, getattr(Access, access), key),)  # type: ignore[assignment]


# Dynamo can follow a function only if it can find it again, to guard on it. It finds them here.
_compiled_programs = ModuleType("compiled_programs")


@constant
def _trace_with(function: Any, keep: str, excluded: Any, findings: Any) -> tuple[Any, Any]:
    """Either the program's name or None, or else the read that is needed next."""
    # For the cache, types tell 1 from 1.0 and True, and code tells a function from its reload.
    values = [function, *(value for _, value, _ in findings)]
    kinds: Any = tuple(v.__code__ if isinstance(v, FunctionType) else type(v) for v in values)
    traced = _cached_trace(function, FusingOptions(Keep(keep), excluded), findings, kinds)
    if isinstance(traced, MissingFact):
        return None, traced.args
    outcome = _unless_patched(*traced)
    if not isinstance(outcome, Program):
        return None, None
    name = f"program_{id(outcome.run)}"
    setattr(_compiled_programs, name, outcome.run)
    return name, None


@lru_cache(maxsize=4096)  # The layers of a model have the same facts.
def _cached_trace(
    function: Any, options: FusingOptions, findings: Any, kinds: Any
) -> MissingFact | tuple[Outcome, set[str]]:
    known = iter(findings)

    def next_finding(place: int, access: Access, key: Any) -> Finding:
        for finding in known:  # A trace always makes its reads in the same order.
            return finding
        raise MissingFact(place, access.name, key)

    tracer = Tracer(function, next_finding, options.excluded)
    try:
        return _outcome(function, tracer, options, for_dynamo=True), tracer.implied
    except MissingFact as missing:
        return missing.with_traceback(None)  # A cached traceback would keep its frames alive.
