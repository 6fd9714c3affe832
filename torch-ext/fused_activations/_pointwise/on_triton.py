"""The Triton backend: works out the outputs and arguments of kernels-src/tiling.py for a form."""

import math
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from .._core import geometry
from .._core.geometry import Dims, Layout, Sized, View
from .._core.spec import NO_OPTIONS, Options
from .._core.tensors import Run, Tensors, reduce_to, wide_dtype
from .._kernels import rules
from .._kernels.recurrences import ORDER_LIMIT
from .._kernels.tiling import fused_activation
from .._runtime.kernel_arguments import compute_type, formula_for, given_options, options_used
from .._runtime.launch import Launch
from . import on_torch
from .forms import GATE, ROW_SCALE, Form, Kind

# A kernel with more terms would take longer to compile than it is likely to save.
_TERM_LIMIT = 256
_LONGEST_RUN = 128  # A warp holds that many elements, and so sums them without shared memory.


def prepare(form: Form, tensors: Tensors) -> Run:
    order = max(form.max_order(), form.max_up_order())
    if order > ORDER_LIMIT or sum(map(len, form.sums())) > _TERM_LIMIT:
        return on_torch.prepare(form, tensors)
    shape, sources = _sources(form, tensors)
    allocated, overwritten, targets = _targets(form, tensors, shape, sources)
    run = _launch(form, tensors, shape, sources, targets, allocated, overwritten).run
    likes = [result.like for result in form.results if result.like is not None]
    if all(tensors[i].shape == shape or form.operand_counts[i] == 2 for i in likes):
        return run
    return partial(_run_and_reduce, run, form)


class _TwoRows(NamedTuple):
    """Stands for a dense tensor. With two rows, its strides are those of any larger number."""

    shape: Dims
    dtype: torch.dtype

    def stride(self) -> Dims:
        return self.shape[1], 1

    def dim(self) -> int:
        return 2

    def numel(self) -> int:
        return math.prod(self.shape)


def prepare_rows(form: Form, tensors: Tensors) -> Run:
    """For dense tensors whose rows correspond. It serves any number of rows."""
    pairs: Any = tuple([_TwoRows((2, x.shape[-1]), x.dtype) for x in tensors])
    shape, sources = _sources(form, pairs)
    allocated, overwritten, targets = _targets(form, pairs, shape, sources)
    return _launch(form, tensors, shape, sources, targets, allocated, overwritten, True).run


def prepare_filling(form: Form, tensors: Tensors) -> Run:
    """Store a value in the last tensor, which has its shape and is not one of its operands."""
    shape, sources = _sources(form, tensors[:-1])
    targets = [View(0, 0, tensors[-1].stride())]
    return _launch(form, tensors, shape, sources, targets, [], [len(tensors) - 1]).run


def _run_and_reduce(run: Run, form: Form, tensors: Tensors) -> Tensors:
    """The kernel leaves a broadcast tensor's gradient to be summed, wholly or in part."""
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
            allocated.append(Layout(tuple(x.shape), strides, x.dtype))
            views += geometry.halves(form.spec, i, x.shape, strides)[1]
        else:
            dtype = form.product_dtype(tensors) if result.like is None else x.dtype
            if result.like is not None and x.numel() != math.prod(shape):
                # A broadcast tensor's gradient is rounded only after it has been summed.
                dtype = wide_dtype(tensors)
            strides = geometry.dense_strides(shape, [view.strides for view in (source, *sources)])
            allocated.append(Layout(tuple(shape), strides, dtype))
            views.append(View(i, 0, strides))
    return allocated, overwritten, views


def _launch(
    form: Form,
    tensors: Tensors,
    shape: Dims,
    sources: list[View],
    targets: list[View],
    allocated: list[Layout],
    overwritten: list[int],
    any_rows: bool = False,
) -> Launch:
    spec, count, operands = form.spec, math.prod(shape), len(sources)
    walked, views = shape, sources + targets
    if spec.block > 1:
        held = [*form.operand_counts, *[len(result.sums) for result in form.results]]
        packed = [n == 2 for n in held for _ in range(n)]
        walked, views = geometry.in_blocks(spec, shape, views, packed)
    sizes, views = geometry.coalesce(walked, views)
    reach = geometry.furthest_offset(sizes, views)
    if form.row_scaled and views[ROW_SCALE].strides[0] == 0:
        _share_rows(form, math.gcd(sizes[0], shape[-1], _LONGEST_RUN), views, allocated)
    sources, targets = geometry.join_lanes(views[:operands]), geometry.join_lanes(views[operands:])
    lanes = tuple(view.lanes for view in sources + targets)
    block, warps = _tile(form, tensors, dense=len(sizes) == 1)
    rule, rule_argument = rule_for(form)
    places = places_of_sums(form)
    first_sums = accumulate((view.lanes for view in targets[:-1]), initial=0)
    arguments = dict(  # These are in the order of the kernel's parameters.
        sizes=(*sizes[:-1], 1),
        strides=tuple(view.strides for view in sources + targets),
        count=None,
        **given_options(spec)._asdict(),
        OPTIONS_USED=options_used(spec),
        RULE=rule,
        RULE_ARGUMENT=rule_argument,
        STORED=tuple(places[i] for i in first_sums),
        FORMULA=formula_for(spec.activation, tensors),
        COMPUTE=compute_type(tensors),
        LANES=lanes,
        RUNS=tuple(view.run for view in sources + targets),
        INT64=None,
        OVERWRITES=any(result.overwrites for result in form.results),
        BLOCK=block,
    )
    widest = max([x.shape[-1] for x in tensors]) if any_rows else 0
    values, at_count, at_int64 = [*arguments.values()], *map([*arguments].index, ("count", "INT64"))
    lanes_at_most = max(lanes)

    def sized(first: torch.Size) -> Sized:
        elements, furthest, outputs = count, reach, allocated
        if any_rows:
            rows, outputs = first.numel() // first[-1], []
            elements, furthest = rows * shape[-1], rows * widest
            for (_, width), _, dtype in allocated:
                outputs.append(geometry.row_major((*first[:-1], width), dtype))
        own = values.copy()
        own[at_count] = elements
        own[at_int64] = furthest + block >= 2**31 or (elements + block) * lanes_at_most >= 2**31
        return Sized(-(-elements // block), own, outputs, (own[at_int64], elements >= 2**31))

    return Launch(fused_activation, sized, tensors, overwritten, sources, targets, num_warps=warps)


def _share_rows(form: Form, run: int, views: list[View], allocated: list[Layout]) -> None:
    """Have the kernel load a row's scale once for each run, and sum its gradient over each."""
    views[ROW_SCALE] = views[ROW_SCALE]._replace(run=run)
    like = form.results[-1].like
    if like is not None and form.is_row_scale(like) and allocated[-1].strides[-1] == 1:
        (*leading, width), (*steps, _), dtype = allocated[-1]
        allocated[-1] = Layout((*leading, width // run), (*[n // run for n in steps], 1), dtype)
        views[-1] = views[-1]._replace(run=run)


def places_of_sums(form: Form) -> list[int]:
    """Where each of the form's sums is among the results of its rule.

    The backward rules return both the gate's gradient and up's, needed or not, and then either
    the value or the gradient of the rows' scales.
    """
    if form.kind in (Kind.VALUE, Kind.GENERAL):
        return list(range(len(form.sums())))
    places = [i for result in form.gradient_results() for i in form.operands(result.like or 0)]
    return [*places, 2] if form.kind is Kind.GRADIENTS_AND_VALUE else places


def rule_for(form: Form) -> tuple[Any, object]:
    """The rule in kernels-src/rules.py that computes the form, and that rule's last argument."""
    if form.kind is Kind.GENERAL:
        sums = [
            tuple(n for *orders, factors in terms for n in (*orders, sum(1 << i for i in factors)))
            for terms in form.sums()
        ]
        return rules.sums_of_terms, (form.max_order(), form.max_up_order(), *sums)
    if form.kind is Kind.VALUE:
        return rules.forward, False
    rule = rules.backward if form.kind is Kind.GRADIENTS else rules.backward_and_forward
    return rules.row_scaled_backward if form.row_scaled else rule, up_is_clamped(form.spec.options)


def up_is_clamped(options: Options) -> bool:
    return options.up_low > -math.inf or options.up_high < math.inf


def _tile(form: Form, tensors: Tensors, dense: bool) -> tuple[int, int]:
    """The elements and warps of one program, as measured on Hopper.

    With four elements a thread, most calls keep enough bytes in flight. Higher derivatives use more
    registers, and fit better in small programs. A call with only one or two 16-bit operands needs
    more: eight elements if it is gated, dense and without options, and otherwise sixteen, because
    it then does more arithmetic for each byte. A soft cap has registers for only eight.
    """
    streamed = [i for i in range(len(tensors)) if not form.is_row_scale(i)]
    is_wide = any(tensors[i].element_size() > 2 for i in streamed)
    if is_wide or sum(form.operand_counts) - form.row_scaled > 2:
        return (512, 4) if form.kind is Kind.GENERAL else (1024, 8)
    if form.spec.activation == "situ" or form.spec.options.has_softcap():
        return 512, 2
    simplest = form.kind is Kind.VALUE and form.gated and dense and form.spec.options == NO_OPTIONS
    return (2048, 8) if simplest else (1024, 2)
