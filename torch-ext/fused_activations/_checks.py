"""Validation of arguments. Each error names the argument, what came and what is accepted."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection

import torch
from torch import Tensor

_FLOATS = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))
_INTEGERS = frozenset(
    (torch.bool, torch.int8, torch.int16, torch.int32, torch.int64)
    + (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
)


def tensor(name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}")
    if x.is_nested or x.layout is not torch.strided:
        kind = "nested" if x.is_nested else x.layout
        raise TypeError(f"{name} must be a strided tensor, got a {kind} one")


def integers_as_floats(x: Tensor) -> Tensor:
    """An integer or bool tensor in the default float type; anything else as it is."""
    if isinstance(x, Tensor) and x.dtype in _INTEGERS:
        return x.to(torch.get_default_dtype())
    return x


def operands(names: tuple[str, ...], inputs: tuple[Tensor, ...]) -> None:
    for name, x in zip(names, inputs):
        tensor(name, x)
        if x.dtype not in _FLOATS:
            raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {x.dtype}")
    if len(inputs) == 1:
        return
    (gate_name, up_name), (gate, up) = names, inputs
    if gate.device != up.device:
        raise ValueError(
            f"{gate_name} and {up_name} must be on the same device, "
            f"got {gate.device} and {up.device}"
        )
    for left, right in zip(reversed(gate.shape), reversed(up.shape)):
        if left != right and left != 1 and right != 1:
            raise ValueError(
                f"{gate_name} and {up_name} must have shapes that broadcast, "
                f"got {tuple(gate.shape)} and {tuple(up.shape)}"
            )


def multiplier(name: str, value: float) -> float:
    if not isinstance(value, (float, numbers.Real)):
        raise TypeError(f"{name} must be a real number, got {type(value).__name__}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def choice(name: str, value: object, accepted: Collection[str]) -> str:
    if isinstance(value, str) and value in accepted:
        return value
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} must be one of {', '.join(map(repr, accepted))}, got {value!r}")
