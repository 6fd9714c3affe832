"""What our own operations need to know of the value on which `partials` calls a model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .tensors import Tensors


class Carried:
    """It takes a tensor's place in torch's functions, and carries derivatives through them."""

    def example(self) -> Tensor:
        """A tensor of this shape, dtype and device, whose values mean nothing."""
        raise NotImplementedError

    def activated(self, name: str, order: int, parameter: float) -> Any:
        """That derivative of the activation of that name, with its parameter as in a spec."""
        raise NotImplementedError


def any_carried(values: Sequence[object]) -> bool:
    return any([isinstance(x, Carried) for x in values])


def examples(values: Sequence[Any]) -> Tensors:
    return tuple([x.example() if isinstance(x, Carried) else x for x in values])
