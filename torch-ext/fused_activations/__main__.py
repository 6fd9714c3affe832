"""Prints what a bug report needs: versions, each device's backend and why, and a self-check."""

import os
import platform
import sys
import traceback
import warnings
from collections.abc import Iterator
from importlib import metadata
from typing import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ._host.devices import npu_obstacle, triton_obstacle
from ._host.private import MISSING
from ._mlp.functional import gated_linear
from ._ops import add_op_namespace_prefix
from ._pointwise.functional import gelu, silu_mul
from ._runtime.backends import VARIABLE, backend, forced
from ._runtime.modes import EAGER, describe

_PACKAGES = ("torch_npu", "kernels", "transformers")


def _versions() -> Iterator[str]:
    build = add_op_namespace_prefix("").rstrip(":")
    release = _installed("fused-activations") if __package__ == "fused_activations" else "Hub build"
    yield f"fused-activations: {release} ({build})"
    yield f"Python: {platform.python_version()} on {platform.platform()}"
    toolkits = [(name, getattr(torch.version, name, None)) for name in ("cuda", "hip", "xpu")]
    yield f"torch: {torch.__version__}" + "".join(f", {k} {v}" for k, v in toolkits if v)
    try:
        import triton  # It is imported because vendors publish it under different names.

        yield f"triton: {triton.__version__}"
    except Exception as error:
        yield f"triton: cannot be imported ({error})"
    yield from (f"{name}: {_installed(name)}" for name in _PACKAGES)
    yield from (f"{k}={os.environ[k]}" for k in (VARIABLE, "TRITON_INTERPRET") if k in os.environ)


def _installed(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "not installed"


def _devices() -> Iterator[torch.device]:
    yield torch.device("cpu")
    kind = torch.accelerator.current_accelerator(check_available=True)
    if kind is not None:
        yield from (torch.device(kind.type, i) for i in range(torch.accelerator.device_count()))


def _label(device: torch.device) -> str:
    name = getattr(torch.get_device_module(device), "get_device_name", None)
    return f"{device} ({name(device)})" if name else str(device)


def _reason_for_backend(device: torch.device) -> str:
    if forced():
        return "it is forced"
    if device.type == "cpu":
        return "the kernels are for accelerators"
    mode = describe(())[0]
    if mode is not EAGER:
        return mode.value
    obstacle = npu_obstacle(device) if device.type == "npu" else triton_obstacle(device)
    return obstacle or "its kernels can run there"


def _derivatives(function: Callable[..., Tensor], inputs: list[Tensor], order: int) -> list[Tensor]:
    inputs = [x.detach().requires_grad_() for x in inputs]
    results = [function(*inputs)]
    for remaining in reversed(range(order)):
        results += torch.autograd.grad(results[-1].sum(), inputs, create_graph=remaining > 0)
    return results


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


# Each check has our function, torch's, the dtype, the number of inputs, and the highest derivative.
# The matrix product is in float16, because in float32 its error would depend on TF32 being allowed.
_CHECKS: list[tuple[Callable[..., Tensor], Callable[..., Tensor], torch.dtype, int, int]] = [
    (silu_mul, _swiglu, torch.float32, 2, 1),
    (gated_linear, lambda a, b, weight: F.linear(_swiglu(a, b), weight), torch.float16, 3, 1),
    (gelu, F.gelu, torch.float32, 1, 2),
]


def _check(device: torch.device) -> None:
    """Compare with float64 on the CPU, allowing a few roundings of a result's largest element."""
    generator = torch.Generator().manual_seed(0)
    for ours, torchs, dtype, count, order in _CHECKS:
        inputs = torch.randn(count, 8, 40, generator=generator, device="cpu").to(dtype)
        actual = _derivatives(ours, list(inputs.to(device)), order)
        for x, y in zip(actual, _derivatives(torchs, list(inputs.double()), order)):
            error = ((x.cpu().double() - y).abs().max() / y.abs().max()).item()
            if not error <= (4e-3 if dtype is torch.float16 else 1e-5):
                raise ArithmeticError(f"{ours.__name__} in {dtype} is off by {error:.2g}")


def main() -> int:
    """Returns the exit status, which is 1 if a self-check failed."""
    print(*_versions(), sep="\n")
    status = 0
    for device in _devices():
        print(f"\n{_label(device)}", flush=True)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "fused-activations is using plain PyTorch")
                name = backend(torch.empty(0, device=device))
                print(f"  backend: {name}, because {_reason_for_backend(device)}", flush=True)
                _check(device)
            print("  self-check: passed")
        except Exception:
            print(f"  self-check: FAILED\n{traceback.format_exc()}")
            status = 1
    if MISSING:
        print(f"\nprivate names that were not found: {', '.join(MISSING)}")
    return status


if __name__ == "__main__":
    sys.exit(main())
