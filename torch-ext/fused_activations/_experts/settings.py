"""What a call of `gated_experts` computes, and whether its tensors fit together."""

from __future__ import annotations

from typing import NamedTuple

import torch

from .._core.portable import portable
from .._core.tensors import Tensors, linear_dtype
from .._mlp.settings import Keep
from .._pointwise.forms import Form

X, INDEX, WEIGHTS, GATE_UP, DOWN = range(5)  # The call's tensors. Any biases follow.

_INDICES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_DIMENSIONS = {
    "x": ("tokens", "hidden"),
    "index": ("tokens", "choices"),
    "weights": ("tokens", "choices"),
    "gate_up_weight": ("experts", "2 · intermediate", "hidden"),
    "down_weight": ("experts", "outputs", "intermediate"),
    "gate_up_bias": ("experts", "2 · intermediate"),
    "down_bias": ("experts", "outputs"),
}


@portable
class Experts(NamedTuple):
    activation: Form
    biased: tuple[bool, bool]  # For the packed projection and for the down projection.
    keep: Keep

    def bias_indices(self) -> tuple[int, int]:
        """Where each projection's bias is among the tensors, or 0 if it has none."""
        first, second = self.biased
        return DOWN + 1 if first else 0, DOWN + 1 + first if second else 0

    def names(self) -> list[str]:
        """Those of the tensors, as `gated_experts` has them."""
        return [name for name, flag in zip(_DIMENSIONS, (True,) * 5 + self.biased) if flag]


def misfit(experts: Experts, tensors: Tensors) -> Exception | None:
    """The error to raise if they do not suit each other. All but the index must be floating."""
    x, sizes = tensors[X], {}  # type: torch.Tensor, dict[str, int]
    for name, tensor in zip(experts.names(), tensors):
        if tensor.device != x.device:
            return ValueError(f"{name} must be on x's device, {x.device}, got {tensor.device}")
        if name == "index" and tensor.dtype not in _INDICES:
            return TypeError(
                f"index must be int64, int32, int16, int8 or uint8, got {tensor.dtype}"
            )
        differs = linear_dtype(tensor.dtype, x.device) is not linear_dtype(x.dtype, x.device)
        if differs and name not in ("index", "weights"):
            return TypeError(f"{name} must have the dtype of x, {x.dtype}, got {tensor.dtype}")
        words, shape = _DIMENSIONS[name], tuple(tensor.shape)
        pairs = list(zip(words, shape))
        if len(shape) != len(words) or any(
            [word in sizes and sizes[word] != n for word, n in pairs]
        ):
            known = [f"{word} = {sizes[word]}" if word in sizes else word for word in words]
            return ValueError(f"{name} must have shape [{', '.join(known)}], got {shape}")
        sizes.update(pairs)
        if name == "gate_up_weight":
            if shape[1] % 2:
                return ValueError(f"{name} must have an even size along dim 1, got shape {shape}")
            sizes["intermediate"] = shape[1] // 2
    return None
