"""`laplacian`, against nested autograd. `make sanitize` runs this file."""

import copy
import math

import jet_checks
import numpy as np
import pytest
import torch
from pinns import Modified, Siren, nested_hessian
from torch import nn
from torch.func import functional_call

from oracles import TRUE
from reference import relative_error
from support import (
    DEVICE,
    ON_GPU,
    SMOOTH,
    TensorsMade,
    allocations,
    assert_identical,
    fa,
    randn,
    tensors_kept,
    triton_only,
)

MODULES = {
    "sigmoid": nn.Sigmoid(),
    "tanh": nn.Tanh(),
    "silu": nn.SiLU(),
    "gelu": nn.GELU(),
    "gelu_tanh": nn.GELU("tanh"),
    "softplus": nn.Softplus(),
}


def mlp(activation, widths=(3, 7, 5, 2), dtype=torch.float64):
    """One activation module serves every layer."""
    linears = [nn.Linear(*pair) for pair in zip(widths, widths[1:])]
    return stack(*[m for linear in linears for m in (linear, activation)][:-1]).to(dtype)


def stack(*modules):
    return nn.Sequential(*modules).to(DEVICE, torch.float64)


def points(count=6, coordinates=3):
    return randn(count, coordinates, dtype=torch.float64)


def reference(model, x, dims=None):
    """Through torch's own operations."""

    def plain(x, module=model):
        if isinstance(module, nn.Sequential):
            for child in module:
                x = plain(x, child)
            return x
        return TRUE[module.name](x) if isinstance(module, fa.Activation) else module(x)

    value, jacobian, hessian = nested_hessian(plain, x)
    seconds = hessian.diagonal(dim1=-2, dim2=-1)
    return value, jacobian, seconds[..., slice(None) if dims is None else dims].sum(-1)


def with_gradients(results, sources):
    loss = sum((result + 0.5).sin().sum() for result in results)
    return [*results, *torch.autograd.grad(loss, sources)]


def assert_right(model, x, dims=None):
    sources = [x.requires_grad_(), *(p for p in model.parameters() if p.requires_grad)]
    actual, expected = (
        with_gradients(f(model, x, dims), sources) for f in (fa.laplacian, reference)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("name", SMOOTH)
def test_every_smooth_activation(backend, name):
    model, x = mlp(fa.Activation(name)), 3 * points()
    assert_right(model, x)
    if name in MODULES:
        twin = stack(*(MODULES[name] if isinstance(m, fa.Activation) else m for m in model))
        assert_identical(fa.laplacian(twin, x), fa.laplacian(model, x))


def test_a_known_function(backend):
    """u = tanh(x + 2y + 0.5)."""
    model, x = stack(nn.Linear(2, 1), nn.Tanh()), points(5, 2)
    model.load_state_dict({"0.weight": torch.tensor([[1, 2]]), "0.bias": torch.tensor([0.5])})
    u = (x[:, :1] + 2 * x[:, 1:] + 0.5).tanh()
    slope = 1 - u * u
    expected = u, torch.stack([slope, 2 * slope], -1), -10 * u * slope
    torch.testing.assert_close(fa.laplacian(model, x), expected)


@pytest.mark.parametrize("dims", [[0], [1, 2], [2, 0], [-1], [], [2, 1, 0]], ids=str)
def test_dims(backend, dims):
    assert_right(mlp(nn.SiLU()), points(), dims)


def test_dims_may_be_an_integer_or_any_iterable():
    model, x = mlp(nn.Tanh()), points()
    for dims in 1, (1,), range(1, 2), iter([-2]):
        assert_identical(fa.laplacian(model, x, dims), fa.laplacian(model, x, dims=[1]))


def test_weights_may_be_numbers_arrays_or_tensors_among_numbers():
    model, x = mlp(nn.Tanh()), points()
    speed = torch.tensor(2.0, dtype=x.dtype, device=DEVICE, requires_grad=True)
    seconds = fa.hessian(model, x)[2].diagonal(dim1=-2, dim2=-1)
    wave, matrix = seconds[..., 0] - 4 * seconds[..., 1], [[1, 3, 0], [-3, -4, 0], [0, 0, 0]]
    for weights in (1, -4, 0), np.array([1, -4, 0]), matrix, torch.tensor(matrix, device=DEVICE):
        torch.testing.assert_close(fa.laplacian(model, x, weights=weights)[2], wave)
    total = fa.laplacian(model, x, weights=[1, -(speed**2), 0])[2].sum()
    torch.testing.assert_close(torch.autograd.grad(total, speed)[0], -4 * seconds[..., 1].sum())


@pytest.mark.parametrize("leading", [(), (1,), (2, 1, 3)], ids=str)
@pytest.mark.parametrize("outputs", [1, 2])
def test_leading_dimensions(backend, leading, outputs):
    model, x = mlp(nn.Tanh(), (3, 7, 5, outputs)), randn(*leading, 3, dtype=torch.float64)
    for function in fa.laplacian, fa.hessian:
        expected = [y.view(*leading, *y.shape[1:]) for y in function(model, x.view(-1, 3))]
        torch.testing.assert_close(list(function(model, x)), expected)


@pytest.mark.parametrize("function", [fa.laplacian, fa.hessian])
def test_one_point_at_a_time_under_vmap(function):
    model, x = mlp(nn.Tanh(), (3, 7, 1)), points()
    torch.testing.assert_close(torch.vmap(lambda x: function(model, x))(x), function(model, x))


@pytest.mark.parametrize("dims", [None, range(1, 100_000), [7, 99_999]], ids=["all", "most", "two"])
def test_the_work_grows_in_proportion_to_the_coordinates(dims):
    """A matrix of 100,000 by 100,000 would not fit, and a quadratic loop would take minutes."""
    x, linear = points(2, 100_000), stack(nn.Linear(100_000, 2))[0]
    u, jacobian, second = fa.laplacian(lambda x: linear((2 * x - 1) / 4).square(), x, dims)
    z, weight = linear((2 * x - 1) / 4), linear.weight / 2
    chosen = weight if dims is None else weight[:, list(dims)]
    expected = z * z, 2 * z[..., None] * weight, 2 * chosen.square().sum(1).expand(2, 2)
    torch.testing.assert_close((u, jacobian, second), expected)


def test_backward_uses_the_weights_of_its_forward(backend):
    model, x = mlp(nn.Tanh()), points()
    sources = list(model.parameters())
    expected, results = with_gradients(fa.laplacian(model, x), sources), fa.laplacian(model, x)
    nn.utils.vector_to_parameters(2 * nn.utils.parameters_to_vector(sources), sources)
    assert_identical(with_gradients(results, sources), expected)


@pytest.mark.parametrize("function", [fa.laplacian, fa.hessian])
@pytest.mark.parametrize("last", [nn.Tanh(), nn.Identity()], ids=str)
def test_the_results_can_be_changed_in_place(backend, function, last):
    model, x = stack(nn.Linear(3, 2), last), points()
    sources = list(model.parameters())
    expected = with_gradients([result - 1 for result in function(model, x)], sources)
    assert_identical(with_gradients([y.sub_(1) for y in function(model, x)], sources), expected)


def test_x_is_never_changed():
    x = points()
    before = x.clone()
    for result in fa.laplacian(nn.Identity(), x) + fa.laplacian(lambda x: x.mul_(2), x):
        result += 1
    assert_identical(x, before)


def frozen_bias():
    model = mlp(nn.Tanh())
    model[0].bias.requires_grad_(False)
    return model


MODELS = {
    "nested": lambda: stack(stack(nn.Linear(3, 4), stack(nn.GELU())), stack(), nn.Linear(4, 2)),
    "no biases": lambda: stack(nn.Linear(3, 4, False), nn.SiLU(), nn.Linear(4, 1, False)),
    "linears in a row": lambda: stack(
        nn.Linear(3, 4), nn.Linear(4, 5, False), nn.Linear(5, 2), nn.Tanh()
    ),
    "activations in a row": lambda: stack(nn.Tanh(), nn.Linear(3, 4), nn.SiLU(), nn.Sigmoid()),
    "one linear": lambda: nn.Linear(3, 2).to(DEVICE, torch.float64),
    "a linear used twice": lambda: stack(*[nn.Linear(3, 3), nn.Tanh()] * 2),
    "weight norm": lambda: stack(nn.utils.parametrizations.weight_norm(nn.Linear(3, 4)), nn.Tanh()),
    "a frozen bias": frozen_bias,
    "all but the last layer frozen": lambda: stack(
        mlp(nn.Tanh()).requires_grad_(False), nn.Tanh(), nn.Linear(2, 2)
    ),
}


@pytest.mark.parametrize("kind", MODELS)
def test_any_arrangement_of_layers(backend, kind):
    assert_right(MODELS[kind](), points())


@pytest.mark.parametrize(
    "count, widths", [(1, (1, 1, 1)), (70, (2, 33, 1)), (48, (3, 32, 4)), (3, (40, 5, 2))], ids=str
)
def test_any_sizes_and_strides(backend, count, widths):
    assert_right(mlp(nn.SiLU(), widths), points(widths[0], 2 * count).T[::2])


@pytest.mark.parametrize("operator", jet_checks.OPERATORS)
@pytest.mark.parametrize("width", [5, 70])  # The wider takes two tiles.
def test_a_last_layer_with_one_output(backend, operator, width):
    jet_checks.assert_right(mlp(nn.Tanh(), (3, 4, width, 1)), operator=operator)


@pytest.mark.parametrize("outputs", [1, 2])
def test_no_points(backend, outputs):
    model = mlp(nn.SiLU(), (3, 7, outputs))
    results = with_gradients(fa.laplacian(model, points(0)), [model[0].bias])
    assert [x.shape for x in results] == [(0, outputs), (0, outputs, 3), (0, outputs), (7,)]
    assert not results[-1].any()


@pytest.mark.parametrize("autocast, outputs", [(False, 1), (False, 2), (True, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_narrower_dtypes(backend, dtype, autocast, outputs):
    model = mlp(nn.GELU(), (3, 32, 32, outputs), torch.float32 if autocast else dtype)
    x, exact = points(64).to(model[0].weight.dtype), copy.deepcopy(model).double()
    with torch.autocast(DEVICE, dtype, enabled=autocast and dtype != torch.float32):
        results = fa.laplacian(model, x)
    assert {result.dtype for result in results} == {dtype}
    actual = with_gradients(results, list(model.parameters()))
    true = with_gradients(reference(exact, x.double()), list(exact.parameters()))
    assert max(map(relative_error, actual, true)) < 8 * torch.finfo(dtype).eps


@triton_only
def test_a_layer_is_one_product_and_one_kernel_and_keeps_one_jet(backend):
    def work(depth):
        model, x = mlp(nn.SiLU(), (3, *[8] * depth, 1)), points()
        with tensors_kept() as kept, TensorsMade() as forward:
            total = fa.laplacian(model, x)[2].sum()
        with TensorsMade() as backward:
            torch.autograd.grad(total, list(model[:-1].parameters()))
        return forward.operations, backward.operations, [t.numel() for t in kept]

    def added(fewer, more):
        for item in fewer:
            more.remove(item)
        return sorted(more, key=str)

    forward, backward, kept = map(added, work(2), work(3))
    aten = torch.ops.aten
    copy_of_the_bias, sum_for_the_bias = aten.clone.default, aten.sum.dim_IntList
    product = [aten._unsafe_view.default, aten.mm.default]
    assert forward == sorted([copy_of_the_bias, *allocations(1), *product], key=str)
    expected = [*allocations(3), *product, aten.mm.default, sum_for_the_bias]
    assert backward == sorted(expected, key=str)
    assert sorted(kept) == [8, 8 * 8, 5 * 6 * 8]


@triton_only
@pytest.mark.parametrize("kind", [Modified, Siren])
def test_products_and_sines_join_their_layers_kernel(backend, launches, kind):
    fa.laplacian(kind(depth=4).to(DEVICE), points().float())[2].sum().backward()
    assert launches == {"jet_expression": 2 * (4 + 1)}  # The last bias has a kernel to itself.


@triton_only
def test_a_last_layer_with_one_output_needs_no_matrix_product(backend):
    with TensorsMade() as made:
        fa.laplacian(stack(nn.Tanh(), nn.Linear(3, 1)), points())[2].sum().backward()
    assert torch.ops.aten.mm.default not in made.operations


class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return fa.laplacian(self.model, x, [0])


@pytest.mark.parametrize("outputs", [1, 2])
def test_gradcheck_in_every_mode(backend, outputs):
    wrapper, x = Wrapper(mlp(nn.SiLU(), (2, 3, outputs))), points(2, 2).requires_grad_()
    names, parameters = zip(*wrapper.named_parameters())

    def function(x, *parameters):
        return functional_call(wrapper, dict(zip(names, parameters)), x)

    checks = {"check_batched_grad": True, "fast_mode": not ON_GPU}
    assert torch.autograd.gradcheck(function, (x, *parameters), check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(function, (x, *parameters), **checks)


def test_a_biharmonic_loss_by_differentiating_the_laplacian(backend):
    model, x = mlp(nn.Tanh(), (2, 6, 6, 1)), points(4, 2).requires_grad_()

    def results(function):
        (slope,) = torch.autograd.grad(function(model, x)[2].sum(), x, create_graph=True)
        rows = [torch.autograd.grad(slope[:, d].sum(), x, create_graph=True)[0] for d in (0, 1)]
        return with_gradients([rows[0][:, 0] + rows[1][:, 1]], list(model[:-1].parameters()))

    torch.testing.assert_close(results(fa.laplacian), results(reference))


def test_without_gradients(backend):
    model, x = mlp(nn.SiLU()), points()
    expected = fa.laplacian(model, x, [1])
    with torch.inference_mode():
        assert_identical(fa.laplacian(model, x, [1]), expected)


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"x": [[1.0]]}, TypeError, "x must be a torch.Tensor, got list"),
        ({"x": points().long()}, TypeError, "x must be float16.* got torch.int64"),
        ({"model": "tanh"}, TypeError, "model must be callable, got str"),
        ({"model": lambda x: x.sum(-1)}, ValueError, r"return shape \[..., outputs\].*got \(6,\)"),
        ({"x": points()[0, 0]}, ValueError, r"x must have shape \[..., coordinates\], got \(\)"),
        ({"x": points(6, 2)}, ValueError, r"takes 3 features, but gets shape \(6, 2\)"),
        ({"x": points().float()}, TypeError, "one dtype, got torch.float64 and torch.float32"),
        ({"x": points().to("meta")}, ValueError, "must be on x's device, meta, got"),
        ({"dims": {0: 1.0, 1: -4.0}}, TypeError, "dims must be integers, got a mapping.*weights"),
        ({"dims": 0, "weights": [1, 1, 1]}, ValueError, "either dims or weights, got both"),
        (
            {"weights": [1, 2]},
            ValueError,
            r"weights must have shape \(3,\) or \(3, 3\).*got \(2,\)",
        ),
        ({"weights": 2.0}, ValueError, r"weights must have shape .* got \(\)"),
        ({"weights": [[1, 2, 3], [1], 2]}, ValueError, "weights must have rows of one shape"),
        ({"weights": {0: 1.0}}, TypeError, "weights must be a real number, got dict"),
        ({"weights": [1, math.nan, 1]}, ValueError, "weights must be finite"),
        ({"weights": torch.ones(3, device="meta")}, ValueError, "weights must be on x's device"),
        ({"dims": [3]}, ValueError, r"dims must be different .* from -3 to 2, got \[3\]"),
        ({"dims": [0, -3]}, ValueError, r"dims must be different .* got \[0, -3\]"),
        ({"dims": [0.0]}, TypeError, "dims must be an integer, got float"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        fa.laplacian(**{"model": mlp(nn.Tanh()), "x": points(), **arguments})
