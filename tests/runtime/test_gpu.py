"""What only a GPU can show: launches, streams, graphs, devices and very large tensors."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from reference import relative_error
from support import (
    LAYOUTS,
    assert_identical,
    compiled,
    every_kernel,
    fa,
    in_fresh_process,
    needs_gpu,
    randn,
    value_and_grads,
)

pytestmark = needs_gpu


def step(gate, up, grad):
    return value_and_grads(fa.silu_mul, [gate, up], grad)


@in_fresh_process()
def test_one_kernel_each_way_and_no_other_allocation():
    gate, up = randn(64, 2048).chunk(2, -1)
    grad = randn().expand(64, 1024)
    packed = partial(value_and_grads, fa.gated_packed, [randn(64, 2048)], grad)
    for call, results in [(partial(step, gate, up, grad), 3), (packed, 2)] * 2:  # Then directly.
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            call()
            torch.cuda.synchronize()
        on_device = [e.name for e in profile.events() if e.device_type.name == "CUDA"]
        assert on_device == ["fused_activation"] * 2
        assert torch.cuda.memory_stats()["allocation.all.allocated"] - before == results


@in_fresh_process()
def test_a_derivative_is_one_kernel_and_a_laplacian_step_never_waits():
    x, grad = randn(64, 3).requires_grad_(), randn(64, 3)
    y = fa.silu(x)
    for _ in range(5):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            (y,) = torch.autograd.grad(y, x, grad, create_graph=True)
            torch.cuda.synchronize()
        assert [e.name for e in profile.events() if e.device_type.name == "CUDA"] == [
            "fused_activation"
        ]

    model = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 2)).cuda()
    torch.cuda.set_sync_debug_mode("error")
    sum(result.sum() for result in fa.laplacian(model, x, [2]) + fa.hessian(model, x)).backward()
    assert model[0].bias.grad is not None


def test_the_current_stream_is_used_and_the_host_does_not_wait():
    source = randn(3, 8, 1024)
    expected = every_kernel(*source)
    operands = torch.zeros_like(source)
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda.synchronize()
        every_kernel(*operands.copy_(operands + 1))  # Fills this stream's memory pool.
        torch.cuda._sleep(2 * 10**9)
        operands.copy_(source)  # A kernel on any other stream would run before this.
        actual = every_kernel(*operands)
        assert not side.query()
    torch.cuda.synchronize()
    assert_identical(actual, expected)


def test_the_fp8_cache_does_not_wait_for_the_gpu():
    module, x = fa.te.SwiGLU(cache_quantized_input=True), randn(8, 1024, dtype=torch.bfloat16)
    expected = value_and_grads(module, [x])
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = value_and_grads(module, [x])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(actual, expected)


@pytest.mark.parametrize("warm_up", [0, 2])
@in_fresh_process()
def test_cuda_graph_capture(warm_up):
    operands = randn(3, 4, 1000)
    value_and_grads(nn.functional.linear, operands[:2])  # Starts autograd's thread, and cuBLAS.
    for _ in range(warm_up):
        every_kernel(*operands)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = every_kernel(*operands)
    operands.normal_()
    graph.replay()
    assert_identical(captured, every_kernel(*operands))


@pytest.mark.parametrize("training", [False, True])
def test_reduce_overhead_replays_a_fused_mlp(training):
    from models import assert_same, build  # Here, so that the fresh processes need not wait for it.

    mlp = build("llama").model.layers[0].mlp
    fa.fuse(mlp)

    def function(x):
        y = mlp(x)
        return fa.gelu(y) * fa.gated_fp8(y.detach(), y.detach())[1]

    torch._dynamo.utils.counters.clear()
    replayed = compiled(function, mode="reduce-overhead")
    for i in range(5):
        x = randn(8, 16)
        torch.compiler.cudagraph_mark_step_begin()
        with (
            torch.set_grad_enabled(training),
            mock.patch.object(
                torch.cuda.CUDAGraph,
                "replay",
                autospec=True,
                side_effect=torch.cuda.CUDAGraph.replay,
            ) as replay,
        ):
            results = [
                value_and_grads(f, [x]) if training else [f(x)] for f in (replayed, function)
            ]
        assert_same(*results)
        assert i < 3 or replay.call_count == 1 + training
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_a_new_thread_may_launch_directly():
    x = randn(100)
    expected = [fa.silu(x) for _ in range(2)].pop()
    with ThreadPoolExecutor(1) as pool:
        assert_identical(pool.submit(fa.silu, x).result(), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_kernel_runs_on_the_tensors_device():
    operands = randn(3, 5000)
    expected = step(*operands)
    for _ in range(2):
        actual = step(*operands.to("cuda:1"))
        assert torch.cuda.current_device() == 0
        assert {x.device.index for x in actual} == {1}
        assert_identical([x.to("cuda:0") for x in actual], expected)


def test_a_cpu_scalar_is_another_device():
    with pytest.raises(ValueError, match="same device, got cuda:0 and cpu"):
        fa.silu_mul(randn(3), torch.tensor(2.0))


def test_more_than_2_to_the_31_elements_or_offsets():
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of GPU memory")

    def check(function, inputs):
        grad = randn(32768, dtype=torch.bfloat16)
        rows = len(inputs[0])
        results = value_and_grads(function, inputs, grad.expand(rows, -1))
        for row in 0, rows // 2, -1:
            alone = value_and_grads(function, [x[row].clone() for x in inputs], grad)
            assert_identical([x[row] for x in results], alone)

    check(fa.silu_mul, randn(2, 65537, 32768, dtype=torch.bfloat16))
    torch.cuda.empty_cache()
    packed = randn(32769, 65536, dtype=torch.bfloat16)
    check(fa.silu_mul, packed.chunk(2, -1))
    for layout in LAYOUTS:
        check(partial(fa.gated_packed, layout=layout), [packed])
    check(partial(fa.gated_packed, layout="interleaved", block=32), [packed])
    groups, fp4 = partial(fa.gated_fp8, group_size=128), partial(fa.gated_quantized, format="nvfp4")
    for quantized in fa.gated_fp8, groups, fp4:
        results, alone = (quantized(*x.chunk(2, -1)) for x in (packed, packed[-1]))
        assert_identical([x[-1].float() for x in results], [x.float() for x in alone])
    del results
    check(fa.te.SwiGLU(cache_quantized_input=True), [packed])
    del packed
    torch.cuda.empty_cache()

    model = nn.Sequential(nn.Linear(1, 4096), nn.SiLU()).to("cuda", torch.bfloat16)
    x = randn(2**18 + 1, 1, dtype=torch.bfloat16).requires_grad_()
    results = fa.laplacian(model, x)  # Its last plane starts beyond 2³¹.
    assert_identical([y[-8:] for y in results], list(fa.laplacian(model, x[-8:])))
    actual, alone = (
        torch.autograd.grad(y[-8:].sum(), x)[0][-8:]
        for y in (results[2], fa.laplacian(model, x[-8:])[2])
    )
    assert relative_error(actual, alone) < 2**-6
    del results
    torch.cuda.empty_cache()
