"""`gated_mlp`, `mlp` and `gated_linear`."""

from __future__ import annotations

from typing import Optional

from torch import Tensor

from .._core import checks
from .._core.carried import examples
from .._core.gating import Gating, gating_spec, named_spec
from .._core.spec import Spec
from .._core.tensors import Run, Tensors
from .._runtime.binding import Binder
from .passes import WHOLE_MLP
from .settings import Keep, lay_out, misfit, named_parameters, read_keep

Layer = tuple[Tensor, Optional[Tensor]]  # A weight and a bias.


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
    layers = (gate_weight, gate_bias), (up_weight, up_bias), (down_weight, down_bias)
    return call(gating_spec(activation), read_keep(keep), (x,), layers)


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
    layers = (up_weight, up_bias), (down_weight, down_bias)
    return call(named_spec("activation", activation), read_keep(keep), (x,), layers)


def gated_linear(
    gate: Tensor,
    up: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | Gating = "silu",
    *,
    cache_quantized_input: bool = False,
) -> Tensor:
    """`F.linear(gated(gate, up, activation), weight, bias)`.

    Backward saves gate, up and the weight, and recomputes the product. If neither gate nor up needs
    a gradient, it saves just their product, which is one tensor instead of two.

    Args:
        gate: The floating-point tensor to activate, of shape [..., width].
        up: The other factor, as for `gated`.
        weight: [outputs, width]. It follows autocast as in `F.linear`.
        bias: [outputs], or None.
        activation: A name or a `Gating`, as for `gated`.
        cache_quantized_input: Whether backward saves scaled FP8 copies of gate and up instead.

    Example:
        >>> fa.gated_linear(torch.ones(3, 8), torch.ones(3, 8), torch.ones(4, 8)).shape
        torch.Size([3, 4])
    """
    saves_fp8 = checks.flag("cache_quantized_input", cache_quantized_input)
    keep = Keep.FP8 if saves_fp8 else Keep.PROJECTIONS
    return call(gating_spec(activation), keep, (gate, up), ((weight, bias),))


def call(spec: Spec, keep: Keep, inputs: Tensors, layers: tuple[Layer, ...]) -> Tensor:
    """The last layer is the down projection. If it is the only one, the inputs are gate and up."""
    tensors, counts = inputs, ()  # type: Tensors, tuple[int, ...]
    for weight, bias in layers:
        own = (weight,) if bias is None else (weight, bias)
        tensors, counts = tensors + own, (*counts, len(own))
    return _binder.route((spec, keep, counts), tensors, len(inputs))(tensors)[0]


def _bind(request: tuple[Spec, Keep, tuple[int, ...]], tensors: Tensors, is_bound: bool) -> Run:
    (spec, keep, counts), tensors = request, examples(tensors)
    mlp = lay_out(spec, keep, 2 if len(counts) == 1 else 0, counts[:-1], counts[-1:])
    checks.operands(("x",) if mlp.first.layers else ("gate", "up"), tensors[: mlp.input_count()])
    for name, index in named_parameters(mlp).items():
        checks.floating(name, tensors[index])
    if (error := misfit(mlp, tensors)) is not None:
        raise error
    return WHOLE_MLP.bind(mlp, tensors, is_bound)


_binder = Binder(_bind)
