"""`gated_experts`."""

from __future__ import annotations

from torch import Tensor

from .._core import checks
from .._core.carried import examples
from .._core.gating import Gating, gating_spec
from .._core.spec import PACKINGS, Spec
from .._core.tensors import Run, Tensors
from .._mlp.settings import Keep, read_keep
from .._runtime.binding import Binder
from .passes import WHOLE_EXPERTS
from .settings import lay_out, misfit


def gated_experts(
    x: Tensor,
    index: Tensor,
    weights: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    activation: str | Gating = "silu",
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    layout: str = "gate_first",
    keep: str = "projections",
) -> Tensor:
    """For each token t, the sum over k of `weights[t, k]` · expert `index[t, k]`'s MLP of `x[t]`.

    Backward saves x, the weights and the packed projection, but no gathered input, activation or
    expert's output. Results and gradients are deterministic. Autocast applies as in `F.linear`.

    Args:
        x: A floating-point tensor of shape [tokens, hidden].
        index: Integers of shape [tokens, choices]. One outside 0 to experts - 1 adds nothing.
        weights: [tokens, choices], of any floating-point dtype. It gets a gradient too.
        gate_up_weight: [experts, 2 · intermediate, hidden]. It may be a transposed view.
        down_weight: [experts, hidden, intermediate], likewise.
        activation: A name or a `Gating`, as for `gated`.
        gate_up_bias: [experts, 2 · intermediate], or None.
        down_bias: [experts, hidden], or None.
        layout: How gate and up are packed, as for `gated_packed`.
        keep: As for `gated_mlp`.

    Example:
        >>> x, index, weights = torch.ones(3, 4), torch.tensor([[0, 2]] * 3), torch.ones(3, 2)
        >>> fa.gated_experts(x, index, weights, torch.ones(5, 16, 4), torch.ones(5, 4, 8)).shape
        torch.Size([3, 4])
    """
    gating = gating_spec(activation)
    spec = Spec(gating.activation, gating.options, checks.choice("layout", layout, PACKINGS))
    biases = [bias for bias in (gate_up_bias, down_bias) if bias is not None]
    tensors = (x, index, weights, gate_up_weight, down_weight, *biases)
    biased = (gate_up_bias is not None, down_bias is not None)
    return _binder.route((spec, biased, read_keep(keep)), tensors, 3)(tensors)[0]


def _bind(request: tuple[Spec, tuple[bool, bool], Keep], tensors: Tensors, is_bound: bool) -> Run:
    (spec, biased, keep), tensors = request, examples(tensors)
    experts = lay_out(spec, keep, biased)
    for name, tensor in zip(experts.names(), tensors):
        (checks.tensor if name == "index" else checks.floating)(name, tensor)
    if (error := misfit(experts, tensors)) is not None:
        raise error
    return WHOLE_EXPERTS.bind(experts, tensors, is_bound)


_binder = Binder(_bind)
