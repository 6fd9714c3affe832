"""`Step`, an operation that only other operations call, and that is one launch on Triton."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._core.geometry import Layout
from .._core.tensors import Run, Tensors
from .operation import Operation, Plan, Settings


class Step(Operation[Settings]):
    """Where a gradient of it is needed, torch differentiates its expression.

    Its `on_triton` imports the kernel only when it is called, because Triton may not be installed.
    """

    def layouts(self, settings: Settings, tensors: Tensors) -> list[Layout]:
        """Those of the results. Sizes may be symbolic."""
        raise NotImplementedError

    def empty_results(self, settings: Settings, tensors: Tensors) -> list[Tensor]:
        return [layout.allocate_like(tensors[0]) for layout in self.layouts(settings, tensors)]

    def for_compiler(self, settings: Settings) -> None:
        """If the compiler saw what backward recomputes, it might save the forward's instead."""

    def prepare(self, plan: Plan[Settings], tensors: Tensors) -> Run:
        """A kernel gets dense vectors and matrices. Only a stack of weights keeps its strides."""
        if plan.in_graph or all([x.dim() > 2 or x.is_contiguous() for x in tensors]):
            return super().prepare(plan, tensors)
        return lambda tensors: plan.run_on_others(
            tuple([x if x.dim() > 2 else x.contiguous() for x in tensors])
        )

    def launch(
        self,
        kernel: Any,
        programs: int,
        arguments: Sequence[object],
        settings: Settings,
        tensors: Tensors,
        overwritten: Sequence[int] = (),
        **options: Any,
    ) -> Run:
        """Run a kernel that fills the results. The last of them may be `overwritten` inputs."""
        from .launch import Launch

        layouts = self.layouts(settings, tensors)
        allocated = layouts[: len(layouts) - len(overwritten)]
        return Launch(kernel, programs, arguments, tensors, allocated, overwritten, **options).run
