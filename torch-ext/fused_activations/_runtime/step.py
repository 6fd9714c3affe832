"""The steps that make up a larger operation, and the choice among a step's kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor, is_grad_enabled

from .._core.geometry import Layout
from .._core.tensors import Run, Tensors
from .._host.torch_state import may_be_watched
from .backends import FAILURES, first_run, warn_once
from .binding import is_linear_intercepted
from .modes import EAGER, describe
from .operation import Operation, Plan, Settings
from .replay import replayed


class Steps(dict[tuple[Any, ...], Any]):
    """The steps of a plan's work. Run one as `steps[operation, *options](tensors)`.

    The operation's `settings_for` reads the options. They also tell apart its uses in one pass. In
    its place may be a function that is made of steps, and takes `(steps, *options, tensors)`.

    If the steps are bound, each is prepared on its first run, and from then on is called directly,
    and a function is replayed. They must then serve dense tensors with any number of tokens.
    Otherwise each run looks its plan up, and so is right in every mode, and differentiable.
    """

    def __init__(self, plan: Plan[Any], is_bound: bool) -> None:
        self.plan, self.is_bound = plan, is_bound
        # Selective checkpointing, FLOP counters and fake quantisation must see every GEMM.
        is_watched = not (is_bound or plan.in_graph)
        self.shows_gemms = is_watched and (may_be_watched() or is_linear_intercepted())
        # `add_gemm(total, left, right)` takes a total that the caller owns.
        self.add_gemm: Callable[..., Tensor] = Tensor.addmm_ if is_bound else torch.addmm

    def run_untraced(self, tensors: Tensors) -> bool:
        """Whether neither autograd nor a compiler records these steps of a backward pass.

        Only then may a step write over its input.
        """
        if self.is_bound:
            return True
        return not (self.plan.in_graph or is_grad_enabled()) and describe(tensors)[0] is EAGER

    def unrecorded(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function that looks at the number of tokens, so a replay must run it afresh."""
        return function(*arguments)

    def __missing__(self, key: tuple[Any, ...]) -> Callable[[Any], Any]:
        if isinstance(key[0], Operation):
            return partial(self._look_up_and_run, key)
        if not self.is_bound:
            return partial(key[0], self, *key[1:])
        return self.setdefault(key, replayed(key[0], self, *key[1:]))

    def _look_up_and_run(self, key: tuple[Any, ...], tensors: Tensors) -> Tensors:
        operation, *options = key
        plan = operation.derive(self.plan, tensors, operation.settings_for, *options)
        results = plan.call(tensors)
        if self.is_bound:
            self[key] = plan.run
        return results


class Step(Operation[Settings]):
    """An operation that only others call. Where needed, torch differentiates its expression.

    Its `on_triton` imports the kernel only when it is called, because Triton may not be installed.
    """

    def layouts(self, settings: Settings, tensors: Tensors) -> list[Layout]:
        """Those of the results. Sizes may be symbolic."""
        raise NotImplementedError

    def empty_results(self, settings: Settings, tensors: Tensors) -> list[Tensor]:
        return [layout.allocate_like(tensors[0]) for layout in self.layouts(settings, tensors)]

    def for_compiler(self, settings: Settings) -> Run | None:
        """If the compiler saw what backward recomputes, it might save the forward's instead."""
        return None

    def prepare(self, plan: Plan[Settings], tensors: Tensors) -> Run:
        """A kernel gets dense vectors and matrices. Only a stack of weights keeps its strides."""
        if plan.in_graph or all([x.dim() > 2 or x.is_contiguous() for x in tensors]):
            return super().prepare(plan, tensors)
        return lambda tensors: plan.run_on_others(
            tuple([x if x.dim() > 2 else x.contiguous() for x in tensors])
        )


@dataclass(eq=False)
class Kernel:
    """One way to do a step.

    Args:
        name: What a warning calls it, if it fails.
        binary: What it has to compile, so that a failure is not repeated for each layer.
        prepare: From the first tensors to its `run`, or to None if it must be asked again later.
    """

    name: str
    binary: object
    prepare: Callable[[Tensors], Run | None]
    run: Run | None = None


class BySize:
    """Runs the first kernel that works among those that `choose` gives, or else `fallback`.

    `choose` takes the shape of the tensor at index `counted`, and is asked only when that changes.
    """

    def __init__(
        self, choose: Callable[[torch.Size], Sequence[Kernel]], fallback: Run, counted: int = 0
    ) -> None:
        self._choose, self._fallback, self._counted = choose, fallback, counted
        self._last: tuple[object, Run] = (None, fallback)

    def __call__(self, tensors: Tensors) -> Tensors:
        shape, (known, run) = tensors[self._counted].shape, self._last
        if shape == known:
            return run(tensors)
        is_final = True
        for kernel in self._choose(shape):
            if kernel.run is not None:
                self._last = shape if is_final else None, kernel.run
                return kernel.run(tensors)
            key = (kernel.name, kernel.binary, tensors[0].device, tensors[0].dtype)
            if first := first_run(key, kernel.prepare, tensors, partial(_warn, kernel.name)):
                kernel.run, results = first
                return results
            is_final = is_final and bool(FAILURES.get(key))
        self._last = shape if is_final else None, self._fallback
        return self._fallback(tensors)


def _warn(name: str, error: str) -> None:
    warn_once(f"fused-activations is doing without {name}, which failed ({error})")
