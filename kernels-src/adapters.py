"""Copies several small matrices in one launch, for LoRA's adapters and their gradients."""

import triton
import triton.language as tl


@triton.jit
def copy_blocks(
    inputs: tl.tuple, outputs: tl.tuple, factors: tl.tuple, TABLE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Store each input times its factor at its output, and zeros where the output is the larger.

    A row of TABLE has the copy's first program and the one after its last; the input's two sizes
    and two strides; and the output's two sizes and the stride of its rows.
    """
    program = tl.program_id(0)
    for i in tl.static_range(len(TABLE)):
        if (program >= TABLE[i][0]) & (program < TABLE[i][1]):
            index = (program - TABLE[i][0]) * BLOCK + tl.arange(0, BLOCK)
            row, column = (index // TABLE[i][7]).to(tl.int64), index % TABLE[i][7]
            source = inputs[i] + row * TABLE[i][4] + column.to(tl.int64) * TABLE[i][5]
            value = tl.load(source, (row < TABLE[i][2]) & (column < TABLE[i][3]), 0.0)
            target = outputs[i] + row * TABLE[i][8] + column
            tl.store(target, value.to(tl.float32) * factors[i], row < TABLE[i][6])
