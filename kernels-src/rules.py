"""What a launch computes for each element: this function, or derivatives of it.

    scale · clamp(act(gate_scale · clamp(gate))) · (softcap(clamp(up)) + up_offset)

A rule maps a tuple of input tiles to a tuple of output tiles, and touches no memory. Its `inputs`
are (gate,), (gate, up) or (gate, up, the row's scale), followed by any incoming gradients and
tangents. Every rule has the same parameters, and each gives the last one its own meaning.

`sums_of_terms` could compute all that `forward` and `backward` do, but those two take more care to
avoid an overflow on the way to a finite result.
"""

import math

import triton
import triton.language as tl

from .formulas import KEEP_NAN, constant, soft_cap

# The kernels pass the options as a tuple, in this order. An unused option is replaced by its
# neutral value, so that the compiler removes the arithmetic on it. The offset is negated and
# subtracted because the compiler removes x - 0, but not x + 0, which would change a -0. The tuple
# ends before the activation's clamp or the soft cap if nothing from there on is used.
GATE_LOW, GATE_HIGH, UP_LOW, UP_HIGH, UP_OFFSET, GATE_SCALE, SCALE = map(tl.constexpr, range(7))
PARAMETER, VALUE_LOW, VALUE_HIGH, UP_SOFTCAP = map(tl.constexpr, range(7, 11))
NO_BOUNDS = (-math.inf, math.inf)
NEUTRAL_OPTIONS = tl.constexpr((*NO_BOUNDS, *NO_BOUNDS, 0.0, 1.0, 1.0, 0.0, *NO_BOUNDS))


@triton.jit
def options_in_use(given: tl.tuple, USED: tl.constexpr, COMPUTE: tl.constexpr) -> tl.tuple:
    options = ()  # type: tl.tuple
    for i in tl.static_range(len(USED)):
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
    gate_scale = options[GATE_SCALE]
    gate, clamped = clamp(gate, options[GATE_LOW], options[GATE_HIGH])
    results = FORMULA(gate * gate_scale, options[PARAMETER], MAX_ORDER)
    if len(results) > MAX_ORDER + 1:
        growth = results[MAX_ORDER + 1]
    else:
        growth = constant(1, gate.dtype)
    value = results[0]
    if len(options) > VALUE_HIGH:
        bounded, beyond = clamp(value * growth, options[VALUE_LOW], options[VALUE_HIGH])
        if len(results) > MAX_ORDER + 1:
            value, growth = tl.where(beyond, bounded, value), tl.where(beyond, 1.0, growth)
        else:
            value = bounded
        clamped |= beyond
    series, power = (value,), gate_scale  # type: tl.tuple, tl.tensor
    for n in tl.static_range(1, MAX_ORDER + 1):
        series += (tl.where(clamped, 0.0, results[n]) * power,)
        power *= gate_scale
    return series, growth


@triton.jit
def up_factor(
    up: tl.tensor, options: tl.tuple, MAX_ORDER: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """The series of up's factor, in which its clamp has slope 1, and a mask of where that acted."""
    up, clamped = clamp(up, options[UP_LOW], options[UP_HIGH])
    if len(options) > UP_SOFTCAP:
        capped = soft_cap(up, options[UP_SOFTCAP], MAX_ORDER)
    else:
        capped = (up, constant(1, up.dtype))
    series = (capped[0] - options[UP_OFFSET],)  # type: tl.tuple
    for n in tl.static_range(1, len(capped)):
        series += (capped[n],)
    return series, clamped


@triton.jit
def forward(
    inputs: tl.tuple, options: tl.tuple, FORMULA: tl.constexpr, UNUSED: tl.constexpr
) -> tuple[tl.tensor]:
    series, growth = gate_factor(inputs[0], options, FORMULA, 1)
    value, scale = series[0], options[SCALE]
    IS_GATED: tl.constexpr = len(inputs) > 1
    HAS_ROW_SCALE: tl.constexpr = len(inputs) > 2
    if HAS_ROW_SCALE:
        scale *= inputs[2]
    if IS_GATED:
        value *= up_factor(inputs[1], options, 1)[0][0]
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
        up_series, clamped = up_factor(inputs[1], options, 1)
        up, value = up_series[0], value * up_series[1]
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
def row_scaled_backward(
    inputs: tl.tuple, options: tl.tuple, FORMULA: tl.constexpr, UP_CLAMPED: tl.constexpr
) -> tl.tuple:
    """The gradients of gate and up, and each element's share of the gradient of its row's scale."""
    gate, up, row_scale, grad = inputs
    results = backward_and_forward((gate, up, grad * row_scale), options, FORMULA, UP_CLAMPED)
    return results[0], results[1], results[2] * grad


@triton.jit
def sums_of_terms(
    inputs: tl.tuple, options: tl.tuple, FORMULA: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """Derivatives of any order and mode, with one result for each sum in FORM.

    FORM is (the highest order of the activation, that of up or 0 if there is none, *sums). A sum is
    a flat tuple with three integers for each term, because Triton 3.6 cannot index tuples nested
    any deeper. The first two say which derivatives of the activation and of up's factor the term
    has. The third is a set of bits, and the term is multiplied by each input whose bit is set.
    """
    MAX_ORDER: tl.constexpr = FORM[0]
    MAX_UP_ORDER: tl.constexpr = FORM[1]
    series, growth = gate_factor(inputs[0], options, FORMULA, MAX_ORDER)
    if MAX_UP_ORDER:
        up_series, clamped = up_factor(inputs[1], options, MAX_UP_ORDER)
    results = ()  # type: tl.tuple
    for i in tl.static_range(2, len(FORM)):
        total = tl.full(inputs[0].shape, 0, growth.dtype)
        for j in tl.static_range(0, len(FORM[i]), 3):
            term = series[FORM[i][j]]
            if FORM[i][j + 1] > 0:
                term *= tl.where(clamped, 0.0, up_series[FORM[i][j + 1]])
            elif MAX_UP_ORDER:
                term *= up_series[0]
            for k in tl.static_range(1, len(inputs)):
                if FORM[i][j + 2] >> k & 1:
                    term *= inputs[k]
            if FORM[i][j] < 2:  # Only the value and the slope lack the growth.
                term *= growth
            total = total + term if j > 0 else term
        results += (total * options[SCALE],)
    return results
