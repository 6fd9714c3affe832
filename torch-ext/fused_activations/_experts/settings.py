"""What a call of `gated_experts` computes.

Its tensors are x, the index, the routing weights, the two stacks of weights, and any biases.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from .._core.portable import portable
from .._mlp.settings import Keep
from .._pointwise.forms import Form

T = TypeVar("T")


@portable
class Experts(NamedTuple):
    activation: Form
    biased: tuple[bool, bool]  # For the packed projection and for the down projection.
    keep: Keep

    def biases(self, items: Sequence[T]) -> tuple[tuple[T, ...], tuple[T, ...]]:
        """For each projection, the item for its bias if it has one. They are the last items."""
        last = len(items) - self.biased[1]
        return tuple(items[last - self.biased[0] : last]), tuple(items[last:])

    def token_indices(self, count: int) -> list[int]:
        """Which of the tensors have a row for each token."""
        return [0, 1, 2]
