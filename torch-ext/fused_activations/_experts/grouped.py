"""The experts' grouped GEMMs, in which each expert has a run of the rows.

torch's `grouped_mm` is the faster on long runs, but only bfloat16 on some GPUs has a kernel for it.
Ours takes the rest on Triton. Where the torch backend cannot use it either, it loops over the runs.
The rows after the last run belong to no expert, and may hold anything.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.geometry import Layout, Sized, row_major
from .._core.tensors import Run, Tensors
from .._host import devices
from .._runtime.step import BySize, Kernel, Step
from .routing import GATHER

_SHORT_RUN = 16  # With at most so many rows for each expert, the time is all in reading weights.
_OURS = "its own grouped GEMM"


class GroupedGemm(Step[None]):
    """From the rows, a stack of weights and `ends` to `F.linear` of each row with its expert's.

    If `order` and `position` follow, the first tensor has the tokens, which it gathers into rows.
    """

    def expression(self, settings: None, tensors: Tensors) -> Tensors:
        rows, weight, ends, *gathering = tensors
        rows = GATHER.expression(None, (rows, *gathering))[0] if gathering else rows
        *runs, rest = _runs(rows, ends)
        # An expert without rows is skipped, but the first keeps the result tied to the operands.
        pairs = enumerate(zip(runs, weight.unbind()))
        parts = [F.linear(run, matrix) for i, (run, matrix) in pairs if len(run) or not i]
        return (torch.cat([*parts, parts[0].new_zeros(len(rest), weight.shape[1])]),)

    def layouts(self, settings: None, tensors: Tensors) -> list[Layout]:
        rows = tensors[3 if len(tensors) > 3 else 0].shape[0]
        return [row_major((rows, tensors[1].shape[1]), tensors[0].dtype)]

    def on_torch(self, settings: None, tensors: Tensors) -> Run:
        vendor = _vendor(tensors, partial(_gather_and_multiply, GATHER.on_torch))
        return BySize(lambda shape: vendor, super().on_torch(settings, tensors))

    def on_triton(self, settings: None, tensors: Tensors) -> Run:
        x, weight, _, *gathering = tensors
        if not devices.dot_accepts(x.device, x.dtype):
            return self.on_torch(settings, tensors)
        vendor = _vendor(tensors, partial(_gather_and_multiply, GATHER.on_triton)) * x.is_cuda
        short, long = (Kernel(_OURS, flag, partial(_launch_gemm, flag)) for flag in (True, False))
        choices, most = gathering[1].shape[1] if gathering else 1, _SHORT_RUN * len(weight)
        return BySize(
            lambda shape: [short] if shape[0] * choices <= most else [*vendor, long],
            super().on_torch(settings, tensors),
        )


def _gather_and_multiply(prepare_gather: Any, tensors: Tensors) -> Run:
    gather = tensors[3:] and prepare_gather(None, (tensors[0], *tensors[3:]))

    def run(tensors: Tensors) -> Tensors:
        rows = gather((tensors[0], *tensors[3:]))[0] if gather else tensors[0]
        return (F.grouped_mm(rows, tensors[1].mT, offs=tensors[2]),)

    return run


def _launch_gemm(short_runs: bool, tensors: Tensors) -> Run:
    from .._kernels.grouped import grouped_gemm
    from .._runtime.launch import Launch

    x, weight, _, *gathering = tensors
    (experts, width, depth), dtype = weight.shape, x.dtype
    choices, (tile, options) = gathering[1].shape[1] if gathering else 1, _tile(x, short_runs)
    arguments = [choices, weight.stride(), 1 << (experts - 1).bit_length()]
    arguments += [experts, width, depth, _accumulator(x), *tile]

    def sized(shape: torch.Size) -> Sized:
        rows = shape[0] * choices  # Each expert's last tile may have a single one.
        tiles = (rows + min(experts, rows) * (tile[0] - 1)) // tile[0]
        return Sized(
            tiles * math.ceil(width / tile[1]), arguments, [row_major((rows, width), dtype)]
        )

    return Launch(grouped_gemm, sized, tensors, **options).run


class GroupedWeightGrad(Step[None]):
    """From dy, x and `ends` to dyᵀ·x over each expert's rows. That is zero for one without any."""

    def expression(self, settings: None, tensors: Tensors) -> Tensors:
        dy, x, ends = tensors
        pairs = zip(_runs(dy, ends)[:-1], _runs(x, ends))
        return (torch.stack([a.t().mm(b) for a, b in pairs]),)

    def layouts(self, settings: None, tensors: Tensors) -> list[Layout]:
        dy, x, ends = tensors
        return [row_major((ends.shape[0], dy.shape[1], x.shape[1]), dy.dtype)]

    def on_torch(self, settings: None, tensors: Tensors) -> Run:
        vendor = _vendor(tensors, lambda tensors: _vendors_weight_grad)
        return BySize(lambda shape: vendor, super().on_torch(settings, tensors))

    def on_triton(self, settings: None, tensors: Tensors) -> Run:
        dy = tensors[0]
        if not devices.dot_accepts(dy.device, dy.dtype):
            return self.on_torch(settings, tensors)
        short_runs = dy.shape[1] <= _SHORT_RUN
        kernels = _vendor(tensors, lambda tensors: _vendors_weight_grad) * (
            dy.is_cuda and not short_runs
        )
        kernels.append(Kernel(_OURS, (self.name, short_runs), partial(self._launch, short_runs)))
        return BySize(lambda shape: kernels, super().on_torch(settings, tensors))

    def _launch(self, short_runs: bool, tensors: Tensors) -> Run:
        from .._kernels.grouped import grouped_weight_grad
        from .._runtime.launch import Launch

        (output,), (tile, options) = self.layouts(None, tensors), _tile(tensors[0], short_runs)
        experts, height, width = output.shape
        programs = experts * math.ceil(height / tile[0]) * math.ceil(width / tile[1])
        sized = Sized(programs, [height, width, _accumulator(tensors[0]), *tile], [output])
        return Launch(grouped_weight_grad, sized, tensors, counted=2, **options).run


def _vendors_weight_grad(tensors: Tensors) -> Tensors:
    return (F.grouped_mm(tensors[0].t(), tensors[1], offs=tensors[2]),)


GROUPED_GEMM = GroupedGemm("grouped_gemm")
GROUPED_WEIGHT_GRAD = GroupedWeightGrad("grouped_weight_grad")


def _runs(rows: Tensor, ends: Tensor) -> Tensors:
    """Each expert's rows, and then those that remain."""
    return tuple(rows.tensor_split(ends.tolist()))


def _vendor(tensors: Tensors, prepare: Any) -> list[Kernel]:
    """`grouped_mm`, if it takes the first two tensors, and on a GPU without waiting for it.

    Some builds of torch have one that only raises.
    """
    operands, ends = tensors[:2], tensors[2]
    is_served = devices.has_grouped_gemm(ends.device, operands[0].dtype) and len(ends) < 1024
    is_served = is_served and all(
        x.dtype is operands[0].dtype
        and x.data_ptr() % 16 == 0
        and x.shape[-1] % 8 == x.shape[1] % 8 == 0
        and (x.is_contiguous() or x.mT.is_contiguous())
        for x in operands
    )
    return [Kernel("grouped_mm", None, prepare)] if is_served else []


def _accumulator(x: Tensor) -> Any:
    """Hopper multiplies float64 as fast as exact float32, and a long sum then loses nothing."""
    import triton.language as tl

    widens = x.dtype is torch.float32 and devices.hopper_processors(x.device) > 0
    return tl.float64 if widens or x.dtype is torch.float64 else tl.float32


def _tile(x: Tensor, short_runs: bool) -> tuple[tuple[int, int, int], dict[str, Any]]:
    """A program's rows and columns, the depth of a step, and the options of the launch."""
    size, shared = x.element_size(), devices.shared_memory(x.device)
    if short_runs:
        tile, warps, stages = (16, 64, 256 // size), 4, 5
    elif size > 2:
        tile, warps, stages = (64, 64, 128 // size), 4, 3
    else:
        tile, warps, stages = (128, 256 if shared > 2**17 else 128, 64), 8, 4
    fitting = shared // (size * tile[2] * (tile[0] + tile[1]))
    return tile, {"num_warps": warps, "num_stages": min(stages, fitting)}
