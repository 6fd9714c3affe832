"""What runs in place of another module's method. If it cannot do the same, that method runs."""

from __future__ import annotations

from typing import Any, Callable

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from .._autograd import evaluate
from .._hooks import GLOBAL_HOOKS, attribute, is_ours
from .._linear import evaluate_linear
from .._spec import Recipe, Spec
from .decoding import decode, offer
from .recipes import guard_for, recipe_for

Method = Callable[..., Tensor]


def fixed(spec: Spec) -> Method:
    """The forward of a layer that computes `spec`, whichever module adopts it."""
    recipe = Recipe(spec)

    def forward(self: nn.Module, input: Tensor) -> Tensor:
        if _is_servable(input) or is_ours(type(self).forward):
            return _run(self, recipe, input, False)
        return type(self).forward(self, input)

    forward.recipe = recipe  # type: ignore[attr-defined]
    return forward


def imitate(module: nn.Module, function: Any, x: Tensor, quantized: bool = False) -> Tensor:
    """`function(module, x)`, fused."""
    decoding = not (is_grad_enabled() or is_dynamo_compiling())
    if decoding and (out := decode(module, function, x)) is not None:
        return out
    if any(GLOBAL_HOOKS) or not _is_servable(x):
        return function(module, x)
    guard = guard_for(module, function) if decoding else None
    recipe = guard.outcome if guard else recipe_for(module, function)
    if isinstance(recipe, str):
        return function(module, x)
    if guard and recipe.linears:
        offer(function, guard, recipe)
    return _run(module, recipe, x, quantized)


def imitation(method: str, quantized: bool) -> Method:
    """A method of that name that imitates its class's, and takes its argument by any name."""

    def imitator(self: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        function = getattr(type(self), method)
        if len(args) + len(kwargs) != 1:
            return function(self, *args, **kwargs)
        return imitate(self, function, args[0] if args else [*kwargs.values()][0], quantized)

    imitator.__name__ = method  # Unpickling looks a bound method up by its name.
    return imitator


def imitates(function: object) -> bool:
    """Whether it is ours, and computes what the method that it replaced did."""
    return is_ours(function) and not hasattr(function, "recipe")


def _is_servable(x: object) -> bool:
    """torch's activations also take integer, complex, sparse and nested tensors."""
    if not isinstance(x, Tensor):
        return False
    return x.is_floating_point() and x.layout is torch.strided and not x.is_nested


def _run(module: nn.Module, recipe: Recipe, x: Tensor, quantized: bool) -> Tensor:
    spec, before, projections, gate_last, after, linears = recipe
    for name in before:
        x = _call(module, name, linears, x)
    names, inputs = ("x",), (x,)  # type: tuple[str, ...], tuple[Tensor, ...]
    if projections:
        first, second = projections
        inputs = _call(module, first, linears, x), _call(module, second, linears, x)
        names, inputs = ("gate", "up"), inputs[::-1] if gate_last else inputs

    if is_grad_enabled() and after and after[0] in linears:
        down = attribute(module, after[0])
        x = evaluate_linear(spec, names, inputs, down.weight, down.bias, quantized)
        after = after[1:]
    elif projections or spec.layout:
        x = evaluate(spec, names, inputs, "fp8" if quantized else "inputs")
    else:  # The next layer keeps relu's output anyway.
        x = evaluate(spec, names, inputs, "output" if spec.activation == "relu" else "inputs")
    del inputs  # Without gradients, this frees them before the next layer allocates.
    for name in after:
        x = _call(module, name, linears, x)
    return x


def _call(module: Any, name: str, linears: tuple[str, ...], x: Tensor) -> Tensor:
    """A plain child is not called as a module, which saves host time."""
    if name not in linears:
        return attribute(module, name)(x)
    parameters = module._modules[name]._parameters
    return F.linear(x, parameters["weight"], parameters["bias"])
