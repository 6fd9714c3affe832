"""Works out the arguments of the kernel in kernels-src/jets.py."""

from __future__ import annotations

import struct
from functools import partial

import torch
import triton

from .._core.geometry import Layout, Sized, row_major
from .._core.tensors import Run, Tensors, any_float64, as_dtype, wide_dtype
from .._kernels.jets import INSTRUCTIONS, jet_expression
from .._kernels.recurrences import ORDER_LIMIT
from .._runtime.kernel_arguments import compute_type, formula_for
from .._runtime.launch import Launch
from . import on_torch
from .spec import JetSpec, Stack
from .tape import CLOSING, LATER, OPENING, Instruction, Tape, tape_for

_MOST_PRODUCTS = 4000  # A longer tape would take minutes to compile.
_PRODUCTS_IN_A_SERIES = 25  # Roughly, in its demand for registers.


def prepare(spec: JetSpec, tensors: Tensors, layouts: list[Layout]) -> Run:
    tape, numbers = tape_for(spec)
    if not _suits_kernel(tape):
        return on_torch.prepare(spec, tensors, layouts)
    (rows, width), (inputs, results) = spec.matrix(tensors[0]), spec.stacks(tensors)
    tile_rows, tile_width, warps = _tile(tape, width, tensors, results)
    down, across = triton.cdiv(rows, tile_rows), triton.cdiv(width, tile_width)

    # Each tile stores sums of its own, so that their order never varies.
    summed, wide = {}, wide_dtype(tensors)
    for k, (_, has_rows, has_columns) in enumerate(results):
        shape, _, dtype = layouts[k]
        if not has_columns:
            count = across if has_rows else down * width
            summed[k], layouts[k] = (-1, dtype), row_major((*shape, count), wide)
        elif not has_rows:
            summed[k], layouts[k] = (-2, dtype), row_major((*shape[:-1], down, width), wide)

    arguments = (
        rows,
        width,
        tuple(half for number in numbers for half in _padded_halves(number)),
        tuple(formula_for(name, tensors) for name in tape.functions),
        *[tuple(_coded(each, inputs, results) for each in section) for section in tape.sections],
        *tape.addends[LATER : CLOSING + 1],
        spec.planes.coordinates,
        compute_type(tensors),
        tile_rows,
        tile_width,
    )
    sized = Sized(down * across, arguments, layouts)
    run = Launch(jet_expression, sized, tensors, num_warps=warps).run
    return partial(_run_and_sum, run, summed) if summed else run


def _instructions(tape: Tape, kind: str) -> list[Instruction]:
    return [each for section in tape.sections for each in section if each[0] == kind]


def _products(tape: Tape) -> int:
    return sum(len(total) // 3 for total in _instructions(tape, "total"))


def _suits_kernel(tape: Tape) -> bool:
    orders = [series[3] for series in _instructions(tape, "series")]
    return _products(tape) <= _MOST_PRODUCTS and max(orders, default=0) <= ORDER_LIMIT


def _padded_halves(number: float) -> list[int]:
    return [1 << 33 | half << 1 | 1 for half in struct.unpack("<II", struct.pack("<d", number))]


def _coded(instruction: Instruction, inputs: list[Stack], results: list[Stack]) -> Instruction:
    kind, *arguments = instruction
    if kind in ("load", "store"):
        arguments += (inputs if kind == "load" else results)[arguments[0]][1:]
    return (INSTRUCTIONS.index(kind), *arguments)


def _run_and_sum(run: Run, summed: dict[int, tuple[int, torch.dtype]], tensors: Tensors) -> Tensors:
    results = list(run(tensors))
    for k, (axis, dtype) in summed.items():
        results[k] = as_dtype(results[k].sum(axis), dtype)
    return tuple(results)


def _tile(tape: Tape, width: int, tensors: Tensors, results: list[Stack]) -> tuple[int, int, int]:
    """Rows, columns and warps. A thread takes 16 bytes, or fewer where registers would run short.

    A tile that sums its rows has several, so that it stores few sums. If it does that in a loop, it
    has fewer warps to wait for. One that sums its columns gives each row to one warp.
    """
    work = _products(tape) + _PRODUCTS_IN_A_SERIES * len(_instructions(tape, "series"))
    per_thread = 4 >> min(any_float64(tensors) + (work > 120) + (work > 500), 2)
    row_sums = sum(result.planes for result in results if not result.has_rows)
    warps = 2 if tape.sections[OPENING] and row_sums > 4 else 4
    elements = 32 * warps * per_thread
    if row_sums:
        least_rows = 16 if row_sums > 1 and elements == 512 else 8
    else:
        least_rows = 1 if all(result.has_columns for result in results) else warps
    columns = min(triton.next_power_of_2(max(width, 1)), elements // least_rows)
    return elements // columns, columns, warps
