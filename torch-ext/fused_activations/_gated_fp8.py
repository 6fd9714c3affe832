"""`gated_fp8`'s checks and dispatch. It has no derivatives, and so needs no plan."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor, float32, is_grad_enabled
from torch.autograd import forward_ad

from . import _checks, _sharded
from ._backends import Backend, Inputs, Run, prepared, torch_backend, torch_fp8
from ._backends.geometry import broadcast_shape
from ._cache import recall, remember
from ._compiling import in_graph
from ._dispatch import forced, select
from ._plans import run_on
from ._signature import COMPILING, SHARDED, Signature, are_sharded, signature
from ._spec import Scaling, Spec

_NO_DERIVATIVES = "gated_fp8 is for inference only, and has no derivatives"


def evaluate_fp8(
    spec: Spec, gate: Tensor, up: Tensor, group_size: int | None, scale: Tensor | float | None
) -> Any:
    scaling = _checked_scaling(group_size, scale)
    given = (scale,) if isinstance(scale, Tensor) else ()
    tensors = (gate, up, *given)
    traits = signature(tensors)
    if isinstance(traits, str):
        run = _checked_run(spec, scaling, tensors, traits)
    else:
        key = (spec, scaling, forced(), traits)
        run = recall(key) or remember(key, _checked_run(spec, scaling, tensors, traits))
    if is_grad_enabled() and any([x.requires_grad for x in tensors]):
        raise RuntimeError(
            f"{_NO_DERIVATIVES}: call it under torch.no_grad(), or detach its inputs"
        )
    return run(tensors) + given


def _checked_run(spec: Spec, scaling: Scaling, tensors: Inputs, traits: Signature) -> Run:
    _check_tensors(scaling, tensors)
    if isinstance(traits, str) and forward_ad._current_level >= 0:
        raise RuntimeError(f"{_NO_DERIVATIVES}: call it outside forward mode")
    if are_sharded(tensors[:2]):  # A given scale need not be a DTensor.
        traits = signature(tensors[:2])
    backend = select(tensors[0].device, traits)
    if traits == COMPILING:
        return lambda tensors: _fp8_in_graph(backend, tensors, spec, scaling)
    if traits == SHARDED:
        return lambda tensors: _fp8(backend, tensors, spec, scaling)
    if isinstance(traits, str):
        return torch_backend.prepare_fp8(spec, scaling, tensors)
    return prepared(backend.prepare_fp8, (spec, scaling), tensors)


def _fp8(backend: Backend, tensors: Inputs, spec: Spec, scaling: Scaling) -> Inputs:
    run = partial(run_on, backend, "prepare_fp8", (spec, scaling))
    return _sharded.run_fp8(run, scaling, tensors)


_fp8_in_graph = in_graph(_fp8)


def _checked_scaling(group_size: int | None, scale: Tensor | float | None) -> Scaling:
    if group_size is not None:
        if scale is not None:
            raise ValueError("give either group_size or a static scale, got both")
        if _checks.integer("group_size", group_size) < 1:
            raise ValueError(f"group_size must be 1 or more, got {group_size}")
        return Scaling(int(group_size))
    if scale is None or isinstance(scale, Tensor):
        return Scaling()
    low, high = torch_fp8.SCALES
    if not low <= _checks.real("scale", scale) <= high:
        raise ValueError(f"scale must be positive, from {low:.2g} to {high:.2g}, got {scale}")
    return Scaling(None, float(scale))


def _check_tensors(scaling: Scaling, tensors: Inputs) -> None:
    gate, up, *given = tensors
    _checks.operands(("gate", "up"), (gate, up))
    shape = broadcast_shape((gate, up))
    for scale in given:
        _checks.tensor("scale", scale)
        if scale.dtype is not float32:
            raise TypeError(f"scale must be a number or a float32 tensor, got {scale.dtype}")
        if scale.numel() != 1:
            raise ValueError(f"scale must have one element, got shape {tuple(scale.shape)}")
        if scale.device != gate.device:
            raise ValueError(f"scale must be on gate's device, {gate.device}, got {scale.device}")
    if not shape and not given and scaling.static is None:
        raise ValueError("gate or up must have a row to scale, got 0-d tensors")
    if scaling.group and shape[-1] % scaling.group:
        raise ValueError(
            f"group_size must divide the last size of gate · up, "
            f"got {scaling.group} for shape {shape}"
        )
