"""LoRA's narrow GEMMs as two steps, each of which is one launch of ours where that is faster.

`LOW_RANK` shrinks its input to the rank, and expands that again. It can also do either half alone.

    forward:   xA  = (x · mask)·Aᵀ      y  = s·xA·Bᵀ + addend
    backward:  dxA = s·dy·B             dx = (dxA·A) · mask + addend

`ADAPTER_GRADS` gives any number of dB = s·dyᵀ·xA and dA = dxAᵀ·(x · mask).

They compute in their input's dtype, and convert A and B to it. No masked copy of x is saved, and
the kernels do not even make one. Dropout's factor is a part of A or of s.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.cuda import is_current_stream_capturing

from .._core.geometry import Layout, Sized, View, row_major
from .._core.portable import portable
from .._core.tensors import Run, Tensors, as_dtype
from .._host import devices
from .._runtime.step import Step, Steps

# Each of our programs reads all of A and B. Beyond this rank we use the vendor's GEMMs, unless
# there is a mask.
SMALL_RANK = 32
_LARGEST_RANK = 256  # Beyond it, a program's sums do not fit its registers.
_STAGES, _STAGE_BYTES = 4, 32 * 1024
_PROGRAMS = 128  # About this many fill a GPU.


def scaled_gemm(
    left: Tensor, right: Tensor, scaling: float, addend: Tensor | None = None
) -> Tensor:
    """`scaling · left @ right`, plus any addend, rounded once."""
    if addend is not None:
        return torch.addmm(addend, left, right, alpha=scaling)
    if scaling == 1:
        return left.mm(right)
    return torch.addmm(left.new_empty(()), left, right, beta=0, alpha=scaling)


@portable
class LoraTerm(NamedTuple):
    """Which parts of the formulas above one call of `LOW_RANK` computes.

    Its tensors are the input, and then one for each of the first four flags that is set.
    """

    shrinks: bool
    expands: bool
    masked: bool
    adds: bool
    scaling: float
    is_backward: bool

    def operands(self, tensors: Sequence[Any]) -> list[Any]:
        """The input, the matrix that shrinks, the one that expands, the mask and the addend."""
        flags = self.shrinks, self.expands, self.masked, self.adds
        others = [tensors[1 + sum(flags[:i])] if flag else None for i, flag in enumerate(flags)]
        return [tensors[0], *others]

    def sizes(self, tensors: Tensors) -> tuple[int, int, int]:
        """The width before the rank, the rank, and the width after it. A missing one is 0."""
        x, shrinker, expander, _, _ = self.operands(tensors)
        depth = x.shape[1] if self.shrinks else 0
        rank = shrinker.shape[self.is_backward] if self.shrinks else x.shape[1]
        return depth, rank, expander.shape[self.is_backward] if self.expands else 0

    def result_widths(self, tensors: Tensors) -> list[int]:
        _, rank, width = self.sizes(tensors)
        return [rank] * self.shrinks + [width] * self.expands


def low_rank(
    steps: Steps,
    lora_A: int,
    x: Tensor,
    shrinker: Tensor | None = None,
    expander: Tensor | None = None,
    mask: Tensor | None = None,
    addend: Tensor | None = None,
    scaling: float = 1,
    is_backward: bool = False,
) -> Tensors:
    """The result of each half that has a matrix. The index of `lora_A` tells the calls apart."""
    others = shrinker, expander, mask, addend
    shrinks, expands, masked, adds = [each is not None for each in others]
    term = LoraTerm(shrinks, expands, masked, adds, scaling, is_backward)
    tensors = (x, *[each for each in others if each is not None])
    return LOW_RANK.run_in(steps, term, lora_A, masked, tensors)


class _NarrowGemm(Step[Any]):
    def settings_for(self, parent: Any, *options: Any) -> Any:
        return options[0]

    def run_in(self, steps: Steps, settings: Any, key: int, masked: bool, tensors: Tensors) -> Any:
        """A compiler or a FLOP counter gets to see the GEMMs, unless they have a mask."""
        if steps.is_bound or masked:
            return steps[self, settings, key](tensors)
        return self.expression(settings, tensors)


class LowRank(_NarrowGemm):
    def expression(self, term: LoraTerm, tensors: Tensors) -> Tensors:
        x, shrinker, expander, mask, addend = term.operands(tensors)
        results = []
        if term.shrinks and term.is_backward:
            results.append(x := scaled_gemm(x, as_dtype(shrinker, x.dtype), term.scaling))
        elif term.shrinks:
            results.append(
                x := F.linear(x * mask if term.masked else x, as_dtype(shrinker, x.dtype))
            )
        if term.expands and not term.is_backward:
            results.append(scaled_gemm(x, as_dtype(expander, x.dtype).t(), term.scaling, addend))
        elif term.expands and term.masked:
            dx = x.mm(as_dtype(expander, x.dtype)) * mask
            results.append(addend + dx if term.adds else dx)
        elif term.expands:
            results.append(scaled_gemm(x, as_dtype(expander, x.dtype), 1, addend))
        return tuple(results)

    def layouts(self, term: LoraTerm, tensors: Tensors) -> list[Layout]:
        x = tensors[0]
        return [row_major((x.shape[0], each), x.dtype) for each in term.result_widths(tensors)]

    def on_triton(self, term: LoraTerm, tensors: Tensors) -> Run:
        from .._kernels.low_rank import shrink_and_expand
        from .._runtime.launch import Launch

        (depth, rank, width), vendor = term.sizes(tensors), self.on_torch(term, tensors)
        if not _can_serve(tensors, rank, _LARGEST_RANK if term.masked else SMALL_RANK):
            return vendor
        dtype, device, ranks = tensors[0].dtype, tensors[0].device, dot_size(rank)
        addend_dims = tensors[-1].dim() if term.adds else 0
        constants = depth, width, rank, term.is_backward, term.masked, addend_dims, ranks
        widths = term.result_widths(tensors)
        # The bytes that a loop's step loads, for each token and each rank, in one column.
        per_row = 2 + term.masked + 2 * (addend_dims == 2)
        per_rank = max([x.itemsize for x in tensors])

        def sized(shape: torch.Size) -> Sized:
            tokens = shape[0]
            rows = 16 if tokens <= 16 * _PROGRAMS else 32
            block = _block(device, rows * per_row + ranks * per_rank)
            programs = math.ceil(tokens / rows)
            splits = 1 if depth else min(math.ceil(2 * _PROGRAMS / programs), -(-width // block))
            arguments = (tokens, splits, float(term.scaling), *constants, rows, block)
            allocated = [row_major((tokens, each), dtype) for each in widths]
            return Sized(programs * splits, arguments, allocated, rows)

        sources = [View(i or 0) for i in term.operands(range(len(tensors)))]
        ours = Launch(shrink_and_expand, sized, tensors, (), sources, num_stages=_STAGES).run
        return partial(_unless_few_are_captured, ours, vendor) if device.type == "cuda" else ours


def _unless_few_are_captured(ours: Run, vendor: Run, tensors: Tensors) -> Tensors:
    """On few tokens our kernel leaves most of the GPU idle, and saves only the host's time."""
    is_slower = tensors[0].shape[0] < 1024 and is_current_stream_capturing()
    return (vendor if is_slower else ours)(tensors)


@portable
class Product(NamedTuple):
    """The gradient of one lora_A or lora_B. The first three are indices among the tensors."""

    wide: int  # dy or x.
    narrow: int  # xA or dxA.
    mask: int  # This is 0 if there is none.
    start: int  # The first of the columns of `narrow` that it reads,
    rank: int  # and their number.
    scaling: float
    is_B: bool
    dtype: torch.dtype

    def shape(self, tensors: Tensors) -> tuple[int, int]:
        width = tensors[self.wide].shape[1]
        return (width, self.rank) if self.is_B else (self.rank, width)


class AdapterGrads(_NarrowGemm):
    def expression(self, products: tuple[Product, ...], tensors: Tensors) -> Tensors:
        grads = []
        for wide, narrow, mask, start, rank, scaling, is_B, dtype in products:
            x, right = tensors[wide] * tensors[mask] if mask else tensors[wide], tensors[narrow]
            right = right if rank == right.shape[1] else right.narrow(1, start, rank)
            grad = scaled_gemm(x.t(), right, scaling) if is_B else right.t().mm(x)
            grads.append(as_dtype(grad, dtype))
        return tuple(grads)

    def layouts(self, products: tuple[Product, ...], tensors: Tensors) -> list[Layout]:
        return [row_major(each.shape(tensors), each.dtype) for each in products]

    def on_triton(self, products: tuple[Product, ...], tensors: Tensors) -> Run:
        from .._kernels.low_rank import adapter_grads
        from .._runtime.launch import Launch

        masked, rank = any([each.mask for each in products]), max([each.rank for each in products])
        vendor = self.on_torch(products, tensors)
        if not _can_serve(tensors, rank, _LARGEST_RANK if masked else 2 * SMALL_RANK):
            return vendor
        widths = [tensors[each.wide].shape[1] for each in products]
        columns = 64 if sum(widths) >= 32 * _PROGRAMS else 32
        block = _block(tensors[0].device, columns * (2 + masked) + 2 * dot_size(rank))
        table, sources, programs = [], [], 0  # type: list[Any], list[View], int
        for (wide, narrow, mask, start, rank, _, is_B, _), width in zip(products, widths):
            first, programs = programs, programs + math.ceil(width / columns)
            constants = width, rank, tensors[narrow].shape[1], is_B, mask > 0, dot_size(rank)
            table.append((first, programs, *constants))
            sources += [View(wide), View(narrow, start), View(mask)]
        scalings = tuple([float(each.scaling) for each in products])
        arguments = scalings, tuple(table), columns, block
        allocated = self.layouts(products, tensors)

        def sized(shape: torch.Size) -> Sized:
            return Sized(programs, (shape[0], *arguments), allocated)

        ours = Launch(adapter_grads, sized, tensors, (), sources, num_stages=_STAGES).run
        if programs >= _PROGRAMS // 3:
            return ours
        # Narrow layers have few programs, and the vendor's GEMMs also split the tokens.
        return lambda tensors: (ours if tensors[0].shape[0] <= 8192 else vendor)(tensors)


LOW_RANK, ADAPTER_GRADS = LowRank("low_rank"), AdapterGrads("adapter_grads")


def _can_serve(tensors: Tensors, rank: int, largest: int) -> bool:
    x = tensors[0]
    is_16_bit = x.itemsize == 2 and devices.dot_accepts(x.device, x.dtype)
    return is_16_bit and rank <= largest and all([each.numel() for each in tensors])


def dot_size(size: int) -> int:
    """The least size of a tile that holds so many, and that `tl.dot` takes."""
    return max(16, 1 << (size - 1).bit_length())


def _block(device: torch.device, size: int) -> int:
    """The length of a loop's step, if each unit of it takes `size` bytes of shared memory."""
    most = min(_STAGE_BYTES, devices.shared_memory(device) // _STAGES) // size
    return max(16, 1 << most.bit_length() - 1)
