"""Chooses the backend for a call, and tells the user when it cannot be the fast one."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from enum import Enum
from typing import Callable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core import checks
from .._core.portable import portable
from .._core.tensors import Run, Tensors
from .._host.devices import npu_obstacle, triton_obstacle
from .._host.dynamo import constant
from .cache import Cache
from .modes import KERNEL_MODES, Mode, describe, reason


@portable
class Backend(Enum):
    TRITON = "triton"
    TORCH = "torch"
    NPU = "npu"


VARIABLE = "FUSED_ACTIVATIONS_BACKEND"
_FORCEABLE = ("triton", "torch")
_default = os.environ.get(VARIABLE)
_forced: ContextVar[str | None] = ContextVar(
    "backend", default=checks.choice(VARIABLE, _default, _FORCEABLE) if _default else None
)
forced = _forced.get  # It returns the name that the user has forced, or None.
_warned: set[str] = set()

FAILURES: Cache[bool] = Cache(1024)  # Such a kernel would fail again, and compiling it is slow.
FALLEN_BACK: set[tuple[torch.device, torch.dtype]] = set()  # Here the torch backend has stepped in.


class _ForcedForDynamo(threading.local):
    """A copy of what is forced. Dynamo can neither read a ContextVar nor guard on one."""

    def __init__(self) -> None:
        self.name = forced()


_forced_for_dynamo = _ForcedForDynamo()


def select_backend(mode: Mode, tensors: Tensors) -> Backend:
    device = tensors[0].device
    if mode is Mode.COMPILE:
        triton = _compiles_with_triton(device, _forced_for_dynamo.name)
        return Backend.TRITON if triton else Backend.TORCH
    # These two need no warning: a compiler will fuse the expression, or a warning has been given.
    if mode is Mode.EXPORT or (mode is Mode.UNKNOWN and forced() != "triton"):
        return Backend.TORCH
    return backend_for(device, forced(), None if mode in KERNEL_MODES else reason(mode, tensors))


@constant
def _compiles_with_triton(device: torch.device, forced_name: str | None) -> bool:
    return backend_for(device, forced_name) is Backend.TRITON


def backend_for(
    device: torch.device, forced_name: str | None, obstacle: str | None = None
) -> Backend:
    """The best backend that can run. An `obstacle` is one that lies in the call, not the device."""
    if forced_name == "torch" or (forced_name is None and device.type == "cpu"):
        return Backend.TORCH
    ascend = device.type == "npu" and forced_name is None
    obstacle = obstacle or (npu_obstacle if ascend else triton_obstacle)(device)
    if obstacle is None:
        return Backend.NPU if ascend else Backend.TRITON
    announce_fallback(device, forced_name, obstacle)
    return Backend.TORCH


def runs_triton(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether an eager call on such a tensor would launch a kernel. Asking gives no warning."""
    name = forced()
    if name == "torch" or (name is None and device.type == "cpu"):
        return False
    return triton_obstacle(device) is None and (device, dtype) not in FALLEN_BACK


def announce_fallback(device: torch.device, forced_name: str | None, obstacle: str) -> None:
    """Raise if Triton was forced. Otherwise warn, once for each kind of obstacle."""
    if forced_name == "triton":
        raise RuntimeError(f"the Triton backend was forced, but cannot run: {obstacle}")
    if device.type not in ("cpu", "meta"):
        warn_once(
            f"fused-activations is using plain PyTorch instead of its kernels: {obstacle}. "
            f"Set {VARIABLE}=torch to accept that silently."
        )


def first_run(
    kernel: object,
    prepare: Callable[[Tensors], Run | None],
    tensors: Tensors,
    report: Callable[[str], None],
) -> tuple[Run, Tensors] | None:
    """A kernel's `run` and its results for the tensors, or None if it fails, now or earlier."""
    if FAILURES.get(kernel):
        return None
    try:
        run = prepare(tensors)
        return (run, run(tensors)) if run else None
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Compilers and drivers raise errors of many kinds.
        report(f"{type(error).__name__}: {error}")
        FAILURES.put(kernel, True)
        return None


def warn_once(message: str) -> None:
    kind = message.partition(" (")[0]  # A quoted error follows in brackets, and varies.
    if kind not in _warned:
        _warned.add(kind)
        warnings.warn(message, stacklevel=3)


def backend(x: Tensor) -> str:
    """The name of the backend that would run for a tensor: "triton", "torch" or "npu".

    It is "torch" once a kernel has failed on that device and dtype, and PyTorch has taken over.

    Args:
        x: A tensor on the device in question. Nothing is computed from it, or saved.

    Example:
        >>> fa.backend(torch.ones(1, device="cpu"))
        'torch'
    """
    checks.tensor("x", x)
    if (x.device, x.dtype) in FALLEN_BACK and not forced():
        return Backend.TORCH.value
    return select_backend(describe((x,))[0], (x,)).value


def use_backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Force a backend in this thread or task. A backward pass runs where its forward did.

    The backends save the same tensors for backward. If Triton is forced but cannot run, a call
    raises RuntimeError with the reason.

    Args:
        name: "triton" or "torch".

    Example:
        >>> with fa.use_backend("torch"):
        ...     fa.silu(torch.zeros(1))
        tensor([0.])
    """
    return _forcing(checks.choice("name", name, _FORCEABLE))


@contextlib.contextmanager
def _forcing(name: str) -> Iterator[None]:
    token = None if is_dynamo_compiling() else _forced.set(name)
    before, _forced_for_dynamo.name = _forced_for_dynamo.name, name
    try:
        yield
    finally:
        if token is not None:
            _forced.reset(token)
            before = forced()  # The tasks of one thread need not leave in the order they entered.
        _forced_for_dynamo.name = before
