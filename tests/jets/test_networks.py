"""The networks that people train, and the ways in which they wrap them."""

import copy
import importlib.util
import os

import pytest
import torch
import torch.nn.functional as F
from jet_checks import OPERATORS, assert_right, on_device, points, with_gradients
from pinns import NETWORKS, Modified, Plain, nested_hessian
from torch import nn
from torch.utils.checkpoint import checkpoint

from oracles import TRUE
from reference import EVERY_OPTION
from support import (
    ACTIVATIONS,
    DEVICE,
    assert_identical,
    compiled,
    exhaustive,
    fa,
    in_fresh_process,
    torch_is_exhaustive,
    triton_only,
)


def network(name, *leading):
    model = on_device(NETWORKS[name]())
    return model, points(*leading, getattr(model, "coordinates", 3))


@pytest.mark.parametrize("name", NETWORKS)
def test_the_usual_architectures(backend, name):
    assert_right(*network(name, 5))


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("operator", OPERATORS[1:])
def test_every_operator_with_leading_dimensions(name, operator):
    assert_right(*network(name, 2, 3), operator)


@pytest.mark.parametrize("operator", OPERATORS[1:])
def test_every_operator_through_every_kind_of_leaf(backend, operator):
    """Planes, an affine function, a row, a field and a number meet in one kernel."""
    model, field = on_device(Plain(depth=2)), points(19, 6).requires_grad_()

    def function(x):
        z = model.hidden[0](x)
        return model.last(model.hidden[1](z.sin()).tanh() * z.cos() * field + 0.3)

    assert_right(function, points(19, 3), operator, [field, *model.parameters()])


@pytest.mark.skipif(not importlib.util.find_spec("deepxde"), reason="DeepXDE is not installed")
@in_fresh_process(DDE_BACKEND="pytorch")
def test_deepxde():
    import deepxde as dde

    dde.config.set_default_float("float64")
    for net in (
        dde.nn.FNN([5, 8, 8, 2], "tanh", "Glorot normal"),
        dde.nn.FNN([5, 8, 8, 2], ["sin", "swish", "tanh"], "Glorot normal"),
        dde.nn.PFNN([5, [4, 4], 6, [3, 3], 2], "tanh", "Glorot normal"),
    ):
        net.apply_feature_transform(lambda x: torch.cat([x, torch.sin(3 * x[:, :2])], dim=1))
        net.apply_output_transform(lambda x, y: x[:, 0:1] * (1 - x[:, 0:1]) * y + x[:, 1:2] ** 2)
        x = points().requires_grad_()
        assert_right(on_device(net), x)
        u = net(x)
        theirs = sum(dde.grad.hessian(u, x, component=1, i=i, j=i) for i in range(3))
        torch.testing.assert_close(fa.laplacian(net, x)[2][:, 1:], theirs)


def test_hooks_run_and_what_they_return_counts():
    model = on_device(Plain())
    before = model(points(1, 3) * 0)
    model.hidden[1].register_forward_pre_hook(lambda module, args: args[0].sin())
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: 2 * out):
        assert not torch.allclose(model(points(1, 3) * 0), before)
        assert_right(model)


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
def test_parametrisations():
    model = on_device(Plain())
    nn.utils.parametrizations.weight_norm(model.hidden[0])
    nn.utils.parametrizations.orthogonal(model.hidden[1])
    nn.utils.weight_norm(model.hidden[2])
    nn.utils.spectral_norm(model.last)
    assert_right(model.eval())


@in_fresh_process(ranks=2, CUDA_VISIBLE_DEVICES="")
def test_distributed_data_parallel_synchronises_the_gradients():
    store, rank = f"file://{os.environ['SHARED']}/store", int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    for options in {}, {"find_unused_parameters": True}, {"static_graph": True}:
        torch.manual_seed(0)
        model = on_device(nn.Sequential(Modified(), nn.Tanh()))
        wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(model), **options)
        for _ in range(3):
            x = points(2, 5, 3)
            wrapped.zero_grad()
            fa.laplacian(wrapped, x[rank])[2].square().mean().backward()
            loss = nested_hessian(model, x)[2].diagonal(0, -2, -1).sum(-1).square().mean()
            expected = torch.autograd.grad(loss, list(model.parameters()))
            torch.testing.assert_close([p.grad for p in wrapped.parameters()], list(expected))


class SwiGLU(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(3, 8), nn.Linear(3, 8), nn.Linear(8, 2)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def test_a_fused_model(backend):
    model = on_device(nn.Sequential(SwiGLU(), nn.Linear(2, 4), nn.SiLU(), nn.Linear(4, 1)))
    x = points()
    expected = fa.laplacian(model, x)
    assert len(fa.fuse(model).fused) == 2
    assert_identical(fa.laplacian(model, x), expected)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_our_activations_and_their_derivatives(backend, name):
    module = fa.Activation(name)
    assert_right(lambda x: module(3 * x), plain=lambda x: TRUE[name](3 * x))
    assert_right(lambda x: fa.derivative(3 * x, name, 2) + x)


@pytest.mark.parametrize(
    "module, name, parameter",
    [
        (nn.Softplus(beta=100, threshold=50), "softplus", {"beta": 100}),
        (nn.LeakyReLU(0.2), "leaky_relu", {"negative_slope": 0.2}),
        (nn.Threshold(0.3, 0), "fatrelu", {"threshold": 0.3}),
        (lambda x: TRUE["situ"](x, beta=0.5), "situ", {"beta": 0.5}),
        (lambda x: TRUE["quick_gelu"](x, alpha=3), "quick_gelu", {"alpha": 3}),
    ],
)
def test_activations_with_a_parameter(backend, module, name, parameter):
    first, last = (nn.Linear(*sizes).to(DEVICE, torch.float64) for sizes in ((3, 8), (8, 2)))
    ours, plain = (
        lambda x, f=f: last(f(first(x)).square())
        for f in (fa.Activation(name, **parameter), module)
    )
    assert_right(ours, plain=plain, sources=[first.weight])
    assert_right(plain, sources=[first.weight])


@triton_only
def test_torchs_softplus_is_one_kernel_for_any_beta(backend, launches):
    model = nn.Sequential(nn.Linear(3, 8), nn.Softplus(beta=100)).to(DEVICE)
    x = points().float()
    actual = fa.laplacian(model, x)
    assert sum(launches.values()) == 1
    model[1] = fa.Activation("softplus", beta=100)
    assert_identical(actual, fa.laplacian(model, x))


def test_a_derivative_beyond_the_kernels_orders(backend):
    assert_right(lambda x: fa.derivative(x, "sigmoid", 7))


OURS = {
    "sigmoid": lambda x, w: fa.sigmoid(x) + fa.silu(x) * fa.gelu(x),
    "gated": lambda x, w: fa.gated(3 * x, 2 * x.flip(-1), EVERY_OPTION),
    "a constant gate": lambda x, w: fa.silu_mul(w[0], x),
    "packed": lambda x, w: fa.gated_packed(x, "tanh", layout="interleaved") * fa.glu(x),
    "Functions": lambda x, w: fa.SiLUMul.apply(x, w[0], 2.0) + fa.FusedSiLU_deriv_1.apply(x),
    "gated_linear": lambda x, w: fa.gated_linear(x, x.sin(), w, w[0]),
    "mlp": lambda x, w: fa.mlp(x, w, w.T, up_bias=w[0]),
    "gated_mlp": lambda x, w: fa.gated_mlp(x, w, w.cos(), w.T, down_bias=w[1]),
    "te": lambda x, w: fa.te.SwiGLU()(x) + fa.te.GEGLU()(x) + fa.te.GELU()(x)[:, :2],
    "layers": lambda x, w: fa.layers.SiluAndMul()(x),
}


@pytest.mark.parametrize("name", OURS)
def test_our_own_functions_and_modules(name):
    weight = points(4, 4).requires_grad_()
    assert_right(lambda x: OURS[name](x, weight), points(5, 4), sources=[weight])


def test_a_checkpoint_recomputes_the_same_though_its_input_is_used_again(backend):
    model = on_device(Plain())

    def function(x, call=checkpoint):
        h = model.hidden[0](x).tanh()
        inner = call(lambda h: model.hidden[1](h).tanh() * h.exp(), h, use_reentrant=False)
        return model.last(inner) + model.hidden[2](h)[:, :2]

    plain = lambda x: function(x, lambda f, h, use_reentrant: f(h))  # noqa: E731
    assert_right(function, sources=model.parameters(), plain=plain)


@pytest.mark.parametrize(
    "name, operator",
    [
        exhaustive("modified", "matrix"),
        ("hard constraints", "dims"),
        exhaustive("potential", "laplacian"),
    ]
    + [("deeponet", "hessian"), exhaustive("fourier", "diagonal")],
)
def test_it_compiles_as_one_graph(name, operator):
    if name in ("hard constraints", "potential") and torch.__version__ < "2.11":
        pytest.skip("This Dynamo may not trace a unary minus")

    class Compiled:
        laplacian, hessian = map(staticmethod, map(compiled, [fa.laplacian, fa.hessian]))

    assert_right(*network(name, 5), operator, fa=Compiled)


@torch_is_exhaustive
def test_one_compiled_graph_serves_every_number_of_points(backend):
    model = on_device(Plain(depth=2))
    function = compiled(lambda x: fa.laplacian(model, x, weights=[1, -2.5, 0]), dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for x in points(7, 3), points(11, 3):
            results = function(x), fa.laplacian(model, x, weights=[1, -2.5, 0])
            torch.testing.assert_close(*[with_gradients(r, [*model.parameters()]) for r in results])


def test_a_model_that_has_been_compiled_on_its_own():
    model = on_device(Plain(depth=2))
    assert_right(torch.compile(model, backend="aot_eager"), plain=model)


@pytest.mark.skipif(DEVICE != "cuda", reason="It needs a GPU")
@pytest.mark.parametrize("name", NETWORKS)
def test_a_training_step_in_a_cuda_graph(name):
    model, x = network(name, 64)
    twin, weights = copy.deepcopy(model), [1.0, *[-4.0] * (x.shape[-1] - 1)]

    def stepper(model):
        optimizer = torch.optim.Adam(model.parameters(), capturable=True)

        def step():
            optimizer.zero_grad()
            loss = fa.laplacian(model, x, weights=weights)[2].square().mean()
            (third,) = fa.partials(model, x, [{(0, 0, 2): x[:, 0], (2, 2, 2): 0.5}])
            (loss + fa.hessian(model, x)[2].square().mean() + third.mean()).backward()
            optimizer.step()

        return step

    step, eager_step, graph = stepper(model), stepper(twin), torch.cuda.CUDAGraph()
    step(), eager_step()
    with torch.cuda.graph(graph):
        step()
    for _ in range(3):
        x.normal_()
        graph.replay(), eager_step()
    torch.testing.assert_close(list(model.parameters()), list(twin.parameters()))
