"""What a launch computes for each element: scale · act(gate_scale · gate) · up, or its gradients.

A rule maps a tuple of input tiles to a tuple of output tiles, and touches no memory. `inputs` is
(gate, up), or (gate,) for a unary activation; going backward, the incoming gradient follows them.
"""

import triton
import triton.language as tl


@triton.jit
def forward(inputs: tl.tuple, scales: tl.tuple, FORMULA: tl.constexpr) -> tuple[tl.tensor]:
    gate_scale, scale = scales
    value, _ = FORMULA(inputs[0] * gate_scale)
    if len(inputs) == 2:
        value *= inputs[1]
    return (value * scale,)


@triton.jit
def backward(
    inputs: tl.tuple, scales: tl.tuple, FORMULA: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    gate_scale, scale = scales
    grad = inputs[len(inputs) - 1]
    value, slope = FORMULA(inputs[0] * gate_scale)
    slope *= gate_scale * scale
    if len(inputs) == 2:
        gate_grad = slope * grad
    else:
        # The smaller factor goes first, so that a zero never meets an overflow.
        up = inputs[1]
        grad_first = tl.abs(grad) < tl.abs(up)
        gate_grad = slope * tl.where(grad_first, grad, up) * tl.where(grad_first, up, grad)
    return gate_grad, value * grad * scale
