"""The calls that a fused program makes in place of a group of steps.

Each returns None for inputs that only torch takes, such as a bool mask or a tensor subclass. The
program then repeats the module's own steps, and so raises only where the module would.
"""

from __future__ import annotations

from enum import Enum
from typing import Any, Callable, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from .._core.spec import Spec
from .._core.tensors import Tensors, autocast_dtype
from .._host.distributed import are_dtensors, is_pending
from .._mlp.gated_linear import plan_gated_linear
from .._pointwise.autograd import ACTIVATE, ACTIVATE_OVER_GATE, RELU_SAVING_OUTPUT
from .._quantized.fp8_cache import activate_operation
from .._runtime.backends import forced
from .._runtime.cache import Cache
from .._runtime.operation import Plan

_decoding_plans: Cache[Plan[Any]] = Cache(8192)


class Saves(Enum):
    """What backward keeps.

    We must not keep a tensor that the module's own code does not, if the caller could go on to
    write to that tensor. Autograd would then raise in backward.
    """

    INPUTS = "its input"
    FP8 = "gate and up in FP8"
    COPY = "a copy of its input"
    OUTPUT = "its output"
    AS_TORCH = "its output, since torch's own runs when a gradient is needed"


class Call(NamedTuple):
    spec: Spec
    saves: Saves
    in_place: bool  # Whether the steps work in place, and so neither broadcast nor promote.
    widens: bool  # Whether the steps include a power, and other code can see the result's dtype.


def dtype_of_power(x: Tensor) -> torch.dtype:
    """A GPU's autocast takes `pow` and `square` to float32, and with them all that follows."""
    if autocast_dtype(x.device) is None:
        return x.dtype
    return torch.empty(0, dtype=x.dtype, device=x.device).pow(2).dtype


def activate(call: Call, inputs: Tensors) -> Tensor | None:
    spec, saves, in_place, widens = call
    if not _are_suitable(call, inputs):
        return None
    if widens and (dtype := dtype_of_power(inputs[0])) is not inputs[0].dtype:
        if in_place:
            return None
        inputs = (inputs[0].to(dtype), *inputs[1:])
    operation = activate_operation(saves is Saves.FP8)
    if saves is Saves.OUTPUT:
        operation = RELU_SAVING_OUTPUT
    elif saves in (Saves.AS_TORCH, Saves.COPY) and is_grad_enabled() and inputs[0].requires_grad:
        if saves is Saves.AS_TORCH:
            return None
        inputs = (inputs[0].clone(),)
    try:
        plan = operation.plan(spec, inputs)
    except (TypeError, ValueError):
        return None
    return plan.call(inputs)[0]


def decode(call: Call, inputs: Tensors, spec_text: str) -> Tensor | None:
    """`activate` for new tensors from `F.linear`, when nothing records or watches the call.

    In `generate` the host is the limit. Nothing else can have seen these tensors, so a shorter key
    is enough for them, and the product may be written over the gate. The key holds the spec as
    text, because a string remembers its hash.
    """
    gate, up = inputs[0], inputs[-1]
    if type(gate) is not Tensor or type(up) is not Tensor or gate.is_nested:
        return activate(call, inputs)
    shape = gate.shape
    if not (gate.is_contiguous() and up.is_contiguous() and up.shape == shape):
        return activate(call, inputs)
    key = (spec_text, gate is up, forced(), shape, gate.dtype, gate.device)
    plan = _decoding_plans.get(key)
    if plan is None:
        operation = ACTIVATE if gate is up else ACTIVATE_OVER_GATE
        try:
            plan = _decoding_plans.put(key, operation.plan(call.spec, inputs))
        except (TypeError, ValueError):
            return None
    return plan.run(inputs)[0]


def activate_and_project(
    call: Call, inputs: Tensors, linear: Callable[..., Tensor], parameters: Tensors
) -> Tensor | None:
    """Also do the work of `linear(product, *parameters)`."""
    tensors = inputs + parameters
    # Our operation calls F.linear. If that is a patch around `linear`, it has been traced already.
    if not (is_grad_enabled() and linear is F.linear and _are_suitable(call, inputs)):
        return None
    try:
        plan = plan_gated_linear(call.spec, tensors, call.saves is Saves.FP8)
    except (TypeError, ValueError):
        return None
    return plan.call(tensors)[0]


def _are_suitable(call: Call, inputs: Tensors) -> bool:
    first, last = inputs[0], inputs[-1]
    if type(first) is not Tensor or type(last) is not Tensor:
        local = all([type(x) in (Tensor, Parameter) or is_pending(x) for x in inputs])
        if not (local or are_dtensors(inputs)):
            return False
    return not call.in_place or (first.shape == last.shape and first.dtype is last.dtype)
