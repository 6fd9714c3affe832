"""Works out the arguments of the kernels in kernels-src/quantize.py."""

from __future__ import annotations

import math
import struct
from functools import partial
from typing import Callable, NamedTuple

import torch
import triton

from .._core import geometry
from .._core.geometry import Dims, Layout, Sized, View
from .._core.spec import Spec
from .._core.tensors import Run, Tensors
from .._host.devices import max_warps, rounds_to_float8
from .._kernels.quantize import PADDING_BLOCK, from_fp8, quantize
from .._runtime.kernel_arguments import compute_type, formula_for, given_options, options_used
from .._runtime.launch import Launch
from . import formats, on_torch
from .formats import Element, Format


def prepare_gated(spec: Spec, format: Format, tensors: Tensors) -> Run:
    shape = geometry.broadcast_shape(tensors[:2])
    if 0 in shape:
        return partial(on_torch.gated_quantized, spec, format)
    outputs = formats.output_layouts(format, shape, len(tensors) > 2)
    return _quantize(spec, format, format.limits(), tensors, lambda shape: outputs)


def prepare_quantize(tensors: Tensors) -> Run:
    (x,) = tensors
    if not (_suits_cache_kernels(x, x.dtype) and x.stride(-1) == 1):
        return on_torch.quantize
    limits = (formats.CACHE_PEAK, torch.finfo(x.dtype).tiny, math.inf)
    unused = Spec("relu")  # With a single input, the kernel applies no activation.
    return _quantize(
        unused, Format(), limits, tensors, partial(formats.cache_layouts, x.dtype, x.device)
    )


def prepare_dequantize(tensors: Tensors) -> Run:
    values, scales = tensors
    if not (_suits_cache_kernels(values, scales.dtype) and all(x.is_contiguous() for x in tensors)):
        return on_torch.dequantize
    block, dtype = 2048, scales.dtype

    def sized(shape: torch.Size) -> Sized:
        count, output = shape.numel(), geometry.row_major(shape, dtype)
        variant = count >= 2**31, count % 16 == 0  # Triton compiles a binary for each of these.
        return Sized(-(-count // block), (count, shape[-1], block), [output], variant)

    return Launch(from_fp8, sized, tensors, num_warps=4).run


def _suits_cache_kernels(x: torch.Tensor, dtype: torch.dtype) -> bool:
    return x.numel() > 0 and formats.has_row_scales(x.shape) and dtype is not torch.float64


def _quantize(
    spec: Spec,
    format: Format,
    limits: tuple[float, ...],
    tensors: Tensors,
    outputs_for: Callable[[Dims], list[Layout]],
) -> Run:
    """A single dense input may have any number of rows."""
    inputs, device, is_static = tensors[:2], tensors[0].device, format.scales == "given"
    shape, strides, _ = geometry.row_major(geometry.broadcast_shape(inputs), torch.uint8)
    width, is_single = shape[-1] if shape else 1, len(inputs) == 1
    # With a static scale, any group size gives the same result, so take a convenient one.
    group = math.gcd(width, 128) if is_static else format.group_size or width
    tile = _tile(group, format.element)
    views = [View(i, 0, geometry.broadcast_strides(x, shape)) for i, x in enumerate(inputs)]
    sizes, views = geometry.coalesce(shape, [*views, View(0, 0, strides)])
    reach, margin = geometry.furthest_offset(sizes, views), tile.groups * (group + tile.block)
    arguments = dict(  # These are in the order of the kernel's parameters.
        sizes=(*sizes[:-1], 1),
        strides=tuple(view.strides for view in views[:-1]),
        groups=None,
        rows=None,
        given_options=tuple(given_options(spec)),
        limits=limits,
        number=format.number,
        OPTIONS_USED=options_used(spec),
        FORMULA=formula_for(spec.activation, inputs),
        COMPUTE=compute_type(inputs),
        FORMAT=tuple(format.element),
        SCALES=format.scales,
        ORDER=format.order,
        PEAK_BITS=struct.unpack("i", struct.pack("f", limits[0]))[0],
        NATIVE_E4M3=rounds_to_float8(device),
        INT64=None,
        GROUPS_PER_ROW=1 if is_static else width // group,
        GROUP_SIZE=group,
        GROUPS=tile.groups,
        BLOCK=tile.block,
        HELD_CHUNKS=tile.held_chunks,
    )

    def sized(first: torch.Size) -> Sized:
        count, outputs = math.prod(first if is_single else shape), outputs_for(first)
        programs = -(-count // (tile.groups * group))
        if format.order == "swizzled":
            programs += triton.cdiv(_to_pad(count // width, width // group), PADDING_BLOCK.value)
        largest = max(reach + margin, count + margin, *[math.prod(y.shape) for y in outputs])
        own = {"groups": count // group, "rows": count // width, "INT64": largest >= 2**31}
        return Sized(programs, [*(arguments | own).values()], outputs, own["INT64"])

    return Launch(quantize, sized, tensors, num_warps=min(tile.warps, max_warps(device))).run


def _to_pad(rows: int, groups: int) -> int:
    """How many of the last swizzled scales have any padding among them."""
    padded_rows, padded_groups = formats.padded(rows, groups)
    if padded_groups > groups:
        return padded_rows * padded_groups
    return formats.SWIZZLED_TILE[0] * groups * (padded_rows > rows)


class _Tile(NamedTuple):
    groups: int
    block: int
    held_chunks: int
    warps: int


def _tile(group_size: int, element: Element) -> _Tile:
    """What one program takes on, as measured on Hopper. The kernel explains the terms."""
    if element.per_byte() == 2:  # A thread takes a whole group, and shares nothing with others.
        return _Tile(64, 8, group_size // 8, 2)
    block = triton.next_power_of_2(group_size)
    if group_size <= 256:
        return _Tile(2048 // block, block, 1, 4)
    block = min(max(triton.next_power_of_2(-(-group_size // 6)), 256), 4096)
    groups, chunks = max(512 // block, 1), -(-group_size // block)
    # A thread takes eight elements of each chunk. It takes four of the largest chunks if that lets
    # two programs share a multiprocessor, or if it would otherwise run out of registers.
    per_thread = 4 if block == 4096 and chunks not in (5, 6) else 8
    return _Tile(groups, block, min(chunks, 10), groups * block // (32 * per_thread))
