"""The NPU backend: torch_npu's fused operations where they fit, and the torch backend elsewhere.

Those operations have no second derivative and no forward mode, so the torch backend supplies both.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor

from .._core.activations import ACTIVATIONS, DEFAULT, ActivationDef
from .._core.spec import NO_OPTIONS, Spec
from .._core.tensors import Run, Tensors
from . import on_torch
from .forms import Form, Kind

# For each activation, torch_npu's operation and its arguments. The gradient is `<name>_backward`.
# Despite its name, `npu_fast_gelu` is x·σ(1.702x).
_ELEMENTWISE: dict[str, tuple[str, dict[str, str]]] = {
    "gelu": ("npu_gelu", {"approximate": "none"}),
    "gelu_tanh": ("npu_gelu", {"approximate": "tanh"}),
    "quick_gelu": ("npu_fast_gelu", {}),
}
_GEGLU_APPROXIMATE = {"gelu": 0, "gelu_tanh": 1}


def prepare(form: Form, tensors: Tensors) -> Run:
    gate, spec = tensors[0], form.spec
    fits = 1 <= gate.dim() <= 8 and gate.numel() and gate.is_contiguous()
    if not fits or gate.dtype is torch.float64 or form.kind is Kind.GENERAL or spec.in_float32:
        return on_torch.prepare(form, tensors)
    if form.kind is not Kind.VALUE and form.results[0].overwrites:
        return on_torch.in_pieces(prepare, form, tensors)
    if form.kind is Kind.GRADIENTS_AND_VALUE:
        return on_torch.in_two_steps(prepare, form, tensors)
    if spec.layout:
        fused = None if form.row_scaled else _packed(spec, form.kind is Kind.VALUE)
        return fused or on_torch.prepare(form, tensors)
    activation = _fused_activation(spec.activation) if spec.options.parameter == DEFAULT else None
    return on_torch.prepare(form, tensors, activation)


def _operation(name: str) -> Any:
    """torch_npu's operation of that name, or None if this release does not have it."""
    import torch_npu

    return getattr(torch_npu, name, None)


def _fused_activation(activation: str) -> ActivationDef | None:
    """The activation with torch_npu's operations in place of torch's, if it has any."""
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
    # The backward of `npu_geglu` needs its second result, which we do not save, so it is not used.
    if spec.activation in _GEGLU_APPROXIMATE and forward and (op := _operation("npu_geglu")):
        approximate = _GEGLU_APPROXIMATE[spec.activation]
        geglu = partial(op, dim=dim, approximate=approximate, activate_left=gate_first)
        return lambda inputs: (geglu(inputs[0])[0],)
    return None
