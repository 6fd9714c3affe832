"""Seeded random calls, over shape, strides, offset, dtype, layout and options."""

import random

import pytest
import torch

from oracles import TRUE, gating_formula, halves
from reference import checked_call
from support import ACTIVATIONS, DTYPES, LAYOUTS, fa, randn


def random_view(rng, shape, dtype):
    order = rng.sample(range(len(shape)), len(shape))
    cuts = [(rng.choice([0, 0, 1, 3]), rng.choice([1, 1, 2]), shape[dim]) for dim in order]
    base = randn(*(start + step * (size - 1) + 1 for start, step, size in cuts), dtype=dtype)
    view = base[tuple(slice(start, None, step) for start, step, _ in cuts)]
    return view.permute([order.index(dim) for dim in range(len(shape))])


def random_gating(rng):
    choices = {
        "gate_clamp": [(None, 0.5), (-1, None), (-0.25, 1)],
        "up_clamp": [(None, 1), (-0.5, None), (-1, 0.75)],
        "up_offset": [1, -0.3],
        "gate_scale": [1.702, -0.5],
        "scale": [0.3, -2],
    }
    options = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.4}
    return fa.Gating(rng.choice(ACTIVATIONS), **options)


def random_call(rng, form, dtype=None):
    """The call, its true function, its inputs and an incoming gradient."""
    shape = [rng.choice([1, 2, 3, 5, 16]) for _ in range(rng.randint(1, 4))]
    dtype, gating = dtype or rng.choice(DTYPES), random_gating(rng)
    gate, grad = (random_view(rng, shape, dtype) for _ in range(2))
    if form == "unary":
        return fa.Activation(gating.activation), TRUE[gating.activation], [gate], grad
    if form == "gated":
        up = random_view(rng, [size if rng.random() < 0.85 else 1 for size in shape], dtype)
        return (
            lambda gate, up: fa.gated(gate, up, gating),
            lambda gate, up: gating_formula(gating, gate, up, TRUE),
            [gate, up],
            grad,
        )
    dim = rng.randrange(-len(shape), len(shape))
    shape[dim] *= 2
    return (
        lambda x: fa.gated_packed(x, gating, layout=form, dim=dim),
        lambda x: gating_formula(gating, *halves(x, form, dim), TRUE),
        [random_view(rng, shape, dtype)],
        grad,
    )


@pytest.mark.parametrize("example", range(24))
@pytest.mark.parametrize("form", ["unary", "gated", *LAYOUTS])
def test_a_random_call(backend, form, example):
    function, true, inputs, grad = random_call(random.Random(f"{form} {example}"), form)
    # Up to eight roundings, on the torch backend, of terms that may then cancel.
    tolerance = 8 * torch.finfo(grad.dtype).eps
    for result in checked_call(backend, function, true, inputs, grad, tolerance):
        assert result.dtype == grad.dtype


@pytest.mark.parametrize("example", range(8))
@pytest.mark.parametrize("form", ["unary", "gated", *LAYOUTS])
def test_a_random_call_differentiated_further(backend, form, example):
    """Its gradients, their tangents, and the gradients of those: a third derivative."""
    rng = random.Random(f"{form} {example} further")
    function, true, inputs, grad = random_call(rng, form, torch.float64)
    operands = (*inputs, grad)
    tangents = tuple(random_view(rng, x.shape, x.dtype) for x in operands)
    weights = tuple(random_view(rng, x.shape, x.dtype) for x in inputs)

    def third(function):
        def first(*operands):
            return torch.func.vjp(function, *operands[:-1])[1](operands[-1])

        def second(*operands):
            return torch.func.jvp(first, operands, tangents)[1]

        results, pull_back = torch.func.vjp(second, *operands)
        return results, pull_back(weights)

    torch.testing.assert_close(third(function), third(true), rtol=1e-11, atol=1e-11)
