"""The two operations that we register with torch, through which compiled graphs reach our code.

Dynamo can follow neither our autograd Functions nor a kernel's launch, so it records one `call`.
That operation is composite: the next stage of torch.compile runs its Python on fake tensors,
Functions and all. There each kernel is recorded as a `launch`, which stays in the final graph.

Both take tensors and a task, which is the text of (an operation's name, its settings, a backend).
"""

from typing import Any

import torch
from torch import Tensor

from .._core.geometry import Dims
from .._core.portable import from_text
from .._core.tensors import Tensors
from .._ops import add_op_namespace_prefix, ops
from .cache import Cache
from .modes import EAGER, Mode, describe
from .operation import OPERATIONS, Plan

# For each task and key, the plan and the strides that the graph expects of its results.
_launches: Cache[tuple[Plan[Any], list[Dims]]] = Cache(8192)


def _plan(task: str, mode: Mode, in_graph: bool, tensors: Tensors) -> Plan[Any]:
    name, settings, backend = from_text(task)
    operation = OPERATIONS[name]
    return operation.route(Plan(operation, settings, backend, mode, in_graph), tensors)


def _call(given: list[Tensor], task: str) -> list[Tensor]:
    tensors = tuple(given)
    return list(_plan(task, describe(tensors)[0], True, tensors).call(tensors))


def _launch(given: list[Tensor], task: str) -> list[Tensor]:
    tensors = tuple(given)
    mode, key = describe(tensors)
    known = _launches.get((task, key))
    if known is None:
        strides = [y.stride() for y in _empty_results(given, task)]
        known = _plan(task, EAGER, False, tensors), strides
        if mode is EAGER:
            _launches.put((task, key), known)
    plan, expected_strides = known
    return list(map(_with_strides, plan.run(tensors), expected_strides))


def _empty_results(given: list[Tensor], task: str) -> list[Tensor]:
    name, settings, _ = from_text(task)
    return OPERATIONS[name].empty_results(settings, tuple(given))


def _with_strides(x: Tensor, strides: Dims) -> Tensor:
    """If the inputs are laid out differently, a backend may choose other strides than the graph."""
    if x.stride() == strides:
        return x
    if all(a == b or size < 2 for a, b, size in zip(x.stride(), strides, x.shape)):
        return x.as_strided(x.shape, strides).detach()
    return x.new_empty_strided(x.shape, strides).copy_(x)


# Two copies of one build share a namespace, and then the first copy's operations serve both.
if not hasattr(ops, "call"):
    _SCHEMA, _COMPLIANT = "(Tensor[] tensors, str task) -> Tensor[]", torch.Tag.pt2_compliant_tag
    torch.library.define(add_op_namespace_prefix("call"), _SCHEMA, tags=_COMPLIANT)
    torch.library.impl(add_op_namespace_prefix("call"), "CompositeImplicitAutograd", _call)
    torch.library.define(
        add_op_namespace_prefix("launch"), _SCHEMA, tags=(_COMPLIANT, torch.Tag.needs_exact_strides)
    )
    torch.library.impl(add_op_namespace_prefix("launch"), "default", _launch)
    torch.library.register_fake(add_op_namespace_prefix("launch"), _empty_results)
