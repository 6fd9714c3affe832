"""What an MLP computes, and where each of its tensors is to be found.

The tensors of a call are, in order:

- x, the weights of the projections, and the biases that they have;
- if the projections have adapters (see low_rank.py), their reduced input and an expander for each;
- the down weight, and the down bias if there is one;
- if the down projection has adapters, their expander, their reducers and any masks.

Without a down weight the result is the activation, and `keep` must not be INPUT. With any adapter,
x must be a matrix.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Generic, NamedTuple, TypeVar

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


@dataclass
class Down(Generic[T]):
    """The items for the down projection's tensors. The tuples are empty for what it lacks."""

    weight: T
    bias: tuple[T, ...]
    expander: tuple[T, ...]
    reducers: tuple[T, ...]
    masks: tuple[T, ...]
    scaling: float


@portable
class MLP(NamedTuple):
    """There is one projection if the activation is packed or not gated, and otherwise two."""

    activation: Form
    biased: Flags  # For each projection, whether it has a bias.
    keep: Keep
    adapted: bool = False  # Whether the projections have adapters.
    down_reducers: int = 0
    masked: bool = False  # Whether each of those has a mask.
    # For each projection and then the down projection, the factor of its adapters' term.
    scalings: tuple[float, ...] = (1, 1, 1)

    def reduced_index(self) -> int:
        return 1 + len(self.biased) + sum(self.biased)

    def down_index(self) -> int:
        """Where the down weight is among a call's tensors. Those before it make the activation."""
        return self.reduced_index() + self.adapted * (1 + len(self.biased))

    def down(self, items: Sequence[T]) -> Down[T]:
        rest, count = tuple(items[self.down_index() :]), self.down_reducers
        masks = len(rest) - count * self.masked
        reducers = masks - count
        expander = reducers - (count > 0)
        adapter = rest[expander:reducers], rest[reducers:masks], rest[masks:], self.scalings[-1]
        return Down(rest[0], rest[1:expander], *adapter)

    def token_indices(self, count: int) -> list[int]:
        """Which of that many tensors have a row for each token."""
        return [0, *[self.reduced_index()] * self.adapted, *self.down(range(count)).masks]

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
