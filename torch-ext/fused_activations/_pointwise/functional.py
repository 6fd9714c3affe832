"""The public activation functions."""

from __future__ import annotations

from torch import Tensor

from .._core import checks
from .._core.activations import ACTIVATIONS
from .._core.carried import Carried
from .._core.gating import Gating, gating_spec, named_spec
from .._core.spec import GELU_NAMES, PACKINGS, SPECS, Spec
from .._core.tensors import Tensors
from .autograd import ACTIVATE

_HIGHEST_ORDER = 1000  # The work grows with its square, and a little beyond, binomials overflow.


def _gelu_spec(approximate: str) -> Spec:
    return SPECS[GELU_NAMES[checks.choice("approximate", approximate, GELU_NAMES)]]


def as_column(row_scale: Tensor) -> Tensors:
    """The rows' scales as the operand of a call, which broadcasts against its result."""
    if not isinstance(row_scale, Carried):
        checks.tensor("row_scale", row_scale)
    return (row_scale.unsqueeze(-1),)


def activate(x: Tensor, activation: str, **parameter: float) -> Tensor:
    """Apply the activation of that name to x.

    Backward saves x. Where only the torch backend can run, sigmoid and tanh save their result
    instead, as torch's own do.

    Args:
        x: A floating-point tensor of any shape and strides.
        activation: "sigmoid", "tanh", "silu", "gelu", "gelu_tanh", "quick_gelu", "relu",
            "squared_relu", "softplus", "situ", "fatrelu", "leaky_relu", "sin" or "cos".
        parameter: `beta` for softplus and situ, `alpha` for quick_gelu, `threshold` for fatrelu,
            or `negative_slope` for leaky_relu.

    Example:
        >>> fa.activate(torch.tensor([-1.0, 3.0]), "squared_relu")
        tensor([0., 9.])
    """
    return ACTIVATE.plan(named_spec("activation", activation, parameter), (x,)).call((x,))[0]


def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + exp(-x)).

    Backward saves x, or the result where only the torch backend can run.

    Args:
        x: Any tensor of real numbers. Integers and bools give the default float type.

    Example:
        >>> fa.sigmoid(torch.tensor([0]))
        tensor([0.5000])
    """
    return ACTIVATE.call(SPECS["sigmoid"], (checks.integers_as_floats(x),))[0]


def silu(x: Tensor) -> Tensor:
    """x · sigmoid(x). Backward saves x.

    Args:
        x: A floating-point tensor.

    Example:
        >>> fa.silu(torch.ones(1))
        tensor([0.7311])
    """
    return ACTIVATE.plan(SPECS["silu"], (x,)).call((x,))[0]


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """x · Φ(x), where Φ is the normal distribution function. Backward saves x.

    Args:
        x: A floating-point tensor.
        approximate: "none" for the exact GELU, or "tanh" for its tanh form.

    Example:
        >>> fa.gelu(torch.ones(1))
        tensor([0.8413])
    """
    return ACTIVATE.plan(_gelu_spec(approximate), (x,)).call((x,))[0]


def derivative(x: Tensor, activation: str, order: int = 1, **parameter: float) -> Tensor:
    """An activation's derivative at x. It can be differentiated further, and backward saves x.

    Args:
        x: A floating-point tensor.
        activation: A name, as for `activate`.
        order: Which derivative. Order 0 is the activation itself, and a smooth one has up to 1000.
        parameter: The activation's own, as for `activate`.

    Example:
        >>> fa.derivative(torch.zeros(1), "silu", order=2)
        tensor([0.5000])
    """
    spec, order = (
        named_spec("activation", activation, parameter),
        checks.at_least("order", order, 0),
    )
    if not ACTIVATIONS[spec.activation].smooth:
        order = min(order, 3)  # From there on, all are zero.
    if order > _HIGHEST_ORDER:
        raise ValueError(
            f"order must be at most {_HIGHEST_ORDER} for {spec.activation}, got {order}"
        )
    return ACTIVATE.plan(Spec(spec.activation, spec.options, order=order), (x,)).call((x,))[0]


def gated(
    gate: Tensor, up: Tensor, activation: str | Gating = "silu", *, row_scale: Tensor | None = None
) -> Tensor:
    """activation(gate) · up. Backward saves its inputs, and recomputes the activation.

    Args:
        gate: The floating-point tensor to activate.
        up: The other factor, on the same device. The two broadcast and promote as in torch.
        activation: A name, as for `activate`, or a `Gating` with a parameter, clamps or scales.
        row_scale: A differentiable factor for each row, of the result's shape without its last
            dimension. It may have any floating-point dtype, and does not change the result's.

    Example:
        >>> fa.gated(torch.tensor([-1.0, 2.0]), torch.tensor(3.0), "relu")
        tensor([0., 6.])
    """
    inputs = (gate, up) if row_scale is None else (gate, up) + as_column(row_scale)
    return ACTIVATE.plan(gating_spec(activation), inputs).call(inputs)[0]


def silu_mul(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) · up, which is SwiGLU's gate. Backward saves gate and up.

    Args:
        gate: The floating-point tensor to activate.
        up: The other factor, as for `gated`.

    Example:
        >>> fa.silu_mul(torch.ones(1), torch.tensor([2.0]))
        tensor([1.4621])
    """
    inputs = gate, up
    return ACTIVATE.plan(SPECS["silu"], inputs).call(inputs)[0]


def gelu_mul(gate: Tensor, up: Tensor, approximate: str = "tanh") -> Tensor:
    """gelu(gate) · up, which is GeGLU's gate. Backward saves gate and up.

    Args:
        gate: The floating-point tensor to activate.
        up: The other factor, as for `gated`.
        approximate: "tanh", which is the default as in Liger, or "none" for the exact GELU.

    Example:
        >>> fa.gelu_mul(torch.ones(1), torch.tensor([2.0]))
        tensor([1.6824])
    """
    inputs = gate, up
    return ACTIVATE.plan(_gelu_spec(approximate), inputs).call(inputs)[0]


def gated_packed(
    x: Tensor,
    activation: str | Gating = "silu",
    *,
    layout: str = "gate_first",
    dim: int = -1,
    block: int = 1,
    row_scale: Tensor | None = None,
) -> Tensor:
    """`gated` of the two halves of x. Backward saves x, and writes its gradient in one piece.

    Args:
        x: A floating-point tensor whose size along `dim` is even.
        activation: A name or a `Gating`, as for `gated`.
        layout: "gate_first", "gate_last", or "interleaved" with the gate at even positions.
        dim: The dimension that holds both halves.
        block: With "interleaved", gate and up alternate in runs of this many.
        row_scale: A factor for each row, as for `gated`.

    Example:
        >>> fa.gated_packed(torch.tensor([1.0, 2.0, 3.0, 4.0]), "relu", layout="interleaved")
        tensor([ 2., 12.])
    """
    spec = gating_spec(activation)
    layout, dim = checks.choice("layout", layout, PACKINGS), checks.integer("dim", dim)
    if checks.at_least("block", block, 1) > 1 and layout != "interleaved":
        raise ValueError(f'block must be 1 unless layout is "interleaved", got {block}')
    inputs = (x,) if row_scale is None else (x,) + as_column(row_scale)
    spec = Spec(spec.activation, spec.options, layout, dim, 0, int(block))
    return ACTIVATE.plan(spec, inputs).call(inputs)[0]


def glu(x: Tensor, dim: int = -1) -> Tensor:
    """The first half of x times the sigmoid of the second, as in torch. Backward saves x.

    Args:
        x: A floating-point tensor whose size along `dim` is even.
        dim: The dimension that holds both halves.

    Example:
        >>> fa.glu(torch.tensor([4.0, 0.0]))
        tensor([2.])
    """
    return gated_packed(x, "sigmoid", layout="gate_last", dim=dim)
