"""Works out the arguments of the kernels in kernels-src/fp8.py."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import torch
import triton

from .._core import geometry
from .._core.geometry import Layout, View
from .._core.spec import Spec
from .._core.tensors import Run, Tensors
from .._host.devices import max_warps, rounds_to_float8
from .._kernels.fp8 import from_fp8, to_fp8
from .._runtime.kernel_arguments import compute_type, formula_for, options_used
from .._runtime.launch import Launch
from . import formats, on_torch
from .formats import Scales, Scaling


def prepare_gated_fp8(spec: Spec, scaling: Scaling, tensors: Tensors) -> Run:
    shape = geometry.broadcast_shape(tensors[:2])
    if 0 in shape:
        return partial(on_torch.gated_fp8, spec, scaling)
    bounds = (scaling.number,) * 2 if scaling.kind is Scales.NUMBER else formats.SCALE_BOUNDS
    outputs = formats.output_layouts(scaling, shape)
    return _to_fp8(spec, scaling, (formats.E4M3_MAX, *bounds), tensors, outputs)


def prepare_quantize(tensors: Tensors) -> Run:
    (x,) = tensors
    if not (_suits_cache_kernels(x, x.dtype) and x.stride(-1) == 1):
        return on_torch.quantize
    limits = (formats.CACHE_PEAK, torch.finfo(x.dtype).tiny, math.inf)
    unused = Spec("relu")  # With a single input, the kernel applies no activation.
    return _to_fp8(unused, Scaling(Scales.PER_ROW), limits, tensors, formats.cache_layouts(x))


def prepare_dequantize(tensors: Tensors) -> Run:
    values, scales = tensors
    if not (_suits_cache_kernels(values, scales.dtype) and all(x.is_contiguous() for x in tensors)):
        return on_torch.dequantize
    count, block, output = values.numel(), 2048, geometry.row_major(values.shape, scales.dtype)
    arguments = (count, values.shape[-1], block)
    return Launch(from_fp8, -(-count // block), arguments, tensors, [output], num_warps=4).run


def _suits_cache_kernels(x: torch.Tensor, dtype: torch.dtype) -> bool:
    return x.numel() > 0 and formats.has_row_scales(x) and dtype is not torch.float64


def _to_fp8(
    spec: Spec, scaling: Scaling, limits: tuple[float, ...], tensors: Tensors, outputs: list[Layout]
) -> Run:
    inputs, device, (shape, strides, _) = tensors[:2], tensors[0].device, outputs[0]
    count, width = math.prod(shape), shape[-1] if shape else 1
    # With a static scale, any group size gives the same result, so take a convenient one.
    group = math.gcd(width, 128) if scaling.is_static() else scaling.group_size or width
    tile = _tile(group)
    views = [View(i, 0, geometry.broadcast_strides(x, shape)) for i, x in enumerate(inputs)]
    sizes, views = geometry.coalesce(shape, [*views, View(0, 0, strides)])
    reach = geometry.furthest_offset(sizes, views) + tile.groups * (group + tile.block)
    arguments = dict(  # These are in the order of the kernel's parameters.
        sizes=(*sizes[:-1], 1),
        strides=tuple(view.strides for view in views[:-1]),
        groups=count // group,
        rows=count // width,
        given_options=tuple(spec.options),
        limits=limits,
        OPTIONS_USED=options_used(spec.options),
        FORMULA=formula_for(spec.activation, inputs),
        COMPUTE=compute_type(inputs),
        STATIC_SCALE=scaling.is_static(),
        SCALE_IS_INPUT=scaling.kind is Scales.TENSOR,
        NATIVE_FP8=rounds_to_float8(device),
        INT64=reach >= 2**31,
        GROUPS_PER_ROW=1 if scaling.is_static() else width // group,
        GROUP_SIZE=group,
        GROUPS=tile.groups,
        BLOCK=tile.block,
        HELD_CHUNKS=tile.held_chunks,
    )
    programs, warps = -(-count // (tile.groups * group)), min(tile.warps, max_warps(device))
    return Launch(to_fp8, programs, list(arguments.values()), tensors, outputs, num_warps=warps).run


class _Tile(NamedTuple):
    groups: int
    block: int
    held_chunks: int
    warps: int


def _tile(group_size: int) -> _Tile:
    """What one program takes on, as measured on Hopper. The kernel explains the terms."""
    block = triton.next_power_of_2(group_size)
    if group_size <= 256:
        return _Tile(2048 // block, block, 1, 4)
    # A thread takes eight elements of each chunk, and has registers for five or six chunks.
    block = min(max(triton.next_power_of_2(-(-group_size // 6)), 256), 8192)
    groups, held = max(512 // block, 1), min(-(-group_size // block), 5 if block == 8192 else 6)
    return _Tile(groups, block, held, groups * block // 256)
