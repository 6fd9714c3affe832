"""The operation that evaluates a form. autograd.py adds the rules that differentiate it."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from .._core import geometry
from .._core.activations import ACTIVATIONS
from .._core.tensors import Run, Tensors
from .._host.devices import has_only_torch_backend
from .._runtime.backends import Backend
from .._runtime.modes import KERNEL_MODES, Mode
from .._runtime.operation import Operation, Plan
from .._runtime.sharding import Sharding
from . import on_npu, on_torch
from .forms import Form, Kind
from .operands import half_of


class Pointwise(Operation[Form]):
    modes = KERNEL_MODES

    def expression(self, form: Form, tensors: Tensors) -> Tensors:
        return on_torch.expression(form, tensors)

    def prefers_expression(self, plan: Plan[Form], tensors: Tensors) -> bool:
        """torch's own sigmoid and tanh save their output, and so recompute nothing in backward.

        We use them only where no other backend could run. Checkpointing may recompute on that other
        backend, outside `use_backend`, and would then hand torch's backward the input instead.
        """
        form = plan.settings
        return (
            plan.backend is Backend.TORCH
            and plan.mode in (Mode.EAGER, Mode.TRANSFORM)
            and not (plan.in_graph or form.gated)
            and form.kind is Kind.VALUE
            and ACTIVATIONS[form.spec.activation].gradient_takes_value
            and has_only_torch_backend(tensors[0].device)
        )

    def on_triton(self, form: Form, tensors: Tensors) -> Run:
        from . import on_triton  # This imports Triton, which may not be installed.

        return on_triton.prepare(form, tensors)

    def on_torch(self, form: Form, tensors: Tensors) -> Run:
        return on_torch.prepare(form, tensors)

    def on_npu(self, form: Form, tensors: Tensors) -> Run:
        return on_npu.prepare(form, tensors)

    def for_compiler(self, form: Form) -> Run | None:
        return partial(on_torch.traced, form)

    def empty_results(self, form: Form, tensors: Tensors) -> list[Tensor]:
        if form.spec.layout:
            gate = half_of(form.spec, tensors[0], 0)
        else:
            gate = torch.broadcast_tensors(*tensors)[0]
        product = partial(torch.empty_like, gate, dtype=form.product_dtype(tensors))
        likes = [result.like for result in form.results]
        return [product() if like is None else torch.empty_like(tensors[like]) for like in likes]

    def shard(self, run_locally: Run, form: Form, tensors: Tensors) -> Tensors:
        spec = form.spec
        if spec.layout:  # A rank must hold each gate together with its up.
            shape = geometry.halves(spec, 0, tensors[0].shape, tensors[0].stride())[0]
            units = {spec.dim: spec.block if spec.layout == "interleaved" else shape[spec.dim]}
        else:
            shape, units = geometry.broadcast_shape(tensors), {}
        sharding = Sharding(tensors, shape, units)
        shapes = [shape if r.like is None else tensors[r.like].shape for r in form.results]
        return tuple(map(sharding.whole, run_locally(tuple(map(sharding.local, tensors))), shapes))
