"""The Triton backend: works out the outputs and arguments of kernels-src/tiling.py for a form."""

import math
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from .._core import geometry
from .._core.geometry import Dims, Layout, View
from .._core.spec import NO_OPTIONS, Options
from .._core.tensors import Run, Tensors, any_float64, reduce_to
from .._kernels import rules
from .._kernels.recurrences import ORDER_LIMIT
from .._kernels.tiling import fused_activation
from .._runtime.kernel_arguments import compute_type, formula_for, options_used
from .._runtime.launch import Launch
from . import on_torch
from .forms import GATE, Form, Kind

# A kernel with more terms would take longer to compile than it is likely to save.
_TERM_LIMIT = 256


def prepare(form: Form, tensors: Tensors) -> Run:
    if form.max_order() > ORDER_LIMIT or sum(map(len, form.sums())) > _TERM_LIMIT:
        return on_torch.prepare(form, tensors)
    shape, sources = _sources(form, tensors)
    run = _launch(form, tensors, shape, sources).run
    likes = [result.like for result in form.results if result.like is not None]
    if form.spec.layout or all(tensors[i].shape == shape for i in likes):
        return run
    return partial(_run_and_reduce, run, form)


def _run_and_reduce(run: Run, form: Form, tensors: Tensors) -> Tensors:
    """The kernel writes a broadcast tensor's gradient at full size, so it still needs summing."""
    pairs = zip(form.results, run(tensors))
    return tuple([y if r.like is None else reduce_to(tensors[r.like], y) for r, y in pairs])


def _sources(form: Form, tensors: Tensors) -> tuple[Dims, list[View]]:
    """The shape that the kernel walks through, and where each operand lies."""
    if form.spec.layout:
        shape = geometry.halves(form.spec, 0, tensors[0].shape, tensors[0].stride())[0]
    else:
        shape = geometry.broadcast_shape(tensors)
    views = []
    for i, (x, count) in enumerate(zip(tensors, form.operand_counts)):
        if count == 2:
            views += geometry.halves(form.spec, i, x.shape, x.stride())[1]
        else:
            views.append(View(i, 0, geometry.broadcast_strides(x, shape)))
    return shape, views


def _targets(
    form: Form, tensors: Tensors, shape: Dims, sources: list[View]
) -> tuple[list[Layout], list[int], list[View]]:
    """The tensors to allocate, the inputs to overwrite, and where each sum goes."""
    allocated, overwritten, views = [], [], []
    for i, result in enumerate(form.results):
        like = GATE if result.like is None else result.like
        x, source = tensors[like], sources[form.operands(like)[0]]
        if result.overwrites:
            overwritten.append(like)
            views += [sources[operand]._replace(tensor=i) for operand in form.operands(like)]
        elif len(result.sums) == 2:
            strides = geometry.dense_strides(x.shape, [x.stride()])
            allocated.append(Layout(x.shape, strides, x.dtype))
            views += geometry.halves(form.spec, i, x.shape, strides)[1]
        else:
            dtype = form.product_dtype(tensors) if result.like is None else x.dtype
            if result.like is not None and x.numel() != math.prod(shape):
                # A broadcast tensor's gradient is rounded only after it has been summed.
                dtype = torch.float64 if any_float64(tensors) else torch.float32
            strides = geometry.dense_strides(shape, [view.strides for view in (source, *sources)])
            allocated.append(Layout(shape, strides, dtype))
            views.append(View(i, 0, strides))
    return allocated, overwritten, views


def _launch(form: Form, tensors: Tensors, shape: Dims, sources: list[View]) -> Launch:
    spec, count, operands = form.spec, math.prod(shape), len(sources)
    allocated, overwritten, targets = _targets(form, tensors, shape, sources)
    sizes, views = geometry.coalesce(shape, sources + targets)
    reach = geometry.furthest_offset(sizes, views)
    sources, targets = geometry.join_lanes(views[:operands]), geometry.join_lanes(views[operands:])
    lanes = tuple(view.lanes for view in sources + targets)
    block, warps = _tile(form, tensors, dense=len(sizes) == 1)
    rule, rule_argument = rule_for(form)
    places = places_of_sums(form)
    first_sums = accumulate((view.lanes for view in targets[:-1]), initial=0)
    arguments = dict(  # These are in the order of the kernel's parameters.
        sizes=(*sizes[:-1], 1),
        strides=tuple(view.strides for view in sources + targets),
        count=count,
        **spec.options._asdict(),
        OPTIONS_USED=options_used(spec.options),
        RULE=rule,
        RULE_ARGUMENT=rule_argument,
        STORED=tuple(places[i] for i in first_sums),
        FORMULA=formula_for(spec.activation, tensors),
        COMPUTE=compute_type(tensors),
        LANES=lanes,
        INT64=max(reach + block, (count + block) * max(lanes)) >= 2**31,
        OVERWRITES=bool(overwritten),
        BLOCK=block,
    )
    return Launch(
        fused_activation, -(-count // block), list(arguments.values()),
        tensors, allocated, overwritten, sources, targets, num_warps=warps,
    )  # fmt: skip


def places_of_sums(form: Form) -> list[int]:
    """Where each of the form's sums is among the results of its rule.

    The backward rules return both the gate's gradient and up's, needed or not, and then the value.
    """
    if form.kind in (Kind.VALUE, Kind.GENERAL):
        return list(range(len(form.sums())))
    places = [i for result in form.gradient_results() for i in form.operands(result.like or 0)]
    return [*places, 2] if form.kind is Kind.GRADIENTS_AND_VALUE else places


def rule_for(form: Form) -> tuple[Any, object]:
    """The rule in kernels-src/rules.py that computes the form, and that rule's last argument."""
    if form.kind is Kind.GENERAL:
        sums = [
            tuple(n for order, factors in terms for n in (order, sum(1 << i for i in factors)))
            for terms in form.sums()
        ]
        return rules.sums_of_terms, (form.gated, form.max_order(), *sums)
    if form.kind is Kind.VALUE:
        return rules.forward, False
    rule = rules.backward if form.kind is Kind.GRADIENTS else rules.backward_and_forward
    return rule, up_is_clamped(form.spec.options)


def up_is_clamped(options: Options) -> bool:
    return options.up_low > -math.inf or options.up_high < math.inf


def _tile(form: Form, tensors: Tensors, dense: bool) -> tuple[int, int]:
    """The elements and warps of one program, as measured on Hopper.

    With four elements a thread, most calls keep enough bytes in flight. Higher derivatives use more
    registers, and fit better in small programs. A call with only one or two 16-bit operands needs
    more: eight elements if it is gated, dense and without options, and otherwise sixteen, because
    it then does more arithmetic for each byte.
    """
    if sum(form.operand_counts) > 2 or any(x.element_size() > 2 for x in tensors):
        return (512, 4) if form.kind is Kind.GENERAL else (1024, 8)
    simplest = form.kind is Kind.VALUE and form.gated and dense and form.spec.options == NO_OPTIONS
    return (2048, 8) if simplest else (1024, 2)
