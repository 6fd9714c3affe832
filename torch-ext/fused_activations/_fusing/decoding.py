"""A shortcut for gated MLPs of plain linear layers, when no gradients are needed.

In `generate` the host is the limit, and each MLP finds the processor's caches cold. There the
usual checks cost more than fusing saves. Here gate and up come straight from torch's own matrix
product, so less needs checking, and nothing else can see the gate, so the product may overwrite it.
"""

from __future__ import annotations

from types import BuiltinFunctionType
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn import Parameter
from torch.overrides import has_torch_function

from .._core.spec import Spec
from .._core.tensors import Tensors, are_plain
from .._host.modules import child_parameters
from .._host.torch_state import may_be_watched
from .._pointwise import forms
from .._pointwise.autograd import ACTIVATE
from .._runtime.backends import forced
from .._runtime.cache import Cache
from .._runtime.operation import Plan
from .guards import Guard
from .recipe import Recipe


class _Shortcut(NamedTuple):
    guard: Guard
    spec: Spec
    gate: str  # These name the linear layers. In a packed MLP, gate and up are the same one.
    up: str
    down: str


_shortcuts: Cache[_Shortcut] = Cache(1024)
_plans: Cache[Plan[forms.Form] | None] = Cache(8192)


def offer_shortcut(function: Any, guard: Guard, recipe: Recipe) -> None:
    """If the recipe suits the shortcut, make it the one that `decode` uses for this function."""
    spec, before, projections, gate_last, after, linears = recipe
    layers = before + (projections[::-1] if gate_last else projections) + after
    is_mlp = recipe.is_gated() and len(after) == 1 and len(before) == (0 if projections else 1)
    if is_mlp and set(layers) <= set(linears):
        _shortcuts.put(function, _Shortcut(guard, spec, layers[0], layers[-2], layers[-1]))


def decode(module: nn.Module, function: Any, x: Any) -> Tensor | None:
    """Compute `function(module, x)`, or return None if the shortcut does not apply."""
    shortcut, linear = _shortcuts.get(function), F.linear
    if shortcut is None or type(x) is not Tensor or x.is_nested:
        return None
    guard, spec, gate_name, up_name, down_name = shortcut
    intercepted = type(linear) is not BuiltinFunctionType or has_torch_function((x,))
    if intercepted or may_be_watched() or not guard.holds(module, False):
        return None
    of_gate, of_up = child_parameters(module, gate_name), child_parameters(module, up_name)
    if type(of_gate["weight"]) is not Parameter or type(of_up["weight"]) is not Parameter:
        return None

    gate = linear(x, of_gate["weight"], of_gate["bias"])
    if spec.layout:
        inputs: Tensors = (gate,)
        up_key = None
    else:
        up = linear(x, of_up["weight"], of_up["bias"])
        inputs, up_key = (gate, up), (type(up), up.shape, up.stride(), up.get_device())
    key = (guard, forced(), type(gate), gate.shape, gate.stride(), gate.dtype, gate.device, up_key)
    plan = _plans.get(key) or _plans.put(key, _plan_for(spec, inputs))
    if plan is None:
        return None
    (x,) = plan.run(inputs)
    inputs = gate = up = None  # type: ignore[assignment]  # This frees up before the next product.
    of_down = child_parameters(module, down_name)
    return linear(x, of_down["weight"], of_down["bias"])


def _plan_for(spec: Spec, inputs: Tensors) -> Plan[forms.Form] | None:
    if not (are_plain(inputs) and inputs[0].is_floating_point()):
        return None
    plan = ACTIVATE.plan(spec, inputs)
    if not spec.layout and inputs[0].shape == inputs[1].shape:
        return ACTIVATE.derive(plan, inputs, forms.over_the_gate)
    return plan
