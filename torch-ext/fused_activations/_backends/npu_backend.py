"""Ascend NPUs: torch_npu's fused operations where they fit, and the torch backend elsewhere.

Those operations have no second derivative and no forward mode, so the torch backend supplies both.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor

from .._activations import ACTIVATIONS, Row
from .._forms import OTHER, VALUE, Form
from .._spec import NO_OPTIONS, Spec
from . import Inputs, Run, torch_backend

NAME = "npu"
RECOMPUTES = False
prepare_jet = torch_backend.prepare_jet
prepare_fp8 = torch_backend.prepare_fp8
prepare_cache = torch_backend.prepare_cache

# An activation's operation, whose gradient is `<name>_backward`, and the arguments of both.
# Despite its name, `npu_fast_gelu` is x·σ(1.702x).
_ELEMENTWISE: dict[str, tuple[str, dict[str, str]]] = {
    "gelu": ("npu_gelu", {"approximate": "none"}),
    "gelu_tanh": ("npu_gelu", {"approximate": "tanh"}),
    "quick_gelu": ("npu_fast_gelu", {}),
}
_GEGLU_APPROXIMATE = {"gelu": 0, "gelu_tanh": 1}


def prepare(spec: Spec, form: Form, tensors: Inputs) -> Run:
    gate = tensors[0]
    fits = 1 <= gate.dim() <= 8 and gate.numel() and gate.is_contiguous()
    if not fits or gate.dtype is torch.float64 or form.kind == OTHER:
        return torch_backend.prepare(spec, form, tensors)
    if spec.layout:
        return _packed(spec, form.kind == VALUE) or torch_backend.prepare(spec, form, tensors)
    return torch_backend.prepare(spec, form, tensors, _row(spec.activation))


def _operation(name: str) -> Any:
    """None if this release of torch_npu does not have it."""
    import torch_npu

    return getattr(torch_npu, name, None)


def _row(activation: str) -> Row | None:
    if activation not in _ELEMENTWISE:
        return None
    name, arguments = _ELEMENTWISE[activation]
    forward, backward = _operation(name), _operation(f"{name}_backward")
    if not (forward and backward):
        return None
    gradient = partial(_gradient, partial(backward, **arguments))
    return ACTIVATIONS[activation]._replace(value=partial(forward, **arguments), gradient=gradient)


def _gradient(backward: Callable[..., Tensor], grad: Tensor, x: Tensor, out: object) -> Tensor:
    """`out` is only ever a temporary here, so the result need not be copied to it."""
    return backward(grad.contiguous(), x)


def _packed(spec: Spec, forward: bool) -> Run | None:
    if spec.options != NO_OPTIONS or spec.layout == "interleaved":
        return None
    dim, gate_first = spec.dim, spec.layout == "gate_first"
    if spec.activation == "silu" and gate_first:
        if forward and (swiglu := _operation("npu_swiglu")):
            return lambda inputs: (swiglu(inputs[0], dim=dim),)
        if not forward and (backward := _operation("npu_swiglu_backward")):
            return lambda tensors: (backward(tensors[1].contiguous(), tensors[0], dim=dim),)
    # Forward only: the backward of `npu_geglu` needs its second result, which we do not keep.
    if spec.activation in _GEGLU_APPROXIMATE and forward and (op := _operation("npu_geglu")):
        approximate = _GEGLU_APPROXIMATE[spec.activation]
        geglu = partial(op, dim=dim, approximate=approximate, activate_left=gate_first)
        return lambda inputs: (geglu(inputs[0])[0],)
    return None
