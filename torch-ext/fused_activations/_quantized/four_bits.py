"""bitsandbytes' 4-bit weights, nf4 and fp4, and the step that decodes one just as it does.

The weight is flattened by rows, into blocks that may cross rows. An even element has the high
nibble of its byte. Its value is `code[nibble] * scale[block]` in float32, rounded once. The scales
are `absmax`, or with double quantisation

    scale[b] = nested_code[absmax[b]] * nested_absmax[b // nested_blocksize] + offset
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from .._core.geometry import Layout, Sized, row_major
from .._core.portable import portable
from .._core.tensors import Run, Tensors
from .._runtime.step import Step

_ELEMENTS = 4096  # Those of one program.


@portable
class FourBits(NamedTuple):
    """Its tensors are the bytes, code and absmax, and any nested_code, nested_absmax and offset."""

    shape: tuple[int, ...]
    dtype: torch.dtype  # What it is decoded to, for the GEMM.
    blocksize: int
    nested_blocksize: int  # This is 0 without double quantisation.

    def tensor_count(self) -> int:
        return 6 if self.nested_blocksize else 3

    def fits(self, tensors: Tensors) -> bool:
        """Whether the tensors hold such a weight, so that a kernel stays within them."""
        count = math.prod(self.shape)
        blocks, wide = -(-count // self.blocksize), torch.float32
        expected = [(-(-count // 2), torch.uint8), (16, wide), (blocks, wide)]
        if self.nested_blocksize:
            groups = -(-blocks // self.nested_blocksize)
            expected[2:] = (blocks, torch.uint8), (256, wide), (groups, wide), (1, wide)
        return all(
            x.numel() >= least and (x.dtype, x.device) == (dtype, tensors[0].device)
            for x, (least, dtype) in zip(tensors, expected)
        )


class Dequantize4Bit(Step[FourBits]):
    def settings_for(self, parent: Any, *options: Any) -> FourBits:
        return options[0]

    def expression(self, format: FourBits, tensors: Tensors) -> Tensors:
        packed, code, scales, *nested = [x.flatten() for x in tensors]
        if nested:
            factors = nested[1].repeat_interleave(format.nested_blocksize)[: len(scales)]
            scales = nested[0][scales.int()] * factors + nested[2]
        count = math.prod(format.shape)
        # One lookup gives both values of a byte.
        pairs = torch.stack([code[:16].repeat_interleave(16), code[:16].repeat(16)], 1)
        values = pairs.view(torch.int64).flatten().index_select(0, packed.int()).view(torch.float32)
        blocks = -(-count // format.blocksize)
        if len(values) != blocks * format.blocksize:
            values = F.pad(values, (0, blocks * format.blocksize - len(values)))
        values = values.view(blocks, -1).mul_(scales[:blocks, None]).flatten()[:count]
        return (values.to(format.dtype).view(format.shape),)

    def layouts(self, format: FourBits, tensors: Tensors) -> list[Layout]:
        return [row_major(format.shape, format.dtype)]

    def on_triton(self, format: FourBits, tensors: Tensors) -> Run:
        from .._kernels.four_bits import dequantize_4bit
        from .._runtime.launch import Launch

        count, blocks = math.prod(format.shape), max(1, _ELEMENTS // format.blocksize)
        arguments = count, format.blocksize, format.nested_blocksize, blocks
        programs = -(-count // (blocks * format.blocksize))
        sized = Sized(programs, arguments, self.layouts(format, tensors))
        return Launch(dequantize_4bit, sized, tensors, num_warps=4).run


DEQUANTIZE_4BIT = Dequantize4Bit("dequantize_4bit")
