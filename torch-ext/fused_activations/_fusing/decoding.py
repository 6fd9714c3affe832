"""A shortcut for gated MLPs of plain linear layers, without gradients.

In `generate` the host is the limit, and each MLP finds the processor's caches cold. There the
general way's checks cost more than fusing saves. Here gate and up come straight from torch's own
matrix product, so that less needs checking, and the product can be written over the gate.
"""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._nn import linear
from torch.autograd import forward_ad
from torch.nn import Parameter
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from .. import _forms
from .._backends import Inputs, Run
from .._cache import recall, remember
from .._dispatch import forced
from .._plans import plan_for
from .._signature import are_plain
from .._spec import Recipe, Spec
from .recipes import Guard, holds


def offer(function: Any, guard: Guard, recipe: Recipe) -> None:
    """If the recipe is such an MLP's, `decode` serves it from now on, in place of any other."""
    spec, before, projections, gate_last, after, linears = recipe
    layers = before + (projections[::-1] if gate_last else projections) + after
    shaped = recipe.is_gated() and len(after) == 1 and len(before) == (0 if projections else 1)
    if shaped and set(layers) <= set(linears):
        remember(function, (guard, spec, layers[0], layers[-2], layers[-1]))


def decode(module: nn.Module, function: Any, x: Any) -> Tensor | None:
    """`function(module, x)`, or None if the shortcut does not apply."""
    shortcut = recall(function)
    if shortcut is None or type(x) is not Tensor or x.is_nested:
        return None
    guard, spec, first, second, last = shortcut
    if (
        _global_forward_hooks
        or _global_forward_pre_hooks
        or F.linear is not linear
        or forward_ad._current_level >= 0
        or _are_functorch_transforms_active()
        or _is_torch_function_mode_enabled()
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or not holds(guard, module, False)
    ):
        return None
    children: Any = module._modules
    a, b, c = children[first]._parameters, children[second]._parameters, children[last]._parameters
    if type(a["weight"]) is not Parameter or type(b["weight"]) is not Parameter:
        return None

    gate = linear(x, a["weight"], a["bias"])
    if spec.layout:
        inputs: Inputs = (gate,)
        of_up = None
    else:
        up = linear(x, b["weight"], b["bias"])
        inputs, of_up = (gate, up), (type(up), up.shape, up.stride(), up.get_device())
    key = (guard, forced(), type(gate), gate.shape, gate.stride(), gate.dtype, gate.device, of_up)
    run = recall(key) or remember(key, _prepared(spec, inputs))
    if run is None:
        return None
    (x,) = run(inputs)
    inputs = gate = up = None  # type: ignore[assignment]  # Freed before the next allocation.
    return linear(x, c["weight"], c["bias"])


def _prepared(spec: Spec, inputs: Inputs) -> Run | None:
    if not (are_plain(inputs) and inputs[0].is_floating_point()):
        return None
    plan = plan_for(spec, ("x",) if spec.layout else ("gate", "up"), inputs)
    if not spec.layout and inputs[0].shape == inputs[1].shape:
        plan = plan.derive(inputs, _forms.overwriting)
    return plan.run
