"""Applies an activation f to a jet, and computes the backward pass of that.

A jet holds a layer's values z, their first derivatives J by each of D coordinates, and their
Laplacian L over the first SUMMED of those coordinates. By the chain rule, the activated jet is

    f(z),    f'(z)·J,    f'(z)·L + f''(z)·ΣJ²

In memory a jet is D + 2 contiguous planes of `count` elements, in that order. Each program takes
the same tile of every plane. If the layer has a bias, that is the last input, and is added to z.
"""

import triton
import triton.language as tl

from .tiling import flat_tile


@triton.jit
def jet_forward(
    inputs: tl.tuple,
    outputs: tl.tuple,
    count: tl.tensor,
    width: tl.tensor,
    D: tl.constexpr,
    SUMMED: tl.constexpr,
    FORMULA: tl.constexpr,
    COMPUTE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, mask = flat_tile(count, BLOCK)
    jet, out = inputs[0] + index, outputs[0] + index
    z = tl.load(jet, mask).to(COMPUTE)
    HAS_BIAS: tl.constexpr = len(inputs) == 2
    if HAS_BIAS:
        z += tl.load(inputs[1] + index % width, mask).to(COMPUTE)
    f = FORMULA(z, 2)
    tl.store(out, f[0], mask)

    squares = tl.full(z.shape, 0, COMPUTE)
    for d in range(D):
        jet, out = jet + count, out + count
        slope = tl.load(jet, mask).to(COMPUTE)
        tl.store(out, f[1] * slope, mask)
        if d < SUMMED:
            squares = tl.fma(slope, slope, squares)

    laplacian = tl.load(jet + count, mask).to(COMPUTE)
    tl.store(out + count, tl.fma(f[1], laplacian, f[2] * squares), mask)


@triton.jit
def jet_backward(
    inputs: tl.tuple,
    outputs: tl.tuple,
    count: tl.tensor,
    width: tl.tensor,
    D: tl.constexpr,
    SUMMED: tl.constexpr,
    FORMULA: tl.constexpr,
    COMPUTE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The second input is the incoming gradient, which is laid out as a jet too."""
    index, mask = flat_tile(count, BLOCK)
    jet, grad, out = inputs[0] + index, inputs[1] + index, outputs[0] + index
    last = tl.full((), D + 1, tl.int64) * count
    z, value_grad = tl.load(jet, mask).to(COMPUTE), tl.load(grad, mask).to(COMPUTE)
    laplacian = tl.load(jet + last, mask).to(COMPUTE)
    laplacian_grad = tl.load(grad + last, mask).to(COMPUTE)
    HAS_BIAS: tl.constexpr = len(inputs) == 3
    if HAS_BIAS:
        z += tl.load(inputs[2] + index % width, mask).to(COMPUTE)
    f = FORMULA(z, 3)
    tl.store(out + last, f[1] * laplacian_grad, mask)

    z_grad = tl.fma(f[1], value_grad, f[2] * laplacian * laplacian_grad)
    second, third = 2.0 * f[2] * laplacian_grad, f[3] * laplacian_grad
    for d in range(D):
        jet, grad, out = jet + count, grad + count, out + count
        slope, slope_grad = tl.load(jet, mask).to(COMPUTE), tl.load(grad, mask).to(COMPUTE)
        # `own` is the gradient of this slope. z's gradient gains `passed` times the slope.
        own, passed = f[1] * slope_grad, f[2] * slope_grad
        if d < SUMMED:
            own, passed = tl.fma(second, slope, own), tl.fma(third, slope, passed)
        tl.store(out, own, mask)
        z_grad = tl.fma(passed, slope, z_grad)

    tl.store(outputs[0] + index, z_grad, mask)
