"""`gated_experts`: the logic that all kernels and backends share."""

import itertools
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from experts_formula import ours, plain, problem, transposed, true
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from reference import EVERY_OPTION, relative_error
from support import (
    DEVICE,
    LAYOUTS,
    ON_GPU,
    assert_identical,
    bytes_of,
    compiled,
    exhaustive,
    fa,
    forget_plans,
    private,
    randn,
    tensors_kept,
    torch_is_exhaustive,
    value_and_grads,
)

assert_close = partial(torch.testing.assert_close, rtol=1e-10, atol=1e-10)
each_backend_on_a_gpu = pytest.mark.parametrize(
    "backend", ["torch", *["triton"] * ON_GPU], indirect=True
)


@pytest.fixture(params=["projections", "input"])
def keep(request, short_tiles):
    return request.param


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_computes_its_formula(backend, layout):
    index, inputs = problem(7)
    inputs, grad = transposed(inputs) if layout == "interleaved" else inputs, randn(7, 8).double()
    actual = value_and_grads(ours(index, EVERY_OPTION, layout=layout), inputs, grad)
    assert_close(actual, value_and_grads(true(index, EVERY_OPTION, layout), inputs, grad))
    assert [x.stride() for x in actual[3:5]] == [x.stride() for x in inputs[2:4]]
    assert_identical(ours(index, EVERY_OPTION, layout=layout)(*inputs), actual[0])


@each_backend_on_a_gpu
def test_any_one_or_two_tensors_may_be_trained_alone(backend, keep):
    (index, inputs), grad = problem(6), randn(6, 8).double()
    expected, places = value_and_grads(plain(index), inputs, grad), range(len(inputs))
    for trained in [*zip(places), *itertools.combinations(places, 2), places]:
        leaves = [x.detach().requires_grad_(i in trained) for i, x in enumerate(inputs)]
        out = ours(index, keep=keep)(*leaves)
        grads = torch.autograd.grad(out, [leaves[i] for i in trained], grad)
        assert_close([out, *grads], [expected[0], *(expected[1 + i] for i in trained)])


@pytest.mark.parametrize("given", [(), (0,), (1,)], ids=str)
def test_each_bias_is_optional(keep, given):
    index, inputs = problem(6)

    def with_biases(function):
        return lambda *t: function(*t[:4], *[t[4] if i in given else None for i in (0, 1)])

    inputs = inputs[:4] + [inputs[4 + i] for i in given]
    functions = ours(index, keep=keep), plain(index)
    assert_close(*(value_and_grads(with_biases(f), inputs) for f in functions))


ROUTINGS = {
    "one expert takes every token": [[1, 1]] * 5,
    "some do not exist": [[0, 3], [-1, 2], [2**40, -(2**40)], [2, 0], [2**16, 2**32 + 1]],
    "none exists": [[3, -1]] * 5,
}


@pytest.mark.parametrize("routing", ROUTINGS)
def test_idle_experts_are_not_read_and_missing_ones_add_nothing(backend, routing):
    index = torch.tensor(ROUTINGS[routing], device=DEVICE)
    inputs = problem(5, width=16, dtype=torch.float32)[1]  # torch's `grouped_mm` takes this width.
    expected = value_and_grads(plain(index), inputs)
    idle = [e for e in range(3) if e not in index]
    for stack in inputs[2:]:
        stack[idle] = torch.nan
    inputs[1][(index < 0) | (index > 2)] = torch.nan
    torch.testing.assert_close(value_and_grads(ours(index), inputs), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_no_gradient_holds_memory_that_nothing_has_written(backend, monkeypatch):
    """Deterministic algorithms fill new memory with NaN, for which anomaly detection looks."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    index, inputs = problem(70, width=16, dtype=torch.float32)
    index[::2, 0] = 3
    expected = value_and_grads(plain(index), inputs)
    torch.full((2**20,), torch.nan, device=DEVICE)  # A GPU's allocator will use this again.
    torch.use_deterministic_algorithms(True)
    try:
        with torch.autograd.detect_anomaly():
            actual = value_and_grads(ours(index), inputs)
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this torch has no grouped_mm")
@pytest.mark.filterwarnings("ignore:fused-activations is doing without grouped_mm")
@each_backend_on_a_gpu
def test_a_grouped_mm_that_raises_is_not_called_again(backend, monkeypatch):
    forget_plans()
    monkeypatch.setattr(F, "grouped_mm", broken := mock.Mock(side_effect=RuntimeError("not built")))
    for tokens in 70, 70, 80:
        index, inputs = problem(tokens, width=72, hidden=72, dtype=torch.bfloat16)
        actual, exact = (
            value_and_grads(ours(index), inputs),
            value_and_grads(plain(index), [x.double() for x in inputs]),
        )
        assert max(map(relative_error, actual, exact)) < 2**-6
    forget_plans()
    assert broken.call_count == 1


@pytest.mark.parametrize(
    "version, major, served", [("2.10.0", 9, True), ("2.10.0", 10, False), ("2.11.0", 10, True)]
)
def test_blackwell_gets_grouped_mm_only_where_it_writes_an_idle_experts_gradient(
    monkeypatch, version, major, served
):
    monkeypatch.setattr(F, "grouped_mm", None, raising=False)
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    has_grouped_gemm = private("_host.devices").has_grouped_gemm
    assert has_grouped_gemm(torch.device("cuda", 0), torch.bfloat16) is served


@pytest.mark.parametrize("empty", ["tokens", "choices", "hidden", "width"])
def test_a_size_may_be_zero(backend, keep, empty):
    index, inputs = problem(**{"tokens": 5, empty: 0})
    assert_close(*(value_and_grads(f, inputs) for f in (ours(index, keep=keep), plain(index))))


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8], ids=str)
def test_any_strides_and_any_kind_of_index(backend, dtype):
    index, inputs = problem(5, dtype=torch.float32)
    spaced = [x.repeat_interleave(2, -1)[..., 1::2] for x in (index.to(dtype), *inputs)]
    actual = value_and_grads(ours(spaced[0]), spaced[1:])
    torch.testing.assert_close(actual, value_and_grads(plain(index), inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("keep, wide", [("projections", 2), ("fp8", 0.5), ("input", 0)])
def test_it_keeps_only_the_packed_projection(backend, keep, wide):
    index, inputs = problem(4, width=256, hidden=32, dtype=torch.float32)
    with tensors_kept() as kept:
        ours(index, keep=keep)(*[x.requires_grad_() for x in inputs])
    own = [index, *inputs]
    assert wide <= (bytes_of(kept + own) - bytes_of(own)) / (8 * 256 * 4) < wide + 0.02


def test_fp8_changes_only_the_gradients_and_not_through_missing_experts(backend):
    index, inputs = problem(9, dtype=torch.float32)
    index[::2, 0] = -1
    actual, exact = (value_and_grads(ours(index, keep=k), inputs) for k in ("fp8", "projections"))
    assert_identical(actual[0], exact[0])
    assert 0 < max(map(relative_error, actual, exact)) < 2**-4


@each_backend_on_a_gpu
def test_higher_derivatives_forward_mode_and_batched_gradients(backend, keep):
    index, inputs = problem(5, hidden=2, width=2)
    index[0, 0] = 7
    function, leaves = ours(index, keep=keep), [x.requires_grad_() for x in inputs]
    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, leaves, **options)


def test_vmap_over_the_choices():
    indices, inputs = randn(3, 5, 3).topk(2).indices, problem(5)[1]
    actual = torch.vmap(lambda index: ours(index)(*inputs))(indices)
    assert_close(actual, torch.stack([plain(index)(*inputs) for index in indices]))


def test_an_exported_program_follows_other_choices():
    class Experts(torch.nn.Module):
        def forward(self, index, *tensors):
            return ours(index)(*tensors)

    (index, inputs), other = problem(5), problem(5)[0]
    exported = torch.export.export(Experts(), (index, *inputs)).module()
    assert_close(exported(other, *inputs), plain(other)(*inputs))


def test_meta_tensors_give_the_shape():
    index, inputs = problem(5)
    assert ours(index.to("meta"))(*[x.to("meta") for x in inputs]).shape == (5, 8)


@pytest.mark.parametrize("keep", ["projections", exhaustive("fp8"), exhaustive("input")])
@torch_is_exhaustive
def test_one_compiled_graph_serves_any_tokens_and_choices(backend, short_tiles, keep):
    function = compiled(lambda index, *t: ours(index, keep=keep)(*t), dynamic=True)
    for tokens in 5, 7:
        index, inputs = problem(tokens, dtype=torch.float32)
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 7 else "default"):
            actual = value_and_grads(partial(function, index), inputs)
        torch.testing.assert_close(actual, value_and_grads(ours(index, keep=keep), inputs))


def saving_products():
    return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


@each_backend_on_a_gpu
@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {"use_reentrant": False}]
    + [{"use_reentrant": False, "context_fn": saving_products}],
    ids=["reentrant", "plain", "selective"],
)
def test_checkpointing_and_a_second_backward(backend, keep, options):
    index, inputs = problem(6)
    leaves, passes = [x.requires_grad_() for x in inputs], 1 if "context_fn" in options else 2
    total = checkpoint(ours(index, keep=keep), *leaves, **options).sum()
    for _ in range(passes):
        total.backward(retain_graph=True)
    assert_close([x.grad / passes for x in leaves], value_and_grads(plain(index), inputs)[1:])


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_checkpointing_does_not_repeat_the_down_gemm(backend):
    (index, inputs), step = problem(6), private("_experts.grouped").GroupedGemm
    forget_plans()
    with (
        mock.patch.object(step, "expression", autospec=True, side_effect=step.expression) as gemms,
        torch.autograd.set_multithreading_enabled(False),  # Only this thread has that backend.
    ):
        value_and_grads(partial(checkpoint, ours(index), use_reentrant=False), inputs)
    forget_plans()
    assert gemms.call_count == 5  # Two in forward, one of them again, and two in backward.


def test_autocast_applies_as_in_linear(backend, keep):
    index, inputs = problem(6, dtype=torch.float32)
    with torch.autocast(DEVICE, torch.float16):
        actual = value_and_grads(ours(index, keep=keep), inputs)
    narrow = [x if i == 1 else x.half() for i, x in enumerate(inputs)]
    expected = value_and_grads(ours(index, keep=keep), narrow)
    assert_identical(actual, expected[:1] + [x.float() for x in expected[1:]])


@pytest.mark.parametrize(
    "name, change, error, message",
    [
        (
            "x",
            lambda x: x[None],
            ValueError,
            r"x must have shape \[tokens, hidden\], got \(1, 5, 8",
        ),
        ("index", torch.Tensor.float, TypeError, "index must be int64.*got torch.float32"),
        ("index", torch.Tensor.tolist, TypeError, "index must be a torch.Tensor, got list"),
        ("weights", lambda x: x[:, :1], ValueError, r"\[tokens = 5, choices = 2\], got \(5, 1\)"),
        ("gate_up_weight", lambda x: x[:, 1:], ValueError, "gate_up_weight must have an even size"),
        ("down_weight", lambda x: x.mT, ValueError, "down_weight must.*intermediate = 12"),
        ("down_weight", torch.Tensor.float, TypeError, "down_weight must have the dtype of x"),
        ("down_bias", lambda x: x[1:], ValueError, r"down_bias must have shape \[experts = 3"),
        ("gate_up_bias", lambda x: x.to("meta"), ValueError, "gate_up_bias must be on x's device"),
        ("layout", lambda _: "halves", ValueError, "layout must be one of .*got 'halves'"),
        ("keep", lambda _: None, TypeError, "keep must be one of"),
    ],
)
def test_bad_input_is_named(name, change, error, message):
    index, inputs = problem(5)
    names = "x", "weights", "gate_up_weight", "down_weight", "gate_up_bias", "down_bias"
    arguments = dict(zip(names, inputs), index=index)
    with pytest.raises(error, match=message):
        fa.gated_experts(**{**arguments, name: change(arguments.get(name))})
