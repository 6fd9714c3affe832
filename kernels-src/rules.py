"""What a launch computes for each element: this function, or derivatives of it.

    scale · act(gate_scale · clamp(gate)) · (clamp(up) + up_offset)

A rule maps a tuple of input tiles to a tuple of output tiles, and touches no memory. `inputs` is
(gate, up), or (gate,) for a unary activation, followed by any incoming gradients and tangents.
An unused option is a neutral constant, so the compiler removes the arithmetic on it.

`sums_of_terms` could stand in for `forward` and `backward`. They do more against overflow.
"""

import math

import triton
import triton.language as tl

# The options in order: the gate's bounds, up's bounds, -up_offset, gate_scale and scale.
# The offset is subtracted because the compiler removes x - 0, but not x + 0, which changes -0.
NEUTRAL = tl.constexpr((-math.inf, math.inf, -math.inf, math.inf, 0.0, 1.0, 1.0))

KEEP_NAN = tl.constexpr(tl.PropagateNan.ALL)


@triton.jit
def options_in_use(given: tl.tuple, USED: tl.constexpr, COMPUTE: tl.constexpr) -> tl.tuple:
    options = ()  # type: tl.tuple
    for i in tl.static_range(len(given)):
        options += (
            tl.full((), (-given[i] if i == 4 else given[i]) if USED[i] else NEUTRAL[i], COMPUTE),
        )
    return options


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The clamped value, and where it differs from x: neither at a bound nor at a NaN."""
    held = tl.minimum(tl.maximum(x, low, KEEP_NAN), high, KEEP_NAN)
    return held, (held < x) | (held > x)


@triton.jit
def gate_factor(
    gate: tl.tensor, options: tl.tuple, FORMULA: tl.constexpr, TOP: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """Its derivatives from order 0 to TOP, and a factor that the first two still lack."""
    gate_low, gate_high, _, _, _, gate_scale, _ = options
    gate, clamped = clamp(gate, gate_low, gate_high)
    results = FORMULA(gate * gate_scale, TOP)
    if len(results) > TOP + 1:
        growth = results[TOP + 1]
    else:
        growth = tl.full(gate.shape, 1, gate.dtype)
    series, power = (results[0],), gate_scale  # type: tl.tuple, tl.tensor
    for n in tl.static_range(1, TOP + 1):
        series += (tl.where(clamped, 0.0, results[n]) * power,)
        power *= gate_scale
    return series, growth


@triton.jit
def up_factor(up: tl.tensor, options: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    _, _, up_low, up_high, negated_offset, _, _ = options
    up, clamped = clamp(up, up_low, up_high)
    return up - negated_offset, clamped


@triton.jit
def forward(
    inputs: tl.tuple, options: tl.tuple, FORMULA: tl.constexpr, UNUSED: tl.constexpr
) -> tuple[tl.tensor]:
    series, growth = gate_factor(inputs[0], options, FORMULA, 1)
    value, scale = series[0], options[6]
    if len(inputs) == 2:
        value *= up_factor(inputs[1], options)[0]
    return (value * scale * growth,)


@triton.jit
def backward(
    inputs: tl.tuple, options: tl.tuple, FORMULA: tl.constexpr, UP_CLAMPED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    gate, grad, scale = inputs[0], inputs[len(inputs) - 1], options[6]
    series, growth = gate_factor(gate, options, FORMULA, 1)
    value, slope = series[0], series[1] * scale
    up_growth = growth
    if len(inputs) == 2:
        gate_grad = slope * grad * growth
    else:
        up, clamped = up_factor(inputs[1], options)
        if UP_CLAMPED:  # Without a clamp, up's gradient must not cost a load of up.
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


@triton.jit
def backward_and_forward(
    inputs: tl.tuple, options: tl.tuple, FORMULA: tl.constexpr, UP_CLAMPED: tl.constexpr
) -> tl.tuple:
    """The value does not depend on the incoming gradient, and is stored over it."""
    results = backward(inputs, options, FORMULA, UP_CLAMPED)
    results += forward((inputs[0], inputs[1]), options, FORMULA, False)
    tl.debug_barrier()  # The thread that stores an element need not be the one that loaded it.
    return results


@triton.jit
def sums_of_terms(
    inputs: tl.tuple, options: tl.tuple, FORMULA: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """Derivatives of any order and mode. FORM is (whether there is an up, the top order, *sums).

    A sum lists two integers for each term: it is the derivative of that order, times each input
    whose bit is set. (Triton 3.6 cannot index tuples nested any deeper.) A term without up has
    been differentiated by it, and is zero where up is clamped.
    """
    series, growth = gate_factor(inputs[0], options, FORMULA, FORM[1])
    if FORM[0]:
        up, clamped = up_factor(inputs[1], options)
        up_slope = tl.where(clamped, 0.0, tl.full(up.shape, 1, up.dtype))
    results = ()  # type: tl.tuple
    for i in tl.static_range(2, len(FORM)):
        total = tl.full(growth.shape, 0, growth.dtype)
        for j in tl.static_range(0, len(FORM[i]), 2):
            term = series[FORM[i][j]]
            for k in tl.static_range(1, len(inputs)):
                if FORM[0] and k == 1:
                    term *= up if FORM[i][j + 1] & 2 else up_slope
                elif FORM[i][j + 1] >> k & 1:
                    term *= inputs[k]
            if FORM[i][j] < 2:
                term *= growth
            total = total + term if j > 0 else term
        results += (total * options[6],)
    return results
