"""`gated_linear`. `make sanitize` runs this file."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from oracles import TRUE, gating_formula
from reference import CAPPED, EVERY_OPTION, relative_error
from support import (
    ACTIVATIONS,
    DEVICE,
    DTYPES,
    TensorsMade,
    allocations,
    assert_identical,
    bytes_of,
    exhaustive,
    fa,
    falls_back,
    randn,
    tensors_kept,
    triton_only,
    value_and_grads,
)


def operands(*shape, outputs=5, dtype=torch.float64):
    """Gate, up, weight and bias."""
    shapes = shape, shape, (outputs, shape[-1]), (outputs,)
    return [randn(*sizes, dtype=dtype) for sizes in shapes]


def plain(gate, up, weight, bias=None):
    return F.linear(F.silu(gate) * up, weight, bias)


def composed(gate, up, weight, bias=None, activation="silu"):
    return F.linear(fa.gated(gate, up, activation), weight, bias)


cached = partial(fa.gated_linear, cache_quantized_input=True)


@pytest.mark.parametrize("gating", [*map(fa.Gating, ACTIVATIONS), EVERY_OPTION, CAPPED], ids=str)
def test_it_computes_its_formula(backend, gating):
    inputs, grad = operands(2, 3, 8), randn(2, 3, 5, dtype=torch.float64)
    actual = value_and_grads(partial(fa.gated_linear, activation=gating), inputs, grad)

    def true(gate, up, *linear):
        return F.linear(gating_formula(gating, gate, up, TRUE), *linear)

    torch.testing.assert_close(actual, value_and_grads(true, inputs, grad), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("dtype", [*DTYPES[:2], *map(exhaustive, DTYPES[2:])], ids=str)
def test_recomputing_changes_no_bit(backend, dtype):
    inputs, grad = operands(70, 1040, dtype=dtype)[:3], randn(70, 5, dtype=dtype)
    copies = [x.clone() for x in (*inputs, grad)]
    assert_identical(*(value_and_grads(f, inputs, grad) for f in (fa.gated_linear, composed)))
    assert_identical([*inputs, grad], copies)


@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=4))[1:], ids=str)
def test_any_arguments_may_be_frozen(backend, needs):
    inputs = [x.requires_grad_(need) for x, need in zip(operands(3, 4), needs)]
    sources = [x for x in inputs if x.requires_grad]
    grads = [torch.autograd.grad(f(*inputs).sin().sum(), sources) for f in (fa.gated_linear, plain)]
    torch.testing.assert_close(*grads)


ARRANGEMENTS = {
    "one dimension": lambda g, u, w, b: (g[0], u[0], w, b),
    "no tokens": lambda g, u, w, b: (g[:0], u[:0], w, b),
    "no width": lambda g, u, w, b: (g[:, :0], u[:, :0], w[:, :0], b),
    "no outputs": lambda g, u, w, b: (g, u, w[:0], b[:0]),
    "broadcast gate": lambda g, u, w, b: (g[0], u, w, b),
    "broadcast up": lambda g, u, w, b: (g, u[:, :1], w, b),
    "both broadcast": lambda g, u, w, b: (g[:, None], u, w, b),
    "transposed": lambda g, u, w, b: (g.T, u.T, w.T.contiguous().T, b),
    "halves": lambda g, u, w, b: (*g.chunk(2, -1), w[:, ::2], b),
    "one tensor twice": lambda g, u, w, b: (g, g, w, b),
    "two dtypes": lambda g, u, w, b: (g, u.float(), w, b),
}


@pytest.mark.parametrize("kind", ARRANGEMENTS)
def test_any_shapes_and_strides(backend, kind):
    inputs = ARRANGEMENTS[kind](*operands(6, 6))
    torch.testing.assert_close(*(value_and_grads(f, inputs) for f in (fa.gated_linear, plain)))


@pytest.mark.parametrize("function, wide", [(fa.gated_linear, 2), (cached, 1)])
def test_what_it_keeps(backend, function, wide):
    *inputs, weight, _ = [x.requires_grad_() for x in operands(32, 512, dtype=torch.bfloat16)]
    packed = torch.cat(inputs, -1)
    for gate, up in inputs, packed.chunk(2, -1):
        with tensors_kept() as kept:
            function(gate, up, weight)
        assert (bytes_of(kept) - weight.nbytes) / gate.nbytes == pytest.approx(wide, rel=0.01)
    with tensors_kept() as kept:
        function(gate.detach(), up.detach(), weight)
    assert bytes_of(x for x in kept if x.shape[0] == 32) == gate.nbytes


@triton_only
def test_backward_is_one_kernel_between_two_products_and_allocates_only_gradients(backend):
    inputs = [x.requires_grad_() for x in operands(4, 8)[:3]]
    out = fa.gated_linear(*inputs)
    grad = torch.randn_like(out)
    with TensorsMade() as made:
        torch.autograd.grad(out, inputs, grad)
    mm = torch.ops.aten.mm.default
    assert made.operations == [mm, *allocations(2), mm]


def test_the_cache_changes_only_the_gradients_and_little(backend):
    inputs, grad = operands(64, 256, dtype=torch.float32), randn(64, 5)
    actual, exact = (value_and_grads(f, inputs, grad) for f in (cached, fa.gated_linear))
    assert_identical([actual[0], actual[-1]], [exact[0], exact[-1]])
    assert all(0 < relative_error(*pair) < 2**-4 for pair in zip(actual[1:4], exact[1:4]))
    gate = inputs[0].requires_grad_()
    with pytest.raises(RuntimeError, match="create_graph=True .* cache_quantized_input=True"):
        torch.autograd.grad(cached(*inputs).sum(), gate, create_graph=True)


@pytest.mark.parametrize("function", [fa.gated_linear, cached])
@pytest.mark.parametrize("narrow", [False, True], ids=["float32 gate", "float16 gate"])
def test_autocast(backend, function, narrow):
    inputs = operands(16, 256, dtype=torch.float32)
    inputs[:2] = [x.half() if narrow else x for x in inputs[:2]]

    def twice(function):  # The second use of the weight finds autocast's cache.
        def both(gate, up, *linear):
            with torch.autocast(DEVICE, torch.float16):
                return function(gate, up, *linear) + F.linear(up, *linear)

        return both

    actual, expected = (value_and_grads(twice(f), inputs) for f in (function, plain))
    assert [x.dtype for x in actual] == [x.dtype for x in expected]
    assert max(map(relative_error, actual, expected)) < (2**-4 if function is cached else 2**-9)
    with tensors_kept() as kept, torch.autocast(DEVICE, torch.float16):
        fa.gated_linear(*(x.requires_grad_() for x in inputs))
    assert bytes_of(kept) == bytes_of([*inputs[:2], inputs[2].half()])


@pytest.mark.parametrize("function", [fa.gated_linear, cached])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_no_more_products_than_plain_pytorch(backend, function, reentrant):
    def step(function):
        inputs = [x.clone().requires_grad_() for x in source]
        with FlopCounterMode(display=False) as counter:
            checkpoint(function, *inputs, use_reentrant=reentrant).backward(grad)
        return [x.grad for x in inputs], counter.get_total_flops()

    source, grad = operands(4, 8), randn(4, 5, dtype=torch.float64)
    grads, flops = step(function)
    # Not bit for bit: a GPU recomputes in autograd's thread, and so on the default backend.
    expected = value_and_grads(function, source, grad)[1:]
    torch.testing.assert_close(grads, expected, rtol=1e-13, atol=1e-13)
    assert 0 < flops <= step(plain)[1]


def test_backward_twice_and_an_output_written_in_place(backend):
    inputs = [x.requires_grad_() for x in operands(2, 3, 4)]
    total = fa.gated_linear(*inputs).mul_(2).sum()
    expected = torch.autograd.grad(2 * plain(*inputs).sum(), inputs)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(total, inputs, retain_graph=True), expected)


def test_higher_derivatives_in_every_mode(backend):
    inputs = [x.requires_grad_() for x in operands(2, 3, outputs=2)]
    checks = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(fa.gated_linear, inputs, check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(fa.gated_linear, inputs, check_fwd_over_rev=True, **checks)
    hessians = [torch.func.hessian(f, (0, 2))(*inputs) for f in (fa.gated_linear, plain)]
    torch.testing.assert_close(*hessians)


@falls_back
def test_a_weight_of_a_subclass_does_its_own_product():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return 2 * result if function is F.linear else result

    gate, up, weight, _ = [x.requires_grad_() for x in operands(3, 4)]
    actual = fa.gated_linear(gate, up, weight.as_subclass(Doubling))
    assert torch.allclose(actual, 2 * plain(gate, up, weight))


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"weight": None}, TypeError, "weight must be a torch.Tensor, got NoneType"),
        ({"weight": randn(5, 4).long()}, TypeError, "weight must be float16.* got torch.int64"),
        ({"weight": randn(5, 4).half()}, TypeError, "weight must .*float32, got torch.float16"),
        ({"weight": randn(4, 5)}, ValueError, r"weight must .* got \(4, 5\) for .* \(3, 4\)"),
        ({"weight": randn(4)}, ValueError, r"weight must have shape .* got \(4,\)"),
        ({"weight": randn(5, 4).to("meta")}, ValueError, "weight must be on .* got meta"),
        ({"gate": randn(), "up": randn()}, ValueError, r"for a product of shape \(\)"),
        ({"up": randn(4, 3)}, ValueError, "gate and up must have shapes that broadcast"),
        ({"bias": "gelu"}, TypeError, "bias must be a torch.Tensor, got str"),
        ({"bias": randn(4)}, ValueError, r"bias must have shape \(5,\), got \(4,\)"),
        ({"activation": "mish"}, ValueError, "activation must be one of .* got 'mish'"),
        ({"cache_quantized_input": 1}, TypeError, "cache_quantized_input must be True or False"),
    ],
)
def test_bad_input(change, error, message):
    arguments = dict(zip(["gate", "up", "weight", "bias"], operands(3, 4, dtype=torch.float32)))
    with pytest.raises(error, match=message):
        fa.gated_linear(**{**arguments, **change})
