"""Validation of arguments. Each error names the argument, what came and what is accepted."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

_LARGEST = sys.float_info.max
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
    """Convert an integer or bool tensor to the default float type, and leave anything else."""
    if isinstance(x, Tensor) and x.dtype in _INTEGERS:
        return x.to(torch.get_default_dtype())
    return x


def is_floating(x: object) -> bool:
    """Whether `floating` accepts it."""
    is_strided = isinstance(x, Tensor) and x.layout is torch.strided and not x.is_nested
    return is_strided and x.dtype in _FLOATS  # type: ignore[attr-defined]


def can_broadcast(x: Tensor, y: Tensor) -> bool:
    return all([m == n or m == 1 or n == 1 for m, n in zip(reversed(x.shape), reversed(y.shape))])


def floating(name: str, x: Tensor) -> None:
    tensor(name, x)
    if x.dtype not in _FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {x.dtype}")


def device(name: str, x: Tensor, expected: torch.device, of: str = "gate") -> None:
    if x.device != expected:
        raise ValueError(f"{name} must be on {of}'s device, {expected}, got {x.device}")


def operands(names: tuple[str, ...], inputs: tuple[Tensor, ...]) -> None:
    """Check the input of an activation, or a gate and an up that are to be multiplied."""
    for name, x in zip(names, inputs):
        floating(name, x)
    if len(inputs) == 1:
        return
    (gate_name, up_name), (gate, up) = names, inputs
    if gate.device != up.device:
        raise ValueError(
            f"{gate_name} and {up_name} must be on the same device, "
            f"got {gate.device} and {up.device}"
        )
    if not can_broadcast(gate, up):
        raise ValueError(
            f"{gate_name} and {up_name} must have shapes that broadcast, "
            f"got {tuple(gate.shape)} and {tuple(up.shape)}"
        )


def packed(name: str, x: Tensor, dim: int, block: int = 1) -> None:
    if x.dim() == 0:
        raise ValueError(f"{name} must have a dimension to split in half, got a 0-d tensor")
    if not -x.dim() <= dim < x.dim():
        raise ValueError(
            f"dim must be from {-x.dim()} to {x.dim() - 1} "
            f"for {name} of shape {tuple(x.shape)}, got {dim}"
        )
    if x.shape[dim] % 2:
        raise ValueError(
            f"{name} must have an even size along dim {dim}, "
            f"got {x.shape[dim]} in shape {tuple(x.shape)}"
        )
    if x.shape[dim] % (2 * block):
        raise ValueError(
            f"{name} must hold whole runs of {block} gates and {block} ups along dim {dim}, "
            f"got {x.shape[dim]} in shape {tuple(x.shape)}"
        )


def integer(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    return int(value)


def at_least(name: str, value: int, lowest: int) -> int:
    if integer(name, value) < lowest:
        raise ValueError(f"{name} must be {lowest} or more, got {value}")
    return int(value)


def flag(name: str, value: bool) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def real(name: str, value: float) -> float:
    if not isinstance(value, (float, numbers.Real)):
        raise TypeError(f"{name} must be a real number, got {type(value).__name__}")
    if not isinstance(value, float) and _LARGEST < abs(value) < math.inf:
        raise ValueError(f"{name} must be within float64's ±{_LARGEST:.2g}, got a larger number")
    return float(value)


def finite(name: str, value: float) -> float:
    number = real(name, value)
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return number


def divisor(name: str, value: float, signed: bool = False) -> float:
    """Check a number which, like its reciprocal, must be well within float32's range."""
    number = finite(name, value)
    if not 1e-30 <= (abs(number) if signed else number) <= 1e30:
        what = "non-zero, with a magnitude" if signed else "positive,"
        raise ValueError(f"{name} must be {what} from 1e-30 to 1e30, got {value}")
    return number


def bounds(name: str, pair: Sequence[float | None]) -> tuple[float, float]:
    """Check a clamp, and return (low, high) with an infinity in place of None."""
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        error = ValueError if isinstance(pair, (tuple, list)) else TypeError
        raise error(f"{name} must be a pair (low, high) of numbers or None, got {pair!r}")
    low = -math.inf if pair[0] is None else real(f"{name}[0]", pair[0])
    high = math.inf if pair[1] is None else real(f"{name}[1]", pair[1])
    if not low <= high or low == math.inf or high == -math.inf:
        raise ValueError(f"{name} must have low <= high, each finite or None, got {pair!r}")
    return low, high


def choice(name: str, value: object, accepted: Collection[str]) -> str:
    if isinstance(value, str) and value in accepted:
        return value
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} must be one of {', '.join(map(repr, accepted))}, got {value!r}")
