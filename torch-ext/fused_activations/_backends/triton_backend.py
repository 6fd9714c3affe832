"""Works out the Triton kernel's outputs and arguments for a call."""

from __future__ import annotations

import math
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from .._forms import BOTH, GATE, OTHER, VALUE, Form
from .._kernels import jets, rules
from .._kernels.recurrences import HIGHEST_ORDER
from .._kernels.tiling import fused_activation
from .._spec import NO_OPTIONS, JetSpec, Spec
from . import Gradients, Inputs, Run, geometry, product_dtype, reduce_to, torch_backend, triton_fp8
from .geometry import Dims, View
from .launch import Launch, Output
from .triton_arguments import any_double, compute_type, formula_for, options_used, whole

NAME = "triton"
RECOMPUTES = True
prepare_fp8 = triton_fp8.prepare_fp8
prepare_cache = triton_fp8.prepare_cache

# A kernel with more terms would take longer to compile than it is likely to save.
_MOST_TERMS = 256


def prepare(spec: Spec, form: Form, tensors: Inputs) -> Run:
    if form.top_order() > HIGHEST_ORDER or sum(map(len, form.sums())) > _MOST_TERMS:
        return torch_backend.prepare(spec, form, tensors)
    shape, sources = _sources(spec, form, tensors)
    run = _launch(spec, form, tensors, shape, sources).run
    likes = [result.like for result in form.results if result and result.like is not None]
    if all(form.results) and (spec.layout or all(tensors[i].shape == shape for i in likes)):
        return run
    return partial(_run_and_reduce, run, form)


def prepare_jet(spec: JetSpec, backward: bool, tensors: Inputs) -> Run:
    jet = tensors[0]
    rows, width = jet.shape
    count, block = spec.points(rows) * width, 2048 // jet.element_size()  # 16 bytes a thread
    constants = (spec.coordinates, spec.summed, formula_for(spec.activation, tensors))
    return Launch(
        jets.jet_backward if backward else jets.jet_forward,
        -(-count // block),
        (count, width, *constants, compute_type(tensors), block),
        4,
        tensors,
        whole(tensors),
        [(jet.shape, (width, 1), jet.dtype)],
        [View(0, 0, ())],
    ).run


def _run_and_reduce(run: Run, form: Form, tensors: Inputs) -> Gradients:
    """Only gradients, which are like a tensor, are ever left out or reduced."""
    pairs = zip(form.results, form.with_gaps(run(tensors)))
    return tuple(
        [reduce_to(tensors[r.like], y) if r and r.like is not None else y for r, y in pairs]
    )


def _sources(spec: Spec, form: Form, tensors: Inputs) -> tuple[Dims, list[View]]:
    """The shape that the kernel walks, and where each operand is."""
    if spec.layout:
        shape = geometry.halves(spec, 0, tensors[0].shape, tensors[0].stride())[0]
    else:
        shape = geometry.broadcast_shape(tensors)
    views = []
    for i, (x, width) in enumerate(zip(tensors, form.widths)):
        if width == 2:
            views += geometry.halves(spec, i, x.shape, x.stride())[1]
        else:
            views.append(View(i, 0, geometry.broadcast_strides(x, shape)))
    return shape, views


def _targets(
    spec: Spec, form: Form, tensors: Inputs, shape: Dims, sources: list[View]
) -> tuple[list[Output], list[View]]:
    """The tensors to allocate, and where each sum goes."""
    outputs: list[Output] = []
    views = []
    for i, (like, sums) in enumerate(filter(None, form.results)):
        x = tensors[like or 0]
        if len(sums) == 2:
            strides = geometry.dense_strides(x.shape, [x.stride()])
            outputs.append((x.shape, strides, x.dtype))
            views += geometry.halves(spec, i, x.shape, strides)[1]
            continue
        if (form.kind, like) in ((BOTH, len(tensors) - 1), (VALUE, GATE)):
            outputs.append(like or 0)
            views.append(View(i, 0, sources[form.operands(like or 0)[0]].strides))
            continue
        dtype = product_dtype(form, tensors) if like is None else x.dtype
        if like is not None and x.numel() != math.prod(shape):
            # A broadcast tensor's gradient is still to be summed, and rounded only after that.
            dtype = torch.float64 if any_double(tensors) else torch.float32
        models = [view.strides for view in (sources[form.operands(like or 0)[0]], *sources)]
        strides = geometry.dense_strides(shape, models)
        outputs.append((shape, strides, dtype))
        views.append(View(i, 0, strides))
    return outputs, views


def _launch(spec: Spec, form: Form, tensors: Inputs, shape: Dims, sources: list[View]) -> Launch:
    count, operands = math.prod(shape), len(sources)
    outputs, targets = _targets(spec, form, tensors, shape, sources)
    sizes, views = geometry.coalesce(shape, sources + targets)
    reach = geometry.furthest_offset(sizes, views)
    sources, targets = geometry.join_lanes(views[:operands]), geometry.join_lanes(views[operands:])
    lanes = tuple(view.lanes for view in sources + targets)
    bare = form.kind == VALUE and form.gated and len(sizes) == 1 and spec.options == NO_OPTIONS
    block, warps = _tile(form, tensors, bare)

    used = options_used(spec.options)
    rule, detail = _rule(form, used)
    # Where each sum is among the rule's results. Only `backward` returns some that are not needed.
    places = list(range(len(form.sums())))
    if form.kind != OTHER and not spec.layout:
        places = [i for i, needed in enumerate(form.needs()) if needed]
    firsts = accumulate((view.lanes for view in targets[:-1]), initial=0)
    arguments = dict(
        sizes=(*sizes[:-1], 1),
        strides=tuple(view.strides for view in sources + targets),
        count=count,
        **spec.options._asdict(),
        USED=used,
        RULE=rule,
        DETAIL=detail,
        WANTED=tuple(places[i] for i in firsts),
        FORMULA=formula_for(spec.activation, tensors),
        COMPUTE=compute_type(tensors),
        LANES=lanes,
        WIDE=max(reach + block, (count + block) * max(lanes)) >= 2**31,
        BLOCK=block,
    )
    ordered = tuple(arguments[name] for name in fused_activation.arg_names[2:])
    programs = -(-count // block)
    return Launch(fused_activation, programs, ordered, warps, tensors, sources, outputs, targets)


def _rule(form: Form, used: tuple[bool, ...]) -> tuple[Any, object]:
    """The rule, and its last argument."""
    if form.kind == OTHER:
        sums = [
            tuple(n for order, factors in terms for n in (order, sum(1 << i for i in factors)))
            for terms in form.sums()
        ]
        return rules.sums_of_terms, (form.gated, form.top_order(), *sums)
    if form.kind == VALUE:
        return rules.forward, False
    return rules.backward_and_forward if form.kind == BOTH else rules.backward, used[2] or used[3]


def _tile(form: Form, inputs: Inputs, bare: bool) -> tuple[int, int]:
    """Elements and warps per program, as measured on Hopper.

    With four elements a thread, most calls keep enough bytes in flight. Higher derivatives hold
    more registers, and fit better in small programs. One or two 16-bit operands need eight elements
    if the call is `bare`: gated, dense and without options. Any other has more arithmetic per byte,
    and needs sixteen.
    """
    if sum(form.widths) > 2 or any(x.element_size() > 2 for x in inputs):
        return (512, 4) if form.kind == OTHER else (1024, 8)
    return (2048, 8) if bare else (1024, 2)
