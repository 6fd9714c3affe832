"""The calls that a fused program makes in place of a group of steps.

Each returns None for inputs that only torch takes, such as a bool mask or a tensor subclass. The
program then tries a smaller call, and at last repeats the module's own steps. So it raises only
where the module would.
"""

from __future__ import annotations

from enum import Enum
from typing import Callable, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from ..._core.spec import Spec
from ..._core.tensors import Tensors, autocast_dtype, linear_dtype
from ..._host.distributed import are_dtensors, is_pending
from ..._mlp import whole
from ..._mlp.gated_linear import plan_gated_linear
from ..._mlp.settings import Keep
from ..._pointwise.autograd import RELU_SAVING_OUTPUT
from ..._pointwise.forms import Flags
from ..._quantized.fp8_cache import activate_operation


class Saves(Enum):
    """What backward keeps for the activation.

    We must not keep a tensor that the module's own code does not, if the caller could go on to
    write to that tensor. Autograd would then raise in backward.
    """

    INPUTS = "its input"
    COPY = "a copy of its input"
    OUTPUT = "its output"
    AS_TORCH = "its output, since torch's own runs when a gradient is needed"


class Call(NamedTuple):
    spec: Spec
    saves: Saves
    keep: Keep
    alike: bool  # Whether the steps give one input's shape or dtype, so that both must have it.
    widens: bool  # Whether the steps include a power, and other code can see the result's dtype.
    # Only float64 notices rounded constants, `.float()` or softplus's threshold.
    serves_float64: bool

    def serves(self, x: Tensor) -> bool:
        return self.serves_float64 or x.dtype is not torch.float64


def dtype_after(x: Tensor, projection: bool, power: bool) -> torch.dtype:
    """The dtype that x has after a linear layer, a power, or both in that order.

    A GPU's autocast takes `pow`, `square` and `softplus` to float32, and so all that follows.
    """
    dtype = linear_dtype(x.dtype, x.device) if projection else x.dtype
    if not power or autocast_dtype(x.device) is None:
        return dtype
    return torch.empty(0, dtype=dtype, device=x.device).pow(2).dtype


def activate(call: Call, inputs: Tensors) -> Tensor | None:
    spec, saves, keep, alike, widens, _ = call
    if not _are_suitable(call, inputs):
        return None
    if widens and (dtype := dtype_after(inputs[0], False, True)) is not inputs[0].dtype:
        if alike:
            return None
        inputs = (inputs[0].to(dtype), *inputs[1:])
    operation = activate_operation(keep is Keep.FP8)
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


def mlp_from_input(
    call: Call, biased: Flags, linear: Callable[..., Tensor], tensors: Tensors
) -> Tensor | None:
    """Also do the work of the projections, and of the down projection if its tensors are given."""
    x = tensors[0]
    if linear is not F.linear or not (type(x) is Tensor or type(x) is Parameter) or x.is_nested:
        return None
    if not call.serves(x):
        return None
    if call.widens and dtype_after(x, True, True) is not dtype_after(x, True, False):
        return None
    if is_grad_enabled():
        if call.keep is not Keep.INPUT:
            if not is_dynamo_compiling() and whole.is_short(x, tensors[1]):
                return None  # The operation would take the same steps as the program does next.
        elif not tensors[1].requires_grad:  # A frozen layer lets the caller write to its input.
            tensors = (x.clone(), *tensors[1:])
    try:
        plan = whole.plan_mlp(call.spec, biased, call.keep, tensors)
    except (TypeError, ValueError):
        return None
    return plan.call(tensors)[0]


def activate_and_project(
    call: Call, inputs: Tensors, linear: Callable[..., Tensor], parameters: Tensors
) -> Tensor | None:
    """Also do the work of `linear(product, *parameters)`."""
    tensors = inputs + parameters
    # Our operation calls F.linear. If that is a patch around `linear`, it has been traced already.
    if not (is_grad_enabled() and linear is F.linear and _are_suitable(call, inputs)):
        return None
    try:
        plan = plan_gated_linear(call.spec, len(inputs), tensors, call.keep is Keep.FP8)
    except (TypeError, ValueError):
        return None
    return plan.call(tensors)[0]


def _are_suitable(call: Call, inputs: Tensors) -> bool:
    first, last = inputs[0], inputs[-1]
    if type(first) is not Tensor or type(last) is not Tensor:
        local = all([type(x) in (Tensor, Parameter) or is_pending(x) for x in inputs])
        if not (local or are_dtensors(inputs)):
            return False
    if not (call.serves_float64 or (call.serves(first) and call.serves(last))):
        return False
    return not call.alike or (first.shape == last.shape and first.dtype is last.dtype)
