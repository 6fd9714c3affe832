"""Works out the FP8 kernels' arguments, for `gated_fp8` and for the cache."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import triton

from .._kernels.fp8 import from_fp8, to_fp8
from .._spec import Scaling, Spec
from .._support import most_warps, rounds_to_float8
from . import Inputs, Run, geometry, torch_backend, torch_fp8
from .geometry import Layout, View
from .launch import Launch
from .triton_arguments import compute_type, formula_for, options_used, whole


def prepare_fp8(spec: Spec, scaling: Scaling, tensors: Inputs) -> Run:
    outputs = torch_fp8.output_layouts(scaling, tensors)
    if 0 in outputs[0][0]:
        return torch_backend.prepare_fp8(spec, scaling, tensors)
    bounds = (scaling.static,) * 2 if scaling.static else torch_fp8.SCALES
    return _to_fp8(spec, scaling, (torch_fp8.LARGEST, *bounds), tensors, outputs)


def prepare_cache(restoring: bool, tensors: Inputs) -> Run:
    """The kernels serve rows that lie along memory and have scales of their own."""
    x, dtype = tensors[0], tensors[-1].dtype
    rows = all(y.is_contiguous() for y in tensors) if restoring else x.stride()[-1:] == (1,)
    if not (rows and x.numel() and torch_fp8.has_row_scales(x)) or dtype is torch.float64:
        return torch_backend.prepare_cache(restoring, tensors)
    if not restoring:
        limits = (torch_fp8.CACHE_PEAK, torch.finfo(dtype).tiny, math.inf)
        # With one input, the activation is not used.
        return _to_fp8(Spec("relu"), Scaling(), limits, tensors, torch_fp8.cache_layouts(x))
    block, outputs = 2048, [(x.shape, geometry.row_major_strides(x.shape), dtype)]
    programs, arguments = -(-x.numel() // block), (x.numel(), x.shape[-1], block)
    return Launch(
        from_fp8, programs, arguments, 4, tensors, whole(tensors), outputs, whole(outputs)
    ).run


def _to_fp8(
    spec: Spec,
    scaling: Scaling,
    limits: tuple[float, ...],
    tensors: Inputs,
    outputs: Sequence[Layout],
) -> Run:
    inputs, (shape, strides, _) = tensors[:2], outputs[0]
    count, width = math.prod(shape), shape[-1] if shape else 1
    static = len(tensors) == 3 or scaling.static is not None
    group = math.gcd(width, 128) if static else scaling.group or width
    groups, block, held, warps = _tile(group)
    warps = min(warps, most_warps(inputs[0].device))
    views = [View(i, 0, geometry.broadcast_strides(x, shape)) for i, x in enumerate(inputs)]
    sizes, views = geometry.coalesce(shape, [*views, View(0, 0, strides)])
    arguments = dict(
        sizes=(*sizes[:-1], 1),
        strides=tuple(view.strides for view in views[:-1]),
        groups=count // group,
        rows=count // width,
        given=tuple(spec.options),
        limits=limits,
        USED=options_used(spec.options),
        FORMULA=formula_for(spec.activation, inputs),
        COMPUTE=compute_type(inputs),
        STATIC=static,
        NATIVE=rounds_to_float8(inputs[0].device),
        WIDE=geometry.furthest_offset(sizes, views) + groups * (group + block) >= 2**31,
        PER_ROW=1 if static else width // group,
        GROUP=group,
        GROUPS=groups,
        BLOCK=block,
        HELD=held,
    )
    ordered = tuple(arguments[name] for name in to_fp8.arg_names[2:])
    programs = -(-count // (groups * group))
    return Launch(
        to_fp8, programs, ordered, warps, tensors, whole(tensors), outputs, whole(outputs)
    ).run


def _tile(group: int) -> tuple[int, int, int, int]:
    """Groups per program, a chunk's columns, the chunks held, and warps, as measured on Hopper."""
    block = triton.next_power_of_2(group)
    if group <= 256:
        return 2048 // block, block, 1, 4
    # A thread takes eight elements of each chunk, and has registers for five or six chunks.
    block = min(max(triton.next_power_of_2(-(-group // 6)), 256), 8192)
    groups, held = max(512 // block, 1), min(-(-group // block), 5 if block == 8192 else 6)
    return groups, block, held, groups * block // 256
