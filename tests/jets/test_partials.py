"""`partials`: its requests, the rows that it carries, and coefficients that vary by point."""

import copy
import itertools
import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from jet_checks import assert_partials_right, assert_right, on_device, points, with_gradients
from pinns import Modified, Plain, nested_partials

from oracles import TRUE
from reference import relative_error
from support import (
    ACTIVATIONS,
    DEVICE,
    assert_identical,
    compiled,
    fa,
    tensors_kept,
    triton_only,
)

KURAMOTO = [(), (0,), (1,), (1, 1), (1, 1, 1, 1)]
PLATE = {(0, 0, 0, 0): 1, (0, 0, 1, 1): 2, (1, 1, 1, 1): 1}


def network(coordinates=2, kind=Plain, outputs=1):
    return on_device(kind(coordinates, 5, 2, outputs))


def biharmonic(count):
    return {(i, i, j, j): 1 + (i < j) for i in range(count) for j in range(i, count)}


def up_to(order, count):
    combinations = partial(itertools.combinations_with_replacement, range(count))
    return [index for n in range(order + 1) for index in combinations(n)]


def test_a_known_function(backend):
    x = points(5, 2)
    wave, growth = (2 * x[:, :1]).sin(), (3 * x[:, 1:]).exp()
    model = lambda x: (2 * x[:, :1]).sin() * (3 * x[:, 1:]).exp()  # noqa: E731
    actual = fa.partials(model, x, [(), (1, 0, 0), (1, 1, 1, 1), PLATE])
    torch.testing.assert_close(actual, tuple(k * wave * growth for k in (1, -12, 81, 25)))


# The coordinates, the requests, and the rows that a point takes.
EQUATIONS = {
    "the value": (2, [()], 1),
    "one slope": (3, [(2,)], 2),
    "advection": (3, [{(0,): 1, (1,): -2, (2,): 0.5}], 2),
    "heat": (3, [{(0,): 1, (1, 1): -1, (2, 2): -1}], 4),
    "Korteweg-de Vries": (2, [(), (0,), (1,), (1, 1, 1)], 5),
    "Kuramoto-Sivashinsky": (2, KURAMOTO, 6),
    "the same in a sum": (2, [(), (1,), {(0,): 1, (1, 1): 1, (1, 1, 1, 1): 1}], 5),
    "a plate": (2, [PLATE], 9),
    "a plate and one of its terms": (2, [PLATE, (0, 0, 0, 0)], 11),
    "biharmonic in 3-D": (3, [biharmonic(3)], 14),
    "more sums than terms": (2, [{(0, 0): k, (1, 1): 1} for k in range(3)], 5),
    "a Laplacian in loops": (12, [{(i, i): i - 4 for i in range(1, 11)}, ()], 12),
    "each of many terms": (9, [(i, i) for i in range(9)], 19),
    "many fourth derivatives": (9, [{(i,) * 4: i - 4 for i in range(9)}], 29),
    "a dense matrix": (9, [{index: sum(index) - 5 for index in up_to(2, 9)}], 11),
}


@pytest.mark.parametrize("name", EQUATIONS)
def test_an_equation_is_right_and_carries_only_the_rows_that_it_needs(backend, name):
    coordinates, requests, rows = EQUATIONS[name]
    model, x = network(coordinates), points(7, coordinates)
    assert_partials_right(model, x, requests)
    with tensors_kept() as kept:
        fa.partials(model, x, requests)
    assert {t.shape[0] for t in kept if t.shape[1:] == (7, 5)} == {rows}


@pytest.mark.parametrize("seed", range(4))
def test_random_requests(seed, programs):
    for number in programs(3):
        check_random_requests(random.Random(f"{seed} {number}"))


def check_random_requests(rng):
    count = rng.choice([1, 2, 3, 10])
    x, indices = points(3, count), up_to(rng.randint(1, 4 if count < 10 else 2), count)
    coefficients = [points(3).requires_grad_(), points(1).requires_grad_(), -0.5, 2]

    def request():
        chosen = rng.sample(indices, rng.randint(1, len(indices)))
        return rng.choice([chosen[0], {index: rng.choice(coefficients) for index in chosen}])

    requests = [request() for _ in range(rng.randint(1, 3))]
    assert_partials_right(network(count, Modified, 2), x, requests, coefficients[:2])


@pytest.mark.parametrize("operator", ["laplacian", "dims", "diagonal", "matrix", "hessian"])
def test_many_coordinates_run_as_loops(backend, operator):
    """Through a kernel with a product of branches, and through a product of two jets."""
    model = network(9, Modified, 2)

    def function(x):
        y = model(x)
        return torch.einsum("ni,nj->nj", y, y.flip(1))

    assert_right(function, points(3, 9), operator, model.parameters())


@pytest.mark.filterwarnings("ignore:fused-activations has no rule")
@pytest.mark.parametrize("operator", ["dims", "matrix", "hessian"])
def test_many_coordinates_through_a_call_without_a_rule(operator):
    assert_right(lambda x: x.sin().logsumexp(1, keepdim=True), points(3, 9), operator)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_activation_to_the_fourth_order(backend, name):
    module, plain = fa.Activation(name), lambda x: TRUE[name](3 * x.sin())
    assert_partials_right(lambda x: module(3 * x.sin()), points(6, 1), up_to(4, 1), plain=plain)


def test_requests_may_be_in_any_order_repeated_or_empty():
    model, x = network(3), points()
    (mixed,) = fa.partials(model, x, [(0, 2, 2)])
    results = fa.partials(
        model, x, iter([(2, 0, 2), [-1, 2, 0], {(2, 2, 0): 3, (0, 2, 2): -1}, {}])
    )
    torch.testing.assert_close(results, (mixed, mixed, 2 * mixed, 0 * mixed))
    results[0].zero_()
    assert_identical(results[1], mixed)
    assert fa.partials(model, x, []) == ()


LAYOUTS = {
    "as given": lambda h: h.tanh(),
    "points last": lambda h: h.movedim(-1, 0).tanh().exp().movedim(0, -1),
    "points swapped": lambda h: h.transpose(0, 1).sin().transpose(0, 1),
    "flattened": lambda h: h.flatten().tanh().view(h.shape),
    "repeated": lambda h: h.flatten(0, 1).repeat(2, 1).sin().unflatten(0, (2, 2, 3)).sum(0),
    "with a constant": lambda h: h.sin() * (torch.zeros_like(h) + 1).sin(),
    "two factors": lambda h: torch.einsum("abi,baj->abj", h, h.sin().transpose(0, 1)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_coefficients_follow_their_points(backend, layout):
    x, weight = points(2, 3, 2).requires_grad_(), points(2, 4).requires_grad_()
    by_row = points(2, 1).requires_grad_()
    requests = [{(0, 0): by_row, (1, 1, 1): points(2, 3), (0, 1): 2, (): points(3)}]
    assert_partials_right(lambda x: LAYOUTS[layout](x @ weight), x, requests, [by_row, weight])


def test_a_coefficient_that_depends_on_x_is_a_factor_and_has_gradients(backend):
    model, x = network(), points(70, 2).requires_grad_()

    def results(function):
        stiffness = 2 + x[:, 0].sin()
        return with_gradients(
            function(model, x, [{k: c * stiffness for k, c in PLATE.items()}]), [x]
        )

    torch.testing.assert_close(results(fa.partials), results(nested_partials))


@pytest.mark.parametrize("leading", [(), (1,), (0,), (3, 0)], ids=str)
def test_one_point_or_none(backend, leading):
    model, x, coefficient = network(), points(*leading, 2), points(*leading, 1)[..., 0]
    results = fa.partials(model, x, [{(0, 0): coefficient, (1, 1): 1}, (1,)])
    parts = fa.partials(model, x, [(0, 0), (1, 1), (1,)])
    torch.testing.assert_close(results, (coefficient[..., None] * parts[0] + parts[1], parts[2]))
    assert results[0].shape == (*leading, 1)


def test_sums_over_several_tiles_each_way(backend):
    model, x, coefficient = on_device(Plain(2, 70, 2, 1)), points(19, 2), points(19)
    requests = [(1,), {(0, 0): coefficient.requires_grad_(), (1, 1): 2}]
    assert_partials_right(model, x, requests, [coefficient])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_narrower_dtypes(backend, dtype):
    model = Plain(2, 32, 2, 2).to(DEVICE, dtype)
    x, exact = points(64, 2).to(dtype), copy.deepcopy(model).double()
    requests = [(0,), {**PLATE, (): x[:, 0]}]
    results = fa.partials(model, x, requests)
    assert {result.dtype for result in results} == {dtype}
    actual = with_gradients(results, list(model.parameters()))
    true = with_gradients(nested_partials(exact, x.double(), requests), list(exact.parameters()))
    assert max(map(relative_error, actual, true)) < 8 * torch.finfo(dtype).eps


@triton_only
@pytest.mark.parametrize("kind", [Plain, Modified])
def test_all_between_two_linear_layers_is_one_launch_each_way(backend, launches, kind):
    x = points(5, 2)
    fa.partials(network(2, kind), x, [{**PLATE, (0, 1): x[:, 0]}])[0].sum().backward()
    assert launches == {"jet_expression": 2 * (2 + 1)}  # The last bias has a kernel to itself.


def test_the_results_can_be_differentiated_further_in_every_mode(backend):
    model, x, coefficient = network(), points(2, 2).requires_grad_(), points(2).requires_grad_()

    def function(x, coefficient):
        return fa.partials(model, x, [{(0, 0, 1): coefficient, (1, 1, 1): 1}])

    checks = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(function, (x, coefficient), check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(function, (x, coefficient), **checks)


def test_one_compiled_graph_serves_every_number_of_points():
    model = network(3)

    def residual(x):
        u, rest = fa.partials(model, x, [(), {(0,): 1, (2, 2): x[:, 0], (2, 2, 2): -0.5}])
        return [u * rest]

    function = compiled(residual, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for x in points(7, 3), points(11, 3):
            results = function(x), residual(x)
            torch.testing.assert_close(*[with_gradients(r, [*model.parameters()]) for r in results])


def test_a_norm_whose_third_derivative_torch_gets_wrong_is_refused_even_without_gradients():
    with torch.no_grad(), pytest.raises(TypeError, match="third derivative of .*native_layer_norm"):
        fa.partials(
            lambda x: torch.native_layer_norm(x, [3], None, None, 1)[0], points(), [(0,) * 3]
        )


def test_only_the_higher_derivatives_of_a_length_are_lost_at_the_origin():
    requests = [{(0,): 1, (1,): 2}, (2,), (2, 2, 2)]
    length = partial(torch.linalg.vector_norm, dim=-1, keepdim=True)
    along, slope, third = fa.partials(length, 0 * points(), requests)
    assert not along.any() and not slope.any() and third.isnan().all()


@pytest.mark.parametrize("function", [F.elu, F.relu, F.leaky_relu, torch.abs])
def test_at_a_kink_the_derivatives_are_torchs(function):
    """A point at the origin meets it in every layer whose biases start at zero."""
    assert_partials_right(lambda x: function(x).exp(), 0 * points(2, 1), up_to(4, 1))


def test_the_gradients_of_parameters_are_contiguous(backend):
    """Second-order optimisers flatten them with `view`."""
    model = network(kind=Modified)
    total = sum(fa.partials(model, points(5, 2), [(), (0, 1)])).sum()
    assert all(grad.is_contiguous() for grad in torch.autograd.grad(total, [*model.parameters()]))


def test_dropout_draws_the_mask_that_it_would():
    def model(x):
        torch.manual_seed(0)
        return F.dropout(x.sin()).tanh()

    assert_partials_right(model, points(), [(0, 0, 0)])


def never_called(x):
    raise AssertionError("the model ran")


@pytest.mark.parametrize(
    "requests, error, message",
    [
        ([(3,)], ValueError, r"coordinates must be from -3 to 2, as x has 3, got \(3,\)"),
        ([(), {(0, -4): 1}], ValueError, r"coordinates must be from -3 to 2.* got \(0, -4\)"),
        ([(0,) * 5], ValueError, r"order 4 at most, got \(0, 0, 0, 0, 0\)"),
        ([(0.0,)], TypeError, "coordinate must be an integer, got float"),
        ((0, 1), TypeError, r"a request must be a tuple of coordinates, such as \(0,\).* got 0"),
        (["xx"], TypeError, "a request must be a tuple of coordinates.* got 'xx'"),
        ({(0,): 1}, TypeError, "requests must be a list of requests, got dict"),
        (None, TypeError, "requests must be a list of requests, got NoneType"),
        ([{(0,): "1"}], TypeError, "coefficient .* must be a real number, got str"),
        ([{(0,): math.inf}], ValueError, "coefficient .* must be finite"),
        ([{(0,): points(5, 1)}], ValueError, r"of \(0,\) must broadcast to \(5,\).* \(5, 1\)"),
        ([{(0,): points(4)}], ValueError, r"must broadcast to \(5,\).* got shape \(4,\)"),
        ([{(0,): points(5) * 1j}], TypeError, "coefficient must be real"),
        ([{(0,): torch.ones(5, device="meta")}], ValueError, "coefficient must be on x's device"),
    ],
)
def test_a_bad_request_raises_before_the_model_runs(requests, error, message):
    with pytest.raises(error, match=message):
        fa.partials(never_called, points(), requests)


def test_rows_that_could_never_fit_raise_before_the_model_runs():
    with pytest.raises(ValueError, match="450,045,001 rows for each point, which cannot fit"):
        fa.hessian(never_called, points(2, 30_000))
    with pytest.raises(ValueError, match="6 rows for each point, which cannot fit for x of shape"):
        fa.partials(never_called, points(1, 2).expand(2**44, 2), KURAMOTO)
    with pytest.raises(ValueError, match="17,550 rows for each point, and no more than 16,384 fit"):
        fa.partials(never_called, points(2, 23), up_to(4, 23))


@triton_only
def test_a_tape_that_is_too_long_to_compile_runs_in_torch(backend, launches):
    model, x, requests = lambda x: x.sin().tanh(), points(2, 9), up_to(4, 9)
    last = fa.partials(model, x, requests)[-1:]
    assert not launches
    torch.testing.assert_close(last, nested_partials(model, x, requests[-1:]))
