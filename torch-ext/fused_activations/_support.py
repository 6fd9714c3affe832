"""Which versions and devices are supported. Every such decision is made here."""

from __future__ import annotations

import functools
import os
import re
from operator import attrgetter
from typing import Any

import torch

OLDEST_TORCH = (2, 8)
NEWEST_KNOWN_TORCH = (2, 14)  # Later ones work too, with slower calls under torch.func.
OLDEST_TRITON = (3, 4)
NEWEST_KNOWN_TRITON = (3, 9)  # Later ones run the kernels too, through their ordinary launch.
OLDEST_NVIDIA = (8, 0)  # Compute capability. Triton supports none older.


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def _dotted(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))


if _release(torch.__version__) < OLDEST_TORCH:
    raise ImportError(
        f"fused-activations needs torch {_dotted(OLDEST_TORCH)} or later, found {torch.__version__}"
    )


@functools.cache
def triton_obstacle(device: torch.device) -> str | None:
    """Why the Triton kernels cannot run on `device`, or None if they can."""
    if device.type not in ("cuda", "xpu", "cpu"):
        return f"there are no Triton kernels for {device.type} tensors"
    try:
        import triton

        if _release(triton.__version__) < OLDEST_TRITON:
            return f"Triton {triton.__version__} is older than {_dotted(OLDEST_TRITON)}"
        from ._kernels.tiling import fused_activation
    except Exception as error:  # A broken installation can raise anything.
        return f"Triton cannot be imported ({error})"

    if not isinstance(fused_activation, triton.JITFunction):
        return None  # The interpreter serves any of these devices.
    if device.type == "cpu":
        return "CPU tensors need TRITON_INTERPRET=1 to be set when the process starts"
    if device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64:
        return f"{device} has no float64, which the kernels' arguments need"
    if device.type == "cuda" and torch.version.hip is None:
        capability = torch.cuda.get_device_capability(device)
        if capability < OLDEST_NVIDIA:
            return (
                f"{device} has compute capability {_dotted(capability)}, "
                f"and Triton needs {_dotted(OLDEST_NVIDIA)}"
            )
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Most often there is no C compiler.
        return f"Triton cannot start its driver ({error})"
    return None


@functools.cache
def npu_obstacle() -> str | None:
    """Why torch_npu's operations cannot run, or None if they can. Ask only for an NPU tensor."""
    try:
        import torch_npu  # noqa: F401
    except Exception as error:
        return f"torch_npu cannot be imported ({error})"
    return None


def has_one_backend(device: torch.device) -> bool:
    """Whether only the torch backend can serve `device`, whichever is forced."""
    if device.type == "cpu":
        return not os.environ.get("TRITON_INTERPRET")  # Triton is not imported for the CPU's sake.
    return device.type != "npu" and triton_obstacle(device) is not None


def has_float8(device: torch.device) -> bool:
    """Whether torch can convert to and from float8_e4m3fn on `device`."""
    return device.type in ("cpu", "cuda", "xpu", "meta")


def _target(device: torch.device) -> Any:
    """What Triton compiles for, or None under its interpreter."""
    import triton

    if triton.knobs.runtime.interpret:
        return None
    with torch.accelerator.device_index(device.index):
        return triton.runtime.driver.active.get_current_target()


def rounds_to_float8(device: torch.device) -> bool:
    """Whether Triton has an instruction there that rounds to float8_e4m3fn and saturates."""
    target = _target(device)
    return target is not None and target.backend == "cuda" and target.arch >= 89


def most_warps(device: torch.device) -> int:
    """A program has at most 1024 threads."""
    return 1024 // getattr(_target(device), "warp_size", 32)


def knows_functorch() -> bool:
    """Whether we know how this torch applies a Function under torch.func."""
    return _release(torch.__version__) <= NEWEST_KNOWN_TORCH


def can_launch_directly(compiled: object) -> bool:
    """Whether we know how this Triton calls a compiled kernel, and what it specialised it on.

    NVIDIA only: the AMD backend also specialises on the size of each tensor's storage.
    """
    import triton

    return (
        _release(triton.__version__) <= NEWEST_KNOWN_TRITON
        and isinstance(compiled, triton.compiler.CompiledKernel)
        and compiled.metadata.target.backend == "cuda"
        and hasattr(compiled.run, "launch")
        # Instrumented kernels need new scratch memory for every launch.
        and not getattr(compiled.metadata, "global_scratch_size", 0)
        and not getattr(compiled.metadata, "profile_scratch_size", 0)
    )


def cuda_shortcut(device: torch.device, name: str) -> Any:
    """`torch._C.<name>` if `device` is a CUDA one and this torch has it, else None.

    These private functions work on the current device, and skip the overhead of the public ones.
    """
    try:
        return attrgetter(name)(torch._C) if device.type == "cuda" else None
    except AttributeError:
        return None
