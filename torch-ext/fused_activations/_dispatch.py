"""Chooses the backend for a call."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from . import _checks
from ._backends import Backend, torch_backend
from ._support import triton_obstacle
from ._tracing import COMPILING, interception

_CPU = torch.device("cpu")
_NAMES = ("triton", "torch")
_VARIABLE = "FUSED_ACTIVATIONS_BACKEND"
_default = os.environ.get(_VARIABLE)
_forced: ContextVar[str | None] = ContextVar(
    "backend", default=_checks.choice(_VARIABLE, _default, _NAMES) if _default else None
)
_warned: set[str] = set()


@functools.cache
def _triton_backend() -> Backend:
    from ._backends import triton_backend

    return triton_backend


def select(device: torch.device, intercepted: str | None) -> Backend:
    """The backend for tensors on `device`, given what `interception` said of them."""
    if intercepted == COMPILING:
        return torch_backend  # The compiler fuses the expression itself.
    forced = _forced.get()
    if forced == "torch" or (forced is None and device == _CPU):
        return torch_backend
    obstacle = intercepted or triton_obstacle(device)
    if obstacle is None:
        return _triton_backend()
    if forced:
        raise RuntimeError(f"the Triton backend was forced, but cannot run: {obstacle}")
    if device.type not in ("cpu", "meta") and obstacle not in _warned:
        _warned.add(obstacle)
        warnings.warn(
            f"fused-activations is using plain PyTorch instead of its kernels: {obstacle}. "
            f"Set {_VARIABLE}=torch to accept that silently.",
            stacklevel=4,
        )
    return torch_backend


def backend(x: Tensor) -> str:
    """The name of the backend that would run for `x`: "triton" or "torch"."""
    _checks.tensor("x", x)
    return select(x.device, interception((x,))).NAME


def use_backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Force "triton" or "torch" in this thread or task. A backward pass follows its forward.

    A call for which Triton is forced but cannot run raises RuntimeError with the reason.
    """
    return _forcing(_checks.choice("name", name, _NAMES))


@contextlib.contextmanager
def _forcing(name: str) -> Iterator[None]:
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)
