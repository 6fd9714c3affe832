"""The experts' kernels, in the dtypes and at the sizes that models use. `make sanitize` runs it."""

import pytest
import torch
from experts_formula import FORMS, adapted, adapted_problem, ours, plain, problem, transposed, true

from oracles import GPT_OSS
from reference import EVERY_OPTION, assert_as_accurate_as_plain, relative_error
from support import (
    ACTIVATIONS,
    DEVICE,
    ON_GPU,
    assert_identical,
    compiled,
    exhaustive,
    needs_gpu,
    needs_triton,
    private,
    randn,
    value_and_grads,
)

pytestmark = [needs_triton, pytest.mark.parametrize("backend", ["triton"], indirect=True)]
DTYPES = [torch.float16, torch.float32, *[torch.bfloat16] * ON_GPU]
KERNELS = {"sort_slots", "grouped_gemm", "combine_rows", "add_shares", "grouped_weight_grad"}


@pytest.mark.parametrize("slots", [1, 128, 129, 4097, *[2**16] * ON_GPU])
def test_the_kernel_sorts_as_torch_does(backend, slots):
    sort, stack = private("_experts.routing").SORT, randn(5, 1, 1)
    index = torch.randint(-1, 7, (slots, 1), device=DEVICE)
    assert_identical(sort.call(None, (index, stack)), sort.expression(None, (index, stack)))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(backend, launches, activation):
    index, inputs = problem(3, experts=2, dtype=torch.float32, biases=False)
    actual, expected = (value_and_grads(f(index, activation), inputs) for f in (ours, true))
    assert max(map(relative_error, actual, expected)) < 1e-5 and set(launches) == KERNELS


SIZES = [(16, 2, 5, 72, 40), (150, 2, 2, 136, 24)]  # Tokens, choices, experts, hidden and width.
SIZES += [(70, 2, 3, 24, 136)]
SIZES += [(1100, 3, 5, 320, 448), (300, 1, 3, 128, 80), (3001, 8, 130, 256, 128)] * ON_GPU
SIZES += [(1, 8, 128, 512, 264), (40, 3, 4, 33, 1031), (3001, 4, 33, 1096, 1160)] * ON_GPU


@pytest.mark.parametrize("dtype", [DTYPES[0], *map(exhaustive, DTYPES[1:])], ids=str)
@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("gpt_oss", [False, True], ids=["qwen", "gpt-oss"])
def test_ragged_sizes_are_accurate_and_deterministic(backend, gpt_oss, sizes, dtype):
    index, inputs = problem(*sizes, dtype, biases=gpt_oss)
    index[index == 2], index[1::3, 0] = 0, sizes[2]  # One expert is idle, and one does not exist.
    inputs, grad = transposed(inputs) if gpt_oss else inputs, randn(sizes[0], sizes[3], dtype=dtype)
    # Without its clamps, at which a rounding can change a gradient entirely.
    gating = type(GPT_OSS)("quick_gelu", up_offset=1) if gpt_oss else "silu"
    layout = "interleaved" if gpt_oss else "gate_first"
    functions = [f(index, gating, layout=layout) for f in (ours, plain, true)]
    assert_as_accurate_as_plain(*functions, inputs, grad)
    if ON_GPU:
        assert_identical(*(value_and_grads(functions[0], inputs, grad) for _ in range(2)))


@pytest.mark.parametrize("dtype", DTYPES[::2], ids=str)
@pytest.mark.parametrize("sizes", [SIZES[0], *map(exhaustive, SIZES[2:4])], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_adapters_are_accurate_and_deterministic(backend, launches, form, sizes, dtype):
    index, inputs = adapted_problem(sizes, dtype, form)
    index[index == 1], index[1::3, 0] = 0, sizes[2]  # One expert is idle, and one does not exist.
    functions = adapted(index, *FORMS[form])
    grad = randn(sizes[0], sizes[3], dtype=dtype)
    assert_as_accurate_as_plain(*functions, inputs, grad)
    assert bool(launches["activate_rows"]) is (form == "interleaved")
    assert not launches["gather_rows"] or dtype is torch.bfloat16  # There `grouped_mm` may help.
    first = value_and_grads(functions[0], inputs, grad)
    for stack in inputs[2:]:
        stack[1] = torch.nan  # An idle expert's weights must reach nothing.
    assert_identical(value_and_grads(functions[0], inputs, grad), first)


def test_adapters_on_weights_that_are_transposed_views(backend):
    sizes = (600, 2, 3, 128, 128) if ON_GPU else SIZES[0]
    index, inputs = adapted_problem(sizes, torch.float16, "gated")
    inputs[2:4], grad = transposed(inputs[2:4]), torch.randn_like(inputs[0])
    assert_as_accurate_as_plain(*adapted(index, *FORMS["gated"]), inputs, grad)


@needs_gpu
@pytest.mark.filterwarnings("error:fused-activations")
@pytest.mark.parametrize(
    "activation", ["gelu", "squared_relu", EVERY_OPTION], ids=["gelu", "squared_relu", "all"]
)
def test_other_epilogues_on_long_runs(backend, activation):
    index, inputs = problem(600, 2, 3, 128, 192, torch.float16, biases=False)
    functions = [f(index, activation, layout="gate_last") for f in (ours, plain, true)]
    assert_as_accurate_as_plain(*functions, inputs, torch.randn_like(inputs[0]))


@needs_gpu
@pytest.mark.parametrize("is_hopper", [True, False], ids=["hopper", "others"])
@pytest.mark.parametrize("keep", ["projections", "input"])
def test_long_runs_need_no_pass_but_the_sums(backend, launches, monkeypatch, is_hopper, keep):
    devices = private("_host.devices")
    if is_hopper and not devices.hopper_processors(torch.device("cuda", 0)):
        pytest.skip("needs a Hopper GPU")
    if not is_hopper:
        monkeypatch.setattr(devices, "hopper_processors", lambda device: 0)
        monkeypatch.setattr(devices, "has_grouped_gemm", lambda device, dtype: False)
    index, inputs = problem(9000, 2, 7, 448, 320, torch.bfloat16, biases=False)
    functions = ours(index, keep=keep), plain(index), true(index)
    assert_as_accurate_as_plain(*functions, inputs, torch.randn_like(inputs[0]))
    assert set(launches) == {
        name + "_on_hopper" * (is_hopper and "grouped" in name) for name in KERNELS
    }


@needs_gpu
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
@pytest.mark.parametrize("tokens", [1, 16, 3000])
def test_a_step_never_waits_and_its_graph_follows_new_choices(backend, tokens, dtype):
    index, inputs = problem(tokens, 4, 16, 128, 128, dtype)
    value_and_grads(ours(index), inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # A capture raises if anything waits for the GPU.
        actual = value_and_grads(ours(index), inputs)
    for choices in torch.full_like(index, 3), torch.full_like(index, 16), index.flip(0).roll(1):
        index.copy_(choices)
        graph.replay()
        assert_identical(actual, value_and_grads(ours(index), inputs))
        for grad in actual[3:]:
            assert not grad[[e for e in range(16) if e not in choices]].any()


@needs_gpu
def test_decoding_copies_no_weight(backend):
    index, inputs = problem(16, 8, 32, 1024, 512, torch.bfloat16)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    ours(index)(*inputs)
    assert torch.cuda.max_memory_allocated() - before < inputs[3][0].nbytes


@needs_gpu
@pytest.mark.parametrize("way", ["compiled", "tiled"])
def test_many_tokens(backend, way):
    index, inputs = problem(9000, 4, 16, 256, 384, torch.bfloat16)
    function = compiled(ours(index)) if way == "compiled" else ours(index, keep="input")
    grad = torch.randn_like(inputs[0])
    assert_as_accurate_as_plain(function, plain(index), true(index), inputs, grad)


@needs_gpu
@pytest.mark.parametrize(
    "dtype, hidden", [(torch.bfloat16, 8), (torch.float16, 8), (torch.bfloat16, 128)], ids=str
)
def test_beyond_2_to_the_31_elements(backend, dtype, hidden):
    index, (x, weights, *stacks) = problem(2**17 + 100, 2, 4, hidden, 4096, dtype, biases=False)

    def step(rows):
        return value_and_grads(lambda *t: ours(index[rows])(*t, *stacks), [x[rows], weights[rows]])

    whole, last = step(slice(None)), step(slice(-400, None))
    assert max(relative_error(a[-400:], b) for a, b in zip(whole, last)) < 2**-8
