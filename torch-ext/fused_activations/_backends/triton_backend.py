"""Runs the Triton kernel. What a call needs is worked out once per signature, as a plan."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from .._activations import Spec
from .._kernels import formulas, rules
from .._kernels.tiling import fused_activation
from . import Gradients, Inputs, geometry, reduce_to
from .geometry import Dims
from .launch import Launch

NAME = "triton"

# Left to itself, the compiler fuses multiplications and additions differently from one tiling to
# the next, and an element's bits would depend on its tensor's layout.
_OPTIONS: dict[str, object] = {"num_warps": 8, "enable_fp_fusion": False}

# Every new shape makes a plan, so their number is capped. Dropping one recompiles nothing.
_MOST_PLANS = 8192


class _Plan(NamedTuple):
    shape: Dims
    outputs: list[tuple[Dims, torch.dtype]]  # strides and dtype
    launch: Launch | None  # None if there are no elements


_plans: dict[tuple[object, ...], _Plan] = {}


def forward(spec: Spec, inputs: Inputs) -> Tensor:
    return _run(spec, inputs, None)[0]


def backward(spec: Spec, inputs: Inputs, grad: Tensor, needs: tuple[bool, ...]) -> Gradients:
    grads = iter(_run(spec, (*inputs, grad), needs))
    return tuple([reduce_to(x, next(grads)) if need else None for x, need in zip(inputs, needs)])


def _run(spec: Spec, inputs: Inputs, needs: tuple[bool, ...] | None) -> Inputs:
    """Allocate the outputs and fill them: forward if `needs` is None, else backward."""
    device = inputs[0].device
    key: tuple[object, ...] = (spec, needs, device)
    for x in inputs:
        address = x.data_ptr()
        if x.is_neg() or (not address and x._is_zerotensor()):
            # torch keeps these values implicit, so that memory does not hold them.
            return _run(spec, tuple(y.clone() if y is x else y for y in inputs), needs)
        key += (x.shape, x.stride(), x.dtype, address % 16)

    plan = _plans.get(key)
    if plan is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[key] = _make_plan(spec, inputs, needs)

    shape, layouts, launch = plan
    outputs: Inputs = ()
    for strides, dtype in layouts:
        outputs += (torch.empty_strided(shape, strides, dtype=dtype, device=device),)
    if launch is not None:
        launch(inputs, outputs)
    return outputs


def _make_plan(spec: Spec, inputs: Inputs, needs: tuple[bool, ...] | None) -> _Plan:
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
    outputs = list(zip(output_strides, dtypes))
    if count == 0:
        return _Plan(shape, outputs, None)

    sizes, strides = geometry.coalesce(shape, input_strides + output_strides)
    # Four elements a thread, or eight where four would keep too few bytes in flight.
    block = 2048 if sum(x.element_size() for x in inputs) == 2 else 1024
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
    launch = Launch(fused_activation, inputs[0].device, -(-count // block), ordered, _OPTIONS)
    return _Plan(shape, outputs, launch)
