"""Checks that the experts' tensors fit together. Errors use the names of `gated_experts`."""

import torch

from .._core import checks
from .._core.geometry import Dims
from .._core.tensors import Tensors, linear_dtype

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


def check_tensors(biased: tuple[bool, bool], tensors: Tensors) -> None:
    names = [name for name, flag in zip(_DIMENSIONS, (True,) * 5 + biased) if flag]
    x = tensors[0]
    sizes: dict[str, int] = {}
    for name, tensor in zip(names, tensors):
        (checks.tensor if name == "index" else checks.floating)(name, tensor)
        checks.device(name, tensor, x.device, "x")
        if name == "index" and tensor.dtype not in _INDICES:
            raise TypeError(f"index must be int64, int32, int16, int8 or uint8, got {tensor.dtype}")
        differs = linear_dtype(tensor.dtype, x.device) is not linear_dtype(x.dtype, x.device)
        if differs and name not in ("index", "weights"):
            raise TypeError(f"{name} must have the dtype of x, {x.dtype}, got {tensor.dtype}")
        _check_shape(name, tuple(tensor.shape), sizes)
        if name == "gate_up_weight":
            checks.packed(name, tensor, 1)
            sizes["intermediate"] = tensor.shape[1] // 2


def _check_shape(name: str, shape: Dims, sizes: dict[str, int]) -> None:
    """`sizes` has those that earlier tensors have fixed, and gains this one's."""
    words = _DIMENSIONS[name]
    pairs = list(zip(words, shape))
    if len(shape) != len(words) or any([word in sizes and sizes[word] != n for word, n in pairs]):
        known = [f"{word} = {sizes[word]}" if word in sizes else word for word in words]
        raise ValueError(f"{name} must have shape [{', '.join(known)}], got {shape}")
    sizes.update(pairs)
