"""The public autograd Functions, under Liger's and PhysicsNeMo's names."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import FunctionCtx

from . import _checks
from ._autograd import FusedActivation, call
from ._backends import Inputs
from ._plans import plan_for
from ._signature import signature
from ._spec import PLAIN, Options, Spec

_ONE = 1.0  # A default that can be recognised, and so need not be checked.


def _forward(ctx: Any, spec: Spec, names: tuple[str, ...], inputs: Inputs) -> Tensor:
    plan = plan_for(spec, names, inputs)
    ctx.plan = plan
    ctx.save_for_backward(*inputs)
    return (plan.run(inputs) if plan.opaque else call(plan, inputs))[0]


class _Elementwise(Function):
    """Shares one backward, and an `apply` that skips autograd as the functions do."""

    backward = staticmethod(FusedActivation.backward)

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        if kwargs:  # Autograd sees only positional arguments.
            bound = inspect.signature(cls.forward).bind(None, *args, **kwargs)
            bound.apply_defaults()
            args = bound.args[1:]
        if torch.is_grad_enabled():
            for x in args:
                if isinstance(x, Tensor) and x.requires_grad:
                    if isinstance(signature(()), str):
                        break  # This class can serve neither a transform nor a tracer.
                    return super(Function, cls).apply(*args)  # type: ignore[misc]
        return cls.forward(FunctionCtx(), *args)


class SiLUMul(_Elementwise):
    """`apply(a, b, gate_multiplier=1.0, down_multiplier=1.0)`

    silu(a · gate_multiplier) · b · down_multiplier
    """

    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, gate_multiplier: float = _ONE, down_multiplier: float = _ONE
    ) -> Tensor:
        spec = PLAIN["silu"]
        if gate_multiplier is not _ONE or down_multiplier is not _ONE:
            options = Options(
                gate_scale=_checks.finite("gate_multiplier", gate_multiplier),
                scale=_checks.finite("down_multiplier", down_multiplier),
            )
            spec = Spec("silu", options)
        return _forward(ctx, spec, ("a", "b"), (a, b))


class GELUMul(_Elementwise):
    """`apply(a, b)`: gelu(a) · b, with the tanh form of GELU."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        return _forward(ctx, PLAIN["gelu_tanh"], ("a", "b"), (a, b))


class Sigmoid(_Elementwise):
    """`apply(x)`: 1 / (1 + exp(-x))."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _forward(ctx, PLAIN["sigmoid"], ("x",), (_checks.integers_as_floats(x),))


class FusedSiLU(_Elementwise):
    """`apply(x)`: x · sigmoid(x)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _forward(ctx, PLAIN["silu"], ("x",), (x,))


class FusedSiLU_deriv_1(_Elementwise):
    """`apply(x)`: the first derivative of SiLU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _forward(ctx, Spec("silu", order=1), ("x",), (x,))


class FusedSiLU_deriv_2(_Elementwise):
    """`apply(x)`: the second derivative of SiLU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _forward(ctx, Spec("silu", order=2), ("x",), (x,))


class FusedSiLU_deriv_3(_Elementwise):
    """`apply(x)`: the third derivative of SiLU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _forward(ctx, Spec("silu", order=3), ("x",), (x,))


LigerSiLUMulFunction = SiLUMul
LigerGELUMulFunction = GELUMul
