"""Decides, on each call of a fused module, whether our program runs or the module's own code."""

from __future__ import annotations

import warnings
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from ..._core.tensors import are_plain
from ..._host.checkpointing import repeatable, saved_tensor_hooks
from ..._host.modules import CAN_INSPECT, GLOBAL_HOOKS
from ..._host.torch_state import dispatch_mode_intercepts, function_mode_intercepts, may_be_watched
from ..._runtime.modes import KERNEL_MODES, Mode, describe
from ..reasons import in_users_words
from .program import Program
from .recognition import (
    FusingOptions,
    Outcome,
    Recognition,
    Refusal,
    examine,
    recognise,
    recognise_under_dynamo,
)
from .routes import Route

OBSERVED = (
    "its last call ran the original forward, for a mode, a tracer or a tensor subclass to see"
)
_REMEMBERED = 4  # This many states of a module, such as training and eval, need no new trace.

# A trace costs as much as hundreds of calls. So a module is given up if it needs this many new
# traces, each within so many calls of the one before.
_RETRACE_LIMIT, _QUIET_CALLS = 8, 50


class Runner:
    """Holds what has been recognised for a module. It never refers to the module itself.

    Args:
        warned: The reasons for falling back that the user has been told. Modules that were fused
            together share them. With None, nothing warns.
    """

    def __init__(self, options: FusingOptions, warned: set[str] | None = None) -> None:
        self.options, self.warned = options, warned
        self.stopped: Refusal | None = None  # Once this is set, only the module's own code runs.
        self.route: Route | None = None  # A program notes its last one here.
        self._last: Program | str | None = None
        self._known: tuple[Recognition, ...] = ()
        self._calls = self._last_trace = self._retraces = 0

    def call(self, module: nn.Module, function: Any, x: Tensor, runs: bool = True) -> Any:
        """Compute `function(module, x)`, with our code wherever that is known to give the same.

        Unless it `runs`, it returns what would compute that: a program's `run`, or `function`.
        """
        watched = may_be_watched()
        if watched and is_dynamo_compiling():
            run = choose_under_dynamo(module, function, None if self.stopped else self.options, x)
            return run(module, x) if runs else run
        run, recording, self._last = function, is_grad_enabled(), None
        if (watched or has_torch_function((x,))) and not is_unobserved(x):
            self._last = OBSERVED
        elif CAN_INSPECT and not (self.stopped or any(GLOBAL_HOOKS)):
            self._calls += 1
            for traced, holds, outcome in self._known:  # noqa: B007
                if traced is function and holds(module, recording):
                    break
            else:
                outcome = self._retrace(module, function).outcome
            if type(outcome) is Program:
                run, self._last = outcome.run, outcome
        if recording and saved_tensor_hooks():
            run = repeatable(self, run)
        if not runs:
            return run
        return function(module, x) if run is function else run(module, x, self)

    def outcome(self, module: nn.Module, function: Any) -> Outcome:
        """What the next call would run. Asking changes nothing."""
        known = (
            each for each in self._known if each.function is function and each.holds(module, True)
        )
        return (
            self.stopped
            or next((each.outcome for each in known), None)
            or examine(module, function, self.options)
        )

    def details(self, module: nn.Module, program: Program) -> str:
        """What the last call ran. If the module has changed since, what the next one would run."""
        if self._last is OBSERVED:
            return OBSERVED
        return program.details(
            module, self.route.reach if self._last is program and self.route else None
        )

    def for_copy(self) -> Runner:
        """Guards hold for any module that passes them, so a copy starts with what we know."""
        runner = type(self)(self.options, self.warned)
        runner.stopped, runner._known = self.stopped, self._known
        return runner

    def remember(self, known: Recognition) -> None:
        self._known = (known, *self._known[: _REMEMBERED - 1])

    def _retrace(self, module: nn.Module, function: Any) -> Recognition:
        quiet = self._calls - self._last_trace > _QUIET_CALLS
        self._retraces, self._last_trace = 1 if quiet else self._retraces + 1, self._calls
        self.remember(known := recognise(module, function, self.options))
        if self._retraces >= _RETRACE_LIMIT:
            self.stopped = Refusal("something that it reads changes on almost every call")
        if refusal := self.stopped or (isinstance(known.outcome, Refusal) and known.outcome):
            self._warn(module, function, refusal)
        return known

    def _warn(self, module: nn.Module, function: Any, refusal: Refusal) -> None:
        reason = in_users_words(module, function, refusal)
        if self.warned is not None and reason not in self.warned:
            self.warned.add(reason)
            warnings.warn(
                f"fused-activations has stopped fusing a {type(module).__name__}, which now runs "
                f"its own code: {reason}. `explain(model)` shows what is still fused.",
                stacklevel=3,
            )

    def __reduce__(self) -> tuple[Any, ...]:
        """A kernelized module holds its runner. Its pickle and deep copy hold None instead."""
        return type(None), ()


def choose_under_dynamo(
    module: nn.Module, function: Any, options: FusingOptions | None, x: Tensor
) -> Any:
    run, served = None, CAN_INSPECT and describe((x,))[0] is Mode.COMPILE
    if options and served and not (any(GLOBAL_HOOKS) or function_mode_intercepts()):
        run = recognise_under_dynamo(module, function, options)
    return function if run is None else run


def is_unobserved(x: Tensor) -> bool:
    """Whether no tracer, mode or tensor subclass expects to see the module's own calls."""
    if has_torch_function((x,)) and (not are_plain((x,)) or function_mode_intercepts()):
        return False
    return not may_be_watched() or (
        describe(())[0] in KERNEL_MODES and not dispatch_mode_intercepts()
    )
