"""Our decoding of 4-bit weights, against bitsandbytes' own."""

import pytest
import torch

from support import DEVICE, ON_GPU, assert_identical, needs_gpu, private, randn

functional = pytest.importorskip("bitsandbytes.functional")
four_bits = private("_quantized.four_bits")


@torch.compiler.set_stance("force_eager")  # For odd sizes bitsandbytes would compile its code.
def quantized(weight, **options):
    """bitsandbytes' decoding of the weight, and the format and tensors that we decode."""
    packed, state = functional.quantize_4bit(weight, **options)
    tensors = (packed.view(torch.uint8), state.code, state.absmax)
    if state.nested:
        tensors += (state.state2.code, state.state2.absmax, state.offset)
    nested = state.state2.blocksize if state.nested else 0
    format = four_bits.FourBits(tuple(weight.shape), weight.dtype, state.blocksize, nested)
    return functional.dequantize_4bit(packed, state).view(weight.shape), format, tensors


def assert_decodes_alike(weight, **options):
    expected, format, tensors = quantized(weight, **options)
    assert format.fits(tensors)
    for _ in "an ordinary launch", "a direct one":
        assert_identical(four_bits.DEQUANTIZE_4BIT.call(format, tensors)[0], expected)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_every_bit_is_bitsandbytes(backend, dtype, kind, nested):
    if backend == "triton" and not ON_GPU and dtype is torch.bfloat16:
        pytest.skip("the interpreter does not round to bfloat16 as a GPU does")
    rows = 1030 if ON_GPU else 70  # That is more than one block of nested scales.
    weight = randn(rows, 256) * randn(rows, 1).exp()
    assert_decodes_alike(weight.to(dtype), quant_type=kind, compress_statistics=nested)


@pytest.mark.parametrize("shape", [(3, 1), (33, 7), (16, 128), (5, 1000)], ids=str)
@pytest.mark.parametrize("blocksize", [32, 64, 128, 4096])
def test_blocks_may_cross_rows_and_the_last_may_be_short(backend, blocksize, shape):
    assert_decodes_alike(randn(*shape), quant_type="nf4", blocksize=blocksize)


@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float32], ids=str)
def test_the_bytes_may_be_stored_as_another_dtype(backend, storage):
    assert_decodes_alike(randn(24, 64), quant_storage=storage, compress_statistics=True)


def test_tensors_that_are_too_short_or_of_another_dtype_do_not_fit():
    _, format, tensors = quantized(randn(300, 64), compress_statistics=True)
    for i, x in enumerate(tensors):
        for other in x.flatten()[1:], x.double(), x.to("meta"):
            assert not format.fits((*tensors[:i], other, *tensors[i + 1 :]))


@needs_gpu
def test_a_weight_of_more_than_2_to_the_31_elements():
    """Its rows repeat, so the last must be the first."""
    expected, format, (packed, code, absmax) = quantized(randn(1, 4096).half())
    rows = 2**19 + 1
    tensors = packed.repeat(rows, 1), code, absmax.repeat(rows)
    (weight,) = four_bits.DEQUANTIZE_4BIT.call(format._replace(shape=(rows, 4096)), tensors)
    assert_identical(weight[-1], expected[0].to(DEVICE))
