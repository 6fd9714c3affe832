"""What a launch computes for each element, going forward or backward:

    scale · act(gate_scale · clamp(gate)) · (clamp(up) + up_offset)

A rule maps a tuple of input tiles to a tuple of output tiles, and touches no memory. `inputs` is
(gate, up), or (gate,) for a unary activation; going backward, the incoming gradient follows them.
An unused option is a neutral constant, so the compiler removes the arithmetic on it.
"""

import math

import triton
import triton.language as tl

# The options in order: the gate's bounds, up's bounds, -up_offset, gate_scale and scale.
# The offset is subtracted because the compiler removes x - 0, but not x + 0, which changes -0.
NEUTRAL = tl.constexpr((-math.inf, math.inf, -math.inf, math.inf, 0.0, 1.0, 1.0))

KEEP_NAN = tl.constexpr(tl.PropagateNan.ALL)


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The clamped value, and where it differs from x: neither at a bound nor at a NaN."""
    held = tl.minimum(tl.maximum(x, low, KEEP_NAN), high, KEEP_NAN)
    return held, (held < x) | (held > x)


@triton.jit
def gate_factor(gate: tl.tensor, options: tl.tuple, FORMULA: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The activation's value and slope, and a factor that both still lack."""
    gate_low, gate_high, _, _, _, gate_scale, _ = options
    gate, clamped = clamp(gate, gate_low, gate_high)
    results = FORMULA(gate * gate_scale)
    if len(results) == 3:
        growth = results[2]
    else:
        growth = tl.full(gate.shape, 1, gate.dtype)
    return results[0], tl.where(clamped, 0.0, results[1]) * gate_scale, growth


@triton.jit
def up_factor(up: tl.tensor, options: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    _, _, up_low, up_high, negated_offset, _, _ = options
    up, clamped = clamp(up, up_low, up_high)
    return up - negated_offset, clamped


@triton.jit
def forward(
    inputs: tl.tuple, options: tl.tuple, USED: tl.constexpr, FORMULA: tl.constexpr
) -> tuple[tl.tensor]:
    scale = options[6]
    value, _, growth = gate_factor(inputs[0], options, FORMULA)
    if len(inputs) == 2:
        value *= up_factor(inputs[1], options)[0]
    return (value * scale * growth,)


@triton.jit
def backward(
    inputs: tl.tuple, options: tl.tuple, USED: tl.constexpr, FORMULA: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    gate, grad, scale = inputs[0], inputs[len(inputs) - 1], options[6]
    value, slope, growth = gate_factor(gate, options, FORMULA)
    slope *= scale
    up_growth = growth
    if len(inputs) == 2:
        gate_grad = slope * grad * growth
    else:
        up, clamped = up_factor(inputs[1], options)
        if USED[2] or USED[3]:  # Without a clamp, up's gradient must not cost a load of up.
            # A clamped up gets zero, unless the gate is NaN or the incoming gradient is not finite.
            value = tl.where(clamped, tl.minimum(tl.abs(value), 0.0, KEEP_NAN), value)
            up_growth = tl.where(clamped, 1.0, growth)
        # The smaller factor goes first, so that a zero never meets an overflow.
        grad_first = tl.abs(grad) < tl.abs(up)
        smaller, larger = tl.where(grad_first, grad, up), tl.where(grad_first, up, grad)
        product = slope * smaller
        # Growth goes where it cannot overflow early. Without any, the two orders are one.
        gate_grad = tl.where(
            tl.abs(product) < 1, product * growth * larger, product * larger * growth
        )
    return gate_grad, value * grad * scale * up_growth
