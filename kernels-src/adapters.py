"""Copies several small tensors in one launch, for LoRA's adapters and their gradients."""

import triton
import triton.language as tl


@triton.jit
def copy_tile(
    source: tl.tensor, target: tl.tensor, factor: tl.tensor, tile: tl.tensor, COPY: tl.constexpr
) -> None:
    """COPY has a row of three numbers for each of these, one for each dimension:

    the tile's sizes; the source's sizes and its strides; and the target's sizes and its strides.
    """
    indices = (
        tl.arange(0, COPY[0])[:, None, None],
        tl.arange(0, COPY[1])[None, :, None],
        tl.arange(0, COPY[2])[None, None, :],
    )
    is_read, is_written = True, True
    for dim in tl.static_range(2, -1, -1):
        count = (COPY[9 + dim] + COPY[dim] - 1) // COPY[dim]
        index, tile = tile % count * COPY[dim] + indices[dim], tile // count
        source, is_read = source + index * COPY[6 + dim], (index < COPY[3 + dim]) & is_read
        target, is_written = target + index * COPY[12 + dim], (index < COPY[9 + dim]) & is_written
    tl.store(target, tl.load(source, is_read, 0.0).to(tl.float32) * factor, is_written)


@triton.jit
def copy_blocks(
    inputs: tl.tuple,
    outputs: tl.tuple,
    factors: tl.tuple,
    FIRSTS: tl.constexpr,
    COPIES: tl.constexpr,
) -> None:
    """Store each input times its factor at its output, and zeros where the output is the larger.

    Copy i has the programs from FIRSTS[i] up to FIRSTS[i + 1].
    """
    program = tl.program_id(0)
    for i in tl.static_range(len(COPIES)):
        if (program >= FIRSTS[i]) & (program < FIRSTS[i + 1]):
            tile = (program - FIRSTS[i]).to(tl.int64)
            copy_tile(inputs[i], outputs[i], factors[i], tile, COPIES[i])
