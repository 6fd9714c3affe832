"""The two outcomes of looking at a module's method."""

from typing import NamedTuple, Union

from .._core.portable import portable
from .._core.spec import Spec


@portable
class Recipe(NamedTuple):
    """How to compute the method with our code. The strings are names of the module's children."""

    spec: Spec
    before: tuple[str, ...] = ()  # The input goes through these first, in turn.
    projections: tuple[str, ...] = ()  # These give gate and up, and are called in this order.
    gate_last: bool = False  # Whether the second projection is the one that gives the gate.
    after: tuple[str, ...] = ()  # The activation's result goes through these, in turn.
    linears: tuple[str, ...] = ()  # These are plain `nn.Linear`s, which need not be called.

    def is_gated(self) -> bool:
        return bool(self.projections or self.spec.layout)


@portable
class Refusal(NamedTuple):
    """The method must run as it is written."""

    reason: str


Outcome = Union[Recipe, Refusal]
