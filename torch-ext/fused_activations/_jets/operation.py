"""The activation of a jet, and its backward. kernels-src/jets.py defines both."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.autograd import Function

from .._core.tensors import Run, Tensors
from .._host.autograd import direct_apply
from .._runtime.operation import Operation, Plan
from . import on_torch
from .spec import JetSpec


def activate_jet(spec: JetSpec, jet: Tensor, bias: Tensor | None) -> Tensor:
    """The bias, if there is one, is added to the jet's values first."""
    return ACTIVATE_JET.call(spec, _contiguous((jet,) if bias is None else (jet, bias)))[0]


def _contiguous(tensors: Tensors) -> Tensors:
    # After an idle `contiguous`, torch 2.8's Dynamo would take a parameter for a subclass.
    return tuple([x if x.is_contiguous() else x.contiguous() for x in tensors])


class JetOperation(Operation[JetSpec]):
    """Its tensors are contiguous: the jet, the incoming gradient if `is_backward`, and any bias."""

    def __init__(self, name: str, is_backward: bool) -> None:
        super().__init__(name)
        self.is_backward = is_backward

    def expression(self, spec: JetSpec, tensors: Tensors) -> Tensors:
        return on_torch.expression(spec, self.is_backward, tensors)

    def on_triton(self, spec: JetSpec, tensors: Tensors) -> Run:
        from . import on_triton  # This imports Triton, which may not be installed.

        return on_triton.prepare(spec, self.is_backward, tensors)

    def empty_results(self, spec: JetSpec, tensors: Tensors) -> list[Tensor]:
        return [tensors[0].new_empty(tensors[0].shape)]

    def record(self, plan: Plan[JetSpec], tensors: Tensors) -> Tensors:
        if self.is_backward:  # Derivatives beyond the first are left to torch.
            return self.expression(plan.settings, tensors)
        return (direct_apply(FusedJet)(plan, *tensors),)


ACTIVATE_JET = JetOperation("activate_jet", is_backward=False)
JET_BACKWARD = JetOperation("jet_backward", is_backward=True)


class FusedJet(Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan[JetSpec], *tensors: Tensor) -> Tensor:
        ctx.plan = plan
        ctx.save_for_backward(*tensors)
        return plan.run(tensors)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        jet, *bias = ctx.saved_tensors
        tensors = _contiguous((jet, grad, *bias))
        (jet_grad,) = JET_BACKWARD.derive(ctx.plan, tensors).call(tensors)
        if not (bias and ctx.needs_input_grad[-1]):
            return None, jet_grad, None
        values = jet_grad[: ctx.plan.settings.points(jet.shape[0])]
        # This sums the columns. On a GPU, torch's `sum` does so at a fraction of memory's speed.
        return None, jet_grad, values.t().mv(values.new_ones(values.shape[0]))
