"""Forward mode and torch.func. With Triton forced, a fallback to plain PyTorch would raise."""

import itertools
from functools import partial, reduce

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.func import functionalize, grad, hessian, jacfwd, jacrev, jvp, linearize, vjp, vmap

from oracles import halves
from reference import ENTRY_POINTS, every_entry_point
from support import (
    LAYOUTS,
    TensorsMade,
    allocations,
    assert_identical,
    fa,
    falls_back,
    in_fresh_process,
    leaves,
    private,
    randn,
    tensor,
    triton_only,
    value_and_grads,
)

assert_close = partial(torch.testing.assert_close, rtol=1e-10, atol=1e-10)
doubles = partial(randn, dtype=torch.float64)


def plain(gate, up):
    return F.silu(gate) * up


def networks(entry):
    """The entry point and its plain expression, each between other nonlinear operations."""
    *functions, arity = ENTRY_POINTS[entry]
    return [lambda x, f=f: f(*(x.sin(), x.flip(-1) * x)[:arity]).cos() for f in functions]


@every_entry_point
def test_every_pair_of_modes(backend, entry):
    (ours, theirs), x = networks(entry), tensor([0.4, -0.9], torch.float64)
    expected = jacrev(jacrev(theirs))(x)
    assert expected.any()
    for outer, inner in itertools.product([jacrev, jacfwd], repeat=2):
        assert_close(outer(inner(ours))(x), expected)


@pytest.mark.parametrize("modes", list(map("".join, itertools.product("fr", repeat=3))) + ["ffff"])
@pytest.mark.parametrize("entry", ["FusedSiLU", "SiLUMul-multipliers", "gated_packed"])
def test_deeper_nestings(backend, entry, modes):
    (ours, theirs), x = networks(entry), doubles(3, 2)
    actual = reduce(lambda f, mode: (jacfwd if mode == "f" else jacrev)(f), modes, ours)
    expected = reduce(lambda f, _: jacrev(f), modes, theirs)
    assert_close(vmap(actual)(x), vmap(expected)(x))


@pytest.mark.parametrize("function", [fa.silu, fa.FusedSiLU.apply], ids=["function", "class"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_the_hessian_of_silu(backend, function, mode):
    def total(x):
        return function(x).sum()

    x, expected = tensor([[0, 1], [0.5, 0.30236612]], torch.float64)
    with mode():
        for second in hessian(total), jacfwd(jacfwd(total)), jacrev(grad(total)):
            torch.testing.assert_close(second(x), expected.diag())


@in_fresh_process("import torch; torch.__version__ = '3.0.0'")
def test_an_unknown_torch_takes_the_ordinary_apply():
    module = private("_pointwise.autograd")
    assert module._apply_transformed == module.Transformed.apply
    with fa.use_backend("torch"):
        for modes in "ff", "fr", "rf", "rr", "frf":
            test_deeper_nestings("torch", "gated_packed", modes)


def test_a_transform_under_no_grad_leaves_no_graph(backend):
    (x,) = leaves(1, 3)
    with torch.no_grad():
        results = [f(x) for f in (vmap(fa.silu), jacrev(fa.silu), jacfwd(fa.silu))]
    assert not any(result.requires_grad for result in results)

    def frozen(activation):
        return jacrev(jacrev(lambda x: torch.no_grad()(activation)(x) * x.sin()))(x)

    assert_close(frozen(fa.silu), frozen(F.silu))


def test_training_through_a_transform(backend):
    """Plain autograd outside, as a physics-informed network uses it."""
    x, weights = doubles(5, 2), leaves(2, 2, 3)

    def gradients(function):
        hessians = vmap(hessian(lambda x: function(*(x @ w for w in weights)).square().sum()))(x)
        return torch.autograd.grad(hessians.square().sum(), weights)

    assert_close(gradients(fa.silu_mul), gradients(plain))


@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 0), (-1, 0), (0, -1)], ids=str)
@pytest.mark.parametrize("shapes", [((3,), (3,)), ((), (2, 3)), ((4, 1), (3,))], ids=str)
def test_vmap_broadcasts_samples_and_gives_each_its_gradient(backend, shapes, in_dims):
    inputs = [
        doubles(*shape) if dim is None else doubles(3, *shape).movedim(0, dim)
        for shape, dim in zip(shapes, in_dims)
    ]

    def results(function):
        per_sample = grad(lambda a, b: function(a, b).sin().sum(), (0, 1))
        return [vmap(f, in_dims)(*inputs) for f in (function, per_sample)]

    assert_close(results(fa.silu_mul), results(plain))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dim", [0, 1, -2])
def test_vmap_keeps_the_packed_dimension(backend, layout, dim):
    x = doubles(4, 2, 6)
    ours = partial(fa.gated_packed, layout=layout, dim=dim)
    for transform in (lambda f: f), jacrev, jacfwd:
        expected = vmap(transform(lambda x: plain(*halves(x, layout, dim))), 1)(x)
        assert_close(vmap(transform(ours), 1)(x), expected)


def test_vmap_promotes_as_each_sample_does(backend):
    scalars, rows = randn(3), randn(3, 4, dtype=torch.float16)
    for pair in (scalars, rows), (rows, scalars), (scalars, rows[:, 0]), (scalars[:, None], rows):
        assert vmap(fa.silu_mul)(*pair).dtype == plain(pair[0][0], pair[1][0]).dtype


@triton_only
def test_transforms_run_the_kernels(backend):
    """Plain PyTorch would lose this tail."""
    x = tensor([30.0, 31.0])
    expected = fa.derivative(x, "sigmoid")
    assert expected.all()
    out, pull_back = vjp(fa.sigmoid, x)
    assert_identical(out, fa.sigmoid(x))
    assert_identical(pull_back(torch.ones_like(x))[0], expected)
    assert_identical(vmap(grad(fa.Sigmoid.apply))(x), expected)
    assert_identical(jacfwd(fa.sigmoid)(x).diag(), expected)


@triton_only
@pytest.mark.parametrize("entry", ["silu_mul", "GELUMul", "gated-Gating", "gated_packed", "glu"])
def test_a_gated_jvp_is_one_kernel(backend, entry):
    function, expression, arity = ENTRY_POINTS[entry]
    primals, tangents = (tuple(doubles(5, 8) for _ in range(arity)) for _ in range(2))
    with forward_ad.dual_level():
        duals = list(map(forward_ad.make_dual, primals, tangents))
        with TensorsMade() as made:
            out = function(*duals)
        actual = tuple(forward_ad.unpack_dual(out))
    assert made.operations == allocations(2)  # The value, and its tangent.
    assert_close(actual, jvp(expression, primals, tangents))


@pytest.mark.parametrize("moving", [0, 1])
def test_a_tangent_on_one_input_only(backend, moving):
    inputs = [doubles(4, 1), doubles(3)]
    with forward_ad.dual_level():
        inputs[moving] = forward_ad.make_dual(inputs[moving], torch.randn_like(inputs[moving]))
        assert_close(*(tuple(forward_ad.unpack_dual(f(*inputs))) for f in (fa.silu_mul, plain)))


def test_transforms_of_a_backward_that_was_recorded_outside_them(backend):
    gate, up, incoming, tangent = leaves(4, 4)
    out = fa.silu_mul(gate, up)

    def backward(incoming):
        return torch.autograd.grad(out, gate, incoming, retain_graph=True)[0]

    expected = value_and_grads(plain, [gate, up], tangent)[1]
    with forward_ad.dual_level():
        dual = backward(forward_ad.make_dual(incoming, tangent))
        assert_close(forward_ad.unpack_dual(dual).tangent, expected)
    assert_close(vmap(backward)(torch.stack([incoming, tangent]))[1], expected)


def test_the_fp8_cache_is_ignored(backend):
    x = doubles(6)
    exact, cached = (hessian(fa.te.SwiGLU(cache_quantized_input=on))(x) for on in (False, True))
    assert_identical(cached, exact)


@falls_back
@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
@pytest.mark.parametrize("entry", ["SiLUMul", "derivative", "gated_packed"])
def test_transforms_that_trace_get_the_plain_expression(entry):
    (ours, theirs), (x, tangent) = networks(entry), doubles(2, 4)
    assert_close(functionalize(jacrev(ours))(x), jacrev(theirs)(x))
    assert_close(linearize(ours, x)[1](tangent), jvp(theirs, (x,), (tangent,))[1])
