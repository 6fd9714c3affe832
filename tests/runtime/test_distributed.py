"""DTensor, DDP, FSDP2 and tensor parallelism, in gloo processes on loopback."""

import itertools
import os
import socket
import subprocess
import sys
from functools import partial
from importlib.metadata import version

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import interpreter
from reference import EVERY_OPTION
from support import (
    HAS_TRITON,
    LAYOUTS,
    LOOPBACK,
    ROOT,
    assert_identical,
    compiled,
    fa,
    in_fresh_process,
    needs_gpu,
    private,
    value_and_grads,
)

BACKEND = "triton" if HAS_TRITON else "torch"  # Forced, Triton raises rather than fall back.
on_the_cpu = partial(
    in_fresh_process,
    CUDA_VISIBLE_DEVICES="",
    TRITON_INTERPRET="1",
    FUSED_ACTIVATIONS_BACKEND=BACKEND,
    **LOOPBACK,
)
PLACEMENTS = [Shard(0), Shard(1), Replicate(), Partial()]


def join(*shape, device="cpu"):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store, rank = f"file://{os.environ['SHARED']}/store", int(os.environ["RANK"])
    size = torch.Size(shape).numel()
    dist.init_process_group(
        "gloo" if device == "cpu" else "nccl", store, rank=rank, world_size=size
    )
    return init_device_mesh(device, shape)


def place(x, mesh, *placements):
    if placements == (Partial(),):  # Unequal parts, which add up exactly.
        part = x * 2 if mesh.get_local_rank() else -x
        return DTensor.from_local(part, mesh, placements)
    return distribute_tensor(x, mesh, placements, src_data_rank=None)


def whole(tensors):
    return [x.full_tensor() for x in tensors]


def check(function, inputs, mesh, placements, grad_placements=None):
    """Against the same call on whole tensors. Returns the results, and how often ranks talked."""
    grad = torch.randn_like(function(*inputs))
    placed = [place(x, mesh, *where) for x, where in zip(inputs, placements)]
    with CommDebugMode() as messages:
        actual = value_and_grads(
            function, placed, place(grad, mesh, *(grad_placements or placements[0]))
        )
    torch.testing.assert_close(whole(actual), value_and_grads(function, inputs, grad))
    return actual, messages.get_total_counts()


def check_any_placements(mesh):
    gate, up = torch.randn(2, 5, 6)  # Five rows do not divide evenly.
    assert fa.backend(place(gate, mesh, Shard(0))) == BACKEND
    gated = partial(fa.gated, activation=EVERY_OPTION)
    for first, second, incoming in itertools.product(PLACEMENTS, repeat=3):
        results, messages = check(gated, [gate, up], mesh, [[first], [second]], [incoming])
        if first == second == incoming != Partial():
            assert messages == 0 and {x.placements for x in results} == {(first,)}

    for placement in PLACEMENTS:
        for function in (fa.sigmoid, fa.FusedSiLU_deriv_2.apply):
            check(function, [gate], mesh, [[placement]])
        for row in up[0], up[:1], up[:, :1], up[0, 0]:
            check(fa.SiLUMul.apply, [gate, row], mesh, [[placement], [Replicate()]])
        check(fa.silu_mul, [gate[0], up], mesh, [[Shard(0)], [placement]], [placement])
        check(
            fa.gated_linear, [gate, up, up], mesh, [[placement]] * 2 + [[Shard(1)]], [Replicate()]
        )
    # Rank 1 has no row.
    assert check(fa.silu_mul, [gate[:1], up[:1]], mesh, [[Shard(0)]] * 2)[1] == 0

    cached = fa.te.SiLU(cache_quantized_input=True)  # The option has no effect here.
    actual = value_and_grads(cached, [place(gate, mesh, Shard(1))])
    assert_identical(whole(actual), value_and_grads(fa.silu, [gate]))

    other = init_device_mesh("cpu", (2, 1))
    with pytest.raises(ValueError, match="DTensors must be on the same mesh"):
        fa.silu_mul(place(gate, mesh, Shard(0)), place(up, other, Shard(0), Replicate()))


def check_packed_and_fp8_tensors_are_cut_only_where_that_is_right(mesh):
    for layout, placement, width in itertools.product(LAYOUTS, PLACEMENTS, [8, 6]):
        function = partial(fa.gated_packed, layout=layout)
        _, messages = check(function, [torch.randn(3, width)], mesh, [[placement]])
        in_place = placement != Shard(1) or (layout, width) == ("interleaved", 8)
        assert (messages == 0) == (in_place and placement != Partial())
    check(partial(fa.glu, dim=0), [torch.randn(4, 3)], mesh, [[Shard(0)]])

    inputs, scale = torch.randn(2, 3, 12), torch.tensor(0.01)
    scalings = [{}, {"group_size": 4}, {"group_size": 3}, {"scale": 0.01}, {"scale": scale}]
    for placement, (i, scaling) in itertools.product(PLACEMENTS, enumerate(scalings)):
        placed = [place(x, mesh, placement) for x in inputs]
        with CommDebugMode() as messages:
            q, scales = fa.gated_fp8(*placed, **scaling)
        in_place = placement != Partial() and (placement != Shard(1) or i >= 2)
        assert (messages.get_total_counts() == 0) == in_place
        expected_q, expected_scales = fa.gated_fp8(*inputs, **scaling)
        assert_identical(q.float().full_tensor(), expected_q.float())
        assert_identical(scales if scales is scale else scales.full_tensor(), expected_scales)


def check_row_scales_runs_and_block_formats(mesh):
    (gate, up), scales = torch.randn(2, 5, 8), torch.randn(5)
    for placement, of_scales in itertools.product(PLACEMENTS, [Shard(0), Replicate()]):
        where = [[placement], [placement], [of_scales]]
        check(lambda a, b, s: fa.gated(a, b, row_scale=s), [gate, up, scales], mesh, where)
        for block in 2, 4:  # With 4, one rank would hold the gate and the other up.
            packed = partial(fa.gated_packed, layout="interleaved", block=block)
            check(lambda x, s, f=packed: f(x, row_scale=s), [gate, scales], mesh, where[1:])

    inputs = torch.randn(2, 3, 64)
    for placement, swizzle in itertools.product(PLACEMENTS[:3], [False, True]):
        quantized = partial(fa.gated_quantized, format="nvfp4", tensor_scale=0.5, swizzle=swizzle)
        with CommDebugMode() as messages:
            results = quantized(*[place(x, mesh, placement) for x in inputs])
        assert (messages.get_total_counts() == 0) == (not swizzle or placement == Replicate())
        assert_identical(
            whole([x.float() for x in results]), [x.float() for x in quantized(*inputs)]
        )


def third_derivative(x, up):
    y = fa.gelu_mul(x.requires_grad_(), up)
    for _ in range(3):
        (y,) = torch.autograd.grad((y * y).sum(), x, create_graph=True)
    return y.detach()


def check_higher_derivatives_compiling_and_pending_collectives(mesh):
    inputs = torch.randn(2, 4, 6, dtype=torch.float64).unbind()
    for placements in [Shard(1), Shard(1)], [Shard(0), Replicate()]:
        placed = [place(x, mesh, where) for x, where in zip(inputs, placements)]
        torch.testing.assert_close(
            third_derivative(*placed).full_tensor(), third_derivative(*inputs)
        )

    def function(gate, up):
        return fa.gated_packed(fa.SiLUMul.apply(gate, up))

    placed = [place(x.detach(), mesh, Shard(1)) for x in inputs]
    actual = value_and_grads(compiled(function), placed)
    torch.testing.assert_close(whole(actual), value_and_grads(function, inputs))

    parts = place(inputs[0].detach(), mesh, Partial())
    pending = parts.redistribute(placements=[Replicate()], async_op=True).to_local()
    assert type(pending).__name__ == "AsyncCollectiveTensor"
    assert_identical(value_and_grads(fa.glu, [pending]), value_and_grads(fa.glu, inputs[:1]))


@pytest.mark.skipif((os.cpu_count() or 1) < 4, reason="needs four cores")
@on_the_cpu(ranks=4)
def test_a_mesh_of_two_dimensions():
    mesh = join(2, 2)
    gate, up = torch.randn(2, 5, 12)
    assert check(fa.silu_mul, [gate, up], mesh, [[Shard(0), Shard(1)]] * 2)[1] == 0
    check(fa.silu_mul, [gate, up], mesh, [[Shard(0), Shard(0)], [Shard(1), Replicate()]])
    check(fa.silu_mul, [gate, up[0]], mesh, [[Shard(1), Shard(0)], [Replicate(), Shard(0)]])
    check(partial(fa.gated_packed, layout="interleaved"), [gate], mesh, [[Shard(1), Shard(1)]])


def check_training(mesh):
    """A fused Llama trains as the plain one does under DDP, FSDP2 and tensor parallelism."""
    from examples.train_sharded import PARALLEL, distributed, llama, train
    from models import assert_same, our_calls

    def gradients(mlp, parallel, tokens):
        torch.manual_seed(tokens)
        x = torch.randn(tokens, 64).to(mesh.device_type).requires_grad_()
        model = distributed(torch.nn.Sequential(mlp), [mlp], parallel, mesh)
        model(x).square().sum().backward()
        grads = [p.grad for p in model.parameters()]
        return [x.grad.sum(0), *(g.full_tensor() if type(g) is DTensor else g for g in grads)]

    for parallel in PARALLEL:
        plain, fused = llama(mesh.device_type), llama(mesh.device_type)
        fa.fuse(fused)
        expected = train(plain, parallel, mesh, 3)
        with our_calls() as specs:
            assert train(fused, parallel, mesh, 3) == pytest.approx(expected, rel=1e-5)
        assert len(specs) == 3 * 2 and expected[-1] < expected[0]

        # Llama's attention refuses an empty batch, so a rank without tokens gets the MLP alone.
        plain, fused = (llama(mesh.device_type).model.layers[0].mlp for _ in range(2))
        fa.fuse(fused)
        tokens = 0 if parallel == "tp" or dist.get_rank() else 3
        with our_calls() as specs:
            assert_same(gradients(fused, parallel, tokens), gradients(plain, parallel, tokens))
        assert specs


def check_lora_and_experts_under_fsdp(mesh):
    from peft import LoraConfig, get_peft_model
    from torch.distributed.fsdp import fully_shard

    from models import assert_same, build, our_calls, results

    def sharded_results(kind, fusing):
        model = build(kind, num_hidden_layers=1)
        if kind == "llama":
            get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
        if fusing:
            fa.fuse(model)
        fully_shard(model.model.layers[0], mesh=mesh)
        logits, *grads = results(fully_shard(model, mesh=mesh))
        return [logits, *whole(grads)]

    for kind in "llama", "gpt-oss":
        with our_calls() as specs:
            assert_same(sharded_results(kind, True), sharded_results(kind, False))
        assert len(specs) == (5 if kind == "llama" else 1)  # Attention has four LoRA layers.


release = private("_host.versions").release


@pytest.mark.skipif(
    HAS_TRITON and release(version("triton")) < (3, 7) and release(np.__version__) >= (2, 4),
    reason="with this NumPy, this Triton cannot interpret a loop whose bounds vary",
)
@on_the_cpu(ranks=2)
def test_two_ranks():
    """One test, because starting the processes takes longer than any of these."""
    if HAS_TRITON:
        interpreter.speed_up()
    mesh = join(2)
    check_any_placements(mesh)
    check_packed_and_fp8_tensors_are_cut_only_where_that_is_right(mesh)
    check_row_scales_runs_and_block_formats(mesh)
    check_higher_derivatives_compiling_and_pending_collectives(mesh)
    check_training(mesh)
    check_lora_and_experts_under_fsdp(mesh)


@needs_gpu
@in_fresh_process(FUSED_ACTIVATIONS_BACKEND="triton", NCCL_SOCKET_IFNAME="lo")
def test_one_rank_on_the_gpu():
    mesh = join(1, device="cuda")
    inputs = torch.randn(2, 64, 256, device="cuda").unbind()
    for function in fa.silu_mul, compiled(fa.silu_mul):
        placed = [place(x, mesh, Shard(1)) for x in inputs]
        assert_identical(
            whole(value_and_grads(function, placed)), value_and_grads(fa.silu_mul, inputs)
        )
    check_training(mesh)


@pytest.mark.exhaustive  # test_two_ranks runs the example's functions.
def test_the_example_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "examples/train_sharded.py"]
    result = subprocess.run(
        command,
        cwd=ROOT,
        env={**os.environ, **LOOPBACK},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    lines = result.stdout.splitlines()
    assert "2 fused, 0 skipped" in lines
    plain, fused = zip(*(map(float, line.split()[1:]) for line in lines[-10:]))
    assert fused == pytest.approx(plain, abs=2e-3) and fused[-1] < fused[0]
