"""Chooses the backend for a call."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _checks
from ._backends import Backend, named_backend, npu_backend, torch_backend
from ._constants import constant
from ._signature import COMPILING, SERVED, TRACING, Signature, signature
from ._support import npu_obstacle, triton_obstacle

_NAMES = ("triton", "torch")
VARIABLE = "FUSED_ACTIVATIONS_BACKEND"
_default = os.environ.get(VARIABLE)
_forced: ContextVar[str | None] = ContextVar(
    "backend", default=_checks.choice(VARIABLE, _default, _NAMES) if _default else None
)
forced = _forced.get
_warned: set[str] = set()


class _Mirror(threading.local):
    """What is forced, for Dynamo, which can neither read a ContextVar nor guard on one."""

    def __init__(self) -> None:
        self.name = forced()


_mirror = _Mirror()


def select(device: torch.device, traits: Signature) -> Backend:
    """The backend for tensors on `device` that have this signature."""
    if traits == TRACING:
        return torch_backend
    if traits == COMPILING:
        return named_backend(_name_when_compiled(device, _mirror.name))
    return _select(device, traits, forced())


@constant
def _name_when_compiled(device: torch.device, name: str | None) -> str:
    return "triton" if _select(device, COMPILING, name).NAME == "triton" else "torch"


def _select(device: torch.device, traits: Signature, name: str | None) -> Backend:
    if name == "torch" or (name is None and device.type == "cpu"):
        return torch_backend
    obstacle: str | None
    if isinstance(traits, str) and traits not in SERVED:
        obstacle = traits
    elif device.type == "npu" and name is None:
        if (obstacle := npu_obstacle()) is None:
            return npu_backend
    elif (obstacle := triton_obstacle(device)) is None:
        return named_backend("triton")
    if name:
        raise RuntimeError(f"the Triton backend was forced, but cannot run: {obstacle}")
    if device.type not in ("cpu", "meta") and obstacle not in _warned:
        _warned.add(obstacle)
        warnings.warn(
            f"fused-activations is using plain PyTorch instead of its kernels: {obstacle}. "
            f"Set {VARIABLE}=torch to accept that silently.",
            stacklevel=2,
        )
    return torch_backend


def reason_for(device: torch.device) -> str:
    """Why plain tensors on `device` get the backend that they do."""
    if forced():
        return "it is forced"
    if device.type == "cpu":
        return "the kernels are for accelerators"
    obstacle = npu_obstacle() if device.type == "npu" else triton_obstacle(device)
    return obstacle or "its kernels can run there"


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
    token = None if is_dynamo_compiling() else _forced.set(name)
    before, _mirror.name = _mirror.name, name
    try:
        yield
    finally:
        if token is not None:
            _forced.reset(token)
            before = forced()  # Tasks need not leave in the order in which they came.
        _mirror.name = before
