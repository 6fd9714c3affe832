"""torch.compile, torch.export, fake tensors, and the operations that we register."""

import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from models import assert_same, build, results, wide_tensors_kept
from reference import CAPPED, ENTRY_POINTS, EVERY_OPTION, relative_error
from support import (
    DEVICE,
    assert_identical,
    compiled,
    exhaustive,
    fa,
    falls_back,
    needs_triton,
    private,
    randn,
    tensor,
    triton_only,
    value_and_grads,
)

MLP = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)).to(DEVICE)
WEIGHT = randn(3, 8)


def restored(q, scale):
    return q.float().sum(-1) * scale.sum()


def wide(x):
    return x.detach().repeat(1, 2)


def codes(q, scales):
    return q.sum(-1) + scales.float().sum(-1)


def of_one(function, arity=1):
    return lambda m, a, b: function(*(a, b)[:arity])


# Each takes two tensors of 8 columns.
CALLS = {
    "entry points": [of_one(function, arity) for function, _, arity in ENTRY_POINTS.values()],
    "modules": [of_one(getattr(fa.te, name)()) for name in fa.te.__all__ if "Scaled" not in name]
    + [of_one(getattr(fa.layers, name)()) for name in fa.layers.__all__ if "MLP" not in name],
    "others": [
        lambda m, a, b: fa.gated_linear(a, b, m.weight, m.bias, EVERY_OPTION),
        lambda m, a, b: fa.gated_linear(a, a, b[:2]),
        lambda m, a, b: fa.gated_linear(a, b.detach(), m.weight),
        lambda m, a, b: torch.cat([y.flatten(1) for y in fa.laplacian(m.mlp, a, [1, 2])], 1),
        lambda m, a, b: fa.gated(a, b[0]),
        lambda m, a, b: fa.gated(a, b, CAPPED, row_scale=b[:, 0]),
        lambda m, a, b: m.scaled(a, b[:, 0]),
        lambda m, a, b: a[:, 0] * codes(*fa.gated_quantized(wide(a), wide(b), "nvfp4")),
        lambda m, a, b: fa.gated_packed(a.T, dim=0, layout="gate_last"),
        lambda m, a, b: a[:, 0] * restored(*fa.gated_fp8(a.detach(), b.detach())),
        lambda m, a, b: a[:, 0] * restored(*fa.gated_fp8(a.detach(), b.detach(), group_size=4)),
        lambda m, a, b: a[:, 0] * restored(*fa.gated_fp8(a.detach(), b.detach(), scale=m.scale)),
        lambda m, a, b: a[:, 0] * restored(*fa.gated_fp8(a.detach(), b.detach(), scale=0.01)),
    ],
}
every_kind = pytest.mark.parametrize("kind", CALLS)


class Together(nn.Module):
    """One graph for many calls compiles much sooner than one for each."""

    def __init__(self, kind):
        super().__init__()
        self.calls, self.mlp, self.scaled = CALLS[kind], MLP, fa.te.ScaledSwiGLU(2)
        self.weight, self.bias, self.scale = map(nn.Buffer, (WEIGHT, randn(3), tensor(0.01)))

    def forward(self, *inputs):
        return [call(self, *inputs[2 * i : 2 * i + 2]) for i, call in enumerate(self.calls)]

    def example(self, rows):
        return tuple([randn(rows, 8) for _ in range(2 * len(self.calls))])


def step(function, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    outputs = function(*leaves)
    grads = [torch.ones_like(y).cumsum(0) for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, grads, materialize_grads=True)]


DYNAMIC = [
    ("triton", "others"),
    exhaustive("triton", "entry points"),
    exhaustive("triton", "modules"),
    exhaustive("torch", "others"),
    exhaustive("torch", "entry points"),
]


@pytest.mark.parametrize("backend, kind", DYNAMIC, indirect=["backend"])
def test_every_call_compiles_once_for_all_token_counts(backend, kind):
    eager = Together(kind)
    function = compiled(eager, dynamic=True)
    for rows, stance in (5, "default"), (7, "fail_on_recompile"):
        inputs = eager.example(rows)
        with torch.compiler.set_stance(stance):
            actual = step(function, inputs)
        exact = backend == "triton" and kind != "others"  # Those also add and multiply matrices.
        (assert_identical if exact else assert_same)(actual, step(eager, inputs))


@pytest.mark.parametrize("kind", ["others", exhaustive("entry points"), exhaustive("modules")])
def test_static_shapes_on_the_default_backend(kind):
    eager = Together(kind)
    function, inputs = compiled(eager, dynamic=False), eager.example(2)
    assert_same(step(function, inputs), step(eager, inputs))


@triton_only
def test_one_token_in_inference_mode(backend):
    eager = Together("others")
    eager.calls = [*eager.calls, of_one(fa.SiLUMul.apply, 2), of_one(fa.glu)]
    with torch.inference_mode():
        inputs = eager.example(1)
        assert_same(compiled(eager)(*inputs), eager(*inputs))


@pytest.mark.exhaustive  # The other tests trace the same graphs, and on a GPU use Inductor too.
@triton_only
def test_inductor_keeps_the_accuracy_the_layouts_and_a_multiplier_argument(backend):
    def function(tails, image, other, multiplier):
        return [fa.activate(tails, name) for name in ("sigmoid", "gelu", "gelu_tanh")] + [
            fa.SiLUMul.apply(image, other, multiplier),
            fa.gated(other[0, 0], image),
            fa.glu(image, 1),
        ]

    prepared = compiled(function, backend="inductor", dynamic=True)
    for rows, stance in (4, "default"), (7, "fail_on_recompile"):
        tails = tensor(
            [-torch.inf, -20, -6, 20, 1e20, torch.inf, torch.nan, 0, 1, 2, 3][: rows + 4]
        )
        image = randn(rows, 6, 3, 5).to(memory_format=torch.channels_last)
        inputs = tails, image, image.flip(0).contiguous()
        with torch.compiler.set_stance(stance):
            actual = step(partial(prepared, multiplier=0.7), inputs)
        expected = step(partial(function, multiplier=0.7), inputs)
        assert_identical(actual[:6], expected[:6])
        torch.testing.assert_close(actual[6:], expected[6:], rtol=1e-5, atol=1e-30, equal_nan=True)
        assert actual[3].stride() == image.stride()


@pytest.mark.parametrize("kind", ["llama", exhaustive("phi3")])
def test_a_compiled_mlp_keeps_two_wide_tensors_of_three_or_one_with_the_cache(backend, kind):
    mlp = build(kind, torch.bfloat16, intermediate_size=256).model.layers[0].mlp
    if backend == "torch":
        assert wide_tensors_kept(compiled(mlp)) == 3
    for cache, expected in (False, 2), (True, 1):
        fa.fuse(mlp, cache_quantized_input=cache)
        assert wide_tensors_kept(compiled(mlp)) == pytest.approx(expected, rel=0.01)


def test_the_cache_and_autocast_and_checkpointing(backend):
    module = fa.te.GEGLU(cache_quantized_input=True)

    def function(gate, up, weight):
        with torch.autocast(DEVICE, torch.float16):
            cached = fa.gated_linear(gate, up, weight, cache_quantized_input=True)
            recomputed = checkpoint(fa.gated_linear, up, gate, weight, use_reentrant=False)
            return cached, recomputed, module(gate)

    inputs = randn(3, 8, 128).unbind()
    actual, expected = step(compiled(function), inputs), step(function, inputs)
    assert [x.dtype for x in actual] == [x.dtype for x in expected]
    assert max(map(relative_error, actual[:3], expected[:3])) < 2**-9
    assert max(map(relative_error, actual, expected)) < 2**-4


class Launches(TorchDispatchMode):
    """Lists the arguments with which a graph calls our operation."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is private("_ops").ops.launch.default:
            self.calls.append(args)
        return operation(*args, **(kwargs or {}))


def recorded(graphs):
    """A backend that lists the arguments of each of our operations in Dynamo's graphs."""

    def backend(graph, inputs):
        ours = [n for n in graph.graph.nodes if n.target is private("_ops").ops.call.default]
        graphs.append([node.args for node in ours])
        return graph

    return backend


@pytest.mark.parametrize("kind", ["gpt-oss", *map(exhaustive, ["llama", "phi3", "gpt2"])])
def test_a_fused_model_compiles_as_one_graph(kind):
    settings = {"experts_implementation": "batched_mm"} if kind == "gpt-oss" else {}
    model, graphs = build(kind, use_cache=False, **settings).eval(), []
    tokens = torch.randint(32, (2, 5), device=DEVICE)
    expected = model(tokens).logits
    fa.fuse(model)
    assert_same([compiled(model, backend=recorded(graphs))(tokens).logits], [expected])
    assert [len(calls) for calls in graphs] == [2]


@triton_only
def test_a_fused_model_trains_compiled_for_every_length(backend):
    plain, fused = (build("llama", use_cache=False, num_hidden_layers=1) for _ in range(2))
    fa.fuse(fused)
    fused = compiled(fused, dynamic=True)
    for length, stance in (5, "default"), (7, "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert_same(results(fused, length), results(plain, length))


def test_layers_share_compiled_code_until_one_changes():
    model, graphs, x = build("llama"), [], randn(3, 16)
    fa.fuse(model)
    mlps = [layer.mlp for layer in model.model.layers]
    run = compiled(lambda mlp, x: mlp(x), backend=recorded(graphs))
    for change in None, nn.GELU(), nn.Mish():
        mlps[1].act_fn = change or mlps[1].act_fn
        for mlp in mlps:
            torch.testing.assert_close(run(mlp, x), type(mlp).forward(mlp, x))
    assert [len(calls) for calls in graphs] == [1, 1, 0]
    assert '"silu"' in graphs[0][0][1] and '"gelu"' in graphs[1][0][1]


@needs_triton
def test_compiled_code_follows_use_backend_from_outside_and_inside():
    def function(x):
        with fa.use_backend("triton"):
            inside = fa.backend(x)
        return fa.gelu(x), inside, fa.backend(x)

    prepared = compiled(function)
    for name in "torch", "triton", "torch":
        with fa.use_backend(name):
            out, *names = prepared(tensor([-8.0]))
        assert names == ["triton", name]
        assert (out.item() == pytest.approx(-4.9767685e-15, rel=1e-4, abs=0)) == (name == "triton")


def test_transforms_and_subclasses_compile_as_the_plain_expression():
    class Tagged(torch.Tensor):
        pass

    def function(activation, x, tagged):
        slopes = torch.vmap(torch.func.grad(activation))(x)
        return slopes, torch.func.jvp(activation, (x,), (x,))[1], activation(tagged)

    inputs = randn(4), randn(4).as_subclass(Tagged)
    actual = compiled(function, backend="eager")(fa.silu, *inputs)
    torch.testing.assert_close(actual, function(F.silu, *inputs))


@pytest.mark.exhaustive
@triton_only
def test_compiled_autograd(backend):
    inputs = [x.requires_grad_() for x in randn(4, 4, 4).unbind()]
    x, gate, up, down = inputs
    experts = torch.tensor([[0], [1], [1], [0]], device=DEVICE)

    def loss():
        out = fa.gated_linear(x, gate, down) + fa.gelu(x) + fa.mlp(x, up, down)
        for keep in "projections", "input":
            out = out + fa.gated_mlp(x, gate, up, down, keep=keep)
        stacks = torch.cat([gate, up]).expand(2, 8, 4), down.expand(2, 4, 4)
        return (out + fa.gated_experts(x, experts, gate[:, :1], *stacks)).sum()

    expected, out = torch.autograd.grad(loss(), inputs), loss()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        out.backward()
    torch.testing.assert_close([x.grad for x in inputs], list(expected))


def test_bad_input_raises_the_same_error():
    torch.compiler.reset()
    with pytest.raises(ValueError, match="gate and up must have shapes that broadcast"):
        torch.compile(fa.silu_mul, backend="aot_eager")(randn(3), randn(4))


@triton_only
def test_our_operations_are_in_the_builds_namespace_and_pass_opcheck(backend):
    ops, calls = private("_ops").ops, []
    assert ops.launch.default.namespace == ops.call.default.namespace == fa.__name__

    def keep_arguments(graph, inputs):
        class Keeper(torch.fx.Interpreter):
            def call_function(self, target, args, kwargs):
                if target is ops.call.default:
                    calls.append(
                        ([x.detach().requires_grad_(x.requires_grad) for x in args[0]], args[1])
                    )
                return super().call_function(target, args, kwargs)

        return Keeper(graph).run

    def function(a, b):
        jet = fa.laplacian(MLP, a)[2]
        return fa.gated_linear(a, b, WEIGHT), fa.glu(a), jet, fa.gated(a.T, b[0, 0])

    inputs = randn(2, 3, 8).unbind()
    prepared = compiled(function, backend=keep_arguments)
    step(prepared, inputs)
    with Launches() as launches:
        for tensors, task in calls:
            step(lambda *xs, task=task: ops.call(list(xs), task), tensors)
    assert (len(calls), len(launches.calls)) == (5, 10)  # The network takes two.
    for arguments in calls:
        torch.library.opcheck(ops.call, arguments)
    for arguments in launches.calls:
        torch.library.opcheck(ops.launch, arguments)

    calls.clear()
    compiled(fa.gated_fp8, backend=keep_arguments)(*inputs, group_size=4)
    with Launches() as launches:
        ops.call(*calls[0])
    torch.library.opcheck(ops.call, calls[0])
    torch.library.opcheck(ops.launch, launches.calls[0])


@pytest.mark.parametrize(
    "kind, strict", [*((kind, False) for kind in CALLS), exhaustive("others", True)]
)
def test_an_export_holds_only_torchs_operations_and_serves_every_token_count(kind, strict):
    module = Together(kind)
    example, tokens = module.example(5), torch.export.Dim("tokens", min=3)
    shapes = (tuple({0: tokens} for _ in example),)
    program = torch.export.export(module, example, dynamic_shapes=shapes, strict=strict)
    assert fa.__name__ not in str([node.target for node in program.graph.nodes])
    inputs = module.example(7)
    assert_same(program.module()(*inputs), module(*inputs))


def test_a_strict_export_of_laplacian_runs_the_layers_hooks():
    module = Together("others")
    module.calls = [lambda m, a, b: fa.laplacian(m.mlp, a)[2] + b]
    module.mlp = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.GELU(), nn.Linear(8, 1)))
    module.to(DEVICE).mlp[0].register_forward_hook(lambda layer, inputs, output: 2 * output)
    inputs = module.example(5)
    program = torch.export.export(module, inputs, strict=True)
    assert_same(program.module()(*inputs), module(*inputs))


def test_a_fused_model_is_exported_saved_and_loaded():
    model, stored = build("llama", use_cache=False).eval(), io.BytesIO()
    tokens = torch.randint(32, (2, 5), device=DEVICE)
    expected = model(tokens).logits
    fa.fuse(model)
    program = torch.export.export(model, (tokens,), {"return_dict": False})
    torch.export.save(program, stored)
    assert_same(torch.export.load(stored).module()(tokens, return_dict=False), [expected])


@falls_back
@every_kind
def test_fake_tensors(kind):
    module = Together(kind)
    inputs = module.example(5)
    expected = [(x.shape, x.dtype, x.device) for x in step(module, inputs)]
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        actual = step(module, map(mode.from_tensor, inputs))
    assert [(x.shape, x.dtype, x.device) for x in actual] == expected


def test_meta_tensors():
    for kind in "entry points", "modules":
        module = Together(kind)
        inputs = module.example(5)
        actual = step(module, [x.to("meta") for x in inputs])
        assert [x.shape for x in actual] == [x.shape for x in step(module, inputs)]
    x = torch.empty(5, 8, device="meta")
    assert [y.shape for y in value_and_grads(fa.gated_linear, [x, x, x])] == [(5, 5)] + [(5, 8)] * 3
    assert [y.shape for y in fa.gated_fp8(x, x, group_size=4)] == [(5, 8), (5, 2)]
    assert fa.laplacian(nn.Sequential(nn.SiLU()), x)[1].shape == (5, 8, 8)


def test_a_token_count_that_depends_on_the_data(backend):
    """As an expert's does."""

    def function(x, weight):
        rows = x[(x[:, 0] > 0).nonzero()[:, 0]]
        return [fa.gated_packed(rows).sum(0), fa.gated_linear(rows, rows.cos(), weight).sum(0)]

    inputs = randn(9, 8), WEIGHT
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same(step(compiled(function), inputs), step(function, inputs))
