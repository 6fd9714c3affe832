"""`gated_mlp` and `mlp`."""

from __future__ import annotations

from torch import Tensor

from .._core.gating import Gating, gating_spec, named_spec
from .._core.spec import Spec
from .._core.tensors import Tensors
from .settings import read_keep
from .whole import plan_mlp


def gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    activation: str | Gating = "silu",
    *,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    keep: str = "projections",
) -> Tensor:
    """`F.linear(gated(F.linear(x, gate_weight), F.linear(x, up_weight), activation), down_weight)`.

    Backward saves x, the weights and what `keep` says. Autocast applies as in `F.linear`.

    Args:
        x: A floating-point tensor of shape [..., hidden].
        gate_weight: [intermediate, hidden].
        up_weight: [intermediate, hidden].
        down_weight: [outputs, intermediate].
        activation: A name or a `Gating`, as for `gated`.
        gate_bias: [intermediate], or None.
        up_bias: [intermediate], or None.
        down_bias: [outputs], or None.
        keep: "projections" saves gate and up, and "fp8" saves scaled FP8 copies of them. "input"
            saves neither, and takes a long input in tiles, so that neither ever exists whole.

    Example:
        >>> gate_weight, up_weight = torch.ones(2, 8, 4)
        >>> fa.gated_mlp(torch.ones(3, 4), gate_weight, up_weight, torch.ones(4, 8)).shape
        torch.Size([3, 4])
    """
    spec, weights = gating_spec(activation), (gate_weight, up_weight)
    return _call(spec, keep, x, weights, (gate_bias, up_bias), down_weight, down_bias)


def mlp(
    x: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    activation: str = "gelu",
    *,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    keep: str = "projections",
) -> Tensor:
    """`F.linear(activate(F.linear(x, up_weight), activation), down_weight)`.

    Backward saves x, the weights and what `keep` says. Autocast applies as in `F.linear`.

    Args:
        x: A floating-point tensor of shape [..., hidden].
        up_weight: [intermediate, hidden].
        down_weight: [outputs, intermediate].
        activation: A name, as for `activate`.
        up_bias: [intermediate], or None.
        down_bias: [outputs], or None.
        keep: As for `gated_mlp`, with the one projection in place of gate and up.

    Example:
        >>> fa.mlp(torch.ones(3, 4), torch.ones(8, 4), torch.ones(4, 8), keep="input").shape
        torch.Size([3, 4])
    """
    spec = named_spec("activation", activation)
    return _call(spec, keep, x, (up_weight,), (up_bias,), down_weight, down_bias)


def _call(
    spec: Spec,
    keep: str,
    x: Tensor,
    weights: Tensors,
    biases: tuple[Tensor | None, ...],
    down_weight: Tensor,
    down_bias: Tensor | None,
) -> Tensor:
    down = (down_weight,) if down_bias is None else (down_weight, down_bias)
    tensors = (x, *weights, *[bias for bias in biases if bias is not None], *down)
    biased = tuple([bias is not None for bias in biases])
    return plan_mlp(spec, biased, read_keep(keep), tensors).call(tensors)[0]
