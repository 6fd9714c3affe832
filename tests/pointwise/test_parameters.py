"""Activations with a parameter other than their default."""

from functools import partial

import pytest
import torch

from oracles import PLAIN, TRUE, every_finite
from reference import assert_within, in_float64, promised_error, true_derivatives
from support import (
    DEVICE,
    ON_GPU,
    assert_identical,
    fa,
    randn,
    tensor,
    triton_only,
    value_and_grads,
)

SMOOTH = [("softplus", {"beta": beta}) for beta in (100, 0.05, -2)]
SMOOTH += [("quick_gelu", {"alpha": alpha}) for alpha in (30, 1e-3, -1, 0)]
SMOOTH += [("situ", {"beta": beta}) for beta in (0.1, 1000, -2)]
KINKED = [("fatrelu", {"threshold": threshold}) for threshold in (0.5, -1.5)]
KINKED += [("leaky_relu", {"negative_slope": slope}) for slope in (0.2, -1, 0)]
every_case = pytest.mark.parametrize("name, parameter", SMOOTH + KINKED, ids=str)


def rate(name, parameter):
    """The promise's |x| ≤ 2 is about the argument of the fastest exponential."""
    (value,) = parameter.values()
    return {"softplus": abs(value), "quick_gelu": abs(value), "situ": 1 + 1 / abs(value or 1)}.get(
        name, 1
    )


@triton_only
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.float32, torch.float64] + [torch.bfloat16] * ON_GPU, ids=str
)
@every_case
def test_the_accuracy_promise(backend, name, parameter, dtype):
    x = every_finite(dtype if dtype.itemsize == 2 else torch.float16, DEVICE).to(dtype)
    x = x if ON_GPU else x[::13]
    true = in_float64(partial(TRUE[name], **parameter), [x], torch.ones_like(x))
    allowed = [promised_error(result, x.double() * rate(name, parameter), dtype) for result in true]
    if name in ("quick_gelu", "situ"):  # Their slopes cross zero, at the value's extremum.
        crossing = x[(true[0] * (1 if parameter.get("alpha", 1) >= 0 else -1)).argmin()]
        beside = (x - crossing).abs() < 0.2 * crossing.abs()
        allowed[1] = allowed[1].maximum(beside * 3e-7)
    actual = value_and_grads(partial(fa.activate, activation=name, **parameter), [x])
    for result in zip(actual, true, allowed):
        assert_within(*result, x)


@pytest.mark.parametrize("name, parameter", SMOOTH, ids=str)
def test_higher_orders_match_mpmath(backend, name, parameter):
    points = (-3, -0.4, -0.01, 0, 0.03, 0.7, 5)
    x, series = tensor(points, torch.float64), true_derivatives(name, points, 9, **parameter)
    for order in 0, 1, 2, 3, 8, 9:
        actual, true = fa.derivative(x, name, order, **parameter), series[order]
        torch.testing.assert_close(actual, true, rtol=1e-10, atol=1e-12 * true.abs().max().item())


@every_case
def test_each_way_to_give_it(backend, name, parameter):
    gating, x = fa.Gating(name, **parameter), randn(3, 8, dtype=torch.float64)
    expected = value_and_grads(partial(TRUE[name], **parameter), [x])
    calls = [
        partial(fa.activate, activation=name, **parameter),
        partial(fa.derivative, activation=name, order=0, **parameter),
        fa.Activation(name, **parameter),
        lambda x: fa.gated(x, torch.ones_like(x), gating),
        lambda x: fa.gated_packed(torch.cat([x, torch.ones_like(x)], -1), gating),
    ]
    for call in calls:
        torch.testing.assert_close(value_and_grads(call, [x]), expected)


@pytest.mark.parametrize("name, parameter", KINKED, ids=str)
def test_the_slope_at_a_kink_is_torchs(backend, name, parameter):
    x = tensor([0, -0.0, 0.5, -1.5])
    expected = value_and_grads(partial(PLAIN[name], **parameter), [x])
    assert_identical(value_and_grads(fa.Activation(name, **parameter), [x]), expected)
    assert_identical(fa.derivative(x, name, **parameter), expected[1])


def test_a_threshold_is_not_rounded_to_16_bits(backend):
    x = tensor([0.01], torch.bfloat16)  # This is 0.01001.
    assert_identical(fa.activate(x, "fatrelu", threshold=0.01), x)


def test_a_module_shows_its_parameter():
    assert repr(fa.Activation("softplus", beta=100)) == "Activation('softplus', beta=100.0)"
    assert repr(fa.Activation("softplus", beta=1)) == "Activation('softplus')"
