"""Compiling and launching for real GPU targets, with no GPU. The tensors are never read."""

import re
from unittest import mock

import pytest
import torch

from support import ACTIVATIONS, DTYPES, in_fresh_process, private

triton = pytest.importorskip("triton")

from stand_in_gpu import TARGETS, StandInGPU  # noqa: E402

compiling = in_fresh_process(TRITON_INTERPRET=None)
Spec = private("_activations").Spec
kernels = private("_backends.triton_backend")
kernel = private("_kernels.tiling").fused_activation


def forward_and_backward(spec, *inputs):
    out = kernels.forward(spec, inputs)
    kernels.backward(spec, inputs, out, (True,) * len(inputs))


def assembly(kind):
    return [compiled.asm[kind] for compiled in kernel.device_caches[0][0].values()]


needs_rocm_linker = pytest.mark.skipif(
    triton.__version__.startswith("3.4.") and torch.version.hip is None,
    reason="Triton 3.4 links AMD kernels with ROCm's own linker",
)


@pytest.mark.parametrize(
    "target", ["sm_80", "sm_90", "sm_100", pytest.param("gfx942", marks=needs_rocm_linker)]
)
@compiling
def test_the_kernels_compile(target):
    gpu = StandInGPU(target)
    for dtype in DTYPES:
        x = torch.empty(4, 64, dtype=dtype)
        for name in ACTIVATIONS:
            forward_and_backward(Spec(name), x, x)
        forward_and_backward(Spec("silu"), x)
    huge = torch.empty(2**16, 2**16, dtype=torch.bfloat16, device="meta")
    forward_and_backward(Spec("silu", 0.5, 2.0), *huge.chunk(2, -1))
    forward_and_backward(Spec("silu"), x.bfloat16(), x[0, 0])
    assert len(gpu.binaries) == 2 * (len(DTYPES) * (len(ACTIVATIONS) + 1) + 2)
    assert all(binary.startswith(b"\x7fELF") for binary in gpu.binaries)


@compiling
def test_whole_tiles_use_vector_accesses_and_unused_work_is_dropped():
    StandInGPU()
    odd, packed = torch.empty(7, 1001), torch.empty(7, 2048)
    kernels.forward(Spec("silu"), (odd, odd))
    kernels.forward(Spec("silu"), packed.chunk(2, -1))
    kernels.backward(Spec("silu"), (odd, odd), odd, (True, True))
    kernels.backward(Spec("silu"), (odd, odd), odd, (False, True))
    counts = [(ptx.count("ld.global.v4"), ptx.count("st.global.v4")) for ptx in assembly("ptx")]
    assert counts == [(2, 1), (2, 1), (3, 2), (2, 1)]


@compiling
def test_token_counts_and_multipliers_cause_no_recompilation():
    gpu = StandInGPU()
    for tokens in range(1, 201):
        for width in 1024, 1001:
            x = torch.empty(tokens, width)
            forward_and_backward(Spec("silu", 1 + 1 / tokens, 2.0), x, x)
    assert len(gpu.binaries) == 2
    assert not any(re.search(r"(mul|add|fma)\S*\.f64", ptx) for ptx in assembly("ptx"))
    for tokens in range(1, 201):
        forward_and_backward(Spec("silu", 0.5, 2.0), *torch.empty(tokens, 2048).chunk(2, -1))
    assert len(gpu.binaries) == 4


def ordinary_launches(x, calls):
    with mock.patch.object(kernel, "run", wraps=kernel.run) as run:
        for _ in range(calls):
            kernels.forward(Spec("silu"), (x, x))
    return run.call_count


@compiling
def test_a_direct_launch_is_what_triton_would_have_launched():
    gpu = StandInGPU()
    x = torch.empty(3000)
    assert ordinary_launches(x, 1) == 1
    gpu.stream = 7
    assert ordinary_launches(x, 1) == 0
    ordinary, direct = gpu.launches
    assert (ordinary.stream, direct.stream) == (0, 7)
    assert direct.grid == ordinary.grid == (3, 1, 1)
    assert (direct.function, direct.packed) == (ordinary.function, ordinary.packed)
    assert [y is x for y in direct.arguments[0]] == [True, True]
    assert direct.arguments[2:] == ordinary.arguments[2:]


@compiling
def test_anything_unusual_takes_the_ordinary_launch():
    gpu = StandInGPU()
    x = torch.empty(65)
    assert ordinary_launches(x[:-1], 3) == 1
    assert ordinary_launches(x[1:], 3) == 1  # Another alignment is another binary.
    assert len(gpu.binaries) == 2

    with mock.patch.object(triton.knobs.runtime, "launch_enter_hook", print):
        assert ordinary_launches(x[1:], 3) == 3
    with mock.patch.object(triton, "__version__", "3.10.0"):
        assert ordinary_launches(x[:5], 3) == 3
    gpu.device, gpu.target = 1, TARGETS["gfx942"]
    assert ordinary_launches(x[1:], 1) == 1  # Its binary is for a device that is not current.
    assert ordinary_launches(x[:6], 3) == 3


@compiling
def test_plans_are_capped_without_recompiling():
    gpu = StandInGPU()
    with mock.patch.object(kernels, "_MOST_PLANS", 10):
        for size in range(1, 50):
            kernels.forward(Spec("silu"), (torch.empty(size),))
            assert len(kernels._plans) <= 10
    assert len(gpu.binaries) == 1


@compiling
def test_indices_are_64_bits_wide_only_when_they_must_be():
    gpu = StandInGPU()
    base = torch.empty(2**32, device="meta")
    for x in base[: 2**30], base[: 2**31 - 1], base[: 2**31], base[:: 2**30]:
        kernels.forward(Spec("silu"), (x,))
    wide = kernel.arg_names.index("WIDE")
    assert [call.arguments[wide] for call in gpu.launches] == [False, True, True, True]
