"""`compat.hub_activation`."""

import inspect
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from oracles import PLAIN
from reference import first_half
from support import (
    TensorsMade,
    assert_identical,
    compiled,
    fa,
    private,
    public_names,
    randn,
    triton_only,
    value_and_grads,
)

activation = fa.compat.hub_activation
FORMULAS = {
    "silu_and_mul": first_half(F.silu),
    "mul_and_silu": lambda x: x.chunk(2, -1)[0] * F.silu(x.chunk(2, -1)[1]),
    "gelu_and_mul": first_half(F.gelu),
    "gelu_tanh_and_mul": first_half(PLAIN["gelu_tanh"]),
    "fatrelu_and_mul": first_half(F.relu),
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": PLAIN["gelu_tanh"],
    "gelu_fast": PLAIN["gelu_tanh"],
    "gelu_new": PLAIN["gelu_tanh"],
    "gelu_quick": PLAIN["quick_gelu"],
}


def test_the_names():
    assert fa.compat.deepxde.__all__ == ["accelerate"]  # This loads it.
    assert public_names(fa.compat) == {*fa.compat.__all__, "deepxde"}
    assert fa.compat.__all__ == ["hub_activation", "liger"]
    assert public_names(activation) == set(activation.__all__) == {*FORMULAS, "layers"}
    assert activation.layers is fa.layers
    for name in FORMULAS:
        assert list(inspect.signature(getattr(activation, name)).parameters)[:2] == ["out", "x"]


@pytest.mark.parametrize("name", FORMULAS)
def test_each_fills_out_and_returns_it(backend, name):
    for _ in "first", "from its plan":
        x = randn(2, 3, 40)
        expected = FORMULAS[name](x)
        out = torch.empty_like(expected)
        assert getattr(activation, name)(out, x) is out
        torch.testing.assert_close(out, expected)


def test_the_threshold(backend):
    x, out = randn(3, 8), randn(3, 4)
    activation.fatrelu_and_mul(out, x, 0.5)
    assert_identical(out, first_half(partial(PLAIN["fatrelu"], threshold=0.5))(x))
    assert_identical(activation.layers.FatreluAndMul(threshold=0.5)(x), out)


@triton_only
def test_the_kernel_stores_in_out_itself(backend, launches, monkeypatch):
    # TensorsMade is a dispatch mode, which would otherwise get the copy of the next test.
    monkeypatch.setattr(private("_pointwise.filling"), "may_be_watched", lambda: False)
    x, out = randn(3, 8), randn(3, 4)
    with TensorsMade() as made:
        activation.silu_and_mul(out, x)
    assert (made.operations, launches) == ([], {"fused_activation": 1})


@triton_only
def test_under_a_dispatch_mode_torch_does_the_write(backend, launches):
    x, out = randn(3, 8), randn(3, 4)
    with mock.patch.object(torch.Tensor, "copy_", side_effect=out.copy_) as copy:
        activation.silu_and_mul(out, x)
        assert (copy.call_count, launches) == (0, {"fused_activation": 1})
        with TensorsMade():
            activation.silu_and_mul(out, x)
    assert copy.call_count == 1


@pytest.mark.parametrize("kind", ["gaps", "transposed", "inside x", "a strided x"])
def test_any_out_and_nothing_beside_it(backend, kind):
    memory = randn(3, 4096)
    x, out = {
        "gaps": lambda m: (m[0].view(2, -1), m[1].view(2, -1)[:, ::2]),
        "transposed": lambda m: (m[0].view(2, -1), m[1, :2048].view(-1, 2).T),
        "inside x": lambda m: (m[0].view(2, -1), m[0, 2048:].view(2, -1)),
        "a strided x": lambda m: (m[:2, ::2], m[2, :2048].view(2, -1)),
    }[kind](memory)
    expected = memory.clone()
    expected.as_strided(out.shape, out.stride(), out.storage_offset()).copy_(fa.gated_packed(x))
    activation.silu_and_mul(out, x)
    assert_identical(memory, expected)


def test_autograd_sees_the_write(backend):
    x, out, weight = randn(3, 8), randn(3, 8), randn(8).requires_grad_()
    loss = (out * weight).sum()
    activation.silu(out, x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    actual = value_and_grads(lambda x: activation.silu(torch.empty_like(x), x), [x])
    assert_identical(actual, value_and_grads(fa.silu, [x]))
    with torch.inference_mode():
        assert_identical(activation.silu(torch.empty_like(x), x), actual[0])


def test_it_compiles(backend):
    x, out = randn(3, 8), randn(3, 4)
    compiled(activation.gelu_and_mul)(out, x)
    torch.testing.assert_close(out, FORMULAS["gelu_and_mul"](x))


@pytest.mark.parametrize(
    "out, error, message",
    [
        (None, TypeError, "out must be a torch.Tensor, got NoneType"),
        (randn(3, 8), ValueError, r"out must have the result's shape, \(3, 4\), got \(3, 8\)"),
        (
            randn(3, 4).half(),
            TypeError,
            "out must have x's dtype, torch.float32, got torch.float16",
        ),
        (randn(3, 4).to("meta"), ValueError, "out must be on x's device"),
    ],
)
def test_bad_input(out, error, message):
    with pytest.raises(error, match=message):
        activation.silu_and_mul(out, randn(3, 8))
