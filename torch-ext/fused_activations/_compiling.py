"""Gets our Functions past Dynamo, which could follow neither them nor a kernel launch.

Dynamo records one operation, `call`. That is a composite: the next stage of torch.compile runs its
Python on fake tensors, autograd rules and all, and records what a `GraphBackend` does in there.
"""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from ._backends import Backend, Inputs
from ._backends.graph_backend import GraphBackend
from ._constants import flattened, read, written
from ._ops import add_op_namespace_prefix, ops

# (backend, tensors, *constants) -> tensors
Body = Callable[..., tuple[Any, ...]]

_bodies: dict[str, Body] = {}


def in_graph(body: Body) -> Body:
    """For use while Dynamo traces. The body gets a `GraphBackend` in place of the given one."""
    name = body.__name__
    _bodies[name] = body

    def record(backend: Backend, tensors: Inputs, *constants: object) -> Inputs:
        task = written(flattened((name, backend.NAME, constants)))
        return tuple(ops.call.default(list(tensors), task))

    return record


def _call(tensors: list[Tensor], task: str) -> list[Tensor]:
    name, backend, constants = read(task)
    results = _bodies[name](GraphBackend(backend), tuple(tensors), *constants)
    return [x for x in results if x is not None]


if not hasattr(ops, "call"):
    torch.library.define(
        add_op_namespace_prefix("call"),
        "(Tensor[] tensors, str task) -> Tensor[]",
        tags=torch.Tag.pt2_compliant_tag,
    )
    torch.library.impl(add_op_namespace_prefix("call"), "CompositeImplicitAutograd", _call)
