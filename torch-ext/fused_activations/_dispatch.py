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
from ._backends import Backend, npu_backend, torch_backend
from ._signature import COMPILING, TRANSFORMING, Signature, signature
from ._support import npu_obstacle, triton_obstacle

_NAMES = ("triton", "torch")
_VARIABLE = "FUSED_ACTIVATIONS_BACKEND"
_default = os.environ.get(_VARIABLE)
_forced: ContextVar[str | None] = ContextVar(
    "backend", default=_checks.choice(_VARIABLE, _default, _NAMES) if _default else None
)
forced = _forced.get
_warned: set[str] = set()


@functools.cache
def _triton_backend() -> Backend:
    from ._backends import triton_backend

    return triton_backend


def select(device: torch.device, traits: Signature) -> Backend:
    """The backend for tensors on `device` that have this signature."""
    if traits == COMPILING:
        return torch_backend  # The compiler fuses the expression itself.
    name = forced()
    if name == "torch" or (name is None and device.type == "cpu"):
        return torch_backend
    obstacle: str | None
    if isinstance(traits, str) and traits != TRANSFORMING:
        obstacle = traits
    elif device.type == "npu" and name is None:
        if (obstacle := npu_obstacle()) is None:
            return npu_backend
    elif (obstacle := triton_obstacle(device)) is None:
        return _triton_backend()
    if name:
        raise RuntimeError(f"the Triton backend was forced, but cannot run: {obstacle}")
    if device.type not in ("cpu", "meta") and obstacle not in _warned:
        _warned.add(obstacle)
        warnings.warn(
            f"fused-activations is using plain PyTorch instead of its kernels: {obstacle}. "
            f"Set {_VARIABLE}=torch to accept that silently.",
            stacklevel=2,
        )
    return torch_backend


def backend(x: Tensor) -> str:
    """The name of the backend that would run for `x`: "triton", "torch" or "npu"."""
    _checks.tensor("x", x)
    return select(x.device, signature((x,))).NAME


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
