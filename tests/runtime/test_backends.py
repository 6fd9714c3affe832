"""Choosing a backend, and falling back."""

import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from support import (
    DEVICE,
    ON_GPU,
    assert_gpu_user_is_warned_once,
    assert_identical,
    every_kernel,
    fa,
    falls_back,
    in_fresh_process,
    needs_triton,
    randn,
    run_python,
    tensor,
    value_and_grads,
)


def test_the_default_is_triton_on_a_gpu_and_torch_on_the_cpu():
    assert fa.backend(torch.ones(1)) == "torch"
    assert fa.backend(randn(1)) == ("triton" if ON_GPU else "torch")


@needs_triton
def test_use_backend_nests_unwinds_and_stays_in_its_thread():
    x = randn(1)
    default = fa.backend(x)
    other = "torch" if default == "triton" else "triton"
    with fa.use_backend(other):
        with pytest.raises(KeyError), fa.use_backend(default):
            assert fa.backend(x) == default
            raise KeyError
        assert fa.backend(x) == other
        with ThreadPoolExecutor() as pool:
            assert pool.submit(fa.backend, x).result() == default
    assert fa.backend(x) == default


@needs_triton
@pytest.mark.parametrize("first, then", [("triton", "torch"), ("torch", "triton")])
def test_backward_follows_its_forward(first, then):
    """Far out, the two backends' slopes differ: torch's cancels to 0."""
    x = tensor([30.0]).requires_grad_()
    for function in fa.sigmoid, fa.Sigmoid.apply:
        with fa.use_backend(first):
            out = function(x)
        with fa.use_backend(then):
            (slope,) = torch.autograd.grad(out.sum(), x)
        assert (slope.item() > 0) == (first == "triton")


@needs_triton
@in_fresh_process(FUSED_ACTIVATIONS_BACKEND="triton", TRITON_INTERPRET="1")
def test_the_environment_sets_the_default():
    assert fa.backend(torch.ones(1)) == "triton"
    with fa.use_backend("torch"):
        assert fa.backend(torch.ones(1)) == "torch"


def import_error(before="", **environment):
    code = f"{before}\ntry:\n import support\nexcept Exception as error:\n print(repr(error))"
    return run_python(code, **environment)


def test_an_unknown_backend_in_the_environment():
    message = "FUSED_ACTIVATIONS_BACKEND must be one of 'triton', 'torch', got 'fast'"
    assert message in import_error(FUSED_ACTIVATIONS_BACKEND="fast")


def test_too_old_a_torch():
    message = "needs torch 2.8 or later, found 2.7.1"
    assert message in import_error("import torch; torch.__version__ = '2.7.1'")


def assert_computes_on_torch(device):
    inputs = torch.randn(2, 5, device=device)
    assert fa.backend(inputs) == "torch"
    expected = value_and_grads(lambda a, b: F.silu(a) * b, inputs)
    assert_identical(value_and_grads(fa.silu_mul, inputs), expected)


def assert_refused(x, reason):
    with fa.use_backend("triton"), pytest.raises(RuntimeError, match=f"forced.*{reason}"):
        fa.silu(x)


@needs_triton
@in_fresh_process(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET=None)
def test_without_a_gpu():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_computes_on_torch("cpu")
    assert f"{fa.__name__}._kernels" not in sys.modules
    assert_refused(torch.ones(1), "TRITON_INTERPRET=1")


@in_fresh_process("import sys; sys.modules['triton'] = None")
def test_without_triton():
    assert_gpu_user_is_warned_once("Triton cannot be imported")
    assert_computes_on_torch(DEVICE)
    assert_refused(randn(1), "Triton cannot be imported")


@needs_triton
@in_fresh_process("import triton; triton.__version__ = '3.3.1'")
def test_too_old_a_triton():
    assert_gpu_user_is_warned_once("Triton 3.3.1 is older than 3.4")
    assert_computes_on_torch(DEVICE)
    assert_refused(randn(1), "Triton 3.3.1 is older than 3.4")


@falls_back
def test_tensors_that_a_kernel_cannot_read():
    class Tagged(torch.Tensor):
        pass

    x = randn(2, 3)
    tagged, meta = x.as_subclass(Tagged), x.to("meta")
    assert type(fa.silu(tagged)) is Tagged
    assert torch.equal(fa.silu(tagged), F.silu(x))
    assert_refused(tagged, "Tagged is a tensor subclass")
    assert [y.shape for y in value_and_grads(fa.silu_mul, [meta, meta])] == [x.shape] * 3
    assert_refused(meta, "no Triton kernels for meta")
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert fa.silu(x).shape == x.shape


@needs_triton
@in_fresh_process(FUSED_ACTIVATIONS_BACKEND="triton")
def test_the_first_calls_may_come_from_several_threads():
    batches, barrier = randn(6, 3, 2, 128), threading.Barrier(6)

    def call(operands):
        barrier.wait()
        return every_kernel(*operands)

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(call, batches))
    assert_identical(results, [every_kernel(*operands) for operands in batches])
