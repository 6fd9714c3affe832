"""`gated_mlp` and `mlp`: the logic that all kernels and backends share."""

import gc
import itertools
import sys
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from mlps import KINDS, operands, ours, plain, true
from reference import CAPPED, EVERY_OPTION, assert_as_accurate_as_plain, relative_error
from support import (
    ACTIVATIONS,
    DEVICE,
    ON_GPU,
    assert_identical,
    bytes_of,
    compiled,
    fa,
    forget_plans,
    private,
    randn,
    tensors_kept,
    torch_is_exhaustive,
    torch_only,
    triton_is_exhaustive,
    triton_only,
    value_and_grads,
)

assert_close = partial(torch.testing.assert_close, rtol=1e-11, atol=1e-11)
every_kind = pytest.mark.parametrize("kind", KINDS)
# For tests that make many calls, which would be slow under the interpreter.
each_backend_on_a_gpu = pytest.mark.parametrize(
    "backend", ["torch", *["triton"] * ON_GPU], indirect=True
)


@pytest.fixture
def tile(monkeypatch):
    """Sets the tokens in a tile."""
    return partial(monkeypatch.setattr, private("_mlp.tiles"), "TILE_TOKENS")


@pytest.fixture(params=["projections", "input"])
def keep(request, tile):
    tile(4)
    return request.param


@pytest.mark.parametrize("activation", [*ACTIVATIONS, EVERY_OPTION, CAPPED], ids=str)
def test_it_computes_its_formula(backend, tile, activation):
    tile(4)
    for kind in ["gated"] + ["unary"] * isinstance(activation, str):
        inputs, grad = operands(kind, 2, 3), randn(2, 3, 5, dtype=torch.float64)
        actual = value_and_grads(ours(kind, activation), inputs, grad)
        assert_close(actual, value_and_grads(true(kind, activation), inputs, grad))


@every_kind
@each_backend_on_a_gpu
def test_any_one_or_two_tensors_may_be_trained_alone(backend, keep, kind):
    inputs, grad = operands(kind, 6), randn(6, 5, dtype=torch.float64)
    expected, places = value_and_grads(plain(kind), inputs, grad), range(len(inputs))
    for trained in [*zip(places), *itertools.combinations(places, 2), places]:
        leaves = [x.detach().requires_grad_(i in trained) for i, x in enumerate(inputs)]
        out = ours(kind, keep=keep)(*leaves)
        grads = torch.autograd.grad(out, [leaves[i] for i in trained], grad)
        assert_close([out, *grads], [expected[0], *(expected[1 + i] for i in trained)])


@pytest.mark.parametrize("given", list(itertools.product([False, True], repeat=3)), ids=str)
def test_each_bias_is_optional(keep, given):
    x, *weights, gate_bias, up_bias, down_bias = operands("gated", 6)

    def with_biases(function):
        def call(*tensors):
            biases = iter(tensors[4:])
            return function(*tensors[:4], *[next(biases) if flag else None for flag in given])

        return call

    inputs = [x, *weights, *itertools.compress([gate_bias, up_bias, down_bias], given)]
    functions = ours("gated", keep=keep), plain("gated")
    assert_close(*(value_and_grads(with_biases(f), inputs) for f in functions))


ARRANGEMENTS = {
    "one dimension": lambda x, g, u, d: (x[0], g, u, d),
    "four dimensions": lambda x, g, u, d: (x.view(2, 1, 3, 4), g, u, d),
    "no tokens": lambda x, g, u, d: (x[:0], g, u, d),
    "no inputs": lambda x, g, u, d: (x[:, :0], g[:, :0], u[:, :0], d),
    "no width": lambda x, g, u, d: (x, g[:0], u[:0], d[:, :0]),
    "no outputs": lambda x, g, u, d: (x, g, u, d[:0]),
    "transposed": lambda *tensors: [x.T.contiguous().T for x in tensors],
    "permuted tokens": lambda x, g, u, d: (x.view(2, 3, 4).transpose(0, 1), g, u, d),
    "expanded": lambda x, g, u, d: (x[:1].expand(6, 4), g[:1].expand(8, 4), u, d),
    "gaps": lambda x, g, u, d: (x[:, ::2], g[1::2, ::2], u[::2, 1:3], d[:, ::2]),
}


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_any_shapes_and_strides(backend, keep, arrangement):
    inputs = ARRANGEMENTS[arrangement](*operands("gated", 6)[:4])
    functions = ours("gated", keep=keep), plain("gated")
    assert_close(*(value_and_grads(f, inputs) for f in functions))
    with torch.no_grad():
        assert_close(*(f(*inputs) for f in functions))


def test_a_transposed_weights_gradient_is_transposed_too(keep):
    x, *weights = operands("gated", 6)[:4]
    weights = [weight.T.contiguous().T for weight in weights]
    grads = value_and_grads(ours("gated", keep=keep), [x, *weights])[2:]
    assert [grad.stride() for grad in grads] == [weight.stride() for weight in weights]


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_weight_may_serve_twice_and_in_two_layers(keep, create_graph):
    x, weight = (t.requires_grad_() for t in operands("gated", 6)[:2])

    def grads(function):
        out = function(function(x, weight, weight, weight.T), weight, weight, weight.T)
        return torch.autograd.grad(out.sin().sum(), [x, weight], create_graph=create_graph)

    assert_close(grads(ours("gated", keep=keep)), grads(plain("gated")))


@every_kind
@pytest.mark.parametrize("keep, share", [("projections", 1), ("fp8", 0.5), ("input", 0)])
def test_what_it_keeps(backend, tile, kind, keep, share):
    tile(16)
    inputs = [x.requires_grad_() for x in operands(kind, 32, width=256, dtype=torch.float16)]
    with tensors_kept() as kept:
        ours(kind, keep=keep)(*inputs)
    wide = (bytes_of(kept + inputs) - bytes_of(inputs)) / (32 * 256 * 2)
    assert wide == pytest.approx(share * (1 if kind == "unary" else 2), rel=0.02)


def test_with_frozen_weights_x_may_be_written_afterwards(tile):
    tile(4)
    x, *parameters = operands("gated", 6, outputs=4)

    def residual(function, x):
        hidden = x * 1
        return hidden.add_(function(hidden, *parameters))

    functions = ours("gated"), plain("gated")
    assert_close(*(value_and_grads(partial(residual, f), [x]) for f in functions))


@every_kind
def test_the_fp8_cache_changes_only_the_gradients_and_little(backend, tile, kind):
    inputs = operands(kind, 64, width=128, dtype=torch.float32)
    actual, exact = (value_and_grads(ours(kind, keep=k), inputs) for k in ("fp8", "projections"))
    assert_identical(actual[0], exact[0])
    assert all(0 < relative_error(*pair) < 2**-4 for pair in zip(actual[1:4], exact[1:4]))
    out = ours(kind, keep="fp8")(inputs[0].requires_grad_(), *inputs[1:])
    with pytest.raises(RuntimeError, match='create_graph=True .*keep="fp8"'):
        torch.autograd.grad(out.sum(), inputs[0], create_graph=True)


@every_kind
@each_backend_on_a_gpu
@pytest.mark.parametrize("narrow", ["nothing", "x", "parameters"])
def test_autocast(backend, keep, kind, narrow):
    x, *parameters = operands(kind, 16, hidden=32, width=64, dtype=torch.float32)
    x = x.half() if narrow == "x" else x
    parameters = [p.half() if narrow == "parameters" else p for p in parameters]

    def twice(function, x, *parameters):  # The second use of a weight finds autocast's cache.
        with torch.autocast(DEVICE, torch.float16):
            with torch.no_grad():
                constant = function(x, *parameters)
            torch.clear_autocast_cache()
            return function(x, *parameters) + F.linear(x, parameters[0])[:, :5] + constant

    functions = ours(kind, keep=keep), plain(kind)
    actual, expected = (value_and_grads(partial(twice, f), [x, *parameters]) for f in functions)
    assert [x.dtype for x in actual] == [x.dtype for x in expected]
    assert max(map(relative_error, actual, expected)) < 2**-9


def test_backward_may_run_under_an_autocast_that_forward_did_not(backend, keep):
    inputs = [x.requires_grad_() for x in operands("gated", 6, dtype=torch.float32)]
    totals = [f(*inputs).sum() for f in (ours("gated", keep=keep), plain("gated"))]
    with torch.autocast(DEVICE, torch.float16):
        actual, expected = (torch.autograd.grad(total, inputs) for total in totals)
    assert max(map(relative_error, actual, expected)) < 2**-8


SAVING_PRODUCTS = partial(
    create_selective_checkpoint_contexts, [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
)
CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "ordinary": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": SAVING_PRODUCTS},
}


@pytest.mark.parametrize("options", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_checkpointing_repeats_no_more_products_than_plain_pytorch(backend, keep, options):
    def step(function):
        inputs = [x.clone().requires_grad_() for x in source]
        with FlopCounterMode(display=False) as counter:
            checkpoint(function, *inputs, **options).backward(grad)
        return [x.grad for x in inputs], counter.get_total_flops()

    source, grad = operands("gated", 6), randn(6, 5, dtype=torch.float64)
    (grads, flops), (expected, plain_flops) = step(ours("gated", keep=keep)), step(plain("gated"))
    assert_close(grads, expected)
    recomputed = 2 * (2 * 6 * 4 * 8) * (keep == "input" and options != CHECKPOINTS["ordinary"])
    assert flops == plain_flops + recomputed
    leaves = [x.clone().requires_grad_() for x in source]
    checkpoint(ours("gated", keep=keep), *leaves, **options).backward(grad)
    assert_close([x.grad for x in leaves], expected)


@every_kind
def test_backward_twice_and_an_output_written_in_place(backend, keep, kind):
    inputs = [x.requires_grad_() for x in operands(kind, 2, 3)]
    copies, total = [x.clone() for x in inputs], ours(kind, keep=keep)(*inputs).mul_(2).sum()
    expected = torch.autograd.grad(2 * plain(kind)(*inputs).sum(), inputs)
    for retain in True, True, False:
        assert_close(torch.autograd.grad(total, inputs, retain_graph=retain), expected)
    with pytest.raises(RuntimeError, match="a second time"):
        torch.autograd.grad(total, inputs)
    assert_identical(inputs, copies)


@every_kind
@each_backend_on_a_gpu
def test_higher_derivatives_in_every_mode(backend, keep, kind):
    inputs = [x.requires_grad_() for x in operands(kind, 5, hidden=2, width=3)]
    function, checks = ours(kind, keep=keep), {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **checks)
    assert_close(*(torch.func.hessian(f, (0, 1))(*inputs) for f in (function, plain(kind))))


@torch_is_exhaustive
@pytest.mark.parametrize("kind, dynamic", [("gated", True), ("unary", False)])
@pytest.mark.parametrize("keep", ["projections", "input"])
def test_it_compiles_and_keeps_as_little(backend, tile, keep, kind, dynamic):
    tile(4)
    function = compiled(ours(kind, keep=keep), dynamic=dynamic)
    for tokens in (7, 11) if dynamic else (7,):
        inputs = [x.requires_grad_() for x in operands(kind, tokens, width=64)]
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 11 else "default"):
            assert_close(*(value_and_grads(f, inputs) for f in (function, plain(kind))))
    with tensors_kept() as kept:
        function(*inputs)
    wide = (bytes_of(kept + inputs) - bytes_of(inputs)) / (tokens * 64 * 8)
    assert wide == (0 if keep == "input" else 1 if kind == "unary" else 2)
    with torch.no_grad():
        assert_close(function(*inputs), plain(kind)(*inputs))


@triton_is_exhaustive
def test_it_compiles_under_autocast(backend, keep):
    def mixed(function, *inputs):
        with torch.autocast(DEVICE, torch.float16):
            return function(*inputs)

    inputs = operands("gated", 6, dtype=torch.float32)
    functions = compiled(partial(mixed, ours("gated", keep=keep))), partial(mixed, plain("gated"))
    actual, expected = (value_and_grads(f, inputs) + [f(*inputs)] for f in functions)
    assert [x.dtype for x in actual] == [x.dtype for x in expected]
    assert max(map(relative_error, actual, expected)) < 2**-8


@every_kind
@torch_only
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_many_tiles_lose_no_accuracy(backend, tile, kind, dtype):
    tile(8)
    inputs, grad = operands(kind, 2048, hidden=16, width=32, dtype=dtype), randn(2048, 5).to(dtype)
    assert_as_accurate_as_plain(ours(kind, keep="input"), plain(kind), true(kind), inputs, grad)


@pytest.mark.parametrize("keep", ["projections", "input"])
def test_float16_may_be_accumulated_in_float16(monkeypatch, tile, keep):
    """cuBLAS then refuses a float32 result, and the CPU always does."""
    tile(4096)
    monkeypatch.setattr(private("_mlp.linear"), "multiplies_into_float32", lambda device: True)
    inputs, grad = (
        operands("gated", 8192, hidden=8, outputs=8, dtype=torch.float16),
        randn(8192, 8).half(),
    )
    exact = value_and_grads(true("gated"), [x.double() for x in inputs], grad.double())
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        actual = value_and_grads(ours("gated", keep=keep), inputs, grad)
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
    assert max(map(relative_error, actual, exact)) < 2**-6


class LargestTensor(TorchDispatchMode):
    """The most elements in any tensor that an operation has made, other than as plain bytes."""

    largest = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.is_floating_point():
            self.largest = max(self.largest, result.numel())
        return result


@every_kind
def test_a_long_input_makes_no_whole_wide_tensor(backend, tile, kind):
    tile(16)
    inputs = operands(kind, 2, 50, width=64)
    with LargestTensor() as peak:
        value_and_grads(ours(kind, keep="input"), inputs)
        ours(kind, keep="input")(*inputs)
    assert peak.largest == 16 * 64 * (2 if kind == "packed" else 1)


@pytest.fixture
def no_garbage(monkeypatch):
    """Triton's interpreter leaves a kernel's tensors in cycles. Our own code must make none."""
    launch = private("_runtime.launch").Launch
    run = launch._run_ordinarily

    def collecting(self, *arguments):
        outputs = run(self, *arguments)
        gc.collect(0)  # With the collector off, every new object is in this generation.
        return outputs

    monkeypatch.setattr(launch, "_run_ordinarily", collecting)
    gc.disable()
    yield
    gc.enable()


def saved_projections(out):
    return out.grad_fn.saved_tensors[:2]


@pytest.fixture
def backprojections(request, monkeypatch, no_garbage):
    """For each backward of a down projection, whether it wrote the gradients over its inputs."""
    module, overwritten = private("_mlp.epilogues").DOWN_BACKWARD, []
    prepare = module.prepare

    def spying(plan, tensors):
        run, count = prepare(plan, tensors), len(plan.settings.needed)

        def spy(tensors):
            results = run(tensors)
            overwritten.append(all(map(torch.Tensor.is_set_to, results[:count], tensors)))
            return results

        return spy

    forget_plans()
    monkeypatch.setattr(module, "prepare", spying)
    request.addfinalizer(forget_plans)
    return overwritten


def large_operands(kind, backend):
    """The torch backend overwrites only tensors that are large enough to be worth it."""
    tokens = 8 if backend == "triton" else 256 if DEVICE == "cpu" else 2**15
    return [x.requires_grad_() for x in operands(kind, tokens, width=256)]


@every_kind
def test_gradients_overwrite_the_projections(backend, tile, backprojections, kind):
    tile(4)
    inputs = large_operands(kind, backend)
    expected = value_and_grads(plain(kind), inputs)
    for function in ours(kind), partial(checkpoint, ours(kind), use_reentrant=False):
        torch.testing.assert_close(value_and_grads(function, inputs), expected)
    assert backprojections == [True, True]


HOLDERS = {
    "the tensor": (lambda x: x, lambda held: held),
    "a view": (lambda x: x.detach()[1:], lambda held: held),
    "the storage": (torch.Tensor.untyped_storage, lambda held: torch.tensor(held.tolist()[:64])),
}


@triton_only
@pytest.mark.parametrize("hold, read", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("hooked", [False, True], ids=["from the graph", "by a hook"])
def test_projections_that_anyone_holds_are_not_written(backend, no_garbage, hold, read, hooked):
    inputs, held = large_operands("gated", backend), []
    if hooked:
        pack = lambda x: held.append(hold(x)) or x.detach()  # noqa: E731
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            out = ours("gated")(*inputs)
    else:
        out = ours("gated")(*inputs)
        held = [hold(x) for x in saved_projections(out)[1:]]  # Only up, and not the gate.
    before = [read(x).clone() for x in held]
    out.sum().backward()
    assert held
    assert_identical([read(x) for x in held], before)


@triton_only
def test_borrowed_memory_is_not_written(backend, no_garbage):
    if DEVICE != "cpu":
        pytest.skip("NumPy holds only the CPU's memory")
    arrays = []

    def pack(x):
        arrays.append(x.detach().numpy().copy())
        return len(arrays) - 1

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda i: torch.from_numpy(arrays[i])):
        out = ours("gated")(*large_operands("gated", backend))
    before = [array.copy() for array in arrays]
    out.sum().backward()
    assert_identical(arrays, before)


@triton_only
def test_the_fp8_cache_is_freed_before_the_gemms_of_backward(backend, no_garbage):
    inputs = [x.requires_grad_() for x in operands("gated", 6)]
    for _ in range(2):  # The second step is a replay.
        out, freed = ours("gated", keep="fp8")(*inputs), []
        cache = [StorageWeakRef(x.untyped_storage()) for x in out.grad_fn.saved_tensors[:4]]

        def spy(frame, event, function, cache=cache, freed=freed):
            if event == "c_call" and function.__name__ == "mm":
                freed.append(all(storage.expired() for storage in cache))

        with torch.autograd.set_multithreading_enabled(False):
            sys.setprofile(spy)
            out.sum().backward()
            sys.setprofile(None)
        assert freed and all(freed)


def test_nothing_outlives_a_step(backend, no_garbage, keep):
    inputs = [x.requires_grad_() for x in operands("gated", 6)]
    out = ours("gated", keep=keep)(*inputs)
    storages = [StorageWeakRef(x.untyped_storage()) for x in (*inputs, *saved_projections(out))]
    out.sum().backward()
    result = weakref.ref(out)
    del inputs, out
    assert result() is None and all(storage.expired() for storage in storages)


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"x": [1.0]}, TypeError, "x must be a torch.Tensor, got list"),
        ({"x": randn()}, ValueError, "x must have at least one dimension, got a 0-d"),
        ({"x": randn(3, 4).long()}, TypeError, "x must be float16.* got torch.int64"),
        ({"x": randn(3, 7)}, ValueError, r"gate_weight must have shape \(8, 7\), to match x of"),
        ({"gate_weight": None}, TypeError, "gate_weight must be a torch.Tensor, got NoneType"),
        ({"gate_weight": randn(8)}, ValueError, r"gate_weight must be a matrix, got shape \(8,\)"),
        ({"up_weight": randn(7, 4)}, ValueError, r"up_weight must have shape \(8, 4\), .*\(7, 4\)"),
        ({"up_weight": randn(8, 4).half()}, TypeError, "up_weight must .*32, got torch.float16"),
        ({"down_weight": None}, TypeError, "down_weight must be a torch.Tensor, got NoneType"),
        ({"down_weight": randn(8, 5)}, ValueError, r"down_weight must have shape \(8, 8\)"),
        ({"down_weight": randn(5, 8).to("meta")}, ValueError, "must be on x's device.* got meta"),
        ({"gate_bias": randn(1)}, ValueError, r"gate_bias must have shape \(8,\), .* got \(1,\)"),
        ({"up_bias": 0.5}, TypeError, "up_bias must be a torch.Tensor, got float"),
        ({"down_bias": randn(8)}, ValueError, r"down_bias must have shape \(5,\), to match down_w"),
        ({"activation": "mish"}, ValueError, "activation must be one of .* got 'mish'"),
        ({"keep": "all"}, ValueError, "keep must be one of 'projections', 'fp8', 'input', got 'a"),
        ({"keep": None}, TypeError, "keep must be one of .* got None"),
    ],
)
def test_bad_input(change, error, message):
    names = ["x", "gate_weight", "up_weight", "down_weight"]
    arguments = dict(zip(names, operands("gated", 3, dtype=torch.float32)))
    with pytest.raises(error, match=message):
        fa.gated_mlp(**{**arguments, **change})


def test_mlp_names_its_own_arguments_and_takes_no_gating():
    x, up_weight, down_weight, *_ = operands("unary", 3)
    assert_close(fa.mlp(x, up_weight, down_weight), F.gelu(x @ up_weight.T) @ down_weight.T)
    with pytest.raises(ValueError, match="up_weight must have shape"):
        fa.mlp(x, up_weight.T, down_weight)
    with pytest.raises(TypeError, match="activation must be one of"):
        fa.mlp(x, up_weight, down_weight, fa.Gating())
