"""Projections of few tokens, whose time is all in reading the weights once.

A program takes ROWS rows of one weight, or the same rows of gate's and up's, and sums them against
TOKENS tokens in steps of BLOCK columns.
"""

import triton
import triton.language as tl

from .rules import forward, options_in_use


@triton.jit(do_not_specialize=["tokens"])
def project_few_tokens(
    inputs: tl.tuple,
    outputs: tl.tuple,
    tokens: tl.tensor,
    given_options: tl.tuple,
    OPTIONS_USED: tl.constexpr,
    FORMULA: tl.constexpr,
    BIASES: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store the activation of the rounded projections, or with no FORMULA the one projection.

    The inputs are x, then the weights, then any biases, all dense. BIASES has, for each weight, the
    index of its bias among the inputs, or 0 for none. TOKENS is 1, 16, 32 or 64. Any further
    outputs get the projections.
    """
    x = inputs[0]
    program, token, columns = tl.program_id(0), tl.arange(0, TOKENS)[None, :], tl.arange(0, BLOCK)
    if TOKENS == 64:  # Neighbouring programs take further tokens, and find the same rows in L2.
        token += program % tl.cdiv(tokens, TOKENS) * TOKENS
        program //= tl.cdiv(tokens, TOKENS)
    rows = program.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    # A row past the end repeats the last one, so that only the store needs a mask for it.
    existing = tl.minimum(rows, WIDTH - 1) if WIDTH % ROWS else rows

    # Matrix instructions need 16 tokens. For one, plain multiplications are faster.
    first = tl.full((ROWS, BLOCK if TOKENS == 1 else TOKENS), 0, tl.float32)
    second = first
    # For one token the loads are kept in flight by unrolling, and for more by the launch's stages.
    STEPS: tl.constexpr = (DEPTH + BLOCK - 1) // BLOCK
    UNROLL: tl.constexpr = 1 if TOKENS > 1 else 16 if STEPS > 16 else STEPS
    for start in tl.range(0, DEPTH, BLOCK, loop_unroll_factor=UNROLL):
        k = start + columns
        inside = k < DEPTH if DEPTH % BLOCK else tl.full((BLOCK,), 1, tl.int1)
        if TOKENS == 1:
            part = tl.load(x + k[None, :], inside[None, :], 0.0)
        else:
            part = tl.load(x + token * DEPTH + k[:, None], inside[:, None] & (token < tokens), 0.0)
        offsets = existing * DEPTH + k[None, :]
        first = add_dot(first, inputs[1] + offsets, inside[None, :], part, TOKENS)
        if len(BIASES) == 2:
            second = add_dot(second, inputs[2] + offsets, inside[None, :], part, TOKENS)

    projections = ()  # type: tl.tuple
    for i in tl.static_range(len(BIASES)):
        total = second if i else first
        if TOKENS == 1:
            total = tl.sum(total, 1, keep_dims=True)
        if BIASES[i]:
            total += tl.load(inputs[BIASES[i]] + existing).to(tl.float32)
        projections += (total.to(x.dtype.element_ty).to(tl.float32),)
    if FORMULA is not None:
        options = options_in_use(given_options, OPTIONS_USED, tl.float32)
        projections = forward(projections, options, FORMULA, False) + projections
    for i in tl.static_range(len(outputs)):
        exists = (token < tokens) & (rows < WIDTH)
        tl.store(outputs[i] + token * WIDTH + rows, projections[i], exists)


@triton.jit
def add_dot(
    total: tl.tensor, pointers: tl.tensor, mask: tl.tensor, part: tl.tensor, TOKENS: tl.constexpr
) -> tl.tensor:
    weight = tl.load(pointers, mask, 0.0, eviction_policy="evict_first")
    if TOKENS == 1:
        total = tl.fma(weight.to(tl.float32), part.to(tl.float32), total)
    else:
        total = tl.dot(weight, part, total)
    return total
