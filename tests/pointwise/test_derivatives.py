"""Derivatives of every order in reverse mode: `derivative`, and nested `autograd.grad`."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import grad

from oracles import PLAIN, ulp
from reference import ENTRY_POINTS, assert_within, true_derivatives
from support import (
    ACTIVATIONS,
    DEVICE,
    DTYPES,
    ON_GPU,
    SMOOTH,
    TensorsMade,
    allocations,
    assert_identical,
    by_name,
    exhaustive,
    fa,
    leaves,
    on_both_backends,
    randn,
    tensor,
    tensors_kept,
    triton_is_exhaustive,
    triton_only,
    value_and_grads,
)

# Exact in every dtype: near 0, through the oscillations, and out along both tails.
SIZES = [2**-14, 2**-7, *(k / 16 for k in range(1, 96, 3)), 7, 8, 9, 11, 14, 20, 33, 60, 200, 1024]
POINTS = (0, *SIZES, *(-size for size in SIZES))


def nested(function, x, depth):
    """The function's derivatives from order 0 to `depth`."""
    series = [function(x)]
    for _ in range(depth):
        series += grad(series[-1].sum(), x, create_graph=True)
    return series


def allowed_error(series, order, x, dtype, in_kernel=True):
    """As docs/accuracy.md states. The next derivative gives a zero crossing its allowance.

    Only the kernels keep every digit beside the crossing at 0.
    """
    size = (
        series[order].abs() + (x.abs().clamp(max=1) if in_kernel else 1) * series[order + 1].abs()
    )
    if dtype == torch.float64:
        return (1e-12 * size).clamp(min=1e-30)
    error = torch.where(x.abs() <= 2, 1e-5, 1e-4) * size
    return (error + (ulp(series[order], dtype) if dtype.itemsize == 2 else 0)).clamp(min=1e-25)


@pytest.mark.parametrize("dtype", [exhaustive(DTYPES[0]), *DTYPES[1:]], ids=str)
@pytest.mark.parametrize("name", SMOOTH)
def test_orders_1_to_8_match_mpmath(backend, name, dtype):
    x, series = tensor(POINTS, dtype), true_derivatives(name, POINTS, 9)
    for order in range(1, 9 if dtype.itemsize > 2 else 4):
        actual = fa.derivative(x, name, order)
        assert actual.dtype == dtype
        allowed = allowed_error(series, order, x.double(), dtype, backend == "triton")
        assert_within(actual, series[order], allowed, x)


@triton_only
@pytest.mark.parametrize("name", SMOOTH)
def test_float32_follows_float64_between_those_points(backend, name):
    count = 2**20 if ON_GPU else 2**9
    x = torch.cat([torch.linspace(-r, r, count, device=DEVICE) for r in (0.1, 2, 12, 80)])
    series = [fa.derivative(x.double(), name, order) for order in range(10)]
    for order in range(1, 9):
        allowed = allowed_error(series, order, x.double(), x.dtype)
        assert_within(fa.derivative(x, name, order), series[order], allowed, x)


@pytest.mark.parametrize("name", [exhaustive(n) if n == "gelu" else n for n in SMOOTH])
@triton_is_exhaustive
def test_orders_beyond_the_kernels_match_mpmath(backend, name):
    points = (-25, -7, -1.25, 0.5, 3, 40)
    x, series = tensor(points, torch.float64), true_derivatives(name, points, 31)
    for order in 9, 12, 30:
        actual = fa.derivative(x, name, order)
        assert_within(actual, series[order], allowed_error(series, order, x, x.dtype), x)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_nesting_gives_what_derivative_gives(backend, name):
    (x,) = leaves(1, 50)
    for order, actual in enumerate(nested(by_name(name), x, 6)):
        torch.testing.assert_close(actual, fa.derivative(x, name, order), rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("function", [fa.silu, fa.FusedSiLU.apply], ids=["function", "class"])
def test_ten_derivatives_deep(backend, function):
    x = tensor(1.0, torch.float64).requires_grad_()
    actual = [y.item() for y in nested(function, x, 10)]
    expected = [0.92767051, 0.30236612, -0.30789882, -0.01779546, 0.56649233]
    assert actual[1:6] == pytest.approx(expected, abs=1e-8)
    assert actual == pytest.approx(true_derivatives("silu", (1,), 10)[:, 0].tolist(), rel=1e-11)


@triton_only
def test_the_second_derivative_keeps_its_tail(backend):
    x = tensor(20.0).requires_grad_()
    for actual in nested(fa.silu, x, 2)[2], fa.FusedSiLU_deriv_2.apply(x):
        assert actual.item() == pytest.approx(-3.710076e-8, rel=1e-5, abs=0)


def test_piecewise_polynomials(backend):
    x = tensor([-2, 0, 3])
    expected = {"relu": [[0, 0, 3], [0, 0, 1]], "squared_relu": [[0, 0, 9], [0, 0, 6], [0, 0, 2]]}
    for name, rows in expected.items():
        actual = [fa.derivative(x, name, order).tolist() for order in (*range(10), 10**9)]
        assert actual == rows + [[0, 0, 0]] * (11 - len(rows))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", [name for name in SMOOTH if name not in ("sin", "cos")])
def test_huge_inputs_give_the_limit_and_nan_gives_nan(backend, name, dtype):
    top = torch.finfo(dtype).max
    x = tensor([-math.inf, -top, -1e20, 1e20, top, math.inf, math.nan], dtype)
    for order in 2, 5, 8:
        assert_identical(fa.derivative(x, name, order), tensor([0] * 6 + [math.nan], dtype))


@triton_only
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_non_finite_values_reach_a_second_derivative(backend, name):
    x, incoming = tensor([[math.nan, -1e4, 1e4], [1, math.inf, math.nan]])
    _, second = value_and_grads(lambda x: fa.derivative(x, name), [x], incoming)
    assert second[[0, 2]].isnan().all()
    assert second[1].isinf() if name in ("sin", "cos") else second[1].isnan()  # It is inf · 0.


@triton_only
@pytest.mark.parametrize("name", SMOOTH)
def test_each_order_is_one_kernel_that_keeps_only_x_and_incoming_gradients(backend, name):
    (x,) = leaves(1, 9)
    incoming = [randn(9, dtype=x.dtype) for _ in range(6)]
    y = fa.activate(x, name)
    for order, weight in enumerate(incoming, 1):
        for source, weights in (y, incoming[:order]), (fa.derivative(x, name, order - 1), [weight]):
            with tensors_kept() as kept, TensorsMade() as made:
                (result,) = grad(source, x, weight, create_graph=True)
            assert made.operations == allocations(1)
            assert [t.data_ptr() for t in kept] == [t.data_ptr() for t in (x, *weights)]
            torch.testing.assert_close(result, math.prod(weights) * fa.derivative(x, name, order))
        (y,) = grad(y, x, weight, create_graph=True)


# The other entry points come down to the same forms.
FORMS = (
    "derivative",
    "SiLUMul-multipliers",
    "gelu",
    "gated-capped",
    "gated-Gating",
    "gated_packed",
)


@on_both_backends("entry", ENTRY_POINTS, FORMS)
def test_gradcheck_in_every_mode(backend, entry):
    function, _, arity = ENTRY_POINTS[entry]
    inputs = leaves(arity, 2)
    checks = {"check_batched_grad": True, "fast_mode": not ON_GPU}
    assert torch.autograd.gradcheck(
        function, inputs, check_forward_ad=True, check_batched_forward_grad=True, **checks
    )
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **checks)


@pytest.mark.parametrize("entry", ["silu", "GELUMul", "gated-Gating", "gated_packed", "glu"])
def test_five_deep_inside_a_network(backend, entry):
    """Here every incoming gradient depends on x too."""
    function, plain, arity = ENTRY_POINTS[entry]
    weights, (x,) = randn(arity, 3, 4, dtype=torch.float64), leaves(1, 5, 3)

    def network(activation):
        return lambda x: activation(*(x @ weights)).sin()

    actual, expected = (nested(network(f), x, 5) for f in (function, plain))
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


def test_seven_deep_has_too_many_terms_for_a_kernel(backend):
    (x,) = leaves(1, 3)
    actual, expected = (nested(lambda x, f=f: f(x).sin(), x, 7) for f in (fa.silu, F.silu))
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    "arrange",
    [lambda x: (x, x), lambda x: (x, x.sin()), lambda x: (x[0], x), lambda x: (x, x[:, :1])]
    + [lambda x: (x, torch.ones_like(x)), lambda x: (torch.ones_like(x), x)],
    ids=["same", "derived", "broadcast gate", "broadcast up", "frozen up", "frozen gate"],
)
def test_second_derivatives_of_related_inputs(backend, arrange):
    assert torch.autograd.gradgradcheck(lambda x: fa.silu_mul(*arrange(x)), leaves(1, 2, 2))


@pytest.mark.parametrize("shape", [(), (0, 4), (3, 0)], ids=str)
def test_scalars_and_empty_tensors(backend, shape):
    (x,) = leaves(1, *shape)
    actual = nested(lambda x: fa.silu_mul(x, x.cos()), x, 3)
    torch.testing.assert_close(actual, nested(lambda x: F.silu(x) * x.cos(), x, 3))
    assert fa.derivative(x, "gelu", 4).shape == shape


def test_mixed_dtypes_keep_their_own_gradients(backend):
    gate, up = randn(4, 8).half().requires_grad_(), randn(8).requires_grad_()

    def second(function, gate, up):
        first = grad(function(gate, up).sum(), (gate, up), create_graph=True)
        return grad(first[0].sum() + first[1].sum(), (gate, up))

    actual = second(fa.silu_mul, gate, up)
    assert [x.dtype for x in actual] == [gate.dtype, up.dtype]
    true = second(lambda a, b: PLAIN["silu"](a) * b, gate.double(), up.double())
    torch.testing.assert_close([x.double() for x in actual], list(true), rtol=2e-3, atol=1e-6)


@triton_only
def test_an_elements_bits_do_not_depend_on_its_layout(backend):
    x = randn(40, 64)
    expected = fa.derivative(x, "gelu_tanh", 4)
    assert_identical(fa.derivative(x.T, "gelu_tanh", 4), expected.T)
    assert_identical(fa.derivative(x[3:, 1::3], "gelu_tanh", 4), expected[3:, 1::3])


def test_create_graph_does_not_change_the_first_derivative(backend):
    x = (10 * randn(500)).requires_grad_()
    assert_identical(*[grad(fa.gelu_mul(x, x).sum(), x, create_graph=c) for c in (False, True)])


def test_a_vectorized_jacobian_is_differentiable(backend):
    def through_jacobian(activation):
        jacobian = torch.autograd.functional.jacobian
        return lambda x: jacobian(activation, x, create_graph=True, vectorize=True)

    x = leaves(1, 3)
    torch.testing.assert_close(
        value_and_grads(through_jacobian(fa.silu), x), value_and_grads(through_jacobian(F.silu), x)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_orders_whose_terms_float32_cannot_hold(backend, dtype):
    """Far out, tanh's n-th derivative is ±2ⁿ⁺¹·exp(-2x)."""
    x = torch.tensor([0.0, 0.5, 64.0], dtype=dtype, device=DEVICE)
    expected = torch.tensor([0, math.inf, 2.0**141 * math.exp(-128)], dtype=dtype, device=DEVICE)
    torch.testing.assert_close(fa.derivative(x, "tanh", 140).abs(), expected, rtol=0.01, atol=0)


def test_the_highest_order_in_float32():
    x, term = torch.tensor([352.0], device=DEVICE), 2.0**1000 * math.exp(-704)
    assert fa.derivative(x, "tanh", 1000).item() == pytest.approx(-2 * term + 2 * term**2)
