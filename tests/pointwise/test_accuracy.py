"""Values and first derivatives, against float64."""

import itertools
import math
import re

import pytest
import torch

from oracles import PLAIN, TRUE, every_finite
from reference import (
    ENTRY_POINTS,
    MPMATH,
    assert_as_accurate_as_plain,
    assert_within,
    in_float64,
    promised_error,
    true_derivatives,
    zero_crossings,
)
from support import (
    ACTIVATIONS,
    DEVICE,
    DTYPES,
    ON_GPU,
    assert_identical,
    by_name,
    fa,
    forget_plans,
    needs_gpu,
    private,
    randn,
    tensor,
    torch_only,
    triton_only,
    value_and_grads,
)

INF, NAN = math.inf, math.nan


def sweep(dtype):
    if dtype.itemsize == 2:
        return every_finite(dtype, DEVICE)
    count = 2**20 if ON_GPU else 2**13
    spans = [torch.linspace(-r, r, count, dtype=dtype, device=DEVICE) for r in (0.5, 2, 15, 100)]
    return torch.cat([every_finite(torch.bfloat16, DEVICE)[::4].to(dtype), *spans])


@pytest.fixture
def few_programs(monkeypatch):
    """The interpreter takes about as long for a large tile as for a small one."""
    if not ON_GPU:
        monkeypatch.setattr(private("_pointwise.on_triton"), "_tile", lambda *_, **__: (2**14, 8))
    forget_plans()
    yield
    forget_plans()


@triton_only
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("gated", [False, True], ids=["unary", "gated"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_accuracy_promise(backend, few_programs, name, gated, dtype):
    if dtype == torch.bfloat16 and not ON_GPU:
        pytest.skip("the interpreter truncates to bfloat16 instead of rounding")
    x = sweep(dtype)
    up, grad = randn(2, len(x), dtype=dtype).unbind()
    inputs, grad = ([x, up], grad) if gated else ([x], torch.ones_like(x))
    true = in_float64(lambda x, up=1: TRUE[name](x) * up, inputs, grad)
    allowed = [promised_error(result, x, dtype) for result in true]
    factor = (grad.double() * (up if gated else 1)).abs()
    for crossing in zero_crossings(name):
        allowed[1] = allowed[1].maximum(((x - crossing).abs() < 0.25) * factor * 3e-7)
    for result in zip(value_and_grads(by_name(name), inputs, grad), true, allowed):
        assert result[0].dtype == dtype
        assert_within(*result, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_each_entry_point_computes_its_formula(backend, entry, dtype):
    function, plain, arity = ENTRY_POINTS[entry]
    inputs = randn(arity, 5, 300, dtype=dtype)
    grad = torch.randn_like(plain(*inputs))
    actual = [x.double() for x in value_and_grads(function, inputs, grad)]
    tolerance = 32 * torch.finfo(dtype).eps
    torch.testing.assert_close(
        actual, in_float64(plain, inputs, grad), rtol=tolerance, atol=tolerance
    )


@torch_only
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "entry", [e for e in ENTRY_POINTS if not re.search("^activate|gated_packed|capped|deriv", e)]
)
def test_the_torch_backend_has_the_bits_of_the_plain_expression(backend, entry, dtype):
    """Softplus, the quick GELU, soft caps and derivatives differ, and are tested apart."""
    function, plain, arity = ENTRY_POINTS[entry]
    inputs = 3 * randn(arity, 5, 256, dtype=dtype)
    grad = 3 * torch.randn_like(plain(*inputs))
    assert_identical(value_and_grads(function, inputs, grad), value_and_grads(plain, inputs, grad))


@torch_only
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_torch_backend_is_as_accurate_as_the_plain_expression(backend, name, dtype):
    grad, *operands = 3 * randn(3, 5000, dtype=dtype)
    plain, true = (lambda x, up=1, f=table[name]: f(x) * up for table in (PLAIN, TRUE))
    for inputs in operands[:1], operands:
        assert_as_accurate_as_plain(by_name(name), plain, true, inputs, grad)


@triton_only
@pytest.mark.parametrize("name", MPMATH)
def test_float64_and_its_reference_match_mpmath(backend, name):
    sizes = [1e-20, 1e-5, 0.049, 0.051, 0.4, 3, 6, 11, 20, 33, 65, 700, 1e50]
    points = sizes + [-size for size in sizes]
    x, expected = tensor(points, torch.float64), true_derivatives(name, tuple(points), 1)
    for function in by_name(name), TRUE[name]:
        for actual, true in zip(value_and_grads(function, [x]), expected):
            assert_within(actual, true, promised_error(true, x, torch.float64), x)


def test_which_gelu_each_entry_point_is(backend):
    gate, up = tensor([-3.0]), tensor([1.0])
    packed = torch.cat([gate, up])

    def through(name):
        calls = [fa.activate(gate, name), fa.Activation(name)(gate), fa.gated_packed(packed, name)]
        return calls + [fa.gated(gate, up, name), fa.gated(gate, up, fa.Gating(name))]

    exact = [fa.gelu(gate), fa.gelu_mul(gate, up, approximate="none"), *through("gelu")]
    tanh = [fa.gelu(gate, "tanh"), fa.te.GELU()(gate), fa.te.GEGLU()(packed)]
    tanh += [f(gate, up) for f in (fa.gelu_mul, fa.GELUMul.apply, fa.LigerGELUMulFunction.apply)]
    for name in "gelu_tanh", "gelu_pytorch_tanh", "gelu_new", "gelu_fast":
        tanh += through(name)
    for results, expected in (exact, -0.00404969), (tanh, -0.00363739):
        assert torch.cat(results).tolist() == pytest.approx([expected] * len(results), abs=2e-7)


@triton_only
def test_two_16_bit_dtypes_give_a_float32_result_of_full_accuracy(backend):
    gate = torch.linspace(-6, 6, 1001, device=DEVICE).half()
    actual = fa.gated(gate, torch.ones_like(gate, dtype=torch.bfloat16), "gelu")
    assert_identical(actual, fa.gelu(gate.float()))


def test_relu_has_slope_zero_at_zero(backend):
    for name in "relu", "squared_relu":
        assert value_and_grads(by_name(name), [tensor([0.0, -0.0])])[1].tolist() == [0, 0]


@triton_only
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_infinities_give_the_limit_and_nan_gives_nan(backend, name, dtype):
    value, slope = value_and_grads(by_name(name), [tensor([-INF, INF, NAN], dtype)])
    limits = {
        "sigmoid": (0, 1, 0, 0),
        "tanh": (-1, 1, 0, 0),
        "squared_relu": (0, INF, 0, INF),
        "situ": (0, 4, 0, 0),
        "leaky_relu": (-INF, INF, 0.01, 1),
        "sin": (NAN,) * 4,
        "cos": (NAN,) * 4,
    }
    bottom, top, *slopes = limits.get(name, (0, INF, 0, 1))
    assert_identical(value, tensor([bottom, top, NAN], dtype))
    if dtype == torch.bfloat16 and not ON_GPU:  # The interpreter truncates.
        slopes = (tensor(slopes).view(torch.int32) & -(2**16)).view(torch.float32).tolist()
    assert_identical(slope, tensor([*slopes, NAN], dtype))


@triton_only
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_no_finite_input_gives_nan(backend, name):
    top = torch.finfo(torch.float32).max
    values = [-top, -1e20, -200, -1, 0, 1e-40, 2.4, 1e20, top]
    gate, up, grad = tensor(list(itertools.product(values, repeat=3))).T
    for result in value_and_grads(by_name(name), [gate, up], grad):
        assert not result.isnan().any()


@triton_only
def test_a_square_beyond_float32_still_meets_a_small_up(backend):
    gate, up, grad = tensor([[1e30, 3e38, 3e38], [1e-30, 1e-39, 0.6], [1e-25, 1e-39, 0.7]])
    true = in_float64(lambda a, b: a * a * b, [gate, up], grad)
    for result, exact in zip(value_and_grads(by_name("squared_relu"), [gate, up], grad), true):
        assert_within(result, exact, promised_error(exact, gate, torch.float32), gate)


@triton_only
@pytest.mark.parametrize("bad", [INF, -INF, NAN])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_loss_scaling_sees_a_non_finite_up_or_gradient(backend, name, bad):
    gate = tensor([-1e4, -1, 0, 1, 1e4])
    ones, bads = torch.ones_like(gate), torch.full_like(gate, bad)
    out, gate_grad, _ = value_and_grads(by_name(name), [gate, bads], ones)
    _, *grads = value_and_grads(by_name(name), [gate, 0 * ones], bads)
    _, unary_grad = value_and_grads(by_name(name), [gate], bads)
    assert not torch.cat([out, gate_grad, *grads, unary_grad]).isfinite().any()


@triton_only
def test_the_tanh_gelu_far_out(backend):
    for x in tensor([11, -14, 1e20]), tensor([256], torch.float16):
        value, slope, _ = value_and_grads(fa.gelu_mul, [x, torch.ones_like(x)])
        assert_identical(value, x.relu())
        assert_identical(slope, (x > 0).to(x.dtype))


@triton_only
def test_tails_match_mpmath(backend):
    actual = [
        fa.silu(tensor(-20.0)),
        value_and_grads(fa.sigmoid, [tensor(20.0)])[1],
        fa.gelu_mul(tensor(-6.0), tensor(1.0)),
    ]
    expected = [-4.122307e-8, 2.061154e-9, -8.439647e-11]
    assert [x.item() for x in actual] == pytest.approx(expected, rel=1e-5, abs=0)


@needs_gpu
def test_bfloat16_is_rounded_once():
    out = fa.silu_mul(tensor([1.5], torch.bfloat16), tensor([3], torch.bfloat16))
    assert out.item() == 3.671875  # Two roundings give 3.6875.


@triton_only
def test_multipliers_act_before_rounding(backend):
    """Neither the scaled gate nor the unscaled product would fit in float16."""
    a, b = tensor([60000], torch.float16), tensor([4], torch.float16)
    assert fa.SiLUMul.apply(a, b, 2, 1 / 16).item() == 30000


@triton_only
def test_a_broadcast_gradient_is_summed_before_rounding(backend):
    """Each of the two terms overflows float16, and they cancel."""
    gate, up = tensor([20], torch.float16), tensor([60000, -59968], torch.float16)
    _, gate_grad, _ = value_and_grads(fa.silu_mul, [gate, up], tensor([2, 2], torch.float16))
    assert gate_grad.item() == 64
