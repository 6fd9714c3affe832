"""Works out the arguments of the kernel in kernels-src/jets.py."""

from __future__ import annotations

import math
import struct
from functools import partial

import torch
import triton

from .._core.geometry import Layout, Sized, row_major
from .._core.tensors import Run, Tensors, any_float64, as_dtype
from .._kernels.jets import INSTRUCTIONS, jet_expression
from .._kernels.recurrences import ORDER_LIMIT
from .._runtime.kernel_arguments import compute_type, formula_for
from .._runtime.launch import Launch
from . import on_torch
from .spec import WHOLE, JetSpec
from .tape import ZERO, Instruction, tape_for

_NONE = -1  # In place of an index. Some releases of Triton cannot pass on a tuple that holds None.


def prepare(spec: JetSpec, tensors: Tensors, layouts: list[Layout]) -> Run:
    tape, numbers = tape_for(spec)
    if any(step[0] == "series" and step[3] > ORDER_LIMIT for step in tape.before):
        return partial(on_torch.expression, spec)
    shape, roles, planes = spec.value_shape(tensors[0]), spec.roles(), spec.planes
    rows, width = math.prod(shape[:-1]), shape[-1] if shape else 1
    needed = [i for i, flag in enumerate(spec.needed) if flag]
    targets = {i: k for k, i in enumerate(needed, spec.with_value)}  # The output of each gradient.
    summed = [i for i in needed if roles[i] not in WHOLE]
    tile_rows, tile_width = _tile(spec, width, tensors, bool(summed), len(tape.carried))
    row_tiles, across = triton.cdiv(rows, tile_rows), triton.cdiv(width, tile_width)

    # Each tile stores sums of its own, so that their order never varies. These are their counts.
    counts = {targets[i]: row_tiles * (width if roles[i] == "weights" else 1) for i in summed}
    if spec.is_reduced and spec.with_value:
        counts[0] = across
    dtypes = {k: layouts[k].dtype for k in counts}
    for k, count in counts.items():
        dtype = torch.float64 if any_float64(tensors) else torch.float32
        layouts[k] = row_major((*layouts[k].shape, count), dtype)

    weights, leaves = len(roles) - 1 if planes.is_weighted() else _NONE, []
    for i, first, seconds in zip(tape.carried, tape.firsts, tape.seconds):
        is_affine = roles[i] != "planes"
        source = i + is_affine
        leaves.append((source, is_affine, targets.get(source, _NONE), first, *seconds))
    arguments = (
        rows,
        width,
        tuple(half for number in numbers for half in _padded_halves(number)),
        tuple(formula_for(name, tensors) for name in tape.functions),
        _coded(tape.before),
        _coded(tape.after),
        tape.value if spec.with_value else _NONE,
        tuple(leaves),
        tuple((k, targets[i], i in summed) for i, k in enumerate(tape.gradients) if k != ZERO),
        weights,
        targets.get(weights, _NONE),
        bool(spec.needed),
        spec.is_reduced,
        planes.coordinates,
        planes.second,
        planes.summed,
        compute_type(tensors),
        tile_rows,
        tile_width,
    )
    sized = Sized(row_tiles * across, arguments, layouts)
    run = Launch(jet_expression, sized, tensors, num_warps=4).run
    return partial(_run_and_sum, run, dtypes) if counts else run


def _padded_halves(number: float) -> list[int]:
    return [1 << 33 | half << 1 | 1 for half in struct.unpack("<II", struct.pack("<d", number))]


def _coded(instructions: tuple[Instruction, ...]) -> tuple[Instruction, ...]:
    return tuple((INSTRUCTIONS.index(kind), *arguments) for kind, *arguments in instructions)


def _run_and_sum(run: Run, dtypes: dict[int, torch.dtype], tensors: Tensors) -> Tensors:
    results = list(run(tensors))
    for k, dtype in dtypes.items():
        results[k] = as_dtype(results[k].sum(-1), dtype)
    return tuple(results)


def _tile(spec: JetSpec, width: int, tensors: Tensors, sums: bool, carried: int) -> tuple[int, int]:
    """Rows and columns. A thread takes 16 bytes, or 8 where registers would run short.

    A tile that sums its rows has several, so that it stores few sums. One that sums its columns
    gives each row to one warp.
    """
    is_heavy = sums and carried > 2
    elements = 512 >> (any_float64(tensors) + is_heavy)
    least_rows = 16 if is_heavy else 8 if sums else 4 if spec.is_reduced else 1
    columns = min(triton.next_power_of_2(max(width, 1)), elements // least_rows)
    return elements // columns, columns
