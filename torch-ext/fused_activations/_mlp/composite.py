"""`Composite`, the operation that an MLP or a layer of experts is to the runtime."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor

from .._core.tensors import Run, Tensors, autocast_dtype
from .._runtime.backends import Backend
from .._runtime.binding import Binder
from .._runtime.modes import EAGER
from .._runtime.operation import Operation, Plan, Settings
from .adapters import NO_COPIES, Copies
from .function import Passes
from .settings import Keep
from .tiles import Tiled


class Composite(Operation[Settings]):
    """It runs as `Passes` on plain tensors and in compiled graphs, and else as its expression."""

    is_composite = True
    passes: type[Passes]

    def passes_for(
        self, plan: Plan[Any], tensors: Tensors, is_bound: bool, copies: Copies = NO_COPIES
    ) -> Passes:
        passes = self.passes(plan, tensors, is_bound, copies)
        return Tiled(passes, tensors) if plan.settings.keep is Keep.INPUT else passes

    def bind(
        self, settings: Settings, tensors: Tensors, is_bound: bool, copies: Copies = NO_COPIES
    ) -> Run:
        """The differentiable function that serves tensors in this state, which must be valid."""
        # Autocast is part of the request because the dtypes of the steps depend on it.
        request = settings, autocast_dtype(tensors[0].device)
        if is_bound:
            examples = copies.examples(tensors)
            if (plan := self.plan(request, examples)).needs_custom_autograd:
                return self.passes_for(plan, examples, True, copies).run
        return partial(self._call_on_copies, request, copies)

    def _call_on_copies(self, request: object, copies: Copies, tensors: Tensors) -> Tensors:
        return self.call(request, copies.expression(tensors))

    def check(self, request: tuple[Settings, object], tensors: Tensors) -> Settings:
        return request[0]

    def prepare(self, plan: Plan[Settings], tensors: Tensors) -> Run:
        """This serves strided tensors and compiled graphs, so the passes are bound to one size."""
        if plan.in_graph:
            return lambda tensors: self.passes_for(plan, tensors, False).run(tensors)
        binder = Binder(self.passes_for)
        return lambda tensors: binder.route(plan, tensors, 0).run(tensors)

    def record(self, plan: Plan[Settings], tensors: Tensors) -> Tensors:
        return plan.run(tensors)

    def empty_results(self, settings: Settings, tensors: Tensors) -> list[Tensor]:
        plan = Plan(self, settings, Backend.TORCH, EAGER, in_graph=True)
        shape, dtype = self.passes(plan, tensors, False, NO_COPIES).output_layout(tensors)
        return [tensors[0].new_empty(shape, dtype=dtype)]
