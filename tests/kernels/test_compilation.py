"""Compiling and launching for real GPU targets, with no GPU. The tensors are never read."""

import itertools
import re
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from reference import CAPPED, EVERY_OPTION
from support import (
    ACTIVATIONS,
    DTYPES,
    by_name,
    exhaustive,
    fa,
    in_fresh_process,
    private,
    value_and_grads,
)

triton = pytest.importorskip("triton")

from stand_in_gpu import CudaLauncher, StandInGPU  # noqa: E402

compiling = in_fresh_process(TRITON_INTERPRET=None, FUSED_ACTIVATIONS_BACKEND="triton")
kernel = private("_kernels.tiling").fused_activation


def scaled(a, b):
    return fa.SiLUMul.apply(a, b, 0.5, 2.0)


def interleaved(x):
    return fa.gated_packed(x, EVERY_OPTION, layout="interleaved")


def row_scaled(x, scales):
    return fa.gated_packed(x, CAPPED, layout="interleaved", block=32, row_scale=scales)


def assembly(kind, kernel=kernel):
    return [compiled.asm[kind] for compiled in kernel.device_caches[0][0].values()]


needs_rocm_linker = pytest.mark.skipif(
    triton.__version__.startswith("3.4.") and torch.version.hip is None,
    reason="Triton 3.4 links AMD kernels with ROCm's own linker",
)


AMD = pytest.param("gfx942", marks=[needs_rocm_linker, pytest.mark.exhaustive])
every_target = pytest.mark.parametrize(
    "target", [exhaustive("sm_80"), "sm_90", exhaustive("sm_100"), AMD]
)


@every_target
@pytest.mark.parametrize("dtype", ["bfloat16", exhaustive("float64")])
@compiling
def test_every_formula_compiles(target, dtype):
    gpu, x = StandInGPU(target), torch.empty(4, 64, dtype=getattr(torch, dtype))
    for name in ACTIVATIONS:
        value_and_grads(by_name(name), [x, x])
    assert len(gpu.binaries) == 2 * len(ACTIVATIONS)
    assert all(binary.startswith(b"\x7fELF") for binary in gpu.binaries)


@every_target
@compiling
def test_the_options_and_layouts_compile(target):
    gpu, x = StandInGPU(target), torch.empty(4, 64, dtype=torch.float64)
    for dtype in DTYPES:
        value_and_grads(interleaved, [x.to(dtype)])
    value_and_grads(fa.silu, [x.half()])
    huge = torch.empty(2**16, 2**16, dtype=torch.bfloat16, device="meta")
    value_and_grads(scaled, huge.chunk(2, -1))
    value_and_grads(fa.silu_mul, [x.bfloat16(), x[0, 0]])
    value_and_grads(row_scaled, [x.bfloat16(), x[:, 0].float()])
    assert len(gpu.binaries) == 2 * (len(DTYPES) + 4)
    assert all(binary.startswith(b"\x7fELF") for binary in gpu.binaries)


def derivatives_of(function, x, depth):
    """Each incoming gradient needs a gradient too, so that each level has more operands."""
    y = function(x.requires_grad_())
    for _ in range(depth):
        (y,) = torch.autograd.grad(y, x, torch.empty_like(y).requires_grad_(), create_graph=True)


def laplacian_step(name, x):
    model = nn.Sequential(nn.Linear(3, 64), fa.Activation(name)).to(x.dtype)
    fa.laplacian(model, x, [0, 1])[2].sum().backward()


@every_target
@compiling
def test_the_derivative_kernels_compile(target):
    gpu = StandInGPU(target)
    for name, dtype in zip(ACTIVATIONS, itertools.cycle(DTYPES[::-1])):
        fa.derivative(torch.empty(64, dtype=dtype), name, 8)
    derivatives_of(interleaved, torch.empty(4, 64, dtype=torch.bfloat16), 3)
    torch.func.jvp(fa.silu_mul, *[(torch.empty(64), torch.empty(64))] * 2)
    up = torch.empty(64).requires_grad_()  # Its second derivative is a sum of no terms.
    derivatives_of(partial(fa.gated, torch.empty(64)), up, 2)
    value_and_grads(fa.gated_linear, torch.empty(3, 64, 64, dtype=torch.bfloat16))
    laplacian_step("gelu", torch.empty(5, 3, dtype=torch.float64))
    assert len(gpu.binaries) == len(ACTIVATIONS) + 4 + 2 + 2 + 2 + 2
    assert all(binary.startswith(b"\x7fELF") for binary in gpu.binaries)


@every_target
@compiling
def test_the_kernel_for_jets_compiles(target):
    """Each target takes other derivatives, through every kind of leaf. Nine coordinates loop."""
    count = 9 if target in ("sm_80", "sm_90", "sm_100") else 2
    gpu, x = StandInGPU(target), torch.empty(5, count, dtype=torch.bfloat16)
    first, second = nn.Linear(count, 64).bfloat16(), nn.Linear(64, 64).bfloat16()

    def model(x):
        z = first(x)
        h = fa.activate(second(z.sin()), "squared_relu") * z.cos() * torch.empty(5, 64) + 0.5
        return h @ torch.empty(64, 1, requires_grad=True)  # The kernel does this product too.

    shape = {"sm_80": (9,), "sm_100": (9, 9)}.get(target, (5,))
    weights = torch.empty(shape, requires_grad=True)
    if count == 2:
        fa.partials(model, x, [{(0,): weights, (1, 1, 1): 2}])[0].sum().backward()
    else:
        function = fa.hessian if target == "sm_90" else partial(fa.laplacian, weights=weights)
        function(model, x)[2].sum().backward()
    assert len(gpu.binaries) == 4
    assert all(binary.startswith(b"\x7fELF") for binary in gpu.binaries)
    for ptx in assembly("ptx", private("_kernels.jets").jet_expression) if "sm" in target else []:
        assert "sin.approx" not in ptx  # That has an absolute error, which grows with the angle.


@every_target
@compiling
def test_the_fp8_kernel_compiles_to_vector_accesses_once_for_all_token_counts(target):
    gpu = StandInGPU(target)
    for tokens in range(2, 40):
        gate, up = torch.empty(tokens, 2 * 6144, dtype=torch.bfloat16).chunk(2, -1)
        for scaling in {}, {"group_size": 128}, {"scale": 1 / tokens}, {"scale": torch.ones(())}:
            fa.gated_fp8(gate, up, **scaling)
    assert len(gpu.binaries) == 4
    fp8 = private("_kernels.quantize").quantize
    for ptx in assembly("ptx", fp8) if "sm" in target else []:
        assert "ld.global.v4" in ptx and not re.search(r"(ld|st)\.global\.b(8|16)", ptx)
        assert ("e4m3" in re.findall(r"cvt\.rn\.satfinite\.(e4m3)", ptx)) == (target != "sm_80")
    huge = torch.empty(2**16, 2**16 + 1, dtype=torch.float64, device="meta")
    fa.gated_fp8(huge, huge, EVERY_OPTION)
    value_and_grads(fa.te.SwiGLU(cache_quantized_input=True), [gate])
    assert len(gpu.binaries) == 5 + 4


@every_target
@compiling
def test_the_block_formats_compile_to_vector_loads_once_for_all_token_counts(target):
    gpu, formats = StandInGPU(target), ["mxfp8", "mxfp4", "nvfp4", "fp8_ue8m0", "fp8_fnuz"]
    for tokens in range(2, 20):
        gate, up = torch.empty(tokens, 2 * 1024, dtype=torch.bfloat16).chunk(2, -1)
        for name in formats:
            scale = {"tensor_scale": 1 / tokens} if name == "nvfp4" else {}
            fa.gated_quantized(gate, up, name, swizzle=name.endswith("fp4"), **scale)
    assert len(gpu.binaries) == len(formats)
    for ptx in assembly("ptx", private("_kernels.quantize").quantize) if "sm" in target else []:
        assert set(re.findall(r"\bld\.global\.(\w+)", ptx)) == {"v4"}


def dequantize(dtype, shape=(64, 4096)):
    four_bits, codes = private("_quantized.four_bits"), torch.empty(2**17, dtype=torch.uint8)
    tensors = codes, torch.empty(16), codes, torch.empty(256), torch.empty(16), torch.empty(())
    four_bits.DEQUANTIZE_4BIT.call(four_bits.FourBits(shape, dtype, 64, 256), tensors)


@every_target
@compiling
def test_the_4_bit_kernel_stores_vectors_and_fuses_no_multiplication_with_an_addition(target):
    gpu = StandInGPU(target)
    for shape in (64, 4096), (72, 80):
        dequantize(torch.bfloat16, shape)
    assert len(gpu.binaries) == 2
    kernel = private("_kernels.four_bits").dequantize_4bit
    for ptx in assembly("ptx", kernel) if "sm" in target else []:
        assert set(re.findall(r"\bst\.global\.(\w+)", ptx)) == {"v4"}
        assert set(re.findall(r"\b(?:mul|add|fma)\S*\.f32", ptx)) == {"mul.rn.f32", "add.rn.f32"}


@pytest.mark.parametrize("activations", [["silu", "gelu_tanh"], exhaustive(ACTIVATIONS)])
@compiling
def test_a_t4_gets_the_pointwise_and_4_bit_kernels_and_the_vendors_gemms(activations):
    gpu = StandInGPU("sm_75", shared_memory=2**16)
    for dtype, names in (torch.float16, activations), (torch.float32, ["silu"]):
        x, before = torch.empty(8, 8, dtype=dtype), len(gpu.binaries)
        for name in names:
            value_and_grads(by_name(name), [x, x])
        dequantize(dtype)
        assert len(gpu.binaries) == before + 2 * len(names) + 1
    x = x.half()
    fa.gated_mlp(x, x + 0, x + 0, x + 0)  # On other GPUs so few tokens get a GEMM of ours.
    assert not private("_kernels.few_tokens").project_few_tokens.device_caches[0][0]
    with pytest.raises(RuntimeError, match=r"compute capability 7\.5 has no bfloat16"):
        fa.silu(x.bfloat16())


@compiling
def test_a_new_parameter_compiles_nothing():
    gpu, x = StandInGPU(), torch.empty(4, 64)
    for beta in 1, 2, 0.3:
        value_and_grads(partial(fa.activate, activation="softplus", beta=beta), [x])
        fa.gated(
            x, x, fa.Gating("situ", beta=4 * beta, up_softcap=beta, activation_clamp=(0, beta))
        )
        fa.laplacian(nn.Softplus(beta), x[:, :3])
    assert len(gpu.binaries) == 4


@compiling
def test_on_sm_89_a_value_is_rounded_to_fp8_only_once():
    StandInGPU("sm_89")
    fa.gated_fp8(*torch.empty(2, 4, 256))
    (ptx,) = assembly("ptx", private("_kernels.quantize").quantize)
    conversions = set(re.findall(r"cvt\S*(?:e4m3|f16)\S*", ptx))
    has_direct_one = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9)
    assert conversions == ({"cvt.rn.satfinite.e4m3x2.f32"} if has_direct_one else set())


@compiling
def test_derivatives_use_vector_accesses_and_point_counts_cause_no_recompilation():
    gpu = StandInGPU()
    for points in range(2, 50):
        derivatives_of(fa.silu, torch.empty(points, 64), 3)
        laplacian_step("tanh", torch.empty(points, 3))
    assert len(gpu.binaries) == 4 + 2
    assert [ptx.count("ld.global.v4") for ptx in assembly("ptx")] == [1, 2, 3, 4]
    for ptx in assembly("ptx", private("_kernels.jets").jet_expression):
        assert set(re.findall(r"\bld\.global\.(\w+)", ptx)) == {"v4"} and "st.global.v4" in ptx


@compiling
def test_whole_tiles_use_vector_accesses_and_unused_work_is_dropped():
    StandInGPU()
    odd, packed = torch.empty(7, 1001), torch.empty(7, 2048)
    fa.silu_mul(*packed.chunk(2, -1))
    value_and_grads(fa.silu_mul, [odd, odd])
    value_and_grads(lambda up: fa.silu_mul(odd, up), [odd])
    value_and_grads(fa.gated_packed, [packed])
    value_and_grads(lambda x: fa.gated_packed(x, layout="interleaved"), [packed])
    counts = [(ptx.count("ld.global.v4"), ptx.count("st.global.v4")) for ptx in assembly("ptx")]
    assert counts == [(2, 1), (2, 1), (3, 2), (2, 1)] + [(3, 2), (2, 1), (3, 2)]


@compiling
def test_an_unused_option_costs_nothing():
    StandInGPU()
    x = torch.empty(4096)
    options = [{}, {"up_offset": 1}, {"scale": 2}, {"gate_scale": 2}, {"up_clamp": (None, 1)}]
    for given in options:
        fa.gated(x, x, fa.Gating("relu", **given))
    arithmetic = r"\b(add|sub|mul|setp|min|max)\S*\.f32"
    plain, *others = (len(re.findall(arithmetic, ptx)) for ptx in assembly("ptx"))
    assert plain == 2 * 8  # A comparison and a product for 4 elements, in a whole and a last tile.
    assert others == [3 * 8] * 4


@compiling
def test_token_counts_and_multipliers_cause_no_recompilation():
    gpu = StandInGPU()
    for tokens in range(1, 201):
        for width in 1024, 1001:
            x = torch.empty(tokens, width)
            value_and_grads(lambda a, b, m=1 + 1 / tokens: fa.SiLUMul.apply(a, b, m, m), [x, x])
    assert len(gpu.binaries) == 2
    assert not any(re.search(r"(mul|add|fma)\S*\.f64", ptx) for ptx in assembly("ptx"))
    for tokens in range(1, 201):
        value_and_grads(scaled, torch.empty(tokens, 2048).chunk(2, -1))
    assert len(gpu.binaries) == 4
    for tokens in range(1, 201):
        value_and_grads(interleaved, [torch.empty(tokens, 2048)])
    assert len(gpu.binaries) == 6


def ordinary_launches(x, calls):
    with mock.patch.object(kernel, "run", wraps=kernel.run) as run:
        for _ in range(calls):
            fa.silu_mul(x, x)
    return run.call_count


def split(call):
    """A call of Triton's C launcher as (what comes first, the kernel's arguments)."""
    if isinstance(call[-1], tuple):
        return call[:-1], call[-1]
    return call[: -len(kernel.arg_names)], call[-len(kernel.arg_names) :]


@compiling
def test_a_direct_launch_is_what_triton_would_have_launched():
    gpu = StandInGPU()
    with (
        mock.patch.object(triton.knobs.runtime, "launch_enter_hook", None),
        mock.patch.object(triton.knobs.runtime, "launch_exit_hook", None),
    ):
        assert ordinary_launches(torch.empty(3000), 2) == 1
    gpu.stream = 7
    gate, up = torch.empty(3000), torch.empty(3000)
    out = fa.silu_mul(gate, up)
    (ordinary, ordinary_arguments), _, (direct, arguments) = map(split, gpu.launches)
    assert (ordinary[:4], direct[:4]) == ((3, 1, 1, 0), (3, 1, 1, 7))
    assert direct[4:] == ordinary[4:]
    assert arguments[:2] == ((gate.data_ptr(), up.data_ptr()), (out.data_ptr(),))
    assert arguments[2:] == ordinary_arguments[2:]

    for _ in "ordinary", "direct":
        _, grad = value_and_grads(
            lambda x: fa.gated_packed(x, layout="gate_last"), [gate], up[:1500]
        )
        sources, targets = split(gpu.launches[-1])[1][:2]
        pointers = [x if isinstance(x, int) else x.data_ptr() for x in sources + targets]
        expected = gate[1500:], gate, up, grad[1500:], grad
        assert pointers == [x.data_ptr() for x in expected]


@compiling
def test_the_product_is_stored_over_its_gradient_only_after_a_barrier():
    gpu = StandInGPU()
    for _ in "ordinary", "direct":
        value_and_grads(fa.gated_linear, torch.empty(3, 64, 64))
        sources, targets = split(gpu.launches[-1])[1][:2]
        pointers = [x if isinstance(x, int) else x.data_ptr() for x in sources + targets]
        assert pointers[2] == pointers[5] and len(set(pointers)) == 5
    accesses = re.findall(r"\b(ld|st|bar)\.(?:global|sync)", assembly("ptx")[-1])
    assert [kind for kind, _ in itertools.groupby(accesses)] == ["ld", "bar", "st"] * 2


@compiling
def test_anything_unusual_takes_the_ordinary_launch():
    gpu = StandInGPU()
    x = torch.empty(65)
    assert ordinary_launches(x[:-1], 3) == 1
    assert ordinary_launches(x[1:], 3) == 1  # Another alignment is another binary.
    assert len(gpu.binaries) == 2

    with mock.patch.object(triton.knobs.runtime, "launch_enter_hook", print):
        assert ordinary_launches(x[1:], 3) == 3
    with mock.patch.object(triton, "__version__", "3.10.0"):
        assert ordinary_launches(x[:5], 3) == 3
    gpu.device = 1
    assert ordinary_launches(x[1:], 1) == 1  # Its binary is for a device that is not current.
    with mock.patch.object(CudaLauncher, "__call__", lambda self, *call: self.launch(0, *call)):
        assert ordinary_launches(x[:6], 3) == 3  # A convention that we do not recognise.


@needs_rocm_linker
@compiling
def test_amd_always_takes_the_ordinary_launch():
    StandInGPU("gfx942")
    assert ordinary_launches(torch.empty(64), 3) == 3


@compiling
def test_plans_are_capped_without_recompiling():
    gpu, plans = StandInGPU(), private("_pointwise.autograd").ACTIVATE.plans
    plans.limit = 10
    for size in range(1, 50):
        fa.silu(torch.empty(size))
        assert 0 < len(plans.entries) <= 10
    assert len(gpu.binaries) == 1


@compiling
def test_indices_are_64_bits_wide_only_when_they_must_be():
    gpu = StandInGPU()
    base = torch.empty(2**32, device="meta")
    for x in base[: 2**30], base[: 2**31 - 1], base[: 2**31], base[:: 2**30]:
        fa.silu(x)
    for rows in 2**19, 2**21:  # Few offsets, but the lanes are numbered too.
        interleaved(base[:1024].expand(rows, 1024))
    wide = kernel.arg_names.index("INT64")
    assert [split(call)[1][wide] for call in gpu.launches] == [False, True, True, True, False, True]
