"""Works out the arguments of kernels-src/grouped.py."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
import triton.language as tl
from torch import Tensor

from .._core.geometry import Dims, Layout, Sized, row_major
from .._core.tensors import Run, Tensors
from .._host import devices
from .._kernels.grouped import RUN, add_shares, grouped_gemm, grouped_weight_grad
from .._mlp.low_rank import dot_size
from .._pointwise.on_triton import up_is_clamped
from .._runtime.kernel_arguments import formula_for, given_options, options_used
from .._runtime.launch import Launch
from .settings import ENDS, FACTOR, NARROW_WIDTH, POSITION, ROWS, WEIGHT, Gemm, RowSettings

_HALVES = {None: (0,), "gate_first": (0, 1), "gate_last": (1, 0), "interleaved": None}
_SLOTS = 256  # Those of one program of `add_shares`.

Tile = tuple[int, int, int]  # A program's rows and columns, and the depth of a step.


def activation_arguments(settings: RowSettings | None, x: Tensor) -> list[Any]:
    """The kernels' parameters from `given_options` to HALVES."""
    if settings is None:
        return [(0.0,), (False,), None, False, (0,)]
    spec = settings.activation.spec
    options = tuple(given_options(spec)), options_used(spec)
    formula = formula_for(spec.activation, (x,))
    return [*options, formula, up_is_clamped(spec.options), _HALVES[spec.layout]]


def gemm_arguments(gemm: Gemm, tensors: Tensors) -> list[Any]:
    """The parameters that both GEMM kernels have, from `given_options` to the depth."""
    weight = tensors[WEIGHT]
    choices = tensors[POSITION].shape[1] if gemm.gathers else 0
    rank = tensors[FACTOR].shape[2] if gemm.is_adapted else 0
    arguments = [*activation_arguments(gemm.activation, weight), gemm.is_backward(), choices, rank]
    return [*arguments, len(weight), gemm.width(weight), weight.shape[2]]


def launch_gemm(
    kernel: Any,
    gemm: Gemm,
    tensors: Tensors,
    sized: Callable[[int, list[Layout]], Sized],
    **options: Any,
) -> Run:
    """`sized` takes the number of rows and the outputs to allocate."""
    examples = tuple([torch.empty_like(x, device="meta") for x in tensors])
    runs = math.ceil(gemm.width(tensors[WEIGHT]) / RUN.value)
    overwrites = gemm.activation is not None and gemm.activation.overwrites

    def for_slots(slots: Dims) -> Sized:
        rows, outputs = slots[0] * slots[1], gemm.layouts(slots, examples)
        if gemm.is_backward():
            shares = row_major((rows, runs), torch.float32)
            outputs = [shares, *outputs[2:]] + [outputs[1]] * (not overwrites)
        return sized(rows, outputs)

    overwritten = [len(tensors) - 1] * overwrites
    run = Launch(kernel, for_slots, tensors, overwritten, counted=POSITION, **options).run
    if not gemm.is_backward():
        return run

    def for_sums(slots: Dims) -> Sized:
        count, (output, *_) = slots[0] * slots[1], gemm.layouts(slots, examples)
        return Sized(math.ceil(count / _SLOTS), [count, runs, _SLOTS], [output])

    like_shares = tensors[WEIGHT].new_empty(0, dtype=torch.float32)
    add_up = Launch(add_shares, for_sums, (like_shares, tensors[POSITION]), counted=1).run

    def run_backward(tensors: Tensors) -> Tensors:
        shares, *hidden, dprojection = run(tensors)
        return *add_up((shares, tensors[POSITION])), dprojection, *hidden

    return run_backward


def gemm(gemm: Gemm, has_short_runs: bool, tensors: Tensors) -> Run:
    weight, x = tensors[WEIGHT], tensors[ROWS]
    experts, columns, _ = weight.shape
    if has_short_runs:
        tile, warps, stages = (16, 64, 256 // x.element_size()), 4, 5
    elif columns <= NARROW_WIDTH and gemm.activation is None:
        tile, warps, stages = (64, dot_size(columns), 128 // x.element_size()), 4, 4
    else:
        tile, warps, stages = _wide_tile(x)
    arguments = [*gemm_arguments(gemm, tensors), 1 << (experts - 1).bit_length(), weight.stride()]
    arguments += [tensors[FACTOR if gemm.is_adapted else WEIGHT].stride(), _accumulator(x), *tile]
    across = math.ceil(columns / tile[1])

    def sized(rows: int, outputs: list[Layout]) -> Sized:
        # Each expert's last tile may have a single row.
        down = (rows + min(experts, rows) * (tile[0] - 1)) // tile[0]
        return Sized(down * across, arguments, outputs)

    return launch_gemm(grouped_gemm, gemm, tensors, sized, **_options(x, tile, warps, stages))


def weight_grad_arguments(gathers: tuple[bool, bool], tensors: Tensors) -> tuple[list[Any], Layout]:
    """The parameters that both kernels have, from CHOICES to the width, and the result's layout."""
    (dy, x), choices = tensors[:ENDS], tensors[POSITION].shape[1]
    arguments = [(choices * gathers[0], choices * gathers[1]), dy.shape[1], x.shape[1]]
    return arguments, row_major((len(tensors[ENDS]), dy.shape[1], x.shape[1]), dy.dtype)


def weight_grad(gathers: tuple[bool, bool], tensors: Tensors) -> Run:
    (arguments, output), dy = weight_grad_arguments(gathers, tensors), tensors[0]
    experts, height, width = output.shape
    if min(height, width) > NARROW_WIDTH:
        tile, warps, stages = _wide_tile(dy)
    else:
        sizes = [min(dot_size(size), 256 // dy.element_size()) for size in (height, width)]
        tile, warps, stages = (sizes[0], sizes[1], 128 // dy.element_size()), 4, 3
    programs = experts * math.ceil(height / tile[0]) * math.ceil(width / tile[1])
    sized = Sized(programs, [*arguments, _accumulator(dy), *tile], [output])
    options = _options(dy, tile, warps, stages)
    if any(gathers):  # The pipeline gives half of its stages to loading the indices.
        options["num_stages"] = 2 * min(options["num_stages"], 3) - 1
    return Launch(grouped_weight_grad, sized, tensors, counted=ENDS, **options).run


def _accumulator(x: Tensor) -> tl.dtype:
    """Hopper multiplies float64 as fast as exact float32, and a long sum then loses nothing."""
    widens = x.dtype is torch.float32 and devices.hopper_processors(x.device) > 0
    return tl.float64 if widens or x.dtype is torch.float64 else tl.float32


def _wide_tile(x: Tensor) -> tuple[Tile, int, int]:
    """The tile, the warps and the stages."""
    if x.element_size() > 2:
        return (64, 64, 128 // x.element_size()), 4, 3
    return (128, 256 if devices.shared_memory(x.device) > 2**17 else 128, 64), 8, 4


def _options(x: Tensor, tile: Tile, warps: int, stages: int) -> dict[str, Any]:
    fitting = devices.shared_memory(x.device) // (x.element_size() * tile[2] * (tile[0] + tile[1]))
    return {"num_warps": warps, "num_stages": min(stages, fitting)}
