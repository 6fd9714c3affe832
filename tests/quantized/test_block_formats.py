"""`gated_quantized`, byte for byte against torchao. `make sanitize` runs this file."""

import math
from unittest import mock

import pytest
import torch

from oracles import GPT_OSS
from support import (
    DEVICE,
    DTYPES,
    ON_GPU,
    TensorsMade,
    allocations,
    assert_identical,
    compiled,
    exhaustive,
    fa,
    forget_plans,
    private,
    randn,
    tensor,
    triton_only,
)

pytest.importorskip("torchao")

from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
from torchao.prototype.mx_formats.utils import to_blocked

E4M3, E8M0, FNUZ = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float8_e4m3fnuz
BLOCKS = {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16}
FORMATS = [*BLOCKS, "fp8_ue8m0", "fp8_fnuz"]
every_block_format = pytest.mark.parametrize("format", BLOCKS)
every_format = pytest.mark.parametrize("format", FORMATS)


def of_values(x, format, **options):
    """The product is exactly x."""
    return fa.gated_quantized(torch.ones_like(x), x, format, "relu", **options)


def as_bytes(results):
    return [x.contiguous().view(torch.uint8).cpu() for x in results]


def torchaos(x, format, tensor_scale=None, swizzle=False):
    """On the CPU, where a division by a number is exact."""
    rows = x.float().cpu().reshape(-1, x.shape[-1]).contiguous()
    if format == "nvfp4":
        scale = None if tensor_scale is None else torch.tensor(float(tensor_scale))
        scales, q = nvfp4_quantize(rows, 16, scale)
    else:
        element = E4M3 if format == "mxfp8" else torch.float4_e2m1fn_x2
        scales, q = to_mx(rows, element, 32, ScaleCalculationMode.RCEIL)
    q, scales = as_bytes([q, scales.view(len(rows), -1)])
    scales = to_blocked(scales).flatten() if swizzle else scales.view(*x.shape[:-1], -1)
    return [q.view(*x.shape[:-1], -1), scales]


def varied(*shape, dtype=torch.bfloat16):
    """16-bit values, which often tie, in blocks of many sizes. One block is zero."""
    sizes = torch.randint(-12, 12, (math.prod(shape) // 16, 1), device=DEVICE).float().exp2()
    x = (randn(len(sizes), 16) * sizes).to(dtype)
    x[:2] = 0
    return x.view(shape)


@every_block_format
@pytest.mark.parametrize("swizzle", [False, True], ids=["plain", "swizzled"])
@pytest.mark.parametrize(
    "shape", [(1, 64), (5, 96), (128, 128), (131, 128), (2, 65, 160), (256,)], ids=str
)
def test_the_bytes_are_torchaos(backend, format, shape, swizzle):
    x = varied(*shape)
    q, scales = of_values(x, format, swizzle=swizzle)
    assert q.dtype == (E4M3 if format == "mxfp8" else torch.uint8)
    assert scales.dtype == (E4M3 if format == "nvfp4" else E8M0)
    assert q.is_contiguous() and scales.is_contiguous()
    assert_identical(as_bytes([q, scales]), torchaos(x, format, swizzle=swizzle))


@triton_only
@every_block_format
def test_the_padding_is_written(backend, format):
    launch = private("_runtime.launch")

    def allocate(shape, strides, dtype):
        return torch.full(shape, 0x55, dtype=torch.uint8, device=DEVICE).view(dtype)

    for shape in (3, 96), (130, 2048), (128, 32):
        forget_plans()
        with mock.patch.object(launch, "allocator", lambda device: allocate):
            actual = of_values(x := varied(*shape), format, swizzle=True)
        assert_identical(as_bytes(actual), torchaos(x, format, swizzle=True))
    forget_plans()


@pytest.mark.parametrize("scale", [0.01, 3, tensor(0.37), tensor([2.0**-8])], ids=str)
def test_the_tensor_scale(backend, scale):
    x = varied(9, 64)
    actual = of_values(x, "nvfp4", tensor_scale=scale)
    assert_identical(as_bytes(actual), torchaos(x, "nvfp4", scale))


@every_block_format
def test_infinities_and_nan(backend, format):
    x = randn(4, 64)
    x[0, 3], x[1, 40], x[2, 5] = torch.inf, -torch.inf, torch.nan
    (q, scales), (expected_q, expected_scales) = as_bytes(of_values(x, format)), torchaos(x, format)
    in_nan_block = slice(0, BLOCKS[format] // (1 + format.endswith("fp4")))
    if format == "mxfp8":
        assert q.view(E4M3).float()[2, in_nan_block].isnan().all()
    q[2, in_nan_block] = expected_q[2, in_nan_block]  # Their signs depend on the processor.
    assert_identical([q, scales], [expected_q, expected_scales])
    assert scales.view(E4M3 if format == "nvfp4" else E8M0).float()[2, 0].isnan()


@pytest.mark.parametrize("format, largest", [("mxfp8", 448), ("mxfp4", 6), ("fp8_ue8m0", 448)])
def test_a_scale_rounds_up_even_from_just_above_a_power_of_two(backend, format, largest):
    """torchao takes ceil(log2(x)), which is one too low there."""
    powers = tensor([2.0**n for n in (-100, -20, 0, 30, 100)])
    exact = largest * powers
    peaks = torch.cat([exact.nextafter(powers), exact, exact.nextafter(2 * exact)])
    scales = of_values(peaks[:, None] * torch.linspace(-1, 0, 128, device=DEVICE), format)[1]
    assert_identical(scales[:, 0].cpu().float(), torch.cat([powers, powers, 2 * powers]).cpu())


def test_every_fp4_value_and_tie(backend):
    values = [0, 0.25, 0.26, 0.5, 0.75, 1, 1.25, 1.5, 1.75, 2, 2.5, 3, 3.5, 4, 5, 6]
    codes = [0, 0, 1, 1, 2, 2, 2, 3, 4, 4, 4, 5, 6, 6, 6, 7]
    codes += [code + 8 for code in codes]
    q, scales = of_values(torch.cat([tensor(values), -tensor(values)]), "mxfp4")
    assert q.tolist() == [even + 16 * odd for even, odd in zip(codes[::2], codes[1::2])]
    assert scales.cpu().float().tolist() == [1]


def test_fnuz_rounds_as_torch_does_at_every_tie_and_beside_it(backend):
    values = torch.arange(128, dtype=torch.uint8).view(FNUZ).float().to(DEVICE)
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat([values, ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1])])
    x = torch.cat([x, -x, tensor([-1e-30, torch.nan, torch.inf])])
    q, scale = of_values(x, "fp8_fnuz")
    assert (q.dtype, scale.tolist()) == (FNUZ, [1])
    assert_identical(as_bytes([q]), as_bytes([x.cpu().to(FNUZ)]))


def test_ue8m0_is_laid_out_as_gated_fp8s_groups(backend):
    x = varied(2, 5, 384).float()
    (q, scales), (_, unrounded) = (
        of_values(x, "fp8_ue8m0"),
        fa.gated_fp8(torch.ones_like(x), x, "relu", group_size=128),
    )
    assert (scales.dtype, scales.stride()) == (torch.float32, unrounded.stride())
    assert_identical(scales, unrounded.double().log2().ceil().exp2().float())
    assert_identical(as_bytes([q]), as_bytes([(x / scales.repeat_interleave(128, -1)).to(E4M3)]))


@pytest.mark.parametrize("format", FORMATS[3:])
def test_float32_scales_survive_zeros_and_infinities(backend, format):
    x = torch.zeros(2, 128, device=DEVICE)
    x[1, :2] = tensor([torch.inf, 3])
    q, scales = of_values(x, format)
    assert (scales > 0).all() and scales.isfinite().all()
    torch.testing.assert_close(
        q.cpu().float() * scales.cpu(), x.cpu().nan_to_num(posinf=torch.nan), equal_nan=True
    )


@every_format
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_the_activation_is_not_rounded_first_and_strides_do_not_matter(backend, format, dtype):
    x = 3 * randn(5, 512, dtype=dtype)
    for gate, up in x.chunk(2, -1), (x[:, ::2], x[0, 1::2]):
        product = fa.gated(gate.float(), up.float(), GPT_OSS)
        actual = fa.gated_quantized(gate, up, format, GPT_OSS)
        assert_identical(as_bytes(actual), as_bytes(of_values(product, format)))


@every_format
@pytest.mark.parametrize("shape", [(0, 128), (2, 0, 128), (3, 0)], ids=str)
def test_empty_tensors(backend, format, shape):
    q, scales = of_values(randn(*shape), format)
    block = {**BLOCKS, "fp8_ue8m0": 128}.get(format)
    assert q.shape == (*shape[:-1], shape[-1] // (1 + format.endswith("fp4")))
    assert scales.shape == (*shape[:-1], shape[-1] // block if block else 1)
    if format in BLOCKS:
        assert of_values(randn(*shape), format, swizzle=True)[1].shape == (0,)


@triton_only
@every_format
def test_it_is_one_kernel_that_allocates_only_its_results(backend, format, launches):
    gate, up = randn(5, 256).chunk(2, -1)
    with TensorsMade() as made:
        fa.gated_quantized(gate, up, format, swizzle=format in BLOCKS)
    assert (made.operations, launches) == (allocations(2), {"quantize": 1})


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@triton_only
def test_a_gpu_without_fp8_gives_the_same_bytes(backend):
    x = varied(64, 256)
    expected = [as_bytes(of_values(x, format)) for format in FORMATS]
    forget_plans()
    with mock.patch.object(private("_quantized.on_triton"), "rounds_to_float8", lambda _: False):
        assert_identical([as_bytes(of_values(x, format)) for format in FORMATS], expected)
    forget_plans()


@triton_only
@pytest.mark.parametrize("formats", [["mxfp8", "nvfp4"], exhaustive(FORMATS)], ids=["two", "all"])
def test_it_compiles_once_for_all_token_counts(backend, formats):
    def function(x):
        return [y for f in formats for y in fa.gated_quantized(x, x, f, swizzle=f == "mxfp8")]

    prepared = compiled(function, dynamic=True)
    for rows, stance in (5, "default"), (200, "fail_on_recompile"):
        x = randn(rows, 256)
        with torch.compiler.set_stance(stance):
            assert_identical(as_bytes(prepared(x)), as_bytes(function(x)))


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"format": "fp4"}, ValueError, "format must be one of 'mxfp8', .* got 'fp4'"),
        ({"format": "fp8_ue8m0"}, ValueError, r"block must divide .* got 128 for shape \(2, 32\)"),
        (
            {"format": "fp8_fnuz", "swizzle": True},
            ValueError,
            "swizzle is for 'mxfp8'.* 'fp8_fnuz'",
        ),
        ({"swizzle": 1}, TypeError, "swizzle must be True or False, got 1"),
        ({"format": "mxfp4", "tensor_scale": 1}, ValueError, "tensor_scale is for 'nvfp4', got"),
        ({"tensor_scale": 0}, ValueError, "tensor_scale must be positive.* got 0"),
        ({"tensor_scale": randn(2)}, ValueError, "tensor_scale must have one element"),
        ({"tensor_scale": randn().half()}, TypeError, "tensor_scale must be .* float32 tensor"),
        ({"gate": randn(), "up": randn()}, ValueError, "a row to scale, got 0-d"),
        ({"up": randn(32).requires_grad_()}, RuntimeError, "gated_quantized is for inference only"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        fa.gated_quantized(**{"gate": randn(2, 32), "up": randn(32), "format": "nvfp4", **change})
