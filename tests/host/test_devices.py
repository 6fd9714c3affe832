"""GPUs that Triton cannot serve, and a Triton or a CUDA build of torch without a private name."""

import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from support import (
    assert_gpu_user_is_warned_once,
    assert_identical,
    every_kernel,
    fa,
    in_fresh_process,
    needs_gpu,
    one_warning,
    private,
    randn,
    value_and_grads,
)

triton = pytest.importorskip("triton")

from stand_in_gpu import TARGETS, StandInGPU  # noqa: E402

compiling = in_fresh_process(TRITON_INTERPRET=None)


@compiling
def test_an_old_gpu_and_a_driver_that_cannot_start():
    gpu = StandInGPU(serves_cpu=False)
    with mock.patch("torch.cuda.get_device_capability", return_value=(7, 0)):
        assert_gpu_user_is_warned_once("compute capability 7.0")
    private("_host.devices").triton_obstacle.cache_clear()
    gpu.get_current_target = mock.Mock(side_effect=RuntimeError("Failed to find C compiler"))
    assert_gpu_user_is_warned_once("Failed to find C compiler")


@pytest.mark.parametrize("target", ["sm_990", "gfx600"])
@compiling
def test_a_gpu_that_this_triton_cannot_compile_for(target):
    StandInGPU(target, serves_cpu=False)
    assert_gpu_user_is_warned_once(f"cannot compile for.*{target.removeprefix('sm_')}")
    with pytest.raises(RuntimeError, match="forced, but cannot run.*cannot compile for"):
        private("_runtime.backends").backend_for(torch.device("cuda", 0), "triton")


@compiling
def test_a_gpu_that_it_can_compile_for_is_accepted_without_a_launch():
    gpu = StandInGPU(serves_cpu=False)
    assert private("_host.devices").triton_obstacle(torch.device("cuda", 0)) is None
    assert gpu.launches == []


def every_result(operands):
    return every_kernel(*operands) + value_and_grads(fa.SiLUMul.apply, operands[:2])


@needs_gpu
@in_fresh_process()
def test_a_real_gpu_of_an_unknown_architecture_computes_on_the_torch_backend():
    triton.runtime.driver.active.get_current_target = lambda: TARGETS["sm_990"]
    operands = randn(3, 4, 128)
    with one_warning("cannot compile for"):
        actual = every_result(operands)
        assert fa.backend(operands) == "torch"
    with fa.use_backend("torch"):
        assert_identical(actual, every_result(operands))


@needs_gpu
@in_fresh_process()
def test_kernels_that_fail_to_compile_on_a_real_gpu_give_way_to_the_torch_backend():
    operands = randn(3, 4, 128)
    assert fa.backend(operands) == "triton"
    with fa.use_backend("torch"):
        expected = every_result(operands)
    with (
        mock.patch.object(triton.JITFunction, "run", side_effect=RuntimeError("no such pass")),
        one_warning("a kernel of the triton backend failed.*no such pass"),
    ):
        assert_identical([every_result(operands) for _ in range(2)], [expected] * 2)
    assert fa.backend(operands) == "torch"


@in_fresh_process(TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="")
def test_backend_says_torch_once_a_kernel_has_failed():
    backends, x = private("_runtime.backends"), torch.ones(4)
    StandInGPU()
    backends.backend_for = lambda *arguments: backends.Backend.TRITON  # As for a GPU's tensors.
    assert fa.backend(x) == "triton"
    with mock.patch.object(triton.JITFunction, "run", side_effect=RuntimeError("no such pass")):
        torch.testing.assert_close(fa.silu(x), F.silu(x))
    assert fa.backend(x) == "torch" and fa.backend(x.half()) == "triton"


@compiling
def test_a_kernel_that_fails_to_compile_raises_if_triton_is_forced_and_is_tried_again():
    gpu, x = StandInGPU("sm_990"), torch.ones(4)
    with fa.use_backend("triton"):
        with pytest.raises(RuntimeError, match="forced.*a kernel of the triton backend failed"):
            fa.silu(x)
        gpu.target = StandInGPU().target
        private("_kernels.tiling").fused_activation.device_caches.clear()
        fa.silu(x)
    assert len(triton.runtime.driver.active.launches) == 1


class Without:
    """An object with one attribute taken away. Triton itself keeps using the whole one."""

    def __init__(self, whole, path):
        self.whole, (self.name, _, self.rest) = whole, path.partition(".")

    def __getattr__(self, name):
        if name == self.name and not self.rest:
            raise AttributeError(f"no attribute {name!r}")
        value = getattr(self.whole, name)
        return Without(value, self.rest) if name == self.name else value


OF_A_BINARY = ["metadata", "metadata.target", "run", "run.launch", "function", "packed_metadata"]
OF_TRITON = ["knobs", "knobs.runtime.launch_enter_hook", "runtime.driver.active"]
OF_TRITON += [
    "runtime.driver.active.get_current_stream",
    "runtime.driver.active.get_current_device",
]


@in_fresh_process(TRITON_INTERPRET=None, FUSED_ACTIVATIONS_BACKEND="triton")
def test_without_any_one_of_tritons_names_the_ordinary_launch_runs():
    gpu, kernel = StandInGPU(), private("_kernels.tiling").fused_activation
    run, launcher = kernel.run, private("_host.direct_launch")
    for size, path in enumerate(OF_A_BINARY + OF_TRITON, 1):

        def ordinary(*args, path=path, **kwargs):
            return Without(run(*args, **kwargs), path)

        private("_host.private").MISSING.clear()
        gpu.launches.clear()
        with (
            mock.patch.object(kernel, "run", side_effect=ordinary) as launched,
            mock.patch.object(launcher, "triton", Without(triton, path)),
            one_warning(f"does not find.*{re.escape(path.rpartition('.')[2])}"),
        ):
            for _ in range(3):
                fa.silu(torch.empty(size))
        assert launched.call_count == len(gpu.launches) == 3


@needs_gpu
@pytest.mark.parametrize("name", ["_empty_strided_cuda", "_cuda_getDevice"])
@in_fresh_process()
def test_without_one_of_torchs_cuda_shortcuts_the_kernels_still_run(name):
    x = randn(100)
    if name == "_cuda_getDevice":  # torch's own functions need it, as they would its successor.
        torch.cuda.current_device = triton.runtime.driver.active.get_current_device = lambda: 0
    delattr(torch._C if name == "_cuda_getDevice" else torch._C._dynamo.guards, name)
    with fa.use_backend("triton"), one_warning(f"does not find.*{name}"):
        torch.testing.assert_close([fa.silu(x) for _ in range(3)], [F.silu(x)] * 3)
