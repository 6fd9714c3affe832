"""The experts' grouped GEMMs, in which each expert has a run of the rows.

Each step's first two tensors are its operands, and `ends`, `order` and `position` follow. The rows
after the last run belong to no expert, and may hold anything.

Our kernels gather an operand as they load it, add LoRA's term, and apply the activation as their
epilogue. torch's `grouped_mm` does none of that, but is faster than plain Triton on long runs where
it has a kernel. Where the torch backend cannot use it, it loops over the runs.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.geometry import Layout, row_major
from .._core.tensors import Run, Tensors
from .._host import devices
from .._mlp.linear import is_transposed
from .._runtime.step import BySize, Kernel, Step
from .activation import ACTIVATE_ROWS
from .routing import GATHER
from .settings import ENDS, FACTOR, NARROW, NARROW_WIDTH, ORDER, POSITION, ROWS, WEIGHT, Gemm

_SHORT_RUN = 16  # With at most so many rows for each expert, the time is all in reading weights.
_OURS, _ON_HOPPER = "its own grouped GEMM", "its own grouped GEMM for Hopper"

Gathers = tuple[bool, bool]  # For each operand, whether it is given as the tokens.


class GroupedGemm(Step[Gemm]):
    def settings_for(self, parent: Any, *options: Any) -> Gemm:
        return options[0]

    def expression(self, gemm: Gemm, tensors: Tensors) -> Tensors:
        gather = partial(GATHER.expression, None)
        return self.epilogue(gemm, tensors, _multiply(_looped_gemm, gather, gemm, tensors)[0])

    def epilogue(self, gemm: Gemm, tensors: Tensors, result: Tensor) -> Tensors:
        if gemm.activation is None:
            return (result,)
        order = tensors[ORDER]
        # This stands in for `owners`: it too is negative exactly where a row has no expert.
        owners = tensors[POSITION].flatten().index_select(0, order)
        if gemm.is_backward():
            operands = (tensors[-1], tensors[-2], order, owners, result)
            results = ACTIVATE_ROWS.expression(gemm.activation, operands)
        else:
            hidden = ACTIVATE_ROWS.expression(gemm.activation, (result, tensors[-1], order, owners))
            results = (*hidden, result)
        return results if gemm.gives_all else results[:-1]

    def layouts(self, gemm: Gemm, tensors: Tensors) -> list[Layout]:
        return gemm.layouts(tensors[POSITION].shape, tensors)

    def on_torch(self, gemm: Gemm, tensors: Tensors) -> Run:
        vendor = self._vendor(GATHER.on_torch, gemm, tensors)
        return BySize(lambda shape: vendor, super().on_torch(gemm, tensors))

    def on_triton(self, gemm: Gemm, tensors: Tensors) -> Run:
        from . import launches

        weight = tensors[WEIGHT]
        if not devices.dot_accepts(weight.device, weight.dtype):
            return self.on_torch(gemm, tensors)
        short, long = [
            Kernel(_OURS, (gemm, flag), partial(launches.gemm, gemm, flag))
            for flag in (True, False)
        ]
        faster: list[Kernel] = []
        is_served = suits_hopper(weight.device, weight.dtype, gemm.width(weight), weight.shape[2])
        stacks = (weight, *tensors[FACTOR : FACTOR + gemm.is_adapted])
        # The Hopper kernel takes a factor only in the same layout as its weight.
        is_served &= all(
            [_is_dense(x) and is_transposed(x) == is_transposed(weight) for x in stacks]
        )
        if is_served and _are_aligned(tensors):
            faster.append(Kernel(_ON_HOPPER, gemm, partial(self._on_hopper, gemm)))
        if weight.is_cuda and not gemm.is_adapted and weight.shape[1] > NARROW_WIDTH:
            faster += self._vendor(GATHER.on_triton, gemm, tensors)
        most = _SHORT_RUN * len(weight)
        return BySize(
            lambda slots: [short] if slots.numel() <= most else [*faster, long],
            super().on_torch(gemm, tensors),
            counted=POSITION,
        )

    def _on_hopper(self, gemm: Gemm, tensors: Tensors) -> Run | None:
        from . import hopper

        return hopper.gemm(self, gemm, tensors)

    def _vendor(self, prepare_gather: Any, gemm: Gemm, tensors: Tensors) -> list[Kernel]:
        def prepare(tensors: Tensors) -> Run:
            gather = prepare_gather(None, _for_gather(tensors, ROWS))
            return partial(_multiply, _vendors_gemm, gather, gemm)

        operands = tensors[:ENDS] + tensors[NARROW : FACTOR + 1] * gemm.is_adapted
        is_served = gemm.activation is None and _suits_vendor(operands, tensors[ENDS])
        return [Kernel("grouped_mm", None, prepare)] if is_served else []


def _multiply(linear: Callable[..., Tensor], gather: Run, gemm: Gemm, tensors: Tensors) -> Tensors:
    rows = gather(_for_gather(tensors, ROWS))[0] if gemm.gathers else tensors[ROWS]
    result = linear(rows, tensors[WEIGHT], tensors[ENDS])
    if gemm.is_adapted:
        result = result + linear(tensors[NARROW], tensors[FACTOR], tensors[ENDS])
    return (result,)


def _looped_gemm(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    *runs, rest = _runs(rows, ends)
    # An expert without rows is skipped, but the first keeps the result tied to the operands.
    pairs = enumerate(zip(runs, weight.unbind()))
    parts = [F.linear(run, matrix) for i, (run, matrix) in pairs if len(run) or not i]
    return torch.cat([*parts, parts[0].new_zeros(len(rest), weight.shape[1])])


def _vendors_gemm(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return F.grouped_mm(rows, weight.mT, offs=ends)


class GroupedWeightGrad(Step[Gathers]):
    """From dy and x to dyᵀ·x over each expert's rows. That is zero for one without any."""

    def settings_for(self, parent: Any, *options: Any) -> Gathers:
        return options[0]

    def expression(self, gathers: Gathers, tensors: Tensors) -> Tensors:
        dy, x = _gathered([partial(GATHER.expression, None)] * 2, gathers, tensors)
        pairs = zip(_runs(dy, tensors[ENDS])[:-1], _runs(x, tensors[ENDS]))
        return (torch.stack([a.t().mm(b) for a, b in pairs]),)

    def layouts(self, gathers: Gathers, tensors: Tensors) -> list[Layout]:
        dy, x, ends = tensors[: ENDS + 1]
        return [row_major((ends.shape[0], dy.shape[1], x.shape[1]), dy.dtype)]

    def on_torch(self, gathers: Gathers, tensors: Tensors) -> Run:
        vendor = self._vendor(GATHER.on_torch, gathers, tensors)
        return BySize(lambda shape: vendor, super().on_torch(gathers, tensors))

    def on_triton(self, gathers: Gathers, tensors: Tensors) -> Run:
        from . import launches

        dy, widths = tensors[0], [x.shape[1] for x in tensors[:2]]
        if not devices.dot_accepts(dy.device, dy.dtype):
            return self.on_torch(gathers, tensors)
        is_wide, kernels = min(widths) > NARROW_WIDTH, []
        is_served = all([suits_hopper(dy.device, dy.dtype, width, 0) for width in widths])
        if is_served and _are_aligned(tensors):
            kernels.append(Kernel(_ON_HOPPER, gathers, partial(self._on_hopper, gathers)))
        if dy.is_cuda and is_wide:
            kernels += self._vendor(GATHER.on_triton, gathers, tensors)
        kernels.append(Kernel(_OURS, (gathers, is_wide), partial(launches.weight_grad, gathers)))
        return BySize(lambda shape: kernels, super().on_torch(gathers, tensors))

    def _on_hopper(self, gathers: Gathers, tensors: Tensors) -> Run | None:
        from . import hopper

        return hopper.weight_grad(self, gathers, tensors)

    def _vendor(self, prepare_gather: Any, gathers: Gathers, tensors: Tensors) -> list[Kernel]:
        def prepare(tensors: Tensors) -> Run:
            runs = [prepare_gather(None, _for_gather(tensors, i)) for i in (0, 1)]
            return partial(_vendors_weight_grad, runs, gathers)

        is_served = _suits_vendor(tensors[:ENDS], tensors[ENDS])
        return [Kernel("grouped_mm", None, prepare)] if is_served else []


def _vendors_weight_grad(runs: list[Run], gathers: Gathers, tensors: Tensors) -> Tensors:
    dy, x = _gathered(runs, gathers, tensors)
    return (F.grouped_mm(dy.t(), x, offs=tensors[ENDS]),)


GROUPED_GEMM = GroupedGemm("grouped_gemm")
GROUPED_WEIGHT_GRAD = GroupedWeightGrad("grouped_weight_grad")


def _for_gather(tensors: Tensors, index: int) -> Tensors:
    return tensors[index], tensors[ORDER], tensors[POSITION]


def _gathered(runs: list[Run], gathers: Gathers, tensors: Tensors) -> list[Tensor]:
    return [runs[i](_for_gather(tensors, i))[0] if gathers[i] else tensors[i] for i in (0, 1)]


def _runs(rows: Tensor, ends: Tensor) -> Tensors:
    """Each expert's rows, and then those that remain."""
    return tuple(rows.tensor_split(ends.tolist()))


def _is_dense(x: Tensor) -> bool:
    return x.is_contiguous() or x.mT.is_contiguous()


def _are_aligned(tensors: Tensors) -> bool:
    """Whether the Hopper kernels can access 16 bytes of each wide tensor at once."""
    return all([x.data_ptr() % 16 == 0 for x in tensors if x.shape[-1] % 8 == 0])


def _suits_vendor(operands: Tensors, ends: Tensor) -> bool:
    """Whether `grouped_mm` takes them, and on a GPU without waiting for it."""
    dtype = operands[0].dtype
    is_served = devices.has_grouped_gemm(ends.device, dtype) and len(ends) < 1024
    return is_served and all(
        x.dtype is dtype
        and x.data_ptr() % 16 == 0
        and x.shape[-1] % 8 == x.shape[1] % 8 == 0
        and _is_dense(x)
        for x in operands
    )


def suits_hopper(device: torch.device, dtype: torch.dtype, width: int, depth: int) -> bool:
    """Whether our Hopper kernels take a result of that width, and a weight of that depth."""
    is_served = dtype.itemsize == 2 and devices.hopper_processors(device) > 0
    return is_served and width > NARROW_WIDTH and width % 16 == depth % 64 == 0
