"""`Activation`, Transformer Engine's modules, and their FP8 cache."""

import copy
import math
from unittest import mock

import pytest
import torch

from oracles import TRUE, halves, soft_cap
from reference import first_half, in_float64, relative_error
from support import (
    ACTIVATIONS,
    DEVICE,
    DTYPES,
    HAS_TRITON,
    ON_GPU,
    assert_identical,
    fa,
    private,
    public_names,
    randn,
    tensor,
    value_and_grads,
)

FORMULAS = {
    "GELU": TRUE["gelu_tanh"],
    "SiLU": TRUE["silu"],
    "ReLU": TRUE["relu"],
    "QGELU": TRUE["quick_gelu"],
    "SReLU": TRUE["squared_relu"],
    "GLU": first_half(TRUE["sigmoid"]),
    "GEGLU": first_half(TRUE["gelu_tanh"]),
    "SwiGLU": first_half(TRUE["silu"]),
    "ReGLU": first_half(TRUE["relu"]),
    "QGEGLU": first_half(TRUE["quick_gelu"]),
    "SReGLU": first_half(TRUE["squared_relu"]),
    "ClampedSwiGLU": first_half(lambda a: TRUE["silu"](a.clamp(-30, 30))),
    "SiTUGLU": lambda x: TRUE["situ"](x.chunk(2, -1)[0]) * soft_cap(x.chunk(2, -1)[1], 25),
}
every_module = pytest.mark.parametrize("name", FORMULAS)


def cached(name="SwiGLU"):
    return getattr(fa.te, name)(cache_quantized_input=True)


def test_the_names():
    assert public_names(fa.te) == set(fa.te.__all__) == {*FORMULAS, "ScaledSwiGLU"}


@every_module
def test_each_computes_its_formula(backend, name):
    x = randn(3, 4, 50, dtype=torch.float64) * tensor([1, 5, 40]).view(3, 1, 1)
    grad = torch.randn_like(FORMULAS[name](x))
    actual = value_and_grads(getattr(fa.te, name)(), [x], grad)
    torch.testing.assert_close(actual, in_float64(FORMULAS[name], [x], grad))


@pytest.mark.parametrize("name", [name for name in FORMULAS if name.endswith("GLU")])
def test_the_gated_ones_take_interleaved_runs(backend, name):
    x, grad = randn(3, 24, dtype=torch.float64), randn(3, 12, dtype=torch.float64)

    def formula(x):
        return FORMULAS[name](torch.cat(halves(x, "interleaved", block=4), -1))

    actual = value_and_grads(getattr(fa.te, name)(glu_interleave_size=4), [x], grad)
    torch.testing.assert_close(actual, value_and_grads(formula, [x], grad))


def test_situ_glus_caps(backend):
    module, x = fa.te.SiTUGLU(2, 3), tensor([100, -100])
    assert module(x).item() == pytest.approx(-6)
    module.beta2 = 5.0
    assert module(x).item() == pytest.approx(-10)
    assert repr(module) == "SiTUGLU(beta1=2.0, beta2=5.0)"


@pytest.mark.parametrize("size", [None, 32])
@pytest.mark.parametrize("cache", [False, True])
def test_scaled_swiglu(backend, size, cache):
    module = fa.te.ScaledSwiGLU(size, cache_quantized_input=cache)
    inputs, grad = [randn(2, 3, 256), randn(2, 3)], randn(2, 3, 128)

    def formula(x, scales):
        gate, up = halves(x, "interleaved" if size else "gate_first", block=size)
        return TRUE["silu"](gate) * up * scales.unsqueeze(-1)

    out, *grads = value_and_grads(module, inputs, grad)
    true, *true_grads = in_float64(formula, inputs, grad)
    assert relative_error(out, true) < 1e-6
    assert max(map(relative_error, grads, true_grads)) < (2**-4 if cache else 1e-6)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert module(*inputs).dtype == torch.bfloat16


def test_the_clamp_value(backend):
    module, x = fa.te.ClampedSwiGLU(2), tensor([5, -5, 100, 100])
    torch.testing.assert_close(module(x), 100 * TRUE["silu"](tensor([2, -2])))
    module.clamp_value = 3
    torch.testing.assert_close(module(x), 100 * TRUE["silu"](tensor([3, -3])))


def test_modules_are_stateless_printable_and_can_be_copied():
    model = torch.nn.Sequential(fa.Activation("relu2"), cached(), fa.te.ClampedSwiGLU())
    assert [repr(module) for module in model] == [
        "Activation('squared_relu')",
        "SwiGLU(cache_quantized_input=True)",
        "ClampedSwiGLU(clamp_value=30.0)",
    ]
    assert not model.state_dict()
    x = randn(3, 8)
    assert_identical(copy.deepcopy(model)(x), model(x))
    assert model(x.to("meta")).shape == (3, 2)


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["SReLU", "SwiGLU"])
def test_autocast(backend, name, dtype, cache):
    module, x = getattr(fa.te, name)(cache_quantized_input=cache), randn(4, 16)
    out, grad = value_and_grads(torch.autocast(DEVICE, dtype)(module), [x])
    expected_out, expected_grad = value_and_grads(module, [x.to(dtype)])
    assert_identical([out, grad], [expected_out, expected_grad.float()])


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_autocast_leaves_everything_else_alone(backend, name):
    for x in randn(8), randn(8, dtype=torch.float16):
        with torch.autocast(DEVICE, torch.float16):
            actual = value_and_grads(fa.Activation(name), [x])
        assert_identical(actual, value_and_grads(fa.Activation(name), [x]))


@every_module
def test_the_cache_keeps_the_output_and_bounds_the_gradient_error(backend, name):
    x = randn(16, 512)
    grad = torch.randn_like(FORMULAS[name](x))
    out, gradient = value_and_grads(cached(name), [x], grad)
    exact_out, exact_gradient = value_and_grads(getattr(fa.te, name)(), [x], grad)
    assert_identical(out, exact_out)
    assert relative_error(gradient, exact_gradient) < 2**-4  # E4M3's worst rounding error.


@pytest.mark.parametrize("shape", [(64, 1024), (64, 128), (500, 2), (4, 3, 14)], ids=str)
def test_the_cache_halves_the_saved_bytes(backend, shape):
    x = randn(*shape, dtype=torch.bfloat16).requires_grad_()
    out = cached()(x)
    values, _ = saved = out.grad_fn.saved_tensors
    assert values.dtype == torch.float8_e4m3fn
    assert 0.5 < sum(t.untyped_storage().nbytes() for t in saved) / x.nbytes < 0.51


@pytest.fixture(params=["triton", "torch", "emulated"])
def round_trip(request):
    """Through the cache, on a backend or as on a device without float8."""
    if request.param == "triton" and not HAS_TRITON:
        pytest.skip("Triton is not installed")
    cache, native = private("_quantized.fp8_cache"), request.param != "emulated"

    @torch.no_grad()
    def through_the_cache(x):
        plan = private("_pointwise.autograd").ACTIVATE.plan(fa.te.SiLU._spec, (x,))
        plan = private("_runtime.step").Steps(plan, False)
        return cache.restore(plan, cache.compress(plan, (x,)))[0]

    with (
        fa.use_backend(request.param if native else "torch"),
        mock.patch.object(private("_quantized.on_torch"), "has_float8", return_value=native),
    ):
        yield through_the_cache


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_row_is_restored_whatever_its_size(round_trip, dtype, request):
    if "triton-torch.bfloat16" in request.node.name and not ON_GPU:
        pytest.skip("the interpreter does not round to bfloat16")
    info = torch.finfo(dtype)
    peaks = [0, info.tiny / 8, info.tiny, 1e-3, 1, 448, 449, info.max / 1.03, info.max]
    peaks = torch.cat([tensor(peaks, dtype), 1 + torch.rand(200, device=DEVICE).to(dtype)])[:, None]
    x = peaks * torch.linspace(-1, 1, 257, device=DEVICE).to(dtype)
    restored = round_trip(x)
    assert restored.dtype == dtype
    # Half a step of three mantissa bits, or of the subnormals; and the dtype's own roundings.
    allowed = (2**-4 + 2 * info.eps) * x.double().abs()
    allowed += 2**-9 * (peaks.double() / 448).clamp(min=info.tiny)
    assert ((restored.double() - x.double()).abs() <= allowed).all()


def test_the_emulation_is_e4m3():
    emulation = private("_quantized.on_torch")
    bits = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)
    numbers = bits.view(torch.float8_e4m3fn)
    assert_identical(emulation._encode(numbers.float(), emulation.E4M3), bits)
    assert_identical(emulation._decode(bits), numbers.half())


def test_zeros_and_outliers_do_not_disturb_other_rows(backend):
    x = randn(4, 256)
    x[0], x[1, 5] = 0, 3e38
    gradient = value_and_grads(cached("SiLU"), [x])[1]
    assert (gradient[0] == 0.5).all()
    assert gradient[1, 5] == 1
    assert gradient.isfinite().all()
    assert_identical(gradient[2:], value_and_grads(cached("SiLU"), [x[2:]])[1])


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_loss_scaling_sees_a_non_finite_input(backend, round_trip, bad):
    x = randn(2, 256)
    x[0, 200] = bad
    assert not round_trip(x)[0, 200].isfinite()
    gradient = value_and_grads(cached(), [x])[1]
    assert not gradient[0, 200 - 128].isfinite()
    assert gradient[1].isfinite().all()


@pytest.mark.parametrize("shape", [(), (0, 256), (4, 0)], ids=str)
def test_the_cache_takes_any_shape(backend, shape):
    x = torch.ones(shape, device=DEVICE)
    actual, exact = (value_and_grads(module, [x]) for module in (cached("SiLU"), fa.silu))
    torch.testing.assert_close(actual, exact, rtol=0.01, atol=0)


@pytest.mark.parametrize("pin", [False, True] if ON_GPU else [False])
@pytest.mark.parametrize("cache", [False, True])
def test_save_on_cpu(backend, cache, pin):
    module, x = fa.te.GEGLU(cache_quantized_input=cache), randn(256, 6, dtype=torch.float16).T
    expected = value_and_grads(module, [x])
    with torch.autograd.graph.save_on_cpu(pin_memory=pin):
        torch.testing.assert_close(value_and_grads(module, [x]), expected)


def test_the_cache_serves_a_second_backward_but_no_second_derivative(backend):
    x = randn(2, 8).requires_grad_()
    total = cached()(x).sum()
    assert_identical(*(torch.autograd.grad(total, x, retain_graph=True) for _ in range(2)))
    with pytest.raises(RuntimeError, match="create_graph=True .* cache_quantized_input=True"):
        torch.autograd.grad(total, x, create_graph=True)


def test_nothing_is_quantized_without_a_gradient(backend):
    with (
        mock.patch.object(private("_quantized.fp8_cache"), "compress") as quantize,
        torch.no_grad(),
    ):
        cached()(randn(2, 8).requires_grad_())
    quantize.assert_not_called()
