"""Works out the Triton kernel's outputs and arguments for a call."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
import triton.language as tl

from .._kernels import formulas, rules
from .._kernels.tiling import fused_activation
from .._spec import NO_OPTIONS, Spec
from . import Gradients, Inputs, Needs, Run, geometry, reduce_to
from .geometry import Dims, View
from .launch import Launch, Output

NAME = "triton"

# Left to itself, the compiler fuses multiplications and additions differently from one tiling to
# the next, and an element's bits would depend on its tensor's layout.
_NO_FUSION = {"enable_fp_fusion": False}


def prepare(spec: Spec, tensors: Inputs, needs: Needs | None) -> Run:
    run = _launch(spec, tensors, needs).run
    if needs is None or spec.layout:
        return run
    if all(need and x.shape == tensors[-1].shape for x, need in zip(tensors, needs)):
        return run
    return partial(_run_and_reduce, run, needs)


def _run_and_reduce(run: Run, needs: Needs, tensors: Inputs) -> Gradients:
    grads = iter(run(tensors))
    return tuple(reduce_to(x, next(grads)) if need else None for x, need in zip(tensors, needs))


def _sources(spec: Spec, inputs: Inputs) -> tuple[Dims, list[View]]:
    """The shape that the kernel walks, and what it reads: gate, any up, any incoming gradient."""
    if spec.layout:
        shape, views = geometry.halves(spec, inputs[0].shape, inputs[0].stride())
        return shape, views + [View(1, 0, grad.stride()) for grad in inputs[1:]]
    shape = geometry.broadcast_shape(inputs)
    return shape, [View(i, 0, geometry.broadcast_strides(x, shape)) for i, x in enumerate(inputs)]


def _launch(spec: Spec, inputs: Inputs, needs: Needs | None) -> Launch:
    shape, sources = _sources(spec, inputs)
    count = math.prod(shape)
    models = [view.strides for view in sources]
    double = any(x.dtype is torch.float64 for x in inputs)

    outputs: list[Output] = []
    wanted = (0,) if needs is None else tuple(i for i, need in enumerate(needs) if need)
    if spec.layout and needs:
        x, wanted = inputs[0], (0, 1)
        outputs.append((x.shape, geometry.dense_strides(x.shape, [x.stride()]), x.dtype))
        targets = geometry.halves(spec, *outputs[0][:2])[1]
    else:
        for i in wanted:
            dtype = inputs[i].dtype if needs else torch.result_type(inputs[0], inputs[-1])
            if needs and inputs[i].numel() != count:
                # A broadcast input's gradient is still to be summed, and rounded only after that.
                dtype = torch.float64 if double else torch.float32
            outputs.append((shape, geometry.dense_strides(shape, [models[i], *models]), dtype))
        targets = [View(i, 0, strides) for i, (_, strides, _) in enumerate(outputs)]

    sizes, views = geometry.coalesce(shape, sources + targets)
    reach = geometry.furthest_offset(sizes, views)
    sources = geometry.join_lanes(views[: len(models)])
    targets = geometry.join_lanes(views[len(models) :])
    lanes = tuple(view.lanes for view in sources + targets)
    bare = not needs and len(models) == 2 and len(sizes) == 1 and spec.options == NO_OPTIONS
    block, warps = _tile(inputs, len(models), bare)

    rule: Any = rules.backward if needs else rules.forward
    arguments = dict(
        sizes=(*sizes[:-1], 1),
        strides=tuple(view.strides for view in sources + targets),
        count=count,
        **spec.options._asdict(),
        USED=tuple(given != default for given, default in zip(spec.options, NO_OPTIONS)),
        RULE=rule,
        WANTED=wanted,
        FORMULA=_formula(spec.activation, inputs),
        COMPUTE=tl.float64 if double else tl.float32,
        LANES=lanes,
        WIDE=max(reach + block, (count + block) * max(lanes)) >= 2**31,
        BLOCK=block,
    )
    ordered = tuple(arguments[name] for name in fused_activation.arg_names[2:])
    programs = -(-count // block)
    options: dict[str, object] = {"num_warps": warps, **_NO_FUSION}
    return Launch(fused_activation, programs, ordered, options, inputs, sources, outputs, targets)


def _formula(activation: str, inputs: Inputs) -> Any:
    formula = getattr(formulas, activation)
    if inputs[0].element_size() == 2 and all(x.dtype is inputs[0].dtype for x in inputs):
        return getattr(formulas, f"{activation}_16", formula)
    return formula


def _tile(inputs: Inputs, operands: int, bare: bool) -> tuple[int, int]:
    """Elements and warps per program, as measured on Hopper.

    With four elements a thread, most calls keep enough bytes in flight. One or two 16-bit operands
    need eight if the call is `bare`: gated, dense and without options. Any other has more
    arithmetic per byte, and needs sixteen.
    """
    if operands > 2 or any(x.element_size() > 2 for x in inputs):
        return 1024, 8
    return (2048, 8) if bare else (1024, 2)
