"""Our own GEMMs. `make sanitize` runs this file."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from mlps import KINDS, adapted, adapters, operands, ours, plain, true
from oracles import PLAIN, TRUE
from reference import CAPPED, EVERY_OPTION, assert_as_accurate_as_plain, in_float64, relative_error
from support import (
    ACTIVATIONS,
    ON_GPU,
    SMOOTH,
    assert_identical,
    compiled,
    fa,
    in_fresh_process,
    needs_gpu,
    needs_triton,
    one_warning,
    private,
    randn,
    value_and_grads,
)

pytestmark = [needs_triton, pytest.mark.usefixtures("on_triton")]
HALVES = [torch.float16, torch.bfloat16] if ON_GPU else [torch.float16]
ON_HOPPER = ON_GPU and private("_host.devices").hopper_processors(torch.device("cuda", 0)) > 0
needs_hopper = pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU and Triton 3.6")
every_kind = pytest.mark.parametrize("kind", KINDS)
every_activation = pytest.mark.parametrize(
    "activation", [*ACTIVATIONS, EVERY_OPTION, CAPPED], ids=str
)


@pytest.fixture
def on_triton():
    with fa.use_backend("triton"):
        yield


@pytest.fixture
def at_any_size(monkeypatch, launches):
    """The Hopper kernel runs even where the vendor's product would be faster."""
    monkeypatch.setattr(private("_mlp.epilogues"), "hopper_wins", lambda *sizes: ON_HOPPER)
    monkeypatch.setattr(private("_mlp.epilogues"), "is_host_bound", lambda *tensors: False)


def kinds_for(activation):
    return ["gated", "unary"] if isinstance(activation, str) else ["gated", "packed"]


def assert_accurate(kind, activation, inputs):
    """Without gradients. Beside plain torch's error, a sample counts only if it is large."""
    with torch.no_grad():
        copies = [x.clone() for x in inputs]
        actual, usual = ours(kind, activation)(*inputs), plain(kind, activation)(*inputs)
        exact = true(kind, activation)(*[x.double() for x in inputs])
    assert_identical(inputs, copies)
    assert actual.dtype is usual.dtype
    # It rounds gate, up, their product and the result, each by at most half of eps.
    assert (actual - exact).abs().max() <= 2 * torch.finfo(actual.dtype).eps * exact.abs().max()
    if inputs[0][..., 0].numel() * len(inputs[1]) >= 400:
        assert relative_error(actual, exact) <= 1.5 * relative_error(usual, exact)


@every_activation
@pytest.mark.parametrize("tokens", [1, 5])
def test_few_tokens_with_every_activation(launches, activation, tokens):
    for kind, dtype in zip(kinds_for(activation), HALVES * 2):
        inputs = operands(kind, tokens, hidden=24, width=16, outputs=64, dtype=dtype)
        assert_accurate(kind, activation, inputs)
    assert set(launches) == {"project_few_tokens"}


SIZES = [(1, 8, 8), (1, 2056, 24), (2, 72, 200), (16, 8, 72), (17, 136, 64), (64, 200, 8)]
SIZES += [
    (1, 4096, 14336),
    (33, 4096, 14336),
    (1, 5000, 11000),
    (64, 896, 4864),
    (9, 1024, 3072),
    (16, 2040, 8192),
] * ON_GPU


@every_kind
@pytest.mark.parametrize("tokens, hidden, width", SIZES)
def test_few_tokens_at_ragged_sizes(launches, kind, tokens, hidden, width):
    sizes = {"hidden": hidden, "width": width, "outputs": hidden + 1 if hidden > 4000 else 64}
    inputs = operands(kind, 1, tokens, **sizes, dtype=HALVES[-1])
    assert_accurate(kind, "silu", inputs)
    assert_accurate(kind, "silu", inputs[: 4 if kind == "gated" else 3])
    assert set(launches) == {"project_few_tokens"}


@pytest.mark.parametrize("tokens", [65, 200])
def test_few_tokens_in_several_blocks(launches, monkeypatch, tokens):
    if not ON_HOPPER:  # There the rule chooses this itself.
        monkeypatch.setattr(private("_mlp.epilogues"), "is_decode_size", lambda *sizes: True)
    assert_accurate(
        "gated", "silu", operands("gated", tokens, hidden=72, width=136, dtype=HALVES[0])
    )
    assert set(launches) == {"project_few_tokens"}


def test_a_projection_is_rounded_before_the_activation_sees_it():
    """The gate is 2049, which float16 rounds to 2048, and the offset takes up to 1 or 0."""
    x, weight = torch.zeros(1, 8), torch.zeros(8, 8)
    x[0, :2], weight[:, :2] = 1, torch.tensor([2048.0, 1.0])
    inputs = [t.to(randn().device, torch.float16) for t in (x, weight, weight, torch.eye(8))]
    for tokens in 1, 3:
        out = fa.gated_mlp(inputs[0].repeat(tokens, 1), *inputs[1:], fa.Gating(up_offset=-2048))
        assert not out.any()


UNSUITED = {
    "float32": lambda x, *weights: [t.float() for t in (x, *weights)],
    "a misaligned input": lambda x, *weights: [
        x.repeat(1, 2).flatten()[1:49].view(3, 16),
        *weights,
    ],
    "gaps": lambda x, gate, up, down: [x, gate.repeat(1, 2)[:, :16], up, down],
    "an odd width": lambda x, gate, up, down: [x, gate[:15], up[:15], down[:, :15].contiguous()],
    "a lazy sign": lambda x, *weights: [torch._neg_view(x), *weights],
}


@pytest.mark.parametrize("change", UNSUITED)
def test_other_tensors_get_the_vendors_product(launches, change):
    inputs = operands("gated", 3, hidden=16, width=16, outputs=64, dtype=torch.float16)[:4]
    assert_accurate("gated", "silu", UNSUITED[change](*inputs))
    assert launches["fused_activation"] == 1


def test_a_kernel_that_fails_is_given_up_with_one_warning(launches, monkeypatch):
    monkeypatch.setattr(private("_runtime.backends"), "_warned", set())
    broken = mock.patch.object(private("_mlp.few_tokens"), "project", side_effect=OSError("no"))
    with broken as prepare, one_warning(r"without its own GEMM.*\(OSError: no\)"):
        for tokens in 3, 3, 4:
            inputs = operands("gated", tokens, hidden=16, outputs=64, dtype=torch.float16)
            assert_accurate("gated", "silu", inputs)
    assert prepare.call_count == 1 and launches["fused_activation"] == 3


def test_a_flop_counter_sees_the_products():
    inputs = operands("gated", 1, hidden=16, width=24, outputs=16, dtype=torch.float16)
    ours("gated")(*inputs)
    with FlopCounterMode(display=False) as counter:
        ours("gated")(*inputs)
    assert counter.get_total_flops() == 3 * 2 * 16 * 24


def test_a_function_mode_sees_them_too_unless_it_only_sets_the_device(launches):
    class Negating(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return -result if function is torch.nn.functional.linear else result

    inputs = operands("gated", 1, hidden=16, width=24, outputs=16, dtype=torch.float16)
    with Negating():
        assert relative_error(ours("gated")(*inputs), plain("gated")(*inputs)) < 2**-8
    with inputs[0].device:
        ours("gated")(*inputs)
    assert launches == {"fused_activation": 1, "project_few_tokens": 2}


@needs_gpu
@in_fresh_process()
def test_decoding_is_two_launches_and_never_waits():
    inputs = operands("gated", 1, hidden=512, width=1024, outputs=512, dtype=torch.bfloat16)
    torch.cuda.set_sync_debug_mode("error")
    ours("gated")(*inputs)
    torch.cuda.set_sync_debug_mode("default")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        ours("gated")(*inputs)
        torch.cuda.synchronize()
    on_device = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert on_device == ["project_few_tokens"] * 2


def check_on_hopper(launches, kind, activation, inputs, **options):
    """Forward and backward twice, since a second launch is direct, and then without gradients."""
    function = ours(kind, activation, **options)
    grad = torch.randn_like(plain(kind, activation)(*inputs))
    exact = true(kind, activation)
    if (
        len(grad) * len(inputs[1]) >= 10_000
    ):  # A smaller sample says little about a ratio of errors.
        assert_as_accurate_as_plain(function, plain(kind, activation), exact, inputs, grad)
    if activation in SMOOTH:  # At a kink, rounding a projection can change its gradient entirely.
        for actual, wanted in zip(
            value_and_grads(function, inputs, grad), in_float64(exact, inputs, grad)
        ):
            assert (actual - wanted).abs().max() <= 4 * torch.finfo(
                grad.dtype
            ).eps * wanted.abs().max()
    launches.clear()
    first, second = (value_and_grads(function, inputs, grad) for _ in range(2))
    assert_identical(first, second)
    assert launches == {"gemm_with_epilogue": 4}
    if len(grad) > 64:  # With fewer, the down projection may be our own.
        assert_identical(function(*inputs), first[0])


@needs_hopper
@every_activation
def test_hopper_with_every_activation(at_any_size, launches, activation):
    for kind, dtype in zip(kinds_for(activation), HALVES[:: 1 if len(str(activation)) % 2 else -1]):
        inputs = operands(kind, 333, hidden=200, width=392, outputs=136, dtype=dtype)
        check_on_hopper(launches, kind, activation, inputs)


@needs_hopper
@every_kind
@pytest.mark.parametrize("transposed", [False, True])
def test_hopper_at_ragged_sizes_with_one_binary(at_any_size, launches, kind, transposed):
    kernel, binaries = private("_kernels.hopper").gemm_with_epilogue, set()
    sizes = [(1, 8, 16), (65, 64, 8), (127, 72, 120), (129, 520, 264), (2200, 136, 4360)]
    for tokens, hidden, width in [*sizes, (17000, 8, 264), (4099, 1032, 1800)]:
        inputs = operands(kind, tokens, hidden=hidden, width=width, outputs=hidden + 56)
        inputs = [x.t().contiguous().t() if transposed and i else x for i, x in enumerate(inputs)]
        check_on_hopper(launches, kind, "silu", [x.bfloat16() for x in inputs])
        binaries.add(len(kernel.device_caches[0][0]))
    assert len(binaries) <= 2  # The one without gradients comes with the second size.


def check_adapted(kind, sizes, ranks, dtype, masked, scaling=1):
    tokens, hidden, width = sizes
    inputs = operands(kind, tokens, hidden=hidden, width=width, outputs=hidden + 8, dtype=dtype)
    inputs = [x for x in inputs if x.dim() == 2]
    inputs += adapters(kind, inputs, ranks)
    mask = randn(tokens, width) < 1 if masked else None
    functions = [adapted(kind, mask, formula, scaling) for formula in (None, PLAIN, TRUE)]
    grad = randn(tokens, hidden + 8, dtype=dtype)
    assert_as_accurate_as_plain(*functions, inputs, grad)
    if ON_GPU:
        assert_identical(*(value_and_grads(functions[0], inputs, grad) for _ in range(2)))


@needs_hopper
@every_kind
@pytest.mark.parametrize("dtype, scaling", [(torch.bfloat16, 1), (torch.float16, 1.7)], ids=str)
def test_hopper_adds_adapters_at_ragged_sizes(at_any_size, launches, kind, dtype, scaling):
    for sizes, ranks in [
        ((129, 520, 264), (16, 16, 16)),
        ((300, 64, 72), (8, 72, 136)),
        ((4099, 1032, 1800), (128, 8, 64)),
    ]:
        check_adapted(kind, sizes, ranks, dtype, masked=False, scaling=scaling)
    assert set(launches) == {"gemm_with_epilogue", "adapter_grads"}


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    "sizes, rank", [((70, 16, 1100), 8), ((600, 16, 35), 72), *[((5001, 512, 4104), 16)] * ON_GPU]
)
def test_masked_products_at_ragged_sizes(launches, sizes, rank, dtype):
    check_adapted("gated", sizes, (8, 8, rank), dtype, masked=True)
    assert {"shrink_and_expand", "adapter_grads"} <= set(launches)


@needs_hopper
@pytest.mark.parametrize("frozen", [(1, 2, 3), (3,), (0, 1), (0, 2)], ids=str)
@pytest.mark.parametrize("retain", [False, True])
def test_hopper_with_frozen_tensors_one_bias_and_a_retained_graph(at_any_size, frozen, retain):
    *inputs, _, up_bias, _ = operands("gated", 300, hidden=72, width=264, outputs=64)

    def grads(function, dtype):
        leaves = [x.to(dtype).requires_grad_(i not in frozen) for i, x in enumerate(inputs)]
        total = function(*leaves, None, up_bias.to(dtype)).float().sum()
        sources = [x for x in leaves if x.requires_grad]
        first = torch.autograd.grad(total, sources, retain_graph=retain)
        return torch.autograd.grad(total, sources) if retain else first

    errors = map(
        relative_error, grads(ours("gated"), torch.half), grads(plain("gated"), torch.double)
    )
    assert max(errors) < 2**-9


@needs_hopper
@pytest.mark.parametrize("frozen", [0, 1], ids=["gate", "up"])
def test_hopper_serves_gated_linear_and_spares_the_callers_tensors(at_any_size, launches, frozen):
    inputs = [randn(300, 264, dtype=torch.float16).requires_grad_(i != frozen) for i in range(2)]
    weight, copies = (randn(72, 264) / 16).half().requires_grad_(), [x.clone() for x in inputs]
    sources = [inputs[1 - frozen], weight]
    actual = torch.autograd.grad(fa.gated_linear(*inputs, weight).sum(), sources)
    assert launches["gemm_with_epilogue"] and launches["fused_activation"] == 1
    expected = torch.autograd.grad((fa.silu_mul(*inputs) @ weight.T).sum(), sources)
    assert max(map(relative_error, actual, expected)) < 2**-10
    assert_identical(inputs, copies)


@needs_hopper
def test_hopper_keeps_an_infinity_in_its_own_token(at_any_size):
    inputs = operands("gated", 300, hidden=72, width=264, outputs=72, dtype=torch.bfloat16)
    expected = value_and_grads(ours("gated"), inputs)[:2]
    inputs[0][299, 3] = torch.inf
    for actual, before in zip(value_and_grads(ours("gated"), inputs), expected):
        assert_identical(actual[:299], before[:299])
        assert not actual[299].isfinite().any()


def step_of(function, inputs):
    return value_and_grads(function, inputs, torch.ones_like(inputs[0]))


@needs_hopper
@pytest.mark.parametrize("way", ["compiled", "checkpointed", "tiled", "fp8", "a stream", "a graph"])
def test_hopper_at_a_size_that_the_rule_chooses(launches, way):
    inputs = operands("gated", 9000, hidden=1024, width=4096, outputs=1024, dtype=torch.bfloat16)
    expected = step_of(ours("gated"), inputs)
    assert set(launches) == {"gemm_with_epilogue"}
    function = {
        "compiled": compiled(ours("gated")),
        "checkpointed": partial(checkpoint, ours("gated"), use_reentrant=False),
        "tiled": ours("gated", keep="input"),
        "fp8": ours("gated", keep="fp8"),
    }.get(way, ours("gated"))
    launches.clear()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    scopes = {"a stream": torch.cuda.stream(stream), "a graph": torch.cuda.graph(graph)}
    with scopes.get(way, torch.enable_grad()):
        actual = step_of(function, inputs)
    if way == "a graph":
        graph.replay()
    torch.cuda.synchronize()
    assert launches["gemm_with_epilogue"] >= 2
    assert max(map(relative_error, actual, expected)) < (2**-4 if way == "fp8" else 2**-8)


@needs_hopper
@pytest.mark.parametrize("transposed", [False, True])
def test_a_small_gemm_is_one_launch_except_in_a_graph(launches, transposed):
    inputs = operands("gated", 384, hidden=1024, width=3072, outputs=64, dtype=torch.bfloat16)
    inputs[1:3] = [x.t().contiguous().t() if transposed else x for x in inputs[1:3]]
    assert_accurate("gated", "silu", inputs)
    assert set(launches) == {"gemm_with_epilogue" if transposed else "project_few_tokens"}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = ours("gated")(*inputs)
    graph.replay()
    assert launches["fused_activation"] == 1
    assert relative_error(captured, ours("gated")(*inputs)) < 2**-8


@needs_hopper
def test_hopper_beyond_2_to_the_31_elements(at_any_size):
    x, up, down = operands("unary", 2**18 + 300, hidden=8, width=8192, outputs=8, dtype=torch.half)[
        :3
    ]
    function = lambda x: fa.mlp(x, up, down)  # noqa: E731
    whole, last = value_and_grads(function, [x]), value_and_grads(function, [x[-400:]])
    assert max(relative_error(a[-400:], b) for a, b in zip(whole, last)) < 2**-10


@pytest.fixture
def untried(monkeypatch, at_any_size):
    cache = private("_runtime.cache").Cache
    monkeypatch.setattr(private("_mlp.hopper_trial"), "_passed", cache(9))
    monkeypatch.setattr(private("_runtime.backends"), "_warned", set())
    return operands("gated", 300, hidden=72, width=264, outputs=72, dtype=torch.bfloat16)


@needs_hopper
def test_a_hopper_kernel_that_computes_something_else_is_not_used(untried, launches):
    wrong = mock.patch.object(private("_mlp.hopper"), "formula_for")
    with wrong as formula_for, one_warning("its trial gave other results"):
        formula_for.return_value = private("_kernels.formulas").quick_gelu
        actual = [step_of(ours("gated"), untried) for _ in range(2)][-1]
    assert launches == {"gemm_with_epilogue": 2, "fused_activation": 4}
    assert max(map(relative_error, actual, step_of(plain("gated"), untried))) < 2**-7


@needs_hopper
def test_the_trial_waits_for_a_capture_to_end_and_draws_no_random_number(untried, launches):
    expected, graph = plain("gated")(*untried), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = ours("gated")(*untried)
    graph.replay()
    assert launches == {"fused_activation": 1} and relative_error(captured, expected) < 2**-7
    state = torch.cuda.get_rng_state()
    torch.cuda.set_sync_debug_mode("error")
    try:
        ours("gated")(*untried)
        ours("gated")(*untried)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert launches["gemm_with_epilogue"] == 3 and torch.equal(state, torch.cuda.get_rng_state())


@needs_gpu
@pytest.mark.parametrize("keep", ["projections", "input"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_sums_over_many_tokens_lose_no_accuracy(at_any_size, keep, dtype):
    inputs = operands("gated", 50_008, hidden=72, width=264, outputs=200, dtype=dtype)
    functions = ours("gated", keep=keep), plain("gated"), true("gated")
    assert_as_accurate_as_plain(*functions, inputs, randn(50_008, 200, dtype=dtype))


@needs_gpu
@pytest.mark.parametrize("kind, wide", [("gated", 3), ("packed", 3), ("unary", 2)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_step_peaks_at_the_projections_and_one_more(kind, wide, dtype):
    inputs = operands(kind, 2**15, hidden=512, width=2**14, outputs=512, dtype=dtype)
    # The margins are for the narrow tensors, the weights' gradients and the scratch of `sum`.
    for keep, limit in ("projections", wide + 0.2), ("input", wide / 8 + 0.3):
        step_of(ours(kind, keep=keep), inputs)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        step_of(ours(kind, keep=keep), inputs)
        assert (torch.cuda.max_memory_allocated() - before) / (2**29 * dtype.itemsize) < limit
