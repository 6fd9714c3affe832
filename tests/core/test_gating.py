"""`Gating`: clamps, offset and scales."""

import copy
import dataclasses
import math
import pickle

import pytest
import torch

from oracles import GPT_OSS, INKLING, STEP, TRUE, every_finite, gating_formula
from reference import CAPPED, assert_within, in_float64, promised_error
from support import (
    DEVICE,
    DTYPES,
    assert_identical,
    by_name,
    fa,
    falls_back,
    randn,
    tensor,
    triton_only,
    value_and_grads,
)

INF, NAN = math.inf, math.nan
DEEPSEEK = fa.Gating(gate_clamp=(None, 7), up_clamp=(-7, 7))


def test_it_is_a_frozen_hashable_value():
    same = fa.Gating("swish", gate_clamp=[-INF, 7.0], up_clamp=(-7.0, 7), scale=1)
    assert {same: "found"}[DEEPSEEK] == "found"
    assert same != GPT_OSS
    assert dataclasses.replace(same, activation="quick_gelu", up_offset=1) == GPT_OSS
    assert dataclasses.astuple(fa.Gating())[:6] == ("silu", (None, None), (None, None), 0, 1, 1)
    assert eval(repr(GPT_OSS), {"Gating": fa.Gating}) == GPT_OSS
    with pytest.raises(dataclasses.FrozenInstanceError):
        same.scale = 2
    gate, up = 10 * randn(2, 20)
    for clone in copy.deepcopy(GPT_OSS), pickle.loads(pickle.dumps(GPT_OSS)):
        assert_identical(fa.gated(gate, up, clone), fa.gated(gate, up, GPT_OSS))


def test_the_later_fields_are_part_of_its_value():
    assert fa.Gating("situ", beta=4) == fa.Gating("situ") != fa.Gating("situ", beta=5)
    assert hash(fa.Gating("situ", beta=4)) == hash(fa.Gating("situ"))
    assert dataclasses.replace(dataclasses.replace(CAPPED, scale=2), scale=1) == CAPPED
    assert eval(repr(CAPPED), {"Gating": fa.Gating}) == CAPPED
    assert pickle.loads(pickle.dumps(CAPPED)) == fa.Gating(**dataclasses.asdict(CAPPED)) == CAPPED


def test_the_clamp_after_the_activation(backend):
    gating = fa.Gating("squared_relu", activation_clamp=(1, 9), gate_scale=0.5)
    results = value_and_grads(by_name(gating), [tensor([1, 2, 4, 6, 8, 1e30]), tensor([2] * 6)])
    expected = [2, 2, 8, 18, 18, 18], [0, 2, 4, 6, 0, 0], [1, 1, 4, 9, 9, 9]
    assert_identical(results, [tensor(row) for row in expected])


@pytest.mark.parametrize("gating", [CAPPED, INKLING], ids=["every option", "soft cap"])
def test_a_soft_cap_has_derivatives_of_every_order_by_up(backend, gating):
    def nested(function, gate, up):
        gate, up, results = gate.clone().requires_grad_(), up.clone().requires_grad_(), []
        y = function(gate, up)
        for source in up, up, gate, up, up:
            results.append(y := torch.autograd.grad(y.sum(), source, create_graph=True)[0])
        return results

    inputs = 2 * randn(2, 40, dtype=torch.float64)
    expected = nested(lambda a, b: gating_formula(gating, a, b, TRUE), *inputs)
    torch.testing.assert_close(nested(by_name(gating), *inputs), expected, rtol=1e-10, atol=1e-12)


@triton_only
@pytest.mark.parametrize("cap", [1e-3, 25, 1e20])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_a_soft_cap_keeps_the_accuracy_promise(backend, dtype, cap):
    gating = fa.Gating("relu", up_softcap=cap)
    up = every_finite(torch.float16, DEVICE)[:: 1 if dtype.itemsize == 2 else 7].to(dtype)
    inputs, grad = [torch.ones_like(up), up], torch.ones_like(up)
    true = in_float64(lambda a, b: gating_formula(gating, a, b, TRUE), inputs, grad)
    for result, exact in zip(value_and_grads(by_name(gating), inputs, grad), true):
        assert_within(result, exact, promised_error(exact, up.double() / cap, dtype), up)


def test_clamped_values(backend):
    out = fa.gated(tensor([10, -10]), tensor([10, 1]), DEEPSEEK)
    assert out.tolist() == pytest.approx([48.955358, -4.53979e-4], rel=2e-6)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_gradient_passes_at_a_bound_and_not_beyond(backend, dtype):
    gate, up = tensor([[7, 7.0625, 7, 7, 7], [1, 1, 7, -7, -7.0625]], dtype)
    _, gate_grad, up_grad = value_and_grads(by_name(DEEPSEEK), [gate, up])
    expected = [1.0054605 * factor for factor in (1, 0, 7, -7, -7)] + [6.9936226] * 4 + [0]
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-6)
    assert torch.cat([gate_grad, up_grad]).tolist() == pytest.approx(expected, rel=tolerance)


def test_it_also_passes_under_transforms(backend):
    gate, up = tensor([7, 7], torch.float64)
    for transform in torch.func.jacrev, torch.func.jacfwd:
        slopes = transform(by_name(DEEPSEEK), argnums=(0, 1))(gate, up)
        assert [x.item() for x in slopes] == pytest.approx([7 * 1.0054605, 6.9936226])


@falls_back
def test_it_also_passes_where_torch_differentiates():
    actual = torch.func.functionalize(torch.func.grad(by_name(DEEPSEEK), (0, 1)))(*tensor([7, 7]))
    assert [x.item() for x in actual] == pytest.approx([7 * 1.0054605, 6.9936226])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_order_agrees_on_what_is_clamped(backend, dtype):
    """The bounds lie between numbers of the dtype, and the inputs on either side."""
    gating = fa.Gating(gate_clamp=(None, 0.3), up_clamp=(None, 0.3))
    near = tensor(0.3, dtype) * (1 + torch.finfo(dtype).eps * tensor([-2, 0, 2], dtype))
    gate, up = near.clone().requires_grad_(), torch.full_like(near, 0.25)
    (first,) = torch.autograd.grad(fa.gated(gate, up, gating).sum(), gate, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), gate)
    _, tangent = torch.func.jvp(lambda x: fa.gated(up, x, gating), (near,), (up,))
    assert first[0] and not first[2]
    assert_identical([second.bool(), tangent.bool()], [first.bool()] * 2)


def test_nan_passes_through_the_clamps(backend):
    assert fa.gated(tensor([NAN, 1, NAN]), tensor([1, NAN, 9]), GPT_OSS).isnan().all()


@triton_only
def test_infinities_and_nan_in_backward(backend):
    gate, up = tensor([[INF, 7, 1, 1, -INF], [1, 1, INF, 7, 1]])
    out, gate_grad, up_grad = value_and_grads(by_name(DEEPSEEK), [gate, up])
    assert (out[0], out[2], out[4]) == (out[1], out[3], 0)
    assert (gate_grad[0], up_grad[2]) == (0, 0)

    only_up = by_name(fa.Gating("squared_relu", up_clamp=(-7, 7)))
    _, gate_grad, up_grad = value_and_grads(only_up, [tensor([INF, NAN]), tensor([9, 9])])
    assert_identical([gate_grad, up_grad], [tensor([INF, NAN]), tensor([0, NAN])])

    beyond = tensor([9, 9, 9])
    _, *grads = value_and_grads(by_name(DEEPSEEK), [beyond, beyond], tensor([INF, -INF, NAN]))
    assert not torch.cat(grads).isfinite().any()


def test_a_bound_that_the_dtype_cannot_hold(backend):
    gate, up = randn(2, 9, dtype=torch.float16)
    wide = fa.Gating(gate_clamp=(-1e6, 1e300), up_clamp=(-1e300, 1e6))
    assert_identical(
        value_and_grads(by_name(wide), [gate, up]), value_and_grads(fa.gated, [gate, up])
    )


@triton_only
@pytest.mark.parametrize(
    "gating, crossing",  # That of the activation's slope.
    [(GPT_OSS, -0.75), (STEP, -1.28), (INKLING, -1.2)],
    ids=["gpt-oss", "Step", "Inkling"],
)
def test_the_models_gates_are_within_one_ulp(backend, gating, crossing):
    gate = every_finite(torch.float16, DEVICE)
    up = gate[torch.randperm(len(gate))]
    grad = torch.ones_like(gate)
    true = in_float64(lambda a, b: gating_formula(gating, a, b, TRUE), [gate, up], grad)
    allowed = [promised_error(result, gate, torch.float16) for result in true]
    largest_up = gating.up_softcap or 8
    allowed[1] = allowed[1].maximum(((gate - crossing).abs() < 0.25) * largest_up * 3e-7)
    for result in zip(value_and_grads(by_name(gating), [gate, up], grad), true, allowed):
        assert_within(*result, gate)
