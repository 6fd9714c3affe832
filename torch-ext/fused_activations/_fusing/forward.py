"""What runs in place of another module's method. Where it cannot do the same, that method runs."""

from typing import Any, Callable

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from .._core.ownership import is_ours
from .._core.spec import Spec
from .._core.tensors import Tensors
from .._host.modules import CAN_INSPECT, GLOBAL_HOOKS, attribute, child_parameters
from .._mlp.gated_linear import apply_gated_linear
from .._pointwise.autograd import ACTIVATE, RELU_SAVING_OUTPUT
from .._quantized.fp8_cache import activate_operation
from .decoding import decode, offer_shortcut
from .guards import guard_for
from .recipe import Recipe
from .recognition import recognise

Method = Callable[..., Tensor]


def fixed_forward(spec: Spec) -> Method:
    """The forward of a layer that computes `spec`, whichever module adopts it."""
    recipe = Recipe(spec)

    def forward(self: nn.Module, input: Tensor) -> Tensor:
        if _is_supported(input) or is_ours(type(self).forward):
            return _run_recipe(self, recipe, input, False)
        return type(self).forward(self, input)

    forward.recipe = recipe  # type: ignore[attr-defined]
    return forward


def fused_method(name: str, saves_fp8: bool) -> Method:
    """A method that fuses its class's method of that name, and takes its argument by any name."""

    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        function = getattr(type(self), name)
        if len(args) + len(kwargs) != 1:
            return function(self, *args, **kwargs)
        return run_fused(self, function, args[0] if args else [*kwargs.values()][0], saves_fp8)

    method.__name__ = name  # Unpickling finds a bound method by its name, and so gets the class's.
    return method


def run_fused(module: nn.Module, function: Any, x: Tensor, saves_fp8: bool = False) -> Tensor:
    """Compute `function(module, x)`, with our code wherever that is known to give the same."""
    if not CAN_INSPECT or any(GLOBAL_HOOKS):
        return function(module, x)
    compiling = is_dynamo_compiling()
    decoding = not (compiling or is_grad_enabled())
    if decoding and (out := decode(module, function, x)) is not None:
        return out
    if not _is_supported(x):
        return function(module, x)
    guard = None if compiling else guard_for(module, function)  # Dynamo makes guards of its own.
    outcome = guard.outcome if guard else recognise(module, function)[0]
    if not isinstance(outcome, Recipe):
        return function(module, x)
    if guard and decoding and outcome.linears:
        offer_shortcut(function, guard, outcome)
    return _run_recipe(module, outcome, x, saves_fp8)


def _is_supported(x: object) -> bool:
    """torch's activations also take integer, complex, sparse and nested tensors. Ours do not."""
    if not isinstance(x, Tensor):
        return False
    return x.is_floating_point() and x.layout is torch.strided and not x.is_nested


def _run_recipe(module: nn.Module, recipe: Recipe, x: Tensor, saves_fp8: bool) -> Tensor:
    spec, before, projections, gate_last, after, linears = recipe
    for name in before:
        x = _call_child(module, name, linears, x)
    inputs: Tensors = (x,)
    if projections:
        first, second = projections
        inputs = _call_child(module, first, linears, x), _call_child(module, second, linears, x)
        inputs = inputs[::-1] if gate_last else inputs

    if is_grad_enabled() and after and after[0] in linears:
        down, after = child_parameters(module, after[0]), after[1:]
        x = apply_gated_linear(spec, inputs, down["weight"], down["bias"], saves_fp8)
    else:
        if projections or spec.layout:
            operation = activate_operation(saves_fp8)
        else:  # The next layer saves relu's output anyway, so saving that too costs nothing.
            operation = RELU_SAVING_OUTPUT if spec.activation == "relu" else ACTIVATE
        (x,) = operation.plan(spec, inputs).call(inputs)
    del inputs  # Without gradients, this frees them before the next layer allocates.
    for name in after:
        x = _call_child(module, name, linears, x)
    return x


def _call_child(module: nn.Module, name: str, linears: tuple[str, ...], x: Tensor) -> Tensor:
    """A plain linear layer is not called as a module, which saves host time."""
    if name not in linears:
        return attribute(module, name)(x)
    parameters = child_parameters(module, name)
    return F.linear(x, parameters["weight"], parameters["bias"])
