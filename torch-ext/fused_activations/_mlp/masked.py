"""LoRA's dropout: its masks, and the three GEMMs of a lora_A whose input goes through one.

    MASKED_LINEAR       (x, mask, A)      gives xA = (x · mask)·Aᵀ
    MASKED_WEIGHT_GRAD  (x, mask, dxA)    gives dAᵀ = (x · mask)ᵀ·dxA
    MASKED_INPUT_GRAD   (dxA, A, mask)    gives (dxA·A) · mask, plus any fourth tensor

No masked copy of x is saved, and the Triton kernels do not even make one. Dropout's factor has been
multiplied into A.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.geometry import Layout, Sized, row_major
from .._core.tensors import Run, Tensors
from .._host import devices
from .._runtime.step import Step

_PROGRAMS = 512  # A sum is split into parts until there are about this many, which fill a GPU.
_SUM_BLOCK = 128


def draw_mask(
    tokens: int, width: int, p: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """The very mask that dropout would draw for a dense input of that size and dtype."""
    x = torch.empty(tokens, width, dtype=dtype, device=device)
    return torch.native_dropout(x, p, True)[1] if tokens else x.bool()


def draw_packed_mask(
    tile: int, tokens: int, width: int, p: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """A mask with eight columns to a byte. Beyond `tile` tokens it is drawn in tiles."""
    if not is_dynamo_compiling() and tokens > tile:
        counts = [min(tile, tokens - start) for start in range(0, tokens, tile)]
        return torch.cat([draw_packed_mask(tile, n, width, p, dtype, device) for n in counts])
    mask = draw_mask(tokens, width, p, dtype, device)
    bits = F.pad(mask.to(torch.uint8), (0, -width % 8)).unflatten(1, (-1, 8))
    return (bits << _places(mask)).sum(2, dtype=torch.uint8)


def unpacked(mask: Tensor, width: int) -> Tensor:
    return (mask.unsqueeze(2) >> _places(mask) & 1).flatten(1)[:, :width].bool().contiguous()


def _places(mask: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=mask.device)


class MaskedGemm(Step[None]):
    def on_triton(self, settings: None, tensors: Tensors) -> Run:
        dtype = tensors[0].dtype
        alike = all([x.dtype in (dtype, torch.bool) and x.numel() for x in tensors])
        is_served = alike and dtype.itemsize == 2 and devices.dot_accepts(tensors[0].device, dtype)
        return self.kernel(tensors) if is_served else self.on_torch(settings, tensors)

    def kernel(self, tensors: Tensors) -> Run:
        raise NotImplementedError


def _split_k(tensors: Tensors, rank: int, over_tokens: bool) -> Run:
    """The parts of the sum are added in a fixed order, so that the result is deterministic."""
    from .._kernels.masked import add_parts, masked_gemm
    from .._runtime.launch import Launch

    width, dtype = tensors[0].shape[1], tensors[0].dtype
    ranks, (rows, block) = 16 if rank <= 16 else 64, (128, 64) if over_tokens else (64, 128)

    def sized(shape: torch.Size) -> Sized:
        length, depth = (width, shape[0]) if over_tokens else (shape[0], width)
        tiles = math.ceil(length / rows) * math.ceil(rank / ranks)
        parts = max(1, min(_PROGRAMS // tiles, depth // (4 * block)))
        arguments = [shape[0], over_tokens, width, rank, ranks, rows, block]
        return Sized(tiles * parts, arguments, [row_major((parts, length, rank), torch.float32)])

    def sized_sum(shape: torch.Size) -> Sized:
        count, output = shape[1] * rank, row_major(shape[1:], dtype)
        return Sized(math.ceil(count / _SUM_BLOCK), [shape[0], count, _SUM_BLOCK], [output])

    multiply = Launch(masked_gemm, sized, tensors, num_warps=4, num_stages=3).run
    add = Launch(add_parts, sized_sum, multiply(tensors), num_warps=4).run
    return lambda tensors: add(multiply(tensors))


class MaskedLinear(MaskedGemm):
    def expression(self, settings: None, tensors: Tensors) -> Tensors:
        x, mask, A = tensors
        return ((x * mask).mm(A.t()),)

    def layouts(self, settings: None, tensors: Tensors) -> list[Layout]:
        return [row_major((tensors[0].shape[0], tensors[2].shape[0]), tensors[0].dtype)]

    def kernel(self, tensors: Tensors) -> Run:
        return _split_k(tensors, len(tensors[2]), False)


class MaskedWeightGrad(MaskedGemm):
    def expression(self, settings: None, tensors: Tensors) -> Tensors:
        x, mask, dxA = tensors
        return ((x * mask).t().mm(dxA),)

    def layouts(self, settings: None, tensors: Tensors) -> list[Layout]:
        return [row_major((tensors[0].shape[1], tensors[2].shape[1]), tensors[0].dtype)]

    def kernel(self, tensors: Tensors) -> Run:
        return _split_k(tensors, tensors[2].shape[1], True)


class MaskedInputGrad(MaskedGemm):
    def expression(self, settings: None, tensors: Tensors) -> Tensors:
        dxA, A, mask, *others = tensors
        dx = dxA.mm(A) * mask
        return (others[0] + dx if others else dx,)

    def layouts(self, settings: None, tensors: Tensors) -> list[Layout]:
        return [row_major(tensors[2].shape, tensors[0].dtype)]

    def kernel(self, tensors: Tensors) -> Run:
        from .._kernels.masked import masked_input_grad
        from .._runtime.launch import Launch

        (rank, width), dtype, rows, columns = tensors[1].shape, tensors[0].dtype, 32, 256

        def sized(shape: torch.Size) -> Sized:
            programs = math.ceil(shape[0] / rows) * math.ceil(width / columns)
            arguments = [shape[0], width, rank, rows, columns]
            return Sized(programs, arguments, [row_major((shape[0], width), dtype)])

        return Launch(masked_input_grad, sized, tensors, num_warps=8).run


MASKED_LINEAR = MaskedLinear("masked_linear")
MASKED_WEIGHT_GRAD = MaskedWeightGrad("masked_weight_grad")
MASKED_INPUT_GRAD = MaskedInputGrad("masked_input_grad")
