"""The activation of a jet, and its backward. kernels-src/jets.py defines both."""

from __future__ import annotations

from typing import Any

from torch import Tensor, is_grad_enabled
from torch.autograd import Function

from ._backends import Backend, Gradients, Inputs, torch_jets
from ._compiling import in_graph
from ._dispatch import select
from ._plans import run_on
from ._signature import COMPILING, are_plain, signature
from ._spec import JetSpec


def activate_jet(spec: JetSpec, jet: Tensor, bias: Tensor | None) -> Tensor:
    tensors = (jet,) if bias is None else (jet, bias)
    traits = signature(tensors)
    backend = select(jet.device, traits)
    if not isinstance(traits, str):
        return _apply(spec, backend, *tensors)
    if traits == COMPILING and are_plain(tensors):
        return _jet(backend, tensors, spec)[0]
    return torch_jets.expression(spec, False, tensors)[0]


@in_graph
def _jet(backend: Backend, tensors: Inputs, spec: JetSpec) -> Inputs:
    return (_apply(spec, backend, *tensors),)


def _run(spec: JetSpec, backend: Backend, backward: bool, tensors: Inputs) -> Tensor:
    tensors = tuple([x.resolve_neg().contiguous() for x in tensors])
    if is_grad_enabled():
        return torch_jets.expression(spec, backward, tensors)[0]
    return run_on(backend, "prepare_jet", (spec, backward), tensors)[0]


class FusedJet(Function):
    @staticmethod
    def forward(ctx: Any, spec: JetSpec, backend: Backend, *tensors: Tensor) -> Tensor:
        ctx.spec, ctx.backend = spec, backend
        ctx.save_for_backward(*tensors)
        return _run(spec, backend, False, tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        jet, *bias = ctx.saved_tensors
        jet_grad = _run(ctx.spec, ctx.backend, True, (jet, grad, *bias))
        if not bias or not ctx.needs_input_grad[3]:
            return None, None, jet_grad, None
        values = jet_grad[: ctx.spec.points(jet.shape[0])]
        # A product, because on a GPU torch sums columns at a fraction of the memory's speed.
        return None, None, jet_grad, values.t().mv(values.new_ones(values.shape[0]))


_apply = super(Function, FusedJet).apply  # torch.func, which needs the rest of `apply`, stays out.
