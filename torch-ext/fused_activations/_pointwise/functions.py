"""The public autograd Functions, under Liger's and PhysicsNeMo's names."""

import inspect
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.autograd import Function
from torch.autograd.function import FunctionCtx

from .._core import checks
from .._core.carried import any_carried
from .._core.spec import SPECS, Options, Spec
from .._core.tensors import Tensors
from .._host.autograd import direct_apply
from .._host.torch_state import may_be_watched
from .._runtime.modes import EAGER, describe
from .autograd import Activate, FusedActivation

PUBLIC = Activate("public_function", FusedActivation, gated_names=("a", "b"))

_ONE = 1.0  # A multiplier that is this very object is the default, and so needs no checking.


def multiplier(name: str, value: Any, ctx: Any = None) -> float:
    """Liger takes a tensor too, and reads it on the host. `ctx` is that of a running Function."""
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"{name} must have one element, got shape {tuple(value.shape)}")
        if value.requires_grad and (is_grad_enabled() or hasattr(ctx, "needs_input_grad")):
            raise ValueError(
                f"{name} gets no gradient, but requires one: detach it, or multiply by it yourself"
            )
        value = value.item()
    return checks.finite(name, value)


def run_forward(ctx: Any, spec: Spec, inputs: Tensors) -> Tensor:
    ctx.plan = plan = PUBLIC.plan(spec, inputs)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs)
    return plan.run(inputs)[0]


class PublicFunction(Function):
    """Gives each Function the shared backward, and an `apply` that skips autograd when it can."""

    backward = staticmethod(FusedActivation.backward)

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        if kwargs:  # Autograd sees only positional arguments.
            bound = inspect.signature(cls.forward).bind(None, *args, **kwargs)
            bound.apply_defaults()
            args = bound.args[1:]
        if is_grad_enabled():
            for x in args:
                if isinstance(x, Tensor) and x.requires_grad:
                    if (not may_be_watched() or describe(())[0] is EAGER) and not any_carried(args):
                        return direct_apply(cls)(*args)
                    break  # Under a transform or a tracer, the plan's `run` is differentiable.
        return cls.forward(FunctionCtx(), *args)


class SiLUMul(PublicFunction):
    """silu(a · gate_multiplier) · b · down_multiplier. Backward saves a and b.

    It is also exported under Liger's name, `LigerSiLUMulFunction`.

    Args:
        a: The floating-point tensor to activate.
        b: The other factor, on the same device. The two broadcast and promote as in torch.
        gate_multiplier: A finite number that scales a, or a tensor of one. The default is 1.
        down_multiplier: The same for the result.

    Example:
        >>> fa.SiLUMul.apply(torch.ones(1), torch.tensor([2.0]))
        tensor([1.4621])
    """

    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, gate_multiplier: float = _ONE, down_multiplier: float = _ONE
    ) -> Tensor:
        spec = SPECS["silu"]
        if gate_multiplier is not _ONE or down_multiplier is not _ONE:
            options = Options(
                gate_scale=multiplier("gate_multiplier", gate_multiplier, ctx),
                scale=multiplier("down_multiplier", down_multiplier, ctx),
            )
            spec = Spec("silu", options)
        return run_forward(ctx, spec, (a, b))


class GELUMul(PublicFunction):
    """gelu(a) · b, with the tanh form of GELU. Backward saves a and b.

    It is also exported under Liger's name, `LigerGELUMulFunction`.

    Args:
        a: The floating-point tensor to activate.
        b: The other factor, on the same device. The two broadcast and promote as in torch.

    Example:
        >>> fa.GELUMul.apply(torch.ones(1), torch.tensor([2.0]))
        tensor([1.6824])
    """

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        return run_forward(ctx, SPECS["gelu_tanh"], (a, b))


class Sigmoid(PublicFunction):
    """1 / (1 + exp(-x)). Backward saves x.

    Args:
        x: Any tensor of real numbers. Integers and bools give the default float type.

    Example:
        >>> fa.Sigmoid.apply(torch.zeros(1))
        tensor([0.5000])
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return run_forward(ctx, SPECS["sigmoid"], (checks.integers_as_floats(x),))


class FusedSiLU(PublicFunction):
    """x · sigmoid(x), under PhysicsNeMo's name. Backward saves x.

    Args:
        x: A floating-point tensor.

    Example:
        >>> fa.FusedSiLU.apply(torch.ones(1))
        tensor([0.7311])
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return run_forward(ctx, SPECS["silu"], (x,))


class FusedSiLU_deriv_1(PublicFunction):
    """The first derivative of SiLU, under PhysicsNeMo's name. Backward saves x.

    Args:
        x: A floating-point tensor.

    Example:
        >>> fa.FusedSiLU_deriv_1.apply(torch.ones(1))
        tensor([0.9277])
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return run_forward(ctx, Spec("silu", order=1), (x,))


class FusedSiLU_deriv_2(PublicFunction):
    """The second derivative of SiLU, under PhysicsNeMo's name. Backward saves x.

    Args:
        x: A floating-point tensor.

    Example:
        >>> fa.FusedSiLU_deriv_2.apply(torch.ones(1))
        tensor([0.3024])
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return run_forward(ctx, Spec("silu", order=2), (x,))


class FusedSiLU_deriv_3(PublicFunction):
    """The third derivative of SiLU, under PhysicsNeMo's name. Backward saves x.

    Args:
        x: A floating-point tensor.

    Example:
        >>> fa.FusedSiLU_deriv_3.apply(torch.ones(1))
        tensor([-0.3079])
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return run_forward(ctx, Spec("silu", order=3), (x,))


LigerSiLUMulFunction = SiLUMul
LigerGELUMulFunction = GELUMul
