"""Each entry point's plain expression, and the promised errors."""

import functools
import math

import mpmath
import pytest
import torch
import torch.nn.functional as F

from oracles import GPT_OSS, PLAIN, TRUE, gating_formula, halves, ulp
from support import assert_identical, fa, tensor, value_and_grads

EVERY_OPTION = fa.Gating(
    "gelu_tanh",
    gate_clamp=(-1, 1.5),
    up_clamp=(-0.5, 1),
    up_offset=0.25,
    gate_scale=0.7,
    scale=-1.3,
)
# These options come last in a kernel's tuple, and change which code it runs.
CAPPED = fa.Gating(
    "situ", beta=1.5, activation_clamp=(-0.2, 0.6), up_clamp=(-2, 2), up_softcap=1.25, up_offset=0.5
)


def mp_sigmoid(x):
    return 1 / (1 + mpmath.exp(-x))


MPMATH = {
    "sigmoid": mp_sigmoid,
    "tanh": mpmath.tanh,
    "silu": lambda x: x * mp_sigmoid(x),
    "gelu": lambda x: x * mpmath.ncdf(x),
    "gelu_tanh": lambda x: (
        x * (1 + mpmath.tanh(mpmath.sqrt(2 / mpmath.pi) * (x + 0.044715 * x**3))) / 2
    ),
    "quick_gelu": lambda x, alpha=1.702: x * mp_sigmoid(alpha * x),
    "relu": lambda x: max(x, 0),
    "squared_relu": lambda x: max(x, 0) ** 2,
    "softplus": lambda x, beta=1.0: mpmath.log1p(mpmath.exp(beta * x)) / beta,
    "situ": lambda x, beta=4.0: beta * mpmath.tanh(x / beta) * mp_sigmoid(x),
    "fatrelu": lambda x, threshold=0.0: x if x > threshold else 0,
    "leaky_relu": lambda x, negative_slope=0.01: x if x > 0 else negative_slope * x,
    "sin": mpmath.sin,
    "cos": mpmath.cos,
}


@functools.cache
def true_derivatives(activation, points, top, **parameter):
    """From mpmath: a float64 row for each order from 0 to `top`."""
    with mpmath.workdps(60):
        function = functools.partial(MPMATH[activation], **parameter)
        rows = [list(mpmath.diffs(function, mpmath.mpf(x), top)) for x in points]
    return tensor([[float(term) for term in row] for row in rows], torch.float64).T


def silu_derivative(order):
    """By hand, for orders 1 to 3."""

    def derivative(x):
        s = x.sigmoid()
        p = s * (1 - s)
        sigmoids = [s, p, p * (1 - 2 * s), p * (1 - 6 * p)]
        return x * sigmoids[order] + order * sigmoids[order - 1]

    return derivative


def first_half(activation):
    """Transformer Engine's gated form of `activation`."""
    return lambda x: activation(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


# Each public entry point: the call, the plain PyTorch expression, the number of tensors.
ENTRY_POINTS = {
    "sigmoid": (fa.sigmoid, torch.sigmoid, 1),
    "Sigmoid": (fa.Sigmoid.apply, torch.sigmoid, 1),
    "silu": (fa.silu, F.silu, 1),
    "FusedSiLU": (fa.FusedSiLU.apply, F.silu, 1),
    "FusedSiLU_deriv_1": (fa.FusedSiLU_deriv_1.apply, silu_derivative(1), 1),
    "FusedSiLU_deriv_2": (fa.FusedSiLU_deriv_2.apply, silu_derivative(2), 1),
    "FusedSiLU_deriv_3": (fa.FusedSiLU_deriv_3.apply, silu_derivative(3), 1),
    "derivative": (lambda x: fa.derivative(x, "swish", 2), silu_derivative(2), 1),
    "silu_mul": (fa.silu_mul, lambda a, b: F.silu(a) * b, 2),
    "SiLUMul": (fa.SiLUMul.apply, lambda a, b: F.silu(a) * b, 2),
    "SiLUMul-multipliers": (
        lambda a, b: fa.SiLUMul.apply(a, b, 0.7, -1.3),
        lambda a, b: F.silu(a * 0.7) * b * -1.3,
        2,
    ),
    "gelu_mul": (fa.gelu_mul, lambda a, b: F.gelu(a, approximate="tanh") * b, 2),
    "gelu_mul-exact": (lambda a, b: fa.gelu_mul(a, b, "none"), lambda a, b: F.gelu(a) * b, 2),
    "GELUMul": (fa.GELUMul.apply, lambda a, b: F.gelu(a, approximate="tanh") * b, 2),
    "gelu": (fa.gelu, F.gelu, 1),
    "gelu-tanh": (lambda x: fa.gelu(x, "tanh"), PLAIN["gelu_tanh"], 1),
    "activate": (lambda x: fa.activate(x, "softplus"), F.softplus, 1),
    "Activation": (fa.Activation("tanh"), torch.tanh, 1),
    "Activation-parameter": (
        fa.Activation("leaky_relu", negative_slope=0.2),
        lambda x: F.leaky_relu(x, 0.2),
        1,
    ),
    "gated-capped": (
        lambda a, b: fa.gated(a, b, CAPPED),
        lambda a, b: gating_formula(CAPPED, a, b, PLAIN),
        2,
    ),
    "gated": (fa.gated, lambda a, b: F.silu(a) * b, 2),
    "gated-Gating": (
        lambda a, b: fa.gated(a, b, EVERY_OPTION),
        lambda a, b: gating_formula(EVERY_OPTION, a, b, PLAIN),
        2,
    ),
    "gated_packed": (
        lambda x: fa.gated_packed(x, GPT_OSS, layout="interleaved"),
        lambda x: gating_formula(GPT_OSS, *halves(x, "interleaved"), PLAIN),
        1,
    ),
    "glu": (fa.glu, F.glu, 1),
    "te": (fa.te.SReGLU(), first_half(PLAIN["squared_relu"]), 1),
}


every_entry_point = pytest.mark.parametrize("entry", ENTRY_POINTS)


def in_float64(function, inputs, grad):
    return value_and_grads(function, [x.double() for x in inputs], grad.double())


def relative_error(actual, true):
    return ((actual.double() - true.double()).norm() / true.double().norm()).item()


def checked_call(backend, function, true, inputs, grad, tolerance):
    """The value and gradients, after checking them.

    They are close to float64, and on Triton bit for bit what dense copies give. Nothing is written.
    """
    copies = [x.clone(memory_format=torch.contiguous_format) for x in (*inputs, grad)]
    actual = value_and_grads(function, inputs, grad)
    assert_identical([*inputs, grad], copies)
    for result, exact in zip(actual, in_float64(true, inputs, grad)):
        # How many a broadcast gradient sums. A packed gradient is larger than `grad`.
        terms = math.ceil(grad.numel() / max(result.numel(), 1))
        torch.testing.assert_close(result.double(), exact, rtol=tolerance, atol=tolerance * terms)
    if backend == "triton" and inputs[0].shape == inputs[-1].shape:
        assert_identical(actual, value_and_grads(function, copies[:-1], copies[-1]))
    return actual


@functools.cache
def zero_crossings(activation):
    x = torch.linspace(-5, 5, 10001, dtype=torch.float64)
    slope = value_and_grads(TRUE[activation], [x])[1]
    return x[1:][slope[1:] * slope[:-1] < 0].tolist()


def promised_error(true, x, dtype):
    """1 ulp in 16 bits, else a relative error; and a result under 1e-30 may be zero."""
    if dtype == torch.float64:
        error = 1e-12 * true.abs()
    elif dtype == torch.float32:
        error = torch.where(x.abs() <= 2, 2e-6, 1e-4) * true.abs()
    else:
        error = ulp(true, dtype)
    return torch.where(true.abs() < 1e-30, error.clamp(min=1e-30), error)


def assert_within(actual, true, allowed, x):
    overflows = actual == true.to(actual.dtype)  # Covers a true value beyond the dtype's range.
    wrong = ~(((actual.double() - true).abs() <= allowed) | overflows)
    assert not wrong.any(), (
        f"{int(wrong.sum())} wrong; at {x[wrong][:4].tolist()}: "
        f"{actual[wrong][:4].tolist()} instead of {true[wrong][:4].tolist()}"
    )


def assert_as_accurate_as_plain(function, plain, true, inputs, grad):
    """The mean error of each result is at most 1.5 times the plain expression's, or negligible."""
    actual, usual = (value_and_grads(f, inputs, grad) for f in (function, plain))
    for ours, theirs, exact in zip(actual, usual, in_float64(true, inputs, grad)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        floor = torch.finfo(ours.dtype).eps / 4 * exact.abs().mean()
        errors = [(result - exact).abs().mean().item() for result in (ours, theirs)]
        assert errors[0] <= 1.5 * max(errors[1], floor), (errors, ours.shape)
