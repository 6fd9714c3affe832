"""A Triton driver with no GPU behind it: kernels are really compiled, and launches are recorded."""

import contextlib
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher

from support import private

TARGETS = {
    "sm_75": GPUTarget("cuda", 75, 32),
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_89": GPUTarget("cuda", 89, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
    "sm_990": GPUTarget("cuda", 990, 32),  # No release knows this one,
    "gfx600": GPUTarget("hip", "gfx600", 64),  # and none supports this one.
}


def _allocator(device):
    """The CPU's twin of torch's fast allocator is as strict about its arguments as the GPU's."""
    if device.type == "cpu":
        return torch._C._dynamo.guards._empty_strided_cpu
    return private("_host.devices").allocator(device)


class StandInGPU:
    """It serves CPU tensors. With `serves_cpu=False`, the package examines it as a real GPU."""

    def __init__(self, target="sm_90", serves_cpu=True, shared_memory=232448):
        self.target = TARGETS[target]
        self.device = self.stream = 0
        self.binaries = []
        self.launches = []
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {
                "max_shared_mem": shared_memory,
                "multiprocessor_count": 132,
            },
            load_binary=self._load_binary,
            unload_module=lambda module: None,
        )
        triton.runtime.driver.set_active(self)
        # To key its cache, Triton hashes its own files in each process. Its version says enough.
        for module in triton.runtime.cache, triton.compiler.compiler:
            module.triton_key = lambda: triton.__version__
        if serves_cpu:
            private("_runtime.backends").triton_obstacle = lambda device: None
        else:
            torch.cuda.get_device_capability = lambda device: (9, 0)
            torch.accelerator.device_index = contextlib.nullcontext
        private("_runtime.launch").allocator = _allocator

    def _load_binary(self, name, binary, shared_memory, device):
        self.binaries.append(binary)
        return "module", len(self.binaries), 32, 0, 1024

    def launcher_cls(self, source, metadata):
        """Triton's own launcher, with a recorder in place of the C function that it ends in."""
        launcher = CudaLauncher.__new__(CudaLauncher)
        vars(launcher).update(
            launch=lambda *call: self.launches.append(call),
            num_ctas=1,
            launch_cooperative_grid=False,
            launch_pdl=False,
            global_scratch_size=0,
            global_scratch_align=1,
            profile_scratch_size=0,
            profile_scratch_align=1,
            gsan_enabled=False,
            arg_annotations="annotations",
            kernel_signature="signature",
        )
        return launcher

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return self.stream
