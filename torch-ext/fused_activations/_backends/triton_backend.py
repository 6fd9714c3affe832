"""Works out the Triton kernel's outputs and arguments for a call."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
import triton.language as tl

from .._activations import Spec
from .._kernels import formulas, rules
from .._kernels.tiling import fused_activation
from . import Gradients, Inputs, Needs, Run, geometry, reduce_to
from .geometry import Dims
from .launch import Launch

NAME = "triton"

# Left to itself, the compiler fuses multiplications and additions differently from one tiling to
# the next, and an element's bits would depend on its tensor's layout.
_OPTIONS: dict[str, object] = {"num_warps": 8, "enable_fp_fusion": False}


def prepare(spec: Spec, tensors: Inputs, needs: Needs | None) -> Run:
    if any(x.is_neg() or x._is_zerotensor() for x in tensors):
        return partial(_run_on_copies, spec, needs)
    run = _launch(spec, tensors, needs).run
    if needs is None or all(
        need and x.shape == tensors[-1].shape for x, need in zip(tensors, needs)
    ):
        return run
    return partial(_run_and_reduce, run, needs)


def _run_on_copies(spec: Spec, needs: Needs | None, tensors: Inputs) -> Gradients:
    """For tensors whose sign or zeros torch keeps implicit, so that memory does not hold them."""
    copies = tuple(x.clone() for x in tensors)
    return prepare(spec, copies, needs)(copies)


def _run_and_reduce(run: Run, needs: Needs, tensors: Inputs) -> Gradients:
    grads = iter(run(tensors))
    return tuple(reduce_to(x, next(grads)) if need else None for x, need in zip(tensors, needs))


def _launch(spec: Spec, inputs: Inputs, needs: Needs | None) -> Launch:
    shape = geometry.broadcast_shape(inputs)
    count = math.prod(shape)
    input_strides = [geometry.broadcast_strides(x, shape) for x in inputs]
    double = any(x.dtype is torch.float64 for x in inputs)

    rule: Any
    wanted: Dims
    if needs is None:
        rule, wanted = rules.forward, (0,)
        dtypes = [torch.result_type(inputs[0], inputs[-1])]
    else:
        rule, wanted = rules.backward, tuple(i for i, need in enumerate(needs) if need)
        # A broadcast input's gradient is still to be summed, and is rounded only after that.
        unrounded = torch.float64 if double else torch.float32
        dtypes = [inputs[i].dtype if inputs[i].numel() == count else unrounded for i in wanted]
    output_strides = [
        geometry.dense_strides(shape, [input_strides[i], *input_strides]) for i in wanted
    ]

    sizes, strides = geometry.coalesce(shape, input_strides + output_strides)
    # Four elements a thread, or eight where four would keep too few bytes in flight.
    block = 2048 if len(inputs) <= 2 and all(x.element_size() == 2 for x in inputs) else 1024
    arguments = dict(
        sizes=(*sizes[:-1], 1),
        strides=strides,
        count=count,
        gate_scale=spec.gate_scale,
        scale=spec.scale,
        RULE=rule,
        WANTED=wanted,
        FORMULA=getattr(formulas, spec.activation),
        SCALED=spec.gate_scale != 1.0 or spec.scale != 1.0,
        COMPUTE=tl.float64 if double else tl.float32,
        WIDE=geometry.furthest_offset(sizes, strides) + block >= 2**31,
        BLOCK=block,
    )
    ordered = tuple(arguments[name] for name in fused_activation.arg_names[2:])
    outputs = [(shape, *output) for output in zip(output_strides, dtypes)]
    programs = -(-count // block)
    return Launch(fused_activation, programs, ordered, _OPTIONS, inputs[0].device, outputs)
