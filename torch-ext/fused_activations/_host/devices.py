"""Which devices the kernels can run on, and what each device can do.

An obstacle is a phrase that says why a backend cannot run. None means that it can.
"""

from __future__ import annotations

import contextlib
import io
import os
from functools import cache, partial
from typing import Any, Callable

import torch

from .private import find
from .versions import (
    OLDEST_BLACKWELL_GROUPS,
    OLDEST_FLOAT64_DOT,
    OLDEST_GLUON,
    OLDEST_TRITON,
    dotted,
    release,
)

# On Turing, as in the T4, Triton compiles pointwise code but uses no tensor cores.
_OLDEST_NVIDIA, _AMPERE = (7, 5), (8, 0)

# torch_npu numbers the chips. Before 220 come the first 910s and the 310P, and the 240s are the
# 310B. The A2 generation starts at 220, and later ones at 250.
_ASCEND_BEFORE_A2 = (range(100, 220), range(240, 250))


@cache
def triton_obstacle(device: torch.device) -> str | None:
    if device.type not in ("cuda", "xpu", "cpu"):
        return f"there are no Triton kernels for {device.type} tensors"
    try:
        import triton

        if release(triton.__version__) < OLDEST_TRITON:
            return f"Triton {triton.__version__} is older than {dotted(OLDEST_TRITON)}"
        from .._kernels.tiling import probe
    except Exception as error:  # A broken installation can raise anything.
        return f"Triton cannot be imported ({error})"

    if _is_interpreted():
        return None
    if device.type == "cpu":
        return "CPU tensors need TRITON_INTERPRET=1 to be set when the process starts"
    if device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64:
        return f"{device} has no float64, which the kernels' arguments need"
    if device.type == "cuda" and torch.version.hip is None:
        capability = torch.cuda.get_device_capability(device)
        if capability < _OLDEST_NVIDIA:
            return (
                f"{device} has compute capability {dotted(capability)}, "
                f"and the kernels need {dotted(_OLDEST_NVIDIA)}"
            )
    try:
        target = _target(device)
    except Exception as error:  # Most often there is no C compiler.
        return f"Triton cannot start its driver ({error})"
    # No table could say which GPUs a release supports, so compile a trivial kernel and see. A real
    # one is no good for this: on an unknown GPU, LLVM ends the process over some instructions.
    # Triton prints the whole assembly when it fails, which would only bury our warning.
    try:
        with (
            torch.accelerator.device_index(device.index),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            probe.warmup(torch.float32, grid=(1,))
    except Exception as error:
        return f"Triton {triton.__version__} cannot compile for {target} ({error})"
    return None


@cache
def npu_obstacle(device: torch.device) -> str | None:
    """Ask this only about an NPU, because it imports torch_npu."""
    try:
        import torch_npu
    except Exception as error:
        return f"torch_npu cannot be imported ({error})"
    # torch_npu exports its fused operations on every chip, including those that lack them.
    with contextlib.suppress(AttributeError):  # If the chip is unknown, the first call will tell.
        if any(torch_npu.npu.get_soc_version() in chips for chips in _ASCEND_BEFORE_A2):
            return f"torch_npu's fused operations need an Ascend A2 or later, and {device} is older"
    return None


def has_only_torch_backend(device: torch.device) -> bool:
    """Whether no other backend could serve `device`, not even if it were forced."""
    if device.type == "cpu":  # This avoids importing Triton for the CPU's sake.
        return not os.environ.get("TRITON_INTERPRET")
    return device.type != "npu" and triton_obstacle(device) is not None


def has_float8(device: torch.device) -> bool:
    """Whether torch can convert to and from float8_e4m3fn on `device`."""
    return device.type in ("cpu", "cuda", "xpu", "meta")


def rounds_to_float8(device: torch.device) -> bool:
    """Whether Triton converts float32 to float8_e4m3fn there with one saturating rounding."""
    import triton

    target = _target(device)
    # On sm_89, releases before 3.9 convert through float16, and so round some values twice.
    oldest = 89 if release(triton.__version__) >= (3, 9) else 90
    return target is not None and target.backend == "cuda" and target.arch >= oldest


def max_warps(device: torch.device) -> int:
    """A program has at most 1024 threads."""
    return 1024 // getattr(_target(device), "warp_size", 32)


@cache
def hopper_processors(device: torch.device) -> int:
    """How many multiprocessors it has, or 0 unless it is a Hopper GPU that Gluon can serve."""
    import triton

    target = _target(device)
    is_hopper = target is not None and (target.backend, target.arch) == ("cuda", 90)
    if not is_hopper or release(triton.__version__) < OLDEST_GLUON:
        return 0
    return _properties(device)["multiprocessor_count"]


@cache
def outruns_the_host(device: torch.device) -> bool:
    """Whether it is a datacentre GPU from Hopper on, which waits for launches on small batches."""
    target = _target(device)
    return target is not None and target.backend == "cuda" and 90 <= target.arch < 110


def small_batch_limit(device: torch.device) -> int:
    """A training batch is small if one projection takes fewer multiplications than this.

    The GPU then waits for our Python. The limit was measured on Hopper with a slow host, and is
    scaled by the other GPUs' speed at GEMMs. Unlike `outruns_the_host`, this needs no Triton.
    """
    if device.type in ("cpu", "meta"):
        return 0
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    return 2**36 if capability[0] in (9, 10) else 2**35 if capability == (8, 0) else 2**34


@cache
def shared_memory(device: torch.device) -> int:
    """The most bytes of it that a program can have."""
    return 2**16 if _is_interpreted() else _properties(device)["max_shared_mem"]


@cache
def is_turing(device: torch.device) -> bool:
    target = _target(device)
    return target is not None and target.backend == "cuda" and target.arch < 80


def dot_accepts(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `tl.dot` is of use for the dtype. The interpreter takes bfloat16 for integers."""
    import triton

    if is_turing(device):
        return False
    if dtype is torch.float64:
        return release(triton.__version__) >= OLDEST_FLOAT64_DOT
    return dtype is not torch.bfloat16 or not _is_interpreted()


@cache
def multiplies_into_float32(device: torch.device) -> bool:
    """Whether `torch.addmm` takes an `out_dtype` there."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= _AMPERE


def has_grouped_gemm(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `F.grouped_mm`, new in torch 2.10, runs there, and on a GPU as one kernel."""
    if not hasattr(torch.nn.functional, "grouped_mm"):
        return False
    if device.type == "cpu":
        return dtype is not torch.float64
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    major = torch.cuda.get_device_capability(device)[0] if is_nvidia else 0
    is_sound = major == 9 or (major == 10 and release(torch.__version__) >= OLDEST_BLACKWELL_GROUPS)
    return is_sound and dtype is torch.bfloat16


def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """A function from (shape, strides, dtype) to an empty tensor. `device` must be current.

    The private one for CUDA skips torch's dispatcher, and takes tuples but no `torch.Size`.
    """
    fast = device.type == "cuda" and find("torch._C:_dynamo.guards._empty_strided_cuda")
    return fast or partial(_allocate, device)


def _allocate(device: torch.device, shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _is_interpreted() -> bool:
    import triton

    from .._kernels.tiling import probe

    return not isinstance(probe, triton.JITFunction)


def _properties(device: torch.device) -> dict[str, int]:
    import triton

    return triton.runtime.driver.active.utils.get_device_properties(device.index)


def _target(device: torch.device) -> Any:
    """What Triton compiles for on `device`, or None under its interpreter."""
    import triton

    if _is_interpreted():
        return None
    with torch.accelerator.device_index(device.index):
        return triton.runtime.driver.active.get_current_target()
