"""What an MLP computes, and where each of its tensors is to be found.

The tensors of a call are x, the weights of the projections, the biases that they have, the down
weight, and the down bias if there is one. Without those last two, the result is the activation,
and `keep` must not be INPUT.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple, TypeVar

from .._core import checks
from .._core.geometry import Dims
from .._core.portable import portable
from .._core.tensors import Tensors
from .._pointwise.forms import Flags, Form

T = TypeVar("T")


@portable
class Keep(str, Enum):
    """Which tensors of the intermediate width backward keeps. As strings, they hash quickly."""

    PROJECTIONS = "projections"
    FP8 = "fp8"
    INPUT = "input"


_KEEPS = {keep.value: keep for keep in Keep}


def read_keep(keep: str) -> Keep:
    return _KEEPS[checks.choice("keep", keep, _KEEPS)]


_BIAS_INDICES: dict[Flags, tuple[int, ...]] = {
    (False,): (0,),
    (True,): (2,),
    (False, False): (0, 0),
    (False, True): (0, 3),
    (True, False): (3, 0),
    (True, True): (3, 4),
}


@portable
class MLP(NamedTuple):
    """There is one projection if the activation is packed or not gated, and otherwise two."""

    activation: Form
    biased: Flags  # For each projection, whether it has a bias.
    keep: Keep

    def down_index(self) -> int:
        """Where the down weight is among a call's tensors. Those before it make the activation."""
        return 1 + len(self.biased) + sum(self.biased)

    def bias_indices(self) -> tuple[int, ...]:
        """For each projection, where its bias is among the tensors, or 0 if it has none."""
        return _BIAS_INDICES[self.biased]

    def linears(self, items: Sequence[T]) -> list[tuple[T, ...]]:
        """For each projection, the items for its weight and any bias."""
        places = enumerate(_BIAS_INDICES[self.biased], 1)
        return [(items[i], items[bias]) if bias else (items[i],) for i, bias in places]

    def product_shape(self, tensors: Tensors) -> Dims:
        rows = tensors[1].shape[0]
        return (*tensors[0].shape[:-1], rows // 2 if self.activation.spec.layout else rows)


def activation_of(settings: Any) -> Form:
    """The rule that derives the pointwise plan from an MLP's or a `gated_linear`'s."""
    return settings.activation
