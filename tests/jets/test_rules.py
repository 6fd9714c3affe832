"""Each rule, the generic path, and everything that must be refused."""

from operator import matmul

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jet_checks import OPERATORS, assert_right, on_device, points
from pinns import nested_hessian
from torch import nn

from support import DEVICE, HAS_JIT, assert_identical, compiled, fa, one_warning, private

COUNT = 4  # As many points as features, so that no confusion of the two fails on a shape.
W = torch.linspace(-1, 2, 16, dtype=torch.float64, device=DEVICE).view(4, 4).cos().requires_grad_()
INDEX = torch.tensor([2, 0, 2], device=DEVICE)


def on_features(function):
    """Its input has slopes and second derivatives that differ from point to point."""
    return lambda x: function((x @ W[:3]).sin() + 0.5 * x[:, :1])


def filled(h):
    out = torch.zeros_like(h)
    out[:, 0], out[:, 1:3] = h[:, 1] ** 2, h[:, :2].exp()
    out[:, 3] += 2
    return out


def changed_through_views(h):
    h = h.clone()
    h[:, 0] *= h[:, 1].clone()
    h[:, 1:][:, 1:].mul_(3).add_(W[0, :2])
    h[..., 3] = 1.5
    return h


def accumulated(h):
    total = torch.zeros(COUNT, 4, dtype=h.dtype, device=h.device)
    for k in 1, 2:
        total += torch.sin(k * h)
    return total


def aliased(h):
    alias = h = h * 2
    h += 1
    return alias.square()


def with_a_constant_changed_later(h):
    row, field = W[0].detach().clone(), W.detach().clone()
    result = h + row + field
    row.zero_(), field.zero_()
    return result.sin()


def with_no_grad(h):
    with torch.no_grad():
        scale = h.abs().mean(0) + h
    return h.sin() * scale


def long_expression(h):
    for k in range(20):
        h = (h * W[k % 4]).sin() + 0.1 * h
    return h


def many_leaves(h):
    a, b, c, d, e = [(h @ W.roll(k, 0) * (k + 1)).tanh() for k in range(5)]
    return (a * b + c * d) * (e + a * c * d)


RULED = {
    "arithmetic": lambda h: (2 - h) * (h - W[0]) / 3 + (W - h) * -h + (+h) * W[0, 0] + W[:, :1] * h,
    "division": lambda h: h / (3 + h.flip(-1)) + 2 / (3 + h) + W[0] / (3 + h) + h / (W + 2),
    "keywords": lambda h: torch.add(input=h, other=h.sin(), alpha=2).sub(W, alpha=3),
    "numpy's names": lambda h: torch.concatenate([h, h.sum(axis=1, keepdims=True)], axis=-1),
    "numpy's numbers": lambda h: np.float64(2) * h + np.sqrt(2) - h * np.float32(0.5),
    "masks and integers": lambda h: h * (h > 0) - (h > 0.5).long() + h * INDEX[0] + h.floor(),
    "rounded division": lambda h: h * torch.div(h, 0.3, rounding_mode="floor"),
    "broadcasting": lambda h: (h[:, :, None] * h[:, None].sin() + h[:, :1, None]).flatten(1),
    "addcmul and lerp": lambda h: torch.addcmul(W, h, h, value=2) + torch.lerp(W, h, h.sigmoid()),
    "powers": lambda h: sum((h + 3) ** p for p in (0, 1, 2, 3, 4, 5, -1, 0.5, 2.0)) + 2**h,
    "powers at zero": lambda h: (h - h.detach()) ** 2 + (h - h.detach()) ** 5 + h,
    "exp and log": lambda h: h.exp() + h.expm1() + (h + 3).log() + (h + 3).log1p(),
    "roots": lambda h: (h + 3).sqrt() + (h + 3).rsqrt() + (h + 3).reciprocal(),
    "more functions": lambda h: h.sinh() * h.cosh() + (h / 3).tan() + h.atan() + h.erf() + abs(h),
    "activations": lambda h: F.tanh(h) + F.sigmoid(h) + F.gelu(h) + F.mish(h) + F.logsigmoid(h),
    "kinks": lambda h: (F.relu(h) + F.leaky_relu(h, 0.2) + F.elu(h, 0.7)) ** 2,
    "thresholds": lambda h: (F.threshold(h, 0.2, 0) + F.threshold(h, -0.1, 3.0)) ** 2,
    "softplus": lambda h: (
        F.softplus(h, 3) + F.softplus(h, beta=2, threshold=1) + F.softplus(15 * h)
    ),
    "in place": lambda h: nn.SiLU(inplace=True)(h * 2).mul_(3).clone().tanh_(),
    "where": lambda h: torch.where(h > 0, h * h, W) + h.where(h < 1, 2.0).masked_fill(h < 0, 1),
    "clamp": lambda h: (h.clamp(-0.5, 0.5) + h.clamp(max=W) + h.clamp_min(0)) ** 2,
    "detach": lambda h: h * h.detach() + h.data.mean(0) + torch.ones_like(h) + h.new_ones(4),
    "no_grad": with_no_grad,
    "reshapes": lambda h: h.view(-1, 2, 2).reshape(-1, 2).sin().view_as(h).unsqueeze(0).squeeze(0),
    "flattened": lambda h: h.T.flatten().exp().unflatten(0, (4, -1)).t().contiguous(),
    "permutations": lambda h: h.view(-1, 2, 2).permute(1, 2, 0).mT.sum(0).transpose(0, 1).T,
    "expand": lambda h: h[:, :1].expand(-1, 4) * h[:, 1:2].expand_as(h) * h[:, :2].repeat(1, 2),
    "reductions": lambda h: (h.sum(1) * h.mean(-1))[:, None] * h.cumsum(1),
    "pieces": lambda h: torch.cat([*h.split([1, 3], 1)[::-1], *h.chunk(2, -1), W, h[:, :0]], 1),
    "stack": lambda h: torch.stack([*h.unbind(1)[1:], W[0], h.select(1, 0)], dim=-1),
    "iteration": lambda h: torch.hstack([(a * a)[:, None] for a in h.T]),
    "selection": lambda h: h.narrow(1, 1, 3) * h.index_select(1, INDEX) * h[..., INDEX],
    "indexing": lambda h: h[:, [0, 3]] * h[:, ::2] * h[None, :, W[0] > -9][0, :, :2],
    "indices apart": lambda h: h.view(4, 2, 2).transpose(0, 1)[[0, 1], :, [1, 1]].T,
    "assignment": filled,
    "assignment through views": changed_through_views,
    "+= on a plain tensor": accumulated,
    "+= on an alias": aliased,
    "a constant changed later": with_a_constant_changed_later,
    "conversions": lambda h: h.to(W).type_as(W).double().to(h.device) * INDEX.to(h)[0],
    "matmul": lambda h: (W @ h.T).T + (h @ W[0])[:, None] + torch.mm(h, W) + F.linear(h, W, h),
    "two carried factors": lambda h: (h.view(-1, 2, 2) @ h.sin().view(-1, 2, 2)).flatten(1),
    "a carried weight": lambda h: F.linear(W, h, W[0]).T,
    "einsum": lambda h: torch.einsum("ni,ij,nk->nk", h, W, h) + torch.einsum("...j,ij", [h, W]),
    "norms": lambda h: h.norm(dim=1)[:, None] * torch.linalg.norm(h, dim=-1, keepdim=True),
    "layer_norm": lambda h: F.layer_norm(h, (4,), W[0], W[1]),
    "batch_norm": lambda h: F.batch_norm(h, W[0].detach(), 2 + W[1].detach(), W[2], W[3]),
    "rms_norm": lambda h: F.rms_norm(h, (4,), W[0], 0.1) + F.rms_norm(h, (4,)),
    "group_norm": lambda h: F.group_norm(h.repeat(1, 2)[:, :6], 2, W.flatten()[:6], eps=0.1),
    "softmax": lambda h: h.softmax(-1) + F.softmax(5 * h, dim=1) + F.glu(h).repeat(1, 2),
    "dropout": lambda h: (torch.manual_seed(0), F.dropout(h) + F.dropout(h, training=False))[1],
    "a long expression": long_expression,
    "many leaves": many_leaves,
}


@pytest.mark.parametrize("name", RULED)
@pytest.mark.parametrize("operator", ["matrix", "hessian", "partials"])
def test_a_rule(name, operator):
    """A call that took the generic path would warn, and so fail."""
    assert_right(on_features(RULED[name]), points(COUNT, 3), operator, [W])


@pytest.mark.parametrize("name", RULED)
def test_a_rule_on_a_linear_function_of_the_points(name):
    assert_right(lambda x: RULED[name](0.3 * x @ W[:3]), points(COUNT, 3), "dims", [W])


NORMS = {
    "instance_norm": lambda h: F.instance_norm(h.view(-1, 1, 4), weight=W[0, :1], bias=W[1, :1]),
    "InstanceNorm1d": lambda h: on_device(nn.InstanceNorm1d(1))(h[:, None]),
    "layer_norm": lambda h: torch.layer_norm(h, [4], W[0], W[1], 1e-5, False),
    "group_norm": lambda h: F.group_norm(h.view(-1, 2, 2), 1, W[0, :2], W[1, :2]),
    "rms_norm": lambda h: torch.rms_norm(h, [4], W[0]),
    "batch_norm": lambda h: F.batch_norm(h, W[0].detach(), 2 + W[1].detach(), W[2], W[3]),
    "local_response_norm": lambda h: F.local_response_norm(h[..., None], 2, alpha=0.5),
    "normalize": lambda h: F.normalize(h, p=3),
    "std": lambda h: h.std(1, keepdim=True),
    "cosine_similarity": lambda h: F.cosine_similarity(h, h.cos())[:, None],
}


@pytest.mark.filterwarnings("ignore:fused-activations has no rule")
@pytest.mark.parametrize("name", NORMS)
def test_gradients_through_a_norm_agree_with_finite_differences(name):
    """Nested autograd is no oracle for these gradients, which need its third derivative."""
    x, weight = points(COUNT, 3), W.detach()[:3].clone().requires_grad_()

    def model(weight):
        return lambda x: NORMS[name]((x @ weight).sin()).flatten(1)

    torch.testing.assert_close(fa.hessian(model(weight), x), nested_hessian(model(weight), x))
    assert torch.autograd.gradcheck(lambda weight: fa.laplacian(model(weight), x.detach()), weight)


def test_instance_norm_updates_and_uses_its_running_statistics():
    ours, theirs = (on_device(nn.InstanceNorm1d(1, track_running_stats=True)) for _ in range(2))
    x = points()
    fa.laplacian(lambda x: ours(x[:, None])[:, 0], x), theirs(x[:, None])
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert_right(lambda x: ours.eval()(x[:, None].sin())[:, 0])


@pytest.mark.exhaustive  # test_networks.py compiles whole networks.
def test_operators_and_modules_mean_the_same_when_compiled():
    modules = [nn.LeakyReLU(0.1, True), nn.ELU(), nn.Dropout(), nn.BatchNorm1d(4), nn.Softmax(1)]
    layers = on_device(nn.Sequential(*modules, nn.LayerNorm(4), nn.Softplus(2))).eval()

    def model(x):
        square = (x @ W[:3]).view(-1, 2, 2)
        y = (square @ W[:2, :2] - W[:2, 2:] @ square).flatten(1)
        layers[0](y)
        alias = y
        alias += W[0]
        alias *= W[1]
        y = layers(y)
        return (y - W[0]) / (W[1] + 2) + (W[2] - y) * (y < W[3]) + W[3] / (9 + y.sin())

    x = points(COUNT, 3)
    actual = compiled(fa.laplacian, backend="eager")(model, x)
    expected = fa.laplacian(model, x)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(fa.laplacian(torch.compile(model, backend="eager"), x), expected)


def test_dynamos_table_of_operators_is_left_as_it_was():
    dynamo = private("_host.dynamo")
    torch.compile(lambda x: x + 1, backend="eager")(W)
    table = dynamo._table_and_owner()[0]
    before = dict(table)
    fa.laplacian(lambda x: x @ W[:3], points())
    with pytest.raises(ZeroDivisionError):
        fa.laplacian(lambda x: 1 / 0, points())
    assert dynamo._table_and_owner()[0] is table and table == before
    compiled(fa.laplacian, backend="eager")(lambda x: x @ W[:3], points())
    assert dynamo._table_and_owner()[0] is table and matmul not in table


def test_coordinates_are_scaled_with_torchs_own_rounding():
    x = torch.arange(300, device=DEVICE).view(-1, 3) * 0.1
    for model in lambda x: (x - 0.3) / 0.1, lambda x: x[:, 1:] / x.new_tensor([0.1, 0.7]):
        assert_identical(fa.laplacian(model, x)[0], model(x))


def test_autocast_gives_the_dtypes_that_the_model_would():
    x, weight = points().float(), W.float()
    with torch.autocast(DEVICE, torch.bfloat16):
        for last in torch.exp, torch.square, torch.sin, nn.Softmax(1), nn.LayerNorm(4).to(DEVICE):
            model = lambda x, last=last: last(x @ weight[:3])  # noqa: E731
            assert fa.laplacian(model, x)[0].dtype is model(x).dtype


def test_the_length_of_a_zero_vector_has_zero_derivatives():
    results = fa.hessian(lambda x: (x - x).norm(dim=-1, keepdim=True), points())
    assert not any(result.any() for result in results)


@pytest.mark.parametrize("square", [lambda r: r**2, torch.square, lambda r: r * r])
def test_a_squared_length_is_smooth_at_the_origin(square):
    x = 0 * points(3, 2)
    value, slopes, second = fa.laplacian(lambda x: 1 - square(x.norm(dim=-1, keepdim=True)), x)
    assert_identical([value, slopes, second], [value * 0 + 1, slopes * 0, value * 0 - 4])


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.norm(dim=-1, keepdim=True).cos(),
        lambda x: torch.linalg.vector_norm(x, dim=-1)[:, None] ** 2,
        lambda x: (x * x).norm(dim=-1, keepdim=True),
        lambda x: (x**4).sqrt(),
        lambda x: (x.clamp(min=-1) ** 2).sqrt(),
    ],
)
def test_a_second_derivative_that_is_lost_at_the_origin_is_not_finite(model):
    assert not fa.laplacian(model, 0 * points(3, 2))[2].isfinite().any()


BRANCHES = {
    "clamp": lambda s: s.clamp(min=0).sqrt(),
    "relu": lambda s: (2 * s.relu()) ** 1.5,
    "where": lambda s: torch.where(s > 0, s, 0.0)[:, :2].pow(0.5).repeat(1, 2),
    "a bump": lambda s: (-1 / s.clamp(min=0)).exp(),
    "a logarithm": lambda s: s.clamp_min(0).log().sigmoid(),
    "a box's distance": lambda s: (s - 1).relu().square().sum(1, keepdim=True).sqrt(),
    "the same by a norm": lambda s: (s - 1).relu().norm(dim=1, keepdim=True),
    "maximum": lambda s: torch.maximum(s, 0 * W.detach()).sqrt(),
    "a reduction": lambda s: s.relu().max(1).values[:, None] + s.relu().min(1, True).values,
    "acos": lambda s: (2 * s).clamp(-1, 1).acos(),
    "padding": lambda s: torch.cat([s[:, :2].exp(), torch.zeros_like(W[:, :2])], 1).sqrt(),
}


@pytest.mark.filterwarnings("ignore:fused-activations has no rule")
@pytest.mark.parametrize("operator", ["laplacian", "hessian"])
@pytest.mark.parametrize("name", BRANCHES)
def test_an_infinite_slope_after_a_branch_that_was_not_taken(backend, name, operator):
    model = on_features(lambda h: h + BRANCHES[name](h - 0.3))
    assert_right(model, points(COUNT, 3), operator, [W])


def test_what_where_does_not_choose_has_no_effect():
    x = -points().abs()
    actual = fa.laplacian(lambda x: torch.where(x > 0, x.sqrt(), x * x), x)
    assert_identical(actual, fa.laplacian(torch.square, x))


def mirrored(h):
    plus, minus = torch.cat([h, -h]).exp().chunk(2)
    return plus * minus.sin()


GENERIC = {
    "atan2": lambda h: torch.atan2(h, 2 + h.flip(1) * W),
    "slogdet": lambda h: torch.linalg.slogdet(h.view(-1, 2, 2)).logabsdet[:, None],
    "max": lambda h: h.max(1, keepdim=True).values ** 2,
    "logsumexp": lambda h: torch.logsumexp(h.T, 0)[:, None],
    "addcmul": lambda h: torch.addcmul(h, tensor1=h, tensor2=W),
    "pow": lambda h: (h + 3) ** h,
    "normalize": F.normalize,
    "conv1d": lambda h: F.conv1d(h[:, None], W[None, :1, :2])[:, 0].sin(),
    "rrelu": lambda h: (torch.manual_seed(0), F.rrelu(h, training=True) ** 2)[1],
    "erfc_": lambda h: (h * 2).erfc_(),
    "__getitem__": lambda h: h[torch.arange(COUNT, device=DEVICE), h.argmax(1)][:, None].exp(),
}


@pytest.mark.parametrize("name", GENERIC)
def test_a_call_without_a_rule_is_right_and_warns_once(name):
    private("_runtime.backends")._warned.clear()
    with one_warning(f"no rule for \\S*{name} "):
        for operator in OPERATORS:
            assert_right(on_features(GENERIC[name]), points(COUNT, 3), operator, [W])


@pytest.mark.filterwarnings("ignore:fused-activations has no rule")
@pytest.mark.parametrize("function", [mirrored, lambda h: (torch.exp(1j * h) ** 2).real])
def test_several_calls_without_rules(function):
    assert_right(on_features(function), points(COUNT, 3), "hessian", [W])


@pytest.mark.filterwarnings("ignore:fused-activations has no rule")
def test_a_call_whose_backward_takes_the_logarithm_of_its_gradient():
    x = points(COUNT, 3)
    expected = nested_hessian(lambda x: x.exp().cumsum(1).log(), x)[:2]
    torch.testing.assert_close(fa.laplacian(lambda x: x.logcumsumexp(1), x)[:2], expected)


@pytest.mark.filterwarnings("ignore:fused-activations has no rule")
def test_a_call_without_a_rule_may_come_again_in_another_dtype():
    """Only the sign of a complex determinant has derivatives."""

    def parts(matrices):
        sign, logarithm = torch.linalg.slogdet(matrices.view(-1, 2, 2))
        return torch.stack([(sign + 0j).imag, logarithm], 1)

    for function in parts, lambda h: parts(h + 1j * h.cos()), parts:
        assert_right(on_features(function), points(COUNT, 3), "hessian")


@pytest.mark.filterwarnings("ignore:fused-activations has no rule")
def test_a_call_without_a_rule_may_come_again_with_other_keywords():
    x = points(COUNT, 3)
    assert_right(on_features(lambda h: torch.roll(h, shifts=0, dims=1)), x)
    assert_right(on_features(lambda h: torch.roll(h, shifts=1, dims=1)), x)
    with pytest.raises(ValueError, match="roll mixes different points"):
        fa.laplacian(on_features(lambda h: torch.roll(h, dims=0, shifts=1)), x)


@pytest.mark.filterwarnings("ignore:fused-activations has no rule")
def test_the_generic_path_in_other_modes():
    model, x = on_features(GENERIC["atan2"]), points(COUNT, 3)
    expected = fa.laplacian(model, x, weights=[1, 2, 3])
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            actual = fa.laplacian(model, x, weights=[1, 2, 3])
        assert_identical(actual, expected)
        assert not any(result.requires_grad for result in actual)
    broken_up = torch.compile(fa.laplacian, backend="eager")
    torch.testing.assert_close(broken_up(model, x, weights=[1, 2, 3]), expected)
    x.requires_grad_()
    operator = lambda x: fa.laplacian(model, x)[2]  # noqa: E731
    assert torch.autograd.gradcheck(operator, x, check_forward_ad=True, fast_mode=True)
    slope = torch.func.grad(lambda x: operator(x).sum())(x)
    torch.testing.assert_close(slope, torch.autograd.grad(operator(x).sum(), x)[0])


def assigned_across(h):
    h = h * 1
    h[:, :] = h.T.clone()
    return h


MIXING = [
    ("BatchNorm in training", lambda h: on_device(nn.BatchNorm1d(4))(h)),
    ("mean", lambda h: h - h.mean(0)),
    ("sum", lambda h: h / h.sum()),
    ("max", lambda h: h / h.max()),
    ("std", lambda h: h / h.std(0)),
    ("softmax", lambda h: h.softmax(0)),
    ("flip", lambda h: h.flip(0)),
    ("roll", lambda h: h.roll(1, 0)),
    ("cumsum", lambda h: h.cumsum(0)),
    ("__getitem__", lambda h: h - h[0]),
    ("__getitem__", lambda h: h[[1, 0, 2, 3]]),
    ("add", lambda h: h + h.T),
    ("mul", lambda h: (h[:, None] * h).sum(1)),
    ("cat", lambda h: torch.cat([h[..., None], h.T[..., None]], -1).sum(-1)),
    ("matrix product", lambda h: W @ h),
    ("matrix product", lambda h: h.T @ W),
    ("matrix product", lambda h: h @ h.T),
    ("layer_norm", lambda h: F.layer_norm(h, (COUNT, 4))),
    ("attention", lambda h: F.scaled_dot_product_attention(h, h, h)),
    ("assignment", assigned_across),
    ("the model", lambda h: h.T),
]


@pytest.mark.parametrize("name, function", MIXING)
def test_mixing_points_is_an_error_that_names_the_operation(name, function):
    with pytest.raises(ValueError, match=f"{name}.* mixes different points"):
        fa.laplacian(on_features(function), points(COUNT, 3))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x


def stored(h):
    out = torch.zeros(h.shape, dtype=h.dtype, device=h.device)
    out[:, 0] = h[:, 0]
    return out + h


def added_to_a_view(h):
    out = torch.zeros(h.shape, dtype=h.dtype, device=h.device)
    out[:, :2].add_(h[:, :2])
    return out + h


def changed_without_gradients(h):
    with torch.no_grad():
        h.clamp_(0, 1)
    return h


def written_through_data(h):
    h.data.clamp_(0, 1)
    return h


def with_inner_gradient(h):
    return torch.autograd.grad(h.sin().sum(), h, create_graph=True)[0]


ESCAPES = [
    ("Tensor.numpy takes the model's value out", lambda h: torch.from_numpy(h.numpy())),
    ("Tensor.__array__ takes", lambda h: np.asarray(h)),
    ("ufunc", lambda h: np.sin(h)),
    ("torch.as_tensor, .* takes the model's value out", torch.as_tensor),
    ("torch.tensor .* takes the model's value out", lambda h: torch.tensor([h, h])),
    ("torch.autograd.grad takes the model's value out", with_inner_gradient),
    ("Tensor.backward takes the model's value out", lambda h: h.mean().backward()),
    ("writing to its detach", written_through_data),
    ("as_strided reads memory", lambda h: h[:, 1:].as_strided((COUNT, 4), (4, 1), 0)),
    (
        "third derivative of .*native_layer_norm",
        lambda h: torch.native_layer_norm(h, [4], None, None, 1),
    ),
    ("Tensor.tolist takes", lambda h: h.tolist()),
    ("Tensor.item takes", lambda h: h * h.item()),
    ("Tensor.__float__ takes", lambda h: h * float(h)),
    ("sin with out= takes", lambda h: torch.sin(h, out=torch.empty(0))),
    ("view with a dtype", lambda h: h.view(torch.int64)),
    ("through Doubled, which is a custom autograd Function", Doubled.apply),
    ("__setitem__ writes to a plain tensor", stored),
    ("copy_ writes to a plain tensor", lambda h: W.detach().clone().copy_(h)),
    ("in-place operation writes to a plain tensor", added_to_a_view),
    ("clamp_ under no_grad", changed_without_gradients),
    ("torch.func", torch.vmap(torch.sin)),
    ("cannot be nested", lambda h: fa.laplacian(torch.sin, h)[2]),
    ("must return one tensor computed from x, got Tensor, which", lambda h: h.detach()),
    ("must return one tensor computed from x, got tuple", lambda h: (h, h)),
]


@pytest.mark.parametrize("message, function", ESCAPES)
def test_no_derivative_is_lost_silently(message, function):
    with pytest.raises(TypeError, match=message):
        fa.laplacian(on_features(function), points(COUNT, 3))


def wave(x):
    return x.sin()


@pytest.mark.skipif(not HAS_JIT, reason="This torch has no TorchScript")
def test_scripted_code_is_named():
    with pytest.raises(TypeError, match="scripted code.*TorchScript said: wave"):
        fa.laplacian(torch.jit.script(wave), points())


def test_quantising_is_an_error():
    with pytest.raises(RuntimeError, match="gated_fp8 is for inference only"):
        fa.laplacian(lambda x: fa.gated_fp8(x, x), points())


@pytest.mark.filterwarnings("ignore:fused-activations has no rule")
@pytest.mark.parametrize("name", ["sort", "cummax"])
def test_choosing_among_the_points_is_an_error_though_it_has_once_been_harmless(name):
    x, model = points().sort(0).values, lambda x: getattr(x, name)(0).values
    fa.laplacian(model, x)
    with pytest.raises(ValueError, match=f"{name} mixes different points"):
        fa.laplacian(model, x.flip(0))


def test_a_value_kept_from_another_call_is_an_error():
    kept = []
    model = lambda x: kept.append(x) or x + kept[0]  # noqa: E731
    fa.laplacian(model, points())
    with pytest.raises(RuntimeError, match="add got values from two calls"):
        fa.laplacian(model, points())


def test_every_rule_has_a_function_of_torchs():
    table = private("_jets.rules.table")
    assert set(table._RULES) - set(table._NAMES.values()) == {"activated", "with_item"}
