"""Shapes, strides, offsets, broadcasting and promotion. `make sanitize` runs this file."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from reference import checked_call
from support import (
    DEVICE,
    DTYPES,
    assert_identical,
    fa,
    randn,
    tensor,
    triton_only,
    value_and_grads,
)


def plain(gate, up):
    return F.silu(gate) * up


def assert_right(backend, inputs, grad):
    function, expression = (fa.silu_mul, plain) if len(inputs) == 2 else (fa.silu, F.silu)
    eps = max(torch.finfo(x.dtype).eps for x in inputs)
    actual = checked_call(backend, function, expression, inputs, grad, 4 * eps)
    assert [x.dtype for x in actual] == [x.dtype for x in (expression(*inputs), *inputs)]


# Each makes a (6, 48) tensor, given a function that makes dense ones.
VIEWS = {
    "dense": lambda new: new(6, 48),
    "second chunk": lambda new: new(6, 96).chunk(2, -1)[1],
    "odd row stride": lambda new: new(6, 55)[:, 7:],
    "transposed": lambda new: new(48, 6).T,
    "every other column": lambda new: new(6, 96)[:, ::2],
    "offset 1": lambda new: new(289)[1:].view(6, 48),
    "one row expanded": lambda new: new(48).expand(6, 48),
    "one element expanded": lambda new: new().expand(6, 48),
    "overlapping windows": lambda new: new(53).unfold(0, 48, 1),
    "lazily negated": lambda new: new(6, 48)._neg_view(),
}


@pytest.mark.parametrize("position", ["gate", "up", "grad", "all"])
@pytest.mark.parametrize("layout", VIEWS)
def test_any_strides_in_any_position(backend, layout, position):
    def make(role):
        chosen = layout if position in (role, "all") else "dense"
        return VIEWS[chosen](lambda *shape: randn(*shape, dtype=torch.float16))

    assert_right(backend, [make("gate"), make("up")], make("grad"))


@pytest.mark.parametrize(
    "shape",
    [(), (1,), (1, 1), (3, 7), (1023,), (1024,), (1025,), (2, 65537), (2, 3, 1, 2, 3, 2, 2, 1, 5)]
    + [(0,), (0, 128), (2, 0, 128), (4, 0)],
    ids=str,
)
@pytest.mark.parametrize("arity", [1, 2])
def test_any_shape(backend, arity, shape):
    grad, *inputs = (randn(*shape, dtype=torch.float16) for _ in range(1 + arity))
    assert_right(backend, inputs, grad)


@pytest.mark.parametrize("rows, width", [(4, 16), (3, 14), (70, 64), (33, 130)])
def test_chunks_of_one_tensor(backend, rows, width):
    halves = randn(rows, width, dtype=torch.float16).chunk(2, -1)
    assert_right(backend, halves, randn(rows, width // 2, dtype=torch.float16))


@pytest.mark.parametrize(
    "shapes",
    [((4, 8), (8,)), ((8,), (4, 8)), ((4, 1), (1, 8)), ((), (3,)), ((3,), ()), ((1, 3), (3,))]
    + [((0, 4), (4,)), ((1, 4), (0, 1)), ((2, 1, 5), (3, 1))],
    ids=str,
)
def test_broadcasting(backend, shapes):
    assert_right(backend, [randn(*s) for s in shapes], randn(*torch.broadcast_shapes(*shapes)))


@pytest.mark.parametrize("up_shape", [(5,), ()], ids=str)
@pytest.mark.parametrize("dtypes", list(itertools.permutations(DTYPES, 2)), ids=str)
def test_promotion(backend, dtypes, up_shape):
    inputs = [randn(5, dtype=dtypes[0]), randn(*up_shape, dtype=dtypes[1])]
    assert_right(backend, inputs, randn(5, dtype=torch.result_type(*inputs)))


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.transpose(1, 3),
        lambda x: x.permute(2, 0, 3, 1),
    ],
    ids=["channels_last", "transposed", "permuted"],
)
def test_dense_layouts_are_kept(backend, arrange):
    gate, up, grad = (arrange(randn(2, 3, 4, 5)) for _ in range(3))
    results = value_and_grads(fa.silu_mul, [gate, up], grad) + [fa.sigmoid(gate)]
    results.append(fa.silu_mul(randn(), up))
    assert {x.stride() for x in results} == {gate.stride()}


def test_chunks_give_a_contiguous_result(backend):
    assert fa.silu_mul(*randn(2, 1, 3, 16).chunk(2, -1)).is_contiguous()


@triton_only
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_bits_do_not_depend_on_the_batch_or_alignment(backend, dtype):
    operands = randn(3, 5000, dtype=dtype)
    whole = value_and_grads(fa.gelu_mul, operands[:2], operands[2])
    # Equal lengths in turn, so that a launch prepared for aligned tensors meets unaligned ones.
    for start, length in (0, 4096), (1, 4096), (8, 4096), (3, 4096), (16, 1), (4090, 33):
        part = operands[:, start : start + length]
        expected = [x[start : start + length] for x in whole]
        assert_identical(value_and_grads(fa.gelu_mul, part[:2], part[2]), expected)


def test_a_gradient_that_torch_knows_to_be_zero(backend):
    gate = randn(5).requires_grad_()
    fa.silu_mul(gate, randn(5)).sgn().sum().backward()
    assert_identical(gate.grad, torch.zeros(5, device=DEVICE))


def test_a_sparse_gradient(backend):
    x, rows = randn(4, 3), tensor([1, 1, 3], torch.long)
    _, actual = value_and_grads(lambda x: F.embedding(rows, fa.silu(x), sparse=True), [x])
    _, expected = value_and_grads(lambda x: F.silu(x)[rows], [x])
    torch.testing.assert_close(actual.to_dense(), expected)
