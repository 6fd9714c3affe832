"""`gated_packed` and `glu`. `make sanitize` runs this file."""

import pytest
import torch
import torch.nn.functional as F

from oracles import halves
from support import (
    LAYOUTS,
    ON_GPU,
    TensorsMade,
    assert_identical,
    fa,
    randn,
    tensor,
    triton_only,
    value_and_grads,
)

every_layout = pytest.mark.parametrize("layout", LAYOUTS)


def assert_as_on_the_halves(backend, x, layout, dim=-1, grad=None):
    before = x.clone()
    if grad is None:
        grad = randn(*halves(x, layout, dim)[0].shape, dtype=x.dtype)
    actual = value_and_grads(lambda x: fa.gated_packed(x, layout=layout, dim=dim), [x], grad)
    expected = value_and_grads(
        lambda x: fa.silu_mul(*(half.contiguous() for half in halves(x, layout, dim))), [x], grad
    )
    (assert_identical if backend == "triton" else torch.testing.assert_close)(actual, expected)
    assert_identical(x, before)


def test_which_half_is_the_gate(backend):
    x = tensor([[1, 2]])
    results = [fa.gated_packed(x), fa.gated_packed(x, layout="gate_last"), fa.glu(x)]
    assert [y.item() for y in results] == pytest.approx([1.4621172, 1.7615942, 0.8807971])
    interleaved = fa.gated_packed(tensor([1, 2, 2, 1]), layout="interleaved")
    assert interleaved.tolist() == pytest.approx([1.4621172, 1.7615942])


@every_layout
@pytest.mark.parametrize(
    "shape",
    [(2,), (3, 14), (5, 2), (1, 4096), (70, 96), (33, 130), (2, 8194), (0, 128), (4, 0), (2, 0, 6)],
    ids=str,
)
def test_any_shape(backend, layout, shape):
    assert_as_on_the_halves(backend, randn(*shape, dtype=torch.float16), layout)


@every_layout
@pytest.mark.parametrize("dim", [0, 1, -2, 3])
def test_any_dim(backend, layout, dim):
    assert_as_on_the_halves(backend, randn(4, 2, 6, 16), layout, dim)


VIEWS = {  # Each makes a (50, 96) tensor.
    "offset 1": lambda new: new(4801)[1:].view(50, 96),
    "padded rows": lambda new: new(50, 112)[:, :96],
    "odd row stride": lambda new: new(50, 103)[:, 7:],
    "transposed": lambda new: new(96, 50).T,
    "every other column": lambda new: new(50, 192)[:, ::2],
    "one row expanded": lambda new: new(96).expand(50, 96),
    "one column expanded": lambda new: new(50, 1).expand(50, 96),
    "lazily negated": lambda new: new(50, 96)._neg_view(),
}


@every_layout
@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(backend, layout, view):
    x = VIEWS[view](lambda *shape: randn(*shape, dtype=torch.float16))
    assert_as_on_the_halves(backend, x, layout)


@every_layout
def test_any_strides_in_the_incoming_gradient(backend, layout):
    for grad in randn().expand(50, 48), randn(48, 50).T:
        assert_as_on_the_halves(backend, randn(50, 96), layout, grad=grad)


@every_layout
def test_channels_last_is_kept(backend, layout):
    x = randn(2, 6, 4, 5).contiguous(memory_format=torch.channels_last)
    assert_as_on_the_halves(backend, x, layout, dim=1)
    for result in value_and_grads(lambda x: fa.gated_packed(x, layout=layout, dim=1), [x]):
        assert result.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("dim", [-1, 0, 1])
@pytest.mark.parametrize("shape", [(4, 6, 10), (0, 2, 4)], ids=str)
def test_glu_is_torchs(backend, shape, dim):
    x = randn(*shape)
    expected = value_and_grads(lambda x: F.glu(x, dim), [x])
    torch.testing.assert_close(value_and_grads(lambda x: fa.glu(x, dim), [x]), expected)


@triton_only
@every_layout
def test_one_output_and_one_gradient_are_all_that_is_allocated(backend, layout):
    x, grad = randn(6, 64), randn(6, 32)
    with TensorsMade() as made:
        value_and_grads(lambda x: fa.gated_packed(x, layout=layout), [x], grad)
    # On a GPU the outputs are allocated beneath the dispatcher; test_gpu.py counts them there.
    assert made.operations == ([] if ON_GPU else [torch.ops.aten.empty_strided.default] * 2)
