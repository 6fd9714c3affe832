"""The experts' matrix products, in which each expert has a run of the rows.

torch's `grouped_mm` is the faster on long runs, but only bfloat16 on some GPUs has a kernel for it.
Ours takes the rest on Triton. Where the torch backend cannot use it either, it loops over the runs.
The rows after the last run belong to no expert, and may hold anything.
"""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.geometry import Layout, row_major
from .._core.tensors import Run, Tensors
from .._host import devices
from .._runtime.backends import warn_once
from .._runtime.operation import Plan
from .._runtime.step import Step
from .routing import GATHER, Routing

_SHORT_RUN = 16  # With at most so many rows for each expert, the time is all in reading weights.

_failed: set[tuple[torch.device, torch.dtype]] = set()  # Where `grouped_mm` has raised.


def multiply(plan: Plan[Any], rows: Tensor, weight: Tensor, routing: Routing) -> Tensor:
    """`F.linear` of each row with its expert's weight."""
    return MULTIPLY.step(plan, rows, weight, routing.ends)[0]


def multiply_tokens(plan: Plan[Any], x: Tensor, weight: Tensor, routing: Routing) -> Tensor:
    """The same, for rows that are still to be gathered from their tokens."""
    return MULTIPLY.step(plan, x, weight, routing.ends, routing.order, routing.position)[0]


def correlate(plan: Plan[Any], left: Tensor, right: Tensor, routing: Routing) -> Tensor:
    """`left.T @ right` over each expert's rows. It is zero for an expert that has none."""
    return CORRELATE.step(plan, left, right, routing.ends)[0]


class Multiply(Step[None]):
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
        if not _vendor_takes(tensors[2], tensors[0], tensors[1]):
            return super().on_torch(settings, tensors)
        return _unless_it_fails(_with_vendor(GATHER.on_torch(None, tensors)), self.on_torch)

    def on_triton(self, settings: None, tensors: Tensors) -> Run:
        from .._kernels.grouped import multiply_groups

        x, weight, ends, *gathering = tensors
        (experts, width, depth), rows = weight.shape, len(gathering[0] if gathering else x)
        is_short = rows <= _SHORT_RUN * experts
        if not devices.dot_accepts(x.dtype):
            return self.on_torch(settings, tensors)
        if x.is_cuda and not is_short and _vendor_takes(ends, x, weight):
            gather = gathering and GATHER.on_triton(None, (x, *gathering))
            return _unless_it_fails(_with_vendor(gather), self.on_triton)
        tile, options = _tile(x, is_short)
        # Each expert's last tile may have a single row.
        tiles = (rows + min(experts, rows) * (tile[0] - 1)) // tile[0]
        arguments = [rows // len(x), weight.stride(), 1 << (experts - 1).bit_length()]
        arguments += [experts, width, depth, _accumulator(tensors[0]), *tile]
        programs = tiles * math.ceil(width / tile[1])
        return self.launch(multiply_groups, programs, arguments, settings, tensors, **options)


def _with_vendor(gather: Any) -> Run:
    def run(tensors: Tensors) -> Tensors:
        rows, weight, ends, *gathering = tensors
        rows = gather((rows, *gathering))[0] if gathering else rows
        return (F.grouped_mm(rows, weight.mT, offs=ends),)

    return run


class Correlate(Step[None]):
    def expression(self, settings: None, tensors: Tensors) -> Tensors:
        left, right, ends = tensors
        pairs = zip(_runs(left, ends)[:-1], _runs(right, ends))
        return (torch.stack([a.t().mm(b) for a, b in pairs]),)

    def layouts(self, settings: None, tensors: Tensors) -> list[Layout]:
        left, right, ends = tensors
        return [row_major((ends.shape[0], left.shape[1], right.shape[1]), left.dtype)]

    def on_torch(self, settings: None, tensors: Tensors) -> Run:
        if not _vendor_takes(tensors[2], tensors[0], tensors[1]):
            return super().on_torch(settings, tensors)
        return _unless_it_fails(_correlate_with_vendor, self.on_torch)

    def on_triton(self, settings: None, tensors: Tensors) -> Run:
        from .._kernels.grouped import correlate_groups

        left, right, ends = tensors
        height, width = left.shape[1], right.shape[1]
        is_short = height <= _SHORT_RUN
        if not devices.dot_accepts(left.dtype):
            return self.on_torch(settings, tensors)
        if left.is_cuda and not is_short and _vendor_takes(ends, left, right):
            return _unless_it_fails(_correlate_with_vendor, self.on_triton)
        tile, options = _tile(left, is_short)
        programs = len(ends) * math.ceil(height / tile[0]) * math.ceil(width / tile[1])
        arguments = [height, width, _accumulator(tensors[0]), *tile]
        return self.launch(correlate_groups, programs, arguments, settings, tensors, **options)


def _correlate_with_vendor(tensors: Tensors) -> Tensors:
    return (F.grouped_mm(tensors[0].t(), tensors[1], offs=tensors[2]),)


MULTIPLY, CORRELATE = Multiply("multiply_groups"), Correlate("correlate_groups")


def _runs(rows: Tensor, ends: Tensor) -> Tensors:
    """Each expert's rows, and then those that remain."""
    return tuple(rows.tensor_split(ends.tolist()))


def _unless_it_fails(vendor: Run, prepare: Callable[[None, Tensors], Run]) -> Run:
    """Some builds of torch have a `grouped_mm` that only raises. `prepare` then does without it."""
    instead: list[Run] = []

    def run(tensors: Tensors) -> Tensors:
        if not instead:
            try:
                return vendor(tensors)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                _failed.add((tensors[0].device, tensors[0].dtype))
                if not tensors[0].is_cpu:
                    warn_once(f"fused-activations is doing without grouped_mm ({error})")
                instead.append(prepare(None, tensors))
        return instead[0](tensors)

    return run


def _vendor_takes(ends: Tensor, *operands: Tensor) -> bool:
    """Whether `grouped_mm` can multiply them, and on a GPU without waiting for it."""
    kind = ends.device, operands[0].dtype
    is_served = devices.has_grouped_product(*kind) and kind not in _failed and len(ends) < 1024
    return is_served and all(
        x.dtype is operands[0].dtype
        and x.data_ptr() % 16 == 0
        and x.shape[-1] % 8 == x.shape[1] % 8 == 0
        and (x.is_contiguous() or x.mT.is_contiguous())
        for x in operands
    )


def _accumulator(x: Tensor) -> Any:
    """Hopper multiplies float64 as fast as exact float32, and a long sum then loses nothing."""
    import triton.language as tl

    widens = x.dtype is torch.float32 and devices.hopper_processors(x.device) > 0
    return tl.float64 if widens or x.dtype is torch.float64 else tl.float32


def _tile(x: Tensor, is_short: bool) -> tuple[tuple[int, int, int], dict[str, Any]]:
    """A program's rows and columns, the depth of a step, and the options of the launch."""
    size, shared = x.element_size(), devices.shared_memory(x.device)
    if is_short:
        tile, warps, stages = (16, 64, 256 // size), 4, 5
    elif size > 2:
        tile, warps, stages = (64, 64, 128 // size), 4, 3
    else:
        tile, warps, stages = (128, 256 if shared > 2**17 else 128, 64), 8, 4
    fitting = shared // (size * tile[2] * (tile[0] + tile[1]))
    return tile, {"num_warps": warps, "num_stages": min(stages, fitting)}
