"""Prints what a bug report needs: versions, each device's backend and why, and a self-check."""

from __future__ import annotations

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

from ._dispatch import VARIABLE, backend, reason_for
from ._functional import gated_linear, gelu, silu_mul
from ._ops import add_op_namespace_prefix

_PACKAGES = ("torch_npu", "kernels", "transformers")


def _versions() -> Iterator[str]:
    build = add_op_namespace_prefix("").rstrip(":")
    release = _installed("fused-activations") if __package__ == "fused_activations" else "Hub build"
    yield f"fused-activations: {release} ({build})"
    yield f"Python: {platform.python_version()} on {platform.platform()}"
    toolkits = [(name, getattr(torch.version, name, None)) for name in ("cuda", "hip", "xpu")]
    yield f"torch: {torch.__version__}" + "".join(f", {k} {v}" for k, v in toolkits if v)
    try:
        import triton  # Its distribution's name differs between vendors.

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


def _derivatives(function: Callable[..., Tensor], inputs: list[Tensor], order: int) -> list[Tensor]:
    inputs = [x.detach().requires_grad_() for x in inputs]
    results = [function(*inputs)]
    for remaining in reversed(range(order)):
        results += torch.autograd.grad(results[-1].sum(), inputs, create_graph=remaining > 0)
    return results


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


# Ours, torch's, the dtype, how many inputs, and the highest derivative. A matrix product of
# float32 would depend on whether TF32 is allowed.
_CHECKS: list[tuple[Callable[..., Tensor], Callable[..., Tensor], torch.dtype, int, int]] = [
    (silu_mul, _swiglu, torch.float32, 2, 1),
    (gated_linear, lambda a, b, weight: F.linear(_swiglu(a, b), weight), torch.float16, 3, 1),
    (gelu, F.gelu, torch.float32, 1, 2),
]


def _check(device: torch.device) -> None:
    """Against float64 on the CPU, to a few roundings of each result's largest element."""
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
                print(f"  backend: {name}, because {reason_for(device)}", flush=True)
                _check(device)
            print("  self-check: passed")
        except Exception:
            print(f"  self-check: FAILED\n{traceback.format_exc()}")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
