"""Runs a class's own code on a small stand-in, for code that tracing.py cannot follow.

A trial compares results with ours, and so shows what the code does in the states that it tries. The
stand-in also notes each attribute that is read. One that we do not know could switch on a feature
that the trial has not seen, so the caller must watch its value or leave the module alone.
"""

from __future__ import annotations

import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType
from typing import Any, Callable, TypeVar

import torch
from torch import Tensor, nn

from ..._core.tensors import Tensors
from ..._runtime.backends import use_backend
from ..trace.symbols import Unproven

T = TypeVar("T")

Methods = tuple[tuple[str, Any], ...]  # The names of a class's functions, and each function.

_THREAD = "fused-activations trial"


def stand_in(kind: type, attributes: dict[str, Any], reads: set[str]) -> Any:
    """A module of that class that has only these attributes, and adds to `reads`."""

    def read(self: Any, name: str) -> Any:
        if not name.startswith("__"):
            reads.add(name)
        return attributes[name] if name in attributes else object.__getattribute__(self, name)

    def write(self: Any, name: str, value: Any) -> None:
        raise Unproven(f"sets {name}")

    module: Any = object.__new__(
        type(kind.__name__, (kind,), {"__getattribute__": read, "__setattr__": write})
    )
    vars(module).update(vars(nn.Module()))
    return module


def unhooked(module: nn.Module) -> nn.Module:
    """A copy of a module without parameters, whose call runs its class's forward and no more."""
    kind = type(module)
    twin: Any = object.__new__(type(kind.__name__, (kind,), {"__call__": kind.forward}))
    vars(twin).update({**vars(module), **vars(nn.Module()), "training": module.training})
    for name, child in module.named_children():
        setattr(twin, name, unhooked(child))
    return twin


def methods_among(kind: type, names: set[str]) -> Methods:
    members = [(name, inspect.getattr_static(kind, name, None)) for name in sorted(names)]
    code = (FunctionType, property, staticmethod)
    return tuple([(n, getattr(kind, n)) for n, member in members if isinstance(member, code)])


def has_methods(kind: type, methods: Methods) -> bool:
    for name, method in methods:  # noqa: SIM110  (This is quicker than `all`.)
        if getattr(kind, name, None) is not method:
            return False
    return True


def run(trial: Callable[[], T]) -> T | str:
    """The trial's result, or why it failed.

    A new thread has none of the caller's modes, autocast or hooks, and shows them nothing.
    """
    if threading.current_thread().name.startswith(_THREAD):
        raise Unproven("calls a fused module")  # Otherwise each trial could start another.

    def isolated() -> T:
        with use_backend("torch"), torch.random.fork_rng(devices=[]):
            return trial()

    # With a lowered float32 matmul precision, oneDNN would multiply in bfloat16.
    uses_onednn, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False  # type: ignore[assignment]
    try:
        with ThreadPoolExecutor(1, _THREAD) as thread:
            return thread.submit(isolated).result()
    except Unproven as reason:
        return f"its forward {reason}"
    except Exception as error:  # It was not written for a stand-in, and can fail in any way.
        return f"its forward cannot be tried out ({type(error).__name__}: {error})"
    finally:
        torch.backends.mkldnn.enabled = uses_onednn


class Numbers:
    """Draws small multiples of 1/8, whose sums of products are exact even in float32."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        integers = torch.randint(-8, 9, shape, generator=self._generator, dtype=torch.float32)
        return (integers / 8).requires_grad_()

    def tokens(self, count: int, width: int) -> Tensor:
        """Rows from 1/16 to 1024 in size, so that a clamp at any likely bound takes effect."""
        exponents = torch.arange(count, dtype=torch.float32) % 15 - 4
        return (self(count, width) * exponents.exp2()[:, None]).detach().requires_grad_()


def compare(actual: Tensor, expected: Tensor, sources: Tensors) -> None:
    """Raise unless the results agree, and so do their gradients. Each row has its own scale."""
    if not isinstance(actual, Tensor) or actual.shape != expected.shape:
        raise Unproven("returns something else than we do")
    grad = Numbers()(*expected.shape)
    results = [
        (out, *torch.autograd.grad(out, sources, grad, materialize_grads=True))
        for out in (actual, expected)
    ]
    for theirs, ours in zip(*results):
        if not ((theirs - ours).flatten(1).norm(dim=1) <= 1e-4 * ours.flatten(1).norm(dim=1)).all():
            raise Unproven("computes something else than we do")
