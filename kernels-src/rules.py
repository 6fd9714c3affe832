"""What a launch computes for each element: this function, or derivatives of it.

    scale · act(gate_scale · clamp(gate)) · (clamp(up) + up_offset)

A rule maps a tuple of input tiles to a tuple of output tiles, and touches no memory. Its `inputs`
are (gate, up), or (gate,) for a unary activation, followed by any incoming gradients and tangents.
Every rule has the same parameters, and each gives the last one its own meaning.

`sums_of_terms` could compute all that `forward` and `backward` do, but those two take more care to
avoid an overflow on the way to a finite result.
"""

import math

import triton
import triton.language as tl

from .formulas import constant

# The kernels pass the options as a tuple: the gate's two bounds, up's two bounds, the negated
# up_offset, gate_scale and scale. An unused option is replaced by its value here, so that the
# compiler removes the arithmetic on it. The offset is negated and subtracted because the compiler
# removes x - 0, but not x + 0, which would change a -0.
NEUTRAL_OPTIONS = tl.constexpr((-math.inf, math.inf, -math.inf, math.inf, 0.0, 1.0, 1.0))
UP_OFFSET = tl.constexpr(4)
SCALE = tl.constexpr(6)

KEEP_NAN = tl.constexpr(tl.PropagateNan.ALL)


@triton.jit
def options_in_use(given: tl.tuple, USED: tl.constexpr, COMPUTE: tl.constexpr) -> tl.tuple:
    options = ()  # type: tl.tuple
    for i in tl.static_range(len(given)):
        if USED[i]:
            options += (constant(-given[i] if i == UP_OFFSET else given[i], COMPUTE),)
        else:
            options += (constant(NEUTRAL_OPTIONS[i], COMPUTE),)
    return options


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The clamped value, and a mask of where it differs from x. A NaN counts as not clamped."""
    bounded = tl.minimum(tl.maximum(x, low, KEEP_NAN), high, KEEP_NAN)
    return bounded, (bounded < x) | (bounded > x)


@triton.jit
def gate_factor(
    gate: tl.tensor, options: tl.tuple, FORMULA: tl.constexpr, MAX_ORDER: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """The activated gate's derivatives up to MAX_ORDER, and the growth that orders 0 and 1 lack."""
    gate_low, gate_high, _, _, _, gate_scale, _ = options
    gate, clamped = clamp(gate, gate_low, gate_high)
    results = FORMULA(gate * gate_scale, MAX_ORDER)
    if len(results) > MAX_ORDER + 1:
        growth = results[MAX_ORDER + 1]
    else:
        growth = constant(1, gate.dtype)
    series, power = (results[0],), gate_scale  # type: tl.tuple, tl.tensor
    for n in tl.static_range(1, MAX_ORDER + 1):
        series += (tl.where(clamped, 0.0, results[n]) * power,)
        power *= gate_scale
    return series, growth


@triton.jit
def up_factor(up: tl.tensor, options: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Up after its clamp and offset, and a mask of where it was clamped."""
    _, _, up_low, up_high, negated_offset, _, _ = options
    up, clamped = clamp(up, up_low, up_high)
    return up - negated_offset, clamped


@triton.jit
def forward(
    inputs: tl.tuple, options: tl.tuple, FORMULA: tl.constexpr, UNUSED: tl.constexpr
) -> tuple[tl.tensor]:
    series, growth = gate_factor(inputs[0], options, FORMULA, 1)
    value, scale = series[0], options[SCALE]
    IS_GATED: tl.constexpr = len(inputs) == 2
    if IS_GATED:
        value *= up_factor(inputs[1], options)[0]
    return (value * scale * growth,)


@triton.jit
def backward(
    inputs: tl.tuple, options: tl.tuple, FORMULA: tl.constexpr, UP_CLAMPED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The gradients of gate and up. The last input is the incoming gradient."""
    IS_UNARY: tl.constexpr = len(inputs) == 2
    gate, grad, scale = inputs[0], inputs[len(inputs) - 1], options[SCALE]
    series, growth = gate_factor(gate, options, FORMULA, 1)
    value, slope = series[0], series[1] * scale
    up_growth = growth
    if IS_UNARY:
        gate_grad = slope * grad * growth
    else:
        up, clamped = up_factor(inputs[1], options)
        if UP_CLAMPED:  # Without a clamp, up's gradient must not depend on up, or up is loaded.
            # A clamped up gets zero, unless the gate is NaN or the incoming gradient is not finite.
            value = tl.where(clamped, tl.minimum(tl.abs(value), 0.0, KEEP_NAN), value)
            up_growth = tl.where(clamped, 1.0, growth)
        # Multiply by the smaller factor first. Otherwise the product could overflow to infinity
        # and then meet a zero.
        grad_first = tl.abs(grad) < tl.abs(up)
        smaller, larger = tl.where(grad_first, grad, up), tl.where(grad_first, up, grad)
        product = slope * smaller
        # Apply the growth early if the product is small and late if it is large, so that it cannot
        # overflow needlessly. If the growth is the constant 1, both branches compile to the same.
        gate_grad = tl.where(
            tl.abs(product) < 1, product * growth * larger, product * larger * growth
        )
    return gate_grad, value * grad * scale * up_growth


@triton.jit
def backward_and_forward(
    inputs: tl.tuple, options: tl.tuple, FORMULA: tl.constexpr, UP_CLAMPED: tl.constexpr
) -> tl.tuple:
    """The results of `backward`, and then the value."""
    operands = (inputs[0],)  # type: tl.tuple
    IS_GATED: tl.constexpr = len(inputs) == 3
    if IS_GATED:
        operands += (inputs[1],)
    gradients = backward(inputs, options, FORMULA, UP_CLAMPED)
    return gradients + forward(operands, options, FORMULA, False)


@triton.jit
def sums_of_terms(
    inputs: tl.tuple, options: tl.tuple, FORMULA: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """Derivatives of any order and mode, with one result for each sum in FORM.

    FORM is (whether there is an up, the highest order, *sums). A sum is a flat tuple with two
    integers for each term, because Triton 3.6 cannot index tuples nested any deeper. The first is
    an order, and the term is that derivative of the activation. The second is a set of bits, and
    the term is multiplied by each input whose bit is set. A term without up has been
    differentiated by up, and so is zero where up is clamped.
    """
    IS_GATED: tl.constexpr = FORM[0]
    MAX_ORDER: tl.constexpr = FORM[1]
    series, growth = gate_factor(inputs[0], options, FORMULA, MAX_ORDER)
    if IS_GATED:
        up, clamped = up_factor(inputs[1], options)
        up_slope = tl.where(clamped, 0.0, tl.full(up.shape, 1, up.dtype))
    results = ()  # type: tl.tuple
    for i in tl.static_range(2, len(FORM)):
        total = tl.full(inputs[0].shape, 0, growth.dtype)
        for j in tl.static_range(0, len(FORM[i]), 2):
            term = series[FORM[i][j]]
            for k in tl.static_range(1, len(inputs)):
                if IS_GATED and k == 1:  # Input 1 is up.
                    term *= up if FORM[i][j + 1] & 2 else up_slope
                elif FORM[i][j + 1] >> k & 1:
                    term *= inputs[k]
            if FORM[i][j] < 2:  # Only the value and the slope lack the growth.
                term *= growth
            total = total + term if j > 0 else term
        results += (total * options[SCALE],)
    return results
