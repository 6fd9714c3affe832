"""Copies several small tensors in one launch, for LoRA's adapters and their gradients."""

import triton
import triton.language as tl


@triton.jit
def copy_blocks(
    inputs: tl.tuple, outputs: tl.tuple, factors: tl.tuple, TABLE: tl.constexpr
) -> None:
    """Store each input times its factor at its output, and zeros where the output is the larger.

    A row of TABLE has five triples, each with a number for each dimension: a program's tile, the
    input's sizes and its strides, and the output's sizes and its strides. It ends with the copy's
    first program and the one after its last.
    """
    program = tl.program_id(0)
    for i in tl.static_range(len(TABLE)):
        if (program >= TABLE[i][15]) & (program < TABLE[i][16]):
            indices = (
                tl.arange(0, TABLE[i][0])[:, None, None],
                tl.arange(0, TABLE[i][1])[None, :, None],
                tl.arange(0, TABLE[i][2])[None, None, :],
            )
            tile, source, target = (program - TABLE[i][15]).to(tl.int64), inputs[i], outputs[i]
            is_read, is_written = tl.full((1, 1, 1), 1, tl.int1), tl.full((1, 1, 1), 1, tl.int1)
            for dim in tl.static_range(2, -1, -1):
                count = (TABLE[i][9 + dim] + TABLE[i][dim] - 1) // TABLE[i][dim]
                index, tile = tile % count * TABLE[i][dim] + indices[dim], tile // count
                source, target = (
                    source + index * TABLE[i][6 + dim],
                    target + index * TABLE[i][12 + dim],
                )
                is_read = is_read & (index < TABLE[i][3 + dim])
                is_written = is_written & (index < TABLE[i][9 + dim])
            tl.store(target, tl.load(source, is_read, 0.0).to(tl.float32) * factors[i], is_written)
