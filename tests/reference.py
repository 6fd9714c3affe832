"""The true functions in float64, written so that tails do not cancel, and the promised errors."""

import functools
import math

import torch
import torch.nn.functional as F

from support import fa, value_and_grads


def _sigmoid(x):
    return F.logsigmoid(x).exp()


TRUE = {
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * torch.erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
}

# Each public entry point: the call, the plain PyTorch expression, the number of tensors.
ENTRY_POINTS = {
    "sigmoid": (fa.sigmoid, torch.sigmoid, 1),
    "Sigmoid": (fa.Sigmoid.apply, torch.sigmoid, 1),
    "silu": (fa.silu, F.silu, 1),
    "FusedSiLU": (fa.FusedSiLU.apply, F.silu, 1),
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
}


def in_float64(function, inputs, grad):
    return value_and_grads(function, [x.double() for x in inputs], grad.double())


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
        info = torch.finfo(dtype)
        error = info.eps * true.abs().clamp(min=info.tiny).log2().floor().exp2()
    return torch.where(true.abs() < 1e-30, error.clamp(min=1e-30), error)


def assert_within(actual, true, allowed, x):
    overflows = actual == true.to(actual.dtype)  # Covers a true value beyond the dtype's range.
    wrong = ~(((actual.double() - true).abs() <= allowed) | overflows)
    assert not wrong.any(), (
        f"{int(wrong.sum())} wrong; at {x[wrong][:4].tolist()}: "
        f"{actual[wrong][:4].tolist()} instead of {true[wrong][:4].tolist()}"
    )
