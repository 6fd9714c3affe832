"""Works out the arguments of the kernel in kernels-src/jets.py."""

from __future__ import annotations

import math
import struct
from functools import partial
from itertools import accumulate

import triton

from .._core.geometry import Layout, row_major
from .._core.tensors import Run, Tensors, any_float64
from .._kernels.jets import INSTRUCTIONS, jet_expression
from .._kernels.recurrences import ORDER_LIMIT
from .._runtime.kernel_arguments import compute_type, formula_for
from .._runtime.launch import Launch
from . import on_torch
from .spec import JetSpec
from .tape import ZERO, Instruction, tape_for

_NONE = -1  # In place of an index. Some releases of Triton cannot pass on a tuple that holds None.


def prepare(spec: JetSpec, tensors: Tensors, layouts: list[Layout]) -> Run:
    tape, numbers = tape_for(spec)
    if any(step[0] == "series" and step[-1] > ORDER_LIMIT for step in tape.before):
        return partial(on_torch.expression, spec)
    shape, roles, planes = spec.value_shape(tensors[0]), spec.roles(), spec.planes
    rows, width = math.prod(shape[:-1]), shape[-1] if shape else 1
    summed = spec.summed_rows()
    tile_rows, tile_width, warps = _tile(width, tensors, bool(summed), len(tape.carried))
    row_tiles = triton.cdiv(rows, tile_rows)
    if summed:  # Each tile of rows stores sums of its own, so that their order never varies.
        layouts = [*layouts[:-1], row_major((row_tiles, *layouts[-1].shape), layouts[-1].dtype)]

    # Where each tensor's gradient goes: which output, or which of the summed rows.
    targets = {i: k for k, i in enumerate(spec.whole_gradients(), spec.with_value)}
    targets.update(zip(summed, accumulate(summed.values(), initial=0)))
    weights, leaves = len(roles) - 1 if planes.is_weighted() else _NONE, []
    for i, first, seconds in zip(tape.carried, tape.firsts, tape.seconds):
        is_affine = roles[i] != "planes"
        source = i + is_affine
        leaves.append((source, is_affine, targets.get(source, _NONE), first, *seconds))
    arguments = (
        rows,
        width,
        tuple(struct.unpack("q", struct.pack("d", number))[0] for number in numbers),
        tuple(formula_for(name, tensors) for name in tape.functions),
        _coded(tape.before),
        _coded(tape.after),
        tape.value if spec.with_value else _NONE,
        tuple(leaves),
        tuple((k, targets[i], i in summed) for i, k in enumerate(tape.gradients) if k != ZERO),
        weights,
        targets.get(weights, _NONE),
        bool(spec.needed),
        planes.coordinates,
        planes.second,
        planes.summed,
        sum(summed.values()),
        compute_type(tensors),
        tile_rows,
        tile_width,
    )
    programs = row_tiles * triton.cdiv(width, tile_width)
    run = Launch(jet_expression, programs, arguments, tensors, layouts, num_warps=warps).run
    return partial(_run_and_sum, run) if summed else run


def _coded(instructions: tuple[Instruction, ...]) -> tuple[Instruction, ...]:
    return tuple((INSTRUCTIONS.index(kind), *arguments) for kind, *arguments in instructions)


def _run_and_sum(run: Run, tensors: Tensors) -> Tensors:
    *results, sums = run(tensors)
    return *results, sums.sum(0)


def _tile(width: int, tensors: Tensors, sums: bool, carried: int) -> tuple[int, int, int]:
    """Rows, columns and warps. A tile that sums its rows is tall, so that it stores few sums."""
    elements = 256 if any_float64(tensors) else 512
    columns = min(triton.next_power_of_2(max(width, 1)), elements // 16 if sums else elements)
    return elements // columns, columns, 4
