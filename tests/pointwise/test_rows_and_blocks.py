"""`row_scale`, and gate and up that alternate in runs of `block`."""

from functools import partial

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from oracles import PLAIN, TRUE, gating_formula, halves
from reference import CAPPED, checked_call
from support import (
    LAYOUTS,
    assert_identical,
    bytes_of,
    fa,
    leaves,
    private,
    randn,
    tensor,
    tensors_kept,
    triton_only,
    value_and_grads,
)

SILU = fa.Gating()


def scaled(gate, up, rows, gating=SILU):
    return fa.gated(gate, up, gating, row_scale=rows)


def true_scaled(gate, up, rows, gating=SILU, table=TRUE):
    return gating_formula(gating, gate, up, table) * rows.unsqueeze(-1)


def check(function, true, inputs, tolerance=1e-5):
    """The last input is the rows' scale, whose gradient depends on the order of a sum."""
    grad = torch.randn_like(true(*inputs)).to(inputs[0].dtype)
    return checked_call("either", function, true, inputs, grad, tolerance)


@pytest.mark.parametrize(
    "shape", [(3, 1), (3, 7), (5, 96), (2, 3, 384), (2, 2880), (256,), (0, 128), (3, 0)], ids=str
)
@pytest.mark.parametrize("gating", [SILU, CAPPED], ids=["silu", "capped"])
def test_any_shape(backend, gating, shape):
    inputs = [*randn(2, *shape), randn(*shape[:-1])]
    check(partial(scaled, gating=gating), partial(true_scaled, gating=gating), inputs)


ARRANGEMENTS = {
    "transposed": lambda: [randn(32, 6).T, randn(32, 6).T, randn(6)],
    "transposed, with one scale": lambda: [randn(32, 16).T, randn(32, 16).T, randn().expand(16)],
    "one scale": lambda: [*randn(2, 6, 32), randn().expand(6)],
    "strided scales": lambda: [*randn(2, 3, 4, 32), randn(4, 3, 2)[..., 0].T],
    "broadcast up": lambda: [randn(3, 4, 32), randn(32), randn(3, 4)],
    "broadcast gate": lambda: [randn(4, 1), randn(4, 32), randn(4)],
    "halves": lambda: [*randn(4, 64).chunk(2, -1), randn(4)],
}


@pytest.mark.parametrize("kind", ARRANGEMENTS)
def test_any_strides(backend, kind):
    check(scaled, true_scaled, ARRANGEMENTS[kind]())


@pytest.mark.parametrize("dim", [-1, 0])
@pytest.mark.parametrize("layout, block", [*((name, 1) for name in LAYOUTS), ("interleaved", 8)])
def test_packed(backend, layout, block, dim):
    def function(x, rows):
        return fa.gated_packed(x, layout=layout, dim=dim, block=block, row_scale=rows)

    x = randn(32, 64)
    rows = randn(16 if dim == 0 else 32)
    check(function, lambda x, rows: true_scaled(*halves(x, layout, dim, block), rows), [x, rows])


@pytest.mark.parametrize("packed", [False, True])
def test_each_gradient_alone(backend, packed):
    inputs = [randn(3, 64), randn(3)] if packed else [*randn(2, 3, 32), randn(3)]
    function = (lambda x, rows: fa.gated_packed(x, row_scale=rows)) if packed else scaled
    _, *expected = value_and_grads(function, inputs)
    for i, x in enumerate(inputs):
        alone = value_and_grads(lambda x, i=i: function(*inputs[:i], x, *inputs[i + 1 :]), [x])
        torch.testing.assert_close(alone[1], expected[i])


def test_float32_scales_leave_the_result_in_16_bits_and_get_an_unrounded_sum(backend):
    gate, up = torch.ones_like(randn(2, 1, 4096, dtype=torch.float16))
    out, *_, grad = value_and_grads(
        partial(scaled, gating="relu"), [60 * gate, up, tensor([1000.5])]
    )
    assert_identical([out, grad], [torch.full_like(gate, 60030), tensor([60 * 4096])])


def test_it_has_every_derivative(backend):
    def function(x, rows):
        return fa.gated_packed(x, CAPPED, layout="interleaved", block=2, row_scale=rows)

    inputs = (*leaves(1, 2, 8), *leaves(1, 2))
    options = {"fast_mode": True, "check_batched_grad": False}
    assert gradcheck(function, inputs, check_forward_ad=True, **options)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, **options)


def test_vmap_and_laplacian(backend):
    gate, up, rows = *randn(2, 3, 4, 8, dtype=torch.float64), randn(4, dtype=torch.float64)
    for transform in torch.vmap, lambda f, dims: torch.vmap(torch.func.jacrev(f, 2), dims):
        actual, expected = (
            transform(f, (0, 0, None))(gate, up, rows) for f in (scaled, true_scaled)
        )
        torch.testing.assert_close(actual, expected)
    actual, expected = (
        fa.laplacian(lambda x, f=f: f(x.sin(), x * x, x[:, 0], CAPPED), gate[0])
        for f in (scaled, partial(true_scaled, table=PLAIN))
    )
    torch.testing.assert_close(actual, expected)


def test_backward_keeps_only_the_inputs(backend):
    inputs = [*leaves(2, 4, 128), *leaves(1, 4)]
    with tensors_kept() as kept:
        scaled(*inputs)
    assert bytes_of(kept + inputs) == bytes_of(inputs)


@triton_only
def test_the_kernel_sums_the_gradient_of_a_rows_scale_over_runs(backend, monkeypatch):
    module, sizes = private("_pointwise.on_triton"), []
    reduce_to = module.reduce_to
    monkeypatch.setattr(module, "reduce_to", lambda x, y: sizes.append(y.shape) or reduce_to(x, y))
    value_and_grads(scaled, [*randn(2, 3, 1280), randn(3)])
    assert sizes == [(3, 1280), (3, 1280), (3, 10)]


BLOCKS = {
    "runs of 32": (lambda: randn(3, 192), -1, 32),
    "runs of 3": (lambda: randn(2, 5, 18), 2, 3),
    "one run": (lambda: randn(3, 16), -1, 8),
    "a leading dimension": (lambda: randn(12, 5), 0, 2),
    "transposed": (lambda: randn(24, 5).T, -1, 4),
    "with gaps": (lambda: randn(3, 50)[:, 1:49:2], -1, 4),
    "expanded": (lambda: randn(3, 1).expand(3, 16), -1, 4),
    "empty": (lambda: randn(0, 16), -1, 4),
}


@pytest.mark.parametrize("kind", BLOCKS)
def test_runs(backend, kind):
    make, dim, block = BLOCKS[kind]
    function = partial(fa.gated_packed, layout="interleaved", dim=dim, block=block)

    def true(x):
        return gating_formula(SILU, *halves(x, "interleaved", dim, block), TRUE)

    x = make()
    checked_call(backend, function, true, [x], torch.randn_like(true(x)), 1e-5)


def test_which_elements_make_a_run(backend):
    out = fa.gated_packed(tensor(range(1, 9)), "relu", layout="interleaved", block=2)
    assert out.tolist() == [1 * 3, 2 * 4, 5 * 7, 6 * 8]
